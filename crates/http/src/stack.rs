//! One dependency's deadline, keys, budget and retries, as one layer.

mod reload;
mod service;

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use tower_steady_budget::Budget;
use tower_steady_core::budget::RetryBudget;
use tower_steady_endpoints::Endpoints;
use tower_steady_retry::{RateLimit, RetryLayer};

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
pub struct Stack {
    /// The settings that the stack was made with.
    settings: Arc<StackSettings>,
    /// The latest settings, if the stack follows reloads.
    reloads: Option<Arc<ArcSwap<StackSettings>>>,
}

#[derive(Clone, Debug)]
struct StackSettings {
    retry: Arc<RetryLayer<Http>>,
    endpoints: Option<Endpoints>,
    budget: Budget,
    /// `budget`, as the retry layer asks it.
    retry_budget: Arc<dyn RetryBudget>,
    deadline: Option<Duration>,
    dedupe_window: Option<Duration>,
    /// Whether the stack is for one of a dependency's many hosts.
    is_for_host: bool,
}

impl Stack {
    /// Puts a deadline, keys and a budget around `retry`. Writes are given keys only if there is a
    /// `dedupe_window`.
    pub fn new(
        retry: RetryLayer<Http>,
        endpoints: Option<Endpoints>,
        budget: Budget,
        deadline: Option<Duration>,
        dedupe_window: Option<Duration>,
    ) -> Self {
        let settings = StackSettings {
            retry: Arc::new(endpoints.clone().into_iter().fold(retry, RetryLayer::endpoints)),
            endpoints,
            retry_budget: budget.clone().into(),
            budget,
            deadline,
            dedupe_window,
            is_for_host: false,
        };
        Self { settings: Arc::new(settings), reloads: None }
    }

    /// The dependency's budget, with its health and its dial.
    pub fn budget(&self) -> &Budget {
        &self.settings.budget
    }

    /// The dependency's replicas, if it was given any.
    pub fn endpoints(&self) -> Option<&Endpoints> {
        self.settings.endpoints.as_ref()
    }

    /// The dependency's rate limit, if it has one.
    pub fn rate_limit(&self) -> Option<&RateLimit> {
        self.settings.retry.declared_rate_limit()
    }

    /// The same stack for one of the many hosts that a dependency stands for, with its own
    /// `budget`. Each request's host goes into its child keys, and has its own part of any rate limit.
    #[must_use]
    pub fn for_host(&self, budget: Budget) -> Self {
        Self { settings: self.settings.for_host(budget), reloads: self.reloads.clone() }
    }

    /// This stack as it is now, which no later reload changes.
    #[must_use]
    pub fn current(&self) -> Self {
        Self { settings: self.latest_settings(), reloads: None }
    }

    #[inline]
    fn latest_settings(&self) -> Arc<StackSettings> {
        match &self.reloads {
            None => self.settings.clone(),
            Some(latest) if self.settings.is_for_host => {
                latest.load().for_host(self.budget().clone())
            }
            Some(latest) => latest.load_full(),
        }
    }
}

impl StackSettings {
    fn for_host(&self, budget: Budget) -> Arc<Self> {
        let retry_budget = budget.clone().into();
        Arc::new(Self { budget, retry_budget, is_for_host: true, ..self.clone() })
    }

    #[inline]
    fn key_source(&self) -> KeySource {
        match (self.dedupe_window, self.is_for_host) {
            (None, _) => KeySource::Caller,
            (Some(_), false) => KeySource::Path,
            (Some(_), true) => KeySource::HostAndPath,
        }
    }
}
