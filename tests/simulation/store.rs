//! A database that both servers share and that outlives them. Its calls are slow, fail, and lose
//! their replies.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    future::pending,
    sync::Arc,
    time::SystemTime,
};

use futures_util::{StreamExt, stream};
use tokio::time::sleep;
use tower_steady::dedupe::{
    Listing, Record, RecordId, State, Store, StoreError, TransactionalStore,
    store::{Begun, Fence, Hold, HoldOptions, Records, async_trait},
};

use crate::world::{Plant, World, now};

/// The operations that a transaction applies if it commits.
pub(crate) type Writes = Vec<usize>;

#[derive(Default)]
pub(crate) struct Disk {
    /// Each record's `ttl` is when it runs out, and its `age` when it was claimed.
    records: BTreeMap<[u8; 16], Record>,
    held: BTreeSet<[u8; 16]>,
}

impl Disk {
    fn read(&self, id: &RecordId) -> Option<Record> {
        let row = self.records.get(id.digest())?;
        let (ttl, age) = (row.ttl.saturating_sub(now()), now().saturating_sub(row.age));
        (row.state == State::Running || !ttl.is_zero()).then(|| Record { ttl, age, ..row.clone() })
    }

    /// Whether the operation `id` has a call log with `key` in it.
    pub(crate) fn has_logged(&self, id: &RecordId, key: &str) -> bool {
        // A long log moves its older events from its head to pages, which are records of their own.
        let has_key = |record: &Record| String::from_utf8_lossy(&record.data).contains(key);
        self.records.contains_key(id.call_log().digest()) && self.records.values().any(has_key)
    }

    fn write(&mut self, id: &RecordId, record: &Record) {
        let age = self.records.get(id.digest()).map_or(now(), |row| row.age);
        self.records
            .insert(*id.digest(), Record { ttl: now() + record.ttl, age, ..record.clone() });
    }
}

#[derive(Clone)]
pub(crate) struct SimulatedStore(pub(crate) Arc<World>);

impl SimulatedStore {
    /// Runs `query` atomically, between a request and a reply that may each be lost.
    async fn ask<T>(&self, query: impl FnOnce(&mut Disk) -> T) -> Result<T, StoreError> {
        self.travel(StoreError::unwritten).await?;
        let answer = query(&mut self.0.disk.lock().unwrap());
        self.travel(StoreError::new).await.map(|()| answer)
    }

    async fn travel(&self, error: fn(&'static str) -> StoreError) -> Result<(), StoreError> {
        let world = &self.0;
        sleep(world.millis(0..15)).await;
        if !world.chance(world.trouble / 5.0) {
            return Ok(());
        }
        world.tell(format_args!("a message to or from the store is lost"));
        if world.chance(0.3) { pending().await } else { Err(error("connection lost")) }
    }
}

#[async_trait]
impl Store for SimulatedStore {
    async fn claim(&self, id: &RecordId, record: &Record) -> Result<Option<Record>, StoreError> {
        self.ask(|disk| {
            let found = disk.read(id);
            if found.is_none() {
                disk.write(id, record);
            }
            found
        })
        .await
    }

    async fn swap(
        &self,
        id: &RecordId,
        fence: Fence,
        next: Option<&Record>,
    ) -> Result<bool, StoreError> {
        self.ask(|disk| {
            let passes =
                |it: Record| it.token == fence.token && (!fence.lapsed || it.ttl.is_zero());
            let passed = disk.read(id).is_some_and(passes);
            match next {
                Some(next) if passed => disk.write(id, next),
                None if passed => drop(disk.records.remove(id.digest())),
                _ => {}
            }
            passed
        })
        .await
    }

    async fn get(&self, id: &RecordId) -> Result<Option<Record>, StoreError> {
        self.ask(|disk| disk.read(id)).await
    }

    fn list<'a>(&'a self, _: &'a str, _: Listing) -> Records<'a> {
        stream::iter([Err(StoreError::unwritten("no simulated host lists records"))]).boxed()
    }

    /// No record expires within a run.
    async fn sweep(&self, _: usize) -> Result<usize, StoreError> {
        Ok(0)
    }

    async fn now(&self) -> Result<SystemTime, StoreError> {
        Ok(SystemTime::UNIX_EPOCH + now())
    }
}

#[async_trait]
impl TransactionalStore for SimulatedStore {
    type Connection = Writes;

    async fn begin(&self, id: &RecordId, _: HoldOptions) -> Result<Begun<Writes>, StoreError> {
        self.ask(|disk| match disk.read(id) {
            Some(record) => Begun::Found(record),
            None if disk.held.insert(*id.digest()) => {
                let (store, id) = (self.clone(), id.clone());
                Begun::Held(Box::new(Transaction { store, id, writes: Writes::new() }))
            }
            None => Begun::Busy,
        })
        .await
    }

    async fn is_held(&self, id: &RecordId) -> Result<bool, StoreError> {
        self.ask(|disk| disk.held.contains(id.digest())).await
    }
}

#[derive(Debug)]
struct Transaction {
    store: SimulatedStore,
    id: RecordId,
    writes: Writes,
}

#[async_trait]
impl Hold<Writes> for Transaction {
    async fn open(&mut self) -> Result<Option<Record>, StoreError> {
        Ok(None)
    }

    fn connection(&self) -> &Writes {
        &self.writes
    }

    fn connection_mut(&mut self) -> &mut Writes {
        &mut self.writes
    }

    async fn commit(self: Box<Self>, record: &Record, undo: bool) -> Result<(), StoreError> {
        let (store, world) = (&self.store, &self.store.0);
        let apply = || self.writes.iter().filter(|_| !undo).for_each(|&write| world.apply(write));
        if world.plant == Some(Plant::RecordAfterCommit) {
            store.ask(|_| apply()).await?;
            return store.ask(|disk| disk.write(&self.id, record)).await;
        }
        let commit = |disk: &mut Disk| {
            apply();
            disk.write(&self.id, record);
        };
        store.ask(commit).await
    }

    async fn rollback(self: Box<Self>) -> Result<(), StoreError> {
        Ok(())
    }
}

/// A crash drops it too, as a database ends the transaction of a lost connection.
impl Drop for Transaction {
    fn drop(&mut self) {
        self.store.0.disk.lock().unwrap().held.remove(self.id.digest());
    }
}

impl fmt::Debug for SimulatedStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SimulatedStore")
    }
}
