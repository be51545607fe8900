use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_service::Service;
use tower_steady_core::{
    BoxError, Error, Stop,
    budget::RetryBudget,
    internal::{CallScope, CallSettings, Timing},
};

use crate::{budget::Budget, unretried::UnretriedCall};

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
pub struct BudgetLayer<B = Budget> {
    budget: B,
    shared: Arc<dyn RetryBudget>,
}

impl<B: Clone + Into<Arc<dyn RetryBudget>>> BudgetLayer<B> {
    /// Every service that this layer makes shares `budget`, which is a [`Budget`] or an
    /// `Arc<dyn RetryBudget>` of your own.
    pub fn new(budget: B) -> Self {
        Self { shared: budget.clone().into(), budget }
    }

    /// The budget.
    pub fn budget(&self) -> &B {
        &self.budget
    }
}

impl Default for BudgetLayer {
    fn default() -> Self {
        Self::new(Budget::default())
    }
}

impl<S, B> Layer<S> for BudgetLayer<B> {
    type Service = BudgetService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        BudgetService { inner, budget: self.shared.clone() }
    }
}

/// The service that [`BudgetLayer`] makes.
#[derive(Clone, Debug)]
pub struct BudgetService<S> {
    inner: S,
    budget: Arc<dyn RetryBudget>,
}

impl<S> BudgetService<S> {
    /// The inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    #[cold]
    fn refuse(&self, refusal: Error) -> Error {
        let stop = refusal.report().stop.unwrap_or(Stop::Budget);
        let report = Timing::unsent_report(CallSettings::provided_timing().as_ref(), stop);
        self.budget.call_ended(&report, None, false);
        CallScope::current().record_refused_call(&report);
        refusal.with_report(report)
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

    #[inline]
    fn call(&mut self, request: Request) -> Self::Future {
        let permit = match self.budget.admit_call() {
            Ok(permit) => permit,
            Err(refusal) => {
                let refusal = Some(self.refuse(refusal));
                return ResponseFuture { inner: None, refusal, unretried: None };
            }
        };
        let budget = Some((self.budget.clone(), Some(permit)));
        let (inner, untaken) =
            CallSettings::provide(|it| &mut it.budget, budget, || self.inner.call(request));
        let unretried = untaken.map(|(budget, permit)| UnretriedCall::new(budget, permit));
        ResponseFuture { inner: Some(inner), refusal: None, unretried }
    }
}

pin_project! {
    /// The future of a [`BudgetService`].
    #[derive(Debug)]
    pub struct ResponseFuture<F> {
        // `None` if the budget refused the call.
        #[pin]
        inner: Option<F>,
        refusal: Option<Error>,
        unretried: Option<UnretriedCall>,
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
        let Some(inner) = this.inner.as_pin_mut() else {
            return Poll::Ready(Err(this.refusal.take().expect("polled after completion")));
        };
        let result = ready!(inner.poll(cx)).map_err(Error::new);
        match (this.unretried, &result) {
            (Some(call), Ok(_)) => call.succeeded(),
            (Some(call), Err(error)) => call.failed(error),
            (None, _) => {}
        }
        Poll::Ready(result)
    }
}
