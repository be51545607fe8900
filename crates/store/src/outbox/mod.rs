//! What the outbox's tables in SQLite and PostgreSQL share. The migrations explain their columns.

use std::time::Duration;

use sqlx::{FromRow, Row};
use tower_steady_dedupe::StoreError;
use tower_steady_outbox::{
    BacklogStats, OutboxEntry, SetAsideReason,
    store::{Action, Claimed},
};

use crate::format::{damaged, millis};

/// Few, since each may have 2 MiB of payload.
const PAGE: usize = 32;

type EntryColumns = (i64, i64, String, i64, i64, Option<i64>, Option<i64>, Option<Vec<u8>>);
type StatsColumns = (i64, i64, i64, i64);

/// The payload is null for an entry that is behind another.
pub(crate) fn entry_columns(now: &str) -> String {
    format!(
        "id, token, key, attempts, {now} - added_at, coalesce(claimed_at, {now}) - doubted_at, \
         reason, CASE WHEN state <> 3 THEN payload END"
    )
}

/// Takes the outbox, the key, the ordering and the payload. A `WHERE` may follow.
pub(crate) fn insert_sql(table: &str, now: &str) -> String {
    format!(
        "INSERT INTO {table} (outbox, key, ordering, payload, added_at, due_at) \
         SELECT $1, $2, $3, $4, {now}, {now}"
    )
}

/// Takes the outbox.
pub(crate) fn stats_sql(table: &str, now: &str) -> String {
    let [waiting, set_aside] = ["state > 0", "state = 0"].map(|which| {
        format!("count(*) FILTER (WHERE {which}), coalesce({now} - min(added_at) FILTER (WHERE {which}), 0)")
    });
    format!("SELECT {waiting}, {set_aside} FROM {table} WHERE outbox = $1")
}

/// Takes the outbox, and the id to start after.
pub(crate) fn set_aside_sql(table: &str, now: &str) -> String {
    format!(
        "SELECT {} FROM {table} WHERE outbox = $1 AND state = 0 AND due_at = 0 AND id > $2 \
         ORDER BY id LIMIT {PAGE}",
        entry_columns(now)
    )
}

/// An action's number and its argument.
pub(crate) fn encode(action: Action) -> (i64, i64) {
    match action {
        Action::Remove => (0, 0),
        Action::Renew(lease) => (1, whole_millis(lease)),
        Action::Retry { after, in_doubt } => (2 + i64::from(in_doubt), whole_millis(after)),
        Action::SetAside(reason) => (4, reason as i64),
    }
}

pub(crate) fn whole_millis(time: Duration) -> i64 {
    time.as_millis().min(u32::MAX.into()) as i64
}

/// Reads rows of [`entry_columns`].
pub(crate) fn entries<R: Row>(rows: &[R]) -> Result<Claimed, StoreError>
where
    EntryColumns: for<'r> FromRow<'r, R>,
{
    let mut entries = Vec::with_capacity(rows.len());
    for row in rows {
        let (id, token, key, attempts, age, doubt, reason, payload) =
            EntryColumns::from_row(row).map_err(StoreError::new)?;
        let Some(payload) = payload else { continue };
        entries.push(OutboxEntry {
            id,
            token,
            key: key.parse().map_err(|_| damaged())?,
            attempts: attempts.try_into().unwrap_or(u32::MAX),
            age: millis(age),
            in_doubt_for: doubt.map(millis),
            reason: reason.map(SetAsideReason::from_number),
            data: payload.into(),
        });
    }
    Ok(Claimed { more: entries.len() < rows.len(), entries })
}

/// Reads the row of [`stats_sql`].
pub(crate) fn stats<R: Row>(rows: &[R]) -> Result<BacklogStats, StoreError>
where
    StatsColumns: for<'r> FromRow<'r, R>,
{
    let (waiting, lag, set_aside, age) =
        StatsColumns::from_row(rows.first().ok_or_else(damaged)?).map_err(StoreError::unwritten)?;
    let [waiting, set_aside] = [waiting, set_aside].map(i64::unsigned_abs);
    Ok(BacklogStats { waiting, lag: millis(lag), set_aside, set_aside_age: millis(age) })
}
