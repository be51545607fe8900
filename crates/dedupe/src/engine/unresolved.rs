//! Finding the operations that are in doubt, and keeping gauges of them.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream, stream::BoxStream};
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
    answer::name_in_note, call_log::StoredLog,
};

const COUNT_EVERY: Duration = Duration::from_secs(30);
/// The gauges count no further than this in one namespace.
const MAX_COUNTED: usize = 10_000;
const COUNT_TIMEOUT: Duration = Duration::from_secs(60);
/// A listing deletes the finished logs that crashes have left behind. Inspecting this many together
/// lets those deletions share their commits.
const INSPECTED_TOGETHER: usize = 32;

/// An operation that may have taken effect, and is not running.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Unresolved {
    /// Its namespace, scope and key. Give this id back to abandon or resolve it: nothing is then
    /// changed if the operation has made a write that `calls` lacks.
    pub id: RecordId,
    /// What people know it by, if it was [given a name](crate::Operation::set_name).
    pub name: Option<String>,
    /// How long it has been on record.
    pub age: Duration,
    /// Why it is in doubt, for people to read.
    pub reason: String,
    /// Its writes and steps that may stand, in transactional mode. If it has finished, these are
    /// only the ones that its last run did not make.
    pub calls: Vec<LoggedCall>,
    /// What it asked for.
    pub fingerprint: Fingerprint,
}

/// An unresolved operation, and what is stored of it.
pub(super) struct InDoubt {
    pub(super) listed: Unresolved,
    pub(super) record: Option<Record>,
    pub(super) log: Option<StoredLog>,
    /// How many calls its log has, listed or not.
    pub(super) calls: usize,
}

impl Unresolved {
    /// One that has no logged calls.
    pub fn new(id: RecordId, age: Duration, reason: impl Into<String>) -> Self {
        Self {
            id,
            name: None,
            age,
            reason: reason.into(),
            calls: Vec::new(),
            fingerprint: Fingerprint::default(),
        }
    }

    /// An operation that has a record and no log.
    fn of(id: &RecordId, record: &Record) -> Self {
        let name = name_in_note(&record.data).filter(|_| record.state == State::Running);
        let unnamed = Self::new(id.listed_with(None), record.age, reason(Some(record)));
        Self { name, fingerprint: record.fingerprint, ..unnamed }
    }
}

fn reason(record: Option<&Record>) -> &'static str {
    match record.map(|record| record.state) {
        None => "it sent a write, and no run has committed",
        Some(State::Running) => "its run was cut short or abandoned, and may have taken effect",
        Some(State::Failed) => {
            "it failed, or it refused after a write that was not marked as compensated"
        }
        Some(State::Panicked) => "it panicked",
        Some(State::Succeeded | State::Refused) => {
            "it finished, but another run made writes that it did not"
        }
    }
}

impl<C: Send + 'static> Dedupe<C> {
    /// The operations of a namespace that are in doubt, in no particular order. One whose process
    /// crashed is among them once its lease has lapsed.
    pub fn unresolved<'a>(
        &'a self,
        namespace: &'a str,
    ) -> BoxStream<'a, Result<Unresolved, StoreError>> {
        let engine = &*self.0;
        let seen = Arc::new(Mutex::new(HashSet::new()));
        let is_new = move |it: &Unresolved| std::future::ready(lock(&seen).insert(*it.id.digest()));
        // Each group is finished before any of it is given out. A look-up that was left half done
        // would hold a connection that the caller may need to resolve the operation.
        let inspect = move |ids: Vec<RecordId>| async move {
            let found = try_join_all(ids.iter().map(|id| engine.in_doubt(id))).await?;
            Ok::<_, StoreError>(stream::iter(
                found.into_iter().flatten().map(|found| Ok(found.listed)),
            ))
        };
        let groups = move |ids| stream::iter(ids).chunks(INSPECTED_TOGETHER).then(inspect);
        let logged = stream::once(engine.logged(namespace)).map_ok(groups);
        let logged = logged.try_flatten().try_flatten();
        let recorded = self.list(namespace, Listing::Unresolved).try_filter_map(|(id, record)| {
            std::future::ready(Ok(record.is_in_doubt().then(|| Unresolved::of(&id, &record))))
        });
        logged.chain(recorded).try_filter(is_new).boxed()
    }

    /// The operation with this id, if it is [unresolved](Self::unresolved) and has made no write
    /// since the id was listed.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn find_unresolved(&self, id: &RecordId) -> Result<Option<Unresolved>, StoreError> {
        Ok(self.0.in_doubt(id).await?.map(|found| found.listed))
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
    /// The operations that have a call log and are not running.
    async fn logged(&self, namespace: &str) -> Result<Vec<RecordId>, StoreError> {
        if self.shared.logs.is_none() { Ok(Vec::new()) } else { self.logs().idle(namespace).await }
    }

    /// The operation, if it is in doubt and has made no write since `id` was listed.
    pub(super) async fn in_doubt(&self, id: &RecordId) -> Result<Option<InDoubt>, StoreError> {
        let log = self.read_log(id).await?;
        let record = self.get(id).await?;
        if record.is_none() && self.is_running(id).await? {
            return Ok(None);
        }
        let found = match (log, record) {
            (Some(log), record) => self.inspect_log(id, log, record).await?,
            (None, record) => record.filter(Record::is_in_doubt).map(|record| InDoubt {
                listed: Unresolved::of(id, &record),
                record: Some(record),
                log: None,
                calls: 0,
            }),
        };
        Ok(found.filter(|found| id.is_as_listed(&found.listed.id)))
    }

    /// Deletes the log if it is settled, or has nothing to list and is past the retention.
    async fn inspect_log(
        &self,
        id: &RecordId,
        log: StoredLog,
        record: Option<Record>,
    ) -> Result<Option<InDoubt>, StoreError> {
        if log.head.is_settled || record.as_ref().is_some_and(|it| log.head.is_settled_by(it)) {
            return self.delete_log(id, log, record).await.map(|_| None);
        } else if log.is_leased() {
            return Ok(None);
        }
        let history = log.history(&self.logs()).await;
        // A rerun may have finished while the record and the pages were read.
        if self.read_log(id).await?.is_none_or(|now| now.record.token != log.record.token) {
            return Ok(None);
        }
        let (history, age) = (history?, log.record.age);
        let calls = history.unaccounted(&log.head, record.as_ref());
        let is_finished = record.as_ref().is_some_and(|record| record.state.is_resolved());
        let obstacle = history.why_no_rerun(age).or_else(|| log.head.obstacle.clone());
        // A log that holds an operator's resolution is kept past the retention, since the rerun
        // needs it.
        let next = match record {
            Some(_) => "a call of it is resolved; resolve the operation as `rerun` to let it go on",
            None => "a call of it is resolved, and its next delivery will go on",
        };
        let obstacle = obstacle.or_else(|| history.is_amended().then(|| next.into()));
        let obstacle = obstacle.filter(|_| !is_finished);
        if calls.is_empty() && obstacle.is_none() && (is_finished || record.is_none()) {
            if is_finished || age > log.head.retention() {
                self.delete_log(id, log, record).await?;
            }
            return Ok(None);
        }
        let state = reason(record.as_ref());
        let listed = Unresolved {
            id: id.listed_with(Some(log.head.version())),
            name: log.head.name.clone(),
            age,
            reason: obstacle.map_or_else(|| state.into(), |why| format!("{state}: {why}")),
            calls,
            fingerprint: log.record.fingerprint,
        };
        Ok(Some(InDoubt { listed, record, log: Some(log), calls: history.len() }))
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
