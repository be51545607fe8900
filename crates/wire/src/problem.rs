use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Response, StatusCode, header::CONTENT_TYPE};

use crate::headers::{self, GRPC_MESSAGE, GRPC_STATUS, STEADY_PROBLEM};

/// An answer that a tower-steady server layer gives in the handler's place.
///
/// Each has a fixed RFC 9457 type, `urn:tower-steady:problem:` and its [name](Self::name).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Problem {
    /// 400: the request needs a key.
    MissingKey,
    /// 400: the key's header holds no valid key.
    MalformedKey,
    /// 422: the key was used for another request.
    KeyMismatch,
    /// 409: the key's first request is still running.
    InProgress,
    /// 500: the key's first request crashed, and may have applied.
    OutcomeUnknown,
    /// 503: the store is down or full, and nothing ran.
    StoreUnavailable,
    /// 413: the request is too large to fingerprint.
    RequestTooLarge,
    /// The original status: the key's request is done, but its reply was not kept.
    BodyNotKept,
    /// 400: a timeout header holds no duration.
    MalformedTimeout,
    /// 504: time ran out.
    DeadlineExceeded,
    /// 503: the server is shedding load, and nothing ran.
    Overloaded,
    /// 502: a proxy got no response.
    BadGateway,
    /// 401: the request has no tenant for its key to belong to.
    MissingScope,
    /// 400: the request's body ended in an error.
    UnreadableRequest,
    /// 500: the handler panicked, ran out of time, or gave no whole reply.
    HandlerFailed,
}

struct Facts {
    problem: Problem,
    name: &'static str,
    status: StatusCode,
    grpc_code: u16,
    /// The `error.type` that Stripe's SDKs read.
    class: &'static str,
    title: &'static str,
}

#[rustfmt::skip]
const FACTS: [Facts; 15] = {
    use {Problem::*, StatusCode as Http};
    const fn facts(problem: Problem, name: &'static str, status: Http, grpc_code: u16, class: &'static str, title: &'static str) -> Facts {
        Facts { problem, name, status, grpc_code, class, title }
    }
    [
        facts(MissingKey, "missing-key", Http::BAD_REQUEST, 3, "invalid_request_error", "Idempotency key missing"),
        facts(MalformedKey, "malformed-key", Http::BAD_REQUEST, 3, "invalid_request_error", "Idempotency key malformed"),
        facts(KeyMismatch, "key-mismatch", Http::UNPROCESSABLE_ENTITY, 9, "idempotency_error", "Idempotency key used for another request"),
        facts(InProgress, "in-progress", Http::CONFLICT, 10, "idempotency_error", "Request still in progress"),
        facts(OutcomeUnknown, "outcome-unknown", Http::INTERNAL_SERVER_ERROR, 2, "api_error", "Outcome unknown"),
        facts(StoreUnavailable, "store-unavailable", Http::SERVICE_UNAVAILABLE, 14, "api_error", "Idempotency store unavailable"),
        facts(RequestTooLarge, "request-too-large", Http::PAYLOAD_TOO_LARGE, 8, "invalid_request_error", "Request too large"),
        facts(BodyNotKept, "body-not-kept", Http::OK, 15, "api_error", "Done, but the reply was not kept"),
        facts(MalformedTimeout, "malformed-timeout", Http::BAD_REQUEST, 3, "invalid_request_error", "Timeout header malformed"),
        facts(DeadlineExceeded, "deadline-exceeded", Http::GATEWAY_TIMEOUT, 4, "api_error", "Deadline exceeded"),
        facts(Overloaded, "overloaded", Http::SERVICE_UNAVAILABLE, 14, "api_error", "Server overloaded"),
        facts(BadGateway, "bad-gateway", Http::BAD_GATEWAY, 14, "api_error", "No response from the dependency"),
        facts(MissingScope, "missing-scope", Http::UNAUTHORIZED, 16, "invalid_request_error", "Not authenticated"),
        facts(UnreadableRequest, "unreadable-request", Http::BAD_REQUEST, 3, "invalid_request_error", "Request body unreadable"),
        facts(HandlerFailed, "handler-failed", Http::INTERNAL_SERVER_ERROR, 13, "api_error", "Handler failed"),
    ]
};

impl Problem {
    /// The problem that a response's headers name.
    pub fn of(headers: &HeaderMap) -> Option<Self> {
        let name = headers::text(headers, STEADY_PROBLEM)?;
        FACTS.iter().find(|facts| facts.name == name).map(|facts| facts.problem)
    }

    /// Its fixed name, such as `in-progress`.
    pub fn name(self) -> &'static str {
        self.facts().name
    }

    fn facts(self) -> &'static Facts {
        &FACTS[self as usize]
    }

    /// A problem document, or for a gRPC caller a trailers-only status.
    pub fn response(self, grpc: bool, detail: &str) -> Response<Bytes> {
        self.response_with_status(self.facts().status, grpc, detail)
    }

    /// As [`response`](Self::response), with another HTTP status.
    pub fn response_with_status(
        self,
        status: StatusCode,
        grpc: bool,
        detail: &str,
    ) -> Response<Bytes> {
        let &Facts { name, grpc_code, class, title, .. } = self.facts();
        let mut response = Response::new(Bytes::new());
        let headers = response.headers_mut();
        headers.insert(STEADY_PROBLEM, HeaderValue::from_static(name));
        if grpc {
            let message =
                percent_encoding::utf8_percent_encode(detail, MESSAGE_ESCAPES).to_string();
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
            headers.insert(GRPC_STATUS, grpc_code.into());
            headers.insert(GRPC_MESSAGE, message.try_into().expect("percent-encoded"));
            return response;
        }
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/problem+json"));
        let document = serde_json::json!({
            "type": format!("urn:tower-steady:problem:{name}"),
            "title": title,
            "status": status.as_u16(),
            "detail": detail,
            // stripe-node takes a body with no `error` for a success, whatever the status.
            "error": { "type": class, "code": name, "message": detail },
        });
        *response.status_mut() = status;
        *response.body_mut() = document.to_string().into();
        response
    }
}

const MESSAGE_ESCAPES: &percent_encoding::AsciiSet = &percent_encoding::CONTROLS.add(b'%');

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_problem_is_recognised_from_its_own_response() {
        for (facts, grpc) in FACTS.iter().flat_map(|facts| [(facts, false), (facts, true)]) {
            let response = facts.problem.response(grpc, "100% \n é");
            assert_eq!(Problem::of(response.headers()), Some(facts.problem));
        }
    }
}
