//! Sending an attempt, once the service is ready for it.

use std::{any::Any, mem, time::Duration};

use tower::Service;
use tower_steady_core::{BoxError, Error, Stop};
use tower_steady_internal::Timestamp;

use super::{Driver, State};
use crate::{
    adapter::{Attempt, Judge, Replay},
    attempt::{AttemptTimeout, OpenAttempt},
    balancer::Lease,
    call::SentAttempt,
    trace::OptionalSpan,
};

impl<S, P, Req> Driver<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request, Error: Into<BoxError>> + Clone,
{
    /// Sends the next attempt to the service, which is ready, or says why it cannot go.
    #[inline]
    pub(super) fn send(&mut self, now: Timestamp) -> Result<(), Error> {
        if let Some(limit) = self.call.passed_deadline(now) {
            return Err(Error::not_sent(limit, Stop::Deadline));
        }
        // A call that the budget refuses leaves its turn under a rate limit to the next. So an open
        // breaker answers the whole queue at once, and not one call in each turn.
        if matches!(self.state, State::Readiness(None)) && self.call.unused_permit.is_none() {
            self.call.unused_permit = Some(self.call.budget().admit_call()?);
        }
        if self.paced.is_some() && !self.take_turn(now) {
            return Ok(());
        }
        if self.call.facts.history.attempts > 0 {
            let may_retry = self.call.facts.check_retry(self.call.scope.child_effects(), now);
            may_retry.map_err(|stop| Error::not_sent("the retry is no longer safe", stop))?;
            if self.progress().is_exclusive {
                self.cancel_overdue_attempts();
            }
        }
        // The call keeps the permit until the attempt takes it over, so that a panic in between
        // cannot lose it.
        let mut may_hedge = true;
        let ready = mem::replace(&mut self.state, State::Attempts { hedge_at: None });
        if let State::Readiness(Some((retry, permit))) = ready {
            (self.call.unused_permit, may_hedge) = (Some(permit), retry.is_hedge);
        }
        self.open_attempt(now).inspect_err(|_| self.call.return_unused_permit())?;
        if may_hedge && let Some(delay) = self.call.facts.hedge_delay(self.policy()) {
            self.state = State::Attempts { hedge_at: Some(now + delay) };
        }
        Ok(())
    }

    /// Chooses an endpoint, builds the request, hands it to the service, and lists the attempt.
    #[inline]
    fn open_attempt(&mut self, now: Timestamp) -> Result<(), Error> {
        let (lease, span) = (self.choose_endpoint(now)?, self.attempt_span());
        let own_timeout = self.policy().attempt_timeout;
        let probe_timeout = lease.as_ref().and_then(|lease| lease.probe_timeout());
        let (call, from_now) = (&mut self.call, |timeout: Duration| now + timeout);
        // With no deadline, the attempt timeout is all that keeps a call from hanging.
        let give_up_at = own_timeout.filter(|_| call.facts.deadline.is_none()).map(from_now);
        let overdue_at = Timestamp::sooner(own_timeout.map(from_now), probe_timeout.map(from_now));
        let timeout = match (give_up_at, overdue_at) {
            (Some(at), _) => AttemptTimeout::GiveUpAt(at),
            (None, Some(at)) => AttemptTimeout::OverdueAt(at),
            (None, None) => AttemptTimeout::None,
        };
        let attempt = Attempt {
            earlier: call.facts.history.attempts,
            follows_timeout: call.facts.history.timed_out,
            is_paced: self.paced.is_some(),
            sent_at: now,
            time: call.fixed_deadline().or(give_up_at).map(|until| until - now),
            endpoint: lease.as_deref().map(Lease::endpoint),
            logged_key: call.facts.key.as_ref().filter(|_| call.has_logged_key),
        };
        // The span is entered while the request is built, since the adapter may put its trace
        // context in a header.
        let in_span = span.enter();
        let Some(request) = self.layer.adapter.build(&mut self.request, attempt) else {
            return Err(Error::not_sent("the request was not kept whole", Stop::BodyNotReplayable));
        };
        if let Some(silence) = &mut call.silence {
            silence.restart(now);
        }
        call.facts.history.attempts += 1;
        let mut scope =
            (call.facts.history.attempts > 1).then(|| Box::new(call.scope.for_later_attempt()));
        let entered = scope.as_deref_mut().unwrap_or(&mut call.scope).enter();
        let future = self.service.call(request);
        drop((entered, in_span));
        if self.attempts.is_empty() {
            self.last = None;
        }
        let permit = call.unused_permit.take().expect("each attempt is admitted first");
        let sent = SentAttempt { permit, at: now, lease, span };
        self.attempts.push(OpenAttempt::new(sent, scope, timeout, future));
        Ok(())
    }

    #[inline]
    fn choose_endpoint(&self, now: Timestamp) -> Result<Option<Box<dyn Lease>>, Error> {
        let Some(balancer) = &self.layer.balancer else { return Ok(None) };
        let can_retry = self.call.facts.may_overlap() && self.policy().max_attempts > 1;
        let lease = balancer.choose(&self.tried_endpoints(), can_retry, now);
        lease.map(Some).map_err(|cause| Error::not_sent(cause, Stop::NotRetryable))
    }

    pub(super) fn tried_endpoints(&self) -> Vec<&dyn Any> {
        let open = self.attempts.iter().filter_map(|attempt| attempt.sent.lease.as_ref());
        self.call.ended_leases.iter().chain(open).map(|lease| lease.endpoint()).collect()
    }

    #[inline]
    fn attempt_span(&self) -> OptionalSpan {
        let facts = &self.call.facts;
        let span = || self.layer.adapter.span(&self.request, facts.history.attempts);
        self.call.span.attempt(facts.key.as_ref(), span)
    }
}
