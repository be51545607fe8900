use std::sync::{Arc, Mutex, OnceLock};

use tower_steady_core::layer::{RetryBudget, lock};

use crate::service::Config;

/// All that a service's calls need of it, behind the one reference count that each call takes.
#[derive(Debug)]
pub(crate) struct Origin<S, P> {
    pub(crate) config: Arc<Config<P>>,
    /// Cloned only by a call that needs another attempt. A client's clone can cost as much as the
    /// whole stack.
    spare: Mutex<S>,
    offered: OnceLock<Arc<dyn RetryBudget>>,
}

impl<S, P> Origin<S, P> {
    pub(crate) fn new(config: Arc<Config<P>>, spare: S) -> Arc<Self> {
        Arc::new(Self { config, spare: Mutex::new(spare), offered: OnceLock::new() })
    }

    #[inline]
    pub(crate) fn holds(&self, budget: &Arc<dyn RetryBudget>) -> bool {
        self.offered.get().is_some_and(|offered| Arc::ptr_eq(offered, budget))
    }

    /// Holds `budget` from now on, unless it holds another.
    pub(crate) fn adopts(&self, budget: &Arc<dyn RetryBudget>) -> bool {
        Arc::ptr_eq(self.offered.get_or_init(|| budget.clone()), budget)
    }

    /// The budget of a call that was offered one, or was not.
    #[inline]
    pub(crate) fn budget(&self, offered: bool) -> &Arc<dyn RetryBudget> {
        self.offered.get().filter(|_| offered).unwrap_or(&self.config.fallback)
    }
}

impl<S: Clone, P> Origin<S, P> {
    pub(crate) fn service(&self) -> S {
        lock(&self.spare).clone()
    }
}
