use std::sync::{Arc, Mutex};

use tokio::time::{Instant, sleep_until};
use tower_steady_core::{
    Stop,
    layer::{Admission, Allowance, Ask, Permit, RetryBudget, Signal, lock},
};

use crate::BudgetBuilder;

/// One dependency's retry budget. Clones are handles to the same budget.
#[derive(Clone, Debug)]
pub struct Budget(pub(crate) Arc<Inner>);

#[derive(Debug)]
pub(crate) struct Inner {
    allowance: Allowance,
    max_in_flight: u32,
    in_flight: Mutex<u32>,
}

impl Budget {
    /// Starts from the default settings.
    pub fn builder() -> BudgetBuilder {
        BudgetBuilder::default()
    }

    pub(crate) fn new(settings: BudgetBuilder) -> Self {
        let BudgetBuilder { ratio, reserve, max_in_flight } = settings;
        let allowance = Allowance::new(ratio, reserve);
        Self(Arc::new(Inner { allowance, max_in_flight, in_flight: Mutex::new(0) }))
    }
}

impl Default for Budget {
    fn default() -> Self {
        Self::new(BudgetBuilder::default())
    }
}

impl RetryBudget for Inner {
    fn record_call(&self, started: Instant, _: Signal) {
        self.allowance.deposit(started);
    }

    fn admit(self: Arc<Self>, ask: Ask) -> Admission {
        Box::pin(async move {
            let now = Instant::now();
            if ask.not_before > ask.not_after {
                return Err(Stop::Deadline);
            }
            if !self.allowance.try_withdraw(now) {
                return Err(Stop::Budget);
            }
            if ask.not_before > now {
                sleep_until(ask.not_before).await;
            }
            let mut in_flight = lock(&self.in_flight);
            if *in_flight == self.max_in_flight {
                return Err(Stop::Budget);
            }
            *in_flight += 1;
            Ok(Box::new(InFlight(self.clone())) as Box<dyn Permit>)
        })
    }
}

struct InFlight(Arc<Inner>);

impl Permit for InFlight {
    fn finish(self: Box<Self>, _: Signal) {}
}

impl Drop for InFlight {
    fn drop(&mut self) {
        *lock(&self.0.in_flight) -= 1;
    }
}
