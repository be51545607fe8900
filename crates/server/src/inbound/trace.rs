//! A request's span, by OpenTelemetry's conventions. It leaves out the path and the query, which
//! can hold secrets.

use http::{HeaderName, Response, request::Parts};
use tower_steady_wire::{Problem, grpc, headers, trace_context};
use tracing::{
    Span,
    field::{self, Empty},
};

use super::parse;

pub(super) fn request(head: &Parts, grpc: bool, key_header: &HeaderName) -> Span {
    let rpc = || grpc.then(|| head.uri.path().trim_start_matches('/'));
    let key = || headers::read_key(&head.headers, key_header).ok().flatten();
    let span = tracing::info_span!(
        "steady.inbound",
        otel.kind = "server",
        otel.name = rpc().unwrap_or(head.method.as_str()),
        attempt = parse::earlier_attempts(&head.headers) + 1,
        http.request.method = head.method.as_str(),
        rpc.system.name = grpc.then_some("grpc"),
        rpc.method = rpc(),
        operation_id = key().map(|key| field::display(key.operation_id())),
        http.response.status_code = Empty,
        rpc.response.status_code = Empty,
        problem = Empty,
        error.type = Empty,
        otel.status_code = Empty,
    );
    if !span.is_disabled() {
        trace_context::receive(&span, &head.headers);
    }
    span
}

/// Records the response's head; `None` if the service gave an error. A refusal such as a 404 is
/// the caller's error and not the server's.
pub(super) fn answered<B>(span: &Span, response: Option<&Response<B>>) {
    if span.is_disabled() {
        return;
    }
    let fail = |kind: &str| _ = span.record("otel.status_code", "ERROR").record("error.type", kind);
    let Some(response) = response else { return fail("_OTHER") };
    let (status, code) = (response.status(), grpc::code(response.headers()));
    span.record("http.response.status_code", i64::from(status.as_u16()))
        .record("rpc.response.status_code", code.map(grpc::code_name))
        .record("problem", Problem::of(response.headers()).map(Problem::name));
    match code {
        // UNKNOWN, DEADLINE_EXCEEDED, UNIMPLEMENTED, INTERNAL, UNAVAILABLE, DATA_LOSS
        Some(code @ (2 | 4 | 12..=15)) => fail(grpc::code_name(code)),
        _ if status.is_server_error() => fail(status.as_str()),
        _ => {}
    }
}
