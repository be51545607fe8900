use std::sync::Arc;

use tower_steady_core::{
    Advice, Effect, Outcome, Report, Stop, Verdict,
    layer::{Moment, Permit, Pooled, RetryBudget, Signal},
};

use crate::ledger::Ledger;

/// The rest of a call whose response is handed over before its verdict, as a gRPC stream is. There
/// are no more attempts, but the verdict still makes the report and tells the budget.
#[derive(Debug)]
pub struct Sequel {
    ledger: Pooled<Ledger>,
    budget: Arc<dyn RetryBudget>,
    sent_at: Moment,
    replayed: bool,
    /// Whether the budget has yet to hear of the attempt.
    unrecorded: bool,
    ended: Option<Report>,
}

impl Sequel {
    pub(crate) fn new(
        mut ledger: Pooled<Ledger>,
        budget: Arc<dyn RetryBudget>,
        sent_at: Moment,
        permit: Option<Box<dyn Permit>>,
        replayed: bool,
    ) -> Self {
        ledger.tell_retrying(false);
        ledger.flying += 1;
        // A stream must not keep a retry's place for as long as it lives.
        let unrecorded = permit.map(|permit| permit.finish(Signal::Healthy)).is_none();
        Self { ledger, budget, sent_at, replayed, unrecorded, ended: None }
    }

    /// The call's report. Until there is a verdict, its outcome is unknown.
    pub fn report(&self) -> Report {
        self.ended.clone().unwrap_or_else(|| {
            let outcome = Outcome::Unknown { key: self.ledger.course.key().cloned() };
            Report::new(outcome, self.ledger.course.history.attempts, None)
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
        self.ledger.course.fixed_deadline().is_some()
            && self.ledger.course.is_out_of_time(Moment::now())
    }

    fn record(&mut self, signal: Signal) {
        if std::mem::take(&mut self.unrecorded) {
            self.ledger.record(&*self.budget, None, signal);
        }
    }

    fn conclude(&mut self, verdict: Verdict, stop: Option<Stop>) {
        if self.ended.is_some() {
            return;
        }
        self.ledger.flying -= 1;
        let signal = match stop {
            Some(_) => self.ledger.absorb(verdict, self.sent_at, true).1,
            None => Signal::Healthy,
        };
        self.record(signal);
        self.ended = Some(self.ledger.close(&*self.budget, stop, self.replayed));
    }
}

impl Drop for Sequel {
    fn drop(&mut self) {
        self.abandon();
    }
}
