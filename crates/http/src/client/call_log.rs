//! An HTTP write and its failure, as its operation's call log sees them.

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Response, StatusCode,
    header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE},
};
use tower_steady_core::internal::{RecordedReply, RequestSummary};
use tower_steady_wire::{grpc, headers, status::Meaning};

use super::{options::CallOptions, rules::Rules, saved::SavedRequest};
use crate::body::Buffered;

/// A path segment this long may be a secret, as in a webhook's URL.
const SECRET_LENGTH: usize = 16;
/// A shorter credential is too likely to be in a reply by chance.
const LEAST_QUOTED_LENGTH: usize = 8;
/// A failure with a longer body is recorded without it.
const MAX_RECORDED_BODY: usize = 16 << 10;

/// A header whose name has one of these in it says who asks, and may change between runs.
const CREDENTIALS: [&str; 9] =
    ["api-key", "api_key", "apikey", "auth", "cookie", "dpop", "secret", "signature", "token"];

/// A header whose name has one of these in it describes one attempt, and not what is asked.
const INCIDENTAL: [&str; 19] = [
    "accept-encoding",
    "attempt",
    "b3",
    "baggage",
    "content-length",
    "correlation-id",
    "datadog",
    "idempotency",
    "invocation-id",
    "newrelic",
    "nonce",
    "request-id",
    "retry",
    "timeout",
    "timestamp",
    "trace",
    "transfer-encoding",
    "user-agent",
    "x-stainless-",
];

fn is_credential(name: &HeaderName, value: &HeaderValue) -> bool {
    value.is_sensitive() || CREDENTIALS.iter().any(|part| name.as_str().contains(part))
}

fn is_incidental(name: &HeaderName) -> bool {
    let name = name.as_str();
    matches!(name, "connection" | "date" | "x-amz-date" | "x-ms-date")
        || INCIDENTAL.iter().any(|part| name.contains(part))
}

/// The headers that say what is asked, and those that say who asks, each in a fixed order.
fn sort_headers(all: &HeaderMap, skip: impl Fn(&HeaderName) -> bool) -> [Vec<u8>; 2] {
    let mut sorted: Vec<_> = all.iter().filter(|(it, _)| !is_incidental(it) && !skip(it)).collect();
    sorted.sort_by_key(|(name, _)| name.as_str());
    let mut lines = [Vec::new(), Vec::new()];
    for (name, value) in sorted {
        let line = [name.as_ref(), &b":"[..], value.as_bytes(), b"\n"].concat();
        lines[usize::from(is_credential(name, value))].extend(line);
    }
    lines
}

impl SavedRequest {
    pub(super) fn summarize(&self, rules: &Rules) -> RequestSummary {
        let (method, uri, headers) = (&self.head.method, self.head.uri(), &self.head.headers());
        let options = self.head.extensions.get::<CallOptions>();
        let mask = |part| if str::len(part) < SECRET_LENGTH || self.info.grpc { part } else { "*" };
        let masked = uri.path().split('/').map(mask).collect::<Vec<_>>().join("/");
        // Its boundary is random.
        let is_multipart = headers::text(headers, CONTENT_TYPE)
            .is_some_and(|media| media.to_ascii_lowercase().starts_with("multipart/"));
        let skip = |name: &_| name == rules.key_header || is_multipart && name == CONTENT_TYPE;
        let [headers, credentials] = sort_headers(headers, skip);
        let origin = uri.authority().map(|authority| {
            let (scheme, port) = (uri.scheme_str().unwrap_or_default(), authority.port_u16());
            format!("{scheme}://{}:{}", authority.host().to_ascii_lowercase(), port.unwrap_or(0))
        });
        RequestSummary {
            dependency: rules.name.clone(),
            label: format!("{method} {masked}"),
            name: options.and_then(|options| options.step.as_deref()).map(Into::into),
            is_idempotent: method.is_idempotent(),
            is_harmless: options.is_some_and(|options| options.harmless),
            is_resend: self.info.is_resend,
            origin: origin.unwrap_or_default(),
            target: format!("{method} {}", uri.path()),
            parameters: uri.query().unwrap_or_default().into(),
            headers,
            credentials,
            body: self.body.in_memory().filter(|_| !is_multipart),
        }
    }

    /// A failure's reply, less its credentials. A gRPC status moves from the trailers to the head.
    pub(super) fn record<R>(&self, held: &Response<Buffered<R>>) -> RecordedReply {
        let (status, data) = (held.status(), held.body().data());
        let trailers = held.body().end().and_then(|end| end.as_ref().ok());
        let last = trailers.unwrap_or(held.headers());
        let meaning = grpc::code(last).map_or(Meaning::of_status(status), Meaning::of_grpc_code);
        // A refusal of credentials may quote some that were added further in, and that we never saw.
        let may_quote = matches!(status.as_u16(), 401 | 403 | 407) || self.is_quoted_in(data);
        let has_body = held.body().is_drained()
            && held.body().end().is_none()
            && data.len() <= MAX_RECORDED_BODY
            && !may_quote;
        let keep = |(name, value): (&HeaderName, &HeaderValue)| {
            let is_of_body = name == CONTENT_LENGTH || name == CONTENT_ENCODING && !has_body;
            let is_secret = is_credential(name, value) || self.is_quoted_in(value.as_bytes());
            let text = value.to_str().ok().filter(|_| !is_of_body && !is_secret)?;
            Some((name.to_string(), text.to_owned()))
        };
        let fields = held.headers().iter().chain(trailers.into_iter().flatten());
        RecordedReply {
            status: status.as_u16(),
            headers: fields.filter_map(keep).collect(),
            body: if has_body { Bytes::copy_from_slice(data) } else { Bytes::new() },
            is_deferral: meaning == Meaning::Deferred,
        }
    }

    /// Whether `text` has any of the request's credentials in it.
    fn is_quoted_in(&self, text: &[u8]) -> bool {
        let headers = self.head.headers();
        let credentials = headers.iter().filter(|(name, value)| is_credential(name, value));
        let mut words = credentials.flat_map(|(_, value)| value.as_bytes().split(|&it| it == b' '));
        words.any(|word| {
            word.len() >= LEAST_QUOTED_LENGTH && text.windows(word.len()).any(|it| it == word)
        })
    }
}

/// A gRPC failure that came after its head, as one that has only a head.
pub(super) fn record_status(trailers: &HeaderMap) -> RecordedReply {
    let fields = trailers.iter().filter(|(name, value)| !is_credential(name, value));
    let fields = fields.filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
    let fields = fields.chain([("content-type", "application/grpc")]);
    RecordedReply {
        status: StatusCode::OK.as_u16(),
        headers: fields.map(|(name, value)| (name.into(), value.into())).collect(),
        body: Bytes::new(),
        is_deferral: grpc::code(trailers).map(Meaning::of_grpc_code) == Some(Meaning::Deferred),
    }
}

/// The response that a rerun is given in place of a new one.
pub(super) fn restore<R>(reply: RecordedReply) -> Option<Response<Buffered<R>>> {
    let mut response = Response::new(Buffered::from_bytes(reply.body));
    *response.status_mut() = StatusCode::from_u16(reply.status).ok()?;
    for (name, value) in reply.headers {
        response
            .headers_mut()
            .try_append(HeaderName::try_from(name).ok()?, value.parse().ok()?)
            .ok()?;
    }
    Some(response)
}
