use std::sync::Arc;

use tokio::time::Instant;
use tower_steady_core::{
    Advice, Effect, Outcome, Report, Stop, Verdict,
    layer::{Child, Enclosure, RetryBudget, Signal},
};

use crate::{
    course::{Course, Ended},
    trace::Traced,
};

/// The rest of a call whose response is handed over before its verdict, as a gRPC stream is. There
/// are no more attempts, but the verdict still makes the report and tells the budget.
#[derive(Debug)]
pub struct Sequel {
    pub(crate) course: Course,
    pub(crate) child: Child,
    pub(crate) enclosure: Enclosure,
    pub(crate) budget: Arc<dyn RetryBudget>,
    pub(crate) span: Traced,
    pub(crate) sent_at: Instant,
    pub(crate) replayed: bool,
    /// Whether the budget has yet to hear of the attempt.
    pub(crate) unrecorded: bool,
    pub(crate) ended: Option<Report>,
}

impl Sequel {
    /// The call's report. Until there is a verdict, its outcome is unknown.
    pub fn report(&self) -> Report {
        self.ended.clone().unwrap_or_else(|| {
            let outcome = Outcome::Unknown { key: self.course.key().cloned() };
            Report::new(outcome, self.course.history.attempts, None)
        })
    }

    /// Notes that the dependency is answering, which is all that the budget needs of a stream
    /// that may stay open for hours.
    pub fn flows(&mut self) {
        self.record(Signal::Healthy);
    }

    /// Gives the verdict, unless the call is already over.
    pub fn end(&mut self, verdict: Verdict) {
        let stop = match verdict {
            Verdict { effect: Effect::Succeeded, .. } => None,
            Verdict { advice: Advice::Final, .. } => Some(Stop::NotRetryable),
            _ if self.is_out_of_time() => Some(Stop::Deadline),
            Verdict { vetoed: true, .. } => Some(Stop::ServerSaidNo),
            // The caller has seen part of the response.
            _ => Some(Stop::UnsafeToRepeat),
        };
        self.conclude(verdict, stop);
    }

    /// Ends the call with no verdict, unless it is already over: the response was dropped.
    pub fn abandon(&mut self) {
        if self.ended.is_none() && self.is_out_of_time() {
            self.conclude(Verdict::unknown().throttled(), Some(Stop::Deadline));
        } else {
            self.conclude(Verdict::unknown(), Some(Stop::Cancelled));
        }
    }

    fn is_out_of_time(&self) -> bool {
        self.course.deadline.is_some_and(|deadline| !deadline.idle)
            && self.course.is_out_of_time(Instant::now())
    }

    fn record(&mut self, signal: Signal) {
        if std::mem::take(&mut self.unrecorded) {
            self.budget.record_call(self.course.started, signal);
        }
    }

    fn conclude(&mut self, verdict: Verdict, stop: Option<Stop>) {
        if self.ended.is_some() {
            return;
        }
        let report = if let Some(stop) = stop {
            let below = self.enclosure.below();
            let ended = Ended { verdict, sent_at: self.sent_at, answered: true, below };
            self.course.absorb(&ended);
            self.record(self.course.signal(&ended, Instant::now()));
            self.course.report(stop, below)
        } else {
            self.record(Signal::Healthy);
            Report::new(Outcome::Succeeded, self.course.history.attempts, None)
        };
        if report.retries_spent() {
            self.child.tell(|below| below.retrying += 1);
        }
        self.course.withdraw_unapplied(&self.child, &report);
        self.span.finished(&report);
        self.budget.record_end(&report, self.replayed);
        self.ended = Some(report);
    }
}
