//! Entries that commit with a transaction, and are delivered after it.
//!
//! An [`Outbox`] is a [`Journal`](crate::journal::Journal) whose entries are written in your own
//! transaction. A [`Relay`] sends them by the journal's rules, and the [`Backlog`] shows what is left.

mod backlog;
mod delivery;
pub mod journal;
mod relay;
mod retries;
pub mod store;

use std::{fmt, sync::Arc, time::Duration};

use serde::{Serialize, de::DeserializeOwned};
use tower_steady_core::{ConfigError, Effect, IdempotencyKey, internal::next_key};

use self::store::{NewEntry, OutboxWriter};
pub use self::{
    backlog::{Backlog, BacklogStats},
    relay::Relay,
    store::{OutboxEntry, SetAsideReason},
};
use tower_steady_dedupe::{StoreError, Unreadable, internal::typed};

const STORE_TIMEOUT: Duration = Duration::from_secs(5);

/// What is to be sent to one dependency once a transaction has committed. `C` is the database's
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
    settings: Settings,
}

#[derive(Clone, Copy, Debug)]
struct Settings {
    window: Duration,
    work_limit: Duration,
    lease: Duration,
    concurrency: u32,
    max_backlog: u64,
    max_per_transaction: u32,
}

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
    /// The outbox holds this many entries.
    #[error("the outbox is full: `max_backlog` is {0}, and that many are waiting or set aside")]
    Full(u64),
    /// The transaction has added this many entries.
    #[error("the transaction has added {0} outbox entries, which is `max_per_transaction`")]
    TooManyEntries(u32),
}

impl<C: Send + 'static> Outbox<C> {
    /// The outbox for the dependency called `name`, which remembers each key for `window`. Give a
    /// window of zero if it ignores keys: then the relay sends nothing again that may have applied.
    /// The stack that it sends through must then have no `dedupe_window` either.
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
            concurrency: 64,
            max_backlog: 1_000_000,
            max_per_transaction: 10_000,
        };
        let writer = Arc::new(store);
        Ok(Self { backlog: Backlog::new(writer.clone(), name), writer, settings })
    }

    /// How long a delivery may run before it is cancelled: 60 s unless set.
    ///
    /// # Errors
    ///
    /// If it is not from 1 ms to a day.
    pub fn work_limit(mut self, limit: Duration) -> Result<Self, ConfigError> {
        self.settings.work_limit = checked_time("work_limit", limit)?;
        Ok(self)
    }

    /// How long a relay's claim on an entry outlives the relay: 10 s unless set.
    ///
    /// # Errors
    ///
    /// If it is not from 1 ms to a day.
    pub fn lease(mut self, lease: Duration) -> Result<Self, ConfigError> {
        self.settings.lease = checked_time("lease", lease)?;
        Ok(self)
    }

    /// How many entries one relay delivers at once: 64 unless set.
    ///
    /// # Errors
    ///
    /// If it is not from 1 to 10,000.
    pub fn concurrency(mut self, max: u32) -> Result<Self, ConfigError> {
        ConfigError::check((1..=10_000).contains(&max), "concurrency", "must be from 1 to 10,000")?;
        self.settings.concurrency = max;
        Ok(self)
    }

    /// How many entries may be waiting or set aside: a million unless set. Those of open
    /// transactions, and those that other processes added in the last 15 s, may come on top.
    ///
    /// # Errors
    ///
    /// If it is zero.
    pub fn max_backlog(mut self, max: u64) -> Result<Self, ConfigError> {
        ConfigError::check(max > 0, "max_backlog", "must be at least 1")?;
        self.settings.max_backlog = max;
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
        self.settings.max_per_transaction = max;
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
        self.insert(transaction, None, &typed::encode(payload)?).await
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
        let ordering = IdempotencyKey::derive(self.backlog.name(), ordering_key);
        self.insert(transaction, Some(ordering.as_str()), &typed::encode(payload)?).await
    }

    async fn insert(
        &self,
        transaction: &mut C,
        ordering: Option<&str>,
        payload: &[u8],
    ) -> Result<IdempotencyKey, OutboxError> {
        let Settings { max_backlog, max_per_transaction, .. } = self.settings;
        if !self.backlog.make_room(max_backlog).await? {
            return Err(OutboxError::Full(max_backlog));
        }
        // A failover can lose a commit whose entry was delivered. The rerun then has the same key.
        let outbox = self.backlog.name();
        let key = next_key(&[b"outbox", outbox.as_bytes(), payload]);
        let entry = NewEntry { outbox, key: &key, ordering, payload };
        let added = self.writer.add(transaction, entry, max_per_transaction).await?;
        added.then_some(key).ok_or(OutboxError::TooManyEntries(max_per_transaction))
    }

    /// Spawns a relay, which calls `deliver` with each entry's key and payload. Any number of
    /// replicas may run one. `deliver` must pass the key on, and say what became of the entry:
    ///
    /// | Effect | The entry is |
    /// |---|---|
    /// | `Succeeded` | Deleted |
    /// | `NotSent`, `NotApplied` | Sent again later |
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
        let deliver = move |entry: &OutboxEntry| {
            Ok(Box::pin(deliver(entry.key.clone(), entry.payload()?)) as _)
        };
        Relay::spawn(self.backlog.clone(), self.settings, Arc::new(deliver))
    }

    /// The entries that are waiting or set aside.
    pub fn backlog(&self) -> &Backlog {
        &self.backlog
    }
}

fn checked_time(setting: &'static str, time: Duration) -> Result<Duration, ConfigError> {
    let range = Duration::from_millis(1)..=Duration::from_secs(86_400);
    ConfigError::check(range.contains(&time), setting, "must be from 1 ms to a day").map(|()| time)
}

impl<C> Clone for Outbox<C> {
    fn clone(&self) -> Self {
        Self { writer: self.writer.clone(), backlog: self.backlog.clone(), settings: self.settings }
    }
}

impl<C> fmt::Debug for Outbox<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Outbox").field(&self.backlog.name()).field(&self.settings).finish()
    }
}
