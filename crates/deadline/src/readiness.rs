//! Charging the wait in `poll_ready` to the next call.

use std::{
    task::{Context, Poll, ready},
    time::Duration,
};

use tower_steady_internal::{Deadline, Timer, Timestamp};

use crate::limits::CallLimits;

/// The service cannot see a caller give up its wait for readiness. A waiting caller is woken at
/// each [`check_interval`] and at its deadline. So a poll that comes an interval late, or this long
/// after the deadline, is from a new caller, whose deadline starts afresh.
const ABANDONED_AFTER: Duration = Duration::from_millis(100);

fn check_interval(deadline: Deadline) -> Duration {
    (deadline.limit() / 10).max(ABANDONED_AFTER)
}

/// Times a service's wait for readiness.
///
/// If the wait uses up the deadline, the service reports ready and its next call has no time
/// left, since an error from `poll_ready` would mean that the service is dead.
#[derive(Debug, Default)]
pub struct ReadinessWait(Option<Box<ReadinessState>>);

#[derive(Debug)]
enum ReadinessState {
    Running { since: Timestamp, deadline: Deadline, timer: Timer, next_check: Timestamp },
    Over(Duration),
    Expired(Deadline),
}

impl ReadinessWait {
    /// Ready when the `inner` service is, or when a call on these `limits` would have expired.
    #[inline]
    pub fn poll(
        &mut self,
        inner: Poll<()>,
        limits: impl FnOnce() -> CallLimits,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        if inner.is_ready() && self.0.is_none() { inner } else { self.poll_wait(inner, limits, cx) }
    }

    /// The deadline of a call made `now`, which is charged for the wait.
    #[inline]
    pub fn charge(&mut self, limits: &CallLimits, now: Timestamp) -> Deadline {
        if self.0.is_none() { limits.deadline(now) } else { self.charge_wait(limits, now) }
    }

    #[cold]
    fn charge_wait(&mut self, limits: &CallLimits, now: Timestamp) -> Deadline {
        match self.0.take().as_deref() {
            Some(&ReadinessState::Over(waited)) => limits.deadline(now - waited),
            Some(&ReadinessState::Expired(mut deadline)) => {
                deadline.at = now;
                deadline
            }
            Some(ReadinessState::Running { .. }) | None => limits.deadline(now),
        }
    }

    #[cold]
    fn poll_wait(
        &mut self,
        inner: Poll<()>,
        limits: impl FnOnce() -> CallLimits,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        let now = Timestamp::now();
        self.0.take_if(|wait| match **wait {
            ReadinessState::Running { deadline, next_check, .. } => {
                now > (next_check + check_interval(deadline)).min(deadline.at + ABANDONED_AFTER)
            }
            ReadinessState::Expired(deadline) => now > deadline.at + ABANDONED_AFTER,
            ReadinessState::Over(_) => inner.is_pending(),
        });
        if inner.is_ready() {
            if let Some(wait) = self.0.as_deref_mut()
                && let ReadinessState::Running { since, .. } = *wait
            {
                *wait = ReadinessState::Over(now - since);
            }
            return inner;
        }
        let wait = self.0.get_or_insert_with(|| {
            let deadline = limits().deadline(now);
            let timer = Timer::default();
            Box::new(ReadinessState::Running { since: now, deadline, timer, next_check: now })
        });
        if let ReadinessState::Running { deadline, timer, next_check, .. } = &mut **wait {
            *next_check = (now + check_interval(*deadline)).min(deadline.at);
            ready!(timer.poll_until(*next_check, cx));
            **wait = ReadinessState::Expired(*deadline);
        }
        Poll::Ready(())
    }
}
