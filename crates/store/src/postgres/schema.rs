//! Finding and migrating the store's schema. Every statement names it, so `search_path` matters
//! only here.

use std::sync::Arc;

use sqlx::{Connection, Executor, PgConnection, SqlStr, query_as, query_scalar};
use tower_steady_dedupe::StoreError;

use super::PgStore;
use crate::{
    outbox::{self, Dialect},
    sql::{Statements, failed, pending, statement},
};

/// Unlike `now()` this moves on within a transaction, and unlike `clock_timestamp()` it can be
/// compared against an index.
pub(super) const NOW: &str = "(date_part('epoch', statement_timestamp()) * 1000)::bigint";

/// What is found out when the store is opened.
pub(super) struct Schema {
    /// As a quoted identifier.
    pub(super) name: String,
    /// Whether connections start at READ COMMITTED.
    pub(super) reads_committed: bool,
    pub(super) statements: Statements,
    pub(super) outbox: Arc<outbox::Statements>,
    pub(super) write: SqlStr,
    pub(super) is_held: SqlStr,
    /// These two end the work's part of a transaction, and go back to the role that opened the
    /// store. Each fails if the work has ended the transaction, and so lost the savepoint.
    pub(super) keep_work: SqlStr,
    pub(super) undo_work: SqlStr,
}

impl Schema {
    pub(super) async fn open(
        connection: &mut PgConnection,
        wanted: Option<&str>,
    ) -> Result<Self, StoreError> {
        const SESSION: &str = "SELECT quote_ident(nspname), \
            quote_literal(quote_ident(nspname) || '.steady_records'), \
            quote_literal(current_setting('role')), \
            current_setting('default_transaction_isolation') = 'read committed' \
            FROM pg_namespace WHERE nspname = coalesce($1, current_schema())";
        let session = query_as(SESSION).bind(wanted).fetch_optional(&mut *connection).await;
        let (name, table, role, reads_committed): (String, String, String, bool) =
            session.map_err(failed)?.ok_or_else(|| {
                StoreError::unwritten(wanted.map_or_else(
                    || "no schema on the search_path exists and may be used".into(),
                    |wanted| format!("there is no schema {wanted:?}"),
                ))
            })?;
        // A current schema is only read, which needs no rights to change it.
        let found = version(connection, &name).await?;
        if found == 0 && wanted.is_none() {
            refuse_older_tables_on_the_path(connection, &name).await?;
        }
        if !pending(PgStore::MIGRATIONS, found)?.is_empty() {
            migrate(connection, &name).await?;
        }
        let records = format!("{name}.steady_records");
        Ok(Self {
            reads_committed,
            statements: Statements::new(&records, NOW, "FOR UPDATE SKIP LOCKED"),
            outbox: Arc::new(outbox::Statements::new(Dialect::Postgres(&name), NOW)),
            write: statement(format!(
                "SELECT * FROM {name}.steady_write($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13)"
            )),
            is_held: statement(format!(
                "SELECT NOT pg_try_advisory_xact_lock_shared($1 # {table}::regclass::oid::bigint)"
            )),
            // Deferred triggers run first, under the work's own role.
            keep_work: statement(format!(
                "SET CONSTRAINTS ALL IMMEDIATE; SET ROLE {role}; RELEASE steady"
            )),
            undo_work: statement(format!("ROLLBACK TO steady; SET ROLE {role}")),
            name,
        })
    }
}

/// Zero if the schema has no tables of ours.
async fn version(connection: &mut PgConnection, schema: &str) -> Result<i16, StoreError> {
    const EXISTS: &str = "SELECT EXISTS (SELECT FROM pg_tables \
        WHERE tablename = 'steady_schema' AND quote_ident(schemaname) = $1)";
    if !query_scalar(EXISTS).bind(schema).fetch_one(&mut *connection).await.map_err(failed)? {
        return Ok(0);
    }
    let read = query_scalar(statement(format!("SELECT version FROM {schema}.steady_schema")));
    read.fetch_one(connection).await.map_err(failed)
}

/// The first release used tables anywhere on the path. They may hold this service's records, which
/// new tables would forget, or another tenant's.
async fn refuse_older_tables_on_the_path(
    connection: &mut PgConnection,
    first: &str,
) -> Result<(), StoreError> {
    const READABLE: &str = "SELECT quote_ident(nspname) \
        FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace \
        WHERE relname = 'steady_schema' AND nspname = ANY (current_schemas(false)) \
        AND has_table_privilege(pg_class.oid, 'SELECT')";
    let others: Vec<String> =
        query_scalar(READABLE).fetch_all(&mut *connection).await.map_err(failed)?;
    for other in others.iter().filter(|&other| other != first) {
        if version(connection, other).await? == 1 {
            return Err(StoreError::unwritten(format!(
                "schema {first} is first on the search_path and has no records, but an earlier \
                 release kept some in {other}; say which to use with `PgStore::in_schema`"
            )));
        }
    }
    Ok(())
}

async fn migrate(connection: &mut PgConnection, schema: &str) -> Result<(), StoreError> {
    let one_replica_at_a_time = statement(format!(
        "BEGIN ISOLATION LEVEL READ COMMITTED; \
         SELECT pg_advisory_xact_lock(hashtext('steady_schema')); \
         SET LOCAL search_path = {schema}, pg_temp"
    ));
    let mut transaction = connection.begin_with(one_replica_at_a_time).await.map_err(failed)?;
    for &migration in pending(PgStore::MIGRATIONS, version(&mut transaction, schema).await?)? {
        transaction.execute(migration).await.map_err(failed)?;
    }
    transaction.commit().await.map_err(failed)
}
