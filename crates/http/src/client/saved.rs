//! Saving an HTTP request, and making each attempt from it.

use std::{fmt, sync::Arc};

use http::{
    HeaderMap, Request,
    header::{IF_MATCH, IF_NONE_MATCH},
};
use tower_steady_core::{IdempotencyKey, Safety};
use tower_steady_deadline::CallLimits;
use tower_steady_retry::{Attempt, RateLimitKey, RequestInfo, RequestProgress};
use tower_steady_wire::headers::{self, GRPC_ATTEMPTS, REQUEST_TIMEOUT_MS, RETRY_ATTEMPT};

use super::{
    connection::RetryConnection,
    endpoint,
    grpc::{Rpc, less_margin},
    head_copy::HeadCopy,
    options::CallOptions,
    request::{HeadInfo, KeySource},
    rules::Rules,
};
use crate::body::{Body, SavedBody};

/// A request, kept for all the attempts of its call.
pub struct SavedRequest {
    /// The next attempt's request, until that is sent. The first is the caller's own.
    next: Option<Request<Body>>,
    pub(super) head: HeadCopy,
    pub(super) info: HeadInfo,
    pub(super) body: SavedBody,
    pub(super) rpc: Option<Rpc>,
    pub(super) safety: Safety,
    /// Whether the user declared `safety`, as opposed to its following from the method.
    pub(super) is_declared: bool,
    /// Whether the retry layer has a rate limit.
    pub(super) is_paced: bool,
    pub(super) connection: RetryConnection,
    /// Shared with the latest attempt's body until that is read or dropped.
    unread: Option<Arc<()>>,
}

impl SavedRequest {
    /// Takes in the caller's request. It is built in its box, since a request is costly to move.
    #[inline]
    pub(crate) fn new(request: Request<Body>) -> Box<Self> {
        Box::write(
            Box::new_uninit(),
            Self {
                next: Some(request),
                head: HeadCopy::default(),
                info: HeadInfo::default(),
                body: SavedBody::default(),
                rpc: None,
                safety: Safety::Write,
                is_declared: false,
                is_paced: false,
                connection: RetryConnection::default(),
                unread: None,
            },
        )
    }

    /// Does for a `Stack` what the deadline and key layers do to a request. Returns any key that the
    /// dependency may honour.
    #[inline]
    pub(crate) fn set_limits_and_key(
        &mut self,
        rules: &Rules,
        limits: &mut CallLimits,
        source: KeySource,
    ) -> Option<IdempotencyKey> {
        let request = self.next.as_mut().expect("the call has not started");
        self.info = HeadInfo::read(request, rules);
        self.info.set_limits(request, rules, limits);
        request.body_mut().watch(|| limits.watch_upload());
        self.info.add_key(request, rules, source, &limits.scope)
    }

    /// Starts keeping the body of a request that has its key, and describes it for the retry layer.
    #[inline]
    pub(crate) fn start(&mut self, rules: &Rules) -> RequestInfo {
        let (request, info) = (self.next.as_mut().expect("the call has not started"), &self.info);
        let by_route = || rules.declared(request, info.route?, |route| route.safety, Safety::Write);
        let options = request.extensions().get::<CallOptions>();
        let (by_call, is_harmless) = options.map_or((None, false), |it| (it.safety, it.harmless));
        let declared = by_call.or_else(by_route);
        let rate_limit_key = options.and_then(|it| it.rate_limit_key).or_else(|| {
            let value = request.headers().get(rules.rate_limit_header.as_ref()?)?;
            Some(RateLimitKey::new(String::from_utf8_lossy(value.as_bytes())))
        });
        let safety = declared.unwrap_or_else(|| match request.method() {
            method if method.is_safe() => Safety::Read,
            method if method.is_idempotent() => Safety::Repeatable,
            _ if rules.honours_preconditions && applies_once(request.headers()) => {
                Safety::Repeatable
            }
            _ => Safety::Write,
        });
        let mut described = RequestInfo::new(safety);
        described.is_resend = info.is_resend;
        described.is_harmless = is_harmless;
        described.rate_limit_key = rate_limit_key;
        described.key_may_be_used = Some(info.key_may_be_used);
        described.policy = info.route.and_then(|it| rules.routes[it].retry.clone()).map(Box::new);

        // Only a write that is never hedged or repeated in doubt needs proof that it was not sent.
        let probe = safety == Safety::Write && !(info.has_key && rules.dedupes);
        self.rpc = info.grpc.then(|| Rpc::new(info, rules));
        self.body = request.body_mut().save(&rules.quota, probe);
        self.head = HeadCopy::of(request);
        (self.safety, self.is_declared) = (safety, declared.is_some());
        described
    }

    /// Names the part of a rate limit that belongs to the request's host.
    pub(crate) fn host_key(&self) -> RateLimitKey {
        let uri = self.head.uri();
        let host = uri.host().unwrap_or_default().to_ascii_lowercase();
        RateLimitKey::new(format_args!("{host}:{}", uri.port_u16().unwrap_or_default()))
    }

    /// The key in the header that the dependency reads.
    #[cfg(feature = "reqwest")]
    pub(super) fn key(&self, rules: &Rules) -> Option<IdempotencyKey> {
        headers::read_key(&self.head.headers(), &rules.key_header).ok()?
    }

    pub(super) fn progress(&self) -> RequestProgress {
        let is_incomplete = !self.body.is_complete();
        RequestProgress {
            is_lost: !self.body.is_replayable(),
            is_incomplete,
            is_exclusive: is_incomplete,
            awaits_caller: self.body.awaits_source(),
            is_unread: self.unread.as_ref().is_some_and(|shared| Arc::strong_count(shared) > 1),
        }
    }

    /// The request for `attempt`, unless its body was not kept whole.
    #[inline]
    pub(super) fn build(&mut self, rules: &Rules, attempt: Attempt<'_>) -> Option<Request<Body>> {
        if attempt.earlier > 0 {
            self.next = Some(self.head.with_body(self.body.replay()?));
        }
        self.is_paced = attempt.is_paced;
        let request = self.next.as_mut()?;
        if let Some(key) = attempt.logged_key {
            let value = headers::write_key(key, rules.quote_keys);
            request.headers_mut().insert(&rules.key_header, value);
            self.head = HeadCopy::of(request);
        }
        request.body_mut().unread = Some(self.unread.insert(Arc::default()).clone());
        if attempt.earlier > 0 {
            self.info.key_may_be_used = true;
            self.connection.watch(request, attempt.follows_timeout);
        }
        if let Some(endpoint) = attempt.endpoint {
            endpoint::address(request, endpoint.downcast_ref()?);
        }
        self.describe_attempt(rules, attempt);
        self.next.take()
    }

    /// Writes the attempt's trace context, and its number and time if the dependency reads them.
    #[inline]
    fn describe_attempt(&mut self, rules: &Rules, attempt: Attempt<'_>) {
        let Some(headers) = self.next.as_mut().map(Request::headers_mut) else { return };
        #[cfg(feature = "opentelemetry")]
        if tracing::level_filters::LevelFilter::current() > tracing::level_filters::LevelFilter::OFF
        {
            tower_steady_wire::trace_context::send(headers);
        }
        // A forwarded request carries its own caller's timeout and attempt number, which are not
        // true of this hop.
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
                if let Some(time) = attempt.time.map(less_margin) {
                    let millis = u64::try_from(time.as_millis()).unwrap_or(u64::MAX).max(1);
                    headers::set(headers, REQUEST_TIMEOUT_MS, Some(millis));
                }
                RETRY_ATTEMPT
            }
            None => return,
        };
        if attempt.earlier > 0 {
            headers::set(headers, counter, Some(attempt.earlier));
        }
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
