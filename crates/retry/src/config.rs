//! What the calls of one retry layer share.

use std::sync::{Arc, Mutex, OnceLock};

use rand::rngs::SmallRng;
use tower_steady_core::layer::{RetryBudget, ShardedArc};
use tower_steady_endpoints::Endpoints;

use crate::policy::RetryPolicy;

#[derive(Debug)]
pub(crate) struct Config<P> {
    pub(crate) adapter: P,
    pub(crate) policy: RetryPolicy,
    pub(crate) endpoints: OnceLock<Endpoints>,
    /// For calls whose settings have no budget.
    pub(crate) fallback: ShardedArc<dyn RetryBudget>,
    pub(crate) jitter: Mutex<SmallRng>,
}

/// A layer's config, beside the service that it wraps.
#[derive(Debug)]
pub(crate) struct Target<S, P> {
    pub(crate) config: Arc<Config<P>>,
    /// Cloned only by a call that needs another attempt. A client's clone can cost as much as the
    /// whole stack.
    pub(crate) spare: Mutex<S>,
}
