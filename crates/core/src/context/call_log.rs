//! How a client tells an operation's call log of a write, before sending it.

use std::{fmt, pin::Pin, time::Duration};

use bytes::Bytes;

use crate::{BoxError, IdempotencyKey, Outcome, Safety};

/// Keeps a durable entry for each write that an operation sends, so that a rerun repeats its keys.
/// The dedupe engine puts one in the [`Context`](crate::Context) of transactional work.
pub trait CallLog: Send + Sync {
    /// Notes that `key` was derived for the step with this hash, and is not the caller's own.
    fn key_derived(&self, key: &IdempotencyKey, step: [u8; 16]);

    /// Logs `write`. It may be sent once the future succeeds, and must not be if that fails.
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
}

/// What tells one request from another. Only the dependency and the label are stored as they are.
#[derive(Default)]
pub struct RequestSummary {
    /// The dependency's name. If it is empty, that of the call's budget is used.
    pub dependency: String,
    /// The step as people are shown it. It must hold no secret.
    pub label: String,
    /// Whether the label is a name that the caller gave.
    pub is_named: bool,
    /// Whether the protocol itself says that the request changes the thing at `target`, and is
    /// safe to repeat. Any other [`Safety::Repeatable`] write is one that a rerun may leave out.
    pub is_idempotent: bool,
    /// What it acts on, such as its method and path.
    pub target: String,
    /// Its other parameters, such as a query.
    pub parameters: String,
    /// Its body, if that is known and is the same each time that the request is made.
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
    /// Reports the call's outcome. If this is never called, the write may have applied.
    fn end(self: Box<Self>, outcome: &Outcome);
}
