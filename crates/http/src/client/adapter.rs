//! The four layers' adapter traits, for HTTP.

use std::{
    ops::ControlFlow,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response};
use tower_steady_core::{
    BoxError, ConfigError, Error, IdempotencyKey, Report, internal::CallScope,
};
use tower_steady_deadline::{CallLimits, Expiry, LimitResponse, ReadLimits};
use tower_steady_idempotency::Stamp;
use tower_steady_retry::{
    Attempt, Judge, Judgement, RecordedReply, Replay, RequestInfo, RequestProgress, RequestSummary,
    StreamCompletion,
};
use tower_steady_wire::headers;
use tracing::Span;

use super::{
    call_log, evidence,
    request::{self, HeadInfo, KeySource, NewKey},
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

impl<B> ReadLimits<Request<B>> for Http
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Request = Request<Body>;

    #[inline]
    fn prepare(&self, request: Request<B>, limits: &mut CallLimits) -> Request<Body> {
        let mut request = request.map(Body::new);
        HeadInfo::read(&request, &self.rules).set_limits(&request, &self.rules, limits);
        request.body_mut().watch(|| limits.watch_upload());
        request
    }
}

impl<B: http_body::Body> LimitResponse<Response<B>> for Http {
    type Response = Response<Timed<B>>;

    #[inline]
    fn cover(response: Response<B>, expiry: Option<Expiry>) -> Self::Response {
        response.map(|body| Timed::new(body, expiry))
    }
}

impl<B> Stamp<Request<B>> for Http {
    fn stamp(&self, request: &mut Request<B>) -> Option<IdempotencyKey> {
        let scope = CallScope::capture(request::context_in(request.extensions()));
        let mut info = HeadInfo::read(request, &self.rules);
        let key = info.add_key(request, &self.rules, KeySource::Path, &scope);
        if info.has_key && !info.key_may_be_used {
            request.extensions_mut().insert(NewKey);
        }
        key
    }

    fn key(&self, request: &mut Request<B>) -> Option<IdempotencyKey> {
        headers::read_key(request.headers(), &self.rules.key_header).ok()?
    }
}

impl<B> Replay<Request<B>> for Http
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Request = Request<Body>;
    type Saved = Box<SavedRequest>;

    fn save(&self, mut request: Request<B>) -> (Self::Saved, RequestInfo) {
        let has_new_key = request.extensions_mut().remove::<NewKey>().is_some();
        let mut head = HeadInfo::read(&request, &self.rules);
        head.key_may_be_used &= !has_new_key || head.is_resend;
        let (key, context) = (self.key(&mut request), request::context_in(request.extensions()));
        let mut saved = SavedRequest::new(request.map(Body::new));
        saved.info = head;
        let mut info = saved.start(&self.rules);
        (info.key, info.context) = (key, context);
        (saved, info)
    }

    #[inline]
    fn build(&self, saved: &mut Self::Saved, attempt: Attempt<'_>) -> Option<Request<Body>> {
        saved.build(&self.rules, attempt)
    }

    #[inline]
    fn sent(&self, saved: &mut Self::Saved) {
        saved.connection.check_pooled();
    }

    fn progress(&self, saved: &Self::Saved) -> RequestProgress {
        saved.progress()
    }

    fn summarize(&self, saved: &Self::Saved) -> RequestSummary {
        saved.summarize(&self.rules)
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

    fn poll_read(&self, held: &mut Self::Held, cx: &mut Context<'_>) -> Poll<ControlFlow<()>> {
        let before = held.body().data().len();
        match held.body_mut().poll_fill(evidence::READ_LIMIT, cx) {
            Poll::Pending if held.body().data().len() > before => {
                Poll::Ready(ControlFlow::Continue(()))
            }
            filled => filled.map(ControlFlow::Break),
        }
    }

    #[inline]
    fn classify(&self, saved: &Self::Saved, result: Result<&Self::Held, &Error>) -> Judgement {
        match result {
            Ok(held) => response::classify(&self.rules, saved, held),
            Err(error) => response::classify_error(&self.rules, saved, error),
        }
    }

    fn record(&self, saved: &Self::Saved, held: &Self::Held) -> Option<RecordedReply> {
        Some(saved.record(held))
    }

    fn restore(&self, reply: RecordedReply) -> Option<Self::Held> {
        call_log::restore(reply)
    }

    fn describe(&self, held: &Self::Held, span: &Span) -> bool {
        trace::response(span, held.status(), held.headers())
    }

    #[inline]
    fn finish(&self, saved: &Self::Saved, mut held: Self::Held, report: Report) -> Self::Held {
        response::attach_report(&self.rules, saved, &mut held, report);
        held
    }

    fn finish_stream(
        &self,
        saved: &Self::Saved,
        held: Self::Held,
        completion: StreamCompletion,
    ) -> Self::Held {
        response::finish_stream(&self.rules, saved, held, completion)
    }
}
