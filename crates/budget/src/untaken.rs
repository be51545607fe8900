//! Counting a call that has no retry layer to do so.

use std::{sync::Arc, thread::LocalKey};

use tower_steady_core::{
    Outcome, Report, Stop,
    layer::{Deadline, Moment, Pool, Pooled, Recycle, RetryBudget, Signal, handoff::Watch},
};

#[derive(Debug, Default)]
pub(crate) struct Untaken {
    budget: Option<Arc<dyn RetryBudget>>,
    started: Moment,
    /// Whether the deadline in scope is the dependency's own.
    own_deadline: bool,
}

thread_local! {
    static SPARE: Pool<Untaken> = const { Pool::new(Vec::new()) };
}

impl Recycle for Untaken {
    const POOL: &'static LocalKey<Pool<Self>> = &SPARE;

    fn clear(&mut self) {
        self.budget = None;
    }
}

impl Untaken {
    pub(crate) fn new(budget: Option<Arc<dyn RetryBudget>>) -> Pooled<Self> {
        let (mut untaken, watch) = (Pooled::default(), Watch::peek());
        let own_deadline = watch.is_some() && Deadline::current().is_some_and(Deadline::is_own);
        let started = watch.map_or_else(Moment::now, |watch| watch.now);
        *untaken = Self { budget, started, own_deadline };
        untaken
    }

    /// Counts the call if it is over, and says whether it is. `succeeded` is `None` while pending.
    pub(crate) fn count(&self, succeeded: Option<bool>) -> bool {
        let Some(budget) = &self.budget else { return true };
        let (signal, stop) = match succeeded {
            Some(true) => {
                budget.record_success(self.started, false);
                return true;
            }
            Some(false) => (Signal::Failed, Stop::NotRetryable),
            None if !Deadline::has_expired() => return false,
            None if self.own_deadline => (Signal::Throttled, Stop::Deadline),
            None => (Signal::Neutral, Stop::Deadline),
        };
        budget.record_call(self.started, signal);
        budget.record_end(&Report::new(Outcome::Unknown { key: None }, 1, Some(stop)), false);
        true
    }
}
