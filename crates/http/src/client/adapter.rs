//! The four layers' adapter traits, for HTTP.

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response};
use tower_steady_core::{
    BoxError, ConfigError, Error, IdempotencyKey, Report, Safety, Verdict,
    layer::{AttachedKey, CallScope, Pooled, RequestSummary},
};
use tower_steady_deadline::{Cover, CoverResponse, Expiry, Terms};
use tower_steady_endpoints::Endpoint;
use tower_steady_idempotency::Stamp;
use tower_steady_retry::{Attempt, Judge, Replay, RetryPolicy, StreamCompletion};
use tracing::Span;

use super::{
    endpoint,
    request::{self, KeySource, NewKey, RequestInfo},
    response,
    rules::Rules,
    saved::SavedRequest,
    trace,
};
use crate::body::{Body, Buffered, Timed};

/// Adapts the deadline, key and retry layers to HTTP, by one dependency's [`Rules`].
///
/// The `tower-steady` crate's builder does this for you. By hand:
///
/// ```
/// use std::time::Duration;
/// use tower::ServiceBuilder;
/// use tower_steady_deadline::DeadlineLayer;
/// use tower_steady_http::Http;
/// use tower_steady_idempotency::IdempotencyKeyLayer;
/// use tower_steady_retry::RetryLayer;
///
/// let http = Http::default();
/// let layers = ServiceBuilder::new()
///     .layer(DeadlineLayer::new(Duration::from_secs(5)).covering(http.clone()))
///     .layer(IdempotencyKeyLayer::new(http.clone()).dedupe_window(Duration::from_secs(3600)))
///     .layer(RetryLayer::new(http));
/// ```
#[derive(Clone, Debug)]
pub struct Http {
    pub(crate) rules: Arc<Rules>,
}

impl Http {
    /// Follows `rules`.
    ///
    /// # Errors
    ///
    /// Names a route's setting that makes no sense.
    pub fn new(rules: Rules) -> Result<Self, ConfigError> {
        Ok(Self { rules: Arc::new(rules.checked()?) })
    }
}

impl Default for Http {
    fn default() -> Self {
        Self::new(Rules::default()).expect("the defaults have no routes")
    }
}

impl<B> Cover<Request<B>> for Http
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Request = Request<Body>;

    #[inline]
    fn prepare(&self, request: Request<B>, terms: &mut Terms) -> Request<Body> {
        let mut request = request.map(Body::new);
        RequestInfo::read(&request, &self.rules, |_, _| ()).set_terms(
            &mut request,
            &self.rules,
            terms,
        );
        request
    }
}

impl<B: http_body::Body> CoverResponse<Response<B>> for Http {
    type Response = Response<Timed<B>>;

    #[inline]
    fn cover(response: Response<B>, expiry: Option<Expiry>) -> Self::Response {
        response.map(|body| Timed::new(body, expiry))
    }
}

impl<B> Stamp<Request<B>> for Http {
    fn stamp(&self, request: &mut Request<B>) -> Option<IdempotencyKey> {
        let scope = CallScope::capture(request::context_in(request.extensions()));
        let mut info = RequestInfo::read(request, &self.rules, |_, _| ());
        let key = info.add_key(request, &self.rules, KeySource::Path, &scope, |_| ());
        if info.has_key && !info.key_may_be_used {
            request.extensions_mut().insert(NewKey);
        }
        key
    }
}

impl<B> Replay<Request<B>> for Http
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Request = Request<Body>;
    type Saved = Pooled<SavedRequest>;

    #[inline]
    fn save(&self, mut request: Request<B>) -> (Pooled<SavedRequest>, Safety) {
        let has_new_key = request.extensions_mut().remove::<NewKey>().is_some();
        let mut saved = SavedRequest::new(request, &self.rules);
        saved.info.key_may_be_used &= !has_new_key || saved.info.is_resend;
        let safety = saved.keep_body(&self.rules);
        (saved, safety)
    }

    #[inline]
    fn build(&self, saved: &mut Self::Saved, attempt: Attempt) -> Option<Request<Body>> {
        saved.prepare_attempt(&self.rules, attempt)?;
        saved.next.take()
    }

    fn can_rebuild(&self, saved: &Self::Saved) -> bool {
        saved.body.is_replayable()
    }

    #[inline]
    fn is_resend(&self, saved: &Self::Saved) -> bool {
        saved.info.is_resend
    }

    fn is_own_key(&self, saved: &Self::Saved, _: &IdempotencyKey) -> bool {
        saved.info.key_may_be_used
    }

    fn summarize(&self, saved: &Self::Saved) -> RequestSummary {
        saved.summarize(&self.rules)
    }

    fn replace_key(&self, saved: &mut Self::Saved, key: &IdempotencyKey) {
        saved.replace_key(&self.rules, key);
    }

    fn awaits_caller(&self, saved: &Self::Saved) -> bool {
        saved.body.awaits_source()
    }

    fn is_unread(&self, saved: &Self::Saved) -> bool {
        Arc::strong_count(&saved.unread) > 1
    }

    fn has_connection(&self, saved: &Self::Saved) -> bool {
        saved.connection.is_open()
    }

    fn address(&self, request: &mut Request<Body>, endpoint: &Endpoint) {
        endpoint::address(request, endpoint);
    }

    fn can_hedge(&self, saved: &Self::Saved) -> bool {
        saved.body.is_complete()
    }

    fn carries(&self, saved: &mut Self::Saved, attached: &AttachedKey) -> bool {
        saved.has_key(&self.rules.key_header, &attached.key)
    }

    fn context(&self, saved: &Self::Saved) -> Option<tower_steady_core::Context> {
        request::context_in(&saved.head.extensions)
    }

    #[inline]
    fn policy(&self, saved: &Self::Saved) -> Option<&RetryPolicy> {
        self.rules.routes[saved.info.route?].retry.as_ref()
    }

    fn span(&self, saved: &Self::Saved, earlier: u32) -> Span {
        trace::attempt(&saved.head, saved.rpc.is_some(), earlier)
    }
}

impl<B, R> Judge<Request<B>, Response<R>> for Http
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    R: http_body::Body<Data = Bytes, Error: Into<BoxError>>,
{
    type Held = Response<Buffered<R>>;
    type Response = Self::Held;

    #[inline]
    fn hold(&self, saved: &Self::Saved, response: Response<R>) -> (Self::Held, Option<Duration>) {
        response::hold(&self.rules, saved, response)
    }

    fn poll_read(&self, held: &mut Self::Held, cx: &mut Context<'_>) -> Poll<()> {
        held.body_mut().poll_fill(response::READ_LIMIT, cx)
    }

    #[inline]
    fn classify(&self, saved: &Self::Saved, result: Result<&Self::Held, &Error>) -> Verdict {
        response::classify(&self.rules, saved, result)
    }

    #[inline]
    fn is_replay(&self, held: &Self::Held) -> bool {
        response::is_replay(held.headers())
    }

    fn describe(&self, held: &Self::Held, span: &Span) -> bool {
        trace::response(span, held.status(), held.headers())
    }

    #[inline]
    fn is_open(&self, saved: &Self::Saved, _: &Self::Held) -> bool {
        saved.rpc.is_some()
    }

    fn follow(&self, saved: &Self::Saved, held: Self::Held, rest: StreamCompletion) -> Self::Held {
        response::follow(&self.rules, saved, held, rest)
    }

    #[inline]
    fn finish(&self, mut held: Self::Held, report: Report) -> Self::Held {
        response::attach_report(&self.rules, &mut held, report);
        held
    }
}
