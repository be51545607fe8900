//! Holding a write's first attempt back until its operation's call log has an entry for it.

use std::{
    mem,
    sync::Mutex,
    task::{Context, Poll, ready},
};

use tower::Service;
use tower_steady_core::{
    Error, Stop,
    layer::{LoggedWrite, OutboundWrite, PendingEntry, lock},
};

use crate::{adapter::Replay, attempt::Clock, sender::Sender};

/// A first attempt that is waiting for its entry.
pub(crate) struct Logging<S> {
    /// The lock only keeps the call's future `Sync`.
    entry: Mutex<PendingEntry>,
    /// The service that was made ready. A clone might wait for capacity that this one holds.
    pub(crate) ready: S,
}

impl<S: Service<P::Request> + Clone, P: Replay<Req>, Req> Sender<S, P, Req> {
    #[cold]
    pub(crate) fn start_logging(&mut self, ready: &mut S) -> Option<Logging<S>> {
        let (mut request, state) = (self.adapter().summarize(&self.saved), &self.call.state);
        if request.dependency.is_empty() {
            request.dependency = self.call.budget().name().unwrap_or("a dependency").into();
        }
        let (safety, key, window) = (state.safety, state.key.clone(), state.window);
        let entry =
            self.call.scope.call_log()?.append(OutboundWrite { request, safety, key, window });
        if self.adapter().is_resend(&self.saved) {
            self.call.state.record_doubt();
        }
        let clone = ready.clone();
        Some(Logging { entry: Mutex::new(entry), ready: mem::replace(ready, clone) })
    }

    /// Ready once the first attempt is logged, or has been refused.
    pub(crate) fn poll_logging(
        &mut self,
        logging: &mut Logging<S>,
        clock: Clock,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        if let Some(timed_out) = clock.passed_deadline {
            return Poll::Ready(Err(Error::not_sent(timed_out, Stop::Deadline)));
        }
        let logged = ready!(lock(&logging.entry).as_mut().poll(cx));
        let LoggedWrite { key, window, is_resend, entry } =
            logged.map_err(|refusal| Error::not_sent(refusal, Stop::NotRetryable))?;
        let call = &mut *self.call;
        (call.log_entry, call.state.window) = (Some(entry), window);
        if is_resend {
            call.state.record_doubt();
        }
        if let Some(key) = key {
            self.target.config.adapter.replace_key(&mut self.saved, &key);
            call.state.key = Some(key);
        }
        Poll::Ready(Ok(()))
    }
}
