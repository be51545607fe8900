use tower_layer::Layer;
use tower_steady_budget::{Budget, BudgetLayer, BudgetService};
use tower_steady_deadline::{DeadlineLayer, DeadlineService};
use tower_steady_http::{Buffered, Http, Timed};
use tower_steady_idempotency::{IdempotencyKeyLayer, IdempotencyKeyService};
use tower_steady_retry::{RetryLayer, RetryService};

/// The transport `S` inside a [`Stack`].
pub type Steady<S> =
    DeadlineService<IdempotencyKeyService<BudgetService<RetryService<S, Http>>, Http>, Http>;

/// A response's body as a [`Steady`] service gives it, where the transport's is `B`.
pub type ResponseBody<B> = Timed<Buffered<B>>;

/// One dependency's four layers, as one. Its clones, and all the services that it makes, share
/// one budget.
///
/// It takes requests with any body, and gives the transport an [`http::Body`](crate::http::Body).
/// Put signing and authentication between it and the transport, so that they run for each attempt.
#[derive(Clone, Debug)]
pub struct Stack {
    pub(crate) deadline: DeadlineLayer<Http>,
    pub(crate) key: IdempotencyKeyLayer<Http>,
    pub(crate) budget: Budget,
    pub(crate) retry: RetryLayer<Http>,
}

impl Stack {
    /// The dependency's budget, with its health and its dial.
    pub fn budget(&self) -> &Budget {
        &self.budget
    }
}

impl<S> Layer<S> for Stack {
    type Service = Steady<S>;

    fn layer(&self, transport: S) -> Steady<S> {
        (&self.deadline, &self.key, BudgetLayer::new(self.budget.clone()), &self.retry)
            .layer(transport)
    }
}
