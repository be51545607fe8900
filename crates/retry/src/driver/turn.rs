//! The driver's part in a rate limit. An attempt waits for its turn before it readies the service,
//! and uses the turn up only as it is sent, so that a slow service cannot bunch attempts.

use std::task::{Context, Poll};

use tower::Service;
use tower_steady_core::{
    BoxError, Error, Stop,
    budget::{PendingRetry, Permit},
};
use tower_steady_internal::{Timestamp, usable_window};

use super::{Driver, State};
use crate::{
    adapter::{Judge, Replay},
    rate_limit::{Turn, WaitLimit},
};

impl<S, P, Req> Driver<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request, Error: Into<BoxError>> + Clone,
{
    /// The next state for an attempt that now waits only for the rate limit and the service.
    #[inline]
    pub(super) fn before_sending(&self, retry: Option<(PendingRetry, Permit)>) -> State {
        match self.paced {
            Some(_) => State::Turn { retry, ask_again_at: None },
            None => State::Readiness(retry),
        }
    }

    /// Asks the rate limit for the next attempt's turn. Ready if the state has changed.
    #[cold]
    pub(super) fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let (State::Turn { retry, ask_again_at }, Some(paced)) = (&mut self.state, &mut self.paced)
        else {
            unreachable!("only a call under a rate limit waits for a turn")
        };
        let (facts, now) = (&mut self.call.facts, Timestamp::now());
        let deadline = facts.deadline.filter(|deadline| !deadline.is_idle());
        // With no deadline and nothing in flight, the wait for a turn does not count against the
        // idle limit, since the dependency is not the cause. A retry must still go before the
        // dependency forgets its key.
        let is_clock_stopped = deadline.is_none() && self.attempts.is_empty();
        let key_expires = facts.window.map(|window| facts.started + usable_window(window));
        let not_after = match retry {
            Some(_) if is_clock_stopped => key_expires,
            _ => retry.as_ref().map(|(retry, _)| retry.not_after),
        };
        let turn = paced.ask(WaitLimit { deadline, not_after }, now, cx.waker());
        if is_clock_stopped {
            let stopped_until = if let Turn::WaitUntil(at) = turn { at } else { now };
            let moved = |limit| stopped_until + (limit - ask_again_at.unwrap_or(now));
            if let Some(idle) = &mut facts.deadline {
                idle.at = moved(idle.at);
            }
            if let Some((retry, _)) = retry {
                let later = moved(retry.not_after);
                retry.not_after = key_expires.map_or(later, |at| at.min(later));
            }
        }
        match turn {
            Turn::Now => self.state = State::Readiness(retry.take()),
            Turn::Refused(cause) => self.stop(Error::not_sent(cause, Stop::RateLimited)),
            Turn::WaitUntil(at) => {
                if ask_again_at.replace(at).is_none() {
                    // Capacity that `poll_ready` has reserved must stay free for other calls.
                    self.service = self.service.clone();
                }
                return Poll::Pending;
            }
        }
        Poll::Ready(())
    }

    /// Uses up the turn of an attempt whose service is ready, and says whether it still had one.
    /// If not, the attempt goes back to waiting.
    #[cold]
    pub(super) fn take_turn(&mut self, now: Timestamp) -> bool {
        let (State::Readiness(retry), Some(paced)) = (&mut self.state, &mut self.paced) else {
            unreachable!("only a call under a rate limit takes a turn")
        };
        let waited = paced.take(now);
        match waited {
            Some(waited) => self.call.budget().attempt_paced(waited),
            None => self.state = State::Turn { retry: retry.take(), ask_again_at: None },
        }
        waited.is_some()
    }
}
