use std::fmt;

use bytes::Bytes;
use http::Response;
use tower_steady_dedupe::{Ending, Finished};
use tower_steady_wire::headers::{GRPC_STATUS, is_grpc};

use super::{classify, content::Content};

/// What was found to have become of a request whose outcome was unknown.
pub enum Resolution {
    /// It took effect or was refused for good, and this becomes its recorded reply. A reply that
    /// says neither, such as a 503, a 429 or a 302, counts as `Unknown`.
    ///
    /// For gRPC, give the content type and the framed message; the status is `OK` unless a header
    /// says otherwise.
    Finished(Response<Bytes>),
    /// It had no effect, so it may run.
    NotApplied,
    /// It is still not known.
    Unknown,
}

impl Resolution {
    /// How the request ended, with its reply if it has one.
    pub(super) fn classify(self) -> Finished<Option<Box<Response<Content>>>> {
        let without_reply = |ending| Finished { ending, data: Bytes::new(), value: None };
        let reply = match self {
            Self::Finished(reply) => reply,
            Self::NotApplied => return without_reply(Ending::NotApplied),
            Self::Unknown => return without_reply(Ending::Unknown),
        };
        let needs_status = is_grpc(reply.headers()) && !reply.headers().contains_key(GRPC_STATUS);
        let trailers =
            needs_status.then(|| Box::new([(GRPC_STATUS, 0.into())].into_iter().collect()));
        let reply = reply.map(|data| Content::Whole { data, trailers });
        let classified = classify::reply(reply, usize::MAX);
        match classified.ending {
            Ending::Success | Ending::Refusal => classified.map(Some),
            _ => without_reply(Ending::Unknown),
        }
    }
}

impl fmt::Debug for Resolution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Finished(reply) => write!(f, "Finished({})", reply.status()),
            Self::NotApplied => f.write_str("NotApplied"),
            Self::Unknown => f.write_str("Unknown"),
        }
    }
}
