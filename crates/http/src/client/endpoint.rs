//! Pointing a request at the endpoint that was chosen for it, and following the response's body.

use std::mem;

use bytes::Bytes;
use http::{
    HeaderValue, Request, Uri, Version,
    header::HOST,
    uri::{PathAndQuery, Scheme},
};
use http_body::Frame;
use tower_steady_core::{BoxError, Verdict};
use tower_steady_endpoints::Endpoint;
use tower_steady_retry::StreamCompletion;
use tower_steady_wire::headers;

use crate::body::FrameObserver;

/// Replaces the request's origin, and leaves the endpoint in its extensions.
///
/// Over plain HTTP, the address replaces a resolved name in the URL, and the name stays in `Host`.
/// Over TLS the name stays in the URL, since the certificate is checked against it, and the
/// transport must pick the address.
pub(super) fn address<B>(request: &mut Request<B>, endpoint: &Endpoint) {
    let mut parts = mem::take(request.uri_mut()).into_parts();
    let scheme = endpoint.uri().scheme().cloned().or(parts.scheme).unwrap_or(Scheme::HTTP);
    let name = endpoint.uri().authority();
    let is_resolved = endpoint.is_resolved() && scheme == Scheme::HTTP;
    let address = endpoint.address().filter(|_| is_resolved);
    parts.authority = address.and_then(|it| it.to_string().parse().ok()).or_else(|| name.cloned());
    parts.scheme = Some(scheme);
    parts.path_and_query.get_or_insert_with(|| PathAndQuery::from_static("/"));
    *request.uri_mut() = Uri::from_parts(parts).expect("all three parts are there");
    if is_resolved && request.version() < Version::HTTP_2 && !request.headers().contains_key(HOST) {
        let host = name.and_then(|name| HeaderValue::from_str(name.as_str()).ok());
        headers::set(request.headers_mut(), HOST, host);
    }
    request.extensions_mut().insert(endpoint.clone());
}

/// Reports the progress of a successful response's body to the endpoint that sent it.
pub(super) struct BodyObserver(pub(super) StreamCompletion);

impl FrameObserver for BodyObserver {
    fn see(&mut self, next: Option<&Result<Frame<Bytes>, BoxError>>) {
        match next {
            Some(Ok(_)) => self.0.data_arrived(),
            Some(Err(_)) => self.0.end(Verdict::unknown()),
            None => self.0.end(Verdict::succeeded()),
        }
    }

    fn pending(&mut self) {
        self.0.waiting();
    }
}
