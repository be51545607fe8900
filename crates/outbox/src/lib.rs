//! Entries that commit with a transaction, and are delivered after it.
//!
//! An [`Outbox`] stores entries in your own transaction. A [`Relay`] sends them, fairly among their
//! destinations, and the [`Backlog`] shows what is left. A [`Journal`](journal::Journal) sends an
//! entry at once, by the same rules, and returns the reply.

mod backlog;
mod builder;
mod entry;
pub mod journal;
mod relay;
mod send;
mod state;
pub mod store;
mod trace;

use std::{fmt, sync::Arc, time::Duration};

use serde::{Serialize, de::DeserializeOwned};
use tower_steady_core::{ConfigError, Effect, IdempotencyKey};
use tower_steady_dedupe::internal::typed;

use self::store::OutboxWriter;
pub use self::{
    backlog::{Backlog, BacklogStats, Destination},
    builder::{EntryBuilder, OutboxError},
    entry::{OutboxEntry, SetAsideReason},
    relay::{Delivery, Relay},
};

const STORE_TIMEOUT: Duration = Duration::from_secs(5);
const DAY: Duration = Duration::from_secs(86_400);
const LONGEST_TIME: Duration = DAY.saturating_mul(36_525);

/// What is to be sent once a transaction has committed. `C` is the database's
/// connection, such as `sqlx::PgConnection`. Make one and clone it.
///
/// ```
/// # use std::time::Duration;
/// # use tower_steady_core::Effect;
/// # use tower_steady_outbox::{Outbox, store::OutboxWriter};
/// # async fn example<S: OutboxWriter>(store: S, tx: &mut S::Connection) -> Result<(), tower::BoxError> {
/// let mail = Outbox::new(store, "mail", Duration::from_secs(24 * 3600))?;
/// let relay = mail.relay(async |_key, address: String| {
///     println!("welcome, {address}");
///     Effect::Succeeded
/// });
///
/// mail.add(tx, &"ada@example.com").await?;
/// // Commit, and at shutdown:
/// relay.drain(Duration::from_secs(5)).await;
/// # Ok(()) }
/// ```
pub struct Outbox<C> {
    writer: Arc<dyn OutboxWriter<Connection = C>>,
    backlog: Backlog,
}

#[derive(Clone, Copy, Debug)]
struct Settings {
    window: Duration,
    work_limit: Duration,
    lease: Duration,
    max_age: Duration,
    concurrency: u32,
    total_concurrency: Option<u32>,
    max_backlog: u64,
    max_per_transaction: u32,
}

impl<C: Send + 'static> Outbox<C> {
    /// The outbox called `name`, whose destinations remember each key for `window`. Give a window of
    /// zero if they ignore keys: then nothing that may have applied is sent again.
    ///
    /// The window also binds any stack that a delivery sends through, so its policy needs no
    /// `dedupe_window`. If the policy has one, the shorter of the two holds.
    ///
    /// # Errors
    ///
    /// If the name is empty, is over 255 bytes, or has a control character.
    pub fn new(
        store: impl OutboxWriter<Connection = C>,
        name: &str,
        window: Duration,
    ) -> Result<Self, ConfigError> {
        let valid = (1..=255).contains(&name.len()) && !name.contains(char::is_control);
        ConfigError::check(valid, "name", "must have 1 to 255 bytes, and no control character")?;
        let settings = Settings {
            window,
            work_limit: Duration::from_secs(60),
            lease: Duration::from_secs(10),
            max_age: 7 * DAY,
            concurrency: 64,
            total_concurrency: None,
            max_backlog: 1_000_000,
            max_per_transaction: 10_000,
        };
        let writer = Arc::new(store);
        Ok(Self { backlog: Backlog::new(writer.clone(), name, settings), writer })
    }

    /// How long a delivery may run before it is cancelled: 60 s unless set.
    ///
    /// # Errors
    ///
    /// If it is not from 1 ms to a day.
    pub fn work_limit(mut self, limit: Duration) -> Result<Self, ConfigError> {
        self.backlog.settings.work_limit = checked_time("work_limit", limit)?;
        Ok(self)
    }

    /// How long a relay's claim on an entry outlives the relay: 10 s unless set.
    ///
    /// # Errors
    ///
    /// If it is not from 1 ms to a day.
    pub fn lease(mut self, lease: Duration) -> Result<Self, ConfigError> {
        self.backlog.settings.lease = checked_time("lease", lease)?;
        Ok(self)
    }

    /// How long an entry may wait, from when it is first due, before it is set aside: 7 days unless
    /// set. The limit is stored with each entry, when that is added or redriven.
    ///
    /// # Errors
    ///
    /// If it is under 1 ms.
    pub fn max_age(mut self, age: Duration) -> Result<Self, ConfigError> {
        ConfigError::check(age.as_millis() > 0, "max_age", "must be at least 1 ms")?;
        self.backlog.settings.max_age = age.min(LONGEST_TIME);
        Ok(self)
    }

    /// How many entries one relay delivers to one destination at once: 64 unless set. A named
    /// destination starts at two. Each success adds one, and each failure halves the number.
    ///
    /// # Errors
    ///
    /// If it is not from 1 to 10,000.
    pub fn concurrency(mut self, max: u32) -> Result<Self, ConfigError> {
        ConfigError::check((1..=10_000).contains(&max), "concurrency", "must be from 1 to 10,000")?;
        self.backlog.settings.concurrency = max;
        Ok(self)
    }

    /// How many entries one relay delivers at once to all destinations together: 4,096 or twice
    /// [`concurrency`](Self::concurrency), unless set. The last quarter is kept for destinations
    /// with no delivery running.
    ///
    /// Keep it above the number of destinations that may hang at once, and below the process's
    /// limit on open files.
    ///
    /// # Errors
    ///
    /// If it is not from 1 to 100,000.
    pub fn total_concurrency(mut self, max: u32) -> Result<Self, ConfigError> {
        let is_valid = (1..=100_000).contains(&max);
        ConfigError::check(is_valid, "total_concurrency", "must be from 1 to 100,000")?;
        self.backlog.settings.total_concurrency = Some(max);
        Ok(self)
    }

    /// How many entries of one destination may be waiting or set aside: a million unless set. Those
    /// of open transactions, and those that other processes added in the last 15 s, may come on top.
    ///
    /// # Errors
    ///
    /// If it is zero.
    pub fn max_backlog(mut self, max: u64) -> Result<Self, ConfigError> {
        ConfigError::check(max > 0, "max_backlog", "must be at least 1")?;
        self.backlog.settings.max_backlog = max;
        Ok(self)
    }

    /// How many entries a transaction, and so an operation, may add to all outboxes together:
    /// 10,000 unless set.
    ///
    /// # Errors
    ///
    /// If it is zero.
    pub fn max_per_transaction(mut self, max: u32) -> Result<Self, ConfigError> {
        ConfigError::check(max > 0, "max_per_transaction", "must be at least 1")?;
        self.backlog.settings.max_per_transaction = max;
        Ok(self)
    }

    /// Adds an entry, which exists only if `transaction` commits, and returns the key that it will
    /// be sent under. Pass `&mut tx`, for a handler's `Tx` or for any transaction on the store's
    /// database.
    ///
    /// # Errors
    ///
    /// If a limit is passed, or the database fails.
    pub async fn add(
        &self,
        transaction: &mut C,
        payload: &impl Serialize,
    ) -> Result<IdempotencyKey, OutboxError> {
        self.entry(payload).add(transaction).await
    }

    /// As [`add`](Self::add), but entries with the same `ordering_key` are delivered one at a time,
    /// in the order that they were added. One that is set aside holds up the rest.
    ///
    /// # Errors
    ///
    /// If a limit is passed, or the database fails.
    pub async fn add_ordered(
        &self,
        transaction: &mut C,
        ordering_key: impl AsRef<[u8]>,
        payload: &impl Serialize,
    ) -> Result<IdempotencyKey, OutboxError> {
        self.entry(payload).ordered_by(ordering_key).add(transaction).await
    }

    /// Begins an entry that has a destination, an ordering key, a delay or a label.
    ///
    /// ```
    /// # use {std::time::Duration, tower_steady_outbox::{Outbox, OutboxError}};
    /// # async fn example<C: Send + 'static>(outbox: Outbox<C>, tx: &mut C) -> Result<(), OutboxError> {
    /// let entry = outbox.entry(&"your trial ends tomorrow").to("tenant-17").label("reminder");
    /// entry.after(Duration::from_secs(13 * 86_400)).add(tx).await?;
    /// # Ok(()) }
    /// ```
    pub fn entry(&self, payload: &(impl Serialize + ?Sized)) -> EntryBuilder<'_, C> {
        EntryBuilder::new(self, typed::encode(&payload))
    }

    /// Spawns a relay, which calls `deliver` with each entry's key and payload. Any number of
    /// replicas may run one. `deliver` must pass the key on, and say what became of the entry:
    ///
    /// | Effect | The entry is |
    /// |---|---|
    /// | `Succeeded` | Deleted |
    /// | `NotSent`, `NotApplied` | Sent again later, until its [`max_age`](Self::max_age) |
    /// | `Refused`, `RefusalReplayed` | Set aside |
    /// | `Unknown`, a panic, a timeout, a crash | Sent again within the window, and then set aside |
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn relay<P, F>(
        &self,
        deliver: impl Fn(IdempotencyKey, P) -> F + Send + Sync + 'static,
    ) -> Relay
    where
        P: DeserializeOwned,
        F: Future<Output = Effect> + Send + 'static,
    {
        self.relay_with(move |delivery, payload| deliver(delivery.key, payload))
    }

    /// As [`relay`](Self::relay), but `deliver` is given the whole [`Delivery`]: the key, the
    /// destination, the attempt's number and more.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn relay_with<P, F>(
        &self,
        deliver: impl Fn(Delivery, P) -> F + Send + Sync + 'static,
    ) -> Relay
    where
        P: DeserializeOwned,
        F: Future<Output = Effect> + Send + 'static,
    {
        let deliver = move |delivery, payload: &[u8]| {
            Ok(Box::pin(deliver(delivery, typed::decode(payload)?)) as _)
        };
        Relay::spawn(self.backlog.clone(), Box::new(deliver))
    }

    /// The entries that are waiting or set aside.
    pub fn backlog(&self) -> &Backlog {
        &self.backlog
    }
}

fn checked_time(setting: &'static str, time: Duration) -> Result<Duration, ConfigError> {
    let range = Duration::from_millis(1)..=DAY;
    ConfigError::check(range.contains(&time), setting, "must be from 1 ms to a day").map(|()| time)
}

impl<C> Clone for Outbox<C> {
    fn clone(&self) -> Self {
        Self { writer: self.writer.clone(), backlog: self.backlog.clone() }
    }
}

impl<C> fmt::Debug for Outbox<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Outbox").field(&self.backlog.name()).field(&self.backlog.settings).finish()
    }
}
