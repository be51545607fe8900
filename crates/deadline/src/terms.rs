//! The limits on one call, and how a request type states its own.

use std::time::Duration;

use tower_steady_core::{
    Context,
    layer::{Activity, CallScope, Deadline, DeadlineKind, Timestamp, Timing},
};

use crate::expiry::Expiry;

/// How long a call may be silent. Silence ends whenever a body moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IdleLimit {
    /// This long, in a call that has no deadline. The default is 30 seconds.
    WithoutDeadline(Duration),
    /// This long, with or without a deadline. Beside one, each attempt has it afresh.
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
pub struct Terms {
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

impl Terms {
    /// The terms of a call made in `scope`, to a dependency with these limits.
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
        Timing { started: now, deadline, silence, upload, is_resend }
    }

    /// The limits on the response's body. One that outlives the deadline still has an idle limit
    /// that was set for all calls.
    #[inline]
    pub fn body_expiry(&self, timing: &Timing) -> Option<Expiry> {
        if !self.head_only {
            return Some(Expiry::new(timing));
        }
        let deadline = self.silence(timing.started)?;
        Some(Expiry::new(&Timing { deadline, silence: None, ..timing.clone() }))
    }

    #[inline]
    fn silence(&self, start: Timestamp) -> Option<Deadline> {
        let IdleLimit::Always(limit) = self.idle else { return None };
        Some(Deadline::new(DeadlineKind::Idle, start, limit))
    }
}
