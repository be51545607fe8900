use std::fmt;

use crate::Failure;

/// What was found to have become of an operation, or of one of its calls, that was in doubt. `T`
/// is its result: a reply for a request, and the work's value for a task or a step.
///
/// | | For an operation | For [one of its calls](crate::Dedupe::resolve_call) |
/// |---|---|---|
/// | `Finished` | Duplicates get this result | A rerun gets this result, and does not make the call |
/// | `Refused` | Duplicates are refused | A rerun is refused, and does not make the call |
/// | `NotApplied` | The next duplicate runs, with no log | A rerun makes the call afresh, with a new derived key |
/// | `Rerun` | The next duplicate runs, and goes on from the log | A rerun makes the call again under its key, even if it has changed |
/// | `Unknown` | Nothing changes | Nothing changes |
///
/// A request's `Finished` reply may be a refusal. One that is neither that nor a success, such as a
/// 503, a 429 or a 302, counts as `Unknown`. For gRPC, give the content type and the framed
/// message; the status is `OK` unless a header says otherwise.
#[derive(Clone, PartialEq, Eq)]
pub enum Resolution<T> {
    /// The operation took effect, and this is its result.
    Finished(T),
    /// The operation has no effect, and must not be tried again. The reason is shown to duplicates.
    Refused(String),
    /// The operation had no effect, and may run from the start.
    NotApplied,
    /// The operation may run again, going on from its call log.
    Rerun,
    /// The operation's outcome is still not known.
    Unknown,
}

impl<T> Resolution<T> {
    /// Changes the result.
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Resolution<U> {
        match self {
            Self::Finished(result) => Resolution::Finished(change(result)),
            Self::Refused(reason) => Resolution::Refused(reason),
            Self::NotApplied => Resolution::NotApplied,
            Self::Rerun => Resolution::Rerun,
            Self::Unknown => Resolution::Unknown,
        }
    }
}

/// Converts a result in the form that the work itself would have returned.
impl<T> From<Result<T, Failure>> for Resolution<T> {
    fn from(result: Result<T, Failure>) -> Self {
        match result {
            Ok(value) => Self::Finished(value),
            Err(Failure::Permanent(reason)) => Self::Refused(reason),
            Err(Failure::NotApplied(_)) => Self::NotApplied,
        }
    }
}

/// A result is a payload, so it is left out.
impl<T> fmt::Debug for Resolution<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Finished(_) => "Finished",
            Self::Refused(_) => "Refused",
            Self::NotApplied => "NotApplied",
            Self::Rerun => "Rerun",
            Self::Unknown => "Unknown",
        })
    }
}
