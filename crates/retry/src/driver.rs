//! Drives one call: polls its attempts, moves the next one towards sending, and sets one timer.
//!
//! The rules are in `decision.rs`. This file only acts on them.

mod turn;

use std::{
    any::Any,
    mem,
    ops::ControlFlow::Continue,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
    time::Duration,
};

use rand::RngExt;
use smallvec::SmallVec;
use tower::Service;
use tower_steady_core::{
    BoxError, Effect, Error, Stop, TimedOut, Verdict,
    budget::{Admission, PendingRetry, Permit, Signal},
    internal::{CallScope, CallSettings, PendingEntry},
};
use tower_steady_internal::{Timer, Timestamp, lock};

use crate::{
    adapter::{Attempt, Judge, Replay, RequestInfo, RequestProgress},
    attempt::{AttemptTimeout, EndedAttempt, OpenAttempt},
    balancer::Lease,
    call::{Call, SentAttempt},
    decision::FailedAttempt,
    layer::RetryLayer,
    policy::RetryPolicy,
    rate_limit::PacedCall,
    stream::StreamCompletion,
    trace::OptionalSpan,
};

/// One call to the service `S`, through the adapter `P`. Dropping it cancels the call.
pub(crate) struct Driver<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request>,
{
    layer: Arc<RetryLayer<P>>,
    service: S,
    request: P::Saved,
    /// The request's own policy, if it has one.
    policy: Option<Box<RetryPolicy>>,
    pub(crate) call: Call,
    /// The call's use of the rate limit, if one is declared.
    paced: Option<Box<PacedCall>>,
    state: State,
    /// The attempts in flight, oldest first.
    attempts: SmallVec<[OpenAttempt<S::Future, P::Held>; 1]>,
    /// What the caller gets if no further attempt ends.
    last: Option<Box<Result<P::Held, Error>>>,
    timer: Timer,
}

/// What the call's next attempt is waiting for.
///
/// A call starts in `Logging` or `Readiness`. A failure leads from `Attempts` through `Admission`
/// and `Readiness` back to `Attempts`, and any state can lead to `Stopped`. Under a rate limit,
/// `Turn` comes before each `Readiness`.
enum State {
    /// The write's entry in the call log. The lock only keeps the call's future `Sync`.
    Logging(Mutex<PendingEntry>),
    /// Its turn under the rate limit. A retry or hedge has its permit by now, and the first attempt
    /// has none.
    Turn { retry: Option<(PendingRetry, Permit)>, ask_again_at: Option<Timestamp> },
    /// The service.
    Readiness(Option<(PendingRetry, Permit)>),
    /// The attempts in flight: one must fail or time out, unless a hedge comes due first.
    Attempts { hedge_at: Option<Timestamp> },
    /// The budget, which admits a retry once its backoff is over.
    Admission { retry: PendingRetry, ask_again_at: Option<Timestamp> },
    /// Nothing. The call ends once no attempt is in flight. If one that is still in flight fails,
    /// the rules are asked again.
    Stopped(Stop),
}

impl State {
    /// Gives back what the state held of the `call`'s budget.
    fn release(self, call: &Call) {
        match self {
            Self::Admission { mut retry, ask_again_at: Some(_) } => {
                call.budget().abandon_retry(&mut retry);
            }
            Self::Turn { retry: Some((_, permit)), .. } | Self::Readiness(Some((_, permit))) => {
                call.return_permit(permit, Signal::Neutral, Timestamp::now());
            }
            _ => {}
        }
    }
}

impl<S, P, Req> Driver<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request, Error: Into<BoxError>> + Clone,
{
    /// Opens a call that is made in `scope`. Nothing is sent until it is polled.
    #[inline]
    pub(crate) fn new(
        layer: Arc<RetryLayer<P>>,
        service: S,
        (request, info): (P::Saved, RequestInfo),
        settings: CallSettings,
        scope: CallScope,
    ) -> Box<Self> {
        // Allocating first lets the compiler build it in place.
        let mut this = Box::write(
            Box::new_uninit(),
            Self {
                layer,
                service,
                request,
                policy: None,
                call: Call::default(),
                paced: None,
                state: State::Readiness(None),
                attempts: SmallVec::new(),
                last: None,
                timer: Timer::default(),
            },
        );
        this.call.open(&info, settings, &this.layer.fallback, scope);
        this.policy = info.policy;
        if let Some(limit) = &this.layer.rate_limit {
            this.paced = Some(Box::new(PacedCall::new(limit, info.rate_limit_key)));
            this.state = this.before_sending(None);
        }
        if let Some(entry) = this.call.start_logging(|| this.layer.adapter.summarize(&this.request))
        {
            this.state = State::Logging(Mutex::new(entry));
        }
        this
    }

    #[inline]
    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<P::Response, Error>> {
        assert!(self.call.is_open(), "polled after completion");
        loop {
            if let Poll::Ready(result) = self.poll_attempts(cx) {
                let attempt = self.attempts.pop().expect("it gave the result");
                let ended = attempt.end(&*self.layer.adapter, &self.request, &result);
                if let Some(paced) = &self.paced {
                    let is_timeout = result.as_ref().is_err_and(Error::is_timeout);
                    paced.attempt_ended(ended.sent.at, &ended.judgement, is_timeout);
                }
                if ended.judgement.verdict.effect == Effect::Succeeded {
                    return Poll::Ready(self.succeed(ended, result));
                }
                self.fail(ended, result);
            } else if let (&State::Stopped(stop), []) = (&self.state, &*self.attempts) {
                let last = *self.last.take().expect("a call stops only after a failure");
                return Poll::Ready(self.finish(last, Some(stop)));
            } else if self.poll_state(cx).is_pending() {
                let Some(at) = self.wake_at() else { return Poll::Pending };
                ready!(self.timer.poll_until(at, cx));
                self.check_limits(Timestamp::now().max(at));
            }
        }
    }

    /// Polls the attempts in flight, until one has a result. That one is then last in the list.
    #[inline]
    fn poll_attempts(&mut self, cx: &mut Context<'_>) -> Poll<Result<P::Held, Error>> {
        let mut index = 0;
        while let Some(attempt) = self.attempts.get_mut(index) {
            let polled = attempt.poll(&*self.layer.adapter, &mut self.request, &mut self.call, cx);
            // This attempt has made a write, through another stack, that the others would repeat.
            if self.attempts.len() > 1 && !self.call.scope.child_effects().is_repeatable() {
                let only = self.attempts.remove(index);
                self.cancel_attempts();
                self.attempts.push(only);
                index = 0;
            }
            if polled.is_ready() {
                self.attempts[index..].rotate_left(1);
                return polled;
            }
            index += 1;
        }
        Poll::Pending
    }

    /// Moves the next attempt towards sending. Ready if the state has changed.
    #[inline]
    fn poll_state(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match &mut self.state {
            State::Logging(entry) => {
                let logged = ready!(lock(entry).as_mut().poll(cx));
                self.state = self.before_sending(None);
                match logged {
                    Ok(logged) => self.call.logged(logged),
                    Err(cause) => {
                        let last = self.call.unsent(cause, |it| self.layer.adapter.restore(it));
                        self.last = Some(Box::new(last));
                        self.set_state(State::Stopped(Stop::NotRetryable));
                    }
                }
            }
            State::Turn { .. } => return self.poll_turn(cx),
            State::Readiness(_) => {
                if let Some(balancer) = &self.layer.balancer {
                    ready!(balancer.poll_ready(cx));
                }
                let mut scope = self.call.scope_between_attempts();
                let entered = scope.enter();
                let readiness = self.service.poll_ready(cx);
                drop(entered);
                if readiness.is_pending() {
                    // An overdue attempt may hold the capacity that its retry is waiting for.
                    return if self.cancel_overdue_attempts() {
                        Poll::Ready(())
                    } else {
                        Poll::Pending
                    };
                }
                let unready = |cause: S::Error| Error::not_sent(cause, Stop::NotRetryable);
                if let Err(refusal) = ready!(readiness).map_err(unready).and_then(|()| self.send())
                {
                    self.stop(refusal);
                }
            }
            State::Admission { retry, ask_again_at } => {
                self.state = match self.call.budget().admit_retry(retry, cx.waker()) {
                    Admission::Granted(permit) => {
                        let retry = *retry;
                        self.before_sending(Some((retry, permit)))
                    }
                    Admission::Refused(stop) => State::Stopped(stop),
                    Admission::Wait(until) => {
                        *ask_again_at = Some(until);
                        if let Some(Ok(held)) = self.last.as_deref_mut() {
                            // Reading the last response frees its connection for the retry.
                            while self.layer.adapter.poll_read(held, cx)
                                == Poll::Ready(Continue(()))
                            {}
                        }
                        return Poll::Pending;
                    }
                };
            }
            State::Attempts { .. } | State::Stopped(_) => return Poll::Pending,
        }
        Poll::Ready(())
    }

    /// Sends the next attempt to the service, which is ready, or says why it cannot go.
    #[inline]
    fn send(&mut self) -> Result<(), Error> {
        // A task can be polled long after the moment that it asked for, so the clock is read here.
        let now = Timestamp::now();
        if let Some(limit) = self.call.passed_deadline(now) {
            return Err(Error::not_sent(limit, Stop::Deadline));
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
        // The call holds the permit until the attempt does, so a panic in between cannot lose it.
        let mut may_hedge = true;
        match mem::replace(&mut self.state, State::Attempts { hedge_at: None }) {
            State::Readiness(Some((retry, permit))) => {
                (self.call.unused_permit, may_hedge) = (Some(permit), retry.is_hedge);
            }
            _ if self.call.unused_permit.is_some() => {}
            _ => self.call.unused_permit = Some(self.call.budget().admit_call()?),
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
        // The adapter may name the current span in the request.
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

    /// Takes in an attempt's failure, and decides what follows.
    #[cold]
    fn fail(
        &mut self,
        EndedAttempt { sent, judgement, .. }: EndedAttempt,
        result: Result<P::Held, Error>,
    ) {
        let (mut verdict, timed_out) =
            (judgement.verdict, result.as_ref().is_err_and(Error::is_timeout));
        verdict.blameless |= timed_out && self.was_queued_here(sent.at);
        verdict.blameless |= judgement.is_excused && self.call.facts.excuse_attempt();
        verdict.blameless |=
            !timed_out && self.paced.as_ref().is_some_and(|it| it.is_one_keys_quota(&judgement));
        let (failed, signal) = self.call.record_failure(verdict, sent.at, result.is_ok());
        let was_turned_away = verdict.effect == Effect::NotSent && result.is_ok();
        let effect = if was_turned_away { Effect::Refused } else { verdict.effect };
        self.call.end_attempt(sent, signal, effect);
        let record = || self.layer.adapter.record(&self.request, result.as_ref().ok()?);
        self.call.log_failure(verdict, record);
        // Another attempt's response tells the caller more than this one's timeout.
        if !(timed_out && matches!(self.last.as_deref(), Some(Ok(_)))) {
            (self.last, self.call.is_replay) = (Some(Box::new(result)), judgement.is_replay);
        }
        if verdict.effect == Effect::RefusalReplayed {
            self.cancel_attempts();
            self.call.facts.settle_doubt(verdict.effect);
        }
        if self.attempts.iter().all(OpenAttempt::is_overdue) {
            self.plan_retry(&failed);
        } else {
            // Another attempt may still answer, but a struggling dependency gets no more hedges.
            self.set_state(State::Attempts { hedge_at: None });
        }
    }

    /// Asks the rules whether and when to try again, and enters `Admission` or `Stopped`.
    fn plan_retry(&mut self, failed: &FailedAttempt) {
        let (now, draws) = (Timestamp::now(), lock(&self.layer.jitter).random());
        let balancer = self.layer.balancer.as_ref();
        self.call.facts.has_untried_endpoint =
            balancer.is_some_and(|it| it.has_untried(&self.tried_endpoints()));
        let policy = self.policy.as_deref().unwrap_or(&self.layer.policy);
        let next = match self.call.facts.plan_retry(policy, failed, now, draws) {
            Ok(_) if self.progress().is_lost => State::Stopped(Stop::BodyNotReplayable),
            Ok(mut retry) => {
                retry.follows_overdue = !self.attempts.is_empty();
                self.call.set_retrying(true);
                State::Admission { retry, ask_again_at: None }
            }
            Err(stop) => State::Stopped(stop),
        };
        self.set_state(next);
    }

    /// The soonest of the call's limits, each attempt's, and the end of the state's wait.
    #[inline]
    fn wake_at(&self) -> Option<Timestamp> {
        let state = match self.state {
            State::Readiness(Some((retry, _))) => Some(retry.not_after),
            State::Attempts { hedge_at } => hedge_at,
            State::Turn { ask_again_at, .. } | State::Admission { ask_again_at, .. } => {
                ask_again_at
            }
            State::Logging(_) | State::Readiness(None) | State::Stopped(_) => None,
        };
        let silence = self.call.silence.filter(|_| !self.attempts.is_empty());
        let limits = [self.call.facts.deadline, silence].map(|limit| Some(limit?.at));
        let attempts = self.attempts.iter().map(OpenAttempt::wake_at);
        limits.into_iter().chain(attempts).fold(state, Timestamp::sooner)
    }

    /// Acts on every limit that had passed by `now`. The timer has just fired.
    #[cold]
    fn check_limits(&mut self, now: Timestamp) {
        let deadline = self.call.passed_deadline(now);
        let limit = deadline.or(self.call.passed_silence(now));
        for attempt in &mut self.attempts {
            let own = attempt.give_up_at().filter(|&at| now >= at);
            attempt.expired = limit.or(own.map(|at| TimedOut::Attempt(at - attempt.sent.at)));
        }
        match (deadline, &self.state) {
            (Some(_), State::Attempts { .. } | State::Stopped(_)) => return,
            (Some(limit), _) => return self.stop(Error::not_sent(limit, Stop::Deadline)),
            (None, State::Readiness(Some((retry, _)))) if now >= retry.not_after => {
                self.set_state(State::Stopped(Stop::Deadline));
            }
            (None, &State::Attempts { hedge_at: Some(at) }) if now >= at => self.start_hedge(now),
            (None, _) => {}
        }
        self.check_overdue(now);
    }

    fn start_hedge(&mut self, now: Timestamp) {
        let progress = self.progress();
        self.state = if progress.is_lost {
            State::Attempts { hedge_at: None }
        } else if progress.is_incomplete {
            // The first attempt may yet send the rest of the body: look again, ever less often.
            let wait = (now - self.call.facts.started).max(Duration::from_millis(1));
            State::Attempts { hedge_at: Some(now + wait) }
        } else {
            State::Admission { retry: PendingRetry::hedge(now), ask_again_at: None }
        };
    }

    /// Marks the attempts that have outlasted their timeouts, and asks for a retry if all have.
    fn check_overdue(&mut self, now: Timestamp) {
        let mut newly_overdue = None;
        for index in 0..self.attempts.len() {
            let OpenAttempt { timeout, expired, .. } = self.attempts[index];
            if expired.is_some() || !matches!(timeout, AttemptTimeout::OverdueAt(at) if now >= at) {
                continue;
            }
            let sent_at = self.attempts[index].sent.at;
            // A retry would only join the same queue, so the timeout starts again.
            if let Some(again) = self.policy().attempt_timeout
                && self.was_queued_here(sent_at)
            {
                self.attempts[index].timeout = AttemptTimeout::OverdueAt(now + again);
                continue;
            }
            let (is_our_delay, attempt) =
                (self.progress().awaits_caller, &mut self.attempts[index]);
            attempt.timeout = AttemptTimeout::Overdue;
            let counts = !is_our_delay && attempt.sent.lease.as_mut().is_none_or(|it| it.overdue());
            newly_overdue = Some((sent_at, counts));
        }
        let Some((sent_at, counts)) = newly_overdue.filter(|_| self.call.facts.may_overlap())
        else {
            return;
        };
        if counts {
            self.call.budget().attempt_overdue(sent_at);
        }
        self.call.facts.record_overdue();
        if self.attempts.iter().all(OpenAttempt::is_overdue) {
            let (verdict, children) =
                (Verdict::unknown().throttled(), self.call.scope.child_effects());
            self.plan_retry(&FailedAttempt { verdict, sent_at, answered: false, children });
        }
    }

    /// Ends the call with an attempt's success, and gives up any others.
    #[inline]
    fn succeed(
        &mut self,
        ended: EndedAttempt,
        result: Result<P::Held, Error>,
    ) -> Result<P::Response, Error> {
        let EndedAttempt { sent, was_overdue, judgement } = ended;
        self.set_state(State::Attempts { hedge_at: None });
        self.cancel_attempts();
        // A late answer is no sign that the queue has gone.
        if was_overdue {
            self.call.budget().attempt_overdue(sent.at);
        }
        // A hedge learns how long reads take, which a backoff is no part of.
        let facts = &self.call.facts;
        if let Some(hedge) = facts.hedge(self.policy()).filter(|_| !facts.has_backed_off()) {
            hedge.observe(Timestamp::now() - facts.started);
        }
        self.call.is_replay = judgement.is_replay;
        match result {
            Ok(held) if judgement.is_stream => {
                let completion = StreamCompletion::new(mem::take(&mut self.call), sent);
                Ok(self.layer.adapter.finish_stream(&self.request, held, completion))
            }
            Ok(held) if judgement.has_body && sent.lease.is_some() => {
                let completion = StreamCompletion::for_body(mem::take(&mut self.call), sent);
                Ok(self.layer.adapter.finish_stream(&self.request, held, completion))
            }
            result => {
                self.call.end_attempt(sent, Signal::Healthy, Effect::Succeeded);
                self.finish(result, None)
            }
        }
    }

    /// Ends the call with its last result. `stop` is `None` for a success.
    #[inline]
    fn finish(
        &mut self,
        result: Result<P::Held, Error>,
        stop: Option<Stop>,
    ) -> Result<P::Response, Error> {
        let call = &mut self.call;
        match result {
            Ok(held) => Ok(self.layer.adapter.finish(&self.request, held, call.close(stop))),
            Err(error) => {
                let error = error.with_origin(call.budget().name(), call.facts.key.as_ref());
                Err(error.with_report(call.close(stop)))
            }
        }
    }

    /// Sends no further attempt. The caller gets `refusal` only if no attempt has a result to show.
    #[cold]
    fn stop(&mut self, refusal: Error) {
        self.set_state(State::Stopped(refusal.report().stop.unwrap_or(Stop::Budget)));
        self.last.get_or_insert_with(|| Box::new(Err(refusal)));
    }

    /// Leaves a state before its wait is over.
    #[inline]
    fn set_state(&mut self, next: State) {
        if matches!(self.state, State::Readiness(_)) {
            // A clone holds none of the capacity that `poll_ready` reserved.
            self.service = self.service.clone();
        }
        if let Some(paced) = &mut self.paced {
            paced.leave();
        }
        mem::replace(&mut self.state, next).release(&self.call);
    }

    /// Gives up the attempts in flight if all are overdue, and says whether there were any.
    fn cancel_overdue_attempts(&mut self) -> bool {
        let all_overdue = self.attempts.iter().all(OpenAttempt::is_overdue);
        let Some(oldest) = self.attempts.first().filter(|_| all_overdue) else {
            return false;
        };
        let timeout = TimedOut::Attempt(Timestamp::now() - oldest.sent.at);
        self.last = Some(Box::new(Err(Error::new(timeout))));
        self.cancel_attempts();
        true
    }

    #[inline]
    fn cancel_attempts(&mut self) {
        self.attempts.drain(..).for_each(|attempt| self.call.cancel_attempt(attempt.sent));
    }

    #[inline]
    fn choose_endpoint(&self, now: Timestamp) -> Result<Option<Box<dyn Lease>>, Error> {
        let Some(balancer) = &self.layer.balancer else { return Ok(None) };
        let can_retry = self.call.facts.may_overlap() && self.policy().max_attempts > 1;
        let lease = balancer.choose(&self.tried_endpoints(), can_retry, now);
        lease.map(Some).map_err(|cause| Error::not_sent(cause, Stop::NotRetryable))
    }

    fn tried_endpoints(&self) -> Vec<&dyn Any> {
        let open = self.attempts.iter().filter_map(|attempt| attempt.sent.lease.as_ref());
        self.call.ended_leases.iter().chain(open).map(|lease| lease.endpoint()).collect()
    }

    #[inline]
    fn attempt_span(&self) -> OptionalSpan {
        let facts = &self.call.facts;
        let span = || self.layer.adapter.span(&self.request, facts.history.attempts);
        self.call.span.attempt(facts.key.as_ref(), span)
    }

    /// Whether the attempt that was sent at `sent_at` has spent its time in a queue of this
    /// process, which the dependency is keeping up with.
    fn was_queued_here(&self, sent_at: Timestamp) -> bool {
        self.call.budget().was_queued_here(sent_at, self.progress().is_unread)
    }

    fn progress(&self) -> RequestProgress {
        self.layer.adapter.progress(&self.request)
    }

    #[inline]
    fn policy(&self) -> &RetryPolicy {
        self.policy.as_deref().unwrap_or(&self.layer.policy)
    }
}

impl<S, P, Req> Drop for Driver<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request>,
{
    #[inline]
    fn drop(&mut self) {
        if self.call.is_open() {
            mem::replace(&mut self.state, State::Stopped(Stop::Cancelled)).release(&self.call);
            self.attempts.drain(..).for_each(|attempt| self.call.cancel_attempt(attempt.sent));
            self.call.close(Some(Stop::Cancelled));
        }
    }
}
