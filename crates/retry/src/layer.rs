//! The retry layer, and what its calls share.

use std::sync::{Arc, Mutex};

use rand::{SeedableRng, rngs::SmallRng};
use tower_steady_core::{ConfigError, budget::RetryBudget};

use crate::{
    balancer::Balancer, cloned::Cloned, fallback::Fallback, policy::RetryPolicy,
    rate_limit::RateLimit,
};

/// Retries a request that failed transiently and is safe to repeat.
///
/// The adapter `P` knows the request and response types: [`Cloned`] for any that are `Clone`.
/// The inner service must be `Clone`; put a `Buffer` around one that is not. With no budget layer
/// outside it, the layer keeps to a default allowance of its own.
///
/// Configuring a clone of the layer leaves the original as it was.
#[derive(Debug)]
pub struct RetryLayer<P> {
    pub(crate) adapter: Arc<P>,
    pub(crate) policy: RetryPolicy,
    pub(crate) balancer: Option<Arc<dyn Balancer>>,
    pub(crate) rate_limit: Option<RateLimit>,
    /// For calls whose settings have no budget.
    pub(crate) fallback: Arc<dyn RetryBudget>,
    pub(crate) jitter: Arc<Mutex<SmallRng>>,
}

impl<P> RetryLayer<P> {
    /// Retries by the default [`RetryPolicy`].
    pub fn new(adapter: P) -> Self {
        Self {
            adapter: Arc::new(adapter),
            policy: RetryPolicy::default(),
            balancer: None,
            rate_limit: None,
            fallback: Arc::new(Fallback::default()),
            jitter: Arc::new(Mutex::new(rand::make_rng())),
        }
    }

    /// Retries by `policy`.
    ///
    /// # Errors
    ///
    /// Names a setting that makes no sense.
    pub fn with_policy(adapter: P, policy: RetryPolicy) -> Result<Self, ConfigError> {
        policy.check()?;
        Ok(Self { policy, ..Self::new(adapter) })
    }

    /// Makes the jitter repeatable, for tests and simulations.
    #[must_use]
    pub fn seeded(self, seed: u64) -> Self {
        Self { jitter: Arc::new(Mutex::new(SmallRng::seed_from_u64(seed))), ..self }
    }

    /// Sends each attempt to one of `endpoints`. The adapter points the request at it.
    ///
    /// Other endpoints are another dependency, so the layer gets a default allowance of its own.
    #[must_use]
    pub fn endpoints(self, endpoints: impl Balancer) -> Self {
        let fallback = Arc::new(Fallback::default());
        Self { balancer: Some(Arc::new(endpoints)), fallback, ..self }
    }

    /// Paces attempts to keep within `limit`. [`RateLimit`] has an example.
    #[must_use]
    pub fn rate_limit(self, limit: RateLimit) -> Self {
        Self { rate_limit: Some(limit), ..self }
    }

    /// The limit that [`rate_limit`](Self::rate_limit) was given.
    pub fn declared_rate_limit(&self) -> Option<&RateLimit> {
        self.rate_limit.as_ref()
    }

    /// The adapter.
    #[inline]
    pub fn adapter(&self) -> &P {
        &self.adapter
    }
}

impl<Req, Res> Default for RetryLayer<Cloned<Req, Res>> {
    fn default() -> Self {
        Self::new(Cloned::new())
    }
}

impl<P> Clone for RetryLayer<P> {
    fn clone(&self) -> Self {
        Self {
            adapter: self.adapter.clone(),
            policy: self.policy.clone(),
            balancer: self.balancer.clone(),
            rate_limit: self.rate_limit.clone(),
            fallback: self.fallback.clone(),
            jitter: self.jitter.clone(),
        }
    }
}
