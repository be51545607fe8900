//! A client's durable log of the operations that it has begun.
//!
//! A journal sends by the outbox's rules. It keeps its entries as the dedupe engine's records, since
//! it must remember an operation's outcome by its key, and on any store.

use std::{fmt, future::pending, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{FutureExt, TryStreamExt};
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::Instant;
use tower_steady_core::{ConfigError, Context, Effect, IdempotencyKey, Outcome};

use tower_steady_dedupe::{
    Answer, Dedupe, Ending, Fingerprint, Finished, Intent, Listing, Operation, Ran, Record,
    RecordId, State, Store, StoreError, Unreadable, internal::typed,
};

use crate::send::{Attempt, EarlierSend};

/// Short enough that a restarted client can wait out its own claim from before the crash.
const LEASE: Duration = Duration::from_secs(2);
const MONTH: Duration = Duration::from_secs(30 * 86_400);

/// How an operation has ended, and what the closure that sent it returned, if it did.
type SendEnding<R> = (Ending, Option<(Effect, R)>);

/// Stores each operation's key and payload before it is sent, and its outcome after.
///
/// It is given no request and keeps no response, so it never stores a credential: the closure
/// that sends adds those.
///
/// ```
/// # use std::time::Duration;
/// # use tower_steady_core::{Effect, IdempotencyKey, Outcome};
/// # use tower_steady_dedupe::MemoryStore;
/// # use tower_steady_outbox::journal::Journal;
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
/// # let store = MemoryStore::new();
/// let journal = Journal::new(store, "payments", Duration::from_secs(24 * 3600))?;
/// let key = IdempotencyKey::derive("charge", "order-17");
/// let sent = journal.send(&key, &1200, async || (Effect::Unknown, "timed out")).await?;
/// assert!(sent.outcome.is_unknown());
///
/// for entry in journal.unresolved().await? {
///     assert_eq!((entry.key(), entry.payload()?), (&key, 1200));
///     journal.repeat(&entry, async || (Effect::Succeeded, "charged")).await?;
/// }
/// assert_eq!(journal.outcome(&key).await?, Some(Outcome::Succeeded));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Journal {
    dedupe: Dedupe,
    namespace: Arc<str>,
    window: Duration,
    retention: Duration,
}

/// An operation that may or may not have taken effect.
#[derive(Clone)]
pub struct Entry {
    key: IdempotencyKey,
    record: Record,
}

/// What became of an operation, over all the times that it was sent.
#[derive(Debug)]
#[non_exhaustive]
pub struct Sent<R> {
    /// The outcome, as the journal now has it.
    pub outcome: Outcome,
    /// What the closure returned. It is not called if the operation is settled, is being sent
    /// elsewhere, or is past the window.
    pub response: Option<R>,
}

/// Why the journal did not call its closure. It says nothing of earlier sends.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum JournalError {
    /// The store failed.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// The payload cannot be stored.
    #[error("the payload cannot be journalled: {0}")]
    Payload(#[from] Unreadable),
    /// The key is in the journal with another payload.
    #[error("the key is in the journal with another payload")]
    Mismatch,
    /// 10,000 operations are being sent.
    #[error("too many operations are being sent")]
    Overloaded,
}

impl Journal {
    /// The journal of the dependency and account called `name`, which remembers each key for
    /// `window`. Give a window of zero if it ignores keys: then nothing is ever sent twice. The
    /// window also binds any stack that sends for it, as an [`Outbox`](crate::Outbox::new)'s does.
    ///
    /// # Errors
    ///
    /// If the name is empty.
    pub fn new(store: impl Store, name: &str, window: Duration) -> Result<Self, ConfigError> {
        ConfigError::check(!name.is_empty(), "name", "must not be empty")?;
        let dedupe = Dedupe::leased(store).lease(LEASE)?.rerun_abandoned();
        let namespace: Arc<str> = format!("journal/{name}").into();
        dedupe.monitor(&namespace);
        Ok(Self { dedupe, namespace, window, retention: window.max(MONTH) })
    }

    /// How long a settled operation is remembered: 30 days or the window, unless set. An
    /// unresolved one is kept until it is settled.
    ///
    /// # Errors
    ///
    /// If it is zero.
    pub fn retention(self, retention: Duration) -> Result<Self, ConfigError> {
        ConfigError::check(!retention.is_zero(), "retention", "must be above zero")?;
        Ok(Self { retention, ..self })
    }

    /// How long a closure may run before it is cancelled: 60 s unless set.
    ///
    /// # Errors
    ///
    /// If it is zero.
    pub fn work_limit(self, limit: Duration) -> Result<Self, ConfigError> {
        Ok(Self { dedupe: self.dedupe.work_limit(limit)?, ..self })
    }

    /// Stores `key` and `payload`, calls `send`, and stores the effect that it reports. If the
    /// key is there already, this is a [`repeat`](Self::repeat).
    ///
    /// An operation that is known not to have applied, and was not refused, leaves no entry. If
    /// any write that `send` made through a stack may have applied, it stays unresolved instead.
    ///
    /// # Errors
    ///
    /// If the entry cannot be stored. Then nothing is sent.
    pub async fn send<R, F: Future<Output = (Effect, R)>>(
        &self,
        key: &IdempotencyKey,
        payload: &impl Serialize,
        send: impl FnOnce() -> F,
    ) -> Result<Sent<R>, JournalError> {
        let note = typed::encode(payload)?;
        let fingerprint = Fingerprint::builder().json(&note[1..]).finish();
        let asked = Instant::now();
        self.run(key, fingerprint, note, |doubt| self.attempt(key, doubt, asked, send)).await
    }

    /// The operations that are unresolved or being sent now, oldest first.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn unresolved(&self) -> Result<Vec<Entry>, StoreError> {
        let records = self.dedupe.list(&self.namespace, Listing::Unresolved);
        let entries = records.map_ok(|(id, record)| Entry { key: id.key(), record });
        let mut entries: Vec<_> = entries.try_collect().await?;
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.age()));
        Ok(entries)
    }

    /// Calls `send` again, unless the window has passed, and cancels it before the window does.
    /// Only a success or a replayed refusal settles the entry, since any other failure describes
    /// only this send.
    ///
    /// # Errors
    ///
    /// If the store fails. Then nothing is sent.
    pub async fn repeat<R, F: Future<Output = (Effect, R)>>(
        &self,
        entry: &Entry,
        send: impl FnOnce() -> F,
    ) -> Result<Sent<R>, JournalError> {
        let asked = Instant::now();
        self.run_existing(entry, |age| self.attempt(&entry.key, Some(age), asked, send)).await
    }

    /// Resolves the entry, at any age, by what `ask` finds out. `Failed` and `NotSent` both close
    /// it as failed, and `Unknown` leaves it.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn resolve<F: Future<Output = Outcome>>(
        &self,
        entry: &Entry,
        ask: impl FnOnce() -> F,
    ) -> Result<Outcome, JournalError> {
        let ask = async |_| {
            // A panic is caught here. The engine would record it as final, and the entry would no
            // longer be listed.
            let ending = match AssertUnwindSafe(async { ask().await }).catch_unwind().await {
                Ok(Outcome::Succeeded) => Ending::Success,
                Ok(Outcome::Failed | Outcome::NotSent) => Ending::Refusal,
                Ok(Outcome::Unknown { .. }) | Err(_) => Ending::Unknown,
            };
            (ending, None::<(Effect, ())>)
        };
        Ok(self.run_existing(entry, ask).await?.outcome)
    }

    /// What the journal knows of `key`, if anything.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn outcome(&self, key: &IdempotencyKey) -> Result<Option<Outcome>, StoreError> {
        Ok(self.dedupe.get(&self.id(key)).await?.map(|record| outcome_of(record.state, key)))
    }

    fn id(&self, key: &IdempotencyKey) -> RecordId {
        RecordId::new(&self.namespace, "", key)
    }

    async fn attempt<R, F: Future<Output = (Effect, R)>>(
        &self,
        key: &IdempotencyKey,
        doubt: Option<Duration>,
        asked: Instant,
        send: impl FnOnce() -> F,
    ) -> SendEnding<R> {
        // An entry stays unresolved whatever its send wrote, and its caller decides when to repeat it.
        let doubt = doubt.map(|age| EarlierSend { age, was_repeatable: false });
        let attempt = Attempt::new(key, self.window, doubt, asked, drop);
        let judged = attempt.run(Context::current(), async { send().await }, pending::<()>()).await;
        (judged.ending, judged.returned)
    }

    /// Runs `work` on an existing entry. One that has been removed since it was listed is not sent.
    async fn run_existing<R, F: Future<Output = SendEnding<R>>>(
        &self,
        entry: &Entry,
        work: impl FnOnce(Duration) -> F,
    ) -> Result<Sent<R>, JournalError> {
        let mut gone = false;
        let Record { fingerprint, data, .. } = entry.record.clone();
        let work = async |earlier: Option<Duration>| {
            gone = earlier.is_none();
            match earlier {
                Some(age) => work(age).await,
                None => (Ending::NotApplied, None),
            }
        };
        let sent = self.run(&entry.key, fingerprint, data, work).await?;
        // An entry that is gone may have been settled long ago and forgotten, so its outcome is
        // unknown.
        let outcome = if gone { outcome_of(State::Running, &entry.key) } else { sent.outcome };
        Ok(Sent { outcome, ..sent })
    }

    /// `work` is given the age of an earlier send that is in doubt.
    async fn run<R, F: Future<Output = SendEnding<R>>>(
        &self,
        key: &IdempotencyKey,
        fingerprint: Fingerprint,
        note: Bytes,
        work: impl FnOnce(Option<Duration>) -> F,
    ) -> Result<Sent<R>, JournalError> {
        let unknown = || outcome_of(State::Running, key);
        let work = async |operation: Operation| {
            let (ending, returned) = work(operation.abandoned().map(|record| record.age)).await;
            let (effect, response) = returned.unzip();
            if ending == Ending::Refusal {
                operation.mark_compensated();
            }
            let outcome = match ending {
                Ending::Success => Outcome::Succeeded,
                Ending::NotApplied if effect == Some(Effect::NotSent) => Outcome::NotSent,
                Ending::Refusal | Ending::NotApplied => Outcome::Failed,
                _ => unknown(),
            };
            Finished { ending, data: Bytes::new(), value: Sent { outcome, response } }
        };
        let intent = Intent::new(self.id(key), fingerprint, self.retention).with_note(note);
        let outcome = match self.dedupe.run_attached(intent, work).await {
            Answer::Ran(Ran { value, ending: Ending::Unknown, .. }) => {
                return Ok(Sent { outcome: unknown(), ..value });
            }
            Answer::Ran(ran) => return Ok(ran.value),
            Answer::Replayed(record) => outcome_of(record.state, key),
            Answer::Unavailable { error, .. } => return Err(error.into()),
            Answer::Mismatch => return Err(JournalError::Mismatch),
            Answer::Overloaded => return Err(JournalError::Overloaded),
            _ => unknown(),
        };
        Ok(Sent { outcome, response: None })
    }
}

fn outcome_of(state: State, key: &IdempotencyKey) -> Outcome {
    match state {
        State::Succeeded => Outcome::Succeeded,
        State::Refused => Outcome::Failed,
        _ => Outcome::Unknown { key: Some(key.clone()) },
    }
}

impl Entry {
    /// The key to send it under, or to ask about.
    pub fn key(&self) -> &IdempotencyKey {
        &self.key
    }

    /// The payload that it was first sent with.
    ///
    /// # Errors
    ///
    /// If that is not a `P`.
    pub fn payload<P: DeserializeOwned>(&self) -> Result<P, Unreadable> {
        typed::decode(&self.record.data)
    }

    /// How long before it was listed it was first sent, by the store's clock.
    pub fn age(&self) -> Duration {
        self.record.age
    }
}

impl fmt::Debug for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Entry(operation {}, age {:?})", self.key.operation_id(), self.age())
    }
}
