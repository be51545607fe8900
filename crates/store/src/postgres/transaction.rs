//! Beginning a transaction that locks an idempotency key, so that no duplicate can run beside it.

use tower_steady_dedupe::{
    Record, RecordId, StoreError, TransactionalStore,
    store::{Begun, HoldOptions, Reservation, async_trait},
};

use super::{
    PgStore,
    connections::{Purpose, READ_ONLY},
    driver::Error,
    hold::PgHold,
};
use crate::{
    sql::{record, record_values},
    values::Value,
};

const RERUN: &str = "ST002";
/// How `steady_begin` refuses a key: as a duplicate, as a rerun, for a record that was committed
/// after the transaction's snapshot, or on a standby.
const NOT_HELD: [&str; 4] = ["ST001", RERUN, "40001", READ_ONLY];

/// One of PostgreSQL's transaction isolation levels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    /// `READ COMMITTED`.
    ReadCommitted,
    /// `REPEATABLE READ`.
    RepeatableRead,
    /// `SERIALIZABLE`.
    Serializable,
}

impl Isolation {
    fn clause(self) -> &'static str {
        match self {
            Self::ReadCommitted => "ISOLATION LEVEL READ COMMITTED",
            Self::RepeatableRead => "ISOLATION LEVEL REPEATABLE READ",
            Self::Serializable => "ISOLATION LEVEL SERIALIZABLE",
        }
    }
}

pub(super) fn lock_key(id: &RecordId) -> i64 {
    i64::from_be_bytes(*id.digest().first_chunk().expect("a digest has 16 bytes"))
}

#[async_trait]
impl<C: Send + 'static> TransactionalStore for PgStore<C> {
    type Connection = C;

    async fn begin(&self, id: &RecordId, options: HoldOptions) -> Result<Begun<C>, StoreError> {
        let (mut hold, held) = self.hold(id, options).await.map_err(Error::unwritten)?;
        let Err(error) = held else { return Ok(Begun::Held(hold)) };
        if error.code() == RERUN {
            return Ok(Begun::Logged);
        } else if !NOT_HELD.contains(&error.code()) {
            return Err(error.unwritten());
        }
        let (get, key) = (&self.statements().get, [Value::Bytes(id.digest())]);
        let rows = self.fetch(&mut hold.connection, get, &key).await.map_err(Error::unwritten)?;
        match rows.first() {
            Some(row) => record(row).map(Begun::Found),
            None if error.code() == READ_ONLY => Err(error.unwritten()),
            None => Ok(Begun::Busy),
        }
    }

    async fn write_in(
        &self,
        connection: &mut C,
        id: &RecordId,
        record: &Record,
        replacing: Option<u64>,
    ) -> Result<bool, StoreError> {
        let key = id.key();
        let fence =
            replacing.map_or(Value::NullInteger, |token| Value::Integer(token.cast_signed()));
        let values = [&record_values(id, &key, record)[..], &[fence]].concat();
        let put = &self.statements().put_fenced;
        Ok(!self.connections.driver.query(connection, put, &values).await?.is_empty())
    }

    async fn reserve(&self) -> Reservation {
        Box::new(self.reservations.clone().acquire_owned().await)
    }

    async fn is_held(&self, id: &RecordId) -> Result<bool, StoreError> {
        Ok(!self.read(&self.schema.is_held, &[Value::Integer(lock_key(id))]).await?.is_empty())
    }
}

impl<C: Send + 'static> PgStore<C> {
    /// Gets a connection, and tries to hold the key on it.
    async fn hold(
        &self,
        id: &RecordId,
        options: HoldOptions,
    ) -> Result<(Box<PgHold<C>>, Result<(), Error>), Error> {
        let HoldOptions { fingerprint, limit, has_lease } = options;
        // Only at READ COMMITTED can `steady_begin` tell that the key has no call log. At a
        // stricter level the snapshot is older than the hold, and the read could conflict with
        // other keys.
        let reads_committed =
            self.isolation.map_or(self.schema.reads_committed, |it| it == Isolation::ReadCommitted);
        let expect_no_log = reads_committed && !has_lease;
        let [digest, asked] = [*id.digest(), fingerprint.0].map(u128::from_be_bytes);
        let level = self.isolation.map(|it| format!("SET TRANSACTION {}; ", it.clause()));
        let (level, schema) = (level.unwrap_or_default(), &self.schema.name);
        let (lock, idle) = (lock_key(id), limit.as_millis().clamp(1, i32::MAX as u128));
        let log = expect_no_log.then(|| u128::from_be_bytes(*id.call_log().digest()));
        let log = log.map_or("NULL".into(), |log| format!("E'\\\\x{log:032x}'"));
        let mut may_repeat = true;
        loop {
            let connection = self.connections.acquire(Purpose::Transaction).await?;
            let (store, token) = (self.clone(), rand::random_range(1..i64::MAX));
            let mut hold = Box::new(PgHold {
                store,
                id: id.clone(),
                token,
                connection,
                committing: false,
                may_have_log: !expect_no_log,
            });
            // This script takes one round trip, and only numbers are written into its text. Not
            // every library returns rows from a script, so a duplicate is reported as an error.
            // `BEGIN` comes after that check and adopts its implicit transaction, so the error
            // leaves nothing to roll back. The function is run by `SELECT`, since
            // `pg_stat_statements` would count each `CALL` as a new statement.
            let script = format!(
                "{level}SELECT {schema}.steady_begin(E'\\\\x{digest:032x}', '{lock}', '{token}', \
                 E'\\\\x{asked:032x}', '{idle}', {log}); BEGIN; SAVEPOINT steady"
            );
            let held = hold.connection.begin(&script).await;
            if held.as_ref().is_err_and(|error| NOT_HELD.contains(&error.code())) {
                hold.connection.in_transaction = false;
            }
            if held.is_ok() || !may_repeat || !hold.connection.was_stale() {
                return Ok((hold, held));
            }
            may_repeat = false;
        }
    }
}
