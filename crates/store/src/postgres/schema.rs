//! Finding and migrating the store's schema. Every statement names it, so `search_path` matters
//! only here.

use std::sync::Arc;

use tower_steady_dedupe::StoreError;

use super::{
    PgStore,
    connections::{BEGIN, Connection},
    driver::Row,
};
use crate::{
    format::{VERSION, damaged},
    outbox::{self, Dialect},
    sql::{Statements, pending},
    values::{Columns, Sql, Value},
};

/// The time in milliseconds. Unlike `now()`, this moves on within a transaction. Unlike
/// `clock_timestamp()`, it can be compared against an index.
const NOW: &str = "(date_part('epoch', statement_timestamp()) * 1000)::bigint";

/// What is found out when the store is opened.
pub(super) struct Schema {
    /// The schema's name, as a quoted identifier.
    pub(super) name: String,
    /// Whether connections start at READ COMMITTED.
    pub(super) reads_committed: bool,
    pub(super) statements: Statements,
    pub(super) outbox: Arc<outbox::Statements>,
    /// Takes an outbox's name or null, and returns the time.
    pub(super) begin_outbox: Sql,
    /// Takes the values of `new_entry` and a limit, and returns a row if it added the entry.
    pub(super) add: Sql,
    pub(super) write: Sql,
    /// Takes a lock's key, and returns a row if it is held.
    pub(super) is_held: Sql,
    /// Takes the values of `record_values`, and keeps them for `commit`. It names nothing in the
    /// schema, so it works under any role that the work has set.
    pub(super) stage: Sql,
    /// Writes the staged record, under the role that opened the store, and commits. If it fails
    /// and the savepoint is still there, the work's own writes are at fault.
    pub(super) commit: String,
}

impl Schema {
    pub(super) async fn open<C: Send + 'static>(
        connection: &mut Connection<C>,
        wanted: Option<&str>,
    ) -> Result<Self, StoreError> {
        const SESSION: &str = "SELECT quote_ident(nspname), quote_literal(quote_ident(nspname)), \
            quote_literal(current_setting('role')), \
            current_setting('default_transaction_isolation'), \
            quote_literal(current_setting('search_path')) \
            FROM pg_namespace WHERE nspname = coalesce($1, current_schema())";
        let session = query(connection, SESSION, &[Value::Text(wanted)]).await?.pop();
        let session = session.ok_or_else(|| {
            StoreError::unwritten(wanted.map_or_else(
                || "no schema on the search_path exists and may be used".into(),
                |wanted| format!("there is no schema {wanted:?}"),
            ))
        })?;
        let name = session.text(0)?;
        // A current schema is only read, which needs no rights to change it.
        let found = version(connection, &name).await?;
        if found == 0 && wanted.is_none() {
            refuse_older_tables_on_the_path(connection, &name).await?;
        }
        if !pending(PgStore::MIGRATIONS, found)?.is_empty() {
            migrate(connection, &name).await?;
        }
        let reads_committed = session.text(3)? == "read committed";
        let (literal, role, path) = (session.text(1)?, session.text(2)?, session.text(4)?);
        Ok(Self::new(name, &literal, &role, &path, reads_committed))
    }

    /// `literal` is `name` as a quoted literal, and `role` and `path` are quoted literals too.
    fn new(name: String, literal: &str, role: &str, path: &str, reads_committed: bool) -> Self {
        let table = |table| format!("{}.{table}'::regclass", &literal[..literal.len() - 1]);
        let outbox = Arc::new(outbox::Statements::new(Dialect::Postgres(&name), NOW));
        Self {
            reads_committed,
            statements: Statements::new(
                &format!("{name}.steady_records"),
                NOW,
                "FOR UPDATE SKIP LOCKED",
            ),
            begin_outbox: Sql::from(format!(
                "SELECT {name}.steady_outbox_begin({}, $1)",
                table("steady_outbox")
            )),
            // The count is a setting that ends with the transaction, so no table is read.
            add: Sql::from(format!(
                "{} WHERE set_config('steady.outbox_added', (coalesce(nullif(current_setting(\
                 'steady.outbox_added', true), ''), '0')::bigint + 1)::text, true)::bigint <= $11 \
                 RETURNING 1",
                outbox.insert
            )),
            outbox,
            write: Sql::from(format!(
                "SELECT * FROM {name}.steady_write({VERSION}::smallint, $1::bytea[], $2::bigint[], \
                 $3::bigint[], $4::boolean[], $5::smallint[], $6::bigint[], $7::bigint[], \
                 $8::bytea[], $9::bytea[], $10::text[], $11::bytea[], $12::text[])"
            )),
            is_held: Sql::from(format!(
                "SELECT 1 WHERE NOT pg_try_advisory_xact_lock_shared($1 # {}::oid::bigint)",
                table("steady_records")
            )),
            stage: Sql::from(
                "SELECT set_config('steady.record', ARRAY[$1::text, $2::text, $3::text, $4::text, \
                 $5::text, $6::text, $7::text, $8, $9::text, $10]::text, true) IS NULL",
            ),
            // The first `RELEASE` fails if the work has ended the transaction. Deferred triggers
            // run next, under the work's own role. A `search_path` that the work has set is put back,
            // or the next handler on the connection would write to this one's schema.
            commit: format!(
                "RELEASE steady; SAVEPOINT steady; SET CONSTRAINTS ALL IMMEDIATE; SET ROLE {role}; \
                 RELEASE steady; SELECT CASE WHEN current_setting('search_path') <> {path} \
                 THEN set_config('search_path', {path}, false) END, {name}.steady_commit(); COMMIT"
            ),
            name,
        }
    }
}

async fn query<C: Send + 'static>(
    connection: &mut Connection<C>,
    sql: &str,
    values: &[Value<'_>],
) -> Result<Vec<Row>, StoreError> {
    Ok(connection.query(&sql.into(), values).await?)
}

/// Zero if the schema has no tables of ours.
async fn version<C: Send + 'static>(
    connection: &mut Connection<C>,
    schema: &str,
) -> Result<i64, StoreError> {
    const EXISTS: &str = "SELECT 1 FROM pg_tables WHERE tablename = 'steady_schema' AND quote_ident(schemaname) = $1";
    if query(connection, EXISTS, &[schema.into()]).await?.is_empty() {
        return Ok(0);
    }
    let read = format!("SELECT version FROM {schema}.steady_schema");
    query(connection, &read, &[]).await?.first().ok_or_else(damaged)?.integer(0)
}

/// Version 0.1 used tables in any schema on the `search_path`. If such tables exist, they may hold
/// this service's records, which new tables would forget. They may also be another tenant's. So the
/// store refuses to guess.
async fn refuse_older_tables_on_the_path<C: Send + 'static>(
    connection: &mut Connection<C>,
    first: &str,
) -> Result<(), StoreError> {
    const READABLE: &str = "SELECT quote_ident(nspname) \
        FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace \
        WHERE relname = 'steady_schema' AND nspname = ANY (current_schemas(false)) \
        AND has_table_privilege(pg_class.oid, 'SELECT')";
    for row in query(connection, READABLE, &[]).await? {
        let other = row.text(0)?;
        if other != first && version(connection, &other).await? == 1 {
            return Err(StoreError::unwritten(format!(
                "schema {first} is first on the search_path and has no records, but an earlier \
                 release kept some in {other}; say which to use with `PgStore::in_schema`"
            )));
        }
    }
    Ok(())
}

async fn migrate<C: Send + 'static>(
    connection: &mut Connection<C>,
    schema: &str,
) -> Result<(), StoreError> {
    // `steady_schema` has no primary key. Without a replica identity, a publication that covers it
    // would forbid updating it.
    const IDENTIFY: &str = "ALTER TABLE steady_schema REPLICA IDENTITY FULL";
    let one_replica_at_a_time = format!(
        "{BEGIN}; SELECT pg_advisory_xact_lock(hashtext('steady_schema')); \
         SET LOCAL search_path = {schema}, pg_temp"
    );
    connection.begin(&one_replica_at_a_time).await?;
    let found = version(connection, schema).await?;
    for (from, migration) in (found..).zip(pending(PgStore::MIGRATIONS, found)?) {
        if from > 0 {
            connection.script(IDENTIFY).await?;
        }
        connection.script(migration).await?;
    }
    Ok(connection.end("COMMIT").await?)
}
