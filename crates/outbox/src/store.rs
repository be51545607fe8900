//! What an outbox needs of a database: rows to read and write. The outbox itself decides what
//! becomes of each row.
//!
//! Times are milliseconds since 1970, by the store's own clock.

use std::{collections::BTreeMap, fmt, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use tower_steady_core::IdempotencyKey;
use tower_steady_dedupe::StoreError;

use crate::{BacklogStats, SetAsideReason};

/// The most bytes of a payload that [`OutboxTransaction::ready`] reads with its row.
pub const SMALL_PAYLOAD: usize = 32 << 10;

/// The entries of any number of outboxes.
#[async_trait]
pub trait OutboxStore: fmt::Debug + Send + Sync + 'static {
    /// Begins a transaction, once no other such transaction on this outbox is open.
    async fn lock(&self, outbox: &str) -> Result<Box<dyn OutboxTransaction>, StoreError>;

    /// Counts the entries of each destination that has any, or of only one.
    async fn stats(
        &self,
        outbox: &str,
        destination: Option<&str>,
    ) -> Result<Vec<(String, BacklogStats)>, StoreError>;

    /// Reads the next few rows that match, by rising id, from the first above `after`.
    async fn list(
        &self,
        outbox: &str,
        destination: Option<&str>,
        filter: Filter,
        after: i64,
    ) -> Result<Page, StoreError>;

    /// Yields whenever an entry may have been added. It may miss some, since relays also poll.
    fn wakeups(&self, outbox: &str) -> BoxStream<'static, ()>;
}

/// A transaction on one outbox. Each call sees all that was committed before the call. Dropping the
/// transaction rolls it back. A call with an empty batch should cost no round trip.
#[async_trait]
pub trait OutboxTransaction: Send {
    /// The time at which the transaction began.
    fn now(&self) -> i64;

    /// Reads the rows with these ids, without their payloads.
    async fn rows(&mut self, ids: &[i64]) -> Result<Vec<Row>, StoreError>;

    /// Reads the rows whose time has come, without their payloads. There are three kinds, and it
    /// reads the earliest `limit` of each, so that a flood of one kind holds up no other:
    ///
    /// - scheduled rows whose `due_at` has come;
    /// - delayed rows whose `due_at` has come;
    /// - rows that are ready or behind, and whose `expires_at` has come.
    async fn due(&mut self, limit: u32) -> Result<Vec<Row>, StoreError>;

    /// Names up to `limit` destinations that have a row in `queue`, in the store's order of names,
    /// from the first that is not before `from`.
    async fn destinations(
        &mut self,
        queue: Queue,
        from: &str,
        limit: u32,
    ) -> Result<Vec<String>, StoreError>;

    /// Reads up to the given number of rows from the front of each destination's `queue`, unless
    /// that destination is paused. A payload over [`SMALL_PAYLOAD`] is left empty.
    async fn ready(&mut self, queue: Queue, asked: &[(&str, u32)]) -> Result<Vec<Row>, StoreError>;

    /// Reads the payloads of the rows with these ids.
    async fn payloads(&mut self, ids: &[i64]) -> Result<BTreeMap<i64, Bytes>, StoreError>;

    /// Of these ordered rows, the ids of those that may follow a row which is not yet committed.
    async fn behind_uncommitted(&mut self, ids: &[i64]) -> Result<Vec<i64>, StoreError>;

    /// Reads the first row of each ordering key, without its payload. That is the row with an
    /// attempt, or else the one with the lowest id.
    async fn firsts(&mut self, orderings: &[&str]) -> Result<Vec<Row>, StoreError>;

    /// Writes each row's `key`, and its fields from `state` on, if the stored row has the token
    /// that is given beside it.
    async fn update(&mut self, rows: &[(i64, Row)]) -> Result<(), StoreError>;

    /// Deletes each row, if the stored row has its id and key.
    async fn delete(&mut self, rows: &[&Row]) -> Result<(), StoreError>;

    /// When the last pause ends, for each of these destinations that has had one.
    async fn pauses(&mut self, destinations: &[&str]) -> Result<BTreeMap<String, i64>, StoreError>;

    /// Sets when each destination's pause ends.
    async fn pause(&mut self, ends: &[(&str, i64)]) -> Result<(), StoreError>;

    /// Commits.
    async fn commit(self: Box<Self>) -> Result<(), StoreError>;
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

/// An entry to be added. Its fields are those of a [`Row`].
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "`Row` documents them")]
pub struct NewEntry<'a> {
    /// The outbox's name.
    pub outbox: &'a str,
    pub key: &'a IdempotencyKey,
    pub destination: &'a str,
    pub ordering: Option<&'a str>,
    pub label: Option<&'a str>,
    pub trace: Option<&'a str>,
    pub payload: &'a [u8],
    pub state: State,
    /// The time from now to its `added_at` and its `due_at`.
    pub delay: Duration,
    /// The time from then to its `expires_at`.
    pub max_age: Duration,
}

/// An entry as it is stored.
#[derive(Clone)]
pub struct Row {
    /// Ids rise as entries are added.
    pub id: i64,
    /// The key that it is sent under.
    pub key: IdempotencyKey,
    /// Its destination's name, which is empty for the outbox's own.
    pub destination: String,
    /// A hash of the outbox's name, the destination and the ordering key.
    pub ordering: Option<String>,
    /// What people know it by.
    pub label: Option<String>,
    /// The trace context that it was added in, as header lines.
    pub trace: Option<String>,
    /// The payload, with its format's version.
    pub payload: Bytes,
    /// When it was first due.
    pub added_at: i64,
    /// Where it waits.
    pub state: State,
    /// The fencing token. It changes with each claim, and when a claim ends.
    pub token: i64,
    /// How many times a relay has claimed it.
    pub attempts: u32,
    /// Why it is set aside, if it is.
    pub reason: Option<SetAsideReason>,
    /// The end of its delay, lease or pause. It is zero if the row is set aside.
    pub due_at: i64,
    /// When it was claimed, until that claim is settled.
    pub claimed_at: Option<i64>,
    /// The time of the first claim that may have led to an effect.
    pub doubted_at: Option<i64>,
    /// Whether a claim lapsed before it was settled, so that nobody knows what was sent under it.
    pub was_abandoned: bool,
    /// When it is too old to send.
    pub expires_at: Option<i64>,
}

/// Where a row waits. Stores keep the number, which never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The row waits for an operator.
    SetAside = 0,
    /// The row waits for its `due_at`: it is claimed, or is to be tried again.
    Scheduled = 1,
    /// The row waits in one of its destination's two [queues](Queue).
    Ready = 2,
    /// The row waits for an earlier row of its ordering key.
    Behind = 3,
    /// The row was added with a delay, and waits for its `due_at`.
    Delayed = 4,
}

impl State {
    /// The state with this number.
    pub fn from_number(number: i64) -> Option<Self> {
        let all = [Self::SetAside, Self::Scheduled, Self::Ready, Self::Behind, Self::Delayed];
        all.into_iter().find(|&state| state as i64 == number)
    }
}

/// One part of a destination's ready rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// The rows with no attempt, by rising id.
    New = 0,
    /// The other rows, by rising attempts and then by falling id, so that old failures go last.
    Repeats = 1,
}

/// Which rows to list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    /// The rows that are set aside.
    SetAside = 0,
    /// The rows that are not set aside.
    Waiting = 1,
}

/// Some rows of a listing.
#[derive(Clone, Debug, Default)]
pub struct Page {
    /// When they were read.
    pub now: i64,
    /// It is empty at the end of the listing.
    pub rows: Vec<Row>,
}

impl fmt::Debug for NewEntry<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NewEntry({}, operation {})", self.outbox, self.key.operation_id())
    }
}

impl fmt::Debug for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, state, attempts, .. } = self;
        write!(f, "Row({id}, {state:?}, {attempts} attempts)")
    }
}
