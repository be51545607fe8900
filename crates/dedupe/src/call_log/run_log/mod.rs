//! One run's use of its operation's log.

mod saving;
mod turn;

use std::{
    sync::{Arc, Mutex, Once, OnceLock, Weak},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use tokio::{
    sync::{Mutex as AsyncMutex, Notify},
    time::Instant,
};
use tower_steady_core::IdempotencyKey;
use tower_steady_internal::lock;

use self::saving::SaveCondition;
pub(super) use self::turn::{CallAction, OpenCall};
use super::{
    calls::CallMatcher,
    entry::{CallSite, cut},
    format::{Head, millis},
    history::History,
    storage::{IdleHold, SaveError, Storage, StoredLog},
};
use crate::{Intent, engine::LogStore};

/// The lease by which a run holds its key while it has no transaction.
#[derive(Clone, Copy)]
pub(crate) struct LeaseLimits {
    pub(crate) length: Duration,
    /// The longest time for which the lease is renewed, so that a run which is never polled or
    /// dropped still frees its key.
    pub(crate) limit: Duration,
}

#[derive(Clone)]
pub(crate) struct RunLog(Arc<SharedRunLog>);

struct SharedRunLog {
    state: Mutex<RunState>,
    /// Locked for each write, so that events which arrive meanwhile share the next.
    storage: AsyncMutex<Storage>,
    hold: OnceLock<Weak<dyn IdleHold>>,
    /// Told whenever a call begins or ends.
    progress: Notify,
    renewer: Once,
    lease_limit: Duration,
    started_at: u64,
    began: Instant,
}

#[derive(Default)]
struct RunState {
    calls: CallMatcher,
    /// The lease that each write of the log sets. It is zero once the run is over.
    lease: Duration,
    /// The log's age by the store's clock, and when it was that old. `None` while none is stored.
    age: Option<(Duration, Instant)>,
    /// When the last write that succeeded was begun.
    written_at: Option<Instant>,
    /// The stored head's version, or `None` while events are being added to it. A commit reads this
    /// so that it need not wait for a lease renewal, which may itself be waiting for the commit's
    /// connection.
    version: Option<u32>,
    name: Option<String>,
    halt: Option<Halt>,
    /// Whether a call's failure has yet to be stored. It must be stored before the commit, or
    /// another run could send the call again.
    has_unsaved_failure: bool,
    /// Whether the operation's record covers the log. A task that outlives its run then logs
    /// nothing more.
    is_settled: bool,
    /// Whether the work has declared an effect that the log lacks.
    has_unlogged_effect: bool,
}

/// Why a run can neither make another call nor commit.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Halt {
    #[error(transparent)]
    Unsaved(#[from] SaveError),
    #[error("{0}")]
    Stopped(String),
}

impl RunLog {
    /// The log of an operation that has none stored.
    pub(crate) fn first(store: LogStore, intent: &Intent, lease: LeaseLimits) -> Self {
        let started_at = millis(UNIX_EPOCH.elapsed().unwrap_or_default());
        let head = Head { nonce: rand::random(), started_at, ..Head::default() };
        let storage = Storage::new(store, intent.id.clone(), intent.fingerprint, head);
        Self::new(storage, CallMatcher::default(), None, intent, lease)
    }

    /// Takes the lease of a log that earlier runs left.
    pub(crate) async fn take_over(
        store: LogStore,
        intent: &Intent,
        lease: LeaseLimits,
        (earlier, history): (StoredLog, History),
    ) -> Result<Self, SaveError> {
        let age = Some((earlier.record.age, earlier.read_at));
        let mut storage = Storage::after(store, intent.id.clone(), earlier);
        (storage.head.obstacle, storage.head.skipped) = Default::default();
        let log = Self::new(storage, CallMatcher::after(history), age, intent, lease);
        log.save(SaveCondition::Always).await.map(|()| log)
    }

    fn new(
        mut storage: Storage,
        calls: CallMatcher,
        age: Option<(Duration, Instant)>,
        intent: &Intent,
        lease: LeaseLimits,
    ) -> Self {
        storage.head.retention = millis(intent.retention);
        let name = intent.name().map(Into::into).or_else(|| storage.head.name.clone());
        let state = RunState { calls, lease: lease.length, age, name, ..RunState::default() };
        Self(Arc::new(SharedRunLog {
            state: Mutex::new(state),
            started_at: storage.head.started_at,
            storage: AsyncMutex::new(storage),
            hold: OnceLock::new(),
            progress: Notify::new(),
            renewer: Once::new(),
            lease_limit: lease.limit,
            began: Instant::now(),
        }))
    }

    /// Makes the log's first write go through the transaction `hold`. The log's lease then holds
    /// the key in place of that transaction.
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

    pub(crate) fn mark_unlogged_effect(&self) {
        lock(&self.0.state).has_unlogged_effect = true;
    }

    pub(crate) fn has_unlogged_effect(&self) -> bool {
        lock(&self.0.state).has_unlogged_effect
    }

    /// Whether a write of this run or an earlier one may have left an effect.
    pub(crate) fn may_stand(&self) -> bool {
        lock(&self.0.state).calls.history.may_stand()
    }

    /// Whether an earlier run logged a write that may have left an effect, and this run has not
    /// made it.
    pub(crate) fn has_skipped(&self) -> bool {
        !lock(&self.0.state).calls.skipped().is_empty()
    }

    /// Whether a rerun could repeat an effect of a step or an unkeyed write.
    pub(crate) fn forbids_rerun(&self) -> bool {
        lock(&self.0.state).calls.history.why_no_rerun(Duration::ZERO).is_some()
    }

    /// Notes that the work returned a failure of its own, and is to run again.
    pub(crate) fn work_failed(&self) {
        let state = &mut *lock(&self.0.state);
        if state.halt.is_none() {
            state.calls.work_failed();
        }
    }

    /// Stops the run. If it was already stopped, the first reason is kept and returned.
    pub(super) fn stop(&self, why: String) -> Halt {
        self.halt_with(Halt::Stopped(why))
    }

    fn halt_with(&self, halt: Halt) -> Halt {
        lock(&self.0.state).halt.get_or_insert(halt).clone()
    }

    pub(crate) fn halt(&self) -> Option<Halt> {
        lock(&self.0.state).halt.clone()
    }

    pub(super) fn key_derived(&self, key: &IdempotencyKey) {
        lock(&self.0.state).calls.key_derived(key);
    }

    pub(super) fn key_scope(&self, step: usize) -> Vec<u8> {
        lock(&self.0.state).calls.key_scope(step)
    }

    /// The place of a call that is made now, in the step with this number.
    pub(super) fn place(&self, step: Option<usize>) -> CallSite {
        let log_age =
            lock(&self.0.state).age.map_or(Duration::ZERO, |(age, at)| age + at.elapsed());
        CallSite { step, log_age, run_age: self.0.began.elapsed() }
    }

    pub(super) fn has_first_format(&self) -> bool {
        lock(&self.0.state).calls.has_first_format()
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
