use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_service::Service;
use tower_steady_core::{
    BoxError, Error, Outcome, Report, Stop,
    layer::{Child, Pooled, RetryBudget, carry, handoff::BudgetOffer},
};

use crate::{Budget, untaken::Untaken};

/// Gives a [`Budget`] to the retry layer inside it.
///
/// With no retry layer inside, it counts each call itself: a response is healthy, an error is a
/// failure, and running out of the dependency's own deadline is a timeout.
///
/// ```
/// # use tower::{BoxError, ServiceBuilder, ServiceExt};
/// # use tower_steady_budget::{Budget, BudgetLayer};
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), BoxError> {
/// let budget = Budget::default();
/// let client = ServiceBuilder::new()
///     .layer(BudgetLayer::new(budget.clone()))
///     .service_fn(|n: u32| async move { Ok::<_, BoxError>(n + 1) });
///
/// assert_eq!(client.oneshot(1).await?, 2);
/// assert_eq!((budget.snapshot().calls, budget.totals().succeeded), (1, 1));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
pub struct BudgetLayer(Budget);

impl BudgetLayer {
    /// Every service that this layer makes shares `budget`.
    pub fn new(budget: Budget) -> Self {
        Self(budget)
    }

    /// The budget.
    pub fn budget(&self) -> &Budget {
        &self.0
    }
}

impl<S> Layer<S> for BudgetLayer {
    type Service = BudgetService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        BudgetService { inner, budget: Some(self.0.inner.clone()) }
    }
}

/// The service that [`BudgetLayer`] makes.
#[derive(Clone, Debug)]
pub struct BudgetService<S> {
    inner: S,
    /// `None` only while it is on offer.
    budget: Option<Arc<dyn RetryBudget>>,
}

impl<S> BudgetService<S> {
    /// The inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// Counts a call that was stopped before it reached the retry layer.
    #[doc(hidden)]
    #[cold]
    pub fn count_unsent(&self, report: &Report) {
        self.budget.iter().for_each(|budget| budget.record_end(report, false));
    }
}

impl<S, Request> Service<Request> for BudgetService<S>
where
    S: Service<Request, Error: Into<BoxError>>,
{
    type Response = S::Response;
    type Error = Error;
    type Future = ResponseFuture<S::Future>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx).map_err(Error::new)
    }

    #[inline(always)]
    fn call(&mut self, request: Request) -> Self::Future {
        if self.budget.as_ref().is_some_and(|budget| !budget.admit_call()) {
            // Callers above must not retry what the breaker refused.
            Child::begin().0.tell(|below| below.retrying += 1);
            self.count_unsent(&Report::new(Outcome::NotSent, 0, Some(Stop::BreakerOpen)));
            return ResponseFuture { future: None, untaken: None };
        }
        let offer = BudgetOffer::new(&mut self.budget);
        let (future, taken) = carry(self.inner.call(request), |_| offer.end());
        let (future, untaken) =
            carry(future, |_| (!taken).then(|| Untaken::new(self.budget.clone())));
        ResponseFuture { future: Some(future), untaken }
    }
}

pin_project! {
    /// The future of a [`BudgetService`].
    #[derive(Debug)]
    pub struct ResponseFuture<F> {
        // `None` if the breaker refused the call.
        #[pin]
        future: Option<F>,
        untaken: Option<Pooled<Untaken>>,
    }
}

impl<F, T, E> Future for ResponseFuture<F>
where
    F: Future<Output = Result<T, E>>,
    E: Into<BoxError>,
{
    type Output = Result<T, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let Some(future) = this.future.as_pin_mut() else {
            return Poll::Ready(Err(Error::not_sent(BreakerOpen, Stop::BreakerOpen)));
        };
        let (poll, ()) = carry(future.poll(cx), |poll| {
            let succeeded =
                if let Poll::Ready(result) = poll { Some(result.is_ok()) } else { None };
            if this.untaken.as_ref().is_some_and(|untaken| untaken.count(succeeded)) {
                *this.untaken = None;
            }
        });
        poll.map_err(Error::new)
    }
}

/// The cause of an [`Error`] when the circuit breaker kept a call from being sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the dependency is down and its circuit breaker is open")]
#[non_exhaustive]
pub struct BreakerOpen;
