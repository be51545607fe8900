use std::fmt;

use bytes::Bytes;
use http::Response;
use tower_steady_dedupe::{Ending, Finished};
use tower_steady_http::headers::{GRPC_STATUS, is_grpc};

use super::{content::Content, judge};

/// What was found to have become of a request whose outcome was unknown.
pub enum Resolution {
    /// It took effect or was refused for good, and this becomes its recorded reply. A reply that
    /// says neither, such as a 503 or a 429, counts as `Unknown`.
    ///
    /// For gRPC, give the content type and the framed message; the status is `OK` unless a header
    /// says otherwise.
    Finished(Response<Bytes>),
    /// It had no effect, so it may run.
    NotApplied,
    /// There is no telling yet.
    Unknown,
}

impl Resolution {
    /// How the request ended, with its reply if it has one.
    pub(super) fn judge(self) -> Finished<Option<Box<Response<Content>>>> {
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
        let judged = judge::reply(reply, usize::MAX, false, || false);
        match judged.ending {
            Ending::Success | Ending::Refusal => judged.map(Some),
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
