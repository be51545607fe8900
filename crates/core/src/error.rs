use std::{error::Error as StdError, fmt, io, iter, time::Duration};

use crate::{Outcome, Report, Stop};

/// Any error, as tower passes them.
pub type BoxError = Box<dyn StdError + Send + Sync>;

/// A call that ended without a response: the last real error, whole, and the call's [`Report`].
pub struct Error(Box<Inner>);

struct Inner {
    cause: BoxError,
    report: Option<Report>,
}

impl Error {
    /// Wraps `cause`, unless it already is an `Error`.
    #[cold]
    pub fn new(cause: impl Into<BoxError>) -> Self {
        match cause.into().downcast::<Self>() {
            Ok(error) => *error,
            Err(cause) => Self(Box::new(Inner { cause, report: None })),
        }
    }

    /// The error of a call that was stopped before its first attempt.
    #[cold]
    pub fn not_sent(cause: impl Into<BoxError>, stop: Stop) -> Self {
        Self::new(cause).with_report(Report::new(Outcome::NotSent, 0, Some(stop)))
    }

    /// Sets the report.
    pub fn with_report(mut self, report: Report) -> Self {
        self.0.report = Some(report);
        self
    }

    /// What became of the call. With no evidence, it is unknown.
    pub fn outcome(&self) -> Outcome {
        self.report().outcome
    }

    /// The outcome, the attempts made, and why there were no more.
    pub fn report(&self) -> Report {
        self.0.report.clone().unwrap_or(Report::UNJUDGED)
    }

    /// Whether a layer has judged this error. One that a classifier sees so marked comes from
    /// another stack, further in.
    pub fn has_report(&self) -> bool {
        self.0.report.is_some()
    }

    /// Whether a deadline, idle limit or attempt timeout ended the call.
    pub fn is_timeout(&self) -> bool {
        self.find::<TimedOut>().is_some()
    }

    /// The first cause of type `E`, at any depth.
    pub fn find<E: StdError + 'static>(&self) -> Option<&E> {
        self.causes().find_map(|cause| cause.downcast_ref())
    }

    /// The last real error and everything that caused it, outermost first.
    pub fn causes(&self) -> impl Iterator<Item = &(dyn StdError + 'static)> {
        let first: &(dyn StdError + 'static) = &*self.0.cause;
        // `io::Error::source` skips the error that it wraps.
        iter::successors(Some(first), |error| match error.downcast_ref::<io::Error>() {
            Some(io) => io.get_ref().map(|wrapped| wrapped as _),
            None => (*error).source(),
        })
    }

    /// The last real error, as the inner service gave it.
    pub fn into_inner(self) -> BoxError {
        self.0.cause
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.0.cause, self.report())
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Inner { cause, report } = &*self.0;
        f.debug_struct("Error").field("cause", cause).field("report", report).finish()
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&*self.0.cause)
    }
}

/// The cause of an [`Error`] when time ran out, with the limit that was passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TimedOut {
    /// The call's deadline.
    #[error("the deadline of {0:?} passed")]
    Deadline(Duration),
    /// The limit on silence that stands in when no deadline is set.
    #[error("nothing was sent or received for {0:?}")]
    Idle(Duration),
    /// One attempt's timeout.
    #[error("the attempt timed out after {0:?}")]
    Attempt(Duration),
}

/// A setting that makes no sense, refused when a layer or stack is built.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{setting}` {problem}")]
pub struct ConfigError {
    setting: &'static str,
    problem: String,
}

impl ConfigError {
    /// Refuses `setting`, unless `holds`. `problem` continues the sentence: "must be at least 1".
    ///
    /// # Errors
    ///
    /// If `holds` is false.
    pub fn check(
        holds: bool,
        setting: &'static str,
        problem: impl fmt::Display,
    ) -> Result<(), Self> {
        if holds { Ok(()) } else { Err(Self { setting, problem: problem.to_string() }) }
    }

    /// The name of the setting at fault.
    pub fn setting(&self) -> &'static str {
        self.setting
    }
}
