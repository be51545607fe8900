//! One outbox's table in memory, on tokio's clock, behind a link that can fail.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt};
use itertools::Itertools;
use tokio::{
    sync::OwnedMutexGuard,
    time::{Instant, sleep},
};
use tower_steady::{
    dedupe::StoreError,
    outbox::{BacklogStats, store::*},
};

/// What happens to one commit on its way to the table and back.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Link {
    Up,
    Down,
    LostReply,
    /// The caller gets an error, and the commit is made this much later.
    LateRequest(Duration),
    LateReply(Duration),
}

/// A bug that the simulation must catch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Plant {
    ForgetsCrashedClaims,
    IgnoresOrder,
    RemovesRetries,
}

#[derive(Clone)]
pub(crate) struct Model {
    table: Arc<Mutex<Table>>,
    turn: Arc<tokio::sync::Mutex<()>>,
    link: Arc<dyn Fn() -> Link + Send + Sync>,
    plant: Option<Plant>,
    is_distant: bool,
    epoch: Instant,
}

#[derive(Default)]
struct Table {
    rows: BTreeMap<i64, Row>,
    pauses: HashMap<String, i64>,
    last_id: i64,
    rounds: usize,
}

impl Default for Model {
    fn default() -> Self {
        Self::with_plant(None)
    }
}

impl Model {
    pub(crate) fn with_plant(plant: Option<Plant>) -> Self {
        let (table, turn) = Default::default();
        let link = Arc::new(|| Link::Up);
        Self { table, turn, link, plant, is_distant: false, epoch: Instant::now() }
    }

    /// A store to which each call takes 10 ms, and each 2,000 bytes that it reads 1 ms more.
    pub(crate) fn distant() -> Self {
        Self { is_distant: true, ..Self::default() }
    }

    async fn travel(&self, bytes: usize) {
        if self.is_distant {
            sleep(Duration::from_millis(10 + bytes as u64 / 2000)).await;
        }
    }

    /// The same table, as one process reaches it.
    pub(crate) fn behind(&self, link: impl Fn() -> Link + Send + Sync + 'static) -> Self {
        Self { link: Arc::new(link), ..self.clone() }
    }

    /// The same table for one process, which commits nothing once the closure has been called.
    pub(crate) fn until_crash(&self) -> (Self, impl FnOnce() + use<>) {
        let alive = Arc::new(());
        let watched = Arc::downgrade(&alive);
        let link = move || watched.upgrade().map_or(Link::Down, |_| Link::Up);
        (self.behind(link), || drop(alive))
    }

    pub(crate) fn rounds(&self) -> usize {
        self.table.lock().unwrap().rounds
    }

    fn now(&self) -> i64 {
        1 + self.epoch.elapsed().as_millis() as i64
    }
}

struct Transaction {
    model: Model,
    now: i64,
    /// Each row that it has written, or `None` for one that it has deleted.
    written: BTreeMap<i64, Option<Row>>,
    pauses: HashMap<String, i64>,
    _turn: OwnedMutexGuard<()>,
}

impl Transaction {
    fn select(&self, wanted: impl Fn(&Row) -> bool) -> Vec<Row> {
        let table = self.model.table.lock().unwrap();
        let rows = table.rows.values();
        let seen =
            rows.filter_map(|row| self.written.get(&row.id).map_or(Some(row), Option::as_ref));
        seen.filter(|row| wanted(row)).cloned().collect()
    }

    /// Takes the time of a call that reads `bytes`, unless its batch is empty.
    async fn call<T>(&self, batch: &[T], bytes: usize) {
        if !batch.is_empty() {
            self.model.travel(bytes).await;
        }
    }

    fn get(&self, id: i64) -> Option<Row> {
        let committed = || self.model.table.lock().unwrap().rows.get(&id).cloned();
        self.written.get(&id).cloned().unwrap_or_else(committed)
    }

    fn publish(self) {
        let mut table = self.model.table.lock().unwrap();
        for (id, row) in self.written {
            match row {
                Some(row) => table.rows.insert(id, row),
                None => table.rows.remove(&id),
            };
        }
        table.pauses = self.pauses;
        table.rounds += 1;
    }
}

fn is_in(queue: Queue, row: &Row) -> bool {
    row.state == State::Ready && (row.attempts == 0) == (queue == Queue::New)
}

#[async_trait]
impl OutboxTransaction for Transaction {
    fn now(&self) -> i64 {
        self.now
    }

    async fn rows(&mut self, ids: &[i64]) -> Result<Vec<Row>, StoreError> {
        Ok(ids.iter().filter_map(|&id| self.get(id)).collect())
    }

    async fn due(&mut self, limit: u32) -> Result<Vec<Row>, StoreError> {
        self.model.travel(0).await;
        let earliest = |states: &[State], time: fn(&Row) -> i64| {
            let rows = self.select(|row| states.contains(&row.state) && time(row) <= self.now);
            rows.into_iter().sorted_by_key(time).take(limit as usize)
        };
        let mut rows = earliest(&[State::Scheduled], |row| row.due_at)
            .chain(earliest(&[State::Delayed], |row| row.due_at))
            .chain(earliest(&[State::Ready, State::Behind], |row| {
                row.expires_at.unwrap_or(i64::MAX)
            }))
            .collect_vec();
        if self.model.plant == Some(Plant::ForgetsCrashedClaims) {
            rows.iter_mut().for_each(|row| row.claimed_at = None);
        }
        Ok(rows)
    }

    async fn destinations(
        &mut self,
        queue: Queue,
        from: &str,
        limit: u32,
    ) -> Result<Vec<String>, StoreError> {
        self.model.travel(0).await;
        let rows = self.select(|row| is_in(queue, row) && *row.destination >= *from);
        Ok(rows
            .into_iter()
            .map(|row| row.destination)
            .sorted()
            .dedup()
            .take(limit as usize)
            .collect())
    }

    async fn ready(&mut self, queue: Queue, asked: &[(&str, u32)]) -> Result<Vec<Row>, StoreError> {
        let mut rows = self.select(|row| is_in(queue, row));
        if queue == Queue::Repeats {
            rows.sort_by_key(|row| (row.attempts, -row.id));
        }
        let is_open = |name: &str| self.pauses.get(name).is_none_or(|&until| until <= self.now);
        let mut room = HashMap::<_, _>::from_iter(asked.iter().copied().filter(|it| is_open(it.0)));
        rows.retain(|row| {
            room.get_mut(&*row.destination)
                .filter(|left| **left > 0)
                .map(|left| *left -= 1)
                .is_some()
        });
        rows.iter_mut()
            .filter(|row| row.payload.len() > SMALL_PAYLOAD)
            .for_each(|row| row.payload.clear());
        self.call(asked, rows.iter().map(|row| row.payload.len()).sum()).await;
        Ok(rows)
    }

    async fn payloads(&mut self, ids: &[i64]) -> Result<BTreeMap<i64, Bytes>, StoreError> {
        let rows = ids.iter().filter_map(|&id| self.get(id)).collect_vec();
        self.call(ids, rows.iter().map(|row| row.payload.len()).sum()).await;
        Ok(rows.into_iter().map(|row| (row.id, row.payload)).collect())
    }

    async fn behind_uncommitted(&mut self, _: &[i64]) -> Result<Vec<i64>, StoreError> {
        Ok(Vec::new())
    }

    async fn firsts(&mut self, orderings: &[&str]) -> Result<Vec<Row>, StoreError> {
        let rows =
            self.select(|row| row.ordering.as_deref().is_some_and(|it| orderings.contains(&it)));
        if self.model.plant == Some(Plant::IgnoresOrder) {
            return Ok(rows);
        }
        let in_order = rows.into_iter().sorted_by_key(|row| row.attempts == 0);
        Ok(in_order.unique_by(|row| row.ordering.clone()).collect())
    }

    async fn update(&mut self, rows: &[(i64, Row)]) -> Result<(), StoreError> {
        self.call(rows, 0).await;
        for (fence, row) in rows {
            let Some(stored) = self.get(row.id).filter(|it| it.token == *fence) else { continue };
            let row = Row { payload: stored.payload, ..row.clone() };
            let is_retry = row.state == State::Scheduled && row.claimed_at.is_none();
            let is_lost = is_retry && self.model.plant == Some(Plant::RemovesRetries);
            self.written.insert(row.id, (!is_lost).then_some(row));
        }
        Ok(())
    }

    async fn delete(&mut self, rows: &[&Row]) -> Result<(), StoreError> {
        for row in rows {
            if self.get(row.id).is_some_and(|stored| stored.key == row.key) {
                self.written.insert(row.id, None);
            }
        }
        Ok(())
    }

    async fn pauses(&mut self, destinations: &[&str]) -> Result<BTreeMap<String, i64>, StoreError> {
        self.call(destinations, 0).await;
        let ends = destinations.iter().filter_map(|&name| self.pauses.get_key_value(name));
        Ok(ends.map(|(name, &end)| (name.clone(), end)).collect())
    }

    async fn pause(&mut self, ends: &[(&str, i64)]) -> Result<(), StoreError> {
        self.call(ends, 0).await;
        self.pauses.extend(ends.iter().map(|&(name, end)| (name.into(), end)));
        Ok(())
    }

    async fn commit(self: Box<Self>) -> Result<(), StoreError> {
        sleep(Duration::from_millis(1)).await;
        match (self.model.link)() {
            Link::Up => {
                self.publish();
                return Ok(());
            }
            Link::Down => {}
            Link::LostReply => self.publish(),
            Link::LateRequest(delay) => drop(tokio::spawn(async move {
                sleep(delay).await;
                self.publish();
            })),
            Link::LateReply(delay) => {
                self.publish();
                sleep(delay).await;
                return Ok(());
            }
        }
        Err(StoreError::new("no reply"))
    }
}

#[async_trait]
impl OutboxStore for Model {
    async fn lock(&self, _: &str) -> Result<Box<dyn OutboxTransaction>, StoreError> {
        let _turn = self.turn.clone().lock_owned().await;
        let (model, pauses) = (self.clone(), self.table.lock().unwrap().pauses.clone());
        Ok(Box::new(Transaction {
            model,
            now: self.now(),
            written: BTreeMap::new(),
            pauses,
            _turn,
        }))
    }

    async fn stats(
        &self,
        _: &str,
        destination: Option<&str>,
    ) -> Result<Vec<(String, BacklogStats)>, StoreError> {
        let mut counts = BTreeMap::<_, BacklogStats>::new();
        for row in self.table.lock().unwrap().rows.values() {
            let stats = counts.entry(row.destination.clone()).or_default();
            let (count, age) = match row.state {
                State::SetAside => (&mut stats.set_aside, &mut stats.set_aside_age),
                _ => (&mut stats.waiting, &mut stats.lag),
            };
            let own_age = Duration::from_millis((self.now() - row.added_at).max(0) as u64);
            (*count, *age) = (*count + 1, own_age.max(*age));
        }
        counts.retain(|name, _| destination.is_none_or(|it| it == name));
        self.travel(counts.values().map(|it| 1000 * it.waiting as usize).sum()).await;
        Ok(counts.into_iter().collect())
    }

    async fn list(
        &self,
        _: &str,
        destination: Option<&str>,
        filter: Filter,
        after: i64,
    ) -> Result<Page, StoreError> {
        let (table, now) = (self.table.lock().unwrap(), self.now());
        let rows = table.rows.range(after + 1..).map(|(_, row)| row).filter(|row| {
            destination.is_none_or(|it| it == row.destination)
                && (row.state == State::SetAside) == (filter == Filter::SetAside)
        });
        Ok(Page { now, rows: rows.take(32).cloned().collect() })
    }

    fn wakeups(&self, _: &str) -> BoxStream<'static, ()> {
        stream::empty().boxed()
    }
}

#[async_trait]
impl OutboxWriter for Model {
    type Connection = ();

    async fn add(&self, _: &mut (), new: NewEntry<'_>, _: u32) -> Result<bool, StoreError> {
        let mut table = self.table.lock().unwrap();
        let due_at = self.now() + new.delay.as_millis() as i64;
        table.last_id += 1;
        let row = Row {
            id: table.last_id,
            key: new.key.clone(),
            destination: new.destination.into(),
            ordering: new.ordering.map(Into::into),
            label: new.label.map(Into::into),
            trace: new.trace.map(Into::into),
            payload: new.payload.to_vec().into(),
            added_at: due_at,
            state: new.state,
            token: 0,
            attempts: 0,
            reason: None,
            due_at,
            claimed_at: None,
            doubted_at: None,
            was_abandoned: false,
            expires_at: Some(due_at + new.max_age.as_millis() as i64),
        };
        table.rows.insert(row.id, row);
        Ok(true)
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Model")
    }
}
