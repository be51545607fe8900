//! Running a message, a workflow step or a scheduled slot once, with a typed result.
//!
//! ```
//! use std::time::Duration;
//! use tower_steady_dedupe::{Dedupe, MemoryStore};
//! use tower_steady_once::{Handled, RunOnce, Task};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
//! let week = Duration::from_secs(7 * 86_400);
//! let emails = RunOnce::new(Dedupe::leased(MemoryStore::new()), "emails", week)?;
//! let task = Task::new("acme", "welcome-17".parse()?).payload("to: ada");
//!
//! let mut sent = 0;
//! for _delivery in 0..2 {
//!     match emails.run(&task, async |_| { sent += 1; Ok(sent) }).await {
//!         Handled::Acknowledge { result, .. } => assert_eq!(result?, 1),
//!         Handled::Redeliver { after, .. } => println!("ask for it again in {after:?}"),
//!         Handled::SetAside(reason) => println!("a dead letter: {reason}"),
//!     }
//! }
//! assert_eq!(sent, 1);
//! # Ok(()) }
//! ```

mod handled;
mod layer;
mod task;
mod workflow;

use std::{fmt, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{FutureExt, TryStreamExt};
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::Instant;
use tower_steady_core::{BoxError, ChildEffects, ConfigError, internal::CallScope};

pub use self::{
    handled::{Handled, Reason},
    layer::{RunOnceLayer, RunOnceService},
    task::Task,
    workflow::WorkflowPass,
};
use tower_steady_dedupe::{
    Answer, Dedupe, Ending, Finished, Intent, Operation, Ran, RecordId, State, StoreError,
    Unreadable, internal::typed,
};
pub use tower_steady_dedupe::{Failure, Resolution};

/// Runs each [`Task`] of one consumer, workflow or schedule once. See the [crate](self).
pub struct RunOnce<C = ()> {
    dedupe: Dedupe<C>,
    namespace: Arc<str>,
    retention: Duration,
    delay: Duration,
}

impl<C: Send + 'static> RunOnce<C> {
    /// Runs tasks in the mode and under the limits of `dedupe`, and remembers each for
    /// `retention`, which must outlast any redelivery, redrive or resume.
    ///
    /// `name` keeps these records apart from those of others that get the same messages. Keep it
    /// the same across releases.
    ///
    /// # Errors
    ///
    /// If the name is empty or the retention is zero.
    pub fn new(dedupe: Dedupe<C>, name: &str, retention: Duration) -> Result<Self, ConfigError> {
        ConfigError::check(!name.is_empty(), "name", "must not be empty")?;
        ConfigError::check(!retention.is_zero(), "retention", "must be above zero")?;
        let namespace: Arc<str> = format!("once/{name}").into();
        dedupe.monitor(&namespace);
        Ok(Self { dedupe, namespace, retention, delay: Duration::from_secs(5) })
    }

    /// The least delay that a [`Handled::Redeliver`] asks for: 5 s unless set. Up to half as much
    /// again is added at random.
    pub fn redeliver_after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    /// Runs `work`, unless `task` is done, running, or in doubt. An error that holds a [`Failure`]
    /// says that nothing was applied.
    ///
    /// The work may borrow. It inherits the deadline in scope, and the calls that it makes get
    /// keys derived from the task's. Dropping the future is like a crash.
    pub async fn run<T, F>(&self, task: &Task, work: impl FnOnce(Operation<C>) -> F) -> Handled<T>
    where
        F: Future<Output = Result<T, BoxError>>,
        T: Serialize + DeserializeOwned,
    {
        self.try_run(task, work).await
    }

    /// As [`run`](Self::run), for work with its own type of error, such as `anyhow::Error`.
    pub async fn try_run<T, E, F>(
        &self,
        task: &Task,
        work: impl FnOnce(Operation<C>) -> F,
    ) -> Handled<T>
    where
        F: Future<Output = Result<T, E>>,
        E: Into<BoxError>,
        T: Serialize + DeserializeOwned,
    {
        let intent = Intent::new(self.id(task), task.fingerprint, self.retention);
        let intent = task.issued.into_iter().fold(intent, Intent::issued_at);
        let intent = task.name.iter().cloned().fold(intent, Intent::with_name);
        let work = async |operation: Operation<C>| {
            let leased = (!self.dedupe.is_transactional()).then(|| operation.clone());
            let result = run_work(|| work(operation)).await;
            // Leased work has no call log to check against, so it is believed when it says that it
            // had no effect.
            if let (Some(operation), Err(Reason::Permanent(_))) = (leased, &result) {
                operation.mark_compensated();
            }
            to_record(result)
        };
        let reason = match acknowledge(self.dedupe.run_attached(intent, work).await) {
            Ok(done) => return done,
            Err(reason) => reason,
        };
        match reason {
            Reason::NotApplied(_)
            | Reason::Incomplete(_)
            | Reason::Store(_)
            | Reason::InProgress
            | Reason::Overloaded => {
                let jitter = (self.delay / 2).mul_f64(rand::random());
                Handled::Redeliver { after: self.delay.saturating_add(jitter), reason }
            }
            _ => Handled::SetAside(reason),
        }
    }

    /// The tasks whose outcome is unknown. [`Dedupe::unresolved`] also gives their logged calls.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn unresolved(&self) -> Result<Vec<Task>, StoreError> {
        let tasks = self.dedupe.unresolved(&self.namespace).map_ok(|found| Task {
            fingerprint: found.fingerprint,
            name: found.name.map(Into::into),
            ..Task::of(&found.id)
        });
        tasks.try_collect().await
    }

    /// Records what a task whose outcome was unknown turned out to have done: a [`Resolution`], or
    /// what its work would have returned. Returns false, and changes nothing, if the task is not in
    /// doubt, or has made another write since it was [listed](Self::unresolved).
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn resolve<T: Serialize>(
        &self,
        task: &Task,
        found: impl Into<Resolution<T>>,
    ) -> Result<bool, StoreError> {
        match found.into() {
            Resolution::Rerun => self.dedupe.rerun(&self.id(task)).await,
            found => {
                let (ending, data) = resolved(found);
                self.dedupe.resolve(&self.id(task), ending, data, self.retention).await
            }
        }
    }

    /// As [`resolve`](Self::resolve), for a result or a refusal that is to commit with your own
    /// transaction on `connection`. See [`Dedupe::resolve_in`].
    ///
    /// # Errors
    ///
    /// If the store fails, or the resolution is of another kind.
    pub async fn resolve_in<T: Serialize>(
        &self,
        connection: &mut C,
        task: &Task,
        found: Resolution<T>,
    ) -> Result<bool, StoreError> {
        let (ending, data) = resolved(found);
        self.dedupe.resolve_in(connection, &self.id(task), ending, data, self.retention).await
    }

    /// The engine that it runs tasks by.
    pub fn dedupe(&self) -> &Dedupe<C> {
        &self.dedupe
    }

    /// The namespace of its records: `once/`, and then its name.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    fn id(&self, task: &Task) -> RecordId {
        RecordId::new(&self.namespace, &task.scope, &task.key).with_listing(task.listing)
    }
}

/// A panic is taken for an error, so that its task is listed and reconciled like any other.
async fn run_work<T, E, F>(start: impl FnOnce() -> F) -> Result<T, Reason>
where
    F: Future<Output = Result<T, E>>,
    E: Into<BoxError>,
{
    if let Some(deadline) =
        CallScope::current().deadline().filter(|due| due.at <= Instant::now().into())
    {
        return Err(Reason::NotApplied(deadline.timed_out().into()));
    }
    let returned =
        AssertUnwindSafe(async { start().await.map_err(Into::into) }).catch_unwind().await;
    match returned.unwrap_or_else(|_| Err("the work panicked".into())).map_err(Reason::of_error) {
        Err(Reason::Permanent(reason)) if has_unkeyed_write(ChildEffects::current()) => {
            Err(Reason::Unknown(format!("the work failed after an unkeyed write: {reason}").into()))
        }
        result => result,
    }
}

fn has_unkeyed_write(calls: ChildEffects) -> bool {
    calls.may_have_applied() && !calls.is_repeatable() && !calls.is_compensated()
}

/// A success's value as it is stored, or why it is not.
type StoredValue = Result<Bytes, Unreadable>;

fn to_record<T: Serialize>(result: Result<T, Reason>) -> Finished<Result<StoredValue, Reason>> {
    let value = result.map(|value| typed::encode(&value));
    let (ending, data) = match &value {
        Ok(stored) => (Ending::Success, typed::or_omitted(stored.clone())),
        Err(Reason::Permanent(reason)) => {
            (Ending::Refusal, typed::or_omitted(typed::encode(reason)))
        }
        Err(Reason::NotApplied(_)) => (Ending::NotApplied, Bytes::new()),
        Err(_) => (Ending::Unknown, Bytes::new()),
    };
    Finished { ending, data, value }
}

fn resolved<T: Serialize>(found: Resolution<T>) -> (Ending, Bytes) {
    let Finished { ending, data, .. } = match found {
        Resolution::Finished(value) => to_record(Ok(value)),
        Resolution::Refused(reason) => to_record::<T>(Err(Reason::Permanent(reason))),
        Resolution::NotApplied => return (Ending::NotApplied, Bytes::new()),
        Resolution::Rerun | Resolution::Unknown => return (Ending::Unknown, Bytes::new()),
    };
    (ending, data)
}

/// The acknowledgement, or why there can be none.
fn acknowledge<T: DeserializeOwned>(
    answer: Answer<Result<StoredValue, Reason>>,
) -> Result<Handled<T>, Reason> {
    Err(match answer {
        Answer::Ran(Ran { value: Ok(stored), .. }) => {
            let result = stored.and_then(|data| typed::decode(&data));
            return Ok(Handled::Acknowledge { result, replayed: false });
        }
        Answer::Replayed(record) if record.state == State::Succeeded => {
            let result = typed::decode(&record.data);
            return Ok(Handled::Acknowledge { result, replayed: true });
        }
        Answer::Replayed(record) if record.state == State::Refused => {
            Reason::Permanent(typed::decode(&record.data).unwrap_or_else(|lost| lost.to_string()))
        }
        Answer::Ran(Ran {
            value: Err(Reason::Unknown(cause) | Reason::NotApplied(cause)),
            key_is_free: true,
            may_have_applied,
            ..
        }) => to_run_again(cause, may_have_applied),
        Answer::Ran(Ran { value: Err(Reason::NotApplied(_)), ending: Ending::Unknown, .. }) => {
            Reason::Unknown("an earlier run, or a call that this one made, may have applied".into())
        }
        Answer::Ran(Ran {
            value: Err(Reason::Permanent(reason)), may_have_applied: true, ..
        }) => Reason::Unknown(format!("the work was refused after a write: {reason}").into()),
        Answer::Ran(Ran { value: Err(reason), .. }) => reason,
        Answer::Aborted { may_have_applied } => {
            to_run_again("it ran out of time, or its call log stopped it".into(), may_have_applied)
        }
        Answer::Replayed(_) | Answer::Unknown => {
            Reason::Unknown("a run failed, crashed or ran out of time".into())
        }
        Answer::Unavailable { error, may_have_applied: true } if error.is_rejection() => {
            Reason::Unknown(error.into())
        }
        Answer::Unavailable { error, .. } if error.is_rejection() => {
            Reason::Permanent(error.to_string())
        }
        Answer::Unavailable { error, .. } => Reason::Store(error),
        Answer::InProgress => Reason::InProgress,
        Answer::Overloaded => Reason::Overloaded,
        Answer::Mismatch => Reason::Mismatch,
        Answer::Expired => Reason::Expired,
    })
}

fn to_run_again(cause: BoxError, may_have_applied: bool) -> Reason {
    if may_have_applied { Reason::Incomplete(cause) } else { Reason::NotApplied(cause) }
}

impl<C> Clone for RunOnce<C> {
    fn clone(&self) -> Self {
        Self { dedupe: self.dedupe.clone(), namespace: self.namespace.clone(), ..*self }
    }
}

impl<C> fmt::Debug for RunOnce<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dedupe, namespace, retention, .. } = self;
        write!(f, "RunOnce({namespace}, retention {retention:?}, {dedupe:?})")
    }
}
