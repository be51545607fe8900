use std::{
    cmp::Reverse,
    collections::{BinaryHeap, hash_map},
    fmt,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use foldhash::HashMap;
use futures_util::{StreamExt, stream};
use tokio::time::Instant;
use tower_steady_core::layer::lock;

use crate::{
    Listing, Record, RecordId, State, Store, StoreError,
    store::{Fence, Records},
};

/// What a record costs in the tables, besides its id and data.
const OVERHEAD: usize = 256;
/// Threads seldom meet on one lock, and a table that grows holds up only a part of the keys.
const SHARDS: usize = 32;

/// Records in this process's memory, for leased mode.
///
/// They are lost when the process ends and unseen by its replicas, so this suits tests and single
/// processes. When it is full it refuses new keys: it never evicts. Clones share their records.
#[derive(Clone)]
pub struct MemoryStore(Arc<Inner>);

struct Inner {
    max_records: usize,
    max_bytes: usize,
    /// Times are counted from here, on tokio's clock.
    epoch: (Instant, SystemTime),
    shards: [Shard; SHARDS],
    used: Used,
}

#[derive(Default)]
#[repr(align(128))]
struct Shard(Mutex<Table>);

#[derive(Default)]
#[repr(align(128))]
struct Used {
    records: AtomicUsize,
    bytes: AtomicUsize,
}

#[derive(Default)]
struct Table {
    rows: HashMap<[u8; 16], Box<Row>>,
    /// When to look at each finished row. It may have been replaced since.
    expiries: BinaryHeap<Reverse<(Duration, [u8; 16])>>,
}

/// Its record holds points in time: `ttl` is when it runs out, and `age` when it was claimed.
struct Row {
    id: RecordId,
    record: Record,
}

impl Row {
    fn read(&self, now: Duration) -> Option<Record> {
        let Record { ttl: until, age: claimed, .. } = self.record;
        let (ttl, age) = (until.saturating_sub(now), now.saturating_sub(claimed));
        self.is_live(now).then(|| Record { ttl, age, ..self.record.clone() })
    }

    fn is_live(&self, now: Duration) -> bool {
        self.record.state == State::Running || self.record.ttl > now
    }

    fn size(&self) -> usize {
        OVERHEAD + self.id.as_bytes().len() + self.record.data.len()
    }
}

impl Used {
    fn remove(&self, row: &Row) {
        self.records.fetch_sub(1, Relaxed);
        self.bytes.fetch_sub(row.size(), Relaxed);
    }
}

impl Table {
    fn read(&self, id: &RecordId, now: impl FnOnce() -> Duration) -> Option<Record> {
        self.rows.get(id.digest())?.read(now())
    }

    /// The record as a row holds it.
    fn schedule(
        &mut self,
        id: &RecordId,
        record: &Record,
        claimed: Duration,
        now: Duration,
    ) -> Record {
        let until = now.saturating_add(record.ttl);
        if record.state != State::Running {
            self.expiries.push(Reverse((until, *id.digest())));
        }
        Record { ttl: until, age: claimed, ..record.clone() }
    }

    fn sweep(&mut self, limit: usize, now: Duration, used: &Used) -> usize {
        let mut swept = 0;
        while let Some(&Reverse((until, digest))) = self.expiries.peek()
            && until <= now
            && swept < limit
        {
            self.expiries.pop();
            if let hash_map::Entry::Occupied(row) = self.rows.entry(digest)
                && !row.get().is_live(now)
            {
                used.remove(&row.remove());
                swept += 1;
            }
        }
        swept
    }
}

impl MemoryStore {
    /// A store for a million records, or 1 GiB.
    pub fn new() -> Self {
        Self::with_capacity(1_000_000, 1 << 30)
    }

    /// A store that refuses new keys once it holds this many records or bytes.
    pub fn with_capacity(max_records: usize, max_bytes: usize) -> Self {
        let epoch = (Instant::now(), SystemTime::now());
        let (shards, used) = Default::default();
        Self(Arc::new(Inner { max_records, max_bytes, epoch, shards, used }))
    }

    /// How many records it holds, counting expired ones that are not yet swept.
    pub fn len(&self) -> usize {
        self.0.used.records.load(Relaxed)
    }

    /// Whether it holds no record.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn clock(&self) -> Duration {
        self.0.epoch.0.elapsed()
    }

    fn table(&self, id: &RecordId) -> MutexGuard<'_, Table> {
        lock(&self.0.shards[usize::from(id.digest()[0]) % SHARDS].0)
    }

    /// Counts one more record, if there is room for it.
    fn reserve(&self) -> bool {
        let Inner { max_records, max_bytes, used, .. } = &*self.0;
        let one_more = |records| (records < *max_records).then(|| records + 1);
        used.bytes.load(Relaxed) < *max_bytes
            && used.records.try_update(Relaxed, Relaxed, one_more).is_ok()
    }

    pub(crate) fn claim_now(
        &self,
        id: &RecordId,
        record: &Record,
    ) -> Result<Option<Record>, StoreError> {
        loop {
            let mut table = self.table(id);
            let now = self.clock();
            if let Some(found) = table.read(id, || now) {
                return Ok(Some(found));
            }
            if self.reserve() {
                let row =
                    Box::new(Row { id: id.clone(), record: table.schedule(id, record, now, now) });
                self.0.used.bytes.fetch_add(row.size(), Relaxed);
                if let Some(expired) = table.rows.insert(*id.digest(), row) {
                    self.0.used.remove(&expired);
                }
                return Ok(None);
            }
            drop(table);
            if self.sweep_now(SHARDS) == 0 {
                return Err(StoreError::unwritten("the memory store is full of live records"));
            }
        }
    }

    pub(crate) fn swap_now(&self, id: &RecordId, fence: Fence, next: Option<&Record>) -> bool {
        let mut table = self.table(id);
        let now = self.clock();
        let passes =
            |held: &&Record| held.token == fence.token && (!fence.lapsed || held.ttl <= now);
        let held = table.rows.get(id.digest()).map(|row| &row.record).filter(passes);
        let Some(claimed) = held.map(|held| held.age) else { return false };
        let next = next.map(|next| table.schedule(id, next, claimed, now));
        if let hash_map::Entry::Occupied(mut row) = table.rows.entry(*id.digest()) {
            match next {
                Some(next) => {
                    let growth = next.data.len().wrapping_sub(row.get().record.data.len());
                    self.0.used.bytes.fetch_add(growth, Relaxed);
                    row.get_mut().record = next;
                }
                None => self.0.used.remove(&row.remove()),
            }
        }
        true
    }

    pub(crate) fn get_now(&self, id: &RecordId) -> Option<Record> {
        self.table(id).read(id, || self.clock())
    }

    fn sweep_now(&self, limit: usize) -> usize {
        let now = self.clock();
        let sweep =
            |swept, shard: &Shard| swept + lock(&shard.0).sweep(limit - swept, now, &self.0.used);
        self.0.shards.iter().fold(0, sweep)
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

#[async_trait]
impl Store for MemoryStore {
    async fn claim(&self, id: &RecordId, record: &Record) -> Result<Option<Record>, StoreError> {
        self.claim_now(id, record)
    }

    async fn swap(
        &self,
        id: &RecordId,
        fence: Fence,
        next: Option<&Record>,
    ) -> Result<bool, StoreError> {
        Ok(self.swap_now(id, fence, next))
    }

    async fn get(&self, id: &RecordId) -> Result<Option<Record>, StoreError> {
        Ok(self.get_now(id))
    }

    fn list<'a>(&'a self, namespace: &'a str, listing: Listing) -> Records<'a> {
        let page = move |shard: &Shard| {
            let (table, now) = (lock(&shard.0), self.clock());
            let rows = table.rows.values().filter(|row| {
                (listing == Listing::All || row.record.state == State::Running)
                    && row.id.namespace() == namespace
            });
            rows.filter_map(|row| Some((row.id.clone(), row.read(now)?))).collect::<Vec<_>>()
        };
        stream::iter(self.0.shards.iter().flat_map(page)).map(Ok).boxed()
    }

    async fn sweep(&self, limit: usize) -> Result<usize, StoreError> {
        Ok(self.sweep_now(limit))
    }

    async fn now(&self) -> Result<SystemTime, StoreError> {
        Ok(self.0.epoch.1 + self.clock())
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").field("len", &self.len()).finish_non_exhaustive()
    }
}
