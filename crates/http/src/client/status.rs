//! What a failing response says of its attempt.

use http::{
    HeaderMap, StatusCode,
    header::{CONTENT_TYPE, RETRY_AFTER},
};
use tower_steady_core::{Advice, Effect, Verdict};

use super::{Reply, Rules};
pub(super) use crate::status::{is_failure, is_moved};
use crate::{
    Problem,
    headers::{self, GRPC_STATUS, IDEMPOTENT_REPLAYED, REQUEST_OUTCOME},
};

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

/// Whether an HTTP failure is likely to pass.
pub(super) fn advice(status: StatusCode, headers: &HeaderMap) -> Advice {
    match status.as_u16() {
        429 => Advice::Throttled,
        503 if headers.contains_key("x-envoy-overloaded") => Advice::Throttled,
        408 | 502..=504 => Advice::Transient,
        _ => Advice::Final,
    }
}

/// Judges a failure. `usual` is the advice for its status, which a replay or a problem overrules.
pub(super) fn classify(reply: Reply<'_>, usual: Advice, rules: &Rules, keyed: bool) -> Verdict {
    let Reply { status, headers, .. } = reply;
    let replayed = keyed && headers::says(headers, IDEMPOTENT_REPLAYED, "true");
    let believed = |word| {
        (rules.internal || rules.dedupes) && headers::says_only(headers, REQUEST_OUTCOME, word)
    };
    // 499 is no refusal: it says that the work was cancelled, perhaps too late.
    let mut verdict = Verdict::new(match status.as_u16() {
        400..499 if replayed => Effect::RefusalReplayed,
        _ if !replayed && believed("not-sent") => Effect::NotSent,
        // gRPC's codes for these also stand for a connection that broke, or a child's failure.
        429 | 503
            if !replayed && rules.refuses_before_work && !headers.contains_key(GRPC_STATUS) =>
        {
            Effect::NotApplied
        }
        400..499 => Effect::Refused,
        _ if believed("failed") => Effect::Refused,
        _ => Effect::Unknown,
    });
    if replayed {
        return verdict;
    }
    let problem = Problem::of(headers).or_else(|| keyed.then(|| foreign_problem(reply))?);
    verdict.advice = usual;
    match problem {
        Some(Problem::InProgress) if keyed => Verdict::in_progress(),
        Some(Problem::InProgress | Problem::KeyMismatch) => Verdict::unknown(),
        Some(Problem::Overloaded | Problem::DeadlineExceeded) => verdict.throttled(),
        _ => verdict,
    }
}
