use std::{
    sync::{Arc, Mutex, OnceLock},
    task::{Context, Poll},
};

use rand::{SeedableRng, rngs::SmallRng};
use tower::{Layer, Service};
use tower_steady_core::{
    BoxError, ConfigError, Error, Stop,
    layer::{CallScope, CallSettings, PerThread, ShardedArc, lock},
};
use tower_steady_endpoints::Endpoints;

use crate::{
    adapter::{Judge, Replay},
    cloned::Cloned,
    config::Config,
    driver::ResponseFuture,
    fallback::Fallback,
    policy::RetryPolicy,
    sender::RetryClient,
};

/// Retries a request that failed transiently and is safe to repeat.
///
/// The adapter `P` knows the request and response types: [`Cloned`] for any that are `Clone`.
/// The inner service must be `Clone`; put a `Buffer` around one that is not. With no budget layer
/// outside it, the layer keeps to a default allowance of its own.
#[derive(Debug)]
pub struct RetryLayer<P>(Arc<Config<P>>);

impl<P> RetryLayer<P> {
    /// Retries by the default [`RetryPolicy`].
    pub fn new(adapter: P) -> Self {
        Self::checked(adapter, RetryPolicy::default())
    }

    /// Retries by `policy`.
    ///
    /// # Errors
    ///
    /// Names a setting that makes no sense.
    pub fn with_policy(adapter: P, policy: RetryPolicy) -> Result<Self, ConfigError> {
        policy.check()?;
        Ok(Self::checked(adapter, policy))
    }

    /// Makes the jitter repeatable, for tests and simulations.
    pub fn seeded(self, seed: u64) -> Self {
        *lock(&self.0.jitter) = SmallRng::seed_from_u64(seed);
        self
    }

    /// Sends each attempt to one of `endpoints`, unless the layer has some already. The adapter
    /// points the request at it.
    pub fn endpoints(self, endpoints: Endpoints) -> Self {
        _ = self.0.endpoints.set(endpoints);
        self
    }

    /// Its endpoints, if it has any.
    pub fn get_endpoints(&self) -> Option<&Endpoints> {
        self.0.endpoints.get()
    }

    /// The adapter.
    #[inline]
    pub fn adapter(&self) -> &P {
        &self.0.adapter
    }

    /// A client whose retries go to clones of `spare`.
    pub fn client<S>(&self, spare: S) -> RetryClient<S, P> {
        RetryClient::new(self.0.clone(), spare)
    }

    fn checked(adapter: P, policy: RetryPolicy) -> Self {
        let fallback = ShardedArc::new(Arc::new(Fallback::default()) as _);
        Self(Arc::new(Config {
            adapter,
            policy,
            endpoints: OnceLock::new(),
            fallback,
            jitter: Mutex::new(rand::make_rng()),
        }))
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

/// A service that can be cloned, as a retry needs. It exists for its compiler error.
#[diagnostic::on_unimplemented(
    message = "`{Self}` must be `Clone`, since each retry is sent on a clone of the service",
    note = "put a `tower::buffer::Buffer` between the stack and a service that is not"
)]
pub trait CloneService: Clone {}

#[diagnostic::do_not_recommend]
impl<S: Clone> CloneService for S {}

impl<S: CloneService, P> Layer<S> for RetryLayer<P> {
    type Service = RetryService<S, P>;

    fn layer(&self, inner: S) -> Self::Service {
        RetryService { inner, shared: Arc::new((self.clone(), PerThread::default())) }
    }
}

/// The service that a [`RetryLayer`] makes.
#[derive(Debug)]
pub struct RetryService<S, P> {
    inner: S,
    shared: Arc<(RetryLayer<P>, Clients<S, P>)>,
}

type Clients<S, P> = PerThread<RetryClient<S, P>>;

impl<S, P> RetryService<S, P> {
    /// The adapter.
    pub fn protocol(&self) -> &P {
        self.shared.0.adapter()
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

    #[inline]
    fn call(&mut self, request: Req) -> Self::Future {
        let (layer, clients) = &*self.shared;
        let (mut saved, safety) = layer.adapter().save(request);
        let scope = CallScope::capture(layer.adapter().context(&saved));
        let client = clients.get_or_init(|| layer.client(self.inner.clone()));
        let call = CallSettings::with_offered(|settings| {
            if settings.key.as_ref().is_some_and(|key| !layer.adapter().carries(&mut saved, key)) {
                settings.key = None;
            }
            client.new_call(settings)
        });
        let took_timing = call.state.deadline.is_some();
        let sender = client.clone().open((saved, safety), call, scope);
        let future = ResponseFuture::start(sender, &mut self.inner);
        CallSettings::set_enforcer::<Self::Future>(took_timing);
        future
    }
}

impl<S: Clone, P> Clone for RetryService<S, P> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), shared: self.shared.clone() }
    }
}
