//! Forwarding a caller's request through a dependency's stack.

mod body;
mod expect;
mod failure;
pub(crate) mod forwarded;
mod future;
mod proxied;
mod request;
mod upgrade;

use std::{
    convert::Infallible,
    fmt,
    net::IpAddr,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use http::{HeaderMap, HeaderName, Request, Response, Uri, header::TRANSFER_ENCODING};
use smallvec::SmallVec;
use tower_layer::Layer;
use tower_service::Service;
use tower_steady_core::{BoxError, ConfigError, Error, Stop};
use tower_steady_wire::headers;

pub use self::{
    body::ProxyBody, expect::await_continue, forwarded::Caller, future::ProxyFuture,
    proxied::Proxied,
};
use self::{
    failure::{CallerSafety, UnsupportedCoding},
    request::Upstream,
    upgrade::Upgrade,
};

/// Makes a dependency's stack a streaming reverse proxy, which never returns an error.
///
/// - Hop-by-hop headers are removed both ways. So are the caller's timeout and attempt headers,
///   which the stack writes afresh for an internal dependency.
/// - `X-Forwarded-For`, `-Host`, `-Proto` and `Via` name the [`Caller`]. Its own claims are
///   removed unless it is [trusted](Self::trust).
/// - On hyper, upgrades such as WebSocket are passed on. For `Expect`, see [`await_continue`].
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
#[derive(Clone)]
pub struct ProxyLayer(Arc<Settings>);

#[derive(Clone)]
struct Settings {
    upstream: Option<Upstream>,
    trusts: Arc<dyn Fn(IpAddr) -> bool + Send + Sync>,
    removes_host: bool,
    keep_host: bool,
    forwarded_headers: bool,
    tunnel_timeout: Duration,
}

impl Default for ProxyLayer {
    fn default() -> Self {
        Self(Arc::new(Settings {
            upstream: None,
            trusts: Arc::new(|_| false),
            removes_host: false,
            keep_host: false,
            forwarded_headers: true,
            tunnel_timeout: Duration::from_secs(3600),
        }))
    }
}

impl ProxyLayer {
    /// Sends every request to `url`, with its path and query unchanged and `Host` replaced. The
    /// default layer leaves the address to the service inside.
    ///
    /// # Errors
    ///
    /// If `url` is anything more or less than a scheme, a host and perhaps a port.
    pub fn to(url: &Uri) -> Result<Self, ConfigError> {
        let upstream = Upstream::new(url)?;
        Ok(Self::default().with(|settings| settings.upstream = Some(upstream)))
    }

    /// For a stack that chooses among endpoints. The caller's `Host` is removed, so that each
    /// attempt names its own endpoint.
    pub fn to_endpoints() -> Self {
        Self::default().with(|settings| settings.removes_host = true)
    }

    /// Believes the `X-Forwarded-*`, `Forwarded` and `X-Real-IP` headers of each [`Caller`] whose
    /// address `trusts` accepts, such as your load balancer. None is believed unless set.
    ///
    /// ```
    /// let layer = tower_steady_server::ProxyLayer::default().trust(|address| address.is_loopback());
    /// ```
    pub fn trust(self, trusts: impl Fn(IpAddr) -> bool + Send + Sync + 'static) -> Self {
        self.with(|settings| settings.trusts = Arc::new(trusts))
    }

    /// Sends the host that the caller asked for as `Host`. The transport must not raise such a
    /// request to HTTP/2, where the host is the URL's. So gRPC calls do not keep theirs.
    pub fn keep_host(self) -> Self {
        self.with(|settings| settings.keep_host = true)
    }

    /// Sends no `X-Forwarded-*`, `Via` or the like, even from a trusted caller. It is for a third party
    /// that should not learn your addresses.
    pub fn without_forwarded_headers(self) -> Self {
        self.with(|settings| settings.forwarded_headers = false)
    }

    /// How long an upgraded connection may be silent both ways: an hour unless set.
    pub fn tunnel_timeout(self, timeout: Duration) -> Self {
        self.with(|settings| settings.tunnel_timeout = timeout)
    }

    fn with(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }
}

impl fmt::Debug for ProxyLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProxyLayer").field("upstream", &self.0.upstream).finish_non_exhaustive()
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
        let (settings, grpc) = (&*self.layer.0, headers::is_grpc(request.headers()));
        let unsent = self.ready_error.take().or_else(|| {
            has_other_coding(request.headers())
                .then(|| Error::not_sent(UnsupportedCoding, Stop::NotRetryable))
        });
        let upgrade = Upgrade::take(&mut request, settings.tunnel_timeout);
        request::prepare(&mut request, settings, grpc);
        if let Some(upgrade) = &upgrade {
            upgrade.offer(request.headers_mut());
        }
        let keyed = headers::has(request.headers(), &headers::IDEMPOTENCY_KEY);
        let caller = CallerSafety { idempotent: request.method().is_idempotent(), keyed };
        let inner = unsent.is_none().then(|| self.inner.call(request));
        ProxyFuture { inner, unsent, upgrade, grpc, caller }
    }
}

impl<S: Clone> Clone for ProxyService<S> {
    fn clone(&self) -> Self {
        self.layer.layer(self.inner.clone())
    }
}

/// Whether the body has a transfer coding that hyper does not undo. Without its header, which is
/// hop-by-hop, the next hop would take the coded bytes for the content.
fn has_other_coding(fields: &HeaderMap) -> bool {
    let mut lines = fields.get_all(TRANSFER_ENCODING).into_iter();
    lines.any(|line| !line.as_bytes().eq_ignore_ascii_case(b"chunked"))
}

/// Removes the fields that `unwanted` picks, and those that describe only one connection.
fn strip(fields: &mut HeaderMap, unwanted: impl Fn(&HeaderName) -> bool) {
    let is_hop_by_hop = headers::hop_by_hop(fields);
    let names = fields.keys().filter(|name| is_hop_by_hop(name) || unwanted(name));
    for name in names.cloned().collect::<SmallVec<[_; 4]>>() {
        fields.remove(name);
    }
}
