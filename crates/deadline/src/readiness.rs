//! Charging the wait in `poll_ready` to the next call.

use std::{
    task::{Context, Poll, ready},
    time::Duration,
};

use tower_steady_internal::{Deadline, Timer, Timestamp};

use crate::limits::CallLimits;

/// A waiting caller is woken at each [`check_interval`] and at its deadline. One who comes an
/// interval late, or this long after the deadline, is a new caller, who does not pay for a wait
/// that another gave up.
const ABANDONED_AFTER: Duration = Duration::from_millis(100);

fn check_interval(deadline: Deadline) -> Duration {
    (deadline.limit() / 10).max(ABANDONED_AFTER)
}

/// Times a service's wait for readiness.
///
/// If the wait uses up the deadline, the service reports ready and its next call has no time
/// left, since an error from `poll_ready` would mean that the service is dead.
#[derive(Debug, Default)]
pub struct ReadinessWait(Option<Box<Wait>>);

#[derive(Debug)]
enum Wait {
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
            Some(&Wait::Over(waited)) => limits.deadline(now - waited),
            Some(&Wait::Expired(mut deadline)) => {
                deadline.at = now;
                deadline
            }
            Some(Wait::Running { .. }) | None => limits.deadline(now),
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
            Wait::Running { deadline, next_check, .. } => {
                now > (next_check + check_interval(deadline)).min(deadline.at + ABANDONED_AFTER)
            }
            Wait::Expired(deadline) => now > deadline.at + ABANDONED_AFTER,
            Wait::Over(_) => inner.is_pending(),
        });
        if inner.is_ready() {
            if let Some(wait) = self.0.as_deref_mut()
                && let Wait::Running { since, .. } = *wait
            {
                *wait = Wait::Over(now - since);
            }
            return inner;
        }
        let wait = self.0.get_or_insert_with(|| {
            let deadline = limits().deadline(now);
            let timer = Timer::default();
            Box::new(Wait::Running { since: now, deadline, timer, next_check: now })
        });
        if let Wait::Running { deadline, timer, next_check, .. } = &mut **wait {
            *next_check = (now + check_interval(*deadline)).min(deadline.at);
            ready!(timer.poll_until(*next_check, cx));
            **wait = Wait::Expired(*deadline);
        }
        Poll::Ready(())
    }
}
