//! An attempt's span, by OpenTelemetry's conventions. It leaves out `url.full` and the path, which
//! can hold secrets.

use http::{HeaderMap, StatusCode, request::Parts};
use tracing::{Span, field::Empty};

use super::status;
use crate::headers::{self, GRPC_STATUS};

pub(super) fn attempt(head: &Parts, earlier: u32) -> Span {
    let rpc = headers::is_grpc(&head.headers).then(|| head.uri.path().trim_start_matches('/'));
    tracing::info_span!(
        "steady.attempt",
        otel.kind = "client",
        otel.name = rpc.unwrap_or(head.method.as_str()),
        attempt = i64::from(earlier) + 1,
        http.request.method = head.method.as_str(),
        http.request.resend_count = (earlier > 0).then_some(i64::from(earlier)),
        rpc.method = rpc,
        server.address = head.uri.host(),
        server.port = head.uri.port_u16().map(i64::from),
        operation_id = Empty,
        http.response.status_code = Empty,
        rpc.grpc.status_code = Empty,
        error.type = Empty,
        otel.status_code = Empty,
    )
}

pub(super) fn response(span: &Span, status: StatusCode, headers: &HeaderMap) {
    span.record("http.response.status_code", i64::from(status.as_u16()));
    span.record(
        "rpc.grpc.status_code",
        headers::text(headers, GRPC_STATUS).and_then(|code| code.parse::<i64>().ok()),
    );
    if status::is_failure(status) {
        span.record("error.type", status.as_str());
    }
}
