//! A request that is read and saved once, ahead of a whole stack.
//!
//! Layers that are put together by hand pass on an `http::Request`, so each reads its head anew
//! and copies it. These pass on one word.

use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use tower_steady_core::{BoxError, IdempotencyKey, layer::Pooled};
use tower_steady_deadline::{Cover, CoverResponse, Expiry, Terms};
use tower_steady_idempotency::Stamp;

use super::{
    CallOptions, Http,
    prepare::{self, Keys},
    replay::Saved,
};

/// A request whose head has been read and saved.
#[derive(Debug)]
pub struct Prepared(pub(super) Pooled<Saved>);

impl Http {
    /// Reads and saves `request`, and gives it its key, for layers that follow [`Unpack`] outside
    /// a retry layer that follows `self`. `by_host` puts its host in the key's step.
    #[doc(hidden)]
    #[inline(always)]
    pub fn prepare<B>(&self, request: Request<B>, by_host: bool) -> Prepared
    where
        B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let mut saved = Saved::holding(request);
        let keys = if by_host { Keys::ByHost } else { Keys::ByPath };
        saved.read(&self.rules, Some(if self.rules.dedupes { keys } else { Keys::CallersOnly }));
        Prepared(saved)
    }

    /// The limit that `request`'s options or route set.
    #[doc(hidden)]
    pub fn limit<B>(&self, request: &Request<B>) -> Option<Duration> {
        let own = request.extensions().get::<CallOptions>().and_then(|options| options.deadline);
        let route = self.rules.route_index(request).and_then(|r| self.rules.routes[r].deadline);
        own.into_iter().chain(route).min()
    }
}

/// The deadline and key layers' adapter for [`Prepared`] requests.
#[derive(Clone, Copy, Debug)]
pub struct Unpack;

impl Cover<Prepared> for Unpack {
    type Request = Prepared;

    #[inline]
    fn prepare(&self, mut request: Prepared, terms: &mut Terms) -> Prepared {
        if let Saved { facts, first: Some(first), .. } = &mut *request.0 {
            prepare::set_terms(facts, first, terms);
        }
        request
    }
}

impl<B: http_body::Body> CoverResponse<Response<B>> for Unpack {
    type Response = <Http as CoverResponse<Response<B>>>::Response;

    #[inline(always)]
    fn cover(response: Response<B>, expiry: Option<Expiry>) -> Self::Response {
        Http::cover(response, expiry)
    }
}

impl Stamp<Prepared> for Unpack {
    #[inline]
    fn stamp(&self, request: &mut Prepared) -> Option<IdempotencyKey> {
        request.0.key.take()
    }
}
