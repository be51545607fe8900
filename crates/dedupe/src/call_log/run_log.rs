//! One run's use of its operation's log.

use std::{
    mem,
    pin::pin,
    sync::{Arc, Mutex, OnceLock, Weak},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use tokio::{
    sync::{Mutex as AsyncMutex, Notify},
    time::{Instant, timeout_at},
};
use tower_steady_core::IdempotencyKey;
use tower_steady_internal::{later, lock};

use super::{
    calls::{Admitted, Asked, Calls, Decision},
    entry::{Place, cut},
    format::{CallEnding, CallOutcome, Head, Kind, millis},
    history::History,
    storage::{IdleHold, SaveError, Storage, StoredLog},
};
use crate::{Intent, Record, engine::LogStore};

/// How long a call waits for the logged ones that may be running beside it, once none is under way.
const QUIET: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct RunLog(Arc<Shared>);

struct Shared {
    state: Mutex<RunState>,
    /// Locked for each write, so that events which arrive meanwhile share the next.
    storage: AsyncMutex<Storage>,
    hold: OnceLock<Weak<dyn IdleHold>>,
    /// Told whenever a call begins or ends.
    progress: Notify,
    started_at: u64,
    began: Instant,
}

struct RunState {
    calls: Calls,
    /// What each write of the log leaves as its lease: none, once the run is over.
    lease: Duration,
    /// The log's age by the store's clock, and when it was that old. `None` while none is stored.
    age: Option<(Duration, Instant)>,
    name: Option<String>,
    halt: Option<Halt>,
    /// Whether a failure has yet to be stored. A rival must not send it again after a commit.
    has_unsaved_failure: bool,
    /// Whether the operation's record has settled the log. A task that outlives that logs nothing.
    is_settled: bool,
}

/// Why a run can neither make another call nor commit.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Halt {
    #[error(transparent)]
    Unsaved(#[from] SaveError),
    #[error("{0}")]
    Stopped(String),
}

/// What a call is to do.
pub(super) enum Turn {
    Make(OpenCall),
    GiveBack { number: usize, key: Option<String>, ending: CallEnding },
}

/// A call that is logged. It ends when it is dropped, with the ending that it has by then.
pub(super) struct OpenCall {
    log: RunLog,
    pub(super) admitted: Admitted,
    pub(super) ending: CallEnding,
}

impl RunLog {
    /// The log of an operation that has none stored.
    pub(crate) fn first(store: LogStore, intent: &Intent, lease: Duration) -> Self {
        let started_at = millis(UNIX_EPOCH.elapsed().unwrap_or_default());
        let head = Head { nonce: rand::random(), started_at, ..Head::default() };
        let storage = Storage::new(store, intent.id.clone(), intent.fingerprint, head);
        Self::new(storage, Calls::default(), None, intent, lease)
    }

    /// Takes the lease of a log that earlier runs left.
    pub(crate) async fn take_over(
        store: LogStore,
        intent: &Intent,
        lease: Duration,
        (earlier, history): (StoredLog, History),
    ) -> Result<Self, SaveError> {
        let age = Some((earlier.record.age, earlier.read_at));
        let mut storage = Storage::after(store, intent.id.clone(), earlier);
        (storage.head.obstacle, storage.head.skipped) = Default::default();
        let log = Self::new(storage, Calls::after(history), age, intent, lease);
        log.save(When::Always).await.map(|()| log)
    }

    fn new(
        mut storage: Storage,
        calls: Calls,
        age: Option<(Duration, Instant)>,
        intent: &Intent,
        lease: Duration,
    ) -> Self {
        storage.head.retention = millis(intent.retention);
        let name = intent.name().map(Into::into).or_else(|| storage.head.name.clone());
        let (halt, has_unsaved_failure, is_settled) = (None, false, false);
        let state = RunState { calls, lease, age, name, halt, has_unsaved_failure, is_settled };
        Self(Arc::new(Shared {
            state: Mutex::new(state),
            started_at: storage.head.started_at,
            storage: AsyncMutex::new(storage),
            hold: OnceLock::new(),
            progress: Notify::new(),
            began: Instant::now(),
        }))
    }

    /// Has the log's first write go through `hold`, and take its place.
    pub(crate) fn replace_hold(&self, hold: Weak<dyn IdleHold>) {
        _ = self.0.hold.set(hold);
    }

    pub(crate) fn started_at(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_millis(self.0.started_at)
    }

    pub(crate) fn set_name(&self, name: &str) {
        lock(&self.0.state).name = Some(cut(name));
    }

    /// Whether any run has logged a call.
    pub(crate) fn has_calls(&self) -> bool {
        !lock(&self.0.state).calls.history.calls.is_empty()
    }

    /// Whether a write of this run or an earlier one may stand.
    pub(crate) fn may_stand(&self) -> bool {
        lock(&self.0.state).calls.history.may_stand()
    }

    /// Whether an earlier run logged a write that may stand, and this one has not made it.
    pub(crate) fn has_skipped(&self) -> bool {
        !lock(&self.0.state).calls.skipped().is_empty()
    }

    /// Whether a rerun could repeat an effect of a step or an unkeyed write.
    pub(crate) fn forbids_rerun(&self) -> bool {
        lock(&self.0.state).calls.history.why_no_rerun(Duration::ZERO).is_some()
    }

    /// Keeps the run from going on, and returns the reason that it was first given.
    pub(super) fn stop(&self, why: String) -> Halt {
        lock(&self.0.state).halt.get_or_insert(Halt::Stopped(why)).clone()
    }

    pub(crate) fn halt(&self) -> Option<Halt> {
        lock(&self.0.state).halt.clone()
    }

    pub(super) fn key_derived(&self, key: &IdempotencyKey) {
        lock(&self.0.state).calls.key_derived(key);
    }

    pub(super) fn age(&self) -> Duration {
        lock(&self.0.state).age.map_or(Duration::ZERO, |(age, at)| age + at.elapsed())
    }

    pub(super) fn place<'a>(&self, step: Option<&'a str>) -> Place<'a> {
        Place { step, log_age: self.age(), run_age: self.0.began.elapsed() }
    }

    pub(super) fn has_first_format(&self) -> bool {
        let calls = &lock(&self.0.state).calls.history.calls;
        calls.first().is_some_and(|call| call.entry.kind == Kind::FirstFormat)
    }

    /// Matches a call with the log. It may wait for other calls, for half the time to `deadline`.
    pub(super) async fn admit(
        &self,
        asked: &Asked,
        deadline: Option<Instant>,
    ) -> Result<Turn, Halt> {
        let asked_at = Instant::now();
        let time_left = deadline.map_or(Duration::MAX, |at| at - asked_at);
        let mut may_wait = true;
        loop {
            let progress = pin!(self.0.progress.notified());
            let wait_until = {
                let state = &mut *lock(&self.0.state);
                state.halt.clone().map_or(Ok(()), Err)?;
                // A failure gives up first, since the write that a new one awaits may follow from it.
                let (reached_after, quiet, most) = match state.calls.admit(asked, may_wait) {
                    Decision::WaitToBegin { reached_after } => {
                        (reached_after, QUIET, time_left / 2)
                    }
                    Decision::WaitToResend => (0, QUIET / 2, time_left / 4),
                    decided => break self.take_turn(state, decided, &asked.entry.dependency),
                };
                let expected = later(self.0.began, Duration::from_millis(reached_after));
                let quiet = if state.calls.is_busy() { most } else { quiet };
                later(expected.max(Instant::now()), quiet).min(later(asked_at, most))
            };
            may_wait = timeout_at(wait_until, progress).await.is_ok();
        }
    }

    fn take_turn(
        &self,
        state: &mut RunState,
        decided: Decision,
        dependency: &str,
    ) -> Result<Turn, Halt> {
        self.0.progress.notify_waiters();
        match decided {
            Decision::Send(admitted) => {
                let ending = CallEnding::new(CallOutcome::NotSent);
                Ok(Turn::Make(OpenCall { log: self.clone(), admitted, ending }))
            }
            Decision::GiveBack { number, ending } => {
                let key = state.calls.history.calls[number].entry.key.clone();
                Ok(Turn::GiveBack { number, key, ending })
            }
            Decision::Refuse(why) => Err(Halt::Stopped(why)),
            Decision::Stop(why) => {
                // The reason is left out, since it may quote a path.
                tracing::error!(dependency, "the call log stopped a run");
                Err(state.halt.insert(Halt::Stopped(why)).clone())
            }
            Decision::WaitToBegin { .. } | Decision::WaitToResend => {
                unreachable!("the caller waits")
            }
        }
    }

    /// Stores what has been logged so far. If that fails, the run is halted.
    pub(super) async fn flush(&self) -> Result<(), Halt> {
        let saved = self.save(When::Changed).await;
        saved.map_err(|error| lock(&self.0.state).halt.get_or_insert(error.into()).clone())
    }

    /// If the key is held by a connection that the work has not asked for, puts a lease in its place.
    pub(crate) async fn release_connection(&self) {
        _ = self.save(When::Holding).await;
    }

    /// Renews the lease, if there is one.
    pub(crate) async fn renew(&self) {
        _ = self.save(When::Leased).await;
    }

    /// Makes sure that no rival can act on less than this run knows. Call it before taking a
    /// connection, which may be the last that a pooler has.
    pub(crate) async fn prepare_transaction(&self) -> Result<(), SaveError> {
        let written_at = self.0.storage.lock().await.written_at;
        let must_save = {
            let state = lock(&self.0.state);
            written_at.is_some_and(|at| state.has_unsaved_failure || at.elapsed() >= state.lease)
        };
        if must_save { self.save(When::Always).await } else { Ok(()) }
    }

    /// Makes `record`, if it is a result or a refusal, account for the log's writes but for those
    /// that this run skipped.
    pub(crate) async fn prepare_commit(&self, record: &mut Record) -> Result<(), SaveError> {
        if !record.state.is_resolved() {
            return Ok(());
        }
        let skipped = lock(&self.0.state).calls.skipped();
        let saved = if skipped.is_empty() {
            self.prepare_transaction().await
        } else {
            tracing::error!("a rerun finished without a write that an earlier run had sent");
            self.0.storage.lock().await.head.skipped = skipped;
            self.save(When::Always).await
        };
        let storage = self.0.storage.lock().await;
        // Unless the log says what was skipped, a record that settled it would hide those writes.
        if saved.is_ok() || storage.head.skipped.is_empty() {
            lock(&self.0.state).is_settled = true;
            storage.may_exist().then(|| storage.head.settle_with(record));
        }
        saved
    }

    /// The stored log, if there is one and the committed `record` has settled it.
    pub(crate) async fn settled_by(&self, record: &Record) -> Option<Storage> {
        let storage = self.0.storage.lock().await;
        (storage.may_exist() && storage.head.is_settled_by(record)).then(|| storage.clone())
    }

    /// Ends a run that has not settled the log, so that the next need not wait for its lease.
    /// If this fails, the log still lists writes that had no effect. That is safe: an operator
    /// sees too many, never too few.
    pub(crate) async fn release(&self) {
        let mut storage = self.0.storage.lock().await;
        let has_only_failures = {
            let state = &mut *lock(&self.0.state);
            (state.lease, state.is_settled) = (Duration::ZERO, false);
            storage.head.obstacle = match &state.halt {
                Some(Halt::Stopped(why)) => Some(why.clone()),
                _ => state.calls.describe_withheld(),
            };
            state.calls.history.has_only_failures()
        };
        if has_only_failures && storage.head.pages == 0 {
            _ = storage.delete().await;
        } else {
            drop(storage);
            _ = self.save(When::Leased).await;
        }
    }

    /// A task of its own finishes the write, even if the caller is dropped.
    async fn save(&self, when: When) -> Result<(), SaveError> {
        let log = self.clone();
        let saving = tokio::spawn(async move { log.save_now(when).await });
        saving.await.unwrap_or_else(|cancelled| Err(crate::StoreError::new(cancelled).into()))
    }

    async fn save_now(&self, when: When) -> Result<(), SaveError> {
        let storage = &mut *self.0.storage.lock().await;
        let (lease, had_failure) = {
            let state = &mut *lock(&self.0.state);
            if state.is_settled {
                return Ok(());
            }
            storage.queued.append(&mut state.calls.unsaved);
            storage.head.name.clone_from(&state.name);
            (state.lease, state.has_unsaved_failure)
        };
        let hold = self.0.hold.get().and_then(Weak::upgrade).filter(|_| !storage.may_exist());
        let is_due = match when {
            When::Always => true,
            When::Changed => !storage.queued.is_empty(),
            When::Leased => storage.may_exist(),
            When::Holding => false,
        };
        let is_saved = match hold {
            Some(hold) if is_due || when == When::Holding => {
                storage.save_through(&*hold, lease).await?
            }
            _ => false,
        };
        if is_due && !is_saved {
            storage.save(lease).await?;
        }
        let state = &mut *lock(&self.0.state);
        if had_failure && storage.queued.is_empty() && state.calls.unsaved.is_empty() {
            state.has_unsaved_failure = false;
        }
        // The store counts a log's age from its first write, however long the run took to make it.
        state.age = state.age.or(storage.written_at.map(|at| (Duration::ZERO, at)));
        Ok(())
    }
}

/// When a save writes.
#[derive(Clone, Copy, PartialEq)]
enum When {
    Always,
    /// If events have yet to be stored.
    Changed,
    /// If a head is stored.
    Leased,
    /// If that frees a connection.
    Holding,
}

impl Drop for OpenCall {
    fn drop(&mut self) {
        let ending = mem::replace(&mut self.ending, CallEnding::new(CallOutcome::Unknown));
        let state = &mut *lock(&self.log.0.state);
        state.has_unsaved_failure |= ending.is_final || !ending.may_have_applied();
        state.calls.end(self.admitted.number, ending);
        self.log.0.progress.notify_waiters();
    }
}
