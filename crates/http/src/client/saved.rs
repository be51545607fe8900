//! Saving an HTTP request, and making each attempt from it.

use std::{fmt, sync::Arc, thread::LocalKey};

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, Request,
    header::{IF_MATCH, IF_NONE_MATCH},
};
use tower_steady_core::{
    BoxError, IdempotencyKey, Safety,
    layer::{Pool, Pooled, Reusable},
};
use tower_steady_deadline::Terms;
use tower_steady_retry::Attempt;

use super::{
    connection::RetryConnection,
    grpc::{Rpc, less_margin},
    head::SavedHead,
    options::CallOptions,
    request::{KeySource, RequestInfo},
    rules::Rules,
};
use crate::{
    body::{Body, SavedBody},
    headers::{self, GRPC_ATTEMPTS, REQUEST_TIMEOUT_MS, RETRY_ATTEMPT},
};

thread_local! {
    static POOL: Pool<SavedRequest> = const { Pool::new(Vec::new()) };
}

/// A request, kept for later attempts. Its box and buffers are reused by the thread's next call.
#[derive(Default)]
pub struct SavedRequest {
    /// The request for the next attempt. At first it is the caller's own.
    pub(super) next: Option<Request<Body>>,
    pub(super) head: SavedHead,
    pub(super) body: SavedBody,
    pub(super) info: RequestInfo,
    pub(super) rpc: Option<Rpc>,
    pub(super) safety: Safety,
    pub(super) connection: RetryConnection,
    /// Shared with the latest attempt's body until that is read or dropped, and then reused.
    pub(super) unread: Arc<()>,
}

impl SavedRequest {
    /// Reads and copies the request's head.
    #[inline]
    pub(crate) fn new<B>(request: Request<B>, rules: &Rules) -> Pooled<SavedRequest>
    where
        B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let mut parts = Pooled::<Self>::default();
        let SavedRequest { next, head, info, .. } = &mut *parts;
        let request = next.insert(request.map(Body::new));
        head.start(request);
        *info = RequestInfo::read(request, rules, |name, value| head.push(name, value));
        parts
    }

    /// Does for a `Stack` what the deadline and key layers do to a request.
    pub(crate) fn set_terms_and_key(
        &mut self,
        rules: &Rules,
        terms: &mut Terms,
        source: KeySource,
    ) -> Option<IdempotencyKey> {
        let Self { next: Some(request), head, info, .. } = self else { return None };
        info.set_terms(request, rules, terms);
        let save = |value: &_| head.push(rules.key_header.as_str(), value);
        info.add_key(request, rules, source, &terms.scope, save)
    }

    /// Whether the header called `name` holds `key`, bare or quoted.
    pub(super) fn has_key(&self, name: &HeaderName, key: &IdempotencyKey) -> bool {
        self.head.get(name) == Some(key.as_bytes()) || self.key(name).as_ref() == Some(key)
    }

    /// The key in the header called `name`.
    pub(super) fn key(&self, name: &HeaderName) -> Option<IdempotencyKey> {
        headers::parse_key(self.head.get(name)?.trim_ascii()).ok()
    }

    /// Starts keeping the body, and says what a repeat would do.
    pub(crate) fn keep_body(&mut self, rules: &Rules) -> Safety {
        let Self { next: Some(request), info, .. } = self else { return Safety::Write };
        let options = request.extensions().get::<CallOptions>();
        self.rpc = info.grpc.then(|| Rpc::new(info, rules));
        let declared = || rules.declared(request, info.route?, |route| route.safety, Safety::Write);
        let safety = options.and_then(|options| options.safety).or_else(declared);
        let safety = safety.unwrap_or_else(|| match request.method() {
            method if method.is_safe() => Safety::Read,
            method if method.is_idempotent() => Safety::Repeatable,
            _ if rules.honours_preconditions && applies_once(request.headers()) => {
                Safety::Repeatable
            }
            _ => Safety::Write,
        });
        // Only a write that is never hedged or repeated in doubt needs proof that it was not sent.
        let probe = safety == Safety::Write && !info.has_key;
        self.body = request.body_mut().save(&rules.quota, probe);
        self.safety = safety;
        safety
    }

    /// Writes the attempt's number and time into `next`, having rebuilt it if it has gone.
    pub(super) fn prepare_attempt(&mut self, rules: &Rules, attempt: Attempt) -> Option<()> {
        let request = match &mut self.next {
            Some(next) => next,
            gone => gone.insert(self.head.rebuild(self.body.replay()?)?),
        };
        if Arc::strong_count(&self.unread) > 1 {
            self.unread = Arc::default();
        }
        request.body_mut().unread = Some(self.unread.clone());
        if attempt.earlier > 0 {
            self.info.key_may_be_used = true;
            self.connection.watch(request, attempt.follows_timeout);
        }
        let headers = request.headers_mut();
        #[cfg(feature = "opentelemetry")]
        if tracing::level_filters::LevelFilter::current() > tracing::level_filters::LevelFilter::OFF
        {
            crate::trace_context::send(headers);
        }
        // A forwarded request holds its own caller's figures.
        if self.info.has_attempt_headers {
            headers.remove(REQUEST_TIMEOUT_MS);
            headers.remove(RETRY_ATTEMPT);
            self.rpc.inspect(|_| drop(headers.remove(GRPC_ATTEMPTS)));
        }
        let counter = match &mut self.rpc {
            Some(rpc) => {
                rpc.announce_time(headers, attempt);
                GRPC_ATTEMPTS
            }
            None if rules.internal => {
                if let Some(time) = attempt.time().map(less_margin) {
                    let millis = u64::try_from(time.as_millis()).unwrap_or(u64::MAX).max(1);
                    headers::set(headers, REQUEST_TIMEOUT_MS, Some(millis));
                }
                RETRY_ATTEMPT
            }
            None => return Some(()),
        };
        if attempt.earlier > 0 {
            headers::set(headers, counter, Some(attempt.earlier));
        }
        Some(())
    }
}

impl Reusable for SavedRequest {
    const POOL: &'static LocalKey<Pool<Self>> = &POOL;

    #[inline]
    fn clear(&mut self) {
        (self.next, self.body, self.connection) = Default::default();
        self.head.clear();
    }
}

impl fmt::Debug for SavedRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SavedRequest").finish_non_exhaustive()
    }
}

/// Whether a precondition stops the write from applying twice. `If-Match: *` does not, and
/// neither does a list of tags, since the first write could produce another of them.
fn applies_once(headers: &HeaderMap) -> bool {
    let mut tags = headers.get_all(IF_MATCH).iter().map(|value| value.as_bytes().trim_ascii());
    let one_tag = matches!((tags.next(), tags.next()), (Some([b'"', tag @ .., b'"']), None) if !tag.contains(&b'"'));
    one_tag || headers::text(headers, IF_NONE_MATCH) == Some("*")
}
