use std::time::Duration;

use super::{
    Moment,
    moment::nanos,
    slot::{Loan, Slot, slot},
};
use crate::TimedOut;

slot!(Option<Deadline> = None);

const IDLE: u64 = 1 << 63;
const EXPIRED: u64 = 1 << 62;
const OWN: u64 = 1 << 61;

/// When a call must be over. It is two words, so that it travels in registers.
#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    /// The moment itself.
    pub at: Moment,
    /// The limit in nanoseconds, under the three flags.
    terms: u64,
}

impl Deadline {
    /// A fixed deadline, `limit` after `start`.
    #[inline]
    pub fn total(start: Moment, limit: Duration) -> Self {
        Self { at: start + limit, terms: nanos(limit) }
    }

    /// A limit on silence, which moves on while a body flows and is not passed to other calls.
    #[inline]
    pub fn idle(start: Moment, limit: Duration) -> Self {
        Self { at: start + limit, terms: nanos(limit) | IDLE }
    }

    /// How long it was when it was set.
    #[inline]
    pub fn limit(self) -> Duration {
        Duration::from_nanos(self.terms & !(IDLE | EXPIRED | OWN))
    }

    /// Whether it is [a limit on silence](Self::idle).
    #[inline]
    pub fn is_idle(self) -> bool {
        self.terms & IDLE != 0
    }

    /// Marks it as the dependency's own, and not a caller's shorter one.
    #[inline]
    pub fn own(self) -> Self {
        Self { terms: self.terms | OWN, ..self }
    }

    /// Whether running out of it speaks of the dependency's health.
    #[inline]
    pub fn is_own(self) -> bool {
        self.terms & OWN != 0
    }

    /// Marks it for one last poll after its moment, in which a retry layer gives its report.
    pub fn expired(self) -> Self {
        Self { terms: self.terms | EXPIRED, ..self }
    }

    /// Whether it is [so marked](Self::expired).
    #[inline]
    pub fn is_expired(self) -> bool {
        self.terms & EXPIRED != 0
    }

    /// Whether this is the last poll that the deadline in scope allows.
    #[inline]
    pub fn has_expired() -> bool {
        Self::current().is_some_and(Self::is_expired)
    }

    /// The deadline in scope.
    #[inline]
    pub fn current() -> Option<Self> {
        Option::<Self>::with(|deadline| *deadline)
    }

    /// The deadline in scope, if it binds calls to other dependencies.
    #[inline]
    pub fn inherited() -> Option<Self> {
        let deadline = Self::current().filter(|deadline| !deadline.is_idle())?;
        Some(Self { terms: deadline.terms & !(EXPIRED | OWN), ..deadline })
    }

    /// Whichever of the two ends first.
    #[inline]
    pub fn soonest(self, other: Option<Self>) -> Self {
        other.filter(|other| other.at < self.at).unwrap_or(self)
    }

    /// The error for having passed it.
    pub fn timed_out(self) -> TimedOut {
        if self.is_idle() { TimedOut::Idle(self.limit()) } else { TimedOut::Deadline(self.limit()) }
    }

    /// Puts `deadline` in scope while `work` runs.
    #[inline(always)]
    pub fn scope<R>(deadline: Option<Self>, work: impl FnOnce() -> R) -> R {
        let loan = Loan::new(deadline);
        let result = work();
        loan.end();
        result
    }
}
