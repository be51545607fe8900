//! The server's side of a chain of services.

mod body;
mod future;
mod parse;
mod shed;
mod trace;

use std::{
    fmt::Debug,
    sync::Arc,
    task::{self, Poll},
    time::Duration,
};

use http::{HeaderName, Request, Response, request::Parts};
use tower_layer::Layer;
use tower_service::Service;
use tower_steady_core::{Context, internal::CallScope};
use tower_steady_wire::{
    Problem,
    headers::{self, IDEMPOTENCY_KEY},
};

use self::shed::LoadShedder;
pub(crate) use self::shed::Permit;
pub use self::{body::InboundBody, future::InboundFuture};

use crate::Scope;

/// Carries a caller's deadline and key through a handler to the calls that it makes, on an axum,
/// hyper or tonic server.
///
/// - The caller's timeout is clamped to the server's own, and work that has already expired is
///   refused unstarted. When time runs out before the response's head, the handler is dropped and
///   the answer is 504, or gRPC's `DEADLINE_EXCEEDED`.
/// - Outbound calls through a tower-steady stack inherit that deadline, and with a
///   [`scope`](Self::scope) derive their keys from the caller's.
/// - A failure tells callers above not to retry if its outbound retries were spent or refused, or
///   if a rerun would repeat one of its writes. After any such write, its outcome is `unknown`.
/// - A handler's error becomes a 500 with those marks once one of its calls has failed or written,
///   or if it holds a child's `REFUSED_STREAM`, which hyper would send as the handler's own.
///
/// ```
/// use std::time::Duration;
/// use http::{Request, Response};
/// use tower::{Layer, ServiceExt, service_fn};
/// use tower_steady_core::{Context, internal::CallScope};
/// use tower_steady_server::InboundLayer;
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), http::Error> {
/// let handler = service_fn(async |_| {
///     let left = Context::current().deadline().unwrap() - tokio::time::Instant::now();
///     assert_eq!(left, Duration::from_millis(200));
///     Response::builder().body(String::new())
/// });
/// let server = InboundLayer::new(Duration::from_secs(30)).layer(handler);
/// server.oneshot(Request::get("/").header("request-timeout-ms", 200).body(())?).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct InboundLayer {
    max: Duration,
    default_timeout: Option<Duration>,
    scope: Option<Scope>,
    key_header: HeaderName,
    load: Option<Arc<LoadShedder>>,
}

/// Marks a request that a dedupe layer is running, so that the caller's deadline does not apply.
#[derive(Clone, Copy)]
pub(crate) struct InsideDedupe;

/// Why a request is not started, and the detail for its caller.
type Refusal = (Problem, String);

impl InboundLayer {
    /// Gives each request what its caller asks for, up to `max`; and `max` if it does not ask.
    pub fn new(max: Duration) -> Self {
        Self {
            max,
            default_timeout: Some(max),
            scope: None,
            key_header: IDEMPOTENCY_KEY,
            load: None,
        }
    }

    /// Gives no deadline to a request that asks for none. This suits a proxy, where each
    /// dependency's stack has its own limits and long transfers must live on.
    pub fn only_when_asked(self) -> Self {
        Self { default_timeout: None, ..self }
    }

    /// Derives outbound keys from the tenant that `scope` finds and the caller's key. A dedupe
    /// layer does this by itself. With neither, outbound keys are random.
    pub fn scope(self, scope: Scope) -> Self {
        Self { scope: Some(scope), ..self }
    }

    /// The header that holds the caller's key: `idempotency-key` unless set.
    pub fn key_header(self, key_header: HeaderName) -> Self {
        Self { key_header, ..self }
    }

    /// Sheds requests while `limit` are being handled, and retries from three quarters of that.
    /// What is shed gets a 503 that says it was not run and must not be retried. A request
    /// counts until its response's body ends, and a keyed handler even after its caller has left.
    pub fn shed_above(self, limit: usize) -> Self {
        Self { load: Some(Arc::new(LoadShedder::new(limit))), ..self }
    }

    fn admit(&self, head: &mut Parts) -> Result<(Context, Option<Arc<Permit>>), Refusal> {
        let requested =
            parse::timeout(&head.headers).map_err(|detail| (Problem::MalformedTimeout, detail))?;
        let timeout = requested.map(|timeout| timeout.min(self.max)).or(self.default_timeout);
        if timeout == Some(Duration::ZERO) {
            return Err((Problem::DeadlineExceeded, "The deadline had passed on arrival.".into()));
        }
        let overloaded = || (Problem::Overloaded, "The server is shedding load.".into());
        let permit = self.load.as_ref().map(|load| {
            load.enter(|| parse::earlier_attempts(&head.headers) > 0).ok_or_else(overloaded)
        });
        let permit = permit.transpose()?.map(Arc::new);
        if let Some(permit) = &permit {
            // Weak, since a handler may keep its request's extensions long after it has replied.
            head.extensions.insert(Arc::downgrade(permit));
        }

        let mut context = Context::current();
        if let Some(timeout) = timeout.filter(|_| head.extensions.get::<InsideDedupe>().is_none()) {
            context = context.with_deadline(timeout);
        }
        if let Some(tenant) = self.scope.as_ref().and_then(|scope| scope.tenant(head)) {
            let key = headers::read_key(&head.headers, &self.key_header);
            if let Some(key) =
                key.map_err(|malformed| (Problem::MalformedKey, malformed.to_string()))?
            {
                context = context.with_keys(&tenant, &key);
            }
        }
        Ok((context, permit))
    }
}

impl<S> Layer<S> for InboundLayer {
    type Service = InboundService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        InboundService { inner, layer: self.clone() }
    }
}

/// The service that an [`InboundLayer`] makes.
#[derive(Clone, Debug)]
pub struct InboundService<S> {
    inner: S,
    layer: InboundLayer,
}

impl<S, B, R> Service<Request<B>> for InboundService<S>
where
    S: Service<Request<B>, Response = Response<R>, Error: Debug>,
{
    type Response = Response<InboundBody<R>>;
    type Error = S::Error;
    type Future = InboundFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    #[inline]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (mut head, body) = request.into_parts();
        let grpc = headers::is_grpc(&head.headers);
        let span = trace::request(&head, grpc, &self.layer.key_header);
        match self.layer.admit(&mut head) {
            Ok((context, permit)) => {
                let mut scope = CallScope::from(context);
                let entered = (span.enter(), scope.enter());
                let handler = self.inner.call(Request::from_parts(head, body));
                drop(entered);
                InboundFuture::running(handler, scope, permit, grpc, span)
            }
            Err((problem, detail)) => InboundFuture::refused(problem, &detail, &head, span),
        }
    }
}

#[cfg(feature = "tonic")]
impl<S: tonic::server::NamedService> tonic::server::NamedService for InboundService<S> {
    const NAME: &'static str = S::NAME;
}
