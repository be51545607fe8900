//! What the deadline and key layers do to an HTTP request.

use bytes::Bytes;
use http::{Request, Response};
use tower_steady_core::{BoxError, IdempotencyKey, layer::next_key};
use tower_steady_deadline::{Cover, CoverResponse, Expiry, Terms};
use tower_steady_idempotency::Stamp;

use super::{CallOptions, Http, grpc};
use crate::{Body, Timed, headers};

impl<B> Cover<Request<B>> for Http
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Request = Request<Body>;

    #[inline(always)]
    fn prepare(&self, request: Request<B>, terms: &mut Terms) -> Request<Body> {
        terms.dependency =
            self.rules.route(&request).and_then(|route| route.deadline).or(terms.dependency);
        if let Some(options) = request.extensions().get::<CallOptions>() {
            (terms.caller, terms.head_only) = (options.deadline, options.endless);
        }
        if let Some(timeout) = grpc::callers_timeout(request.headers()) {
            terms.caller = Some(timeout.min(terms.caller.unwrap_or(timeout)));
        }
        request.map(|body| {
            let mut body = Body::new(body);
            body.watch(|| terms.watch_upload());
            body
        })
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
    #[inline]
    fn stamp(&self, request: &mut Request<B>) -> Option<IdempotencyKey> {
        let rules = &*self.rules;
        let declared = rules
            .route(request)
            .and_then(|route| rules.declared(request, route, |route| route.keyed, false));
        // Every gRPC call is a POST, and a server dedupes only some of its methods.
        let declared = declared.or_else(|| headers::is_grpc(request.headers()).then_some(false));
        // Most requests have no key yet, and a scan of the names finds that sooner than hashing does.
        if request.headers().keys().any(|name| name == rules.key_header) {
            // A malformed header goes as the caller wrote it, and makes nothing safe to repeat.
            let key = headers::read_key(request.headers(), &rules.key_header).ok()?;
            return key.filter(|_| declared != Some(false));
        }
        let options = request.extensions().get::<CallOptions>();
        let key = match options.and_then(|options| options.key.as_ref()) {
            Some(key) => key.clone(),
            None if rules.makes_keys && declared.unwrap_or(!request.method().is_idempotent()) => {
                let (name, method) = (rules.name.as_bytes(), request.method().as_str().as_bytes());
                match options.and_then(|options| options.step.as_deref()) {
                    Some(step) => next_key(&[name, step.as_bytes()]),
                    None => next_key(&[name, method, request.uri().path().as_bytes()]),
                }
            }
            None => return None,
        };
        request.headers_mut().try_insert(&rules.key_header, headers::key_value(&key)).ok()?;
        (declared != Some(false)).then_some(key)
    }
}
