use std::{
    future::poll_fn,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{Request, Response};
use tower::{Layer, Service, ServiceExt, util::Ready};
use tower_steady_budget::{Budget, BudgetLayer, BudgetService};
use tower_steady_core::{
    BoxError, Error,
    layer::{Deadline, Moment, carry},
};
use tower_steady_deadline::{DeadlineLayer, DeadlineService, ResponseFuture};
use tower_steady_http::{Body, Buffered, Http, Prepared, Timed, Unpack};
use tower_steady_idempotency::{IdempotencyKeyLayer, IdempotencyKeyService};
use tower_steady_retry::{RetryLayer, RetryService};

/// The four layers, with the adapters of the deadline, the key and retries.
pub(crate) type Layers<C, K, P> =
    (DeadlineLayer<C>, IdempotencyKeyLayer<K>, BudgetLayer, RetryLayer<P>);

type Services<S, C, K, P> =
    DeadlineService<IdempotencyKeyService<BudgetService<RetryService<S, P>>, K>, C>;

/// Calls services that are ready. The budget counts a call that is refused before it sees it.
#[inline(always)]
pub(crate) fn call<S, C, K, P, Req, F>(
    services: &mut Services<S, C, K, P>,
    request: Req,
) -> ResponseFuture<F, C>
where
    Services<S, C, K, P>: Service<Req, Future = ResponseFuture<F, C>>,
{
    let count = |future: &ResponseFuture<F, C>, services: &Services<S, C, K, P>| {
        future.unsent().inspect(|report| services.get_ref().get_ref().count_unsent(report));
    };
    carry(services.call(request), |future| count(future, services)).0
}

/// The transport `S` inside a [`Stack`]: a `Service` for requests with any body. Clones are cheap,
/// and share one budget.
#[derive(Clone, Debug)]
pub struct Steady<S> {
    services: Services<S, Unpack, Unpack, Http>,
    by_host: bool,
}

impl<S> Steady<S> {
    /// Makes one call on a clone of the service, which suits a client in shared state.
    pub fn send<B, R>(
        &self,
        request: Request<B>,
    ) -> impl Future<Output = Result<Response<R>, Error>> + Send + use<S, B, R>
    where
        Self:
            Service<Request<B>, Response = Response<R>, Error = Error, Future: Send> + Clone + Send,
        B: Send,
    {
        let (limit, mut service) = (self.http().limit(&request), self.clone());
        async move {
            // `poll_ready` is not shown the request, so the request's own limit is put in scope.
            let inherited = Deadline::inherited;
            let own = limit.map(|limit| Deadline::total(Moment::now(), limit).soonest(inherited()));
            poll_fn(|cx| Deadline::scope(own.or_else(inherited), || service.poll_ready(cx)))
                .await?;
            service.call(request).await
        }
    }

    fn http(&self) -> &Http {
        self.services.get_ref().get_ref().get_ref().protocol()
    }

    /// As [`ServiceExt::ready`], which could not tell what body the request will have.
    pub fn ready(&mut self) -> Ready<'_, Self, Request<Body>>
    where
        Self: Service<Request<Body>>,
    {
        ServiceExt::ready(self)
    }
}

impl<S, B, R> Service<Request<B>> for Steady<S>
where
    S: Service<Request<Body>, Response = Response<R>, Error: Into<BoxError>> + Clone,
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    R: http_body::Body<Data = Bytes, Error: Into<BoxError>>,
{
    type Response = Response<ResponseBody<R>>;
    type Error = Error;
    type Future = <Services<S, Unpack, Unpack, Http> as Service<Prepared>>::Future;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Service::<Prepared>::poll_ready(&mut self.services, cx)
    }

    #[inline(always)]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let request = self.http().prepare(request, self.by_host);
        call(&mut self.services, request)
    }
}

/// A response's body as a [`Steady`] service gives it, where the transport's is `B`.
pub type ResponseBody<B> = Timed<Buffered<B>>;

/// One dependency's four layers, as one. Its clones, and all the services that it makes, share
/// one budget.
///
/// It takes requests with any body, and gives the transport an [`http::Body`](crate::http::Body).
/// Put signing and authentication between it and the transport, so that they run for each attempt,
/// and anything that follows redirects outside it.
#[derive(Clone, Debug)]
pub struct Stack {
    pub(crate) layers: Layers<Unpack, Unpack, Http>,
    /// Whether it stands for many hosts, whose child keys must differ.
    pub(crate) by_host: bool,
}

impl Stack {
    /// The dependency's budget, with its health and its dial.
    pub fn budget(&self) -> &Budget {
        self.layers.2.budget()
    }

    #[cfg(feature = "settings")]
    pub(crate) fn for_host(&self, budget: Budget) -> Self {
        let (deadline, key, _, retry) = self.layers.clone();
        Self { layers: (deadline, key, BudgetLayer::new(budget), retry), by_host: true }
    }
}

impl<S: Clone> Layer<S> for Stack {
    type Service = Steady<S>;

    fn layer(&self, transport: S) -> Steady<S> {
        Steady { services: self.layers.layer(transport), by_host: self.by_host }
    }
}

#[cfg(test)]
mod tests {
    use tower::service_fn;

    use super::*;
    use crate::Policy;

    #[tokio::test]
    async fn a_stack_over_boxed_errors_can_be_used_in_a_spawned_task() {
        let transport = service_fn(async |_| Ok::<_, BoxError>(Response::new(String::new())));
        let mut client = Policy::new("any").build().unwrap().layer(transport);
        let ready = client.ready().await.unwrap().call(Request::new(String::new())).await;
        let spawned = tokio::spawn(async move { client.send(Request::new(Body::empty())).await });

        assert!(ready.is_ok() && spawned.await.unwrap().is_ok());
    }
}
