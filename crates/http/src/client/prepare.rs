//! What the deadline and key layers do to an HTTP request.

use bytes::Bytes;
use http::{HeaderValue, Request, Response, uri::Authority};
use tower_steady_core::{BoxError, IdempotencyKey, layer::next_key};
use tower_steady_deadline::{Cover, CoverResponse, Expiry, Terms};
use tower_steady_idempotency::Stamp;

use super::{CallOptions, Http, Rules, facts::Facts};
use crate::{
    Body, Timed,
    headers::{self, GRPC_TIMEOUT, IDEMPOTENCY_KEY},
};

impl<B> Cover<Request<B>> for Http
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Request = Request<Body>;

    #[inline]
    fn prepare(&self, request: Request<B>, terms: &mut Terms) -> Request<Body> {
        let mut request = request.map(Body::new);
        set_terms(&Facts::of(&request, &self.rules), &mut request, terms);
        request
    }
}

impl<B: http_body::Body> CoverResponse<Response<B>> for Http {
    type Response = Response<Timed<B>>;

    #[inline(always)]
    fn cover(response: Response<B>, expiry: Option<Expiry>) -> Self::Response {
        response.map(|body| Timed::new(body, expiry))
    }
}

impl<B> Stamp<Request<B>> for Http {
    fn stamp(&self, request: &mut Request<B>) -> Option<IdempotencyKey> {
        stamp(&self.rules, &Facts::of(request, &self.rules), request, Keys::ByPath, |_| ())
    }
}

#[inline]
pub(super) fn set_terms(facts: &Facts, request: &mut Request<Body>, terms: &mut Terms) {
    terms.dependency = facts.route_deadline.or(terms.dependency);
    if let Some(options) = request.extensions().get::<CallOptions>() {
        (terms.caller, terms.head_only) = (options.deadline, options.endless);
    }
    if facts.grpc
        && facts.has_attempt_headers
        && let Some(text) = headers::text(request.headers(), GRPC_TIMEOUT)
        && let Some(timeout) = headers::parse_grpc_timeout(text)
    {
        terms.caller = Some(timeout.min(terms.caller.unwrap_or(timeout)));
    }
    request.body_mut().watch(|| terms.watch_upload());
}

/// Where a write's key comes from if its caller gave none.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Keys {
    CallersOnly,
    /// A step of its method and path.
    ByPath,
    /// And of its host, where one dependency stands for many.
    ByHost,
}

/// Gives the request a key if it needs one, which `added` is shown, and returns any that the
/// dependency may honour.
#[inline(always)]
pub(super) fn stamp<B>(
    rules: &Rules,
    facts: &Facts,
    request: &mut Request<B>,
    keys: Keys,
    added: impl FnOnce(&HeaderValue),
) -> Option<IdempotencyKey> {
    let declared = facts.route.and_then(|route| rules.declared(request, route, |r| r.keyed, false));
    // Every gRPC call is a POST, and a server dedupes only some of its methods.
    let declared = declared.or(facts.grpc.then_some(false));
    // A malformed header goes as the caller wrote it, and makes nothing safe to repeat.
    let callers = |name| headers::read_key(request.headers(), name).ok().flatten();
    if facts.has_key {
        return callers(&rules.key_header).filter(|_| declared != Some(false));
    }
    let options = request.extensions().get::<CallOptions>();
    let key = match options.and_then(|options| options.key.as_ref()) {
        // A proxy's caller need not know what this dependency calls the header.
        _ if facts.has_standard_key && keys != Keys::CallersOnly => callers(&IDEMPOTENCY_KEY)?,
        Some(key) => key.clone(),
        None if keys != Keys::CallersOnly
            && declared.unwrap_or(!request.method().is_idempotent()) =>
        {
            let (name, method) = (rules.name.as_bytes(), request.method().as_str().as_bytes());
            match options.and_then(|options| options.step.as_deref()) {
                Some(step) => next_key(&[name, step.as_bytes()]),
                None if keys == Keys::ByHost => {
                    let host = request.uri().authority().map_or("", Authority::as_str).as_bytes();
                    next_key(&[name, method, host, request.uri().path().as_bytes()])
                }
                None => next_key(&[name, method, request.uri().path().as_bytes()]),
            }
        }
        None => return None,
    };
    let value = headers::write_key(&key, rules.quote_keys);
    added(&value);
    request.headers_mut().try_insert(&rules.key_header, value).ok()?;
    (declared != Some(false)).then_some(key)
}
