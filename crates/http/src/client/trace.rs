//! An attempt's span, by OpenTelemetry's conventions. It leaves out `url.full` and the path, which
//! can hold secrets.

use http::{HeaderMap, StatusCode};
use tracing::{Span, field::Empty};

use super::{head_copy::HeadCopy, status};
use tower_steady_wire::grpc;

pub(super) fn attempt(head: &HeadCopy, grpc: bool, earlier: u32) -> Span {
    let uri = head.uri();
    let rpc = grpc.then(|| uri.path().trim_start_matches('/'));
    tracing::info_span!(
        "steady.attempt",
        otel.kind = "client",
        otel.name = rpc.unwrap_or(head.method.as_str()),
        attempt = i64::from(earlier) + 1,
        http.request.method = head.method.as_str(),
        http.request.resend_count = (earlier > 0).then_some(i64::from(earlier)),
        rpc.system.name = grpc.then_some("grpc"),
        rpc.method = rpc,
        server.address = uri.host(),
        server.port = uri.port_u16().map(i64::from),
        operation_id = Empty,
        http.response.status_code = Empty,
        rpc.response.status_code = Empty,
        error.type = Empty,
        otel.status_code = Empty,
    )
}

pub(super) fn response(span: &Span, status: StatusCode, headers: &HeaderMap) -> bool {
    span.record("http.response.status_code", i64::from(status.as_u16()));
    span.record("rpc.response.status_code", grpc::code(headers).map(grpc::code_name));
    let failed = status::is_failure(status);
    span.record("error.type", failed.then(|| status.as_str()));
    failed
}
