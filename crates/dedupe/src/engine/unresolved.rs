//! Finding the operations that are in doubt, and keeping gauges of them.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use metrics::gauge;
use tokio::{
    runtime::Handle,
    time::{Instant, sleep},
};
use tower_steady_internal::lock;

use super::{
    Dedupe, Engine, Shared, metrics::MAX_NAMESPACES, settings::Settings, time::call_store,
};
use crate::{
    Fingerprint, Listing, LoggedCall, Record, RecordId, State, StoreError, TransactionalStore,
    call_log::{StoredLog, is_settled_by},
    record::log_namespace,
};

const COUNT_EVERY: Duration = Duration::from_secs(30);
/// The gauges count no further than this in one namespace.
const MAX_COUNTED: usize = 10_000;
const COUNT_TIMEOUT: Duration = Duration::from_secs(60);

/// An operation that may have taken effect, and is not running.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Unresolved {
    /// Its namespace, scope and key.
    pub id: RecordId,
    /// How long it has been on record.
    pub age: Duration,
    /// Why it is in doubt, for people to read.
    pub reason: String,
    /// The writes that it sent in transactional mode.
    pub calls: Vec<LoggedCall>,
    pub(crate) fingerprint: Fingerprint,
}

impl Unresolved {
    /// One that has no logged calls.
    pub fn new(id: RecordId, age: Duration, reason: impl Into<String>) -> Self {
        Self {
            id,
            age,
            reason: reason.into(),
            calls: Vec::new(),
            fingerprint: Fingerprint::default(),
        }
    }

    /// The operation whose record or log is `stored`.
    fn of(id: RecordId, stored: &Record, reason: &str) -> Self {
        Self { fingerprint: stored.fingerprint, ..Self::new(id, stored.age, reason) }
    }
}

fn reason(record: Option<&Record>) -> &'static str {
    match record.map(|record| record.state) {
        None => "it sent a write, and no run has committed",
        Some(State::Running) => "it was abandoned, and may have taken effect",
        Some(State::Failed) => "it failed, or was refused after a write",
        Some(State::Panicked) => "it panicked",
        Some(State::Succeeded | State::Refused) => "a write came from a run other than its last",
    }
}

impl<C: Send + 'static> Dedupe<C> {
    /// The operations of a namespace that are in doubt, in no particular order. On SQLite, one that
    /// is running in another process is among them once it has sent a write.
    pub fn unresolved<'a>(
        &'a self,
        namespace: &'a str,
    ) -> BoxStream<'a, Result<Unresolved, StoreError>> {
        let engine = &*self.0;
        let seen = Arc::new(Mutex::new(HashSet::new()));
        let is_new = move |it: &Unresolved| std::future::ready(lock(&seen).insert(*it.id.digest()));
        let logged = stream::once(engine.logged(namespace)).map_ok(|ids| stream::iter(ids).map(Ok));
        let logged = logged.try_flatten().try_filter_map(|id| engine.inspect_log(id));
        let recorded = self.list(namespace, Listing::Unresolved).try_filter_map(|(id, record)| {
            let found = Unresolved::of(id, &record, reason(Some(&record)));
            std::future::ready(Ok(record.is_in_doubt().then_some(found)))
        });
        logged.chain(recorded).try_filter(is_new).boxed()
    }

    /// Keeps the gauges `steady_unresolved` and `steady_unresolved_age_seconds` for `namespace`.
    /// The dedupe layer, `RunOnce` and the journal each call this for their own.
    pub fn monitor(&self, namespace: &str) {
        let mut monitored = lock(&self.0.shared.monitored);
        if monitored.len() < MAX_NAMESPACES {
            monitored.insert(namespace.into());
        }
        if Handle::try_current().is_ok() {
            self.0.start_background();
        }
    }

    /// Sets the gauges of `namespace`. If the store fails, they keep their last values.
    async fn count(&self, namespace: &str) {
        let add = |(count, oldest): (u32, Duration), it: Unresolved| {
            std::future::ready(Ok((count + 1, oldest.max(it.age))))
        };
        let counting = self.unresolved(namespace).take(MAX_COUNTED).try_fold(<_>::default(), add);
        if let Ok((count, oldest)) = call_store(COUNT_TIMEOUT, counting).await {
            let labels = [("dependency", "self".to_owned()), ("layer", namespace.to_owned())];
            gauge!("steady_unresolved", &labels).set(count);
            gauge!("steady_unresolved_age_seconds", &labels).set(oldest);
        }
    }
}

impl<C: Send + 'static> Engine<C> {
    /// The operations that have a log.
    async fn logged(&self, namespace: &str) -> Result<Vec<RecordId>, StoreError> {
        let Some(logs) = &self.shared.logs else { return Ok(Vec::new()) };
        let Some(writes) = logs.existing().await? else { return Ok(Vec::new()) };
        let beside = log_namespace(namespace);
        let logs = writes.store.list(&beside, Listing::Unresolved);
        logs.map_ok(|(id, _)| RecordId::new(namespace, id.scope(), &id.key())).try_collect().await
    }

    /// Deletes the operation's log if its record has settled it.
    async fn inspect_log(&self, id: RecordId) -> Result<Option<Unresolved>, StoreError> {
        if self.is_running(&id).await? {
            return Ok(None);
        }
        let Some(log) = self.get_log(&id).await? else { return Ok(None) };
        let record = self.get(&id).await?;
        if record.as_ref().is_some_and(|record| is_settled_by(&log, record)) {
            return self.delete_log(&id, &log).await.map(|_| None);
        }
        let calls = StoredLog::read(&log)?.calls();
        Ok(Some(Unresolved { calls, ..Unresolved::of(id, &log, reason(record.as_ref())) }))
    }
}

/// Counts for as long as the engine lives, and less often if counting is slow.
pub(super) async fn monitor<C: Send + 'static>(
    shared: Weak<Shared>,
    transactions: Option<Weak<dyn TransactionalStore<Connection = C>>>,
    settings: Settings,
) {
    let mut pause = COUNT_EVERY;
    loop {
        sleep(pause).await;
        let Some(shared) = shared.upgrade() else { return };
        let namespaces = lock(&shared.monitored).clone();
        let transactions = transactions.as_ref().and_then(Weak::upgrade);
        let (dedupe, start) =
            (Dedupe(Arc::new(Engine { shared, transactions, settings })), Instant::now());
        for namespace in &namespaces {
            dedupe.count(namespace).await;
        }
        pause = (start.elapsed() * 100).clamp(COUNT_EVERY, COUNT_EVERY * 20);
    }
}
