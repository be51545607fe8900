//! What a failing response says of its attempt.

use http::{
    HeaderMap, StatusCode,
    header::{CONTENT_TYPE, RETRY_AFTER},
};
use tower_steady_core::{Advice, Effect, Verdict};
use tower_steady_wire::{
    Problem, grpc,
    headers::{self, GRPC_STATUS, IDEMPOTENT_REPLAYED, REQUEST_OUTCOME},
    status::Meaning,
};

use super::{
    hint,
    rules::{Reply, Rules},
};
pub(super) use tower_steady_wire::status::is_failure;

/// What the dependency may know of a request's key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Key {
    /// The request has no key that the dependency reads.
    None,
    /// The key was made for this attempt.
    New,
    /// An earlier attempt or call may have used the key.
    Used,
}

impl Key {
    pub(super) fn of(keyed: bool, may_be_used: bool) -> Self {
        match (keyed, may_be_used) {
            (false, _) => Self::None,
            (true, false) => Self::New,
            (true, true) => Self::Used,
        }
    }
}

/// Whether the body may hold one of Stripe's errors about the key, which no header announces.
pub(super) fn may_explain_key(status: StatusCode, headers: &HeaderMap) -> bool {
    matches!(status.as_u16(), 400 | 409 | 422)
        && Problem::of(headers).is_none()
        && headers::text(headers, CONTENT_TYPE).is_some_and(|media| media.contains("json"))
}

/// Finds "in progress" or "key mismatch" as servers other than ours say them.
fn foreign_problem(reply: Reply<'_>) -> Option<Problem> {
    let document: serde_json::Value = serde_json::from_slice(reply.body).unwrap_or_default();
    let (code, class) = (&document["error"]["code"], &document["error"]["type"]);
    if reply.status == StatusCode::CONFLICT
        && (reply.headers.contains_key(RETRY_AFTER) || code == "idempotency_key_in_use")
    {
        Some(Problem::InProgress)
    } else {
        (class == "idempotency_error").then_some(Problem::KeyMismatch)
    }
}

/// Whether a failure says that the dependency has too much to do.
pub(super) fn is_overload(reply: Reply<'_>) -> bool {
    reply.status == StatusCode::TOO_MANY_REQUESTS
        || reply.headers.contains_key("x-envoy-overloaded")
}

/// Whether an HTTP failure is likely to pass.
pub(super) fn advice(reply: Reply<'_>) -> Advice {
    match reply.status.as_u16() {
        429 | 503 if is_overload(reply) => Advice::Throttled,
        408 | 421 | 425 | 502..=504 => Advice::Transient,
        _ if hint::invites_retry(reply.headers) => Advice::Transient,
        _ => Advice::Final,
    }
}

/// Judges a reply that is no success. `meaning` and `usual` are its status's, which the server's
/// own marks overrule.
pub(super) fn classify(
    reply: Reply<'_>,
    meaning: Meaning,
    usual: Advice,
    rules: &Rules,
    key: Key,
) -> Verdict {
    let Reply { status, headers, .. } = reply;
    let keyed = key != Key::None;
    let refused = matches!(meaning, Meaning::Refused | Meaning::Deferred);
    if keyed && headers::says(headers, IDEMPOTENT_REPLAYED, "true") {
        return if refused { Verdict::refusal_replayed() } else { Verdict::unknown().blameless() };
    }
    let believed = |word| {
        (rules.internal || rules.dedupes) && headers::says_only(headers, REQUEST_OUTCOME, word)
    };
    // Only HTTP's statuses count here. The gRPC codes for them also stand for a broken connection,
    // or for a failure further down the chain.
    let busy = matches!(status.as_u16(), 429 | 503) && !headers.contains_key(GRPC_STATUS);
    let mut verdict = Verdict::new(if believed("not-sent") {
        Effect::NotSent
    } else if busy && rules.refuses_before_work {
        Effect::NotApplied
    } else if refused || believed("failed") {
        Effect::Refused
    } else {
        Effect::Unknown
    });
    verdict.advice = usual;
    // Such an outcome is in doubt, but the dependency is working.
    verdict.blameless =
        usual == Advice::Final && meaning != Meaning::Unknown && verdict.effect == Effect::Unknown;
    // The IETF draft's "in progress" is a 409 with no other mark.
    let conflict = status == StatusCode::CONFLICT || grpc::code(headers) == Some(grpc::ABORTED);
    let may_be_running =
        conflict && key == Key::Used && !believed("failed") && !believed("not-sent");
    match Problem::of(headers).or_else(|| keyed.then(|| foreign_problem(reply))?) {
        Some(Problem::InProgress) if keyed => Verdict::in_progress(),
        Some(Problem::InProgress | Problem::KeyMismatch) => Verdict::unknown().blameless(),
        Some(Problem::Overloaded | Problem::DeadlineExceeded) => verdict.throttled(),
        None if may_be_running => Verdict::in_progress(),
        _ => verdict,
    }
}
