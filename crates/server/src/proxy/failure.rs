//! What the proxy's caller is told of a failure.

use std::io;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Response, StatusCode, header::RETRY_AFTER};
use tower_steady_core::{Error, Outcome, Report, Stop};
use tower_steady_http::internal::is_timeout;
use tower_steady_retry::RateLimited;
use tower_steady_wire::{
    Problem,
    headers::{self, IDEMPOTENCY_KEY, REQUEST_OUTCOME},
};

/// A request with a transfer coding other than `chunked`.
#[derive(Debug, thiserror::Error)]
#[error("The only transfer coding that is forwarded is `chunked`.")]
pub(super) struct UnsupportedCoding;

/// The response for a call that got none. The error's text is left out, since it may hold an
/// address or a secret.
#[cold]
pub(super) fn error_response(error: &Error, report: &Report, grpc: bool) -> Response<Bytes> {
    if let Some(coding) = error.find::<UnsupportedCoding>() {
        let (status, detail) = (StatusCode::NOT_IMPLEMENTED, coding.to_string());
        return Problem::UnreadableRequest.response_with_status(status, grpc, &detail);
    }
    if let Some(limited) = error.find::<RateLimited>() {
        let detail = format!("The dependency's rate limit had no turn for this call ({report}).");
        let mut response =
            Problem::Overloaded.response_with_status(StatusCode::TOO_MANY_REQUESTS, grpc, &detail);
        if let RateLimited::NoTurnFor(wait) = limited {
            response.headers_mut().insert(RETRY_AFTER, (wait.as_secs_f64().ceil() as u64).into());
        }
        return response;
    }
    let timed_out = is_timeout(error)
        || error.find::<io::Error>().is_some_and(|io| io.kind() == io::ErrorKind::TimedOut);
    let (problem, what) = if timed_out {
        (Problem::DeadlineExceeded, "did not answer in time")
    } else {
        (Problem::BadGateway, "gave no whole response")
    };
    let detail = format!("The dependency {what} ({report}).");
    problem.response(grpc, &detail)
}

/// What would make it safe for the proxy's caller to send its request again.
#[derive(Clone, Copy, Debug)]
pub(super) struct CallerSafety {
    pub(super) idempotent: bool,
    pub(super) keyed: bool,
}

/// Adds the call's outcome and retry advice to the headers or trailers that end a failure.
pub(super) fn annotate(fields: &mut HeaderMap, report: &Report, caller: CallerSafety) {
    if report.outcome == Outcome::Succeeded {
        return;
    }
    headers::set(fields, REQUEST_OUTCOME, Some(HeaderValue::from_static(report.outcome.as_str())));
    // A caller has no other way to learn a key that the stack made, and to reconcile by it.
    if let Outcome::Unknown { key: Some(key) } = &report.outcome {
        headers::set(fields, IDEMPOTENCY_KEY, Some(headers::key_value(key)));
    }
    // The caller must not repeat what was unsafe for this stack to repeat. A key that the stack
    // made does not help, since the caller's retry would get another.
    let could_apply_twice = match &report.outcome {
        Outcome::Unknown { .. } if report.stop == Some(Stop::UnsafeToRepeat) => true,
        Outcome::Unknown { key } => !(caller.idempotent || caller.keyed && key.is_some()),
        _ => false,
    };
    if report.retries_spent() || could_apply_twice {
        headers::forbid_retry(fields);
    }
}
