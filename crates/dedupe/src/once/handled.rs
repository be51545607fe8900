//! How work says that it failed, and what its caller is told to do.

use std::{fmt, time::Duration};

use tower_steady_core::BoxError;

use crate::{StoreError, Unreadable};

/// What to do with the message.
#[derive(Debug)]
#[must_use = "the message must be acknowledged, redelivered or set aside"]
pub enum Handled<T> {
    /// It is done, and its effect is durable.
    Acknowledge {
        /// What the work returned. A record that no longer fits `T` is still a message done.
        result: Result<T, Unreadable>,
        /// Whether it had been done before.
        replayed: bool,
    },
    /// It is not done, and another delivery is safe.
    Redeliver {
        /// How long to wait first.
        after: Duration,
        /// Why it is not done.
        reason: Reason,
    },
    /// Another delivery would not help. Keep it where someone will look.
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
    /// It is running elsewhere.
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
    /// The work [refused](Failure::permanent) it, now or before, in these words.
    #[error("the task failed for good: {0}")]
    Permanent(String),
    /// The work failed or crashed, now or before, and may have taken effect.
    #[error("the task may have taken effect, and must be reconciled: {0}")]
    Unknown(BoxError),
    /// Its key was used with another payload.
    #[error("the task's key was used before with another payload")]
    Mismatch,
    /// It is older than the retention.
    #[error("the task is older than the retention, so it may have run and been forgotten")]
    Expired,
    /// The layer could not tell which task the message is.
    #[error("the message names no task: {0}")]
    Unidentified(BoxError),
    /// It is done, but its result cannot be read.
    #[error("the task is done, but {0}")]
    Unreadable(Unreadable),
}

/// An error with which work says more than that it failed. Return it unwrapped.
///
/// Any other error may have come after an effect. If the work took its transaction, that is rolled
/// back and the message redelivered. Otherwise the outcome is unknown.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// See [`permanent`](Self::permanent).
    #[error("{0}")]
    Permanent(String),
    /// See [`not_applied`](Self::not_applied).
    #[error("{0}")]
    NotApplied(BoxError),
}

impl Failure {
    /// It had no effect, and never will succeed. Its writes are undone and `reason` is stored, so
    /// keep secrets out of it.
    pub fn permanent(reason: impl fmt::Display) -> Self {
        Self::Permanent(reason.to_string())
    }

    /// It had no effect, and may succeed later.
    pub fn not_applied(cause: impl Into<BoxError>) -> Self {
        Self::NotApplied(cause.into())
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
