//! The call log: a durable entry for each write that transactional work sends, made before the
//! write leaves. It outlasts a rollback or a crash, and gives a rerun its keys.

mod calls;
mod entry;
mod storage;

use std::{
    fmt,
    pin::pin,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use tokio::{
    sync::{Mutex as AsyncMutex, Notify, OwnedMutexGuard},
    time::{Instant, timeout_at},
};
use tower_steady_core::{
    BoxError, IdempotencyKey, Outcome,
    internal::{CallLog, LogEntry, LoggedWrite, OutboundWrite, PendingEntry},
};
use tower_steady_internal::lock;

pub use self::entry::LoggedCall;
use self::{
    calls::{Admitted, Calls, Refusal},
    entry::{Entry, millis},
};
pub(crate) use self::{
    entry::StoredLog,
    storage::{LogFailure, Storage, is_settled_by},
};

/// How long a new write waits for the logged ones that may be running beside it.
const WAIT_FOR_LOGGED: Duration = Duration::from_secs(1);

/// One run's use of its operation's log.
#[derive(Clone)]
pub(crate) struct RunLog(Arc<Shared>);

struct Shared {
    calls: Mutex<Calls>,
    /// Locked for each write, so that entries which arrive meanwhile share the next.
    storage: Arc<AsyncMutex<Storage>>,
    matched: Notify,
    started_at: u64,
    /// The log's age by the store's clock, and when it was that old. `None` while none is stored.
    age: Mutex<Option<(Duration, Instant)>>,
}

impl RunLog {
    /// `earlier` is what other runs logged, with its age as it was at `asked`.
    pub(crate) fn new(
        storage: Storage,
        earlier: Option<(StoredLog, Duration)>,
        asked: Instant,
    ) -> Self {
        let age = earlier.as_ref().map(|&(_, age)| (age, asked));
        let StoredLog { started_at, entries } = earlier.map(|(log, _)| log).unwrap_or_else(|| {
            let started_at = millis(UNIX_EPOCH.elapsed().unwrap_or_default());
            StoredLog { started_at, entries: Vec::new() }
        });
        Self(Arc::new(Shared {
            calls: Mutex::new(Calls::after(entries)),
            storage: Arc::new(AsyncMutex::new(storage)),
            matched: Notify::new(),
            started_at,
            age: Mutex::new(age),
        }))
    }

    pub(crate) fn started_at(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_millis(self.0.started_at)
    }

    /// Whether a write of this run or an earlier one may have applied.
    pub(crate) fn may_have_applied(&self) -> bool {
        lock(&self.0.calls).may_have_applied()
    }

    /// Whether an earlier run logged a write that this one has not made.
    pub(crate) fn has_unmatched(&self) -> bool {
        lock(&self.0.calls).unmatched().next().is_some()
    }

    /// As [`has_unmatched`](Self::has_unmatched), of the writes that a success needs.
    pub(crate) fn has_skipped(&self) -> bool {
        lock(&self.0.calls).unmatched().any(|entry| !entry.is_optional)
    }

    /// Waits for any write of the log to end, and holds off others.
    pub(crate) async fn lock(&self) -> OwnedMutexGuard<Storage> {
        self.0.storage.clone().lock_owned().await
    }

    /// Stores the entries of the writes that may apply, and drops those that had no effect.
    pub(crate) async fn save(&self, storage: &mut Storage) -> Result<(), LogFailure> {
        let changed = lock(&self.0.calls).take_changes();
        let started_at = self.0.started_at;
        let saved = storage.save(changed.map(|entries| StoredLog { started_at, entries })).await;
        // The store counts a log's age from its first write, however long the run took to make it.
        let age = &mut *lock(&self.0.age);
        *age = storage.has_log().then(|| age.unwrap_or((Duration::ZERO, Instant::now())));
        saved
    }

    async fn admit(
        &self,
        entry: &Entry,
        key: Option<&IdempotencyKey>,
    ) -> Result<Admitted, Refusal> {
        let give_up_at = Instant::now() + WAIT_FOR_LOGGED;
        loop {
            let matched = pin!(self.0.matched.notified());
            let admitted = lock(&self.0.calls).admit(entry, key);
            match admitted {
                Err(Refusal::Diverged { .. }) if timeout_at(give_up_at, matched).await.is_ok() => {}
                Ok(admitted) => {
                    self.0.matched.notify_waiters();
                    return Ok(admitted);
                }
                Err(refusal) => {
                    // The step is left out, since it may be a path.
                    let diverged = matches!(refusal, Refusal::Diverged { .. });
                    tracing::error!(entry.dependency, diverged, "the call log refused a write");
                    return Err(refusal);
                }
            }
        }
    }

    fn age(&self) -> Duration {
        lock(&self.0.age).map_or(Duration::ZERO, |(age, at)| age + at.elapsed())
    }

    async fn log(
        self,
        entry: Entry,
        key: Option<IdempotencyKey>,
        window: Option<Duration>,
    ) -> Result<LoggedWrite, BoxError> {
        let Admitted { index, key, is_resend, repeat_until } =
            self.admit(&entry, key.as_ref()).await?;
        let mut call =
            Box::new(OpenCall { log: self.clone(), index, is_resend, outcome: Outcome::NotSent });
        let left = Duration::from_millis(repeat_until).saturating_sub(self.age());
        if is_resend && left.is_zero() && window.is_some() {
            return Err("the dependency may have forgotten this write's key".into());
        }
        // A task of its own finishes the write even if this call is dropped or never polled.
        tokio::spawn(async move { self.save(&mut *self.lock().await).await }).await??;
        call.outcome = Outcome::Unknown { key: None };
        let window = window.map(|window| if is_resend { left.min(window) } else { window });
        Ok(LoggedWrite { key, window, is_resend, entry: call })
    }
}

impl CallLog for RunLog {
    fn key_derived(&self, key: &IdempotencyKey, step: [u8; 16]) {
        lock(&self.0.calls).key_derived(key, step);
    }

    fn append(&self, write: OutboundWrite) -> PendingEntry {
        let (key, window) = (write.key.clone(), write.window);
        let step = key.as_ref().and_then(|key| lock(&self.0.calls).step_of(key));
        Box::pin(self.clone().log(Entry::new(write, step, self.age()), key, window))
    }
}

/// Ends its call when it is dropped, with the outcome that it has by then.
struct OpenCall {
    log: RunLog,
    index: usize,
    is_resend: bool,
    outcome: Outcome,
}

impl LogEntry for OpenCall {
    fn end(mut self: Box<Self>, outcome: &Outcome) {
        self.outcome = outcome.clone();
    }
}

impl Drop for OpenCall {
    fn drop(&mut self) {
        lock(&self.log.0.calls).end(self.index, self.is_resend, &self.outcome);
    }
}

impl fmt::Debug for OpenCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OpenCall").field(&self.index).finish()
    }
}
