//! Rewriting a caller's request for the upstream.

use http::{
    HeaderMap, HeaderName, HeaderValue, Request, Uri, Version,
    header::{COOKIE, HOST, TE, TRANSFER_ENCODING},
    uri::{Authority, PathAndQuery, Scheme},
};
use tower_steady_core::ConfigError;
use tower_steady_http::headers::{self, GRPC_ATTEMPTS, REQUEST_TIMEOUT_MS, RETRY_ATTEMPT};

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

pub(super) fn prepare<B: http_body::Body>(
    request: &mut Request<B>,
    upstream: Option<&Upstream>,
    grpc: bool,
) {
    // hyper takes a GET of unknown length to have no body, and would drop it.
    let needs_chunks = request.method().is_safe()
        && !request.body().is_end_stream()
        && request.body().size_hint().exact().is_none();
    let fields = request.headers_mut();
    let takes_trailers = headers::says(fields, TE, "trailers");
    super::strip(fields, is_per_attempt);
    for (wanted, name, value) in
        [(takes_trailers, TE, "trailers"), (needs_chunks, TRANSFER_ENCODING, "chunked")]
    {
        if wanted {
            headers::set(fields, name, Some(HeaderValue::from_static(value)));
        }
    }
    if request.version() >= Version::HTTP_2 {
        join_cookies(request.headers_mut());
    }
    *request.version_mut() = if grpc { Version::HTTP_2 } else { Version::HTTP_11 };
    if let Some(upstream) = upstream {
        upstream.address(request, grpc);
    }
}

fn is_per_attempt(name: &HeaderName) -> bool {
    [REQUEST_TIMEOUT_MS, RETRY_ATTEMPT, GRPC_ATTEMPTS].contains(name)
        || name.as_str().starts_with("x-envoy-")
}

/// HTTP/2 may send each cookie on a line of its own, which HTTP/1.1 forbids.
fn join_cookies(fields: &mut HeaderMap) {
    let lines: Vec<_> = fields.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if lines.len() > 1 {
        let joined = HeaderValue::try_from(lines.join(&b"; "[..])).expect("made of header values");
        headers::set(fields, COOKIE, Some(joined));
    }
}
