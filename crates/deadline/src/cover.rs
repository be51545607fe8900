//! How a deadline layer is adapted to a request and response type.

use crate::limits::{Expiry, Terms};

/// Tells a deadline layer what a request type has to say about time.
pub trait Cover<Req> {
    /// The request as the inner service takes it.
    type Request;

    /// Reads the request's own limits into `terms`.
    fn prepare(&self, request: Req, terms: &mut Terms) -> Self::Request;
}

/// Carries a call's deadline on into a response that is still arriving.
pub trait CoverResponse<Res> {
    /// The response as the caller gets it.
    type Response;

    /// Binds the rest of the response to `expiry`, unless the call opted out.
    fn cover(response: Res, expiry: Option<Expiry>) -> Self::Response;
}

/// The [`Cover`] for any request and response: the call ends when the inner future does.
#[derive(Clone, Copy, Debug, Default)]
pub struct Plain;

impl<Req> Cover<Req> for Plain {
    type Request = Req;

    #[inline]
    fn prepare(&self, request: Req, _: &mut Terms) -> Req {
        request
    }
}

impl<Res> CoverResponse<Res> for Plain {
    type Response = Res;

    #[inline]
    fn cover(response: Res, _: Option<Expiry>) -> Res {
        response
    }
}
