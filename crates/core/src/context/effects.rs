use crate::{Effect, Outcome, Report, Verdict};

/// What the calls made by a handler, a step or an attempt have done.
///
/// ```
/// # use tower_steady_core::{ChildEffects, Effect, Outcome, Report, Stop, Verdict};
/// let charge = Report::new(Outcome::Unknown { key: None }, 1, Some(Stop::UnsafeToRepeat));
/// let handler = ChildEffects::default().including(&charge).merge(Verdict::refused());
/// assert_eq!(handler.effect, Effect::Unknown);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ChildEffects {
    /// Writes that took effect, may have, or are under way.
    pub(super) writes: usize,
    /// Those of them that would apply again if the work were rerun.
    pub(super) unrepeatable: usize,
    /// Calls that are retrying, or that failed with their retries spent.
    pub(super) retrying: usize,
    /// Calls that ended without a success.
    pub(super) failures: usize,
    /// Those of them that were not sent, or whose outcome is unknown.
    pub(super) unanswered: usize,
    /// Whether any was given a random key, which a rerun would not repeat.
    pub(super) random_keys: bool,
    /// Whether the work says that it undid its writes, and has made none since.
    pub(super) compensated: bool,
}

impl ChildEffects {
    pub(super) fn add_write(&mut self, repeatable: bool) {
        self.writes += 1;
        self.unrepeatable += usize::from(!repeatable);
        self.compensated = false;
    }

    /// Adds a call that is known only by its report, as when its result is passed on whole.
    pub fn including(mut self, report: &Report) -> Self {
        self.writes += usize::from(report.outcome.is_unknown());
        self.retrying += usize::from(report.retries_spent());
        self.failures += usize::from(report.stop.is_some());
        self.unanswered += usize::from(report.stop.is_some() && report.outcome != Outcome::Failed);
        self
    }

    /// The verdict on a piece of work that made these calls, given its `own`.
    ///
    /// Unless the work succeeded, it is in doubt if any of its writes may have applied. It must
    /// not be retried if that would repeat a write, or multiply retries that were already made.
    pub fn merge(self, mut own: Verdict) -> Verdict {
        if own.effect != Effect::Succeeded {
            if self.may_have_applied() {
                own = own.in_doubt();
            }
            own.vetoed |= self.retries_spent() || !self.is_repeatable();
        }
        own
    }

    /// Whether a write took effect, may have, or is still under way.
    pub fn may_have_applied(self) -> bool {
        self.writes > 0
    }

    /// Whether the work could run again without repeating an effect: each write that may have
    /// applied was safe to repeat, or had a key that a rerun would send again. Work that
    /// undid its writes could not: the rerun would get replays of what no longer stands.
    pub fn is_repeatable(self) -> bool {
        self.unrepeatable == 0
            && !((self.random_keys || self.compensated) && self.may_have_applied())
    }

    /// Whether the work says that it has undone all its writes.
    pub fn is_compensated(self) -> bool {
        self.compensated
    }

    /// Whether a call used up its retries, was refused them, or is still retrying.
    pub fn retries_spent(self) -> bool {
        self.retrying > 0
    }

    /// Whether the work's caller needs to be told more than a bare error can say.
    pub fn has_failed_or_written(self) -> bool {
        self.has_failures() || self.may_have_applied()
    }

    /// Whether a call failed for want of an answer or of retries, and not by a plain refusal.
    pub fn has_met_outage(self) -> bool {
        self.unanswered > 0 || self.retries_spent()
    }

    /// Whether a call ended without a success.
    pub fn has_failures(self) -> bool {
        self.failures > 0
    }
}
