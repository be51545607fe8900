//! The outbox's store, written once for both SQL databases over a [`Session`] that runs statements.

mod statements;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use serde_json::to_string as json;
use tower_steady_dedupe::{StoreError, store::async_trait};
use tower_steady_outbox::{
    BacklogStats, SetAsideReason,
    store::{Filter, NewEntry, OutboxTransaction, Page, Queue, Row, State},
};

pub(crate) use self::statements::{Dialect, Statements};
use crate::{
    format::{damaged, millis},
    values::{Columns, Sql, Value},
};

/// A connection that runs the outbox's statements.
pub(crate) trait Session: Send {
    type Row: Columns + Send;

    fn run(
        &mut self,
        sql: &Sql,
        values: &[Value<'_>],
    ) -> impl Future<Output = Result<Vec<Self::Row>, StoreError>> + Send;

    /// Commits the transaction that the session is in, if any.
    fn finish(self) -> impl Future<Output = Result<(), StoreError>> + Send;
}

/// The values for [`Statements::insert`].
pub(crate) fn new_entry(entry: NewEntry<'_>) -> [Value<'_>; 10] {
    let whole_millis = |time: Duration| time.as_nanos().div_ceil(1_000_000).min(1 << 60) as i64;
    [
        entry.outbox.into(),
        entry.key.as_str().into(),
        entry.destination.into(),
        Value::Text(entry.ordering),
        Value::Text(entry.label),
        Value::Text(entry.trace),
        Value::Bytes(entry.payload),
        Value::Integer(entry.state as i64),
        Value::Integer(whole_millis(entry.delay)),
        Value::Integer(whole_millis(entry.max_age)),
    ]
}

pub(crate) async fn stats(
    mut session: impl Session,
    statements: &Statements,
    outbox: &str,
    destination: Option<&str>,
) -> Result<Vec<(String, BacklogStats)>, StoreError> {
    let rows = match destination {
        Some(name) => {
            session.run(&statements.destination_stats, &[outbox.into(), name.into()]).await
        }
        None => session.run(&statements.stats, &[outbox.into()]).await,
    }?;
    session.finish().await?;
    let counts = rows.iter().map(|row| {
        let stats = BacklogStats {
            waiting: row.integer(1)?.unsigned_abs(),
            lag: millis(row.integer(2)?),
            set_aside: row.integer(3)?.unsigned_abs(),
            set_aside_age: millis(row.integer(4)?),
        };
        Ok((row.text(0)?, stats))
    });
    counts.collect()
}

pub(crate) async fn list(
    mut session: impl Session,
    statements: &Statements,
    outbox: &str,
    destination: Option<&str>,
    filter: Filter,
    after: i64,
) -> Result<Page, StoreError> {
    let sql = if destination.is_some() { &statements.destination_list } else { &statements.list };
    let mut values = vec![outbox.into(), Value::Integer(after)];
    values.extend(destination.map(Value::from));
    let rows = session.run(&sql[filter as usize], &values).await?;
    session.finish().await?;
    let now = rows.first().map_or(Ok(0), |row| row.integer(17))?;
    Ok(Page { now, rows: entries(&rows)? })
}

/// A session that has begun a transaction, and has its turn on `outbox`.
pub(crate) struct Transaction<S> {
    pub(crate) session: S,
    pub(crate) statements: Arc<Statements>,
    pub(crate) outbox: String,
    pub(crate) now: i64,
}

impl<S: Session> Transaction<S> {
    /// Runs the statement that `choose` picks, on the outbox's name and then `values`.
    async fn run(
        &mut self,
        choose: impl FnOnce(&Statements) -> &Sql,
        values: &[Value<'_>],
    ) -> Result<Vec<S::Row>, StoreError> {
        let values = [&[self.outbox.as_str().into()], values].concat();
        self.session.run(choose(&self.statements), &values).await
    }

    /// As [`run`](Self::run), with a JSON array or object before `values`. An empty one is not sent.
    async fn run_batch(
        &mut self,
        choose: impl FnOnce(&Statements) -> &Sql,
        batch: serde_json::Result<String>,
        values: &[Value<'_>],
    ) -> Result<Vec<S::Row>, StoreError> {
        match &*batch.map_err(StoreError::unwritten)? {
            "[]" | "{}" => Ok(Vec::new()),
            batch => self.run(choose, &[&[batch.into()], values].concat()).await,
        }
    }
}

#[async_trait]
impl<S: Session> OutboxTransaction for Transaction<S> {
    fn now(&self) -> i64 {
        self.now
    }

    async fn rows(&mut self, ids: &[i64]) -> Result<Vec<Row>, StoreError> {
        entries(&self.run_batch(|all| &all.rows, json(ids), &[]).await?)
    }

    async fn due(&mut self, limit: u32) -> Result<Vec<Row>, StoreError> {
        let values = [self.now, limit.into()].map(Value::Integer);
        entries(&self.run(|all| &all.due, &values).await?)
    }

    async fn destinations(
        &mut self,
        queue: Queue,
        from: &str,
        limit: u32,
    ) -> Result<Vec<String>, StoreError> {
        let values = [from.into(), Value::Integer(limit.into())];
        let rows = self.run(|all| &all.destinations[queue as usize], &values).await?;
        rows.iter().map(|row| row.text(0)).collect()
    }

    async fn ready(&mut self, queue: Queue, asked: &[(&str, u32)]) -> Result<Vec<Row>, StoreError> {
        let largest = asked.iter().map(|&(_, limit)| limit).max().unwrap_or(0);
        let batch = json(&BTreeMap::from_iter(asked.iter().copied()));
        let values = [largest.into(), self.now].map(Value::Integer);
        entries(&self.run_batch(|all| &all.ready[queue as usize], batch, &values).await?)
    }

    async fn payloads(&mut self, ids: &[i64]) -> Result<BTreeMap<i64, Bytes>, StoreError> {
        let rows = self.run_batch(|all| &all.payloads, json(ids), &[]).await?;
        let payloads = rows
            .iter()
            .map(|row| Ok((row.integer(0)?, row.optional_bytes(1)?.ok_or_else(damaged)?.into())));
        payloads.collect()
    }

    async fn behind_uncommitted(&mut self, ids: &[i64]) -> Result<Vec<i64>, StoreError> {
        let sql = self.statements.behind_uncommitted.as_ref().filter(|_| !ids.is_empty());
        let Some(sql) = sql else { return Ok(Vec::new()) };
        let batch = json(ids).map_err(StoreError::unwritten)?;
        let rows = self.session.run(sql, &[(&*self.outbox).into(), (&*batch).into()]).await?;
        rows.iter().map(|row| row.integer(0)).collect()
    }

    async fn firsts(&mut self, orderings: &[&str]) -> Result<Vec<Row>, StoreError> {
        entries(&self.run_batch(|all| &all.firsts, json(orderings), &[]).await?)
    }

    async fn update(&mut self, rows: &[(i64, Row)]) -> Result<(), StoreError> {
        let batch = BTreeMap::from_iter(rows.iter().map(|(fence, row)| {
            let Row { token, attempts, due_at, claimed_at, doubted_at, expires_at, .. } = row;
            let (key, state) = (row.key.as_str(), row.state as i64);
            let reason = row.reason.map(|reason| reason as i64);
            let fields = (
                fence,
                key,
                state,
                token,
                attempts,
                reason,
                due_at,
                claimed_at,
                doubted_at,
                expires_at,
                u8::from(row.was_abandoned),
            );
            (row.id, fields)
        }));
        self.run_batch(|all| &all.update, json(&batch), &[]).await.map(drop)
    }

    async fn delete(&mut self, rows: &[&Row]) -> Result<(), StoreError> {
        let batch = BTreeMap::from_iter(rows.iter().map(|row| (row.id, row.key.as_str())));
        self.run_batch(|all| &all.delete, json(&batch), &[]).await.map(drop)
    }

    async fn pauses(&mut self, destinations: &[&str]) -> Result<BTreeMap<String, i64>, StoreError> {
        let rows = self.run_batch(|all| &all.pauses, json(destinations), &[]).await?;
        rows.iter().map(|row| Ok((row.text(0)?, row.integer(1)?))).collect()
    }

    async fn pause(&mut self, ends: &[(&str, i64)]) -> Result<(), StoreError> {
        let batch = json(&BTreeMap::from_iter(ends.iter().copied()));
        self.run_batch(|all| &all.pause, batch, &[]).await.map(drop)
    }

    async fn commit(self: Box<Self>) -> Result<(), StoreError> {
        self.session.finish().await
    }
}

fn entries(rows: &[impl Columns]) -> Result<Vec<Row>, StoreError> {
    rows.iter().map(entry).collect()
}

fn entry(row: &impl Columns) -> Result<Row, StoreError> {
    Ok(Row {
        id: row.integer(0)?,
        key: row.text(1)?.parse().map_err(|_| damaged())?,
        destination: row.text(2)?,
        ordering: row.optional_text(3)?,
        label: row.optional_text(4)?,
        trace: row.optional_text(5)?,
        added_at: row.integer(6)?,
        state: State::from_number(row.integer(7)?).ok_or_else(damaged)?,
        token: row.integer(8)?,
        attempts: row.integer(9)?.try_into().unwrap_or(u32::MAX),
        reason: row.optional_integer(10)?.map(SetAsideReason::from_number),
        due_at: row.integer(11)?,
        claimed_at: row.optional_integer(12)?,
        doubted_at: row.optional_integer(13)?,
        expires_at: row.optional_integer(14)?,
        was_abandoned: row.integer(15)? != 0,
        payload: row.optional_bytes(16)?.unwrap_or_default().into(),
    })
}
