//! The outbox on SQLite.

use std::sync::{
    LazyLock,
    atomic::{AtomicI64, Ordering::Relaxed},
};

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use sqlx::{Row, SqlStr, SqliteConnection, query, sqlite::SqliteRow};
use tokio::sync::watch;
use tower_steady_dedupe::{StoreError, store::async_trait};
use tower_steady_outbox::{
    BacklogStats, OutboxEntry,
    store::{ClaimRequest, Claimed, NewEntry, OutboxStore, OutboxWriter, Settlement},
};

use super::{NOW, Query, SqliteStore};
use crate::{
    outbox::{self, encode, whole_millis},
    sql::{failed, statement},
};

const TABLE: &str = "steady_outbox";

/// Does what `steady_outbox_round` does on PostgreSQL. The settlements are one array of [`to_json`].
static ROUND: LazyLock<SqlStr> = LazyLock::new(|| {
    let settlements = "(SELECT value->>0 AS s_id, value->>1 AS s_token, \
        CAST(unhex(value->>2) AS TEXT) AS s_key, value->>3 AS s_action, value->>4 AS s_argument \
        FROM json_each($2))";
    let removed = format!(
        "{settlements} CROSS JOIN {TABLE} AS removed WHERE s_action = 0 AND id = s_id AND key = s_key"
    );
    let columns = outbox::entry_columns(NOW);
    statement(format!(
        "BEGIN IMMEDIATE; \
         UPDATE {TABLE} SET state = 2 WHERE id IN (SELECT (SELECT id FROM {TABLE} \
             WHERE ordering = removed.ordering AND state = 3 ORDER BY id LIMIT 1) FROM {removed}); \
         DELETE FROM {TABLE} WHERE id IN (SELECT id FROM {removed}); \
         UPDATE {TABLE} SET key = s_key, state = s_action <> 4, token = s_token + (s_action <> 1), \
             reason = CASE s_action WHEN 4 THEN s_argument END, \
             due_at = CASE s_action WHEN 4 THEN 0 ELSE {NOW} + s_argument END, \
             claimed_at = CASE s_action WHEN 1 THEN claimed_at END, \
             doubted_at = CASE s_action WHEN 4 THEN NULL \
                 WHEN 3 THEN coalesce(doubted_at, claimed_at) ELSE doubted_at END \
         FROM {settlements} WHERE s_action > 0 AND id = s_id AND token = s_token; \
         UPDATE {TABLE} SET due_at = {NOW}, claimed_at = NULL \
         WHERE $7 IS NOT NULL AND outbox = $1 AND state = 1 AND token = $7; \
         UPDATE {TABLE} SET state = iif(goes, 1, 3), token = iif(goes, $3, 0), \
             attempts = attempts + goes, due_at = iif(goes, {NOW} + $4, due_at), \
             claimed_at = iif(goes, {NOW}, NULL), doubted_at = coalesce(doubted_at, claimed_at) \
         FROM (SELECT * FROM (SELECT id AS due_id, 1 AS goes FROM {TABLE} \
                 WHERE outbox = $1 AND state = 1 AND due_at <= {NOW} ORDER BY due_at, id LIMIT $6) \
             UNION ALL SELECT * FROM (SELECT id, ordering IS NULL OR id = (SELECT id FROM {TABLE} \
                     WHERE ordering = fresh.ordering ORDER BY state, id LIMIT 1) \
                 FROM {TABLE} AS fresh WHERE outbox = $1 AND state = 2 ORDER BY due_at, id LIMIT $5) \
             LIMIT $5) \
         WHERE id = due_id RETURNING {columns}; \
         COMMIT"
    ))
});

/// What a store's clones know of the entries that they add.
#[derive(Default)]
pub(super) struct Additions {
    /// Sent before the commit. The relay's round needs the write lock, and so waits for that.
    wakeups: watch::Sender<()>,
    /// An id that was committed. Those above the last such id belong to the one open transaction.
    committed: AtomicI64,
}

/// An array of numbers and a hexadecimal string, so nothing in it needs escaping.
fn to_json(settlement: &Settlement) -> String {
    let Settlement { id, token, key, action } = settlement;
    let (key, (action, argument)) = (hex::encode(key.as_bytes()), encode(*action));
    format!(r#"[{id},{token},"{key}",{action},{argument}]"#)
}

impl SqliteStore {
    /// Never uses the writer, which a long count would keep from handlers.
    async fn read_committed(&self, query: Query<'_>) -> Result<Vec<SqliteRow>, StoreError> {
        let mut reader = self.lend(self.reader.lock().await).await?;
        query.fetch_all(&mut *reader).await.map_err(StoreError::unwritten)
    }

    /// Whether the open transaction, whose latest entry has this `id`, has added at most `limit`.
    async fn is_within(&self, limit: u32, id: i64) -> Result<bool, StoreError> {
        const LAST_ID: &str = "SELECT seq FROM sqlite_sequence WHERE name = 'steady_outbox'";
        let is_within = || id - self.additions.committed.load(Relaxed) <= limit.into();
        if !is_within()
            && let Some(row) = self.read_committed(query(LAST_ID)).await?.first()
        {
            self.additions.committed.fetch_max(row.try_get(0).map_err(failed)?, Relaxed);
        }
        Ok(is_within())
    }
}

#[async_trait]
impl OutboxStore for SqliteStore {
    async fn settle_and_claim(
        &self,
        outbox: &str,
        settlements: &[Settlement],
        claim: ClaimRequest,
    ) -> Result<Claimed, StoreError> {
        let settlements: Vec<_> = settlements.iter().map(to_json).collect();
        let round = query(ROUND.clone())
            .bind(outbox)
            .bind(format!("[{}]", settlements.join(",")))
            .bind(claim.token)
            .bind(whole_millis(claim.lease))
            .bind(claim.limit)
            .bind(claim.retries)
            .bind(claim.lost);
        outbox::entries(&self.change(round).await?)
    }

    async fn stats(&self, outbox: &str) -> Result<BacklogStats, StoreError> {
        let count = query(statement(outbox::stats_sql(TABLE, NOW))).bind(outbox);
        outbox::stats(&self.read_committed(count).await?)
    }

    async fn set_aside(&self, outbox: &str, after: i64) -> Result<Vec<OutboxEntry>, StoreError> {
        let page = query(statement(outbox::set_aside_sql(TABLE, NOW))).bind(outbox).bind(after);
        Ok(outbox::entries(&self.read_committed(page).await?)?.entries)
    }

    fn wakeups(&self, _: &str) -> BoxStream<'static, ()> {
        let wakeups = stream::unfold(self.additions.wakeups.subscribe(), |mut added| async {
            added.changed().await.ok().map(|()| ((), added))
        });
        wakeups.boxed()
    }
}

#[async_trait]
impl OutboxWriter for SqliteStore {
    type Connection = SqliteConnection;

    async fn add(
        &self,
        transaction: &mut SqliteConnection,
        entry: NewEntry<'_>,
        limit: u32,
    ) -> Result<bool, StoreError> {
        let NewEntry { outbox, key, ordering, payload } = entry;
        let sql = statement(outbox::insert_sql(TABLE, NOW));
        let insert = query(sql).bind(outbox).bind(key.as_str()).bind(ordering).bind(payload);
        // The insert comes first, since it takes the write lock that keeps the count still.
        let id = insert.execute(&mut *transaction).await.map_err(failed)?.last_insert_rowid();
        let within = self.is_within(limit, id).await;
        if let Ok(true) = within {
            self.additions.wakeups.send_replace(());
        } else {
            let delete = query("DELETE FROM steady_outbox WHERE id = $1").bind(id);
            delete.execute(transaction).await.map_err(failed)?;
        }
        within
    }
}
