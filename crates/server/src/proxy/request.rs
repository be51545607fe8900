//! Rewriting a caller's request for the upstream.

use std::sync::Weak;

use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, Uri, Version,
    header::{CONTENT_LENGTH, COOKIE, EXPECT, HOST, TE, TRANSFER_ENCODING},
    uri::{Authority, PathAndQuery, Scheme},
};
use http_body::Body;
use tower_steady_core::{ConfigError, Safety};
use tower_steady_http::CallOptions;
use tower_steady_wire::headers::{self, GRPC_ATTEMPTS, REQUEST_TIMEOUT_MS, RETRY_ATTEMPT};

use super::{Caller, Settings, forwarded};
use crate::inbound::{InsideDedupe, Permit};

/// Where requests go.
#[derive(Clone, Debug)]
pub(super) struct Upstream {
    scheme: Scheme,
    authority: Authority,
    host: HeaderValue,
}

impl Upstream {
    /// No message repeats the URL, which may hold a credential.
    pub(super) fn new(url: &Uri) -> Result<Self, ConfigError> {
        let check = |holds, problem| ConfigError::check(holds, "url", problem);
        let (host, authority) = (url.host().unwrap_or(""), url.authority());
        let text = authority.map_or("", Authority::as_str);
        let absolute = matches!(url.scheme_str(), Some("http" | "https")) && !host.is_empty();
        check(absolute, "must be a scheme and a host, such as \"http://127.0.0.1:7001\"")?;
        check(!text.contains('@'), "must not hold a user name or password")?;
        check(text == host || url.port_u16() > Some(0), "must have a port from 1 to 65535")?;
        let bare = url.path() == "/" && url.query().is_none();
        check(bare, "must have no path or query, since each request keeps its own")?;
        Ok(Self {
            scheme: url.scheme().expect("checked").clone(),
            authority: authority.expect("checked").clone(),
            host: text.parse().expect("an authority is visible ASCII"),
        })
    }

    fn address<B>(&self, request: &mut Request<B>, grpc: bool) {
        let mut parts = std::mem::take(request.uri_mut()).into_parts();
        (parts.scheme, parts.authority) = (Some(self.scheme.clone()), Some(self.authority.clone()));
        parts.path_and_query.get_or_insert_with(|| PathAndQuery::from_static("/"));
        *request.uri_mut() = Uri::from_parts(parts).expect("all three parts are there");
        headers::set(request.headers_mut(), HOST, (!grpc).then(|| self.host.clone()));
    }
}

pub(super) fn prepare(request: &mut Request<impl Body>, settings: &Settings, grpc: bool) {
    let caller: Option<Caller> = request.extensions_mut().remove();
    // Removed for speed: the stack copies a request's extensions, even if the map is empty.
    request.extensions_mut().remove::<Weak<Permit>>();
    if request.extensions().get::<InsideDedupe>().is_some() && request.method().is_idempotent() {
        // A caller that gives a PUT or a DELETE a key wants it sent once.
        let options = request.extensions_mut().remove::<CallOptions>().unwrap_or_default();
        request.extensions_mut().insert(options.safety(Safety::Write));
    }
    if request.extensions().is_empty() {
        *request.extensions_mut() = http::Extensions::new();
    }
    let trusted = caller.as_ref().is_some_and(|caller| (settings.trusts)(caller.address()));
    let (host, version, framing) = (host_asked_for(request), request.version(), framing(request));

    let fields = request.headers_mut();
    let takes_trailers = headers::says(fields, TE, "trailers");
    super::strip(fields, |name| {
        // hyper can say "continue" only to a caller on HTTP/1.1.
        let is_vain = name == EXPECT && version != Version::HTTP_11;
        let is_private = !settings.forwarded_headers && forwarded::names_a_hop(name);
        is_vain || is_private || is_per_attempt(name) || !trusted && forwarded::is_claim(name)
    });
    for (name, value) in takes_trailers.then_some((TE, "trailers")).into_iter().chain(framing) {
        headers::set(fields, name, Some(HeaderValue::from_static(value)));
    }
    if version >= Version::HTTP_2 {
        join_cookies(fields);
    }
    let kept_host = host.as_ref().filter(|_| settings.keep_host && !grpc).cloned();
    if settings.forwarded_headers {
        forwarded::add(fields, caller, host, version);
    }
    *request.version_mut() = if grpc { Version::HTTP_2 } else { Version::HTTP_11 };
    if let Some(upstream) = &settings.upstream {
        upstream.address(request, grpc);
    }
    if kept_host.is_some() || settings.removes_host {
        headers::set(request.headers_mut(), HOST, kept_host);
    }
}

/// The target's authority overrules `Host`, in HTTP/2 and in HTTP/1.1's absolute form.
fn host_asked_for(request: &Request<impl Body>) -> Option<HeaderValue> {
    match request.uri().authority() {
        Some(authority) => authority.as_str().rsplit('@').next()?.try_into().ok(),
        None => request.headers().get(HOST).filter(|host| !host.is_empty()).cloned(),
    }
}

/// The header that tells an HTTP/1.1 server where the body ends, where hyper would write none.
fn framing(request: &Request<impl Body>) -> Option<(HeaderName, &'static str)> {
    let (method, body) = (request.method(), request.body());
    if body.is_end_stream() {
        // Some servers answer 411 to these without a length.
        let expects_body = matches!(*method, Method::POST | Method::PUT | Method::PATCH);
        expects_body.then_some((CONTENT_LENGTH, "0"))
    } else {
        // hyper takes a GET of unknown length to have no body, and would drop it.
        let needs_chunks = method.is_safe() && body.size_hint().exact().is_none();
        needs_chunks.then_some((TRANSFER_ENCODING, "chunked"))
    }
}

fn is_per_attempt(name: &HeaderName) -> bool {
    [REQUEST_TIMEOUT_MS, RETRY_ATTEMPT, GRPC_ATTEMPTS].contains(name)
        || name.as_str().starts_with("x-envoy-")
}

/// HTTP/2 may send each cookie on a line of its own, which HTTP/1.1 forbids.
fn join_cookies(fields: &mut HeaderMap) {
    let lines = fields.get_all(COOKIE);
    if lines.iter().nth(1).is_some() {
        let joined = join(lines.iter(), "; ");
        headers::set(fields, COOKIE, Some(joined));
    }
}

pub(super) fn join<'a>(lines: impl Iterator<Item = &'a HeaderValue>, with: &str) -> HeaderValue {
    let lines: Vec<_> = lines.map(HeaderValue::as_bytes).collect();
    lines.join(with.as_bytes()).try_into().expect("made of header values")
}
