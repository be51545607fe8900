//! What an outbox needs of a database.

use std::{fmt, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use serde::de::DeserializeOwned;
use tower_steady_core::IdempotencyKey;

use super::BacklogStats;
use tower_steady_dedupe::{StoreError, Unreadable, internal::typed};

/// The entries of any number of outboxes, with time judged by the store's own clock.
#[async_trait]
pub trait OutboxStore: fmt::Debug + Send + Sync + 'static {
    /// Applies the settlements and then makes the claim, with one commit.
    async fn settle_and_claim(
        &self,
        outbox: &str,
        settlements: &[Settlement],
        claim: ClaimRequest,
    ) -> Result<Claimed, StoreError>;

    /// Counts the entries.
    async fn stats(&self, outbox: &str) -> Result<BacklogStats, StoreError>;

    /// Reads the next few entries that are set aside, by rising id, from the first above `after`.
    async fn set_aside(&self, outbox: &str, after: i64) -> Result<Vec<OutboxEntry>, StoreError>;

    /// Yields whenever a claim may find something new. It may miss some, since relays also poll.
    fn wakeups(&self, outbox: &str) -> BoxStream<'static, ()>;
}

/// A store that can add entries in a transaction of the application's.
#[async_trait]
pub trait OutboxWriter: OutboxStore {
    /// What the transaction runs on.
    type Connection: Send + 'static;

    /// Adds the entry, or returns false if the transaction has added `limit` already.
    async fn add(
        &self,
        transaction: &mut Self::Connection,
        entry: NewEntry<'_>,
        limit: u32,
    ) -> Result<bool, StoreError>;
}

/// An entry to be added.
#[derive(Clone, Copy)]
pub struct NewEntry<'a> {
    /// The outbox's name.
    pub outbox: &'a str,
    /// The key to send it under.
    pub key: &'a IdempotencyKey,
    /// A hash of the outbox's name and the ordering key. Of the entries that share one, only the
    /// first may be claimed, and no other until that is removed.
    pub ordering: Option<&'a str>,
    /// The payload, with its format's version.
    pub payload: &'a [u8],
}

/// An entry that has not been delivered.
#[derive(Clone)]
pub struct OutboxEntry {
    /// Its place in the store.
    pub id: i64,
    /// The fencing token. It changes with each claim, and each settlement but a renewal.
    pub token: i64,
    /// The key that it is sent under.
    pub key: IdempotencyKey,
    /// How many times a relay has claimed it.
    pub attempts: u32,
    /// The time since it was added.
    pub age: Duration,
    /// The time since the first claim that may have led to an effect, apart from the present one.
    pub in_doubt_for: Option<Duration>,
    /// Why it is set aside, if it is.
    pub reason: Option<SetAsideReason>,
    /// The payload as it is stored.
    pub data: Bytes,
}

impl OutboxEntry {
    /// The payload that it was added with.
    ///
    /// # Errors
    ///
    /// If that is not a `P`.
    pub fn payload<P: DeserializeOwned>(&self) -> Result<P, Unreadable> {
        typed::decode(&self.data)
    }

    pub(super) fn settlement(&self, action: Action) -> Settlement {
        Settlement { id: self.id, token: self.token, key: self.key.clone(), action }
    }
}

/// Why no relay will send an entry again by itself. Stores keep the number, which never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SetAsideReason {
    /// It may have applied, and sending it again is unsafe or of no use.
    Unknown = 0,
    /// The dependency refused it, and it had no effect.
    Refused = 1,
    /// Its payload does not fit the relay's type, and it had no effect.
    Unreadable = 2,
}

impl SetAsideReason {
    /// The reason with this number. A later release's counts as unknown.
    pub fn from_number(number: i64) -> Self {
        let known = [Self::Refused, Self::Unreadable].into_iter().find(|&it| it as i64 == number);
        known.unwrap_or(Self::Unknown)
    }

    /// The name used in metrics and logs.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Unknown => "unknown",
            Self::Refused => "refused",
            Self::Unreadable => "unreadable",
        }
    }
}

/// A change to an entry that is claimed or set aside.
#[derive(Clone, Debug)]
pub struct Settlement {
    /// The entry.
    pub id: i64,
    /// Only a removal applies if the entry has another token.
    pub token: i64,
    /// A removal applies only if the entry has this key. Any other action gives it this key.
    pub key: IdempotencyKey,
    /// What to do.
    pub action: Action,
}

/// What a [`Settlement`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Deletes the entry.
    Remove,
    /// Makes its claim last for this long from now.
    Renew(Duration),
    /// Ends its claim, or puts it back if it was set aside.
    Retry {
        /// When it may be claimed again.
        after: Duration,
        /// Whether this claim may have led to an effect. An earlier doubt stays either way.
        in_doubt: bool,
    },
    /// Sets it aside. The reason takes the place of any doubt.
    SetAside(SetAsideReason),
}

/// Which entries to claim. An entry whose lease has lapsed is due, and in doubt since that claim.
#[derive(Clone, Copy, Debug, Default)]
pub struct ClaimRequest {
    /// The token to give them, from 1 to 2^62.
    pub token: i64,
    /// How long the claim lasts.
    pub lease: Duration,
    /// The most entries to claim.
    pub limit: u32,
    /// How many of those may have been claimed before. They go first.
    pub retries: u32,
    /// The token of a claim whose reply was lost. Its entries were not sent, and are due again.
    pub lost: Option<i64>,
}

/// The result of a [`ClaimRequest`].
#[derive(Clone, Debug, Default)]
pub struct Claimed {
    /// The entries to deliver.
    pub entries: Vec<OutboxEntry>,
    /// Whether some of the limit went on entries that must wait their turn, so more may be due.
    pub more: bool,
}

impl fmt::Debug for NewEntry<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NewEntry({}, operation {})", self.outbox, self.key.operation_id())
    }
}

impl fmt::Debug for OutboxEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (operation, Self { attempts, age, reason, .. }) = (self.key.operation_id(), self);
        write!(f, "OutboxEntry(operation {operation}, {attempts} attempts, {age:?}, {reason:?})")
    }
}
