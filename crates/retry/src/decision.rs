//! The rules of retrying, as plain functions of what has happened and what time it is.

use std::time::Duration;

use tower_steady_core::{
    Advice, ChildEffects, Effect, IdempotencyKey, Outcome, Report, Safety, Stop, Verdict,
    budget::{PendingRetry, Signal},
};
use tower_steady_internal::{Deadline, DeadlineKind, Timestamp, usable_window};

use crate::{balancer::NextEndpoint, hedge::Hedge, policy::RetryPolicy};

/// With no deadline, the longest that a server's hint, an "in progress" or the budget may hold a call.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// What a chain of services may lose of a timeout by writing it in whole milliseconds.
const ROUNDING: Duration = Duration::from_millis(10);
/// The most failures of one call that the adapter can excuse from counting against its attempts.
const MAX_EXCUSED: u8 = 8;
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// What is known of one call so far.
#[derive(Debug, Default)]
pub(crate) struct CallFacts {
    pub(crate) safety: Safety,
    pub(crate) key: Option<IdempotencyKey>,
    /// How long the dependency remembers `key`, if it is declared to.
    pub(crate) window: Option<Duration>,
    pub(crate) started: Timestamp,
    pub(crate) deadline: Option<Deadline>,
    pub(crate) next_endpoint: NextEndpoint,
    pub(crate) history: History,
}

#[derive(Debug, Default)]
pub(crate) struct History {
    pub(crate) attempts: u32,
    /// Polls of running work, a resend, and excused failures, which do not count against the limit.
    polls: u32,
    resent: bool,
    excused: u8,
    /// Whether the latest attempt to fail did so by timing out.
    pub(crate) timed_out: bool,
    last_delay: Duration,
    may_have_applied: bool,
    pub(crate) reached_application: bool,
    left_process: bool,
    /// Whether any attempt ended in a way that another would not mend.
    had_final: bool,
    /// Whether any attempt was told not to retry. This and the server's hint are kept across
    /// attempts, so that a hedge which was told nothing cannot erase them.
    vetoed: bool,
    come_back_at: Timestamp,
}

/// An attempt that did not succeed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FailedAttempt {
    pub(crate) verdict: Verdict,
    pub(crate) sent_at: Timestamp,
    /// Whether a response came, as opposed to an error or a timeout.
    pub(crate) answered: bool,
    /// The effects of calls that the inner service made through other stacks, during this call's
    /// attempts.
    pub(crate) children: ChildEffects,
}

impl FailedAttempt {
    /// Whether this process stopped waiting for the attempt, by our timer or by a timeout further
    /// in.
    fn is_timeout(&self) -> bool {
        !self.answered && self.verdict.advice == Advice::Throttled
    }
}

impl CallFacts {
    /// Whether the request may be sent again although an earlier attempt may have applied.
    #[inline]
    pub(crate) fn is_repeatable(&self) -> bool {
        self.safety != Safety::Write || self.window.is_some()
    }

    /// Whether the request may be sent again while an earlier attempt may still be on its way.
    ///
    /// Cancelling an attempt does not stop it. So the first copy of an unkeyed PUT could arrive
    /// after its call has ended, and overwrite what a later call wrote.
    #[inline]
    pub(crate) fn may_overlap(&self) -> bool {
        self.safety == Safety::Read || self.window.is_some()
    }

    /// The `policy`'s hedge, if it covers this request.
    #[inline]
    pub(crate) fn hedge<'a>(&self, policy: &'a RetryPolicy) -> Option<&'a Hedge> {
        policy.hedge.as_ref().filter(|hedge| hedge.covers(self.safety) && self.may_overlap())
    }

    /// How long after the latest attempt to send a hedge, if one may follow it.
    #[inline]
    pub(crate) fn hedge_delay(&self, policy: &RetryPolicy) -> Option<Duration> {
        self.hedge(policy).filter(|_| self.has_attempts_left(policy))?.delay()
    }

    #[inline]
    fn has_attempts_left(&self, policy: &RetryPolicy) -> bool {
        self.history.attempts - self.history.polls < policy.max_attempts
    }

    /// Whether a retry was planned after a failure.
    pub(crate) fn has_backed_off(&self) -> bool {
        !self.history.last_delay.is_zero()
    }

    /// Refuses a retry that has become unsafe since it was planned: the dependency may have
    /// forgotten the key, or an attempt has made a write of its own that the retry would repeat.
    pub(crate) fn check_retry(&self, children: ChildEffects, now: Timestamp) -> Result<(), Stop> {
        let is_forgotten = self.window.is_some_and(|window| now >= self.started + window);
        if is_forgotten || !children.is_repeatable() { Err(Stop::UnsafeToRepeat) } else { Ok(()) }
    }

    /// Whether too little time is left for any attempt. A server that is told the deadline gives
    /// up at about this moment.
    pub(crate) fn is_out_of_time(&self, now: Timestamp) -> bool {
        self.deadline.is_some_and(|deadline| now + least_useful_time(deadline) >= deadline.at)
    }

    /// Records an attempt that did not succeed.
    pub(crate) fn record_failure(&mut self, failed: &FailedAttempt, now: Timestamp) {
        let (effect, history) = (failed.verdict.effect, &mut self.history);
        history.reached_application |= effect != Effect::NotSent;
        history.left_process |=
            effect != Effect::NotSent || failed.answered || failed.verdict.turned_away;
        history.timed_out = failed.is_timeout();
        history.had_final |= failed.verdict.advice == Advice::Final;
        history.vetoed |= failed.verdict.vetoed;
        history.come_back_at =
            history.come_back_at.max(now + failed.verdict.hint.unwrap_or_default());
        history.may_have_applied |= effect == Effect::Unknown;
        self.settle_doubt(effect);
    }

    /// A replayed refusal shows that no attempt under its key applied, so it clears earlier doubt.
    pub(crate) fn settle_doubt(&mut self, effect: Effect) {
        self.history.may_have_applied &= effect != Effect::RefusalReplayed;
    }

    /// What a failed attempt says of the dependency's health.
    pub(crate) fn signal(&self, failed: &FailedAttempt, now: Timestamp) -> Signal {
        // A server that is told our deadline gives up a little before it, since each hop takes off
        // a margin and rounds down. So a failure that comes just before the caller's deadline may
        // be caused by that deadline, and not by the dependency.
        let out_of_callers_time = self.deadline.is_some_and(|deadline| {
            deadline.kind() == DeadlineKind::Caller
                && deadline.at - now <= now - failed.sent_at + ROUNDING
        });
        let Verdict { advice, effect, blameless, .. } = failed.verdict;
        let is_timeout =
            advice == Advice::Throttled && (!failed.answered || self.is_out_of_time(now));
        // A wait for readiness, or earlier attempts, may have left this attempt little of the
        // call's time.
        let had_little_time = self.is_out_of_time(now)
            && self.deadline.is_some_and(|deadline| now - failed.sent_at < deadline.limit() / 2);
        match (advice, effect) {
            _ if blameless => Signal::Neutral,
            (Advice::InProgress | Advice::Resend, _) => Signal::Healthy,
            (Advice::Final, Effect::NotApplied | Effect::Refused | Effect::RefusalReplayed) => {
                Signal::Healthy
            }
            _ if out_of_callers_time || is_timeout && had_little_time => Signal::Neutral,
            _ if is_timeout => Signal::TimedOut,
            (Advice::Throttled, _) => Signal::Throttled,
            _ => Signal::Failed,
        }
    }

    /// Whether and when to try again. `draws` are random, from `0.0..1.0`.
    pub(crate) fn plan_retry(
        &mut self,
        policy: &RetryPolicy,
        failed: &FailedAttempt,
        now: Timestamp,
        draws: [f64; 2],
    ) -> Result<PendingRetry, Stop> {
        let FailedAttempt { verdict, children, .. } = *failed;
        let polling = verdict.advice == Advice::InProgress;
        let harmless =
            verdict.repeatable || matches!(verdict.effect, Effect::NotSent | Effect::NotApplied);
        let resending = verdict.advice == Advice::Resend;
        let is_safe = if failed.is_timeout() { self.may_overlap() } else { self.is_repeatable() };
        if verdict.advice == Advice::Final
            || self.history.had_final
            || resending && self.history.resent
        {
            return Err(Stop::NotRetryable);
        } else if self.is_out_of_time(now) {
            return Err(Stop::Deadline);
        } else if verdict.vetoed || self.history.vetoed || children.retries_spent() {
            return Err(Stop::ServerSaidNo);
        } else if !children.is_repeatable() || !harmless && !is_safe {
            return Err(Stop::UnsafeToRepeat);
        } else if !polling && !resending && !self.has_attempts_left(policy) {
            return Err(Stop::Attempts);
        }

        let retry = self.history.attempts - self.history.polls;
        let backoff = if resending {
            Duration::ZERO
        } else {
            policy.backoff.delay(retry, self.history.last_delay, draws[0])
        };
        let floor = if polling { POLL_INTERVAL } else { Duration::ZERO };
        // A 503's wait is about the server that sent it, while a 429's is about the caller.
        let fails_over =
            verdict.advice == Advice::Transient && self.next_endpoint == NextEndpoint::Backup;
        let asked = verdict.hint.unwrap_or_default().max(self.history.come_back_at - now);
        let hint = if fails_over { Duration::ZERO } else { asked.max(floor) };
        // After one server has refused the connection, another has no need of a backoff.
        let is_unreachable = verdict.effect == Effect::NotSent && !failed.answered;
        let moves_on = fails_over || is_unreachable && self.next_endpoint != NextEndpoint::Tried;
        let earliest = now + if moves_on { hint } else { hint.max(backoff) };
        let not_after = self.last_useful_moment(failed, now, hint, earliest)?;
        // Clients that were all told the same time must not all return at it.
        let spread = (hint / 10).min(not_after - earliest).mul_f64(draws[1]);

        self.history.last_delay = backoff;
        self.history.polls += u32::from(polling || resending);
        self.history.resent |= resending;
        let mut pending = PendingRetry::between((earliest + spread).min(not_after), not_after);
        pending.never_sent = resending || !self.history.left_process;
        pending.invited = !hint.is_zero();
        Ok(pending)
    }

    fn last_useful_moment(
        &self,
        failed: &FailedAttempt,
        now: Timestamp,
        hint: Duration,
        earliest: Timestamp,
    ) -> Result<Timestamp, Stop> {
        let in_time = match self.deadline {
            Some(deadline) => {
                // Another answer will take about as long as the last one did.
                let mut answer_time =
                    if failed.answered { now - failed.sent_at } else { Duration::ZERO };
                if deadline.is_idle() {
                    // The time spent uploading does not count against an idle limit.
                    answer_time =
                        answer_time.min(deadline.limit().saturating_sub(deadline.at - now));
                }
                now + (deadline.at - now)
                    .checked_sub(answer_time.max(least_useful_time(deadline)))
                    .ok_or(Stop::Deadline)?
            }
            None if hint > LONGEST_WAIT => return Err(Stop::Deadline),
            None if failed.verdict.advice == Advice::InProgress => self.started + LONGEST_WAIT,
            None => earliest + LONGEST_WAIT,
        };
        let in_window = self.window.map_or(in_time, |window| self.started + usable_window(window));
        if earliest > in_time {
            Err(Stop::Deadline)
        } else if earliest > in_window {
            Err(Stop::UnsafeToRepeat)
        } else {
            Ok(in_time.min(in_window))
        }
    }

    /// Records an attempt that has outlasted its timeout, and may yet be answered.
    pub(crate) fn record_overdue(&mut self) {
        (self.history.left_process, self.history.timed_out) = (true, true);
    }

    /// Keeps a failure from counting against the call's attempts, and says whether it could.
    pub(crate) fn excuse_attempt(&mut self) -> bool {
        let is_excused = self.history.excused < MAX_EXCUSED;
        self.history.excused += u8::from(is_excused);
        self.history.polls += u32::from(is_excused);
        is_excused
    }

    /// Records that the request may have applied: an attempt was given up while under way, or the
    /// call is a resend.
    pub(crate) fn record_doubt(&mut self) {
        (self.history.may_have_applied, self.history.reached_application) = (true, true);
    }

    /// The report of a call whose latest attempt succeeded.
    #[inline]
    pub(crate) fn success_report(&self) -> Report {
        let mut report = Report::new(Outcome::Succeeded, self.history.attempts, None);
        report.may_apply_again = self.history.may_have_applied && !self.may_overlap();
        report
    }

    /// The report of a call that stopped without a success.
    pub(crate) fn report(&self, stop: Stop, children: ChildEffects) -> Report {
        let own =
            if self.history.may_have_applied { Verdict::unknown() } else { Verdict::refused() };
        let in_doubt = children.merge(own).effect == Effect::Unknown;
        let outcome = if in_doubt && self.safety != Safety::Read {
            Outcome::Unknown { key: self.key.clone() }
        } else if self.history.reached_application {
            Outcome::Failed
        } else {
            Outcome::NotSent
        };
        Report::new(outcome, self.history.attempts, Some(stop))
    }
}

/// An attempt with less time than this is only load: a twentieth of the deadline, up to 100 ms.
#[inline]
fn least_useful_time(deadline: Deadline) -> Duration {
    if deadline.limit() >= Duration::from_secs(2) {
        Duration::from_millis(100)
    } else {
        deadline.limit() / 20
    }
}

#[cfg(test)]
mod tests;
