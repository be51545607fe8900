//! A client's durable log of the operations that it has begun.

use std::{fmt, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{FutureExt, TryStreamExt};
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::{Instant, timeout};
use tower_steady_core::{ConfigError, Context, Effect, IdempotencyKey, Outcome};

use tower_steady_dedupe::{
    Answer, Dedupe, Ending, Fingerprint, Finished, Intent, Listing, Operation, Ran, Record,
    RecordId, State, Store, StoreError, Unreadable, internal::typed,
};

/// Short enough that a restarted client can wait out its own claim from before the crash.
const LEASE: Duration = Duration::from_secs(2);
const MONTH: Duration = Duration::from_secs(30 * 86_400);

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
    /// `window`. Give a window of zero if it ignores keys: then nothing is ever sent twice.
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
        self.run(key, fingerprint, note, async |earlier| match earlier {
            Some(age) => self.resend(age + asked.elapsed(), send).await,
            None => Some(send().await),
        })
        .await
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
        self.run_existing(entry, async |age| self.resend(age + asked.elapsed(), send).await).await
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
        let ask = async |_| match ask().await {
            Outcome::Succeeded => Some((Effect::Succeeded, ())),
            Outcome::Failed | Outcome::NotSent => Some((Effect::RefusalReplayed, ())),
            Outcome::Unknown { .. } => None,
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

    async fn resend<F: Future>(
        &self,
        age: Duration,
        send: impl FnOnce() -> F,
    ) -> Option<F::Output> {
        let left = time_to_resend(self.window, age)?;
        let sending = Context::current().with_deadline(left).scope(async { send().await });
        timeout(left, sending).await.ok()
    }

    /// Runs `work` on an existing entry. One that has been removed since it was listed is not sent.
    async fn run_existing<R, F: Future<Output = Option<(Effect, R)>>>(
        &self,
        entry: &Entry,
        work: impl FnOnce(Duration) -> F,
    ) -> Result<Sent<R>, JournalError> {
        let mut gone = false;
        let Record { fingerprint, data, .. } = entry.record.clone();
        let work = async |earlier: Option<Duration>| {
            gone = earlier.is_none();
            let done = match earlier {
                Some(age) => work(age).await,
                None => return Some((Effect::NotSent, None)),
            };
            done.map(|(effect, response)| (effect, Some(response)))
        };
        let Sent { outcome, response } = self.run(&entry.key, fingerprint, data, work).await?;
        // It may have been settled long ago and forgotten, so nothing is known of it.
        let outcome = if gone { outcome_of(State::Running, &entry.key) } else { outcome };
        Ok(Sent { outcome, response: response.flatten() })
    }

    /// `work` is given the age of an earlier send that is in doubt, and returns `None` if it
    /// learned nothing.
    async fn run<R, F: Future<Output = Option<(Effect, R)>>>(
        &self,
        key: &IdempotencyKey,
        fingerprint: Fingerprint,
        note: Bytes,
        work: impl FnOnce(Option<Duration>) -> F,
    ) -> Result<Sent<R>, JournalError> {
        let unknown = || outcome_of(State::Running, key);
        let work = async |operation: Operation| {
            let earlier = operation.abandoned().map(|record| record.age);
            let calls = Context::current();
            // The engine would record a panic, and the entry would no longer be listed.
            let done =
                AssertUnwindSafe(calls.scope(async { work(earlier).await })).catch_unwind().await;
            let (effect, response) = done.ok().flatten().unzip();
            // The effect describes the closure's last call, and not one that it made before.
            let in_doubt = earlier.is_some() || calls.may_have_applied();
            let ending = ending_of(effect.unwrap_or(Effect::Unknown), in_doubt);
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

/// How long a send may take if the first that may have applied is `age` old. The dependency must
/// still remember the key when the request arrives.
pub(crate) fn time_to_resend(window: Duration, age: Duration) -> Option<Duration> {
    tower_steady_internal::usable_window(window).checked_sub(age).filter(|left| !left.is_zero())
}

/// What one send's `effect` says of its operation, which other writes may have left `in_doubt`.
pub(crate) fn ending_of(effect: Effect, in_doubt: bool) -> Ending {
    match (effect, in_doubt) {
        (Effect::Succeeded, _) => Ending::Success,
        (Effect::RefusalReplayed, _) | (Effect::Refused, false) => Ending::Refusal,
        (Effect::NotApplied | Effect::NotSent, false) => Ending::NotApplied,
        _ => Ending::Unknown,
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
