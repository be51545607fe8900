//! Forwarding a caller's request through a dependency's stack.

mod body;
mod failure;
mod future;
mod request;

use std::{
    convert::Infallible,
    task::{Context, Poll, ready},
};

use http::{Request, Response, Uri};
use tower_layer::Layer;
use tower_service::Service;
use tower_steady_core::{BoxError, ConfigError, Error, Stop};
use tower_steady_http::headers;

pub use self::{body::ProxyBody, future::ProxyFuture};
use self::{failure::CallerSafety, request::Upstream};

/// Makes a dependency's stack a streaming reverse proxy, which never returns an error.
///
/// - Hop-by-hop headers are removed both ways. So are the caller's timeout and attempt headers,
///   which the stack writes afresh for an internal dependency.
/// - The last real response is passed on. With none, the answer is 502, or 504 on a timeout; a
///   gRPC caller gets `UNAVAILABLE` or `DEADLINE_EXCEEDED`.
/// - A failure carries `request-outcome` for all its attempts, the key if that outcome is
///   unknown, and `should-retry: false` once retries were spent or refused, or if the caller's own
///   retry could apply twice. A gRPC failure carries them beside its status.
///
/// gRPC requests go on as HTTP/2 and others as HTTP/1.1, which a transport may raise. To honour a
/// caller's timeout, put [`InboundLayer::only_when_asked`](crate::InboundLayer::only_when_asked)
/// outside. Use it only for a pure proxy: its outcome describes the whole request, so it must
/// not follow work of your own.
///
/// ```
/// use std::io::{Error, ErrorKind};
/// use http::{Request, Response};
/// use tower::{ServiceBuilder, ServiceExt};
/// use tower_steady_http::Http;
/// use tower_steady_server::ProxyLayer;
/// use tower_steady_retry::RetryLayer;
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
/// let proxy = ServiceBuilder::new()
///     .layer(ProxyLayer::to(&"http://127.0.0.1:7001".parse()?)?)
///     .layer(RetryLayer::new(Http::default()))
///     .service_fn(async |_| Err::<Response<String>, _>(Error::from(ErrorKind::ConnectionReset)));
///
/// let response = proxy.oneshot(Request::post("/v1/charges").body(String::new())?).await?;
/// assert_eq!(response.status(), 502);
/// assert_eq!(response.headers()["request-outcome"], "unknown");
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
pub struct ProxyLayer {
    upstream: Option<Upstream>,
}

impl ProxyLayer {
    /// Sends every request to `url`, with its path and query unchanged and `Host` replaced. The
    /// default layer leaves the address to the service inside.
    ///
    /// # Errors
    ///
    /// If `url` is anything more or less than a scheme, a host and perhaps a port.
    pub fn to(url: &Uri) -> Result<Self, ConfigError> {
        Ok(Self { upstream: Some(Upstream::new(url)?) })
    }
}

impl<S> Layer<S> for ProxyLayer {
    type Service = ProxyService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        ProxyService { inner, layer: self.clone(), ready_error: None }
    }
}

/// The service that a [`ProxyLayer`] makes.
#[derive(Debug)]
pub struct ProxyService<S> {
    inner: S,
    layer: ProxyLayer,
    /// An error from `poll_ready`, which the next call turns into a response.
    ready_error: Option<Error>,
}

impl<S, B, R> Service<Request<B>> for ProxyService<S>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>>,
    B: http_body::Body,
{
    type Response = Response<ProxyBody<R>>;
    type Error = Infallible;
    type Future = ProxyFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        if self.ready_error.is_none() {
            let error = ready!(self.inner.poll_ready(cx)).err();
            self.ready_error = error.map(|error| Error::not_sent(error, Stop::NotRetryable));
        }
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let (grpc, ready_error) = (headers::is_grpc(request.headers()), self.ready_error.take());
        request::prepare(&mut request, self.layer.upstream.as_ref(), grpc);
        let keyed = headers::has(request.headers(), &headers::IDEMPOTENCY_KEY);
        let caller = CallerSafety { idempotent: request.method().is_idempotent(), keyed };
        let inner = ready_error.is_none().then(|| self.inner.call(request));
        ProxyFuture { inner, ready_error, grpc, caller }
    }
}

impl<S: Clone> Clone for ProxyService<S> {
    fn clone(&self) -> Self {
        self.layer.layer(self.inner.clone())
    }
}

/// Marks a proxy's response. Its `request-outcome` describes the whole request, and not a child's.
#[derive(Clone, Copy)]
pub(crate) struct Proxied;

/// Removes the fields that `unwanted` picks, and those that describe only one connection.
fn strip(fields: &mut http::HeaderMap, unwanted: impl Fn(&http::HeaderName) -> bool) {
    let is_hop_by_hop = headers::hop_by_hop(fields);
    let names = fields.keys().filter(|name| is_hop_by_hop(name) || unwanted(name));
    for name in names.cloned().collect::<Vec<_>>() {
        fields.remove(name);
    }
}
