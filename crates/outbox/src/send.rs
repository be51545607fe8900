//! The rules of one send, which are the same for a relay and a journal: whether it may go, how long
//! it may take, and what its result says of the operation.
//!
//! The closure runs under a [`CallLog`] that stores nothing. Through it, each stack that the closure
//! uses tells of its own window and of the server's `Retry-After`, and is held to the shorter window.

use std::{
    fmt,
    future::{pending, ready},
    panic::AssertUnwindSafe,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::FutureExt;
use tokio::time::{Instant, sleep};
use tower_steady_core::{
    BoxError, Context, Effect, IdempotencyKey, Outcome, Safety,
    internal::{CallLog, LogEntry, LoggedWrite, OutboundWrite, PendingEntry, RecordedReply},
};
use tower_steady_dedupe::Ending;
use tower_steady_internal::{lock, usable_window};

const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(86_400);

/// Why a stack is stopped from sending a write.
const UNSAFE_TO_REPEAT: &str = "an earlier send may have applied this write, and the dependency is \
    not known to remember its key; send it under the entry's key, or declare it safe to repeat";

/// An earlier send that may have applied.
#[derive(Clone, Copy, Debug)]
pub(crate) struct EarlierSend {
    /// The age of the first such send.
    pub(crate) age: Duration,
    /// Whether every such send ended without a crash, and made only writes that are safe to repeat.
    pub(crate) was_repeatable: bool,
}

/// One send of an operation.
#[derive(Clone)]
pub(crate) struct Attempt(Arc<SharedAttempt>);

struct SharedAttempt {
    key: IdempotencyKey,
    /// How long the dependency remembers `key`.
    window: Duration,
    /// The earlier send that may have applied, with its age at `began`.
    doubt: Option<EarlierSend>,
    began: Instant,
    on_retry_after: Box<dyn Fn(Duration) + Send + Sync>,
    learned: Mutex<ObservedWrites>,
}

/// What the closure's writes have shown.
#[derive(Debug, Default)]
struct ObservedWrites {
    was_stopped: bool,
    shortest_window: Option<Duration>,
    retry_after: Option<Duration>,
}

/// What one send says of its operation.
pub(crate) struct SendResult<R> {
    /// `Success`, `Refusal`, `NotApplied` or `Unknown`.
    pub(crate) ending: Ending,
    /// What the closure returned, unless it was not called, panicked or was cancelled.
    pub(crate) returned: Option<(Effect, R)>,
    /// After `Unknown`, whether another send would be safe and of use.
    pub(crate) may_repeat: bool,
    pub(crate) retry_after: Option<Duration>,
}

impl Attempt {
    /// `doubt` was read no earlier than `began`. `on_retry_after` hears at once of each wait that
    /// the dependency asks for, though the send may go on.
    pub(crate) fn new(
        key: &IdempotencyKey,
        window: Duration,
        doubt: Option<EarlierSend>,
        began: Instant,
        on_retry_after: impl Fn(Duration) + Send + Sync + 'static,
    ) -> Self {
        let (key, on_retry_after, learned) =
            (key.clone(), Box::new(on_retry_after), Mutex::default());
        Self(Arc::new(SharedAttempt { key, window, doubt, began, on_retry_after, learned }))
    }

    /// Awaits `send` in `context`, unless the window has passed. It is cancelled when the window
    /// passes, or `cancelled` ends.
    pub(crate) async fn run<R>(
        &self,
        mut context: Context,
        send: impl Future<Output = (Effect, R)>,
        cancelled: impl Future,
    ) -> SendResult<R> {
        let limit = self.0.doubt.map(|_| self.time_to_resend(self.0.window));
        if limit == Some(Duration::ZERO) {
            return self.judge(&context, None);
        } else if let Some(limit) = limit {
            context = context.with_deadline(limit);
        }
        let window_passed = async {
            let Some(limit) = limit else { return pending().await };
            sleep(limit).await;
        };
        let context = context.with_call_log(Some(Arc::new(self.clone())));
        let returned = tokio::select! {
            biased;
            returned = AssertUnwindSafe(context.scope(send)).catch_unwind() => returned.ok(),
            () = window_passed => None,
            _ = cancelled => None,
        };
        if returned.is_none() {
            tracing::warn!("a send panicked or ran out of time");
        }
        self.judge(&context, returned)
    }

    pub(crate) fn note_retry_after(&self, wait: Duration) {
        let wait = wait.min(LONGEST_RETRY_AFTER);
        (self.0.on_retry_after)(wait);
        let learned = &mut *lock(&self.0.learned);
        learned.retry_after = learned.retry_after.max(Some(wait));
    }

    fn judge<R>(&self, context: &Context, returned: Option<(Effect, R)>) -> SendResult<R> {
        // The effect describes the closure's last call, and not one that it made before.
        let (effect, calls) = (returned.as_ref().map(|it| it.0), context.child_effects());
        let is_clear = !calls.may_have_applied();
        let ending = match effect {
            Some(Effect::Succeeded) => Ending::Success,
            // Only a replayed refusal shows that the earlier sends had no effect either.
            Some(Effect::RefusalReplayed) if is_clear => Ending::Refusal,
            _ if !is_clear || self.0.doubt.is_some() => Ending::Unknown,
            Some(Effect::Refused) => Ending::Refusal,
            Some(Effect::NotApplied | Effect::NotSent) => Ending::NotApplied,
            _ => Ending::Unknown,
        };
        let learned = lock(&self.0.learned);
        let may_repeat = !matches!(effect, Some(Effect::Refused | Effect::RefusalReplayed))
            && calls.is_repeatable()
            && !learned.was_stopped
            && !self.time_to_resend(learned.shortest_window.unwrap_or(self.0.window)).is_zero();
        SendResult { ending, returned, may_repeat, retry_after: learned.retry_after }
    }

    /// How long before `began` the first send that may have applied was made.
    fn earlier_age(&self) -> Duration {
        self.0.doubt.map_or(Duration::ZERO, |doubt| doubt.age)
    }

    /// Counts this send as one that may have applied.
    fn time_to_resend(&self, window: Duration) -> Duration {
        time_to_resend(window, self.earlier_age() + self.0.began.elapsed())
    }

    /// How much longer the stack may repeat `write` under its key, or why it must not send it.
    fn admit(&self, write: &OutboundWrite) -> Result<Option<Duration>, BoxError> {
        let own = (write.key.as_ref() == Some(&self.0.key)).then_some(self.0.window);
        let window = write.window.or(own).map(|window| window.min(self.0.window));
        if write.safety == Safety::Write {
            let learned = &mut *lock(&self.0.learned);
            learned.shortest_window = window.into_iter().chain(learned.shortest_window).min();
            let may_apply_twice = self.0.doubt.is_some_and(|doubt| match window {
                Some(window) => self.time_to_resend(window).is_zero(),
                // An unkeyed write may go only if every earlier send is known to have made only
                // repeatable writes, and so cannot have made this one.
                None => !doubt.was_repeatable,
            });
            if may_apply_twice {
                learned.was_stopped = true;
                return Err(UNSAFE_TO_REPEAT.into());
            }
        }
        let left = window.map(|window| window.saturating_sub(self.earlier_age()));
        Ok(left.filter(|left| !left.is_zero()))
    }
}

/// How much longer a write that may have applied `age` ago can be sent again. The dependency must
/// still remember its key when the request arrives.
pub(crate) fn time_to_resend(window: Duration, age: Duration) -> Duration {
    usable_window(window).saturating_sub(age)
}

impl fmt::Debug for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Attempt(operation {})", self.0.key.operation_id())
    }
}

impl CallLog for Attempt {
    fn key_derived(&self, _: &IdempotencyKey) {}

    fn append(&self, write: OutboundWrite) -> PendingEntry {
        let entry = Box::new(self.clone());
        let logged = |window| LoggedWrite { key: None, window, is_resend: false, entry };
        Box::pin(ready(self.admit(&write).map(logged)))
    }
}

impl LogEntry for Attempt {
    fn failed(&mut self, _: bool, _: Option<RecordedReply>) {}

    fn asked_to_wait(&mut self, wait: Duration) {
        self.note_retry_after(wait);
    }

    fn end(self: Box<Self>, _: &Outcome) {}
}
