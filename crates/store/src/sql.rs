//! What SQLite and PostgreSQL share: statements, rows, and the `Store` made of them.

use tower_steady_core::IdempotencyKey;
use tower_steady_dedupe::{Record, RecordId, StoreError};

use crate::{
    format::{StoredRecord, VERSION, check_version},
    values::{Columns, Sql, Value},
};

/// Reads a row that starts with [`columns`].
pub(crate) fn record(row: &impl Columns) -> Result<Record, StoreError> {
    let stored = StoredRecord {
        version: row.integer(0)?,
        state: row.integer(1)?,
        token: row.integer(2)?,
        ttl: row.integer(3)?,
        age: row.integer(4)?,
        fingerprint: &row.bytes(5)?,
        data: row.bytes(6)?.into(),
    };
    stored.into_record()
}

/// The values of [`Statements::put`]. `key` is the key of `id`.
pub(crate) fn record_values<'a>(
    id: &'a RecordId,
    key: &'a IdempotencyKey,
    record: &'a Record,
) -> [Value<'a>; 10] {
    [
        Value::Bytes(id.digest()),
        Value::Integer(VERSION.into()),
        Value::Integer(record.state as i64),
        Value::Integer(record.token.cast_signed()),
        Value::Integer(record.ttl_millis()),
        Value::Bytes(&record.fingerprint.0),
        Value::Bytes(&record.data),
        id.namespace().into(),
        Value::Bytes(id.scope()),
        key.as_str().into(),
    ]
}

/// Whether this SQLSTATE says that the connection or the server is going away.
pub(crate) fn is_going_away(code: &str) -> bool {
    ["08", "57P", "58", "XX"].iter().any(|class| code.starts_with(class))
}

/// The migrations that a schema of this `version` lacks.
pub(crate) fn pending(
    migrations: &'static [&'static str],
    version: i64,
) -> Result<&'static [&'static str], StoreError> {
    check_version("the schema", version, migrations.len() as i64)?;
    Ok(&migrations[usize::try_from(version).map_err(StoreError::unwritten)?..])
}

pub(crate) fn statement(text: String) -> Sql {
    text.into()
}

/// The statements that differ between the databases only in their table and their clock.
pub(crate) struct Statements {
    pub(crate) get: Sql,
    pub(crate) list_all: Sql,
    pub(crate) list_unresolved: Sql,
    pub(crate) sweep: Sql,
    pub(crate) now: Sql,
    /// Writes a held key's record over whatever is there. Takes [`record_values`].
    #[cfg(feature = "sqlite")]
    pub(crate) put: Sql,
    /// As `put`, but only over nothing, or over a record with the token that is bound last.
    /// Returns a row if it wrote.
    pub(crate) put_fenced: Sql,
    /// As `put`, but it fails if there is a record, and deletes the one whose id is bound last.
    #[cfg(feature = "_postgres")]
    pub(crate) put_instead: Sql,
}

pub(crate) fn columns(now: &str) -> String {
    format!("version, state, token, expires_at - {now}, {now} - created_at, fingerprint, data")
}

impl Statements {
    /// `now` gives milliseconds since 1970. `skip_locked` makes a subquery lock its rows, and pass
    /// over those that others have locked.
    pub(crate) fn new(table: &str, now: &str, skip_locked: &str) -> Self {
        let (columns, live) = (columns(now), format!("(state = 0 OR expires_at > {now})"));
        let list = |filter: &str| {
            statement(format!(
                "SELECT {columns}, scope, key FROM {table} \
                 WHERE id > $1 AND namespace = $2 AND key <> '' AND {filter} ORDER BY id LIMIT $3"
            ))
        };
        let insert = format!(
            "INSERT INTO {table} (id, version, state, token, expires_at, fingerprint, data, \
             namespace, scope, key, created_at) \
             VALUES ($1, $2, $3, $4, {now} + $5, $6, $7, $8, $9, $10, {now})"
        );
        let put = format!(
            "{insert} ON CONFLICT (id) DO UPDATE SET version = $2, state = $3, token = $4, \
             expires_at = excluded.expires_at, fingerprint = $6, data = $7, namespace = $8, \
             scope = $9, key = $10, created_at = excluded.created_at"
        );
        Self {
            get: statement(format!("SELECT {columns} FROM {table} WHERE id = $1 AND {live}")),
            list_all: list(&live),
            list_unresolved: list(&format!("state IN (0, 3, 4) AND {live}")),
            sweep: statement(format!(
                "DELETE FROM {table} WHERE id IN (SELECT id FROM {table} \
                 WHERE state <> 0 AND expires_at <= {now} ORDER BY expires_at LIMIT $1 {skip_locked}) \
                 RETURNING 1"
            )),
            now: statement(format!("SELECT {now}")),
            put_fenced: statement(format!(
                "{put} WHERE steady_records.token = $11 \
                 OR steady_records.state <> 0 AND steady_records.expires_at <= {now} RETURNING 1"
            )),
            #[cfg(feature = "sqlite")]
            put: statement(put),
            #[cfg(feature = "_postgres")]
            put_instead: statement(format!(
                "WITH deleted AS (DELETE FROM {table} WHERE id = $11) {insert}"
            )),
        }
    }
}

/// Implements `Store` for a type with `statements()`, a `writer()` for batches, and `read` and
/// `change`, which each run one query and return its rows.
macro_rules! impl_store {
    ($store:ty $(, $connection:ident)?) => {
        const _: () = {
            use std::time::{SystemTime, UNIX_EPOCH};

            use tower_steady_dedupe::{
                Listing, Record, RecordId, Store, StoreError,
                store::{
                    BatchWriter, Change, Fence, PendingWriter, Records, Write, Written, async_trait,
                },
            };
            use $crate::{
                format::{PAGE, damaged, millis, paged},
                sql::record,
                values::{Columns, Value},
            };

            async fn write_one$(<$connection: Send + 'static>)?(
                store: &$store,
                id: &RecordId,
                change: Change,
            ) -> Result<Written, StoreError> {
                let batch = [Write { id: id.clone(), change }];
                Box::new(store.writer().await?).write(&batch).await?.pop().ok_or_else(damaged)?
            }

            #[async_trait]
            impl$(<$connection: Send + 'static>)? Store for $store {
                async fn claim(
                    &self,
                    id: &RecordId,
                    record: &Record,
                ) -> Result<Option<Record>, StoreError> {
                    Ok(match write_one(self, id, Change::Claim(record.clone())).await? {
                        Written::Found(found) => Some(found),
                        _ => None,
                    })
                }

                async fn swap(
                    &self,
                    id: &RecordId,
                    fence: Fence,
                    next: Option<&Record>,
                ) -> Result<bool, StoreError> {
                    let written = write_one(self, id, Change::Swap(fence, next.cloned())).await?;
                    Ok(written == Written::Applied)
                }

                async fn get(&self, id: &RecordId) -> Result<Option<Record>, StoreError> {
                    let rows = self.read(&self.statements().get, &[Value::Bytes(id.digest())]).await?;
                    rows.first().map(record).transpose()
                }

                fn list<'a>(&'a self, namespace: &'a str, listing: Listing) -> Records<'a> {
                    let sql = match listing {
                        Listing::All => &self.statements().list_all,
                        Listing::Unresolved => &self.statements().list_unresolved,
                    };
                    paged(Vec::new(), move |after: Vec<u8>| async move {
                        let page =
                            [Value::Bytes(&after), namespace.into(), Value::Integer(PAGE as i64)];
                        let mut records = Vec::new();
                        for row in self.read(sql, &page).await? {
                            let (scope, key) = (row.bytes(7)?, row.text(8)?);
                            let key = key.parse().map_err(|_| damaged())?;
                            records.push((RecordId::new(namespace, scope, &key), record(&row)?));
                        }
                        let next = records.get(PAGE - 1).map(|(last, _)| last.digest().to_vec());
                        Ok((records, next))
                    })
                }

                async fn sweep(&self, limit: usize) -> Result<usize, StoreError> {
                    let limit = Value::Integer(limit.try_into().unwrap_or(i64::MAX));
                    Ok(self.change(&self.statements().sweep, &[limit]).await?.len())
                }

                async fn now(&self) -> Result<SystemTime, StoreError> {
                    let rows = self.read(&self.statements().now, &[]).await?;
                    let now = rows.first().ok_or_else(damaged)?.integer(0)?;
                    Ok(UNIX_EPOCH + millis(now))
                }

                fn batch_writer(&self) -> Option<PendingWriter<'_>> {
                    Some(Box::pin(async { Ok(Box::new(self.writer().await?) as _) }))
                }
            }
        };
    };
}

pub(crate) use impl_store;
