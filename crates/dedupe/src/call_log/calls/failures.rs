//! Whether a rerun sends a failed call again, or is given its failure.
//!
//! A write that followed a failure may be its fallback, or the refund that it led to. The failure is
//! then sent again only on evidence that the write is neither:
//!
//! - the rerun makes the write while the failure waits, or
//! - the two have different names, and a rerun that was given the failure has failed too, with nothing
//!   else left to try. Names alone are too little, since people give a fallback a name of its own.

use std::iter;

use super::{CallMatcher, Candidate, Decision};
use crate::call_log::{
    format::{CallKind, Event},
    history::Call,
};

impl CallMatcher {
    /// If call `number` failed, finds a later call that may have been its fallback, and that this
    /// run has yet to make.
    pub(super) fn find_stand_in(&self, number: usize) -> Option<usize> {
        let (calls, call) = (&self.history.calls, &self.history.calls[number]);
        let ending = call.ending.as_ref().filter(|_| !call.is_allowed);
        let is_final = ending.filter(|it| it.is_final || !it.may_have_applied())?.is_final;
        let followed =
            |&it: &usize| calls[it].may_have_applied() && calls[it].sent_at > call.ended_at;

        // A `remember` step has no effect, so it is never pending. But a later step of the same
        // name is still this step's fallback.
        let same_step = self.earlier.with_request(call.entry.request);
        let mut same_step = same_step.filter(|_| call.entry.kind == CallKind::Step);
        if let Some(alternative) = same_step.find(followed) {
            return Some(alternative);
        }
        let last = self.earlier.pending().next_back().filter(followed)?;
        if is_final {
            return Some(last);
        }
        let paths = iter::once(&call.path).chain(&call.former_paths);
        let mut alike = paths.flat_map(|path| self.earlier.pending_like(path)).filter(followed);
        let by_name = alike.find(|&it| call.may_be_replaced_by(&calls[it]));
        by_name.or((calls[last].sent_at > self.history.work_failed_at).then_some(last))
    }

    /// Gives the run the logged failure of call `number`, in place of sending it. If the names
    /// allow that `stand_in` is independent, this first waits to see whether the run makes it
    /// anyway.
    pub(super) fn withhold(
        &mut self,
        number: usize,
        stand_in: usize,
        call: &Candidate<'_>,
        may_wait: bool,
    ) -> Decision {
        let logged = &self.history.calls[number];
        let is_final = logged.ending.as_ref().is_some_and(|ending| ending.is_final);
        if !is_final && !logged.path.is_alternative_of(&self.history.calls[stand_in].path) {
            if may_wait && !self.is_sequential {
                return Decision::WaitToResend;
            }
            self.is_sequential = true;
        }
        self.withheld.push(number);
        self.give_back(number, call)
    }

    /// Notes that the work has returned a failure. If only the withheld failures can explain that,
    /// every rerun would end the same way. So this logs an event that lets the next run send those
    /// calls again.
    pub(in crate::call_log) fn work_failed(&mut self) {
        if self.withheld.is_empty() {
            return;
        }
        let calls = &self.history.calls;
        let writes = calls.iter().filter(|call| call.may_stand());
        let last_write = writes.map(|call| call.sent_at).max().unwrap_or(0);
        let will_be_tried = |call: &Call| {
            let is_final = call.ending.as_ref().is_some_and(|ending| ending.is_final);
            !call.has_succeeded()
                && !is_final
                && (call.may_have_applied() || call.ended_at > last_write)
        };
        // A step may have failed only because a call in it did, so only calls with no children
        // count.
        let made = calls
            .iter()
            .zip(&self.progress)
            .filter(|(call, it)| it.is_made && call.children.is_empty());
        let has_more_to_try =
            made.map(|(call, _)| call).any(will_be_tried) || !self.skipped().is_empty();
        if !has_more_to_try && last_write > self.history.work_failed_at {
            self.log(Event::WorkFailed);
        }
    }
}
