//! Making a `Status` that carries the call's report, and reading the report back.

use std::{io, sync::Arc};

use h2::Reason;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header::TE};
use tonic::{Code, Status, metadata::MetadataMap};
use tower_steady_core::{Error, Outcome, Report, Stop};
use tower_steady_wire::{
    grpc,
    headers::{self, GRPC_MESSAGE, GRPC_STATUS, REQUEST_OUTCOME},
};

use crate::{OutcomeExt, client::reported};

/// The metadata that holds the report, since a `Status` has no extensions. The name is one that
/// HTTP/2 lets no server send, and that tonic leaves out when a handler passes a status on. So no
/// report is forged, and no key leaks to the handler's own callers.
pub(super) const REPORT: HeaderName = TE;

/// Makes sure that a response's last fields hold a status, and a report if it is a failure.
pub(super) fn complete(last: &mut HeaderMap, status: StatusCode, report: impl FnOnce() -> Report) {
    last.remove(REPORT);
    match grpc::code(last) {
        Some(grpc::OK) => return,
        Some(_) => {}
        None => {
            let message = format!("HTTP {} with no grpc-status", status.as_u16());
            headers::set(last, GRPC_STATUS, Some(u16::from(grpc::code_for(status))));
            headers::set(last, GRPC_MESSAGE, HeaderValue::try_from(message).ok());
        }
    }
    write(last, &report());
}

#[cold]
pub(super) fn from_error(error: Error) -> Status {
    let mut status = error.find::<Status>().cloned().unwrap_or_else(|| {
        let causes: Vec<_> = error.causes().map(ToString::to_string).collect();
        Status::new(code(&error), causes.join(": "))
    });
    let mut fields = std::mem::take(status.metadata_mut()).into_headers();
    write(&mut fields, &error.report());
    *status.metadata_mut() = MetadataMap::from_headers(fields);
    status.set_source(Arc::new(error));
    status
}

fn code(error: &Error) -> Code {
    let report = error.report();
    let reset = error.find::<h2::Error>().filter(|h2| h2.is_reset()).and_then(h2::Error::reason);
    let broken = error.causes().any(|cause| {
        cause.is::<io::Error>() || cause.is::<hyper::Error>() || cause.is::<h2::Error>()
    });
    match reset {
        _ if crate::client::is_timeout(error) => Code::DeadlineExceeded,
        // Some servers reset a stream whose time is up.
        Some(Reason::CANCEL | Reason::NO_ERROR) if report.stop == Some(Stop::Deadline) => {
            Code::DeadlineExceeded
        }
        Some(Reason::CANCEL) => Code::Cancelled,
        Some(Reason::ENHANCE_YOUR_CALM) => Code::ResourceExhausted,
        Some(Reason::INADEQUATE_SECURITY) => Code::PermissionDenied,
        Some(Reason::REFUSED_STREAM) => Code::Unavailable,
        Some(_) => Code::Internal,
        None if broken || report.outcome == Outcome::NotSent => Code::Unavailable,
        None => Code::Unknown,
    }
}

fn write(fields: &mut HeaderMap, report: &Report) {
    let Report { outcome, attempts, stop, .. } = report;
    let key = match outcome {
        Outcome::Unknown { key: Some(key) } => key.as_str(),
        _ => "",
    };
    let text = format!("{} {attempts} {} {key}", outcome.as_str(), stop.map_or("", Stop::as_str));
    let mut value = HeaderValue::try_from(text).expect("keys are printable ASCII");
    value.set_sensitive(true);
    headers::set(fields, REPORT, Some(value));
    // A handler may return this status as its own. Only an unknown outcome is then true of the
    // handler too, so only that is put in a header.
    let doubt = outcome.is_unknown().then_some(HeaderValue::from_static("unknown"));
    headers::set(fields, REQUEST_OUTCOME, doubt);
}

fn read(metadata: &MetadataMap) -> Option<Report> {
    let mut words = metadata.get(REPORT.as_str())?.to_str().ok()?.splitn(4, ' ');
    let (outcome, attempts, stop) = (words.next()?, words.next()?.parse().ok()?, words.next()?);
    let unknown = Outcome::Unknown { key: words.next()?.parse().ok() };
    let outcomes = [Outcome::Succeeded, Outcome::NotSent, Outcome::Failed, unknown];
    let outcome = outcomes.into_iter().find(|each| each.as_str() == outcome)?;
    let stop = Stop::ALL.iter().copied().find(|each| each.as_str() == stop);
    Some(Report::new(outcome, attempts, stop))
}

/// A status that tonic made by itself, such as for a reply that it could not decode, is `Unknown`.
impl OutcomeExt for Status {
    fn report(&self) -> Report {
        read(self.metadata()).unwrap_or(Report::UNJUDGED)
    }
}

/// A stream is `Unknown` until its status has been read.
impl<T> OutcomeExt for tonic::Response<T> {
    fn report(&self) -> Report {
        reported(self.extensions()).unwrap_or(Report::PLAIN_SUCCESS)
    }
}
