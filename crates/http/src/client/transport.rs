//! What a transport error proves. Without proof, the request may have arrived.

use std::io;

use h2::Reason;
use hyper_util::client::legacy;
use tower_steady_core::{Error, Outcome, Verdict};

use super::rules::Rules;
use crate::body::{Progress, SavedBody};

pub(super) fn classify(error: &Error, rules: &Rules, body: &SavedBody, grpc: bool) -> Verdict {
    // The caller's own body failed. Its error may describe some other exchange, so it proves
    // nothing about this one.
    if body.has_failed() {
        return Verdict::unknown().blameless();
    }
    let turned_away = was_turned_away(error, rules, body);
    // An error from a stack further in has a report, which covers attempts that its last error does
    // not.
    let unsent = if error.has_report() {
        error.outcome() == Outcome::NotSent
    } else {
        // Once the transport has begun to read the body, a failure to connect does not prove that
        // the request was unsent. It comes from a later request, made by a layer that follows
        // redirects.
        let first_request = body.progress() != Progress::Sending;
        turned_away || first_request && never_left(error) || grpc && was_still_queued(error, body)
    };
    let mut verdict = if unsent { Verdict::not_sent() } else { Verdict::unknown() };
    verdict.turned_away = turned_away;
    // An error that is neither the network's nor a timer's comes from this process.
    let is_ours =
        !error.causes().any(|cause| cause.is::<io::Error>()) && !is_protocol_failure(error);
    if is_timeout(error) {
        verdict.blameless = body.awaits_source();
        verdict.throttled()
    } else if is_transient(error) {
        verdict.transient()
    } else {
        verdict.blameless = is_ours;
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

/// Whether an HTTP/2 server said that it would not process this request.
fn was_turned_away(error: &Error, rules: &Rules, body: &SavedBody) -> bool {
    let Some(h2) = error.find::<h2::Error>().filter(|h2| h2.is_remote()) else { return false };
    if h2.is_go_away() {
        // hyper can give a connection's GOAWAY to a request whose head it sends all the same, and
        // a handler that ignores the body then runs. Once hyper reads the body, the error can only
        // be the stream's own.
        h2.reason() == Some(Reason::NO_ERROR) && body.progress() == Progress::Sending
    } else {
        // HAProxy also says this when a backend applies the request and then closes.
        h2.reason() == Some(Reason::REFUSED_STREAM) && rules.honours_refused_stream
    }
}

fn never_left(error: &Error) -> bool {
    #[cfg(feature = "tonic")]
    if error.find::<tonic::ConnectError>().is_some() {
        return true;
    }
    // hyper-util names these kinds of error only in its text. "Canceled" is a request that the
    // connection handed back unsent.
    const HANDED_BACK: [&str; 4] = [
        "(Canceled)",
        "(UserAbsoluteUriRequired)",
        "(UserUnsupportedVersion)",
        "(UserUnsupportedRequestMethod)",
    ];
    error.find::<legacy::Error>().is_some_and(|client| {
        let text = client.to_string();
        client.is_connect() || HANDED_BACK.iter().any(|kind| text.ends_with(kind))
    })
}

/// Whether the connection closed before it took the request from its queue. `is_canceled` alone
/// is also true of an HTTP/2 request whose head has gone.
fn was_still_queued(error: &Error, body: &SavedBody) -> bool {
    error.find::<hyper::Error>().is_some_and(hyper::Error::is_canceled)
        && body.progress() == Progress::Untouched
}

/// Failures of a resolver, a forward proxy or a TLS server that pass, and have no public type. A
/// change of wording would cost only a retry.
const TRANSIENT_TEXTS: [&str; 5] = [
    "dns error",
    "tunnel error: unsuccessful",
    "tunnel error: unexpected end of file",
    "received fatal alert: InternalError",
    "alert internal error",
];

fn is_transient(error: &Error) -> bool {
    let mut io_errors =
        error.causes().filter_map(|cause| cause.downcast_ref::<io::Error>()).peekable();
    let from_network = io_errors.peek().is_some() || is_protocol_failure(error);
    // TLS libraries report a bad certificate as invalid data, or with no I/O error at all, and a
    // connection lost in the handshake as what it is.
    let permanent = io_errors.any(|io| io.kind() == io::ErrorKind::InvalidData);
    let mut texts = error.causes().map(ToString::to_string);
    from_network && !permanent
        || texts.any(|text| TRANSIENT_TEXTS.iter().any(|known| text.contains(known)))
}

fn is_protocol_failure(error: &Error) -> bool {
    error.find::<hyper::Error>().is_some_and(|hyper| !hyper.is_user())
        || error.find::<h2::Error>().is_some()
        // An HTTP/2 call gets this error if it was waiting for a connection that another call
        // failed to make.
        || error.find::<legacy::pool::Error>().is_some()
}
