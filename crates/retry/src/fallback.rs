use std::task::Waker;

use tower_steady_core::{
    Stop,
    budget::{Admission, AttemptEnd, PendingRetry, Permit, RetryBudget},
};
use tower_steady_internal::{Allowance, Timestamp};

/// The budget of a retry layer with no budget layer outside it: the default allowance, no gate.
#[derive(Debug, Default)]
pub(crate) struct Fallback(Allowance);

impl RetryBudget for Fallback {
    fn admit_retry(&self, retry: &mut PendingRetry, _: &Waker) -> Admission {
        let (now, has_paid) = (Timestamp::now(), retry.ticket.replace(0).is_some());
        if !has_paid && !self.0.try_withdraw(now) {
            Admission::Refused(Stop::Budget)
        } else if now < retry.not_before {
            Admission::Wait(retry.not_before)
        } else {
            Admission::Granted(Permit::retry(0))
        }
    }

    fn attempt_ended(&self, permit: Permit, end: &AttemptEnd) {
        if !permit.is_retry {
            self.0.deposit(end.sent_at);
        }
    }
}
