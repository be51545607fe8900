//! What a transport error proves. Without proof, the request may have arrived.

use std::io;

use h2::Reason;
use hyper_util::client::legacy;
use tower_steady_core::{Error, Outcome, Verdict};

use crate::body::SavedBody;

pub(super) fn classify(error: &Error, body: &SavedBody) -> Verdict {
    // The chain now holds the caller's own error, which may describe some other exchange.
    if body.has_failed() {
        return Verdict::unknown();
    }
    let turned_away = error.find::<h2::Error>().is_some_and(|h2| {
        let reason = if h2.is_go_away() { Reason::NO_ERROR } else { Reason::REFUSED_STREAM };
        h2.is_remote() && h2.reason() == Some(reason)
    });
    // A stack further in knows of attempts that its last error does not.
    let unsent = if error.has_report() {
        error.outcome() == Outcome::NotSent
    } else {
        turned_away || never_left(error)
    };
    let mut verdict = if unsent { Verdict::not_sent() } else { Verdict::unknown() };
    verdict.turned_away = turned_away;
    let mut io_errors =
        error.causes().filter_map(|cause| cause.downcast_ref::<io::Error>()).peekable();
    let from_network = io_errors.peek().is_some() || is_protocol_failure(error);
    // TLS libraries report a bad certificate as invalid data, or with no I/O error at all, and a
    // connection lost in the handshake as what it is.
    let permanent = io_errors.any(|io| io.kind() == io::ErrorKind::InvalidData);
    if is_timeout(error) {
        verdict.throttled()
    } else if from_network && !permanent {
        verdict.transient()
    } else {
        verdict
    }
}

/// Whether a timer ended the attempt: ours, or one further in.
pub fn is_timeout(error: &Error) -> bool {
    #[cfg(feature = "tonic")]
    if error.find::<tonic::TimeoutExpired>().is_some() {
        return true;
    }
    #[cfg(feature = "reqwest")]
    if error.find::<reqwest::Error>().is_some_and(reqwest::Error::is_timeout) {
        return true;
    }
    error.is_timeout() || error.find::<tower::timeout::error::Elapsed>().is_some()
}

fn never_left(error: &Error) -> bool {
    #[cfg(feature = "tonic")]
    if error.find::<tonic::ConnectError>().is_some() {
        return true;
    }
    // hyper's own `is_canceled` is also true of an HTTP/2 request whose head has gone. The client
    // says "Canceled" only of one that it was handed back, and says it only in its text.
    error
        .find::<legacy::Error>()
        .is_some_and(|client| client.is_connect() || client.to_string().ends_with("(Canceled)"))
}

fn is_protocol_failure(error: &Error) -> bool {
    error.find::<hyper::Error>().is_some_and(|hyper| !hyper.is_user())
        || error.find::<h2::Error>().is_some()
        // What HTTP/2 calls get when the connection that another call was making fails.
        || error.find::<legacy::pool::Error>().is_some()
}
