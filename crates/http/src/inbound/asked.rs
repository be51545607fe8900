//! What a request's headers say of its time and its attempt.

use std::time::Duration;

use http::{HeaderMap, HeaderName};

use crate::headers::{self, GRPC_ATTEMPTS, GRPC_TIMEOUT, REQUEST_TIMEOUT_MS, RETRY_ATTEMPT};

const ENVOY_TIMEOUT: HeaderName = HeaderName::from_static("x-envoy-expected-rq-timeout-ms");
const ENVOY_ATTEMPT: HeaderName = HeaderName::from_static("x-envoy-attempt-count");

/// The shortest timeout that any header asks for, or what is wrong with one.
pub(super) fn timeout(headers: &HeaderMap) -> Result<Option<Duration>, String> {
    let millis: fn(&str) -> _ = |text| headers::parse_decimal(text, Duration::from_millis(1));
    let mut shortest = None;
    for (name, parse, form) in [
        (REQUEST_TIMEOUT_MS, millis, "a number of milliseconds"),
        (ENVOY_TIMEOUT, millis, "a number of milliseconds"),
        (
            GRPC_TIMEOUT,
            headers::parse_grpc_timeout,
            "one to eight digits and one of H, M, S, m, u or n",
        ),
    ] {
        for text in headers
            .get_all(&name)
            .iter()
            .flat_map(|line| line.to_str().unwrap_or_default().split(','))
        {
            let timeout = parse(text.trim()).ok_or_else(|| format!("`{name}` must be {form}."))?;
            shortest = Some(timeout.min(shortest.unwrap_or(timeout)));
        }
    }
    Ok(shortest)
}

/// How many attempts the caller says came before this one. Envoy counts from one.
pub(super) fn earlier_attempts(headers: &HeaderMap) -> i64 {
    let count =
        |(name, first)| Some(i64::from(headers::text(headers, name)?.parse::<u32>().ok()?) - first);
    [(RETRY_ATTEMPT, 0), (GRPC_ATTEMPTS, 0), (ENVOY_ATTEMPT, 1)]
        .into_iter()
        .filter_map(count)
        .fold(0, i64::max)
}
