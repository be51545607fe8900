//! Opening a call, making its attempts from the saved request, and handing them to the service.

use std::sync::{Arc, Mutex};

use tower::Service;
use tower_steady_core::{
    Error, Safety, Stop,
    layer::{CallScope, CallSettings, Permit, Pooled, Signal, Timestamp},
};
use tower_steady_endpoints::Lease;

use crate::{
    adapter::{Attempt, Replay},
    call::{Call, InFlight},
    config::{Config, Target},
    policy::RetryPolicy,
    trace::OptionalSpan,
};

/// Starts calls whose settings are given as an argument, as a `Stack` does.
///
/// Each call takes a clone, so keep one for each thread.
///
/// ```
/// use tower::{BoxError, service_fn};
/// use tower_steady_core::{Safety, layer::{CallScope, CallSettings}};
/// use tower_steady_retry::RetryLayer;
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), BoxError> {
/// let mut double = service_fn(async |n: u32| Ok::<_, BoxError>(n * 2));
/// let client = RetryLayer::default().client(double);
///
/// let (settings, scope) = (&mut CallSettings::default(), CallScope::current());
/// assert_eq!(client.start(&mut double, (4, Safety::Read), settings, scope).await?, 8);
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct RetryClient<S, P>(Arc<Target<S, P>>);

impl<S, P> RetryClient<S, P> {
    pub(crate) fn new(config: Arc<Config<P>>, spare: S) -> Self {
        Self(Arc::new(Target { config, spare: Mutex::new(spare) }))
    }

    /// The adapter.
    #[inline]
    pub fn adapter(&self) -> &P {
        &self.0.config.adapter
    }

    #[inline]
    pub(crate) fn new_call(&self, settings: &mut CallSettings) -> Pooled<Call> {
        Call::new(settings, &self.0.config.fallback)
    }

    #[inline]
    pub(crate) fn open<Req>(
        self,
        (saved, safety): (P::Saved, Safety),
        mut call: Pooled<Call>,
        scope: CallScope,
    ) -> Sender<S, P, Req>
    where
        P: Replay<Req>,
    {
        if matches!(safety, Safety::Write) {
            let key = || call.state.key.as_ref().filter(|_| call.state.window.is_some());
            scope.count_if_lost(|| key().is_some_and(|key| self.adapter().is_own_key(&saved, key)));
        }
        call.open(safety, scope);
        Sender { target: self.0, saved, call }
    }
}

impl<S, P> Clone for RetryClient<S, P> {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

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

    /// Whether the attempt that was sent at `sent_at` has spent its time in a queue of this
    /// process, which the dependency is keeping up with.
    pub(crate) fn is_queued_here(&self, sent_at: Timestamp) -> bool {
        self.call.budget().was_queued_here(sent_at, self.adapter().is_unread(&self.saved))
    }

    /// The first attempt, unless the deadline has passed or it is refused.
    #[inline]
    pub(crate) fn admit_first(&mut self, now: Timestamp) -> Result<InFlight, Error> {
        if self.adapter().is_resend(&self.saved) {
            self.call.state.record_doubt();
        }
        if let Some(timed_out) = self.call.passed_deadline(now) {
            return Err(Error::not_sent(timed_out, Stop::Deadline));
        }
        let permit =
            self.call.first_permit.take().map_or_else(|| self.call.budget().admit_call(), Ok)?;
        self.new_attempt(permit, now)
    }

    /// Gives an attempt that goes `now` its limits, an endpoint and a span.
    #[inline]
    pub(crate) fn new_attempt(
        &mut self,
        permit: Permit,
        now: Timestamp,
    ) -> Result<InFlight, Error> {
        let timeout = self.policy().attempt_timeout.map(|timeout| now + timeout);
        // With no deadline, the attempt timeout is all that keeps a call from hanging.
        let (mut overdue_at, give_up_at) =
            if self.call.state.deadline.is_some() { (timeout, None) } else { (None, timeout) };
        let mut lease = None;
        if self.target.config.endpoints.get().is_some() {
            lease = match self.choose_endpoint(now) {
                Ok(lease) => lease,
                Err(refusal) => {
                    self.call.return_permit(permit, Signal::Neutral, now);
                    return Err(refusal);
                }
            };
            let probe_timeout = lease.as_ref().and_then(|lease| lease.probe_timeout());
            overdue_at = Timestamp::sooner(overdue_at, probe_timeout.map(|timeout| now + timeout));
        }
        let span =
            if self.call.span.is_on() { self.attempt_span() } else { OptionalSpan::default() };
        let (is_overdue, polled) = (false, false);
        Ok(InFlight {
            permit,
            sent_at: now,
            overdue_at,
            give_up_at,
            is_overdue,
            lease,
            span,
            polled,
        })
    }

    /// Makes the request for `attempt` and hands it to `service`, which is ready. `scope` is `None`
    /// to use the call's. There is no future if the request was not kept whole.
    #[inline]
    pub(crate) fn send(
        &mut self,
        service: &mut S,
        attempt: &InFlight,
        scope: Option<&mut CallScope>,
    ) -> Option<S::Future> {
        let (adapter, call) = (&self.target.config.adapter, &mut *self.call);
        let about = Attempt {
            earlier: call.state.history.attempts,
            follows_timeout: call.state.history.timed_out,
            sent_at: attempt.sent_at,
            until: call.fixed_deadline().or(attempt.give_up_at),
        };
        // The adapter may name the current span in the request.
        let _span = attempt.span.enter();
        let mut request = adapter.build(&mut self.saved, about)?;
        if let Some(endpoint) = attempt.lease.as_deref().map(Lease::endpoint) {
            adapter.address(&mut request, endpoint);
        }
        if let Some(silence) = &mut call.silence {
            silence.restart(attempt.sent_at);
        }
        call.state.history.attempts += 1;
        let _scope = scope.unwrap_or(&mut call.scope).enter();
        Some(service.call(request))
    }

    fn choose_endpoint(&mut self, now: Timestamp) -> Result<Option<Box<Lease>>, Error> {
        let Some(endpoints) = self.target.config.endpoints.get() else { return Ok(None) };
        let can_retry = self.call.state.is_repeatable() && self.policy().max_attempts > 1;
        let lease = endpoints
            .choose(&self.call.tried, can_retry, now)
            .map_err(|empty| Error::not_sent(empty, Stop::NotRetryable))?;
        self.call.tried.push(lease.endpoint().clone());
        Ok(Some(Box::new(lease)))
    }

    fn attempt_span(&self) -> OptionalSpan {
        let state = &self.call.state;
        let span = || self.adapter().span(&self.saved, state.history.attempts);
        self.call.span.attempt(state.key.as_ref(), span)
    }
}
