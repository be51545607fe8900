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

    #[inline]
    fn prepare(&self, request: Request<B>, terms: &mut Terms) -> Request<Body> {
        terms.dependency =
            self.rules.route(&request).and_then(|route| route.deadline).or(terms.dependency);
        if let Some(options) = request.extensions().get::<CallOptions>() {
            (terms.caller, terms.head_only) = (options.deadline, options.endless);
        }
        if let Some(timeout) = grpc::callers_timeout(request.headers()) {
            terms.caller = Some(timeout.min(terms.caller.unwrap_or(timeout)));
        }
        let mut request = request.map(Body::new);
        request.body_mut().watch(|| terms.watch_upload());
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
    #[inline]
    fn stamp(&self, request: &mut Request<B>) -> Option<IdempotencyKey> {
        let rules = &*self.rules;
        let declared = rules.route(request).and_then(|route| route.keyed);
        // Every gRPC call is a POST, and a server dedupes only some of its methods.
        let declared = declared.or_else(|| headers::is_grpc(request.headers()).then_some(false));
        let options = request.extensions().get::<CallOptions>();
        // A malformed header goes as the caller wrote it, and makes nothing safe to repeat.
        let key = match headers::read_key(request.headers(), &rules.key_header).ok()? {
            Some(key) => key,
            None => {
                let wanted =
                    rules.makes_keys && declared.unwrap_or(!request.method().is_idempotent());
                let key = options.and_then(|options| options.key.clone()).or_else(|| {
                    let name = rules.name.as_bytes();
                    wanted.then(|| match options.and_then(|options| options.step.as_deref()) {
                        Some(step) => next_key(&[name, step.as_bytes()]),
                        None => next_key(&[
                            name,
                            request.method().as_str().as_bytes(),
                            request.uri().path().as_bytes(),
                        ]),
                    })
                })?;
                request
                    .headers_mut()
                    .try_insert(&rules.key_header, headers::key_value(&key))
                    .ok()?;
                key
            }
        };
        Some(key).filter(|_| declared != Some(false))
    }
}
