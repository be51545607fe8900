//! The outbox on PostgreSQL. Its migration has the statements that settle and claim.

use std::time::Duration;

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use sqlx::{PgConnection, PgPool, postgres::PgListener, query};
use tokio::time::{sleep, timeout};
use tower_steady_dedupe::{StoreError, store::async_trait};
use tower_steady_outbox::{
    BacklogStats, OutboxEntry,
    store::{ClaimRequest, Claimed, NewEntry, OutboxStore, OutboxWriter, Settlement},
};

use super::{PgStore, schema::NOW};
use crate::{
    outbox::{self, encode, whole_millis},
    sql::{failed, statement},
};

/// A listener that has heard nothing for this long is replaced, since it may have gone silent.
const LISTEN_FOR: Duration = Duration::from_secs(60);
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(2);

impl PgStore {
    fn outbox_table(&self) -> String {
        format!("{}.steady_outbox", self.schema.name)
    }
}

#[async_trait]
impl OutboxStore for PgStore {
    async fn settle_and_claim(
        &self,
        outbox: &str,
        settlements: &[Settlement],
        claim: ClaimRequest,
    ) -> Result<Claimed, StoreError> {
        let sql = statement(format!(
            "SELECT {} FROM {}.steady_outbox_round($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)",
            outbox::entry_columns(NOW),
            self.schema.name,
        ));
        let (ids, tokens, keys): (Vec<_>, Vec<_>, Vec<_>) =
            settlements.iter().map(|it| (it.id, it.token, it.key.as_str())).collect();
        let (actions, arguments): (Vec<_>, Vec<_>) =
            settlements.iter().map(|it| encode(it.action)).collect();
        let round = query(sql)
            .bind(outbox)
            .bind(ids)
            .bind(tokens)
            .bind(keys)
            .bind(actions)
            .bind(arguments)
            .bind(claim.token)
            .bind(whole_millis(claim.lease))
            .bind(i64::from(claim.limit))
            .bind(i64::from(claim.retries))
            .bind(claim.lost);
        outbox::entries(&self.change(round).await?)
    }

    async fn stats(&self, outbox: &str) -> Result<BacklogStats, StoreError> {
        let sql = statement(outbox::stats_sql(&self.outbox_table(), NOW));
        outbox::stats(&self.read(query(sql).bind(outbox)).await?)
    }

    async fn set_aside(&self, outbox: &str, after: i64) -> Result<Vec<OutboxEntry>, StoreError> {
        let sql = statement(outbox::set_aside_sql(&self.outbox_table(), NOW));
        Ok(outbox::entries(&self.read(query(sql).bind(outbox).bind(after)).await?)?.entries)
    }

    fn wakeups(&self, outbox: &str) -> BoxStream<'static, ()> {
        let start = (self.connections.application.clone(), outbox.to_owned(), None);
        let wakeups = stream::unfold(start, |(pool, outbox, listener)| async {
            let heard = timeout(LISTEN_FOR, next_wakeup(&pool, &outbox, listener)).await;
            if let Ok(Err(_)) = heard {
                sleep(PAUSE_AFTER_ERROR).await;
            }
            Some(((), (pool, outbox, heard.ok().and_then(Result::ok))))
        });
        wakeups.boxed()
    }
}

/// Returns at once with a new listener, since commits may have been missed while there was none.
async fn next_wakeup(
    application: &PgPool,
    outbox: &str,
    listener: Option<PgListener>,
) -> sqlx::Result<PgListener> {
    if let Some(mut listener) = listener {
        while listener.try_recv().await?.is_some_and(|heard| heard.payload() != outbox) {}
        return Ok(listener);
    }
    let options = application.options().clone().min_connections(0).max_connections(1);
    let own = options.connect_lazy_with((*application.connect_options()).clone());
    let mut listener = PgListener::connect_with(&own).await?;
    listener.listen("steady_outbox").await?;
    Ok(listener)
}

#[async_trait]
impl OutboxWriter for PgStore {
    type Connection = PgConnection;

    async fn add(
        &self,
        transaction: &mut PgConnection,
        entry: NewEntry<'_>,
        limit: u32,
    ) -> Result<bool, StoreError> {
        // The count is a setting that ends with the transaction, so no table is read.
        let sql = statement(format!(
            "{} WHERE set_config('steady.outbox_added', (coalesce(nullif(current_setting(\
             'steady.outbox_added', true), ''), '0')::bigint + 1)::text, true)::bigint <= $5",
            outbox::insert_sql(&self.outbox_table(), NOW)
        ));
        let NewEntry { outbox, key, ordering, payload } = entry;
        let insert = query(sql).bind(outbox).bind(key.as_str()).bind(ordering).bind(payload);
        let done = insert.bind(i64::from(limit)).execute(transaction).await.map_err(failed)?;
        Ok(done.rows_affected() == 1)
    }
}
