use std::{
    pin::Pin,
    task::{Context, Poll},
};

use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_service::Service;
use tower_steady_core::{
    BoxError, Error, Outcome, Report, Stop,
    layer::{
        Child, Deadline, Loan, Moment, RetryBudget, Shared, Signal,
        handoff::{self, Watch},
    },
};

use crate::Budget;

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
#[derive(Clone, Debug)]
pub struct BudgetLayer {
    budget: Shared<dyn RetryBudget>,
}

impl Default for BudgetLayer {
    fn default() -> Self {
        Self::new(Budget::default())
    }
}

impl BudgetLayer {
    /// Every service that this layer makes shares `budget`.
    pub fn new(budget: Budget) -> Self {
        Self { budget: Shared::new(budget.inner) }
    }
}

impl<S> Layer<S> for BudgetLayer {
    type Service = BudgetService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        BudgetService { inner, budget: self.budget.clone() }
    }
}

/// The service that [`BudgetLayer`] makes.
#[derive(Clone, Debug)]
pub struct BudgetService<S> {
    inner: S,
    budget: Shared<dyn RetryBudget>,
}

impl<S> BudgetService<S> {
    /// The inner service.
    pub fn into_inner(self) -> S {
        self.inner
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
        if !self.budget.admit_call() {
            // Callers above must not retry what the breaker refused.
            Child::begin().0.tell(|below| below.retrying += 1);
            self.budget
                .record_end(&Report::new(Outcome::NotSent, 0, Some(Stop::BreakerOpen)), false);
            return ResponseFuture { future: None, untaken: None };
        }
        let offer = Loan::new(Some(self.budget.lend()));
        let future = Some(self.inner.call(request));
        let unwatched = || Watch { now: Moment::now(), own_deadline: false };
        let untaken =
            offer.end().map(|budget| (budget, handoff::watch().unwrap_or_else(unwatched)));
        ResponseFuture { future, untaken }
    }
}

pin_project! {
    /// The future of a [`BudgetService`].
    #[derive(Debug)]
    pub struct ResponseFuture<F> {
        // `None` if the breaker refused the call.
        #[pin]
        future: Option<F>,
        // The budget and the call's start, if no retry layer is there to count the call.
        untaken: Option<(Shared<dyn RetryBudget>, Watch)>,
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
        let poll = future.poll(cx);
        if let Some((budget, watch)) = this.untaken {
            let (signal, stop) = match poll {
                Poll::Ready(Ok(_)) => (Signal::Healthy, None),
                Poll::Ready(Err(_)) => (Signal::Failed, Some(Stop::NotRetryable)),
                Poll::Pending if !Deadline::has_expired() => return Poll::Pending,
                Poll::Pending if watch.own_deadline => (Signal::Overloaded, Some(Stop::Deadline)),
                Poll::Pending => (Signal::Neutral, Some(Stop::Deadline)),
            };
            let outcome = stop.map_or(Outcome::Succeeded, |_| Outcome::Unknown { key: None });
            budget.record_call(watch.now, signal);
            budget.record_end(&Report::new(outcome, 1, stop), false);
            *this.untaken = None;
        }
        poll.map_err(Error::new)
    }
}

/// The cause of an [`Error`] when the circuit breaker kept a call from being sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the dependency is down and its circuit breaker is open")]
#[non_exhaustive]
pub struct BreakerOpen;
