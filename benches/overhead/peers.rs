//! Each peer set up for the same work: a deadline, a key, a budget where it has one, retries with
//! jittered backoff, and an attempt timeout.

use std::{sync::Arc, time::Duration};

use backon::{ExponentialBuilder, Retryable};
use tokio::time::{Sleep, sleep, timeout};
use tower::{
    BoxError, Service, ServiceBuilder,
    retry::{
        Policy,
        budget::{Budget, TpsBudget},
    },
    service_fn,
};
use tower_resilience_retry::{RetryBudgetBuilder, RetryLayer};
use tower_resilience_timelimiter::TimeLimiterLayer;

use crate::harness::{Entrant, entrant};

pub(crate) const DEADLINE: Duration = Duration::from_secs(5);
pub(crate) const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(1);
const BACKOFF: Duration = Duration::from_millis(100);

/// A request that a peer's user would put a key on.
pub(crate) trait Keyable: Clone + Send + Sync + 'static {
    fn keyed(self) -> Self;
}

pub(crate) fn random_uuid() -> uuid::Uuid {
    uuid::Builder::from_random_bytes(rand::random::<u128>().to_ne_bytes()).into_uuid()
}

#[derive(Clone)]
pub(crate) struct TowerPolicy {
    budget: Arc<TpsBudget>,
    retries: u32,
}

impl TowerPolicy {
    pub(crate) fn new(ratio: f32) -> Self {
        Self { budget: Arc::new(TpsBudget::new(Duration::from_secs(10), 10, ratio)), retries: 0 }
    }
}

impl<Req: Clone, Res, E> Policy<Req, Res, E> for TowerPolicy {
    type Future = Sleep;

    fn retry(&mut self, _: &mut Req, result: &mut Result<Res, E>) -> Option<Sleep> {
        if result.is_ok() {
            self.budget.deposit();
            return None;
        }
        self.retries += 1;
        (self.retries < 3 && self.budget.withdraw())
            .then(|| sleep((BACKOFF * self.retries).mul_f64(rand::random())))
    }

    fn clone_request(&mut self, request: &Req) -> Option<Req> {
        Some(request.clone())
    }
}

/// What the peers need of the service inside them.
pub(crate) trait Inner<R>:
    Service<R, Error = BoxError, Response: Send + 'static, Future: Send + 'static>
    + Clone
    + Send
    + Sync
    + 'static
{
}
impl<S, R> Inner<R> for S where
    S: Service<R, Error = BoxError, Response: Send + 'static, Future: Send + 'static>
        + Clone
        + Send
        + Sync
        + 'static
{
}

pub(crate) fn tower_stack<R: Keyable, S: Inner<R>>(
    inner: S,
    ratio: f32,
) -> impl Inner<R, Response = S::Response> {
    ServiceBuilder::new()
        .timeout(DEADLINE)
        .map_request(R::keyed)
        .retry(TowerPolicy::new(ratio))
        .timeout(ATTEMPT_TIMEOUT)
        .service(inner)
}

pub(crate) fn backon_stack<R: Keyable, S: Inner<R>>(
    inner: S,
) -> impl Inner<R, Response = S::Response> {
    service_fn(move |request: R| {
        let (mut inner, request) = (inner.clone(), request.keyed());
        let attempt = move || {
            let call = timeout(ATTEMPT_TIMEOUT, inner.call(request.clone()));
            async { call.await? }
        };
        let backoff =
            ExponentialBuilder::new().with_min_delay(BACKOFF).with_max_times(2).with_jitter();
        async move { timeout(DEADLINE, attempt.retry(backoff)).await? }
    })
}

/// The three peers around `inner`, with budgets that allow `ratio` retries a call.
pub(crate) fn all<R: Keyable>(
    inner: impl Inner<R>,
    ratio: f32,
    request: impl Fn() -> R + Clone + Send + 'static,
) -> [Entrant; 3] {
    let limit = |time| TimeLimiterLayer::builder().timeout_duration(time).build();
    let budget = RetryBudgetBuilder::new().token_bucket().build().unwrap();
    let retry = RetryLayer::builder().max_attempts(3).exponential_backoff(BACKOFF);
    let resilience = ServiceBuilder::new()
        .layer(limit(DEADLINE))
        .map_request(R::keyed)
        .layer(if ratio < 1.0 { retry.budget(budget) } else { retry }.build())
        .layer(limit(ATTEMPT_TIMEOUT))
        .service(inner.clone());
    [
        entrant("tower", tower_stack(inner.clone(), ratio), request.clone()),
        entrant("backon", backon_stack(inner), request.clone()),
        entrant("tower-resilience", resilience, request),
    ]
}
