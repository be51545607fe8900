//! The limits on one call: what they are, and when they have passed.

use std::{
    mem,
    task::{self, Poll, ready},
    time::Duration,
};

use tower_steady_core::{
    Context, TimedOut,
    internal::{CallScope, Timing},
};
use tower_steady_internal::{Activity, Deadline, DeadlineKind, Timer, Timestamp};

/// How long a call may be silent. Silence ends whenever a body moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IdleLimit {
    /// The idle limit, for a call that has no deadline. The default is 30 seconds.
    WithoutDeadline(Duration),
    /// The idle limit, with or without a deadline. With a deadline, the limit starts again for each
    /// attempt.
    Always(Duration),
}

impl Default for IdleLimit {
    #[inline]
    fn default() -> Self {
        Self::WithoutDeadline(Duration::from_secs(30))
    }
}

/// The limits on one call. The soonest wins.
#[derive(Debug)]
#[non_exhaustive]
pub struct CallLimits {
    /// The dependency's limit, which a route may replace.
    pub dependency: Option<Duration>,
    /// The caller's limit. Running out of it says nothing of the dependency's health.
    pub caller: Option<Duration>,
    /// The silence allowed.
    pub idle: IdleLimit,
    /// Whether the deadline stops at the response's head, for streams that live on.
    pub head_only: bool,
    /// Whether the call repeats an earlier one, which may have applied.
    pub is_resend: bool,
    /// The context that the call is made in.
    pub scope: CallScope,
    upload: Option<Activity>,
}

impl CallLimits {
    /// The limits of a call made in `scope`, to a dependency with these limits.
    #[inline]
    pub fn new(dependency: Option<Duration>, idle: IdleLimit, scope: CallScope) -> Self {
        let (head_only, is_resend) = (false, false);
        Self { dependency, caller: None, idle, head_only, is_resend, scope, upload: None }
    }

    /// Makes the call in the context that its request carries.
    pub fn set_context(&mut self, context: Context) {
        self.scope = CallScope::capture(Some(context));
    }

    /// Where the request's body reports progress, if this call has an idle limit. Set the
    /// other fields first.
    pub fn watch_upload(&mut self) -> Option<Activity> {
        let limited = matches!(self.idle, IdleLimit::Always(_))
            || self.deadline(Timestamp::default()).is_idle();
        self.upload = limited.then(Activity::default);
        self.upload.clone()
    }

    /// The deadline of a call that began at `start`.
    #[inline]
    pub fn deadline(&self, start: Timestamp) -> Deadline {
        let inherited = self.scope.deadline();
        let (IdleLimit::WithoutDeadline(idle) | IdleLimit::Always(idle)) = self.idle;
        let from = |kind, limit| Deadline::new(kind, start, limit);
        let callers = self.caller.map(|limit| from(DeadlineKind::Caller, limit).soonest(inherited));
        match (self.dependency, callers.or(inherited)) {
            (Some(limit), callers) => from(DeadlineKind::Dependency, limit).soonest(callers),
            (None, Some(callers)) => callers,
            (None, None) => from(DeadlineKind::Idle, idle),
        }
    }

    /// The timing of a call that is made `now`, with this deadline.
    #[inline]
    pub fn timing(&self, now: Timestamp, deadline: Deadline) -> Timing {
        let silence = self.silence(now).filter(|_| !deadline.is_idle());
        let (upload, is_resend) = (self.upload.clone(), self.is_resend);
        Timing { started: now, deadline, silence, upload, is_resend, is_awaited: false }
    }

    /// The limits of a call with this timing, running.
    #[inline]
    pub fn expiry(&self, timing: &Timing) -> Expiry {
        let body_limit = match (self.head_only, self.idle) {
            (false, _) => BodyLimit::Same,
            (true, IdleLimit::Always(_)) => BodyLimit::Idle,
            (true, IdleLimit::WithoutDeadline(_)) => BodyLimit::None,
        };
        let (deadline, silence, upload) = (timing.deadline, timing.silence, timing.upload.clone());
        Expiry { deadline, silence, upload, timer: Timer::default(), waiting: false, body_limit }
    }

    #[inline]
    fn silence(&self, start: Timestamp) -> Option<Deadline> {
        let IdleLimit::Always(limit) = self.idle else { return None };
        Some(Deadline::new(DeadlineKind::Idle, start, limit))
    }
}

/// A running deadline, and any idle limit beside it.
#[derive(Debug)]
pub struct Expiry {
    pub(crate) deadline: Deadline,
    silence: Option<Deadline>,
    upload: Option<Activity>,
    timer: Timer,
    /// Whether the idle limit is counting. A reader's own slowness is not the dependency's silence.
    waiting: bool,
    body_limit: BodyLimit,
}

/// The time limit on a response's body.
#[derive(Debug)]
enum BodyLimit {
    Same,
    /// The body may outlive the deadline, but not an idle limit that was set for all calls.
    Idle,
    None,
}

impl Expiry {
    /// The limits that still hold once the response's head has come.
    #[inline]
    pub fn for_body(mut self) -> Option<Self> {
        match self.body_limit {
            BodyLimit::Same => {}
            BodyLimit::Idle => self.deadline = self.silence.take().unwrap_or(self.deadline),
            BodyLimit::None => return None,
        }
        Some(self)
    }

    /// Polls for the next piece of a response, within the deadline and the idle limit.
    #[inline]
    pub fn poll_next<T>(
        &mut self,
        cx: &mut task::Context<'_>,
        poll: impl FnOnce(&mut task::Context<'_>) -> Poll<T>,
    ) -> Poll<Result<T, TimedOut>> {
        // A body that is always ready would never look at the timer.
        if !self.deadline.is_idle() && Timestamp::now() >= self.deadline.at {
            return Poll::Ready(Err(self.deadline.timed_out()));
        }
        if let Poll::Ready(piece) = poll(cx) {
            self.waiting = false;
            return Poll::Ready(Ok(piece));
        }
        let idle = self.silence.as_mut().unwrap_or(&mut self.deadline);
        if idle.is_idle() && !mem::replace(&mut self.waiting, true) {
            idle.restart(Timestamp::now());
        }
        self.poll_passed(true, Duration::ZERO, cx).map(Err)
    }

    /// Ready once the deadline, or with `silence` either limit, has passed by `grace`.
    #[inline]
    pub(crate) fn poll_passed(
        &mut self,
        silence: bool,
        grace: Duration,
        cx: &mut task::Context<'_>,
    ) -> Poll<TimedOut> {
        loop {
            let sooner = self.silence.as_mut().filter(|it| silence && it.at < self.deadline.at);
            let soonest = sooner.unwrap_or(&mut self.deadline);
            ready!(self.timer.poll_until(soonest.at + grace, cx));
            if let Some(timed_out) = soonest.passed(soonest.at, self.upload.as_ref()) {
                return Poll::Ready(timed_out);
            }
        }
    }
}
