mod admission;
mod age;
mod background;
mod claim;
mod cleanup;
mod leased;
mod log_store;
mod metrics;
mod records;
mod resolve;
mod retry_queue;
mod rules;
mod run;
mod settings;
mod singleflight;
mod time;
mod transaction;
mod transactional;
mod unresolved;
mod work;
mod write_queue;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::{Arc, LazyLock, Mutex, Once, atomic::AtomicUsize},
};

pub use admission::ReceiveError;
pub use background::Shielded;
pub(crate) use log_store::LogStore;
pub use time::{Backoff, call_store};
use tokio::{sync::Semaphore, time::Instant};
use tower_steady_core::{Context, IdempotencyKey};
use tracing::{Instrument, Span};
pub(crate) use transaction::Transaction;
pub use unresolved::Unresolved;

use self::{
    age::StoreClock,
    claim::Claim,
    cleanup::Cleanup,
    log_store::LogLocation,
    metrics::AnswerCounts,
    retry_queue::{Purpose, RetryQueue},
    settings::Settings,
    singleflight::{Leader, Singleflight},
    time::caller_deadline,
    write_queue::WriteQueue,
};
use crate::{
    Answer, Finished, Intent, Operation, Record, RecordId, State, Store, StoreError,
    TransactionalStore,
    store::{Write, Written},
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
    writes: Arc<WriteQueue>,
    retries: Arc<RetryQueue>,
    /// The store of call logs. Only transactional mode has one.
    logs: Option<Arc<LogLocation>>,
    cleanup: Arc<Cleanup>,
    singleflight: Arc<Singleflight>,
    /// How many inputs are being received.
    receiving: AtomicUsize,
    /// For the look-ups of operations that are waiting for a connection.
    lookups: Semaphore,
    clock: StoreClock,
    background: Once,
    /// The namespaces whose unresolved operations a background task counts, for the gauges.
    monitored: Mutex<BTreeSet<String>>,
    totals: AnswerCounts,
}

/// Whether work goes on when its caller has left.
#[derive(Clone, Copy, PartialEq)]
enum Lifetime {
    Detached,
    Attached,
}

impl Dedupe {
    /// For effects outside the store. The key is claimed, the claim is renewed while the work
    /// runs, and the result is recorded after it. A crash between leaves the outcome unknown.
    pub fn leased(store: impl Store) -> Self {
        Self::new(Arc::new(store), None)
    }
}

impl<C: Send + 'static> Dedupe<C> {
    /// For effects in the store's own database, and keyed calls. The record commits with the
    /// work's writes, so a crash leaves both or neither.
    ///
    /// # The call log
    ///
    /// Each [step](Operation::step) of the work, and each write that it sends through a stack, is
    /// logged first. A rerun gets the steps' results back, and sends the writes under the same keys.
    ///
    /// - A write is known by its origin, method, path, query, headers and body, and by how many such
    ///   came before. Credentials, tracing headers and the order of JSON members do not matter. One
    ///   with a key of your own is known by that key in place of its body.
    /// - A failure that other writes followed is given back unsent, so that the work takes the same
    ///   branch. If it may pass, it is sent again when names say that those writes are separate.
    /// - In a rerun, a new write waits for the logged ones that may be running beside it: until none
    ///   has been under way for 1 s, and for at most half of its time. Then the run is stopped.
    ///   Calls with different names never hold each other up, so keep serial ids out of names.
    /// - A rerun may leave out an unkeyed `Safety::Repeatable` call or a harmless one. A
    ///   `Safety::Read` is not logged.
    /// - An entry holds the dependency, the name, the key and hashes, and never a request's header,
    ///   query or body. Path segments of 16 characters or more are masked.
    pub fn transactional(store: impl TransactionalStore<Connection = C>) -> Self {
        let store = Arc::new(store);
        Self::new(store.clone(), Some(store))
    }

    fn new(
        store: Arc<dyn Store>,
        transactions: Option<Arc<dyn TransactionalStore<Connection = C>>>,
    ) -> Self {
        let writes = WriteQueue::new(store.clone());
        let shared = Arc::new(Shared {
            store,
            retries: RetryQueue::new(writes.clone()),
            logs: transactions.as_ref().map(|store| LogLocation::new(&writes, store.side_store())),
            cleanup: Cleanup::new(writes.clone()),
            writes,
            singleflight: Arc::default(),
            receiving: AtomicUsize::new(0),
            lookups: Semaphore::new(admission::MAX_LOOKUPS),
            clock: StoreClock::default(),
            background: Once::new(),
            monitored: Mutex::default(),
            totals: AnswerCounts::default(),
        });
        let settings = Settings::new(transactions.is_some());
        Self(Arc::new(Engine { shared, transactions, settings }))
    }

    /// Runs `work` unless the operation has run before or is running now.
    ///
    /// The work does not start after the deadline in scope. Once started, it goes on to the end
    /// under its own time limit, even if this future is dropped. Calls that it makes get keys
    /// derived from the operation's.
    pub async fn run<T, F>(
        &self,
        intent: Intent,
        work: impl FnOnce(Operation<C>) -> F + Send + 'static,
    ) -> Answer<T>
    where
        F: Future<Output = Finished<T>> + Send + 'static,
        T: Send + 'static,
    {
        let span = metrics::span(&intent.id);
        if let Some(record) = self.0.shared.store.peek(&intent.id)
            && record.state != State::Running
        {
            return self.0.observed(
                &span,
                &intent,
                rules::answer_from(&record, intent.fingerprint),
            );
        }
        let run = self.0.clone().run(intent, Lifetime::Detached, work);
        Shielded(Some(Box::pin(run.instrument(span)))).await
    }

    /// As [`run`](Self::run), but as part of its caller: the work may borrow, it inherits the
    /// caller's deadline, and dropping the future is like a crash.
    pub async fn run_attached<T, F: Future<Output = Finished<T>>>(
        &self,
        intent: Intent,
        work: impl FnOnce(Operation<C>) -> F,
    ) -> Answer<T> {
        let span = metrics::span(&intent.id);
        Box::pin(self.0.clone().run(intent, Lifetime::Attached, work).instrument(span)).await
    }

    /// Whether it was made by [`transactional`](Self::transactional).
    pub fn is_transactional(&self) -> bool {
        self.0.transactions.is_some()
    }

    /// How many intents got each [`Answer`], by [its name](Answer::as_str): the figures that
    /// `steady_dedupe_total` shows.
    pub fn totals(&self) -> BTreeMap<&'static str, u64> {
        self.0.shared.totals.by_name()
    }

    /// Waits until no operation is running or has a record still to write. Call it at shutdown,
    /// once requests have stopped. It waits for a store that is down, so give it a timeout.
    pub async fn drain(&self) {
        self.0.shared.singleflight.drain().await;
        self.0.shared.retries.drain().await;
        self.0.shared.cleanup.flush(self.0.settings.store_timeout).await;
    }
}

impl<C: Send + 'static> Engine<C> {
    /// Runs one operation. This future is boxed for each operation, and the allocator is much
    /// faster up to 1 KiB. So the rarer steps have boxes of their own, to keep this future small.
    fn run<T, F: Future<Output = Finished<T>>>(
        self: Arc<Self>,
        mut intent: Intent,
        lifetime: Lifetime,
        work: impl FnOnce(Operation<C>) -> F,
    ) -> impl Future<Output = Answer<T>> {
        self.start_background();
        let deadline = caller_deadline();
        async move {
            let (leader, claim) = match self.claim(&mut intent, deadline).await {
                Ok(claimed) => claimed,
                Err(answer) => return self.observed(&Span::current(), &intent, answer),
            };
            let parent = match lifetime {
                Lifetime::Attached => Context::current(),
                Lifetime::Detached if deadline.is_none_or(|at| at > Instant::now()) => {
                    Context::detached()
                }
                Lifetime::Detached => {
                    Box::pin(self.release(&intent, leader, claim)).await;
                    return self.observed(&Span::current(), &intent, Answer::Overloaded);
                }
            };
            let answer = match claim {
                Claim::Lease(ref lease) => {
                    // The work's calls stay out of any enclosing operation's log, since that
                    // operation's rerun gets this one's recorded result.
                    let context = &self.context(parent.with_call_log(None), &intent.id);
                    self.run_leased(&intent, leader, lease, context, work).await
                }
                Claim::Transactional(start) => {
                    let run =
                        self.run_transactional(&intent, leader, start, deadline, parent, work);
                    Box::pin(run).await
                }
            };
            self.observed(&Span::current(), &intent, answer)
        }
    }

    /// Starts the one task that sweeps, and counts what is unresolved.
    fn start_background(&self) {
        self.shared.background.call_once(|| {
            let shared = Arc::downgrade(&self.shared);
            let transactions = self.transactions.as_ref().map(Arc::downgrade);
            let monitor = unresolved::monitor(shared.clone(), transactions, self.settings);
            let sweep = background::sweep(shared, self.settings.store_timeout);
            tokio::spawn(async {
                tokio::select! { biased; () = sweep => {}, () = monitor => {} }
            });
        });
    }

    /// Frees the key of work that will not start.
    async fn release(&self, intent: &Intent, leader: Leader, claim: Claim<C>) {
        match claim {
            Claim::Lease(lease) => {
                _ = self.end_lease(intent, leader, &mut lease.withdrawal(intent)).await;
            }
            Claim::Transactional(start) => match start.held {
                Some(held) => _ = self.rollback(held).await,
                None => start.log.release().await,
            },
        }
    }

    /// Every answer passes through here, whether or not its caller is still waiting.
    fn observed<T>(&self, span: &Span, intent: &Intent, answer: Answer<T>) -> Answer<T> {
        self.shared.totals.count(intent.id.namespace(), &answer);
        span.record("dedupe.result", answer.as_str());
        answer
    }

    fn context(&self, parent: Context, id: &RecordId) -> Context {
        // The record's digest already covers the key and is shorter to hash, so a fixed key will do
        // here.
        static ANY: LazyLock<IdempotencyKey> = LazyLock::new(|| "-".parse().expect("a valid key"));
        parent.with_deadline(self.settings.work_limit).with_keys(id.digest(), &ANY)
    }

    fn logs(&self) -> LogStore {
        let place = self.shared.logs.clone().expect("only transactional mode has logs");
        LogStore { place, timeout: self.settings.store_timeout }
    }

    async fn get(&self, id: &RecordId) -> Result<Option<Record>, StoreError> {
        call_store(self.settings.store_timeout, self.shared.store.get(id)).await
    }

    fn write(&self, write: &Write) -> impl Future<Output = Result<Written, StoreError>> {
        self.shared.writes.write(write, self.settings.store_timeout)
    }

    fn write_later(&self, intent: &Intent, write: Write, purpose: Purpose) {
        self.shared.retries.push(write, purpose, self.settings.store_timeout, intent.retention);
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
