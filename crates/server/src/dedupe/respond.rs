//! The engine's answers, as responses.

use std::{error::Error, sync::Arc};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Response, StatusCode, header};
use tower_steady_core::Outcome;
use tower_steady_dedupe::{Answer, Ending, Ran, ReceiveError, Record, State};
use tower_steady_http::Body;
use tower_steady_wire::{
    Problem, grpc,
    headers::{
        GRPC_PUSHBACK, IDEMPOTENT_REPLAYED, REQUEST_OUTCOME, admits_doubt, forbid_retry, is_grpc,
    },
};

use super::{
    binding::{Binding, BoundRequest},
    classify::is_grpc_reply,
    content::Content,
    recorded::{self, Recorded},
};
use crate::{inbound::Permit, proxy::Proxied};

const GRPC_ABORTED: u8 = 10;

/// A request that the layer refuses, and why.
pub(super) struct Rejection(pub(super) Problem, pub(super) String);

impl Rejection {
    pub(super) fn response(self, grpc: bool) -> Response<Body> {
        self.0.response(grpc, &self.1).map(Body::from)
    }
}

/// Refuses a call in gRPC-Web or Connect streaming. Their replies are 200 with the status inside
/// the body, so a failure would commit.
pub(super) fn unsupported_protocol(request: &HeaderMap) -> Option<Response<Body>> {
    let media = request.get(header::CONTENT_TYPE)?;
    let subtype = media.as_bytes().strip_prefix(b"application/")?;
    let web = subtype.starts_with(b"grpc-web");
    (web || subtype.starts_with(b"connect+")).then(|| {
        let detail = "the server must turn this call into gRPC before its dedupe layer sees it";
        let mut response = Problem::UnreadableRequest.response(web, detail).map(Body::from);
        if web {
            response.headers_mut().insert(header::CONTENT_TYPE, media.clone());
        }
        response
    })
}

/// What the handler returned, and what kept its request counted as running.
type Handled<E> = (Result<Box<Response<Content>>, E>, Option<Arc<Permit>>);

pub(super) fn to_answer<E>(
    answer: Answer<Handled<E>>,
    asked: Option<&BoundRequest>,
    grpc: bool,
) -> Result<Response<Body>, E> {
    let problem = |problem, detail| unknown(problem, grpc, detail);
    let response = match answer {
        Answer::Ran(ran) => first_reply(ran)?,
        Answer::Replayed(record) => replay(record, asked, grpc),
        Answer::InProgress => {
            let detail = "the first request with this key is still running; repeat this one later";
            retry_soon(problem(Problem::InProgress, detail))
        }
        Answer::Mismatch if grpc => {
            let detail = "this key was first used with another method or message; messages are \
                compared as bytes, and one with a map field can differ each time that it is \
                encoded, unless the server sets `DedupeLayer::fingerprint`";
            problem(Problem::KeyMismatch, detail)
        }
        Answer::Mismatch => {
            let detail = "this key was first used with another method, path, query or body";
            problem(Problem::KeyMismatch, detail)
        }
        Answer::Unknown | Answer::Expired => outcome_unknown(grpc),
        Answer::Aborted { .. } => {
            let detail = "the handler panicked, ran out of time or was stopped by its call log, and \
                was rolled back; calls that it made may have taken effect";
            problem(Problem::HandlerFailed, detail)
        }
        Answer::Unavailable { error, .. } if error.is_rejection() => {
            let cause = error.source().map(ToString::to_string).unwrap_or_default();
            let mut response = unknown(Problem::HandlerFailed, grpc, &cause);
            forbid_retry(response.headers_mut());
            response
        }
        Answer::Unavailable { .. } => store_unavailable(grpc),
        Answer::Overloaded => {
            let detail = "too many requests are running for this one to start in time";
            retry_soon(problem(Problem::Overloaded, detail))
        }
    };
    Ok(response.map(Body::from))
}

pub(super) fn not_received(error: ReceiveError, grpc: bool) -> Response<Content> {
    let detail = &error.to_string();
    match error {
        ReceiveError::Overloaded => retry_soon(unknown(Problem::Overloaded, grpc, detail)),
        ReceiveError::TimedOut if grpc => unknown(Problem::DeadlineExceeded, grpc, detail),
        ReceiveError::TimedOut => {
            let status = StatusCode::REQUEST_TIMEOUT;
            let mut response =
                Problem::UnreadableRequest.response_with_status(status, grpc, detail);
            set_outcome(response.headers_mut(), true);
            response.map(Content::from)
        }
    }
}

/// An answer in the handler's place. It cannot rule out an effect of this run or an earlier one.
pub(super) fn unknown(problem: Problem, grpc: bool, detail: &str) -> Response<Content> {
    let mut response = problem.response(grpc, detail).map(Content::from);
    set_outcome(response.headers_mut(), true);
    response
}

pub(super) fn outcome_unknown(grpc: bool) -> Response<Content> {
    let detail = "the first request with this key did not finish, and may have taken effect";
    let mut response = unknown(Problem::OutcomeUnknown, grpc, detail);
    forbid_retry(response.headers_mut());
    response
}

pub(super) fn store_unavailable(grpc: bool) -> Response<Content> {
    let detail = "the record of this key cannot be read or written; repeat the request later";
    unknown(Problem::StoreUnavailable, grpc, detail)
}

fn first_reply<E>(ran: Ran<Handled<E>>) -> Result<Response<Content>, E> {
    let mut response = *ran.value.0?;
    if ran.ending != Ending::Success {
        let refused = matches!(ran.ending, Ending::Refusal | Ending::Deferral);
        let no_retry = ran.retries_spent || !ran.key_is_free;
        // A rollback undoes only the transaction. So the outcome is `failed` only if the handler
        // also says that it had no effect.
        let may_have_applied = ran.may_have_applied || !refused && ran.ending != Ending::NotApplied;
        annotate(
            &mut response,
            (may_have_applied || !refused).then_some(may_have_applied),
            no_retry,
        );
        let call = response.extensions().get().map(Proxied::report);
        if !may_have_applied && call.is_some_and(|call| call.outcome == Outcome::NotSent) {
            response.headers_mut().insert(REQUEST_OUTCOME, HeaderValue::from_static("not-sent"));
        }
    }
    Ok(response)
}

/// The refusal of a request whose bound headers are not those of the key's first request.
pub(super) fn other_caller(
    asked: Option<&BoundRequest>,
    first: Option<&Binding>,
    grpc: bool,
) -> Option<Response<Content>> {
    let name = asked?.difference(first?)?;
    let detail = format!(
        "this key was first used with another `{name}` header, and that request may have taken \
         effect; repeat it with the same header, or use a new key for a separate operation"
    );
    Some(unknown(Problem::KeyMismatch, grpc, &detail))
}

fn replay(record: Record, asked: Option<&BoundRequest>, grpc: bool) -> Response<Content> {
    let Some(Recorded { status, mut headers, body, trailers, binding }) =
        recorded::decode(record.data)
    else {
        tracing::error!("a recorded reply is damaged, or was written by a later release");
        return store_unavailable(grpc);
    };
    if let Some(refusal) = other_caller(asked, binding.as_ref(), grpc) {
        return refusal;
    }
    let succeeded = record.state == State::Succeeded;
    let mut response = match body {
        Some(data) => Response::new(Content::Whole { data, trailers }),
        // A gRPC error says all that matters in its status.
        None if grpc && !succeeded => {
            Response::new(Content::Whole { data: Bytes::new(), trailers })
        }
        None => {
            let detail =
                "the first request with this key is done, but its reply was too large to keep";
            let problem = Problem::BodyNotKept.response_with_status(status, grpc, detail);
            let (head, document) = problem.into_parts();
            let body_headers = headers.keys().filter(|name| name.as_str().starts_with("content-"));
            for name in body_headers.cloned().chain([header::ETAG]).collect::<Vec<_>>() {
                headers.remove(name);
            }
            headers.extend(head.headers);
            Response::new(document.into())
        }
    };
    headers.insert(IDEMPOTENT_REPLAYED, HeaderValue::from_static("true"));
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    if !succeeded {
        annotate(&mut response, (record.state == State::Failed).then_some(true), true);
    }
    response
}

/// Sets a failure's outcome and retry advice. They also go in trailers that hold a gRPC status,
/// since a client may look only there.
fn annotate(response: &mut Response<Content>, may_have_applied: Option<bool>, no_retry: bool) {
    // The reply may know of an effect that no rollback reaches.
    let may_have_applied = admits_doubt(response.headers()).then_some(true).or(may_have_applied);
    // A 409 that does not forbid a retry would be taken for "the first request is still in
    // progress", and the client would poll.
    let conflict = response.status() == StatusCode::CONFLICT
        || grpc::code(response.headers()) == Some(GRPC_ABORTED);
    let may_have_applied = may_have_applied.or(conflict.then_some(false));
    let write = |fields: &mut HeaderMap| {
        if let Some(may_have_applied) = may_have_applied {
            set_outcome(fields, may_have_applied);
        }
        if no_retry {
            forbid_retry(fields);
        }
    };
    write(response.headers_mut());
    let replayed = response.headers().get(IDEMPOTENT_REPLAYED).cloned();
    if let Some(trailers) = response.body_mut().trailers().filter(|last| is_grpc_reply(last)) {
        write(trailers);
        trailers.extend(replayed.map(|value| (IDEMPOTENT_REPLAYED, value)));
    }
}

fn set_outcome(fields: &mut HeaderMap, may_have_applied: bool) {
    let outcome = if may_have_applied { "unknown" } else { "failed" };
    fields.insert(REQUEST_OUTCOME, HeaderValue::from_static(outcome));
}

fn retry_soon(mut response: Response<Content>) -> Response<Content> {
    let headers = response.headers_mut();
    let (name, wait) =
        if is_grpc(headers) { (GRPC_PUSHBACK, "1000") } else { (header::RETRY_AFTER, "1") };
    headers.insert(name, HeaderValue::from_static(wait));
    response
}
