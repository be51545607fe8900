use std::{
    sync::{Arc, Mutex},
    task::{Context, Poll},
};

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tower::{Layer, Service};
use tower_steady_core::{
    BoxError, ConfigError, Error, Stop,
    layer::{RetryBudget, handoff::BudgetOffer, lock},
};

use crate::{
    Cloned, Judge, Replay, ResponseFuture, RetryPolicy, call::Call, fallback::Fallback,
    origin::Origin,
};

#[derive(Debug)]
pub(crate) struct Config<P> {
    pub(crate) protocol: P,
    pub(crate) policy: RetryPolicy,
    pub(crate) fallback: Arc<dyn RetryBudget>,
    jitter: Mutex<SmallRng>,
}

impl<P> Config<P> {
    #[inline]
    pub(crate) fn policy_for<Req>(&self, saved: &P::Saved) -> &RetryPolicy
    where
        P: Replay<Req>,
    {
        self.protocol.policy(saved).unwrap_or(&self.policy)
    }

    pub(crate) fn draw(&self) -> [f64; 2] {
        lock(&self.jitter).random()
    }
}

/// Retries a request that failed transiently and is safe to repeat.
///
/// The protocol `P` knows the request and response types: [`Cloned`] for any that are `Clone`.
/// The inner service must be `Clone`; put a `Buffer` around one that is not. With no budget layer
/// outside it, the layer keeps to a default allowance of its own.
#[derive(Debug)]
pub struct RetryLayer<P>(Arc<Config<P>>);

impl<P> RetryLayer<P> {
    /// Retries by the default [`RetryPolicy`].
    pub fn new(protocol: P) -> Self {
        Self::checked(protocol, RetryPolicy::default())
    }

    /// Retries by `policy`.
    ///
    /// # Errors
    ///
    /// Names a setting that makes no sense.
    pub fn with_policy(protocol: P, policy: RetryPolicy) -> Result<Self, ConfigError> {
        policy.check()?;
        Ok(Self::checked(protocol, policy))
    }

    /// Makes the jitter repeatable, for tests and simulations.
    pub fn seeded(self, seed: u64) -> Self {
        *lock(&self.0.jitter) = SmallRng::seed_from_u64(seed);
        self
    }

    fn checked(protocol: P, policy: RetryPolicy) -> Self {
        let fallback = Arc::new(Fallback::default());
        let jitter = Mutex::new(rand::make_rng());
        Self(Arc::new(Config { protocol, policy, fallback, jitter }))
    }
}

impl<Req, Res> Default for RetryLayer<Cloned<Req, Res>> {
    fn default() -> Self {
        Self::new(Cloned::new())
    }
}

impl<P> Clone for RetryLayer<P> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S: Clone, P> Layer<S> for RetryLayer<P> {
    type Service = RetryService<S, P>;

    fn layer(&self, inner: S) -> Self::Service {
        RetryService { origin: Origin::new(self.0.clone(), inner.clone()), inner, calls: 0 }
    }
}

/// The service that a [`RetryLayer`] makes.
#[derive(Debug)]
pub struct RetryService<S, P> {
    inner: S,
    origin: Arc<Origin<S, P>>,
    calls: u8,
}

impl<S, P> RetryService<S, P> {
    /// The protocol.
    pub fn protocol(&self) -> &P {
        &self.origin.config.protocol
    }
}

impl<S: Clone, P> RetryService<S, P> {
    /// Takes any budget on offer into the origin, and says whether there was one.
    #[inline(always)]
    fn settle_origin(&mut self) -> bool {
        // When threads share one count, it bounces between their caches and costs more than the
        // rest of the stack. So a service that is called again moves to an origin of its own.
        if self.calls < 2 {
            self.calls += 1;
            if self.calls == 2 {
                self.move_origin();
            }
        }
        let offer =
            BudgetOffer::take(|budget| (!self.origin.holds(budget)).then(|| budget.clone()));
        offer.map(|new| new.map(|budget| self.adopt(&budget))).is_some()
    }

    #[cold]
    fn adopt(&mut self, budget: &Arc<dyn RetryBudget>) {
        while !self.origin.adopts(budget) {
            self.move_origin();
        }
    }

    #[cold]
    fn move_origin(&mut self) {
        self.origin = Origin::new(self.origin.config.clone(), self.inner.clone());
    }
}

impl<S, P, Req> Service<Req> for RetryService<S, P>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request, Error: Into<BoxError>> + Clone,
{
    type Response = P::Response;
    type Error = Error;
    type Future = ResponseFuture<S, P, Req>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx).map_err(|error| Error::not_sent(error, Stop::NotRetryable))
    }

    #[inline(always)]
    fn call(&mut self, request: Req) -> Self::Future {
        let budgeted = self.settle_origin();
        ResponseFuture::start(Call::begin(self.origin.clone(), budgeted, request), &mut self.inner)
    }
}

impl<S: Clone, P> Clone for RetryService<S, P> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), origin: self.origin.clone(), calls: 0 }
    }
}
