use std::error::Error as StdError;

use http::{Extensions, HeaderMap, Response, StatusCode};
use tower_steady_core::{Error, Outcome, Report, Reported};
use tower_steady_wire::{grpc, headers, status::Meaning};

use super::trailers::StreamReport;

/// The dependency that sent a failing response, so that an error made from the response can name
/// it.
#[cfg(feature = "reqwest")]
#[derive(Clone, Default)]
pub(crate) struct Origin {
    pub(crate) dependency: Option<String>,
    pub(crate) key: Option<tower_steady_core::IdempotencyKey>,
}

/// The report that a retry layer left with a response.
pub fn reported(extensions: &Extensions) -> Option<Report> {
    extensions.get::<Report>().cloned().or_else(|| extensions.get().map(StreamReport::report))
}

/// Reads what became of a call from its result. A bare value holds no report: use
/// `Retrier::run_with` or `with_report`, or ask the error.
///
/// ```
/// # use tower_steady_core::{Error, Outcome};
/// # use tower_steady_http::OutcomeExt;
/// let result: Result<_, Error> = Ok(http::Response::new(()));
/// let mut unsettled = Vec::new();
/// match result.outcome() {
///     Outcome::Succeeded => println!("charged"),
///     Outcome::NotSent | Outcome::Failed => println!("not charged"),
///     Outcome::Unknown { key } => unsettled.extend(key),
/// }
/// assert!(unsettled.is_empty());
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` holds no report of a call",
    note = "read the outcome from what `send` returns, before you parse or map it",
    note = "for an SDK's result, or any other, use `with_report(future).await`"
)]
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
        <dyn StdError>::report(self)
    }
}

/// reqwest's own errors, such as that of its `error_for_status`, hold no report and are `Unknown`.
/// [`ResultExt`](crate::reqwest::ResultExt) has an `error_for_status` that keeps it.
#[cfg(feature = "reqwest")]
impl OutcomeExt for reqwest::Error {
    fn report(&self) -> Report {
        <dyn StdError>::report(self)
    }
}

/// Looks through the whole chain of causes. An error that holds no report is `Unknown`.
impl OutcomeExt for dyn StdError {
    fn report(&self) -> Report {
        #[cfg(feature = "tonic")]
        for cause in std::iter::successors(Some(self), |error| (*error).source()) {
            if let Some(status) = cause.downcast_ref::<tonic::Status>() {
                return status.report();
            } else if cause.is::<Error>() {
                break;
            }
        }
        Report::find(self).unwrap_or(Report::UNJUDGED)
    }
}

/// `anyhow::Error` and `eyre::Report` dereference to this.
impl OutcomeExt for dyn StdError + Send + Sync {
    fn report(&self) -> Report {
        <dyn StdError>::report(self)
    }
}

impl<T: OutcomeExt + ?Sized> OutcomeExt for Box<T> {
    fn report(&self) -> Report {
        T::report(self)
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
