//! Adding an entry.

use std::{fmt, time::Duration};

use bytes::Bytes;
use tower_steady_core::{ConfigError, IdempotencyKey, internal::next_key};
use tower_steady_dedupe::{StoreError, Unreadable};

use crate::{
    LONGEST_TIME, Outbox, Settings,
    store::{NewEntry, State},
    trace,
};

const LONGEST_LABEL: usize = 200;

/// Why an entry was not added. Roll the transaction back, so that it does not commit without it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OutboxError {
    /// The database failed.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// The payload cannot be stored.
    #[error("the payload cannot be added to the outbox: {0}")]
    Payload(#[from] Unreadable),
    /// The destination's name or the delay is out of range.
    #[error(transparent)]
    Invalid(#[from] ConfigError),
    /// The entry's destination has this many entries. The transaction is unharmed, so it may go on
    /// without this entry.
    #[error(
        "the destination is full: `max_backlog` is {0}, and that many are waiting or set aside"
    )]
    Full(u64),
    /// The transaction has added this many entries.
    #[error("the transaction has added {0} outbox entries, which is `max_per_transaction`")]
    TooManyEntries(u32),
}

/// An entry that is about to be added. [`Outbox::entry`] makes one.
#[must_use = "nothing is added until `add` is awaited"]
pub struct EntryBuilder<'a, C> {
    outbox: &'a Outbox<C>,
    payload: Result<Bytes, Unreadable>,
    destination: String,
    ordering_key: Option<Vec<u8>>,
    delay: Duration,
    label: Option<String>,
}

impl<'a, C: Send + 'static> EntryBuilder<'a, C> {
    pub(crate) fn new(outbox: &'a Outbox<C>, payload: Result<Bytes, Unreadable>) -> Self {
        let (destination, ordering_key, delay, label) = Default::default();
        Self { outbox, payload, destination, ordering_key, delay, label }
    }

    /// Names its destination: whatever can be slow or down by itself, such as one customer's
    /// endpoint. No destination can delay or fill up another.
    ///
    /// The name has at most 1,024 bytes and no control character. It is logged, so give an id and
    /// not a URL that holds a secret.
    pub fn to(self, destination: impl fmt::Display) -> Self {
        Self { destination: destination.to_string(), ..self }
    }

    /// Entries of one destination with the same `key` are delivered one at a time, in the order
    /// that they were added. One that is delayed or set aside holds up the rest.
    pub fn ordered_by(self, key: impl AsRef<[u8]>) -> Self {
        Self { ordering_key: Some(key.as_ref().into()), ..self }
    }

    /// Sends it no sooner than `delay` from now, which is at most 100 years.
    pub fn after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    /// What logs and listings call it, such as `invoice.paid in_17`. The first 200 characters are
    /// kept, with a space for each control character.
    pub fn label(self, label: impl fmt::Display) -> Self {
        let text = label.to_string().replace(char::is_control, " ");
        Self { label: Some(text.chars().take(LONGEST_LABEL).collect()), ..self }
    }

    /// Adds the entry, as [`Outbox::add`] does.
    ///
    /// # Errors
    ///
    /// If a limit is passed, or the database fails.
    pub async fn add(self, transaction: &mut C) -> Result<IdempotencyKey, OutboxError> {
        let Self { outbox: Outbox { writer, backlog }, destination, delay, .. } = &self;
        let Settings { max_age, max_backlog, max_per_transaction, .. } = backlog.settings;
        let (outbox, payload) = (backlog.name(), self.payload.as_deref().map_err(|it| *it)?);
        let is_valid = destination.len() <= 1024 && !destination.contains(char::is_control);
        let rule = "must have at most 1,024 bytes, and no control character";
        ConfigError::check(is_valid, "destination", rule)?;
        ConfigError::check(*delay <= LONGEST_TIME, "delay", "must be at most 100 years")?;
        if !backlog.make_room(destination).await? {
            return Err(OutboxError::Full(max_backlog));
        }

        // Keys are derived from this, so it is stored data. Neither name can hold a line break.
        let scope = match destination.is_empty() {
            true => outbox.to_owned(),
            false => format!("{outbox}\n{destination}"),
        };
        // The key is derived from the running operation, if there is one. A failover can lose a
        // commit whose entry was already delivered, and the rerun's entry then has the same key.
        let key = next_key(&[b"outbox", scope.as_bytes(), payload]);
        let ordering = self.ordering_key.as_ref().map(|key| IdempotencyKey::derive(&scope, key));
        let trace = trace::current();
        let entry = NewEntry {
            outbox,
            key: &key,
            destination,
            ordering: ordering.as_ref().map(IdempotencyKey::as_str),
            label: self.label.as_deref(),
            trace: trace.as_deref(),
            payload,
            state: if delay.is_zero() { State::Ready } else { State::Delayed },
            delay: *delay,
            max_age,
        };
        let added = writer.add(transaction, entry, max_per_transaction).await?;
        added.then_some(key).ok_or(OutboxError::TooManyEntries(max_per_transaction))
    }
}

impl<C> fmt::Debug for EntryBuilder<'_, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EntryBuilder")
            .field("destination", &self.destination)
            .field("label", &self.label)
            .field("delay", &self.delay)
            .finish_non_exhaustive()
    }
}
