use std::{error::Error as StdError, fmt, io, iter};

use crate::{IdempotencyKey, OperationId, Outcome, Report, Stop, TimedOut};

/// Any error, as tower passes them.
pub type BoxError = Box<dyn StdError + Send + Sync>;

/// A call that ended without a response: the last real error, whole, and the call's [`Report`].
pub struct Error(Box<ErrorDetails>);

/// The error's `source`, which keeps the report within reach behind a `#[error(transparent)]`
/// wrapper, since that hides the error itself.
#[derive(Debug, thiserror::Error)]
#[error("the call did not succeed")]
struct ErrorDetails {
    #[source]
    cause: BoxError,
    report: Option<Report>,
    dependency: Option<Box<str>>,
    operation_id: Option<OperationId>,
}

impl Error {
    /// Wraps `cause`, unless it already is an `Error`.
    #[cold]
    pub fn new(cause: impl Into<BoxError>) -> Self {
        match cause.into().downcast::<Self>() {
            Ok(error) => *error,
            Err(cause) => Self(Box::new(ErrorDetails {
                cause,
                report: None,
                dependency: None,
                operation_id: None,
            })),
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

    /// Names the call's dependency and, by a hash of its `key`, its operation.
    #[cold]
    pub fn with_origin(mut self, dependency: Option<&str>, key: Option<&IdempotencyKey>) -> Self {
        self.0.dependency = dependency.map(Into::into).or(self.0.dependency);
        self.0.operation_id = key.map(IdempotencyKey::operation_id).or(self.0.operation_id);
        self
    }

    /// The name of the dependency that was called.
    pub fn dependency(&self) -> Option<&str> {
        self.0.dependency.as_deref()
    }

    /// The id under which the client's and the server's traces show this call, if it had a key.
    pub fn operation_id(&self) -> Option<OperationId> {
        self.0.operation_id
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
        chain(&*self.0.cause).filter(|cause| !cause.is::<ErrorDetails>())
    }

    /// The last real error, as the inner service gave it.
    pub fn into_inner(self) -> BoxError {
        self.0.cause
    }
}

fn chain<'a>(
    first: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    // `io::Error::source` skips the error that it wraps.
    iter::successors(Some(first), |error| match error.downcast_ref::<io::Error>() {
        Some(io) => io.get_ref().map(|wrapped| wrapped as _),
        None => (*error).source(),
    })
}

impl Report {
    /// The report of the outermost call that `error` comes from, at any depth.
    ///
    /// ```
    /// # use tower_steady_core::{Error, Outcome, Report, Stop};
    /// let wrapped = std::io::Error::other(Error::not_sent("no time left", Stop::Deadline));
    /// assert_eq!(Report::find(&wrapped).unwrap().outcome, Outcome::NotSent);
    /// ```
    pub fn find(error: &(dyn StdError + 'static)) -> Option<Self> {
        chain(error).find_map(|cause| cause.downcast_ref::<ErrorDetails>()?.report.clone())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (", self.0.cause)?;
        self.dependency().map_or(Ok(()), |name| write!(f, "dependency: {name}, "))?;
        self.operation_id().map_or(Ok(()), |id| write!(f, "operation: {id}, "))?;
        write!(f, "{})", self.report())
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Error")
            .field("cause", &self.0.cause)
            .field("dependency", &self.0.dependency)
            .field("operation_id", &self.0.operation_id)
            .field("report", &self.0.report)
            .finish()
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&*self.0)
    }
}

/// A setting that makes no sense, refused when a layer or stack is built.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{setting}` {problem}")]
pub struct ConfigError {
    setting: &'static str,
    problem: String,
}

impl ConfigError {
    /// Refuses `setting`. `problem` continues the sentence: "must be at least 1".
    pub fn new(setting: &'static str, problem: impl fmt::Display) -> Self {
        Self { setting, problem: problem.to_string() }
    }

    /// Refuses `setting`, unless `holds`.
    ///
    /// # Errors
    ///
    /// If `holds` is false.
    pub fn check(
        holds: bool,
        setting: &'static str,
        problem: impl fmt::Display,
    ) -> Result<(), Self> {
        if holds { Ok(()) } else { Err(Self::new(setting, problem)) }
    }

    /// The name of the setting at fault.
    pub fn setting(&self) -> &'static str {
        self.setting
    }
}
