//! A server's word on whether and when to come back.

use std::time::{Duration, SystemTime};

use http::{
    Extensions, HeaderMap, HeaderName, StatusCode,
    header::{DATE, RETRY_AFTER},
};
use tower_steady_core::{ChildEffects, Effect, Verdict};
use tower_steady_wire::{
    grpc,
    headers::{self, GRPC_PUSHBACK, SHOULD_RETRY, STRIPE_SHOULD_RETRY, X_SHOULD_RETRY},
};

use super::{rate_limit, rules::Reply};

const RETRY_AFTER_MS: HeaderName = HeaderName::from_static("retry-after-ms");
const AMZ_RETRY_AFTER: HeaderName = HeaderName::from_static("x-amz-retry-after");

fn should_retry_says(headers: &HeaderMap, word: &str) -> bool {
    let spellings = [SHOULD_RETRY, STRIPE_SHOULD_RETRY, X_SHOULD_RETRY];
    spellings.into_iter().any(|name| headers::says(headers, name, word))
}

pub(super) fn invites_retry(headers: &HeaderMap) -> bool {
    should_retry_says(headers, "true")
}

pub(super) fn forbids_retry(headers: &HeaderMap) -> bool {
    should_retry_says(headers, "false")
        || headers.contains_key(GRPC_PUSHBACK) && pushback(headers).is_none()
}

/// gRPC's hint. Unlike HTTP's, one that is negative or malformed means "do not retry".
fn pushback(headers: &HeaderMap) -> Option<Duration> {
    headers::text(headers, GRPC_PUSHBACK)?.parse().ok().map(Duration::from_millis)
}

/// The least wait that the server asked for. A value that is no time is no hint.
pub(super) fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let millis =
        |name| headers::parse_decimal(headers::text(headers, name)?, Duration::from_millis(1));
    let exact = pushback(headers).or_else(|| millis(RETRY_AFTER_MS));
    exact.or_else(|| millis(AMZ_RETRY_AFTER)).or_else(|| {
        let lines = headers.get_all(RETRY_AFTER).iter().filter_map(|value| value.to_str().ok());
        lines.filter_map(|text| until_date(text, headers).or_else(|| seconds(text))).max()
    })
}

/// Proxies join repeated header lines with commas.
fn seconds(text: &str) -> Option<Duration> {
    text.split(',')
        .filter_map(|text| headers::parse_decimal(text.trim(), Duration::from_secs(1)))
        .max()
}

fn until_date(text: &str, headers: &HeaderMap) -> Option<Duration> {
    Some(until(httpdate::parse_http_date(text).ok()?, headers))
}

/// Measured from the response's own `Date`, so that skew between the two clocks cancels out.
fn until(then: SystemTime, headers: &HeaderMap) -> Duration {
    let sent = headers::text(headers, DATE).and_then(|date| httpdate::parse_http_date(date).ok());
    then.duration_since(sent.unwrap_or_else(SystemTime::now)).unwrap_or_default()
}

/// How long until the quota resets, if the reply says that it is spent. This holds whether or not
/// the request itself may be sent again.
pub(super) fn quota_reset(reply: Reply<'_>) -> Option<Duration> {
    let is_spent = reply.status == StatusCode::TOO_MANY_REQUESTS
        || grpc::code(reply.headers) == Some(grpc::RESOURCE_EXHAUSTED);
    let wait = retry_after(reply.headers).filter(|_| is_spent);
    wait.or_else(|| rate_limit::reset(reply, |then| until(then, reply.headers)))
}

/// Adds the server's retry headers to the verdict on a failure. They apply even if a user's
/// classifier gave the verdict.
pub(super) fn add_server_advice(mut verdict: Verdict, reply: Reply<'_>) -> Verdict {
    let headers = reply.headers;
    if verdict.effect != Effect::Succeeded {
        if headers::admits_doubt(headers) {
            verdict = verdict.in_doubt();
        }
        verdict.vetoed |= forbids_retry(headers);
        verdict.hint = verdict.hint.max(retry_after(headers).or_else(|| quota_reset(reply)));
    }
    verdict
}

/// Adds what another retry layer, further in, made of a failure.
pub(super) fn add_inner_report(verdict: Verdict, extensions: &Extensions) -> Verdict {
    extensions
        .get()
        .map_or(verdict, |inner| ChildEffects::default().including(inner).merge(verdict))
}
