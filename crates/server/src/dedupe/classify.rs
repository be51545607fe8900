//! Classifying a handler's reply.

use http::{HeaderMap, Response, StatusCode, response::Parts};
use tower_steady_core::Report;
use tower_steady_dedupe::{Ending, Finished};
use tower_steady_wire::{
    grpc,
    headers::{self, GRPC_STATUS, REQUEST_OUTCOME, admit_doubt, admits_doubt, disown},
    status::Meaning,
};

use super::{content::Content, recorded};
use crate::proxy::Proxied;

/// A response extension by which a handler declares that its failure had no effect. Nothing is
/// recorded, and a retry runs the handler again. On a redirect other than 303, it leaves the key
/// free for the new location.
///
/// With axum, put it in the response's tuple: `(StatusCode::SERVICE_UNAVAILABLE, NotApplied, "…")`,
/// or `(NotApplied, rejection)`. With tonic, return `NotApplied::status(Status::unavailable("…"))`.
///
/// ```
/// # use {http::Response, tower_steady_server::dedupe::NotApplied};
/// let busy = Response::builder().status(503).extension(NotApplied).body("try again later")?;
/// # Ok::<(), http::Error>(())
/// ```
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the request had no effect")]
pub struct NotApplied;

#[cfg(feature = "tonic")]
impl NotApplied {
    /// Marks a status that a handler returns. It has no effect on one that ends a stream.
    ///
    /// The mark replaces the status's source, which is never sent. So a caller that passes the
    /// status on does not declare the same of its own work.
    pub fn status(mut status: tonic::Status) -> tonic::Status {
        status.set_source(std::sync::Arc::new(Self));
        status
    }
}

/// Classifies a reply, and makes its record, with a body of at most `max_kept` bytes.
pub(super) fn reply(reply: Response<Content>, max_kept: usize) -> Finished<Box<Response<Content>>> {
    let (mut head, mut body) = reply.into_parts();
    let ending = ending(&mut head, &mut body);
    disown(&mut head.headers);
    body.trailers().into_iter().for_each(disown);
    let (kept, trailers) = match &body {
        Content::Whole { data, trailers } => {
            ((data.len() <= max_kept).then_some(&data[..]), trailers.as_deref())
        }
        Content::TooLarge(_) => (None, None),
    };
    let data = recorded::encode(head.status, &head.headers, kept, trailers);
    Finished { ending, data, value: Box::new(Response::from_parts(head, body)) }
}

/// Also sets `request-outcome: unknown` in the head, if any part of the reply says that.
fn ending(head: &mut Parts, body: &mut Content) -> Ending {
    // If the handler returns a dependency's response as its own, that response's outcome says
    // nothing of what the handler did first.
    let child = head.extensions.get::<Report>().map(|report| report.outcome.is_unknown());
    let proxied = child.is_none() && head.extensions.get::<Proxied>().is_some();
    let trailers = body.trailers().map(|trailers| &*trailers);
    let (meaning, last) = if head.status == StatusCode::OK && is_grpc_reply(&head.headers) {
        let last = trailers.unwrap_or(&head.headers);
        (grpc_meaning(last), last)
    } else {
        (Meaning::of_status(head.status), &head.headers)
    };
    let ending = match meaning {
        // A proxy's classifier can find a failure in a 200.
        Meaning::Done if proxied && headers::has(last, &REQUEST_OUTCOME) => Ending::Failure,
        Meaning::Done => return Ending::Success,
        // Many apps answer a form that they have accepted with a 302, so this is no fault to list.
        Meaning::Redirected if proxied => return Ending::Success,
        Meaning::Redirected => Ending::Redirect,
        Meaning::Refused => Ending::Refusal,
        Meaning::Deferred => Ending::Deferral,
        Meaning::Unknown => Ending::Failure,
    };
    if child == Some(true) || admits_doubt(&head.headers) || trailers.is_some_and(admits_doubt) {
        admit_doubt(&mut head.headers);
        return if ending == Ending::Redirect { ending } else { Ending::Failure };
    }
    // A proxy does no work of its own, so its outcome is the whole request's.
    let proxy_says = |outcome| proxied && headers::says(last, REQUEST_OUTCOME, outcome);
    let may_pass = proxy_says("not-sent") || (proxy_says("failed") && ending != Ending::Refusal);
    if take_not_applied(head) || may_pass { Ending::NotApplied } else { ending }
}

fn take_not_applied(head: &mut Parts) -> bool {
    #[cfg(feature = "tonic")]
    if let Some(status) = head.extensions.get::<tonic::Status>()
        && std::error::Error::source(status).is_some_and(|source| source.is::<NotApplied>())
    {
        head.extensions.remove::<tonic::Status>();
        return true;
    }
    head.extensions.remove::<NotApplied>().is_some()
}

pub(super) fn is_grpc_reply(headers: &HeaderMap) -> bool {
    headers::is_grpc(headers) || headers.contains_key(GRPC_STATUS)
}

fn grpc_meaning(last: &HeaderMap) -> Meaning {
    let code = grpc::code(last).filter(|_| !grpc::may_be_oversized_reply(last));
    code.map_or(Meaning::Unknown, Meaning::of_grpc_code)
}
