mod row;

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
use tower_steady_internal::lock;

use self::row::{Row, Time};
use crate::{
    Listing, Record, RecordId, State, Store, StoreError,
    store::{Fence, Records},
};

/// With this many shards, threads seldom wait for one lock, and a table that is growing holds up
/// only a part of the keys.
const SHARDS: usize = 32;

/// Records in this process's memory, for leased mode.
///
/// They are lost when the process ends and unseen by its replicas, so this suits tests and single
/// processes. When it is full it refuses new keys: it never evicts. Clones share their records.
#[derive(Clone)]
pub struct MemoryStore(Arc<SharedStore>);

struct SharedStore {
    max_records: usize,
    max_bytes: usize,
    /// Times are counted from here, on tokio's clock.
    epoch: (Instant, SystemTime),
    shards: [Shard; SHARDS],
    used: Used,
}

#[derive(Default)]
#[repr(align(128))]
struct Shard(Mutex<ShardRows>);

#[derive(Default)]
#[repr(align(128))]
struct Used {
    records: AtomicUsize,
    bytes: AtomicUsize,
}

#[derive(Default)]
struct ShardRows {
    rows: HashMap<[u8; 16], Row>,
    /// When each finished row is due to expire. The row may have been replaced since, so it is
    /// checked again then.
    expiries: BinaryHeap<Reverse<(Time, [u8; 16])>>,
}

impl Used {
    fn remove(&self, row: &Row) {
        self.records.fetch_sub(1, Relaxed);
        self.bytes.fetch_sub(row.size(), Relaxed);
    }
}

impl ShardRows {
    fn schedule(&mut self, id: &RecordId, state: State, until: Time) {
        if state != State::Running {
            self.expiries.push(Reverse((until, *id.digest())));
        }
    }

    fn sweep(&mut self, limit: usize, now: Time, used: &Used) -> usize {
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
        Self(Arc::new(SharedStore { max_records, max_bytes, epoch, shards, used }))
    }

    /// How many records it holds, counting expired ones that are not yet swept.
    pub fn len(&self) -> usize {
        self.0.used.records.load(Relaxed)
    }

    /// Whether it holds no record.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn clock(&self) -> Time {
        self.0.epoch.0.elapsed().as_nanos() as Time
    }

    fn table(&self, id: &RecordId) -> MutexGuard<'_, ShardRows> {
        lock(&self.0.shards[usize::from(id.digest()[0]) % SHARDS].0)
    }

    /// Counts one more record, if there is room for it.
    fn reserve(&self) -> bool {
        let SharedStore { max_records, max_bytes, used, .. } = &*self.0;
        let one_more = |records| (records < *max_records).then(|| records + 1);
        used.bytes.load(Relaxed) < *max_bytes
            && used.records.fetch_update(Relaxed, Relaxed, one_more).is_ok()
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
        let now = self.clock();
        loop {
            let mut table = self.table(id);
            if let Some(found) = table.rows.get(id.digest()).and_then(|row| row.read(now)) {
                return Ok(Some(found));
            }
            if self.reserve() {
                let row = Row::new(id, record, now);
                table.schedule(id, row.state, row.until);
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

    async fn swap(
        &self,
        id: &RecordId,
        fence: Fence,
        next: Option<&Record>,
    ) -> Result<bool, StoreError> {
        let now = self.clock();
        let next = next.map(|next| Row::new(id, next, now));
        let mut table = self.table(id);
        let hash_map::Entry::Occupied(mut held) = table.rows.entry(*id.digest()) else {
            return Ok(false);
        };
        if held.get().token != fence.token || (fence.lapsed && held.get().until > now) {
            return Ok(false);
        }
        let Some(mut next) = next else {
            self.0.used.remove(&held.remove());
            return Ok(true);
        };
        let (state, until) = (next.state, next.until);
        next.claimed = held.get().claimed;
        self.0.used.bytes.fetch_add(next.size().wrapping_sub(held.get().size()), Relaxed);
        held.insert(next);
        table.schedule(id, state, until);
        Ok(true)
    }

    async fn get(&self, id: &RecordId) -> Result<Option<Record>, StoreError> {
        Ok(self.peek(id))
    }

    fn peek(&self, id: &RecordId) -> Option<Record> {
        self.table(id).rows.get(id.digest())?.read(self.clock())
    }

    fn list<'a>(&'a self, namespace: &'a str, listing: Listing) -> Records<'a> {
        let page = move |shard: &Shard| {
            let (table, now) = (lock(&shard.0), self.clock());
            let wanted = |row: &&Row| listing == Listing::All || !row.state.is_resolved();
            let rows = table.rows.values().filter(wanted).filter_map(|row| {
                Some((row.id().filter(|id| id.namespace() == namespace)?, row.read(now)?))
            });
            rows.collect::<Vec<_>>()
        };
        stream::iter(self.0.shards.iter().flat_map(page)).map(Ok).boxed()
    }

    async fn sweep(&self, limit: usize) -> Result<usize, StoreError> {
        Ok(self.sweep_now(limit))
    }

    async fn now(&self) -> Result<SystemTime, StoreError> {
        Ok(self.0.epoch.1 + Duration::from_nanos(self.clock()))
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").field("len", &self.len()).finish_non_exhaustive()
    }
}
