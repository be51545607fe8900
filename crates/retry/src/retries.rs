//! All of a call that comes after its first attempt: retries, hedges, and the result to fall back on.

use std::{
    io::{self, ErrorKind},
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use rand::RngExt;
use tower::Service;
use tower_steady_core::{
    Advice, BoxError, Effect, Error, Safety, Stop, TimedOut, Verdict,
    layer::{CallScope, PendingRetry, Signal, Timestamp, lock},
};

use crate::{
    adapter::{Judge, Replay},
    attempt::{Clock, Ended, Exchange},
    call::{Call, InFlight},
    decision::FailedAttempt,
    logging::Logging,
    next::Next,
    sender::Sender,
};

/// `F` is the service's future, and `H` a response that is held.
pub(crate) struct Retries<S, F, H> {
    in_flight: Vec<LaterAttempt<F, H>>,
    next: Next<S>,
    /// The first attempt, while it waits for the call log.
    pub(crate) logging: Option<Logging<S>>,
    /// What the caller gets if no further attempt ends.
    last: Option<Result<H, Error>>,
}

struct LaterAttempt<F, H> {
    attempt: InFlight,
    exchange: Pin<Box<Exchange<F, H>>>,
    /// `None` if it took over the call's own, which the attempts before it left unused.
    scope: Option<CallScope>,
    /// Whether its connection came from a pool, which its first poll shows.
    is_pooled: Option<bool>,
}

impl<S, F, H> Default for Retries<S, F, H> {
    fn default() -> Self {
        Self { in_flight: Vec::new(), next: Next::Undecided, logging: None, last: None }
    }
}

impl<S, F, H> Retries<S, F, H> {
    /// For a call whose first attempt could not go.
    pub(crate) fn refused(refusal: Error) -> Self {
        let next = Next::Stopped(refusal.report().stop.unwrap_or(Stop::Budget));
        Self { next, last: Some(Err(refusal)), ..Self::default() }
    }

    /// The attempts in flight, the first included.
    pub(crate) fn attempts<'a>(&'a self, call: &'a Call) -> impl Iterator<Item = &'a InFlight> {
        call.first.iter().chain(self.in_flight.iter().map(|later| &later.attempt))
    }

    /// When a later attempt, or the next, needs the timer.
    pub(crate) fn wake_at(&self) -> Option<Timestamp> {
        let limits = self.in_flight.iter().filter_map(|later| later.attempt.wake_at());
        limits.chain(self.next.wake_at()).min()
    }

    /// The call's result and why it stopped, once no attempt is in flight and none will follow.
    pub(crate) fn take_last(&mut self, call: &Call) -> Option<(Result<H, Error>, Stop)> {
        let Next::Stopped(stop) = self.next else { return None };
        if self.attempts(call).next().is_some() { None } else { Some((self.last.take()?, stop)) }
    }

    /// Gives up every attempt in flight, and the one that would follow.
    pub(crate) fn cancel(&mut self, call: &mut Call) {
        self.next.replace(Next::Undecided, call);
        self.cancel_attempts(call);
    }

    fn cancel_attempts(&mut self, call: &mut Call) {
        call.cancel_first();
        self.in_flight.drain(..).for_each(|later| call.cancel_attempt(later.attempt));
    }
}

impl<S, F, H, Res, E> Retries<S, F, H>
where
    F: Future<Output = Result<Res, E>>,
    E: Into<BoxError>,
{
    /// Polls the later attempts, and returns the first that is over.
    pub(crate) fn poll_attempts<P: Judge<Req, Res, Held = H>, Req>(
        &mut self,
        Sender { target, saved, call }: &mut Sender<S, P, Req>,
        clock: Clock,
        cx: &mut Context<'_>,
    ) -> Option<Ended<H>> {
        // An attempt has made a write, through another stack, that the others must not repeat.
        let must_run_alone = |call: &Call| !call.scope.child_effects().is_repeatable();
        if call.first.is_some() && !self.in_flight.is_empty() && must_run_alone(call) {
            self.in_flight.drain(..).for_each(|later| call.cancel_attempt(later.attempt));
        }
        for index in 0..self.in_flight.len() {
            let LaterAttempt { attempt, exchange, scope, is_pooled } = &mut self.in_flight[index];
            let entered = scope.as_mut().unwrap_or(&mut call.scope).enter();
            let polled =
                exchange.as_mut().poll(attempt, (&target.config.adapter, saved), clock, cx);
            drop(entered);
            is_pooled.get_or_insert_with(|| target.config.adapter.has_connection(saved));
            let runs_alone = must_run_alone(call);
            if polled.is_pending() && !runs_alone {
                continue;
            }
            let this = self.in_flight.remove(index);
            if runs_alone {
                self.cancel(call);
            }
            let Poll::Ready((result, mut verdict)) = polled else {
                self.in_flight.push(this);
                break;
            };
            if this.is_pooled == Some(true) && result.as_ref().is_err_and(was_reset) {
                verdict.blameless |= call.state.excuse_dead_connection();
            }
            return Some(Ended { attempt: this.attempt, result, verdict });
        }
        None
    }

    /// Takes in an attempt's failure, and decides what follows.
    pub(crate) fn fail<P: Judge<Req, Res, Held = H>, Req>(
        &mut self,
        sender: &mut Sender<S, P, Req>,
        Ended { attempt, result, mut verdict }: Ended<H>,
    ) where
        S: Service<<P as Replay<Req>>::Request>,
    {
        verdict.blameless |=
            result.as_ref().is_err_and(Error::is_timeout) && sender.is_queued_here(attempt.sent_at);
        let call = &mut *sender.call;
        let (failed, signal) = call.record_failure(verdict, attempt.sent_at, result.is_ok());
        call.end_attempt(attempt, signal, verdict.effect == Effect::NotSent && result.is_err());
        self.last = Some(result);

        let all_overdue = self.attempts(call).all(|attempt| attempt.is_overdue);
        let settles_call = match verdict.effect {
            Effect::RefusalReplayed => true,
            Effect::Refused => call.state.safety == Safety::Read,
            _ => false,
        };
        if verdict.advice == Advice::Final && (settles_call || !all_overdue) {
            self.cancel_attempts(call);
            call.state.settle_doubt(verdict.effect);
        } else if !all_overdue {
            // A hedge may still answer, but a struggling dependency gets no more of them.
            return self.next.replace(Next::Undecided, call);
        }
        self.plan_retry(sender, &failed);
    }

    /// Gives up all but the attempt that has succeeded.
    #[cold]
    pub(crate) fn succeed<P: Replay<Req>, Req>(
        &mut self,
        sender: &mut Sender<S, P, Req>,
        attempt: &InFlight,
    ) where
        S: Service<P::Request>,
    {
        self.cancel(&mut sender.call);
        // A late answer is no sign that the queue has gone.
        if attempt.is_overdue {
            sender.call.budget().attempt_overdue(attempt.sent_at);
        }
        // A hedge learns how long reads take, which a backoff is no part of.
        let state = &sender.call.state;
        if let Some(hedge) = sender.policy().hedge.as_ref().filter(|_| !state.has_backed_off()) {
            hedge.observe(Timestamp::now() - state.started);
        }
    }

    fn plan_retry<P: Replay<Req>, Req>(
        &mut self,
        sender: &mut Sender<S, P, Req>,
        failed: &FailedAttempt,
    ) where
        S: Service<P::Request>,
    {
        let Sender { target, saved, call } = sender;
        let (config, now) = (&target.config, Timestamp::now());
        let policy = config.adapter.policy(saved).unwrap_or(&config.policy);
        let draws = lock(&config.jitter).random();
        let next = match call.state.plan_retry(policy, failed, now, draws) {
            Ok(_) if !config.adapter.can_rebuild(saved) => Next::Stopped(Stop::BodyNotReplayable),
            Ok(mut retry) => {
                retry.follows_overdue = self.attempts(call).next().is_some();
                // Another server has no need of a backoff.
                let was_refused = failed.verdict.effect == Effect::NotSent && !failed.answered;
                if was_refused
                    && config.endpoints.get().is_some_and(|it| it.has_untried(&call.tried))
                {
                    retry.not_before = now;
                }
                call.set_retrying(true);
                Next::retry(retry)
            }
            Err(stop) => Next::Stopped(stop),
        };
        self.next.replace(next, call);
    }

    /// Asks for a retry if the last attempt that was within its timeout has now outlasted it.
    fn check_overdue<P: Replay<Req>, Req>(&mut self, sender: &mut Sender<S, P, Req>, now: Timestamp)
    where
        S: Service<P::Request>,
    {
        let is_our_delay = sender.adapter().awaits_caller(&sender.saved);
        let newest_due = self
            .attempts(&sender.call)
            .last()
            .filter(|it| it.overdue_at.is_some_and(|at| now >= at));
        // A retry would only join the same queue, so the timeout starts again.
        let is_queued = newest_due.is_some_and(|attempt| sender.is_queued_here(attempt.sent_at));
        let restarted = sender.policy().attempt_timeout.filter(|_| is_queued).map(|it| now + it);
        let (call, mut latest) = (&mut *sender.call, None);
        let later = self.in_flight.iter_mut().map(|later| &mut later.attempt);
        for attempt in call.first.iter_mut().chain(later) {
            if attempt.overdue_at.take_if(|at| now >= *at).is_some() {
                attempt.overdue_at = restarted;
                if restarted.is_some() {
                    continue;
                }
                attempt.is_overdue = true;
                let counts = !is_our_delay && attempt.lease.as_mut().is_none_or(|it| it.overdue());
                latest = Some((attempt.sent_at, counts));
            }
        }
        let Some((sent_at, counts)) = latest.filter(|_| call.state.is_repeatable()) else { return };
        if counts {
            call.budget().attempt_overdue(sent_at);
        }
        call.state.record_overdue();
        if self.attempts(call).all(|attempt| attempt.is_overdue) {
            let (verdict, children) = (Verdict::unknown().throttled(), call.scope.child_effects());
            self.plan_retry(sender, &FailedAttempt { verdict, sent_at, answered: false, children });
        }
    }

    /// Moves the next attempt along, and says whether the attempts in flight have changed.
    pub(crate) fn poll_next<P: Judge<Req, Res, Held = H>, Req>(
        &mut self,
        sender: &mut Sender<S, P, Req>,
        clock: Clock,
        cx: &mut Context<'_>,
    ) -> bool
    where
        S: Service<<P as Replay<Req>>::Request, Future = F> + Clone,
    {
        self.check_overdue(sender, clock.now);
        match self.next {
            Next::Undecided | Next::Stopped(_) => return false,
            _ if clock.passed_deadline.is_some() => {
                self.next.replace(Next::Stopped(Stop::Deadline), &sender.call);
            }
            Next::Hedge { due } if clock.now >= due => self.next = start_hedge(sender, clock.now),
            _ => {}
        }
        let Sender { target, saved, call } = sender;
        let clone_service = || lock(&target.spare).clone();
        let poll_ready = |it: &mut S, cx: &mut Context<'_>| it.poll_ready(cx).map(|it| it.is_ok());
        let sendable = self.next.poll_sendable(call, clone_service, poll_ready, cx);

        // An overdue attempt goes on beside its retry, unless it may hold what the retry needs.
        let must_give_way = match (&sendable, &self.next) {
            (Some((retry, ..)), _) => {
                retry.follows_overdue && !target.config.adapter.can_overlap(saved)
            }
            (None, Next::Readiness { retry, .. }) => retry.follows_overdue,
            (None, _) => false,
        };
        let oldest = self.attempts(call).next().map(|attempt| attempt.sent_at);
        let gave_way = oldest.filter(|_| must_give_way).inspect(|&sent_at| {
            self.cancel_attempts(call);
            self.last = Some(Err(Error::new(TimedOut::Attempt(Timestamp::now() - sent_at))));
        });
        let Some((retry, permit, mut service)) = sendable else {
            if let (Some(Ok(held)), false) = (&mut self.last, matches!(self.next, Next::Stopped(_)))
            {
                // Reading the last response frees its connection for the retry.
                _ = target.config.adapter.poll_read(held, cx);
            }
            return gave_way.is_some();
        };
        if !call.scope.child_effects().is_repeatable() {
            call.return_permit(permit, Signal::Neutral, clock.now);
            self.next = Next::Stopped(Stop::UnsafeToRepeat);
            return true;
        }

        let reuses_scope = call.scope.is_unused() && self.attempts(call).next().is_none();
        let (now, mut scope) =
            (Timestamp::now(), (!reuses_scope).then(|| call.scope.for_later_attempt()));
        let attempt = match sender.new_attempt(permit, now) {
            Ok(attempt) => attempt,
            Err(refusal) => {
                self.next = Self::refused(refusal).next;
                return true;
            }
        };
        let Some(future) = sender.send(&mut service, &attempt, scope.as_mut()) else {
            sender.call.end_attempt(attempt, Signal::Neutral, false);
            self.next = Next::Stopped(Stop::BodyNotReplayable);
            return true;
        };
        let exchange = Box::pin(Exchange::new(future));
        self.in_flight.reserve_exact(1);
        self.in_flight.push(LaterAttempt { attempt, exchange, scope, is_pooled: None });
        self.last = None;
        if retry.is_hedge {
            self.plan_hedge(sender, now);
        }
        true
    }

    /// Sets the time of a hedge for the attempt that was sent at `sent_at`, if one may follow it.
    pub(crate) fn plan_hedge<P: Replay<Req>, Req>(
        &mut self,
        sender: &Sender<S, P, Req>,
        sent_at: Timestamp,
    ) where
        S: Service<P::Request>,
    {
        let (policy, state) = (sender.policy(), &sender.call.state);
        let hedge = policy.hedge.as_ref().filter(|_| state.has_attempts_left(policy));
        if let Some(delay) = hedge.and_then(|hedge| hedge.delay()) {
            self.next = Next::Hedge { due: sent_at + delay };
        }
    }
}

/// A pool notices a connection that was closed in order, but not one whose peer has forgotten it.
fn was_reset(error: &Error) -> bool {
    let kind = error.find::<io::Error>().map(io::Error::kind);
    matches!(kind, Some(ErrorKind::ConnectionReset | ErrorKind::BrokenPipe))
}

fn start_hedge<S: Service<P::Request>, P: Replay<Req>, Req>(
    sender: &Sender<S, P, Req>,
    now: Timestamp,
) -> Next<S> {
    if sender.adapter().can_hedge(&sender.saved) {
        Next::retry(PendingRetry::hedge(now))
    } else if sender.adapter().can_rebuild(&sender.saved) {
        // The first attempt may yet send the rest of the body: look again, ever less often.
        Next::Hedge { due: now + (now - sender.call.state.started).max(Duration::from_millis(1)) }
    } else {
        Next::Undecided
    }
}
