//! A write's entry in the call log of the handler that makes it.

use tower_steady_core::{
    Advice, BoxError, Effect, Error, Outcome, Safety, Stop, Verdict,
    internal::{
        EarlierEnding, LoggedWrite, OutboundWrite, PendingEntry, RecordedReply, RequestSummary,
    },
};

use crate::call::Call;

impl Call {
    /// Starts writing the call's entry, if it is a write and its context has a log.
    #[inline]
    pub(crate) fn start_logging(
        &self,
        summarize: impl FnOnce() -> RequestSummary,
    ) -> Option<PendingEntry> {
        let log = self.scope.call_log().filter(|_| self.facts.safety != Safety::Read)?;
        let mut request = summarize();
        if request.dependency.is_empty() {
            request.dependency = self.budget().name().unwrap_or("a dependency").into();
        }
        let (safety, key, window) = (self.facts.safety, self.facts.key.clone(), self.facts.window);
        let deadline = self.facts.deadline.map(|deadline| deadline.at.into());
        Some(log.append(OutboundWrite { request, safety, key, window, deadline }))
    }

    /// Applies what the log knows of the call's earlier runs, now that its entry is stored.
    pub(crate) fn logged(&mut self, LoggedWrite { key, window, is_resend, entry }: LoggedWrite) {
        (self.log_entry, self.facts.window) = (Some(entry), window);
        if window.is_some() {
            self.child.set_repeatable();
        }
        if is_resend {
            self.facts.record_doubt();
        }
        if key.is_some() {
            (self.facts.key, self.has_logged_key) = (key, true);
        }
    }

    /// The result of a call that the log did not allow to be sent. If the `cause` is the call's
    /// ending in an earlier run, the result is that ending. Otherwise it is a refusal.
    #[cold]
    pub(crate) fn unsent<Held>(
        &mut self,
        cause: BoxError,
        restore: impl FnOnce(RecordedReply) -> Option<Held>,
    ) -> Result<Held, Error> {
        let earlier = cause.downcast_ref::<EarlierEnding>();
        match earlier.map(|earlier| &earlier.outcome) {
            Some(Outcome::Succeeded) => self.has_logged_success = true,
            Some(Outcome::Failed) => self.facts.history.reached_application = true,
            Some(Outcome::Unknown { key }) => {
                self.facts.record_doubt();
                self.facts.key = key.clone().or(self.facts.key.take());
            }
            Some(Outcome::NotSent) | None => {}
        }
        let reply = earlier.and_then(|earlier| earlier.reply.clone()).and_then(restore);
        reply.ok_or_else(|| Error::not_sent(cause, Stop::NotRetryable))
    }

    /// Gives a success to the call's log entry, if it has one. The log keeps the reply of a write
    /// that has no key to replay it.
    #[inline]
    pub(crate) fn log_success(&mut self, record: impl FnOnce() -> Option<RecordedReply>) {
        if let Some(entry) = &mut self.log_entry
            && self.facts.key.is_none()
            && let Some(reply) = record()
        {
            entry.succeeded(reply);
        }
    }

    /// Gives a failed attempt to the call's log entry, if it has one, since the attempt may be the
    /// last.
    pub(crate) fn log_failure(
        &mut self,
        verdict: Verdict,
        record: impl FnOnce() -> Option<RecordedReply>,
    ) {
        let Some(entry) = &mut self.log_entry else { return };
        let reply = record();
        let is_final = matches!(verdict.effect, Effect::Refused | Effect::RefusalReplayed)
            && verdict.advice == Advice::Final
            && reply.as_ref().is_none_or(|reply| !reply.is_deferral);
        entry.failed(is_final, reply);
        verdict.hint.into_iter().for_each(|wait| entry.asked_to_wait(wait));
    }
}
