//! How a client tells an operation's call log of a write, before sending it.

use std::{any::Any, fmt, pin::Pin, time::Duration};

use bytes::Bytes;
use tokio::time::Instant;

use crate::{BoxError, IdempotencyKey, Outcome, Safety};

/// Keeps a durable entry for each write that an operation sends, so that a rerun repeats its keys
/// and meets the same failures. The dedupe engine puts one in the [`Context`](crate::Context) of
/// transactional work.
pub trait CallLog: Any + Send + Sync {
    /// Notes that `key` was just derived for a call, and is not the caller's own.
    fn key_derived(&self, key: &IdempotencyKey);

    /// Logs `write`. It may be sent once the future succeeds, and must not be if that fails. The
    /// error may be an [`EarlierEnding`].
    fn append(&self, write: OutboundWrite) -> PendingEntry;
}

/// An entry that is being written. Dropping it says that the write was not sent.
pub type PendingEntry = Pin<Box<dyn Future<Output = Result<LoggedWrite, BoxError>> + Send>>;

/// A write that is about to be sent.
#[derive(Debug)]
pub struct OutboundWrite {
    /// What is asked.
    pub request: RequestSummary,
    /// What sending it twice would do.
    pub safety: Safety,
    /// Its key, if it has one that the dependency may honour.
    pub key: Option<IdempotencyKey>,
    /// How long the dependency remembers the key, if it is declared to.
    pub window: Option<Duration>,
    /// When the call must be over.
    pub deadline: Option<Instant>,
}

/// What tells one request from another. The dependency, the label and the name are stored as they
/// are, and the rest only as hashes.
#[derive(Default)]
pub struct RequestSummary {
    /// The dependency's name. If it is empty, that of the call's budget is used.
    pub dependency: String,
    /// The request as people are shown it. It must hold no secret.
    pub label: String,
    /// The name that the caller gave the call.
    pub name: Option<String>,
    /// Whether the protocol itself says that the request changes the thing at `target`, and is
    /// safe to repeat. Any other [`Safety::Repeatable`] write is one that a rerun may leave out.
    pub is_idempotent: bool,
    /// Whether the caller says that the effect may stand even if its operation never finishes.
    pub is_harmless: bool,
    /// Whether the caller says that it repeats a call whose outcome was unknown.
    pub is_resend: bool,
    /// Where it goes, such as a scheme and host, if the request says.
    pub origin: String,
    /// What it acts on, such as its method and path.
    pub target: String,
    /// Its other parameters, such as a query.
    pub parameters: String,
    /// The headers that say what is asked, in a fixed order. Their names are stored as they are.
    pub headers: Vec<(String, Vec<u8>)>,
    /// The headers that say who asks. They may change from one run to the next.
    pub credentials: Vec<u8>,
    /// Its body, if that is known and is the same each time that the request is made. With none,
    /// the request is known by its key, which is then never replaced.
    pub body: Option<Bytes>,
}

impl fmt::Debug for RequestSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RequestSummary({}, {})", self.dependency, self.label)
    }
}

/// A write whose entry is durable.
#[derive(Debug)]
pub struct LoggedWrite {
    /// The key to send in place of the derived one, if they differ.
    pub key: Option<IdempotencyKey>,
    /// How much longer the dependency remembers the key, if it is declared to.
    pub window: Option<Duration>,
    /// Whether an earlier call may have applied it.
    pub is_resend: bool,
    /// Where to report the call's outcome.
    pub entry: Box<dyn LogEntry>,
}

/// A write's entry, while its call is under way.
pub trait LogEntry: fmt::Debug + Send + Sync {
    /// Reports the call's last failure, before [`end`](Self::end). `is_final` says that the
    /// dependency refused the request, and would again.
    fn failed(&mut self, is_final: bool, reply: Option<RecordedReply>);

    /// Reports the reply to an unkeyed write that succeeded, before [`end`](Self::end).
    fn succeeded(&mut self, _reply: RecordedReply) {}

    /// Reports that the dependency asked for no request before `wait` has passed.
    fn asked_to_wait(&mut self, _wait: Duration) {}

    /// Reports the call's outcome. If this is never called, the write may have applied.
    fn end(self: Box<Self>, outcome: &Outcome);
}

/// A reply as the log keeps it, less anything that is a credential.
#[derive(Clone)]
pub struct RecordedReply {
    /// Its HTTP status.
    pub status: u16,
    /// Its headers' names and values.
    pub headers: Vec<(String, String)>,
    /// Its body, unless that was too long or could not be searched for credentials.
    pub body: Option<Bytes>,
    /// Whether it refuses only for now, for want of a permission or a quota.
    pub is_deferral: bool,
}

impl fmt::Debug for RecordedReply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RecordedReply({})", self.status)
    }
}

/// How the write ended in an earlier run, which went on to make other writes. It is not sent
/// again, and its caller gets this ending in place of a new one.
#[derive(Debug, thiserror::Error)]
#[error(
    "this write was not sent again: an earlier run saw it end as `{}`, and then made other writes",
    .outcome.as_str()
)]
pub struct EarlierEnding {
    /// What became of it.
    pub outcome: Outcome,
    /// What the dependency answered, if that was kept.
    pub reply: Option<RecordedReply>,
}
