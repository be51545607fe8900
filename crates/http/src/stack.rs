//! One dependency's deadline, keys, budget and retries, as one layer.

mod reload;
mod service;

use std::{sync::Arc, time::Duration};

use tower_steady_budget::Budget;
use tower_steady_core::layer::{RetryBudget, ShardedArc};
use tower_steady_endpoints::Endpoints;
use tower_steady_retry::RetryLayer;

use self::reload::Source;
pub use self::{
    reload::Reloadable,
    service::{ResponseBody, Steady, SteadyFuture},
};
use crate::client::{Http, KeySource};

/// One dependency's four layers, as one. A `Policy` builds it. Its clones, and all the services
/// that it makes, share one budget.
///
/// It takes requests with any body, and gives the transport a [`Body`](crate::Body). Put signing and
/// authentication between it and the transport, so that they run for each attempt, and anything
/// that follows redirects outside it.
#[derive(Clone, Debug)]
pub struct Stack(Arc<StackSettings>);

#[derive(Clone, Debug)]
struct StackSettings {
    retry: RetryLayer<Http>,
    budget: Budget,
    budget_handles: ShardedArc<dyn RetryBudget>,
    limits: Limits,
    /// Set if it follows reloads.
    source: Option<Source>,
}

/// The settings of the deadline and key layers.
#[derive(Clone, Copy, Debug)]
struct Limits {
    deadline: Option<Duration>,
    dedupe_window: Option<Duration>,
    keys: KeySource,
}

impl Stack {
    /// Puts a deadline, keys and a budget around `retry`. Writes are given keys only if there is a
    /// `dedupe_window`.
    pub fn new(
        retry: RetryLayer<Http>,
        budget: Budget,
        deadline: Option<Duration>,
        dedupe_window: Option<Duration>,
    ) -> Self {
        let keys = if dedupe_window.is_some() { KeySource::Path } else { KeySource::Caller };
        let budget_handles = ShardedArc::new(budget.clone().into());
        Self(Arc::new(StackSettings {
            retry,
            budget,
            budget_handles,
            limits: Limits { deadline, dedupe_window, keys },
            source: None,
        }))
    }

    /// The dependency's budget, with its health and its dial.
    pub fn budget(&self) -> &Budget {
        &self.0.budget
    }

    /// The dependency's replicas, if it was given any.
    pub fn endpoints(&self) -> Option<&Endpoints> {
        self.0.retry.get_endpoints()
    }

    /// The same stack for one of the many hosts that a dependency stands for, with its own
    /// `budget`. The host goes into its child keys.
    #[must_use]
    pub fn for_host(&self, budget: Budget) -> Self {
        let mut limits = self.0.limits;
        if limits.dedupe_window.is_some() {
            limits.keys = KeySource::HostAndPath;
        }
        let budget_handles = ShardedArc::new(budget.clone().into());
        let mut settings = StackSettings { budget, budget_handles, limits, ..(*self.0).clone() };
        settings.source.iter_mut().for_each(|source| source.is_for_host = true);
        Self(Arc::new(settings))
    }
}
