mod body;

use tower_steady_core::{
    Advice, Effect, Outcome, Report, Stop, Verdict, budget::Signal, internal::RecordedReply,
};
use tower_steady_internal::Timestamp;

use self::body::BodyWatch;
use crate::call::{Call, SentAttempt};

/// The rest of a call whose response is handed over before its verdict, as a gRPC stream is. There
/// are no more attempts, but the verdict still makes the report and tells the budget.
///
/// A success that only [has a body](crate::Judgement::has_body) to come has its report already, and
/// its end matters only to its endpoint.
#[derive(Debug)]
pub struct StreamCompletion {
    call: Call,
    /// `None` once the attempt's end has been reported to the budget.
    attempt: Option<SentAttempt>,
    sent_at: Timestamp,
    report: Option<Report>,
    body: Option<BodyWatch>,
}

impl StreamCompletion {
    pub(crate) fn new(mut call: Call, attempt: SentAttempt) -> Self {
        call.set_retrying(false);
        let (is_retry, sent_at) = (attempt.permit.is_retry, attempt.at);
        let mut this = Self { call, attempt: Some(attempt), sent_at, report: None, body: None };
        // A retry's permit goes back at the head, since a long stream must not fill the budget's
        // limit on retries in flight.
        if is_retry {
            this.data_arrived();
        }
        this
    }

    /// Ends `call` as a success, and keeps the attempt's endpoint in use until the body ends.
    pub(crate) fn for_body(mut call: Call, mut attempt: SentAttempt) -> Self {
        let (sent_at, limits) = (attempt.at, [call.facts.deadline, call.silence]);
        let body = attempt.lease.take().map(|lease| BodyWatch::new(lease, sent_at, limits));
        call.end_attempt(attempt, Signal::Healthy, Effect::Succeeded);
        let report = Some(call.close(None));
        Self { call, attempt: None, sent_at, report, body }
    }

    /// The call's report. Until there is a verdict, its outcome is unknown.
    pub fn report(&self) -> Report {
        self.report.clone().unwrap_or_else(|| {
            let outcome = Outcome::Unknown { key: self.call.facts.key.clone() };
            Report::new(outcome, self.call.facts.history.attempts, None)
        })
    }

    /// Notes that the reader is waiting for more of the response. Only such waits count as its
    /// endpoint's latency, so a slow reader is not held against the endpoint.
    pub fn waiting(&mut self) {
        self.body.iter_mut().for_each(BodyWatch::waiting);
    }

    /// Notes that the dependency is answering, which is all that the budget needs of a stream
    /// that may stay open for hours.
    pub fn data_arrived(&mut self) {
        self.body.iter_mut().for_each(BodyWatch::arrived);
        self.end_attempt(Signal::Healthy, Effect::Succeeded);
    }

    /// Tells a handler's call log how the stream failed, as [`Judge::record`](crate::Judge::record)
    /// would. Call it before [`end`](Self::end).
    pub fn record(&mut self, verdict: Verdict, reply: impl FnOnce() -> RecordedReply) {
        if verdict.effect != Effect::Succeeded {
            self.call.log_failure(verdict, || Some(reply()));
        }
    }

    /// Gives the verdict, unless the call is already over.
    pub fn end(&mut self, verdict: Verdict) {
        if let Some(body) = self.body.take() {
            return body.end(verdict.effect == Effect::Succeeded);
        }
        let stop = match verdict {
            Verdict { effect: Effect::Succeeded, .. } => None,
            Verdict { advice: Advice::Final, .. } => Some(Stop::NotRetryable),
            _ if self.is_out_of_time() => Some(Stop::Deadline),
            Verdict { vetoed: true, .. } => Some(Stop::ServerSaidNo),
            // The caller has seen part of the response.
            _ => Some(Stop::UnsafeToRepeat),
        };
        self.close(verdict, stop);
    }

    /// Ends the call with no verdict, unless it is already over: the response was dropped.
    pub fn abandon(&mut self) {
        self.body.take().into_iter().for_each(BodyWatch::abandon);
        if self.call.is_open() && self.is_out_of_time() {
            self.close(Verdict::unknown().throttled(), Some(Stop::Deadline));
        } else {
            self.close(Verdict::unknown(), Some(Stop::Cancelled));
        }
    }

    fn is_out_of_time(&self) -> bool {
        self.call.fixed_deadline().is_some() && self.call.facts.is_out_of_time(Timestamp::now())
    }

    fn end_attempt(&mut self, signal: Signal, effect: Effect) {
        if let Some(attempt) = self.attempt.take() {
            self.call.end_attempt(attempt, signal, effect);
        }
    }

    fn close(&mut self, verdict: Verdict, stop: Option<Stop>) {
        if !self.call.is_open() {
            return;
        }
        let signal = match stop {
            Some(_) => self.call.record_failure(verdict, self.sent_at, true).1,
            None => Signal::Healthy,
        };
        self.end_attempt(signal, verdict.effect);
        self.report = Some(self.call.close(stop));
    }
}

impl Drop for StreamCompletion {
    fn drop(&mut self) {
        self.abandon();
    }
}
