use std::sync::Arc;

use tokio::time::{Instant, sleep_until};
use tower_steady_core::{
    Stop,
    layer::{Admission, Allowance, Ask, Moment, Permit, RetryBudget, Signal},
};

/// The budget of a retry layer with no budget layer outside it: the default allowance, no gate.
#[derive(Debug, Default)]
pub(crate) struct Fallback(Allowance);

impl RetryBudget for Fallback {
    fn record_call(&self, started: Moment, _: Signal) {
        self.0.deposit(started);
    }

    fn admit(self: Arc<Self>, ask: Ask) -> Admission {
        Box::pin(async move {
            let now = Instant::now();
            if !self.0.try_withdraw(now) {
                return Err(Stop::Budget);
            }
            if ask.not_before > now {
                sleep_until(ask.not_before).await;
            }
            Ok(Box::new(()) as Box<dyn Permit>)
        })
    }
}
