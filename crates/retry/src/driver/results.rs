//! What follows an attempt's result: a retry, or the end of the call.

use std::mem;

use rand::RngExt;
use tower::Service;
use tower_steady_core::{BoxError, Effect, Error, Stop, budget::Signal};
use tower_steady_internal::{Timestamp, lock};

use super::{Driver, State};
use crate::{
    adapter::{Judge, Replay},
    attempt::{EndedAttempt, OpenAttempt},
    decision::FailedAttempt,
    stream::StreamCompletion,
};

impl<S, P, Req> Driver<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request, Error: Into<BoxError>> + Clone,
{
    /// Ends the call with an attempt's success, and gives up any others.
    #[inline]
    pub(super) fn succeed(
        &mut self,
        ended: EndedAttempt,
        result: Result<P::Held, Error>,
    ) -> Result<P::Response, Error> {
        let EndedAttempt { sent, was_overdue, judgement } = ended;
        self.set_state(State::Attempts { hedge_at: None });
        self.cancel_attempts();
        // An answer that came after its timeout does not show that the dependency's queue has gone.
        if was_overdue {
            self.call.budget().attempt_overdue(sent.at);
        }
        // The hedge's delay is learned from how long reads take, so a call that has backed off is
        // left out.
        let facts = &self.call.facts;
        if let Some(hedge) = facts.hedge(self.policy()).filter(|_| !facts.has_backed_off()) {
            hedge.observe(Timestamp::now() - facts.started);
        }
        self.call.is_replay = judgement.is_replay;
        self.call.log_success(|| self.layer.adapter.record(&self.request, result.as_ref().ok()?));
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

    /// Records an attempt's failure, and decides what follows.
    #[cold]
    pub(super) fn fail(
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
    pub(super) fn plan_retry(&mut self, failed: &FailedAttempt) {
        let (now, draws) = (Timestamp::now(), lock(&self.layer.jitter).random());
        let balancer = self.layer.balancer.as_ref();
        self.call.facts.next_endpoint =
            balancer.map(|it| it.next_after(&self.tried_endpoints())).unwrap_or_default();
        let policy = self.policy.as_deref().unwrap_or(&self.layer.policy);
        let next = match self.call.facts.plan_retry(policy, failed, now, draws) {
            Ok(_) if self.progress().is_lost => State::Stopped(Stop::BodyNotReplayable),
            Ok(retry) if self.paced.as_ref().is_some_and(|it| it.sheds(&retry)) => {
                State::Stopped(Stop::Shedding)
            }
            Ok(mut retry) => {
                retry.follows_overdue = !self.attempts.is_empty();
                self.call.set_retrying(true);
                State::Admission { retry, ask_again_at: None }
            }
            Err(stop) => State::Stopped(stop),
        };
        self.set_state(next);
    }

    /// Ends the call with its last result. `stop` is `None` for a success.
    #[inline]
    pub(super) fn finish(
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
}
