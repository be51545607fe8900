//! A write's entry in the call log of the handler that makes it.

use tower_steady_core::{
    Safety,
    internal::{LoggedWrite, OutboundWrite, PendingEntry, RequestSummary},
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
        Some(log.append(OutboundWrite { request, safety, key, window }))
    }

    /// Takes in what the log knows of earlier runs, now that the entry is durable.
    pub(crate) fn logged(&mut self, LoggedWrite { key, window, is_resend, entry }: LoggedWrite) {
        (self.log_entry, self.facts.window) = (Some(entry), window);
        if is_resend {
            self.facts.record_doubt();
        }
        if key.is_some() {
            (self.facts.key, self.has_logged_key) = (key, true);
        }
    }
}
