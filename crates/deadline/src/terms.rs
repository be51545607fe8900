//! The limits on one call, and how a request type states its own.

use std::time::Duration;

use tower_steady_core::{
    Context,
    layer::{Activity, CallScope, Deadline, DeadlineKind, Timestamp, Timing},
};

/// The limit when no deadline is set anywhere.
const IDLE_LIMIT: Duration = Duration::from_secs(30);

/// The limits on one call. The soonest wins.
#[derive(Debug)]
#[non_exhaustive]
pub struct Terms {
    /// The dependency's limit, which a route may replace.
    pub dependency: Option<Duration>,
    /// The caller's limit. Running out of it says nothing of the dependency's health.
    pub caller: Option<Duration>,
    /// Whether the deadline stops at the response's head, for streams that live on.
    pub head_only: bool,
    /// Whether the call repeats an earlier one, which may have applied.
    pub is_resend: bool,
    /// The context that the call is made in.
    pub scope: CallScope,
    upload: Option<Activity>,
}

impl Terms {
    /// The terms of a call made in `scope`, to a dependency with this limit.
    #[inline]
    pub fn new(dependency: Option<Duration>, scope: CallScope) -> Self {
        Self { dependency, caller: None, head_only: false, is_resend: false, scope, upload: None }
    }

    /// Makes the call in the context that its request carries.
    pub fn set_context(&mut self, context: Context) {
        self.scope = CallScope::capture(Some(context));
    }

    /// Where the request's body reports progress, if this call has only an idle limit. Set the
    /// other fields first.
    pub fn watch_upload(&mut self) -> Option<Activity> {
        self.upload = self.deadline(Timestamp::default()).is_idle().then(Activity::default);
        self.upload.clone()
    }

    /// The deadline of a call that began at `start`.
    #[inline]
    pub fn deadline(&self, start: Timestamp) -> Deadline {
        let inherited = self.scope.deadline();
        let from = |kind, limit| Deadline::new(kind, start, limit);
        let callers = self.caller.map(|limit| from(DeadlineKind::Caller, limit).soonest(inherited));
        match (self.dependency, callers.or(inherited)) {
            (Some(limit), callers) => from(DeadlineKind::Dependency, limit).soonest(callers),
            (None, Some(callers)) => callers,
            (None, None) => from(DeadlineKind::Idle, IDLE_LIMIT),
        }
    }

    /// The timing of a call that is made `now`, with this deadline.
    #[inline]
    pub fn timing(&self, now: Timestamp, deadline: Deadline) -> Timing {
        Timing { started: now, deadline, upload: self.upload.clone(), is_resend: self.is_resend }
    }
}
