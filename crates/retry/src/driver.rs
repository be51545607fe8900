//! Drives one call: polls its attempts, moves the next one towards sending, and sets one timer.
//!
//! The rules are in `decision.rs`, and the driver only acts on them. This file has its state and its
//! loop, and each submodule one of the loop's steps.

mod results;
mod send;
mod timeouts;
mod turn;

use std::{
    mem,
    ops::ControlFlow::Continue,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use smallvec::SmallVec;
use tower::Service;
use tower_steady_core::{
    BoxError, Effect, Error, Stop,
    budget::{Admission, PendingRetry, Permit, Signal},
    internal::{CallScope, CallSettings, PendingEntry},
};
use tower_steady_internal::{Timer, Timestamp, lock};

use crate::{
    adapter::{Judge, Replay, RequestInfo, RequestProgress},
    attempt::OpenAttempt,
    call::Call,
    layer::RetryLayer,
    policy::RetryPolicy,
    rate_limit::PacedCall,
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
    /// The attempt's turn under the rate limit. A retry or hedge has its permit by now, and the
    /// first attempt has none.
    Turn { retry: Option<(PendingRetry, Permit)>, ask_again_at: Option<Timestamp> },
    /// The inner service's `poll_ready`.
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
    /// Gives back to the `call`'s budget the permit, or the place in its queue, that this state
    /// holds.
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
        // Allocating the box first lets the compiler build the driver in place, with no copy.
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
        let mut now = self.call.opened_in_this_poll.take();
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
            } else if self.poll_state(now.take(), cx).is_pending() {
                let Some(at) = self.wake_at() else { return Poll::Pending };
                ready!(self.timer.poll_until(at, cx));
                self.check_limits(Timestamp::now().max(at));
            }
        }
    }

    /// Polls the attempts in flight until one has a result, and moves that attempt to the end of
    /// the list.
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

    /// Moves the next attempt towards sending. Ready if the state has changed. `now` is the time,
    /// if this poll has already read it.
    #[inline]
    fn poll_state(&mut self, now: Option<Timestamp>, cx: &mut Context<'_>) -> Poll<()> {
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
                // A task can be polled long after the moment that it asked for, so the clock is read here.
                let send = |()| self.send(now.unwrap_or_else(Timestamp::now));
                if let Err(refusal) = ready!(readiness).map_err(unready).and_then(send) {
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

    #[inline]
    fn cancel_attempts(&mut self) {
        self.attempts.drain(..).for_each(|attempt| self.call.cancel_attempt(attempt.sent));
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
