//! Making a call's attempts from its saved request, and handing them to the service.

use std::sync::Arc;

use tower::Service;
use tower_steady_core::{
    Error, Stop,
    layer::{CallScope, Permit, Pooled, Signal, Timestamp},
};
use tower_steady_endpoints::Lease;

use crate::{
    adapter::{Attempt, Replay},
    call::{Call, InFlight},
    config::Target,
    policy::RetryPolicy,
    trace::OptionalSpan,
};

/// A call, with its request and the service that it is for.
pub(crate) struct Sender<S, P: Replay<Req>, Req> {
    pub(crate) target: Arc<Target<S, P>>,
    pub(crate) saved: P::Saved,
    pub(crate) call: Pooled<Call>,
}

impl<S: Service<P::Request>, P: Replay<Req>, Req> Sender<S, P, Req> {
    #[inline]
    pub(crate) fn adapter(&self) -> &P {
        &self.target.config.adapter
    }

    #[inline]
    pub(crate) fn policy(&self) -> &RetryPolicy {
        self.adapter().policy(&self.saved).unwrap_or(&self.target.config.policy)
    }

    /// Whether the attempt that was sent at `sent_at` has spent its time in a queue of this process, which
    /// the dependency is keeping up with.
    pub(crate) fn is_queued_here(&self, sent_at: Timestamp) -> bool {
        self.call.budget().was_queued_here(sent_at, self.adapter().is_unread(&self.saved))
    }

    /// Sends the first attempt to `ready`, unless the deadline has passed or it is refused.
    #[inline]
    pub(crate) fn send_first(&mut self, ready: &mut S, now: Timestamp) -> Result<S::Future, Error> {
        if self.adapter().is_resend(&self.saved) {
            self.call.state.record_doubt();
        }
        if let Some(timed_out) = self.call.passed_deadline(now) {
            return Err(Error::not_sent(timed_out, Stop::Deadline));
        }
        let permit =
            self.call.first_permit.take().map_or_else(|| self.call.budget().admit_call(), Ok)?;
        let (attempt, future) = self.send(ready, permit, now, None)?;
        self.call.first = Some(attempt);
        Ok(future)
    }

    /// Hands one attempt to `service`, which is ready. `scope` is `None` for the first attempt,
    /// which uses the call's.
    #[inline]
    pub(crate) fn send(
        &mut self,
        service: &mut S,
        permit: Permit,
        now: Timestamp,
        scope: Option<&mut CallScope>,
    ) -> Result<(InFlight, S::Future), Error> {
        let timeout = self.policy().attempt_timeout.map(|timeout| now + timeout);
        // With no deadline, the attempt timeout is all that keeps a call from hanging.
        let (overdue_at, give_up_at) =
            if self.call.state.deadline.is_some() { (timeout, None) } else { (None, timeout) };
        let mut attempt = InFlight {
            permit,
            sent_at: now,
            overdue_at,
            give_up_at,
            is_overdue: false,
            lease: None,
            span: OptionalSpan::default(),
            polled: false,
        };
        let request = match self.build(&mut attempt) {
            Ok(request) => request,
            Err(refusal) => {
                self.call.end_attempt(attempt, Signal::Neutral, false);
                return Err(refusal);
            }
        };
        let entered = (attempt.span.enter(), scope.unwrap_or(&mut self.call.scope).enter());
        let future = service.call(request);
        drop(entered);
        Ok((attempt, future))
    }

    /// Makes the request for `attempt`, gives it an endpoint and a span, and counts it.
    #[inline]
    fn build(&mut self, attempt: &mut InFlight) -> Result<P::Request, Error> {
        if self.target.config.endpoints.get().is_some() {
            self.choose_endpoint(attempt)?;
        }
        let (adapter, call) = (&self.target.config.adapter, &mut *self.call);
        let (earlier, until) = (call.state.history.attempts, call.state.fixed_deadline());
        let about = Attempt {
            earlier,
            follows_timeout: call.state.history.timed_out,
            sent_at: attempt.sent_at,
            until: until.or(attempt.give_up_at),
        };
        let not_kept =
            || Error::not_sent("the request was not kept whole", Stop::BodyNotReplayable);
        if call.span.is_on() {
            let span = || adapter.span(&self.saved, earlier);
            attempt.span = call.span.attempt(call.state.key.as_ref(), span);
        }
        // The adapter may name the current span in the request.
        let _entered = attempt.span.enter();
        let mut request = adapter.build(&mut self.saved, about).ok_or_else(not_kept)?;
        if let Some(endpoint) = attempt.lease.as_deref().map(Lease::endpoint) {
            adapter.address(&mut request, endpoint);
        }
        if let Some(silence) = &mut call.silence {
            silence.restart(attempt.sent_at);
        }
        call.state.history.attempts += 1;
        Ok(request)
    }

    fn choose_endpoint(&mut self, attempt: &mut InFlight) -> Result<(), Error> {
        let Some(endpoints) = self.target.config.endpoints.get() else { return Ok(()) };
        let can_retry = self.call.state.is_repeatable() && self.policy().max_attempts > 1;
        let lease = endpoints
            .choose(&self.call.tried, can_retry, attempt.sent_at)
            .map_err(|empty| Error::not_sent(empty, Stop::NotRetryable))?;
        if let Some(timeout) = lease.probe_timeout() {
            let due = attempt.sent_at + timeout;
            attempt.overdue_at = Some(attempt.overdue_at.map_or(due, |own| own.min(due)));
        }
        self.call.tried.push(lease.endpoint().clone());
        attempt.lease = Some(Box::new(lease));
        Ok(())
    }
}
