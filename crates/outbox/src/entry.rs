//! An entry as an operator sees it.

use std::{fmt, time::Duration};

use bytes::Bytes;
use serde::de::DeserializeOwned;
use tower_steady_core::IdempotencyKey;
use tower_steady_dedupe::{Unreadable, internal::typed};

use crate::{state::between, store::Row};

/// An entry that had not been delivered when it was listed.
#[derive(Clone)]
#[non_exhaustive]
pub struct OutboxEntry {
    /// Its place in the store.
    pub id: i64,
    /// The fencing token. It changes with each claim, and when a claim ends.
    pub token: i64,
    /// The key that it is sent under.
    pub key: IdempotencyKey,
    /// Its destination's name, which is empty if it was given none.
    pub destination: String,
    /// The label that it was added with.
    pub label: Option<String>,
    /// How many times a relay has claimed it.
    pub attempts: u32,
    /// The time since it was first due.
    pub age: Duration,
    /// The time left of its delay, of the pause before its next attempt, or of a relay's lease.
    pub due_in: Duration,
    /// The time since the first claim that may have led to an effect, apart from the present one.
    pub in_doubt_for: Option<Duration>,
    /// Why it is set aside, if it is.
    pub reason: Option<SetAsideReason>,
    /// The payload as it is stored.
    pub data: Bytes,
}

impl OutboxEntry {
    pub(crate) fn new(row: Row, now: i64) -> Self {
        Self {
            id: row.id,
            token: row.token,
            key: row.key,
            destination: row.destination,
            label: row.label,
            attempts: row.attempts,
            age: between(row.added_at, now),
            due_in: between(now, row.due_at),
            in_doubt_for: row.doubted_at.map(|doubted_at| between(doubted_at, now)),
            reason: row.reason,
            data: row.payload,
        }
    }

    /// The payload that it was added with.
    ///
    /// # Errors
    ///
    /// If that is not a `P`.
    pub fn payload<P: DeserializeOwned>(&self) -> Result<P, Unreadable> {
        typed::decode(&self.data)
    }
}

/// Why no relay will send an entry again by itself. Stores keep the number, which never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SetAsideReason {
    /// The entry may have applied, and sending it again is unsafe or of no use.
    Unknown = 0,
    /// The dependency refused the entry, which had no effect.
    Refused = 1,
    /// The entry's payload does not fit the relay's type. It had no effect.
    Unreadable = 2,
    /// The entry reached the outbox's [`max_age`](crate::Outbox::max_age). It had no effect.
    Expired = 3,
}

impl SetAsideReason {
    /// The reason with this number. A later release's counts as unknown.
    pub fn from_number(number: i64) -> Self {
        let known = [Self::Refused, Self::Unreadable, Self::Expired];
        known.into_iter().find(|&reason| reason as i64 == number).unwrap_or(Self::Unknown)
    }

    /// The name used in metrics and logs.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Unknown => "unknown",
            Self::Refused => "refused",
            Self::Unreadable => "unreadable",
            Self::Expired => "expired",
        }
    }
}

impl fmt::Debug for OutboxEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OutboxEntry")
            .field("operation_id", &self.key.operation_id())
            .field("destination", &self.destination)
            .field("label", &self.label)
            .field("attempts", &self.attempts)
            .field("age", &self.age)
            .field("due_in", &self.due_in)
            .field("reason", &self.reason)
            .finish_non_exhaustive()
    }
}
