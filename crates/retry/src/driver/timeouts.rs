//! The call's one timer: when to set it for, and what to do when it fires.

use std::time::Duration;

use tower::Service;
use tower_steady_core::{BoxError, Error, Stop, TimedOut, Verdict, budget::PendingRetry};
use tower_steady_internal::Timestamp;

use super::{Driver, State};
use crate::{
    adapter::{Judge, Replay},
    attempt::{AttemptTimeout, OpenAttempt},
    decision::FailedAttempt,
};

impl<S, P, Req> Driver<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request, Error: Into<BoxError>> + Clone,
{
    /// The soonest of the call's limits, each attempt's, and the end of the state's wait.
    #[inline]
    pub(super) fn wake_at(&self) -> Option<Timestamp> {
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
    pub(super) fn check_limits(&mut self, now: Timestamp) {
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

    /// Gives up the attempts in flight if all are overdue, and says whether there were any.
    pub(super) fn cancel_overdue_attempts(&mut self) -> bool {
        let all_overdue = self.attempts.iter().all(OpenAttempt::is_overdue);
        let Some(oldest) = self.attempts.first().filter(|_| all_overdue) else {
            return false;
        };
        let timeout = TimedOut::Attempt(Timestamp::now() - oldest.sent.at);
        self.last = Some(Box::new(Err(Error::new(timeout))));
        self.cancel_attempts();
        true
    }

    /// Whether the attempt that was sent at `sent_at` has spent its time in a queue of this
    /// process, which the dependency is keeping up with.
    pub(super) fn was_queued_here(&self, sent_at: Timestamp) -> bool {
        self.call.budget().was_queued_here(sent_at, self.progress().is_unread)
    }
}
