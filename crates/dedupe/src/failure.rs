//! How work says that its failure had no effect.

use std::{error::Error as StdError, fmt, iter};

use tower_steady_core::{BoxError, Error};

/// An error by which a task or a step declares that it had no effect. It counts anywhere in an error's chain
/// of sources, as under `anyhow`'s context.
///
/// Any other error may have come after an effect. A transactional task is then rolled back and
/// redelivered, unless it has used neither its transaction, a stack nor a step. Otherwise the
/// outcome is unknown.
#[derive(Debug)]
pub enum Failure {
    /// See [`permanent`](Self::permanent).
    Permanent(String),
    /// See [`not_applied`](Self::not_applied).
    NotApplied(BoxError),
}

impl Failure {
    /// The task had no effect, in this run or an [abandoned](crate::Operation::abandoned) one, and
    /// never will succeed. Its writes are undone and `reason` is stored, so keep secrets out of it.
    ///
    /// In transactional mode, a task with a logged write is set aside as unknown instead, unless it
    /// has [undone that](crate::Operation::mark_compensated).
    pub fn permanent(reason: impl fmt::Display) -> Self {
        Self::Permanent(reason.to_string())
    }

    /// This run had no effect, and another may succeed.
    pub fn not_applied(cause: impl Into<BoxError>) -> Self {
        Self::NotApplied(cause.into())
    }

    /// The declaration that `error` or any of its sources makes, in the same words.
    pub fn find(error: &(dyn StdError + 'static)) -> Option<Self> {
        let (failure, kind) = iter::successors(Some(error), |error| (*error).source())
            .take_while(|error| !hides_earlier_attempts(*error))
            .find_map(|error| Some((error, error.source()?.downcast_ref::<FailureKind>()?)))?;
        Some(match kind {
            FailureKind::Permanent => Self::permanent(failure),
            FailureKind::NotApplied => Self::not_applied(failure.to_string()),
        })
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Permanent(reason) => reason.fmt(f),
            Self::NotApplied(cause) => cause.fmt(f),
        }
    }
}

impl StdError for Failure {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(match self {
            Self::Permanent(_) => &FailureKind::Permanent,
            Self::NotApplied(_) => &FailureKind::NotApplied,
        })
    }
}

/// The source of a [`Failure`], by which one is found under a wrapper. `anyhow`, `io::Error` and
/// `#[error(transparent)]` hide the type of the error that they wrap, but pass on its text and its
/// source.
#[derive(Debug, thiserror::Error)]
enum FailureKind {
    #[error("the work had no effect, and never will succeed")]
    Permanent,
    #[error("the work had no effect, and may be run again")]
    NotApplied,
}

/// A retried call's source is only its last attempt's error, and an earlier one may have applied.
fn hides_earlier_attempts(error: &(dyn StdError + 'static)) -> bool {
    let report = error.downcast_ref().map(Error::report);
    report.is_some_and(|report| report.attempts > 1 && report.outcome.is_unknown())
}
