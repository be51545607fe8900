//! What SQLite and PostgreSQL share: the statements, and the leased primitives made of them.
//!
//! These are macros because sqlx's generic bounds would be longer than the code. Each expects
//! `now!()`, the dialect's milliseconds since 1970, in scope. `$1` is always the record's id.

use tower_steady_dedupe::{Record, StoreError};

use crate::format::Stored;

/// The columns of `columns!()`.
pub(crate) type Columns = (i16, i16, i64, i64, i64, Vec<u8>, Vec<u8>);

pub(crate) fn record(columns: Columns) -> Result<Record, StoreError> {
    let (version, state, token, ttl, age, ref fingerprint, data) = columns;
    let (version, state, data) = (version.into(), state.into(), data.into());
    Stored { version, state, token, ttl, age, fingerprint, data }.into_record()
}

/// An error that the database itself reports for a statement means that it was not carried out,
/// unless the error is that the connection or the server is going away.
pub(crate) fn failed(error: sqlx::Error) -> StoreError {
    let code = error.as_database_error().and_then(|error| error.code());
    match code {
        Some(code) if !is_going_away(&code) => StoreError::unwritten(error),
        _ => StoreError::new(error),
    }
}

pub(crate) fn is_going_away(code: &str) -> bool {
    ["08", "57P", "58", "XX"].iter().any(|class| code.starts_with(class))
}

macro_rules! columns {
    () => {
        concat!(
            "version, state, token, expires_at - ",
            now!(),
            ", ",
            now!(),
            " - created_at, ",
            "fingerprint, data"
        )
    };
}

macro_rules! live {
    () => {
        concat!("(steady_records.state = 0 OR steady_records.expires_at > ", now!(), ")")
    };
}

macro_rules! select {
    () => {
        concat!("SELECT ", columns!(), " FROM steady_records WHERE id = $1 AND ", live!())
    };
}

/// Takes the values of `bind_record!`.
macro_rules! insert {
    () => {
        concat!(
            "INSERT INTO steady_records (id, version, state, token, expires_at, fingerprint, data, ",
            "namespace, scope, key, created_at) ",
            "VALUES ($1, $2, $3, $4, ", now!(), " + $5, $6, $7, $8, $9, $10, ", now!(), ")"
        )
    };
    // Changes no row if the key has a live record.
    (unless live) => {
        concat!(
            insert!(),
            " ON CONFLICT (id) DO UPDATE SET version = $2, state = $3, token = $4, ",
            "expires_at = excluded.expires_at, fingerprint = $6, data = $7, ",
            "created_at = excluded.created_at WHERE NOT ", live!()
        )
    };
}

/// Binds `$1` to `$7`, and with `named` also the id's parts, as `$8` to `$10`.
macro_rules! bind_record {
    ($sql:expr, $id:expr, $record:expr) => {
        sqlx::query($sql)
            .bind(&$id.digest()[..])
            .bind(i16::from($crate::format::VERSION))
            .bind($record.state as i16)
            .bind($record.token.cast_signed())
            .bind($record.ttl_millis())
            .bind(&$record.fingerprint.0[..])
            .bind(&$record.data[..])
    };
    (named $sql:expr, $id:expr, $record:expr) => {
        bind_record!($sql, $id, $record)
            .bind($id.namespace())
            .bind($id.scope())
            .bind($id.key().as_str())
    };
}

/// Implements `Store` for a type with a `pool`, whose `reader` and `writer` lend connections.
/// `$unlocked` makes a subquery lock its rows, and pass over those that others have locked.
macro_rules! impl_store {
    ($store:ty, $connection:ty, $unlocked:literal) => {
        async fn read(
            connection: &mut $connection,
            id: &RecordId,
        ) -> Result<Option<Record>, StoreError> {
            let found = sqlx::query_as(select!()).bind(&id.digest()[..]).fetch_optional(connection);
            found.await.map_err(StoreError::unwritten)?.map($crate::sql::record).transpose()
        }

        #[async_trait]
        impl Store for $store {
            async fn claim(
                &self,
                id: &RecordId,
                record: &Record,
            ) -> Result<Option<Record>, StoreError> {
                let mut connection = self.writer().await?;
                loop {
                    // Reading first lets a replay write nothing.
                    if let Some(found) = read(&mut connection, id).await? {
                        return Ok(Some(found));
                    }
                    let insert = bind_record!(named insert!(unless live), id, record);
                    if insert.execute(&mut *connection).await.map_err(failed)?.rows_affected() > 0 {
                        return Ok(None);
                    }
                }
            }

            async fn swap(
                &self,
                id: &RecordId,
                fence: Fence,
                next: Option<&Record>,
            ) -> Result<bool, StoreError> {
                const UPDATE: &str = concat!(
                    "UPDATE steady_records SET version = $2, state = $3, token = $4, ",
                    "expires_at = ", now!(), " + $5, fingerprint = $6, data = $7 ",
                    "WHERE id = $1 AND token = $8 AND (NOT $9 OR expires_at <= ", now!(), ")"
                );
                const DELETE: &str = concat!(
                    "DELETE FROM steady_records ",
                    "WHERE id = $1 AND token = $2 AND (NOT $3 OR expires_at <= ", now!(), ")"
                );
                let query = match next {
                    Some(record) => bind_record!(UPDATE, id, record),
                    None => sqlx::query(DELETE).bind(&id.digest()[..]),
                };
                let query = query.bind(fence.token.cast_signed()).bind(fence.lapsed);
                let done = query.execute(&mut *self.writer().await?).await.map_err(failed)?;
                Ok(done.rows_affected() > 0)
            }

            async fn get(&self, id: &RecordId) -> Result<Option<Record>, StoreError> {
                read(&mut *self.reader().await?, id).await
            }

            fn list<'a>(&'a self, namespace: &'a str, listing: Listing) -> Records<'a> {
                use sqlx::{FromRow, Row};
                use $crate::format::{PAGE, damaged, paged};
                macro_rules! page {
                    ($filter:expr) => {
                        concat!(
                            "SELECT ", columns!(), ", scope, key FROM steady_records ",
                            "WHERE id > $1 AND namespace = $2 AND ", $filter, " ORDER BY id LIMIT $3"
                        )
                    };
                }
                let sql = match listing {
                    Listing::All => page!(live!()),
                    Listing::Unresolved => page!("state = 0"),
                };
                paged(Vec::new(), move |after: Vec<u8>| async move {
                    let query = sqlx::query(sql).bind(after).bind(namespace).bind(PAGE as i64);
                    let mut records = Vec::new();
                    for row in query.fetch_all(&self.pool).await.map_err(failed)? {
                        let scope: &[u8] = row.try_get("scope").map_err(failed)?;
                        let key: &str = row.try_get("key").map_err(failed)?;
                        let id = RecordId::new(namespace, scope, &key.parse().map_err(|_| damaged())?);
                        let columns = FromRow::from_row(&row).map_err(failed)?;
                        records.push((id, $crate::sql::record(columns)?));
                    }
                    let next = records.get(PAGE - 1).map(|(last, _)| last.digest().to_vec());
                    Ok((records, next))
                })
            }

            async fn sweep(&self, limit: usize) -> Result<usize, StoreError> {
                const SWEEP: &str = concat!(
                    "DELETE FROM steady_records WHERE id IN (SELECT id FROM steady_records ",
                    "WHERE state <> 0 AND expires_at <= ", now!(),
                    " ORDER BY expires_at LIMIT $1 ", $unlocked, ")"
                );
                let query = sqlx::query(SWEEP).bind(i64::try_from(limit).unwrap_or(i64::MAX));
                let done = query.execute(&mut *self.writer().await?).await.map_err(failed)?;
                Ok(done.rows_affected() as usize)
            }

            async fn now(&self) -> Result<std::time::SystemTime, StoreError> {
                let query = sqlx::query_scalar(concat!("SELECT ", now!()));
                let now = query.fetch_one(&mut *self.reader().await?).await.map_err(failed)?;
                Ok(std::time::UNIX_EPOCH + $crate::format::millis(now))
            }
        }

        /// The migrations that the database lacks. `exists` asks whether there is a schema.
        async fn pending_migrations(
            connection: &mut $connection,
            exists: &'static str,
        ) -> Result<&'static [&'static str], StoreError> {
            let mut version: i16 = 0;
            if sqlx::query_scalar(exists).fetch_one(&mut *connection).await.map_err(failed)? {
                let query = sqlx::query_scalar("SELECT version FROM steady_schema");
                version = query.fetch_one(connection).await.map_err(failed)?;
            }
            let all = <$store>::MIGRATIONS;
            $crate::format::check_version("the schema", version.into(), all.len() as i64)?;
            Ok(&all[usize::try_from(version).map_err(StoreError::unwritten)?..])
        }

        /// Brings the schema up to date. `lock` begins a transaction that only one replica at a
        /// time can be in. A current schema is only read, which needs no rights to change it.
        async fn migrate(
            connection: &mut $connection,
            exists: &'static str,
            lock: &'static str,
        ) -> Result<(), StoreError> {
            if pending_migrations(connection, exists).await?.is_empty() {
                return Ok(());
            }
            let mut transaction = connection.begin_with(lock).await.map_err(failed)?;
            for &migration in pending_migrations(&mut transaction, exists).await? {
                transaction.execute(migration).await.map_err(failed)?;
            }
            transaction.commit().await.map_err(failed)
        }
    };
}

pub(crate) use {bind_record, columns, impl_store, insert, live, select};
