use std::{
    io,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use tower::{BoxError, Layer, Service, service_fn};

use crate::{Fault, FaultLayer, Injected, Reply, Seen};

/// Stands in for an HTTP client and its server, with no socket, so it runs on tokio's paused clock.
///
/// It reads each request whole and plays the next fault on it. One that passes gets an empty 200,
/// and a broken exchange is a reset connection. Clones share one script.
///
/// ```
/// # use {http::Request, tower::{BoxError, ServiceExt}, tower_steady_test::{Fault, Mock}};
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), BoxError> {
/// let server = Mock::new([Fault::status(503)]);
/// let get = || server.clone().oneshot(Request::new(String::new()));
///
/// assert_eq!(get().await?.status(), 503);
/// assert_eq!(get().await?.status(), 200);
/// assert_eq!(server.seen().len(), 2);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Mock(FaultLayer<Request<Bytes>>);

impl Mock {
    /// Applies `faults` in order, one to each request.
    pub fn new(faults: impl IntoIterator<Item = Fault, IntoIter: Send + 'static>) -> Self {
        Self(FaultLayer::new(faults))
    }

    /// Every request so far, oldest first.
    pub fn seen(&self) -> Vec<Seen> {
        self.0.seen()
    }
}

impl<B> Service<Request<B>> for Mock
where
    B: http_body::Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Full<Bytes>>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let mut server = self.0.layer(service_fn(async |_| Ok::<_, io::Error>(Reply::new(200))));
        Box::pin(async move {
            let (head, body) = request.into_parts();
            let body = body.collect().await.map_err(Into::into)?.to_bytes();
            let reply =
                server.call(Request::from_parts(head, body)).await.or_else(|error| match error
                    .downcast_ref()
                {
                    Some(Injected(Fault::Answer(reply) | Fault::ReplaceReply(reply))) => {
                        Ok(reply.clone())
                    }
                    _ => Err(io::Error::from(io::ErrorKind::ConnectionReset)),
                })?;
            Ok(Response::<Bytes>::from(reply).map(Full::new))
        })
    }
}
