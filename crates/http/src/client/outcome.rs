use http::{Extensions, HeaderMap, Response, StatusCode};
use tower_steady_core::{Error, Outcome, Report, Reported};

use super::trailers::StreamReport;
use crate::{grpc, headers, status::Meaning};

/// The report that a retry layer left with a response.
pub fn reported(extensions: &Extensions) -> Option<Report> {
    extensions.get::<Report>().cloned().or_else(|| extensions.get().map(StreamReport::report))
}

/// Reads what became of a call from its result.
///
/// ```
/// # use tower_steady_core::{Error, Outcome};
/// # use tower_steady_http::OutcomeExt;
/// # let result: Result<_, Error> = Ok(http::Response::new(()));
/// let mut unsettled = Vec::new();
/// match result.outcome() {
///     Outcome::Succeeded => println!("charged"),
///     Outcome::NotSent | Outcome::Failed => println!("not charged"),
///     Outcome::Unknown { key } => unsettled.extend(key),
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

/// A gRPC response is `Unknown` until its status has been read.
impl<B> OutcomeExt for Response<B> {
    fn report(&self) -> Report {
        report_of(self.status(), self.headers(), self.extensions())
    }
}

fn report_of(status: StatusCode, head: &HeaderMap, extensions: &Extensions) -> Report {
    reported(extensions).unwrap_or_else(|| {
        let rpc_ok = !headers::is_grpc(head) || grpc::code(head) == Some(grpc::OK);
        if rpc_ok && Meaning::of_status(status) == Meaning::Done {
            Report::PLAIN_SUCCESS
        } else {
            Report::UNJUDGED
        }
    })
}

#[cfg(feature = "reqwest")]
impl OutcomeExt for reqwest::Response {
    fn report(&self) -> Report {
        report_of(self.status(), self.headers(), self.extensions())
    }
}

/// An error that did not come through a stack is `Unknown`.
#[cfg(feature = "reqwest-middleware")]
impl OutcomeExt for reqwest_middleware::Error {
    fn report(&self) -> Report {
        let Self::Middleware(error) = self else { return Report::UNJUDGED };
        error.downcast_ref().map_or(Report::UNJUDGED, Error::report)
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
