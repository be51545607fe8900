//! What a status says of the request that it answers, for clients, servers, proxies and journals.

use http::StatusCode;

/// What an HTTP status or a gRPC code says of a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Meaning {
    /// The request was carried out.
    Done,
    /// The caller was redirected. Some servers do the work first and some do not.
    Redirected,
    /// The request was refused, and would be again.
    Refused,
    /// The request was refused for a reason that may pass, such as an expired token or a rate
    /// limit.
    Deferred,
    /// The request may have applied.
    Unknown,
}

impl Meaning {
    /// The meaning of an HTTP status.
    pub fn of_status(status: StatusCode) -> Self {
        match status.as_u16() {
            200..300 | 303 => Self::Done,
            300..400 => Self::Redirected,
            401 | 403 | 421 | 425 | 429 => Self::Deferred,
            // Timeout layers answer 408, and proxies 499, while the handler may still commit.
            408 | 499 => Self::Unknown,
            400..500 => Self::Refused,
            _ => Self::Unknown,
        }
    }

    /// The meaning of a gRPC status code.
    pub fn of_grpc_code(code: u8) -> Self {
        match code {
            0 => Self::Done,
            // INVALID_ARGUMENT, NOT_FOUND, ALREADY_EXISTS, FAILED_PRECONDITION, OUT_OF_RANGE,
            // UNIMPLEMENTED
            3 | 5 | 6 | 9 | 11 | 12 => Self::Refused,
            // PERMISSION_DENIED, RESOURCE_EXHAUSTED, ABORTED, UNAUTHENTICATED
            7 | 8 | 10 | 16 => Self::Deferred,
            _ => Self::Unknown,
        }
    }
}

/// Whether the status is 400 or above.
#[inline]
pub fn is_failure(status: StatusCode) -> bool {
    status.as_u16() >= 400
}
