//! Parsing a request's timeout and attempt headers.

use std::time::Duration;

use http::{HeaderMap, HeaderName};
use tower_steady_wire::headers;

/// The shortest timeout that any header asks for, or what is wrong with one.
pub(super) fn timeout(headers: &HeaderMap) -> Result<Option<Duration>, String> {
    let mut shortest = None;
    // One pass over the names is cheaper than hashing three.
    for (name, line) in headers {
        let (parse, form): (fn(&str) -> _, _) = match name.as_str() {
            "request-timeout-ms" | "x-envoy-expected-rq-timeout-ms" => (
                |text| headers::parse_decimal(text, Duration::from_millis(1)),
                "a number of milliseconds",
            ),
            "grpc-timeout" => {
                (headers::parse_grpc_timeout, "one to eight digits and one of H, M, S, m, u or n")
            }
            _ => continue,
        };
        for text in line.to_str().unwrap_or_default().split(',') {
            let timeout =
                parse(text.trim_ascii()).ok_or_else(|| format!("`{name}` must be {form}."))?;
            shortest = Some(timeout.min(shortest.unwrap_or(timeout)));
        }
    }
    Ok(shortest)
}

/// How many attempts the caller says came before this one. Envoy counts from one.
pub(super) fn earlier_attempts(headers: &HeaderMap) -> i64 {
    let count = |(name, line): (&HeaderName, &http::HeaderValue)| {
        let first = match name.as_str() {
            "retry-attempt" | "grpc-previous-rpc-attempts" => 0,
            "x-envoy-attempt-count" => 1,
            _ => return None,
        };
        Some(i64::from(line.to_str().ok()?.trim().parse::<u32>().ok()?) - first)
    };
    headers.iter().filter_map(count).fold(0, i64::max)
}
