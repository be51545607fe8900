mod admit;
mod age;
mod background;
mod flights;
mod leased;
mod meter;
mod records;
mod rules;
mod settings;
mod time;
mod transactional;
mod work;

use std::{
    any::Any,
    collections::BTreeMap,
    fmt,
    sync::{Arc, LazyLock, Once},
};

pub(crate) use background::Shielded;
pub(crate) use time::within;
use tokio::time::Instant;
use tower_steady_core::{Context, IdempotencyKey};
use tracing::{Instrument, Span};

use self::{
    admit::Claim,
    age::StoreClock,
    flights::Flights,
    meter::Meter,
    settings::{DEFAULTS, Settings},
    time::log_failure,
};
use crate::{
    Answer, Finished, Intent, MemoryStore, Operation, Record, RecordId, State, Store, StoreError,
    TransactionalStore, store::Fence,
};

/// Runs each operation once, and answers its duplicates from the record.
///
/// The mode is chosen when it is made: [`transactional`](Self::transactional), where `C` is the
/// database connection, or [`leased`](Dedupe::leased). Clones share their store, their running
/// operations and their sweeper, but each has its own settings.
///
/// ```
/// # use std::time::Duration;
/// # use tower_steady_dedupe::*;
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let dedupe = Dedupe::leased(MemoryStore::new());
/// let id = RecordId::new("emails", "acme", &"welcome-17".parse().unwrap());
/// let intent = Intent::new(id, Fingerprint::default(), Duration::from_secs(86_400));
/// let send = |_| async { Finished { ending: Ending::Success, data: "sent".into(), value: () } };
///
/// assert!(matches!(dedupe.run(intent.clone(), send).await, Answer::Ran(_)));
/// assert!(matches!(dedupe.run(intent, send).await, Answer::Replayed(r) if r.data == "sent"));
/// # }
/// ```
pub struct Dedupe<C = ()>(Arc<Engine<C>>);

struct Engine<C> {
    shared: Arc<Shared>,
    /// The same store, in transactional mode.
    transactions: Option<Arc<dyn TransactionalStore<Connection = C>>>,
    settings: Settings,
}

struct Shared {
    store: Arc<dyn Store>,
    /// The same store if it is in memory, where a call needs no future and no time limit.
    memory: Option<MemoryStore>,
    flights: Arc<Flights>,
    clock: StoreClock,
    sweeper: Once,
    meter: Meter,
}

impl Dedupe {
    /// For effects outside the store. The key is claimed, the claim is renewed while the work
    /// runs, and the result is recorded after it. A crash between leaves the outcome unknown.
    pub fn leased(store: impl Store) -> Self {
        let memory = (&store as &dyn Any).downcast_ref().cloned();
        Self::new(Arc::new(store), memory, None)
    }
}

impl<C: Send + 'static> Dedupe<C> {
    /// For effects in the store's own database, and keyed calls. The record commits with the
    /// work's writes, so a crash leaves both or neither.
    pub fn transactional(store: impl TransactionalStore<Connection = C>) -> Self {
        let store = Arc::new(store);
        Self::new(store.clone(), None, Some(store))
    }

    fn new(
        store: Arc<dyn Store>,
        memory: Option<MemoryStore>,
        transactions: Option<Arc<dyn TransactionalStore<Connection = C>>>,
    ) -> Self {
        let shared = Arc::new(Shared {
            store,
            memory,
            flights: Arc::default(),
            clock: StoreClock::default(),
            sweeper: Once::new(),
            meter: Meter::default(),
        });
        Self(Arc::new(Engine { shared, transactions, settings: DEFAULTS }))
    }

    /// Runs `work` unless the operation has run before or is running now.
    ///
    /// Once polled, it goes on to the end even if it is dropped, under its own time limit and not
    /// the caller's deadline. Calls that the work makes get keys derived from the operation's.
    pub async fn run<T, F>(
        &self,
        intent: Intent,
        work: impl FnOnce(Operation<C>) -> F + Send + 'static,
    ) -> Answer<T>
    where
        F: Future<Output = Finished<T>> + Send + 'static,
        T: Send + 'static,
    {
        let span = meter::span(&intent.id);
        if let Some(memory) = &self.0.shared.memory
            && let Some(record) = memory.get_now(&intent.id)
            && record.state != State::Running
        {
            return self.0.observed(&span, rules::answer_from(&record, intent.fingerprint));
        }
        let run = self.0.clone().run(intent, Context::detached, work);
        Shielded(Some(Box::pin(run.instrument(span)))).await
    }

    /// As [`run`](Self::run), but as part of its caller: the work may borrow, it inherits the
    /// caller's deadline, and dropping the future is like a crash.
    pub(crate) async fn run_attached<T, F: Future<Output = Finished<T>>>(
        &self,
        intent: Intent,
        work: impl FnOnce(Operation<C>) -> F,
    ) -> Answer<T> {
        let span = meter::span(&intent.id);
        Box::pin(self.0.clone().run(intent, Context::current, work).instrument(span)).await
    }

    /// How many intents got each [`Answer`], by [its name](Answer::as_str): the figures that
    /// `steady_dedupe_total` shows.
    pub fn totals(&self) -> BTreeMap<&'static str, u64> {
        self.0.shared.meter.totals()
    }

    /// Waits until no operation is running or has a record still to write. Call it at shutdown,
    /// once requests have stopped. It waits for a store that is down, so give it a timeout.
    pub async fn drain(&self) {
        self.0.shared.flights.drain().await;
    }
}

impl<C: Send + 'static> Engine<C> {
    /// Its future is boxed for each operation. The allocator is much faster up to 1 KiB, so the
    /// rarer steps have boxes of their own.
    fn run<T, F: Future<Output = Finished<T>>>(
        self: Arc<Self>,
        mut intent: Intent,
        parent: fn() -> Context,
        work: impl FnOnce(Operation<C>) -> F,
    ) -> impl Future<Output = Answer<T>> {
        self.shared.sweeper.call_once(|| {
            let shared = Arc::downgrade(&self.shared);
            tokio::spawn(background::sweep(shared, self.settings.store_timeout));
        });
        async move {
            let (flight, claim) = match self.admit(&mut intent).await {
                Ok(admitted) => admitted,
                Err(answer) => return self.observed(&Span::current(), answer),
            };
            let context = &self.context(parent(), &intent.id);
            let answer = match claim {
                Claim::Lease(ref lease) => {
                    self.run_leased(&intent, flight, lease, context, work).await
                }
                Claim::Hold(hold) => {
                    Box::pin(self.run_transactional(&intent, flight, hold, context, work)).await
                }
            };
            self.observed(&Span::current(), answer)
        }
    }

    /// Every answer passes through here, whether or not its caller is still waiting.
    fn observed<T>(&self, span: &Span, answer: Answer<T>) -> Answer<T> {
        self.shared.meter.count(&answer);
        span.record("dedupe.result", answer.as_str());
        answer
    }

    fn context(&self, parent: Context, id: &RecordId) -> Context {
        // The digest stands for the key too, and is shorter to hash.
        static ANY: LazyLock<IdempotencyKey> = LazyLock::new(|| "-".parse().expect("a valid key"));
        parent.with_deadline(self.settings.work_limit).with_keys(id.digest(), &ANY)
    }

    async fn get(&self, id: &RecordId) -> Result<Option<Record>, StoreError> {
        within(self.settings.store_timeout, self.shared.store.get(id)).await
    }

    async fn claim(
        &self,
        id: &RecordId,
        record: &Record,
        now: Instant,
    ) -> Result<Option<Record>, StoreError> {
        match &self.shared.memory {
            Some(memory) => memory.claim_at(id, record, now).inspect_err(log_failure),
            None => within(self.settings.store_timeout, self.shared.store.claim(id, record)).await,
        }
    }

    async fn swap(
        &self,
        id: &RecordId,
        fence: Fence,
        next: Option<&Record>,
    ) -> Result<bool, StoreError> {
        match &self.shared.memory {
            Some(memory) => Ok(memory.swap_now(id, fence, next)),
            None => {
                let swap = self.shared.store.swap(id, fence, next);
                Box::pin(within(self.settings.store_timeout, swap)).await
            }
        }
    }
}

impl<C> Clone for Dedupe<C> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<C> fmt::Debug for Dedupe<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dedupe")
            .field("store", &self.0.shared.store)
            .field("transactional", &self.0.transactions.is_some())
            .field("settings", &self.0.settings)
            .finish()
    }
}
