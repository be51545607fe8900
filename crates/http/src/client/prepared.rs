//! A request that is read and saved once, ahead of a whole stack.
//!
//! Layers that are put together by hand pass on an `http::Request`, so each reads its head anew
//! and copies it. These pass on one word.

use bytes::Bytes;
use http::{Request, Response};
use tower_steady_core::{BoxError, IdempotencyKey, layer::Pooled};
use tower_steady_deadline::{Cover, CoverResponse, Expiry, Terms};
use tower_steady_idempotency::Stamp;

use super::{Http, prepare, replay::Saved};

/// A request whose head has been read and saved.
#[derive(Debug)]
pub struct Prepared(pub(super) Pooled<Saved>);

impl Http {
    /// Reads and saves `request`, and gives it its key, for layers that follow [`Unpack`] outside
    /// a retry layer that follows `self`.
    #[doc(hidden)]
    #[inline(always)]
    pub fn prepare<B>(&self, request: Request<B>) -> Prepared
    where
        B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let mut saved = Saved::holding(request);
        saved.read(&self.rules, true);
        Prepared(saved)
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
