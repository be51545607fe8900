//! What became of a task, and what its caller should do.

use std::time::Duration;

use tower_steady_core::BoxError;

use tower_steady_dedupe::{Failure, StoreError, Unreadable};

/// What to do with the message.
#[derive(Debug)]
#[must_use = "the message must be acknowledged, redelivered or set aside"]
pub enum Handled<T> {
    /// The task is done, and its effect is durable.
    Acknowledge {
        /// What the work returned, read back from its record, so that every delivery gets the same.
        /// The message is done even if that cannot be read.
        result: Result<T, Unreadable>,
        /// Whether an earlier delivery had done the task.
        replayed: bool,
    },
    /// The task is not done, and another delivery is safe.
    Redeliver {
        /// How long to wait first.
        after: Duration,
        /// Why the task is not done.
        reason: Reason,
    },
    /// Another delivery would not help. Keep the message where someone will look.
    SetAside(Reason),
}

impl<T> Handled<T> {
    /// The result, for a caller that has no message to answer.
    ///
    /// # Errors
    ///
    /// If the task is not done, or its result cannot be read.
    pub fn into_result(self) -> Result<T, Reason> {
        match self {
            Self::Acknowledge { result, .. } => result.map_err(Reason::Unreadable),
            Self::Redeliver { reason, .. } | Self::SetAside(reason) => Err(reason),
        }
    }
}

/// Why a task has no result.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Reason {
    /// The task is running elsewhere.
    #[error("the task is running elsewhere")]
    InProgress,
    /// Too many tasks are running.
    #[error("too many tasks are running, so this one did not start")]
    Overloaded,
    /// The store failed.
    #[error(transparent)]
    Store(StoreError),
    /// The work failed, and was rolled back or said that it had no effect.
    #[error("the work failed, and may be run again: {0}")]
    NotApplied(BoxError),
    /// The work failed and was rolled back, but a keyed call that it made may have taken effect.
    /// Another run sends that call with the same key.
    #[error(
        "the work failed after a call that may have taken effect, and should be run again: {0}"
    )]
    Incomplete(BoxError),
    /// The work [refused](super::Failure::permanent) the task, now or before, in these words.
    #[error("the task failed for good: {0}")]
    Permanent(String),
    /// The work failed or crashed, now or before, and may have taken effect.
    #[error("the task may have taken effect, and must be reconciled: {0}")]
    Unknown(BoxError),
    /// The task's key was used with another payload.
    #[error("the task's key was used before with another payload")]
    Mismatch,
    /// The task is older than the retention.
    #[error("the task is older than the retention, so it may have run and been forgotten")]
    Expired,
    /// The layer could not tell which task the message is.
    #[error("the message names no task: {0}")]
    Unidentified(BoxError),
    /// One [pass](super::WorkflowPass) of a workflow used this step's name twice, and the second
    /// step did not run.
    #[error("the step name `{0}` was used twice in one pass; give each step a name of its own")]
    DuplicateStep(String),
    /// The task is done, but its result cannot be read.
    #[error("the task is done, but {0}")]
    Unreadable(Unreadable),
}

impl Reason {
    /// What an error from the work means.
    pub(super) fn of_error(error: BoxError) -> Self {
        match Failure::find(&*error) {
            Some(Failure::Permanent(reason)) => Self::Permanent(reason),
            Some(Failure::NotApplied(_)) => match error.downcast::<Failure>() {
                Ok(failure) => (*failure).into(),
                Err(wrapped) => Self::NotApplied(wrapped),
            },
            None => Self::Unknown(error),
        }
    }
}

impl From<Failure> for Reason {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Permanent(reason) => Self::Permanent(reason),
            Failure::NotApplied(cause) => Self::NotApplied(cause),
        }
    }
}
