//! What SQLite and PostgreSQL share: statements, rows, errors, and the `Store` made of them.

use std::sync::Arc;

use sqlx::{AssertSqlSafe, FromRow, Row, SqlSafeStr, SqlStr};
use tower_steady_dedupe::{Record, StoreError};

use crate::format::{Stored, check_version};

/// The first columns of every row that holds a record.
type Columns = (i16, i16, i64, i64, i64, Vec<u8>, Vec<u8>);

pub(crate) fn record<R: Row>(row: &R) -> Result<Record, StoreError>
where
    Columns: for<'r> FromRow<'r, R>,
{
    let columns = Columns::from_row(row).map_err(StoreError::unwritten)?;
    let (version, state, token, ttl, age, ref fingerprint, data) = columns;
    let (version, state, data) = (version.into(), state.into(), data.into());
    Stored { version, state, token, ttl, age, fingerprint, data }.into_record()
}

pub(crate) fn code(error: &sqlx::Error) -> Option<std::borrow::Cow<'_, str>> {
    error.as_database_error()?.code()
}

/// An error that the database itself reports for a statement means that it was not carried out,
/// unless the error is that the connection or the server is going away.
pub(crate) fn failed(error: sqlx::Error) -> StoreError {
    match code(&error) {
        Some(code) if !is_going_away(&code) => StoreError::unwritten(error),
        _ => StoreError::new(error),
    }
}

pub(crate) fn is_going_away(code: &str) -> bool {
    ["08", "57P", "58", "XX"].iter().any(|class| code.starts_with(class))
}

/// The migrations that a schema of this `version` lacks.
pub(crate) fn pending(
    migrations: &'static [&'static str],
    version: i16,
) -> Result<&'static [&'static str], StoreError> {
    check_version("the schema", version.into(), migrations.len() as i64)?;
    Ok(&migrations[usize::try_from(version).map_err(StoreError::unwritten)?..])
}

/// A statement that is cheap to clone. Only names that the database has quoted go into its text.
pub(crate) fn statement(text: String) -> SqlStr {
    AssertSqlSafe(Arc::<str>::from(text)).into_sql_str()
}

/// The statements that differ between the databases only in their table and their clock.
pub(crate) struct Statements {
    pub(crate) get: SqlStr,
    pub(crate) list_all: SqlStr,
    pub(crate) list_unresolved: SqlStr,
    pub(crate) sweep: SqlStr,
    pub(crate) now: SqlStr,
    /// Writes a held key's record over whatever is there. Takes the values of `bind_record!`.
    pub(crate) put: SqlStr,
    /// As `put`, but only over nothing, or over a record with the token that is bound last.
    pub(crate) put_fenced: SqlStr,
    /// As `put`, but it fails if there is a record, and deletes the one whose id is bound last.
    #[cfg(feature = "postgres")]
    pub(crate) put_instead: SqlStr,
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
                 OR steady_records.state <> 0 AND steady_records.expires_at <= {now}"
            )),
            put: statement(put),
            #[cfg(feature = "postgres")]
            put_instead: statement(format!(
                "WITH deleted AS (DELETE FROM {table} WHERE id = $11) {insert}"
            )),
        }
    }
}

/// Binds the values of [`Statements::put`]. This and the next are macros because sqlx's generic
/// bounds would be longer than the code.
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
            .bind($id.namespace())
            .bind($id.scope())
            .bind($id.key().as_str())
    };
}

/// Implements `Store` for a type with `statements()`, a `writer()` for batches, and `read` and
/// `change`, which each run one query and return its rows.
macro_rules! impl_store {
    ($store:ty) => {
        const _: () = {
            use std::time::{SystemTime, UNIX_EPOCH};

            use sqlx::{Row, query};
            use tower_steady_dedupe::{
                Listing, Record, RecordId, Store, StoreError,
                store::{
                    BatchWriter, Change, Fence, PendingWriter, Records, Write, Written, async_trait,
                },
            };
            use $crate::{
                format::{PAGE, damaged, millis, paged},
                sql::{failed, record},
            };

            async fn write_one(
                store: &$store,
                id: &RecordId,
                change: Change,
            ) -> Result<Written, StoreError> {
                let batch = [Write { id: id.clone(), change }];
                Box::new(store.writer().await?).write(&batch).await?.pop().ok_or_else(damaged)?
            }

            #[async_trait]
            impl Store for $store {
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
                    let get = query(self.statements().get.clone()).bind(&id.digest()[..]);
                    self.read(get).await?.first().map(record).transpose()
                }

                fn list<'a>(&'a self, namespace: &'a str, listing: Listing) -> Records<'a> {
                    let sql = match listing {
                        Listing::All => &self.statements().list_all,
                        Listing::Unresolved => &self.statements().list_unresolved,
                    };
                    paged(Vec::new(), move |after: Vec<u8>| async move {
                        let page = query(sql.clone()).bind(after).bind(namespace).bind(PAGE as i64);
                        let mut records = Vec::new();
                        for row in self.read(page).await? {
                            let scope: &[u8] = row.try_get("scope").map_err(failed)?;
                            let key: &str = row.try_get("key").map_err(failed)?;
                            let key = key.parse().map_err(|_| damaged())?;
                            records.push((RecordId::new(namespace, scope, &key), record(&row)?));
                        }
                        let next = records.get(PAGE - 1).map(|(last, _)| last.digest().to_vec());
                        Ok((records, next))
                    })
                }

                async fn sweep(&self, limit: usize) -> Result<usize, StoreError> {
                    let limit = i64::try_from(limit).unwrap_or(i64::MAX);
                    Ok(self.change(query(self.statements().sweep.clone()).bind(limit)).await?.len())
                }

                async fn now(&self) -> Result<SystemTime, StoreError> {
                    let rows = self.read(query(self.statements().now.clone())).await?;
                    let now = rows.first().ok_or_else(damaged)?.try_get(0).map_err(failed)?;
                    Ok(UNIX_EPOCH + millis(now))
                }

                fn batch_writer(&self) -> Option<PendingWriter<'_>> {
                    Some(Box::pin(async { Ok(Box::new(self.writer().await?) as _) }))
                }
            }
        };
    };
}

pub(crate) use {bind_record, impl_store};
