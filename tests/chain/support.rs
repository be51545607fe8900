//! Services that call each other, on real sockets or on the paused clock.

use std::{
    convert::Infallible,
    mem,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Router,
    body::Body,
    extract::Request,
    response::{IntoResponse, Response},
};
use http::{Method, StatusCode};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::time::{Instant, sleep};
use tower::{
    Layer, ServiceExt, service_fn,
    util::{BoxCloneSyncService, MapResponse},
};
use tower_steady::{Backoff, Context, Error, InboundLayer, Policy, Stack};
pub(crate) use tower_steady_tests::ms;

pub(crate) const LIMIT: Duration = Duration::from_secs(30);
pub(crate) const WINDOW: Duration = Duration::from_secs(3600);

pub(crate) fn inbound() -> InboundLayer {
    InboundLayer::new(LIMIT)
}

/// An internal dependency, with waits short enough for a real clock.
pub(crate) fn policy(name: &str) -> Policy {
    Policy::new(name).internal().backoff(Backoff { base: ms(1), ..Backoff::default() }).seeded(1)
}

pub(crate) fn request(method: Method, headers: &[(&str, &str)]) -> Request {
    let start = Request::builder().method(method);
    let request =
        headers.iter().fold(start, |request, (name, value)| request.header(*name, *value));
    request.body(Body::empty()).unwrap()
}

pub(crate) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name).map(|value| value.to_str().unwrap())
}

/// The time that the running handler has.
pub(crate) fn time_left() -> Duration {
    Context::current().deadline().unwrap() - Instant::now()
}

/// A stack and the way to its dependency.
#[derive(Clone)]
pub(crate) struct Dependency {
    pub(crate) stack: Stack,
    service: BoxCloneSyncService<Request, Response, Error>,
}

impl Dependency {
    /// Over a socket.
    pub(crate) fn at(policy: Policy, origin: String) -> Self {
        let stack = policy.build().unwrap();
        let service = stack
            .layer(Client::builder(TokioExecutor::new()).build_http())
            .map_request(move |mut request: Request| {
                *request.uri_mut() = format!("{origin}{}", request.uri()).parse().unwrap();
                request
            })
            .map_response(IntoResponse::into_response);
        Self { stack, service: BoxCloneSyncService::new(service) }
    }

    /// Without a socket, for the paused clock.
    pub(crate) fn on(policy: Policy, server: Router) -> Self {
        Self::far(policy, server, Duration::ZERO)
    }

    /// As over a socket, no context or extension crosses, and each way takes `latency`.
    pub(crate) fn far(policy: Policy, server: Router, latency: Duration) -> Self {
        let wire = service_fn(move |mut request: Request<_>| {
            let server = server.clone();
            Context::detached().scope(async move {
                request.extensions_mut().clear();
                sleep(latency).await;
                let mut response = server.oneshot(request).await?;
                response.extensions_mut().clear();
                sleep(latency).await;
                Ok::<_, Infallible>(response)
            })
        });
        let stack = policy.build().unwrap();
        let service = MapResponse::new(stack.layer(wire), IntoResponse::into_response);
        Self { stack, service: BoxCloneSyncService::new(service) }
    }

    pub(crate) fn send(
        &self,
        request: Request,
    ) -> impl Future<Output = Result<Response, Error>> + use<> {
        self.service.clone().oneshot(request)
    }

    pub(crate) fn call(
        &self,
        method: Method,
    ) -> impl Future<Output = Result<Response, Error>> + use<> {
        self.send(request(method, &[]))
    }

    /// Calls, and gives the status that a handler would answer with.
    pub(crate) async fn status(self, method: Method) -> StatusCode {
        match self.call(method).await {
            Ok(response) => response.status(),
            Err(error) if error.is_timeout() => StatusCode::GATEWAY_TIMEOUT,
            Err(_) => StatusCode::BAD_GATEWAY,
        }
    }

    /// A service, with no inbound layer yet, that makes one such call for each request.
    pub(crate) fn relay(self) -> Router {
        Router::new().fallback(move |method| self.status(method))
    }
}

/// What handlers have noted.
pub(crate) struct Log<T>(Arc<Mutex<Vec<T>>>);

impl<T> Log<T> {
    pub(crate) fn new() -> Self {
        Self(Arc::default())
    }

    pub(crate) fn push(&self, entry: T) {
        self.0.lock().unwrap().push(entry);
    }

    pub(crate) fn take(&self) -> Vec<T> {
        mem::take(&mut self.0.lock().unwrap())
    }
}

impl<T> Clone for Log<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
