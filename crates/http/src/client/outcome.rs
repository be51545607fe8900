use http::Response;
use tower_steady_core::{Error, Outcome, Report, Reported, Stop};

use super::status;

/// The report of a successful response that carries none.
pub(super) const PLAIN_SUCCESS: Report = Report::new(Outcome::Succeeded, 1, None);

/// Reads what became of a call from its result.
///
/// ```
/// # use tower_steady_core::{Error, Outcome};
/// # use tower_steady_http::OutcomeExt;
/// # let result: Result<_, Error> = Ok(http::Response::new(()));
/// match result.outcome() {
///     Outcome::Succeeded => println!("charged"),
///     Outcome::NotSent | Outcome::Failed => println!("not charged"),
///     Outcome::Unknown { key } => println!("reconcile {key:?} later"),
/// }
/// ```
pub trait OutcomeExt {
    /// The outcome, the attempts made, and why there were no more.
    fn report(&self) -> Report;

    /// What became of the call.
    fn outcome(&self) -> Outcome {
        self.report().outcome
    }
}

impl<B> OutcomeExt for Response<B> {
    fn report(&self) -> Report {
        match self.extensions().get::<Report>() {
            Some(report) => report.clone(),
            None if !status::is_failure(self.status()) => PLAIN_SUCCESS,
            // No retry layer saw it, so nothing is known of how it was sent.
            None => Report::new(Outcome::Unknown { key: None }, 1, Some(Stop::NotRetryable)),
        }
    }
}

impl OutcomeExt for Error {
    fn report(&self) -> Report {
        Self::report(self)
    }
}

impl<T> OutcomeExt for Reported<T> {
    fn report(&self) -> Report {
        self.report.clone()
    }
}

impl<T: OutcomeExt, E: OutcomeExt> OutcomeExt for Result<T, E> {
    fn report(&self) -> Report {
        self.as_ref().map_or_else(E::report, T::report)
    }
}
