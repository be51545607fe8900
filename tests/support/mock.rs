//! A transport with no socket, for tests on the paused clock.

use std::{
    task::{Context, Poll},
    time::Duration,
};

use futures_util::future::BoxFuture;
use http::{Request, Response, request::Builder};
use tokio::time::{Instant, sleep};
use tower::{Layer, Service, ServiceExt};
use tower_steady::{BoxError, Error, Policy, http::Body};
use tower_steady_test::{Fault, Seen};

use crate::client::{ended, usual_body};

/// Reads each request whole and plays a fault on it. One that passes gets a 200.
#[derive(Clone)]
pub struct Mock {
    server: tower_steady_test::Mock,
    latency: Duration,
    start: Instant,
}

impl Mock {
    pub fn new(faults: impl IntoIterator<Item = Fault, IntoIter: Send + 'static>) -> Self {
        Self {
            server: tower_steady_test::Mock::new(faults),
            latency: Duration::ZERO,
            start: Instant::now(),
        }
    }

    pub fn with_latency(self, latency: Duration) -> Self {
        Self { latency, ..self }
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.server.seen()
    }

    /// The millisecond at which each attempt arrived.
    pub fn arrivals(&self) -> Vec<u128> {
        self.seen().iter().map(|seen| (seen.at - self.start).as_millis()).collect()
    }

    /// Makes a call, and tells how it [`ended`].
    pub async fn story(&self, policy: Policy, head: Builder) -> String {
        let body = usual_body(&head);
        ended(&send(policy, self.clone(), head, body).await)
    }

    /// The milliseconds since the mock was made.
    pub fn now(&self) -> u128 {
        self.start.elapsed().as_millis()
    }
}

impl Service<Request<Body>> for Mock {
    type Response = Response<Body>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Response<Body>, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let (reply, latency) = (self.server.call(request), self.latency);
        Box::pin(async move {
            let result = reply.await;
            if !latency.is_zero() {
                sleep(latency).await;
            }
            Ok(result?.map(Body::new))
        })
    }
}

/// Makes one call through a new stack over `transport`.
pub async fn send<S>(
    policy: Policy,
    transport: S,
    head: Builder,
    body: Body,
) -> Result<Response<Body>, Error>
where
    S: Service<Request<Body>, Response = Response<Body>, Error = BoxError> + Clone,
{
    let service = policy.build().unwrap().layer(transport);
    Ok(service.oneshot(head.body(body).unwrap()).await?.map(Body::new))
}
