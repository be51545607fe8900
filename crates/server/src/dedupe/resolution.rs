//! A [`Resolution`] of a request, as its record.

use bytes::Bytes;
use http::{Response, StatusCode};
use tower_steady_dedupe::{Ending, Finished};
use tower_steady_wire::headers::{GRPC_STATUS, is_grpc};

use super::{classify, content::Content};

/// What was found to have become of a request whose outcome was unknown. A finished one's result is
/// its reply, and a refused one is answered with 410 and the reason.
pub type Resolution = tower_steady_dedupe::Resolution<Response<Bytes>>;

/// How the request ended, with its reply if it has one. One that may be rerun has not yet applied.
pub(super) fn classify(found: Resolution) -> Finished<Option<Box<Response<Content>>>> {
    let without_reply = |ending| Finished { ending, data: Bytes::new(), value: None };
    let reply = match found {
        Resolution::Finished(reply) => reply,
        Resolution::Refused(reason) => {
            let head = Response::builder().status(StatusCode::GONE);
            let head = head.header(http::header::CONTENT_TYPE, "text/plain; charset=utf-8");
            head.body(reason.into()).expect("a valid head")
        }
        Resolution::NotApplied | Resolution::Rerun => return without_reply(Ending::NotApplied),
        Resolution::Unknown => return without_reply(Ending::Unknown),
    };
    let needs_status = is_grpc(reply.headers()) && !reply.headers().contains_key(GRPC_STATUS);
    let trailers = needs_status.then(|| Box::new([(GRPC_STATUS, 0.into())].into_iter().collect()));
    let reply = reply.map(|data| Content::Whole { data, trailers });
    let classified = classify::reply(reply, usize::MAX);
    match classified.ending {
        Ending::Success | Ending::Refusal => classified.map(Some),
        _ => without_reply(Ending::Unknown),
    }
}
