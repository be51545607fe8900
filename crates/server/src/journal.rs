//! What HTTP replies mean to a client's [`Journal`](tower_steady_outbox::journal::Journal).

use http::{Method, Request, Response, Uri, header};
use tower_steady_core::{Effect, Error, Outcome};
use tower_steady_http::{Body, OutcomeExt};
use tower_steady_wire::{
    grpc,
    headers::{IDEMPOTENT_REPLAYED, says},
    status::Meaning,
};

use crate::dedupe::status;

/// Pairs the result of a call through a stack with its effect, for the journal to store.
///
/// A refusal that may pass, such as a 401 or a 429, leaves the key free to be sent again.
///
/// ```
/// # use {tower_steady_core::Effect, tower_steady_server::journal::judge};
/// let (effect, _result) = judge(Ok(http::Response::new(())));
/// assert_eq!(effect, Effect::Succeeded);
/// ```
pub fn judge<B>(result: Result<Response<B>, Error>) -> (Effect, Result<Response<B>, Error>) {
    let effect = match (result.outcome(), &result) {
        (Outcome::Succeeded, _) => Effect::Succeeded,
        (Outcome::NotSent, _) => Effect::NotSent,
        (Outcome::Failed, Ok(reply)) if says(reply.headers(), IDEMPOTENT_REPLAYED, "true") => {
            Effect::RefusalReplayed
        }
        (Outcome::Failed, Ok(reply)) if meaning(reply) == Meaning::Refused => Effect::Refused,
        (Outcome::Failed, _) => Effect::NotApplied,
        (Outcome::Unknown { .. }, _) => Effect::Unknown,
    };
    (effect, result)
}

fn meaning<B>(reply: &Response<B>) -> Meaning {
    grpc::code(reply.headers()).map_or(Meaning::of_status(reply.status()), Meaning::of_grpc_code)
}

/// Turns a request, with its key and credentials, into a `GET` that asks the server's status
/// `route` what became of it. Its path and query must be those that the server saw.
///
/// ```
/// # use {http::Request, tower_steady_server::journal::status_request};
/// let charge = Request::post("/charges").header("idempotency-key", "k").body("amount=5")?;
/// let question = status_request(charge, "/idempotency-status".parse()?);
/// assert_eq!((question.method().as_str(), question.uri().path()), ("GET", "/idempotency-status"));
/// # Ok::<(), http::Error>(())
/// ```
pub fn status_request(request: Request<impl AsRef<[u8]>>, route: Uri) -> Request<Body> {
    let (mut head, body) = request.into_parts();
    status::add_fingerprint(&mut head, body.as_ref());
    for name in [header::CONTENT_LENGTH, header::CONTENT_TYPE, header::CONTENT_ENCODING] {
        head.headers.remove(name);
    }
    (head.method, head.uri) = (Method::GET, route);
    Request::from_parts(head, Body::empty())
}

/// Reads the body of the answer to a [`status_request`], for the journal to resolve an entry by.
///
/// An absent key is unknown: its request may be on its way, or its record may have expired. So is
/// an answer that may be about another request under the same key.
///
/// ```
/// # use {tower_steady_core::Outcome, tower_steady_server::journal::read_status};
/// assert_eq!(read_status(br#"{"matched":true,"state":"refused","status":402}"#), Outcome::Failed);
/// assert!(read_status(br#"{"state":"absent"}"#).is_unknown());
/// ```
pub fn read_status(body: &[u8]) -> Outcome {
    let document: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
    match document["state"].as_str().filter(|_| document["matched"] == true) {
        Some("succeeded") => Outcome::Succeeded,
        Some("refused") => Outcome::Failed,
        _ => Outcome::Unknown { key: None },
    }
}
