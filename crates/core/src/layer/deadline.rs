use std::{cell::Cell, time::Duration};

use tokio::time::Instant;

use crate::TimedOut;

thread_local! {
    static CURRENT: Cell<Option<Deadline>> = const { Cell::new(None) };
}

/// `from + wait`, where a wait too long to represent is thirty years.
#[inline]
pub fn later(from: Instant, wait: Duration) -> Instant {
    from + wait.min(Duration::from_secs(30 * 365 * 86_400))
}

/// When a call must be over.
#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    /// The moment itself.
    pub at: Instant,
    /// How long it was when it was set.
    pub limit: Duration,
    /// Whether it moves on while a body flows. Such a limit is not passed to other calls.
    pub idle: bool,
    /// Set for one last poll after the moment, so that a retry layer can give its report.
    pub expired: bool,
}

impl Deadline {
    /// A fixed deadline, `limit` after `start`.
    #[inline]
    pub fn total(start: Instant, limit: Duration) -> Self {
        Self { at: later(start, limit), limit, idle: false, expired: false }
    }

    /// The deadline in scope.
    #[inline]
    pub fn current() -> Option<Self> {
        CURRENT.get()
    }

    /// The deadline in scope, if it binds calls to other dependencies.
    #[inline]
    pub fn inherited() -> Option<Self> {
        Self::current().filter(|deadline| !deadline.idle)
    }

    /// Whether this is the last poll that the deadline in scope allows.
    #[inline]
    pub fn has_expired() -> bool {
        Self::current().is_some_and(|deadline| deadline.expired)
    }

    /// Whichever of the two ends first.
    #[inline]
    pub fn soonest(self, other: Option<Self>) -> Self {
        other.filter(|other| other.at < self.at).unwrap_or(self)
    }

    /// The error for having passed it.
    pub fn timed_out(self) -> TimedOut {
        if self.idle { TimedOut::Idle(self.limit) } else { TimedOut::Deadline(self.limit) }
    }

    /// Puts `deadline` in scope while `work` runs.
    #[inline]
    pub fn scope<R>(mut deadline: Option<Self>, work: impl FnOnce() -> R) -> R {
        super::lend(&CURRENT, &mut deadline, work)
    }
}
