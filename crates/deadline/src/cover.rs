//! How a deadline layer is adapted to a request and response type.

use crate::limits::{CallLimits, Expiry};

/// Tells a deadline layer what a request type has to say about time.
pub trait ReadLimits<Req> {
    /// The request as the inner service takes it.
    type Request;

    /// Reads the request's own limits into `limits`.
    fn prepare(&self, request: Req, limits: &mut CallLimits) -> Self::Request;
}

/// Carries a call's deadline on into a response that is still arriving.
pub trait LimitResponse<Res> {
    /// The response as the caller gets it.
    type Response;

    /// Binds the rest of the response to `expiry`, unless the call opted out.
    fn cover(response: Res, expiry: Option<Expiry>) -> Self::Response;
}

/// The [`ReadLimits`] for any request and response: the call ends when the inner future does.
#[derive(Clone, Copy, Debug, Default)]
pub struct Plain;

impl<Req> ReadLimits<Req> for Plain {
    type Request = Req;

    #[inline]
    fn prepare(&self, request: Req, _: &mut CallLimits) -> Req {
        request
    }
}

impl<Res> LimitResponse<Res> for Plain {
    type Response = Res;

    #[inline]
    fn cover(response: Res, _: Option<Expiry>) -> Res {
        response
    }
}
