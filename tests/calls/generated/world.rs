//! A provider and a database that outlive each process, and the points at which one can fail.

use std::{
    collections::HashMap,
    future::pending,
    io,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, SystemTime},
};

use http::{Request, Response};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tokio::{sync::Notify, time::sleep};
use tower_steady::{
    BoxError,
    dedupe::{
        Listing, MemoryStore, Record, RecordId, Store, StoreError, TransactionalStore,
        store::{Begun, Fence, Hold, HoldOptions, Records, async_trait},
    },
    http::Body,
    once::Failure,
};

use super::{handler::Write, program::Fate};

#[derive(Clone, Copy, Debug)]
pub(super) struct Provider {
    pub(super) replays_refusals: bool,
    pub(super) scopes_keys_by_account: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fault {
    CrashBefore,
    CrashAfter,
    LostReply,
}

/// A fault, and the run and the point of that run at which it comes.
pub(super) type Planned = (usize, usize, Fault);

#[derive(Default)]
pub(super) struct Books {
    pub(super) run: usize,
    is_alive: bool,
    /// How many calls to the provider and writes to the store this run has made.
    pub(super) points: usize,
    /// Each applied write, and its key.
    pub(super) effects: Vec<(Write, Option<String>)>,
    /// Each write that arrived through the stack, and its key.
    pub(super) arrivals: Vec<(Write, String)>,
    replies: HashMap<String, (Write, u16, String)>,
    pub(super) commits: usize,
    /// The run of each open transaction. A crash closes its own.
    connections: Vec<Option<usize>>,
    pub(super) was_held_while_waiting: bool,
    pub(super) bytes_written: usize,
    pub(super) has_stored_a_token: bool,
}

pub(super) struct World {
    pub(super) provider: Provider,
    pub(super) store: MemoryStore,
    pub(super) crash: Notify,
    faults: Vec<Planned>,
    books: Mutex<Books>,
    latency: Mutex<SmallRng>,
}

/// One run's way to the world. After a crash, nothing that it does arrives.
#[derive(Clone)]
pub(super) struct Process {
    world: Arc<World>,
    /// `None` for an operator, who meets no faults.
    run: Option<usize>,
}

impl World {
    pub(super) fn new(provider: Provider, faults: Vec<Planned>, seed: u64) -> Arc<Self> {
        let (store, crash, books) = Default::default();
        let latency = Mutex::new(SmallRng::seed_from_u64(seed));
        Arc::new(Self { provider, store, crash, faults, books, latency })
    }

    pub(super) fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock().unwrap()
    }

    pub(super) fn run(&self) -> usize {
        self.books().run
    }

    pub(super) fn start_process(self: &Arc<Self>) -> Process {
        let books = &mut *self.books();
        (books.run, books.points, books.is_alive) = (books.run + 1, 0, true);
        Process { world: self.clone(), run: Some(books.run) }
    }

    pub(super) fn operator(self: &Arc<Self>) -> Process {
        Process { world: self.clone(), run: None }
    }

    /// The status, the body, and whether they are a replay.
    fn answer(&self, write: &Write, key: Option<String>) -> (u16, String, bool) {
        let books = &mut *self.books();
        let account = if self.provider.scopes_keys_by_account { write.account } else { "" };
        let scoped = key.as_ref().map(|key| format!("{} {account} {key}", write.host));
        match scoped.as_ref().and_then(|key| books.replies.get(key)) {
            Some((first, ..)) if first.detail != write.detail => {
                return (422, String::new(), false);
            }
            Some((_, status, body)) => return (*status, body.clone(), true),
            None => {}
        }
        let (status, body) = match (write.fate, books.run) {
            (Fate::ThrottledAtFirst, 1) => return (429, String::new(), false),
            (Fate::Declined, _) | (Fate::DeclinedAtFirst, 1) => (402, "no funds".into()),
            _ => {
                books.effects.push((write.clone(), key));
                (201, (books.effects.len() - 1).to_string())
            }
        };
        if status == 201 || self.provider.replays_refusals {
            books.replies.extend(scoped.map(|key| (key, (write.clone(), status, body.clone()))));
        }
        (status, body, false)
    }
}

impl Process {
    /// Does `action` at the run's next point. An error is a lost reply.
    async fn point<T>(&self, action: impl Future<Output = T>) -> io::Result<T> {
        let Some(run) = self.run else { return Ok(action.await) };
        self.while_alive().await;
        let point = {
            let books = &mut *self.world.books();
            books.points += 1;
            books.points - 1
        };
        let fault = self.world.faults.iter().find(|it| (it.0, it.1) == (run, point)).map(|it| it.2);
        if fault != Some(Fault::CrashBefore) {
            let done = action.await;
            match fault {
                None => return Ok(done),
                Some(Fault::LostReply) => return Err(io::ErrorKind::ConnectionReset.into()),
                _ => {}
            }
        }
        self.world.books().is_alive = false;
        self.world.crash.notify_one();
        pending().await
    }

    async fn while_alive(&self) {
        let is_alive = {
            let books = self.world.books();
            books.is_alive && Some(books.run) == self.run
        };
        if !is_alive && self.run.is_some() {
            pending::<()>().await;
        }
    }

    /// Calls end in another order in each run.
    async fn over_network<T>(&self, action: impl FnOnce() -> T) -> io::Result<T> {
        let [out, back] = self.world.latency.lock().unwrap().random::<[u8; 2]>().map(u64::from);
        sleep(Duration::from_millis(15 + out / 4)).await;
        let answer = self.point(async { action() }).await;
        {
            let books = &mut *self.world.books();
            books.was_held_while_waiting |= books.connections.contains(&self.run);
        }
        sleep(Duration::from_millis(back / 4)).await;
        answer
    }

    pub(super) async fn call(self, request: Request<Body>) -> io::Result<Response<Body>> {
        let write: &Write = request.extensions().get().unwrap();
        let key = request.headers()["idempotency-key"].to_str().unwrap();
        let answer = || {
            self.world.books().arrivals.push((write.clone(), key.into()));
            self.world.answer(write, Some(key.into()))
        };
        let (status, body, is_replay) = self.over_network(answer).await?;
        let head = Response::builder().status(status).header("set-cookie", "token-of-a-session");
        let head = if is_replay { head.header("idempotent-replayed", "true") } else { head };
        Ok(head.body(body.into()).unwrap())
    }

    pub(super) async fn call_unseen(
        &self,
        write: &Write,
        key: Option<String>,
    ) -> Result<usize, BoxError> {
        match self.over_network(|| self.world.answer(write, key)).await? {
            (201, effect, _) => Ok(effect.parse()?),
            (_, reason, _) => Err(Failure::permanent(reason).into()),
        }
    }

    pub(super) async fn read_price(&self) -> io::Result<usize> {
        self.over_network(|| 100 + self.world.run()).await
    }

    async fn write<T>(
        &self,
        record: Option<&Record>,
        write: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        let data = record.map(|record| record.data.clone()).unwrap_or_default();
        self.world.books().bytes_written += data.len();
        self.world.books().has_stored_a_token |= String::from_utf8_lossy(&data).contains("token-");
        self.point(write).await.map_err(StoreError::new)?
    }
}

impl std::fmt::Debug for Process {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Process({:?})", self.run)
    }
}

#[async_trait]
impl Store for Process {
    async fn claim(&self, id: &RecordId, record: &Record) -> Result<Option<Record>, StoreError> {
        self.write(Some(record), self.world.store.claim(id, record)).await
    }

    async fn swap(
        &self,
        id: &RecordId,
        fence: Fence,
        next: Option<&Record>,
    ) -> Result<bool, StoreError> {
        self.write(next, self.world.store.swap(id, fence, next)).await
    }

    async fn get(&self, id: &RecordId) -> Result<Option<Record>, StoreError> {
        self.while_alive().await;
        self.world.store.get(id).await
    }

    fn list<'a>(&'a self, namespace: &'a str, listing: Listing) -> Records<'a> {
        self.world.store.list(namespace, listing)
    }

    async fn sweep(&self, limit: usize) -> Result<usize, StoreError> {
        self.world.store.sweep(limit).await
    }

    async fn now(&self) -> Result<SystemTime, StoreError> {
        self.world.store.now().await
    }
}

/// As on PostgreSQL, a hold takes a connection from the start.
#[async_trait]
impl TransactionalStore for Process {
    type Connection = ();

    async fn begin(&self, id: &RecordId, options: HoldOptions) -> Result<Begun<()>, StoreError> {
        if !options.has_lease
            && self.get(id).await?.is_none()
            && self.get(&id.call_log()).await?.is_some()
        {
            return Ok(Begun::Logged);
        }
        Ok(self.get(id).await?.map(Begun::Found).unwrap_or_else(|| {
            self.world.books().connections.push(self.run);
            Begun::Held(Box::new(Transaction(self.clone(), id.clone(), ())))
        }))
    }
}

#[derive(Debug)]
struct Transaction(Process, RecordId, ());

#[async_trait]
impl Hold<()> for Transaction {
    async fn open(&mut self) -> Result<Option<Record>, StoreError> {
        Ok(None)
    }

    async fn suspend(&mut self, head: &Record) -> Result<bool, StoreError> {
        self.0.claim(&self.1.call_log(), head).await.map(|_| true)
    }

    fn connection(&self) -> &() {
        &self.2
    }

    fn connection_mut(&mut self) -> &mut () {
        &mut self.2
    }

    async fn commit(self: Box<Self>, record: &Record, _undo: bool) -> Result<(), StoreError> {
        let commit = async {
            self.0.world.books().commits += usize::from(record.state.is_resolved());
            self.0.world.store.claim(&self.1, record).await.map(drop)
        };
        self.0.write(Some(record), commit).await
    }

    async fn rollback(self: Box<Self>) -> Result<(), StoreError> {
        Ok(())
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        let connections = &mut self.0.world.books().connections;
        connections.remove(connections.iter().position(|run| *run == self.0.run).unwrap());
    }
}
