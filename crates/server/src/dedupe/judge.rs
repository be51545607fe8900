//! How a handler's reply says that it ended.

use http::{HeaderMap, Response, StatusCode, header::CONTENT_TYPE, response::Parts};
use tower_steady_core::Report;
use tower_steady_dedupe::{Ending, Finished};
use tower_steady_http::{
    headers::{self, GRPC_MESSAGE, GRPC_STATUS, admit_doubt, admits_doubt, disown},
    status::is_moved,
};

use super::{content::Content, recorded};

/// A response extension by which a handler vouches that its failure had no effect. Nothing is
/// recorded, and a retry runs the handler again. On a 301, 307 or 308, it leaves the key free for
/// the new location.
///
/// With axum, put it in the response's tuple: `(StatusCode::SERVICE_UNAVAILABLE, NotApplied, "…")`.
/// With tonic, return `NotApplied::status(Status::unavailable("…"))`.
#[derive(Clone, Copy, Debug)]
pub struct NotApplied;

#[cfg(feature = "tonic")]
impl NotApplied {
    /// Marks a status, which has no room for an extension.
    pub fn status(mut status: tonic::Status) -> tonic::Status {
        let metadata = status.metadata_mut();
        metadata.insert(NOT_APPLIED, tonic::metadata::MetadataValue::from_static("true"));
        status
    }
}

/// The mark on a status. It never leaves the server, where a proxy could pass it on as its own.
const NOT_APPLIED: &str = "steady-not-applied";

/// How the bodies of axum's rejections begin. Nothing else tells them from a handler's refusal.
const AXUM_REJECTIONS: [&str; 12] = [
    "Expected request with `Content-Type",
    "Failed to buffer the request body",
    "Failed to deserialize form",
    "Failed to deserialize query string",
    "Failed to deserialize the JSON body",
    "Failed to parse the request body as JSON",
    "Form requests must have `Content-Type",
    "Invalid URL: ",
    "Invalid `boundary` for `multipart/form-data`",
    "Missing request extension: ",
    "Request body didn't contain valid UTF-8",
    "Wrong number of path arguments for `Path`",
];

/// Judges a reply, and makes its record, with a body of at most `max_kept` bytes. `wrote` is
/// whether a call that the handler made may have taken effect.
pub(super) fn reply(
    reply: Response<Content>,
    max_kept: usize,
    unrouted: bool,
    wrote: impl FnOnce() -> bool,
) -> Finished<Box<Response<Content>>> {
    let (mut head, mut body) = reply.into_parts();
    disown(&mut head.headers);
    body.trailers().into_iter().for_each(disown);
    let ending = ending(&mut head, &mut body, unrouted);
    // It is still a refusal to the engine, which must not undo kept writes or run it again.
    if matches!(ending, Ending::Refusal | Ending::Deferral) && wrote() {
        admit_doubt(&mut head.headers);
    }
    let (kept, trailers) = match &body {
        Content::Whole { data, trailers } => {
            ((data.len() <= max_kept).then_some(&data[..]), trailers.as_deref())
        }
        Content::TooLarge(_) => (None, None),
    };
    let data = recorded::encode(head.status, &head.headers, kept, trailers);
    Finished { ending, data, value: Box::new(Response::from_parts(head, body)) }
}

/// Takes any "not applied" mark off the reply, and puts any doubt in its headers.
fn ending(head: &mut Parts, body: &mut Content, unrouted: bool) -> Ending {
    // A child's response, returned whole, says nothing of what the handler did first.
    let child = head.extensions.get::<Report>().map(|report| report.outcome.is_unknown());
    let grpc = head.status == StatusCode::OK && is_grpc_reply(&head.headers);
    let (ending, marked) = if grpc {
        let last = body.trailers().unwrap_or(&mut head.headers);
        (by_grpc_status(last), last.remove(NOT_APPLIED).is_some())
    } else if child.is_none() && body.data().is_some_and(|data| is_rejection(head, data, unrouted))
    {
        (Ending::NotApplied, false)
    } else {
        (by_status(head.status), false)
    };
    if ending == Ending::Success {
        return ending;
    }
    let vouched = head.extensions.remove::<NotApplied>().is_some() || marked;
    if child == Some(true)
        || admits_doubt(&head.headers)
        || body.trailers().is_some_and(|last| admits_doubt(last))
    {
        admit_doubt(&mut head.headers);
        return if ending == Ending::Redirect { ending } else { Ending::Failure };
    }
    if vouched { Ending::NotApplied } else { ending }
}

pub(super) fn is_grpc_reply(headers: &HeaderMap) -> bool {
    headers::is_grpc(headers) || headers.contains_key(GRPC_STATUS)
}

pub(crate) fn by_status(status: StatusCode) -> Ending {
    match status.as_u16() {
        _ if is_moved(status) => Ending::Redirect,
        ..400 => Ending::Success,
        401 | 403 | 408 | 425 | 429 => Ending::Deferral,
        // 499 says that the work was cancelled, perhaps too late.
        400..499 => Ending::Refusal,
        _ => Ending::Failure,
    }
}

fn by_grpc_status(last: &HeaderMap) -> Ending {
    match headers::text(last, GRPC_STATUS).and_then(|code| code.parse().ok()) {
        Some(0) => Ending::Success,
        _ if tower_steady_http::grpc::may_be_oversized_reply(last) => Ending::Failure,
        // INVALID_ARGUMENT, NOT_FOUND, ALREADY_EXISTS, FAILED_PRECONDITION, OUT_OF_RANGE
        Some(3 | 5 | 6 | 9 | 11) => Ending::Refusal,
        // PERMISSION_DENIED, RESOURCE_EXHAUSTED, ABORTED, UNAUTHENTICATED
        Some(7 | 8 | 10 | 16) => Ending::Deferral,
        // tonic's UNIMPLEMENTED for a method that it cannot route
        Some(12) if !last.contains_key(GRPC_MESSAGE) => Ending::NotApplied,
        _ => Ending::Failure,
    }
}

/// Whether the framework refused the request before a handler started.
fn is_rejection(head: &Parts, body: &[u8], unrouted: bool) -> bool {
    match head.status.as_u16() {
        404 => unrouted && body.is_empty(),
        405 => body.is_empty(),
        400 | 413 | 415 | 422 | 500 => {
            headers::text(&head.headers, CONTENT_TYPE) == Some("text/plain; charset=utf-8")
                && AXUM_REJECTIONS.iter().any(|start| body.starts_with(start.as_bytes()))
        }
        _ => false,
    }
}

/// Whether axum found no route for a request. Around a whole router, there is no telling.
#[cfg(feature = "axum")]
pub(super) fn is_unrouted(request: &http::request::Parts) -> bool {
    use axum::extract::{MatchedPath, OriginalUri};
    request.extensions.get::<MatchedPath>().is_none()
        && request.extensions.get::<OriginalUri>().is_some()
}

#[cfg(not(feature = "axum"))]
pub(super) fn is_unrouted(_: &http::request::Parts) -> bool {
    false
}
