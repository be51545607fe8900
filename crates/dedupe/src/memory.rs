use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap, hash_map},
    fmt,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use futures_util::{StreamExt, stream};
use tokio::time::Instant;
use tower_steady_core::layer::lock;

use crate::{
    Listing, Record, RecordId, State, Store, StoreError,
    store::{Fence, Records},
};

/// What a record costs in the tables, besides its id and data.
const OVERHEAD: usize = 256;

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
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    rows: HashMap<[u8; 16], Row>,
    /// When to look at each finished row. It may have been replaced since.
    expiries: BinaryHeap<Reverse<(Duration, [u8; 16])>>,
    bytes: usize,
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

impl Table {
    fn write(&mut self, id: &RecordId, record: &Record, claimed: Duration, now: Duration) {
        let until = now.saturating_add(record.ttl);
        if record.state != State::Running {
            self.expiries.push(Reverse((until, *id.digest())));
        }
        let row =
            Row { id: id.clone(), record: Record { ttl: until, age: claimed, ..record.clone() } };
        self.bytes += row.size();
        self.bytes -= self.rows.insert(*id.digest(), row).map_or(0, |old| old.size());
    }

    fn sweep(&mut self, limit: usize, now: Duration) -> usize {
        let mut swept = 0;
        while let Some(&Reverse((until, digest))) = self.expiries.peek()
            && until <= now
            && swept < limit
        {
            self.expiries.pop();
            if let hash_map::Entry::Occupied(row) = self.rows.entry(digest)
                && !row.get().is_live(now)
            {
                self.bytes -= row.remove().size();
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
        Self(Arc::new(Inner { max_records, max_bytes, epoch, table: Mutex::default() }))
    }

    /// How many records it holds, counting expired ones that are not yet swept.
    pub fn len(&self) -> usize {
        lock(&self.0.table).rows.len()
    }

    /// Whether it holds no record.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn clock(&self) -> Duration {
        self.0.epoch.0.elapsed()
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
        let mut table = lock(&self.0.table);
        if let Some(found) = table.rows.get(id.digest()).and_then(|row| row.read(now)) {
            return Ok(Some(found));
        }
        while table.rows.len() >= self.0.max_records || table.bytes >= self.0.max_bytes {
            if table.sweep(1, now) == 0 {
                return Err(StoreError::unwritten("the memory store is full of live records"));
            }
        }
        table.write(id, record, now, now);
        Ok(None)
    }

    async fn swap(
        &self,
        id: &RecordId,
        fence: Fence,
        next: Option<&Record>,
    ) -> Result<bool, StoreError> {
        let now = self.clock();
        let mut table = lock(&self.0.table);
        let passes = |Row { record, .. }: &&Row| {
            record.token == fence.token && (!fence.lapsed || record.ttl <= now)
        };
        let Some(row) = table.rows.get(id.digest()).filter(passes) else { return Ok(false) };
        let (claimed, size) = (row.record.age, row.size());
        if let Some(next) = next {
            table.write(id, next, claimed, now);
        } else {
            table.rows.remove(id.digest());
            table.bytes -= size;
        }
        Ok(true)
    }

    async fn get(&self, id: &RecordId) -> Result<Option<Record>, StoreError> {
        let now = self.clock();
        Ok(lock(&self.0.table).rows.get(id.digest()).and_then(|row| row.read(now)))
    }

    fn list<'a>(&'a self, namespace: &'a str, listing: Listing) -> Records<'a> {
        let now = self.clock();
        let table = lock(&self.0.table);
        let rows = table.rows.values().filter(|Row { id, record }| {
            (listing == Listing::All || record.state == State::Running)
                && id.namespace() == namespace
        });
        let found: Vec<_> = rows.filter_map(|row| Some((row.id.clone(), row.read(now)?))).collect();
        stream::iter(found).map(Ok).boxed()
    }

    async fn sweep(&self, limit: usize) -> Result<usize, StoreError> {
        Ok(lock(&self.0.table).sweep(limit, self.clock()))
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
