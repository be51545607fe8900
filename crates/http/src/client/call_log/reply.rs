//! A write's reply, as the log records it and as a rerun is given it.

use std::time::Duration;

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Response, StatusCode,
    header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE},
};
use tower_steady_core::{
    Safety,
    internal::{CallScope, RecordedReply},
};
use tower_steady_wire::{grpc, status::Meaning};

use super::header_kinds::{is_credential, names_credential};
use crate::{body::Buffered, client::saved::SavedRequest};

/// A shorter credential is too likely to be in a reply by chance.
const LEAST_SECRET_LENGTH: usize = 8;
/// A request with more credentials than this has its reply recorded with no body.
const MAX_SECRETS: usize = 64;
/// A reply with a longer body than this is recorded with no body.
const MAX_BODY: usize = 64 << 10;
/// How long a success waits for its body to be recorded.
const READ_TIME: Duration = Duration::from_secs(1);
/// gRPC's `PERMISSION_DENIED` and `UNAUTHENTICATED`.
const GRPC_REFUSALS_OF_CREDENTIALS: [&str; 2] = ["7", "16"];

const NO_BODY: &str = "this reply is an earlier run's, whose body was not recorded since it was long \
    or may have held a credential; make a choice that reads such a body in `Operation::remember`";

impl SavedRequest {
    /// How long to wait for the body of a success, if a call log will keep it.
    #[inline]
    pub(in crate::client) fn time_to_record(&self) -> Option<Duration> {
        let is_kept = self.safety == Safety::Repeatable
            && self.head.method.is_idempotent()
            && !(self.info.has_key || self.info.endless)
            && CallScope::current().call_log().is_some();
        is_kept.then_some(READ_TIME)
    }

    /// A reply, less its credentials. A gRPC status moves from the trailers to the head.
    pub(in crate::client) fn record<R>(&self, held: &Response<Buffered<R>>) -> RecordedReply {
        let (status, body, secrets) = (held.status(), held.body(), self.secrets());
        let mut fields = held.headers().clone();
        fields.extend(body.end().and_then(|end| end.as_ref().ok()).cloned().unwrap_or_default());
        let mut reply = record_head(status, &fields, &secrets);
        // A reply that refuses credentials may quote them. If an inner layer added them, we never
        // saw them and cannot mask them.
        let can_be_masked = !matches!(status.as_u16(), 401 | 403 | 407)
            && !fields.contains_key(CONTENT_ENCODING)
            && secrets.len() <= MAX_SECRETS;
        let is_whole = body.is_drained() && body.end().is_none_or(Result::is_ok);
        if grpc::code(&fields).is_none() {
            let is_kept = is_whole && body.data().len() <= MAX_BODY && can_be_masked
                // A success may issue a new credential. Masked, a rerun would use the stars as that
                // credential.
                && !(status.is_success() && has_credential(body.data(), &secrets));
            let is_empty = is_whole && body.data().is_empty();
            reply.body = (is_kept || is_empty).then(|| mask(body.data(), &secrets).into());
        }
        reply
    }

    /// The credentials in the request's headers, its query, and a form or JSON body.
    fn secrets(&self) -> Vec<String> {
        let (uri, headers) = (self.head.uri(), self.head.headers());
        let headers = headers.iter().filter(|(name, value)| is_credential(name, value));
        let headers = headers.filter_map(|(_, value)| value.to_str().ok());
        let body = self.body.in_memory().unwrap_or_default();
        let texts = [uri.query(), str::from_utf8(&body).ok()];
        let fields = texts.into_iter().flatten().flat_map(credential_fields);
        let secrets =
            headers.flat_map(words).filter(|word| word.len() >= LEAST_SECRET_LENGTH).chain(fields);
        secrets.take(MAX_SECRETS + 1).map(Into::into).collect()
    }
}

/// Records a gRPC failure that came in trailers, in the form of a reply that has only a head.
pub(in crate::client) fn record_status(trailers: &HeaderMap) -> RecordedReply {
    let mut fields = trailers.clone();
    fields.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    record_head(StatusCode::OK, &fields, &[])
}

/// A reply with an empty body.
fn record_head(status: StatusCode, fields: &HeaderMap, secrets: &[String]) -> RecordedReply {
    let refuses_credentials = fields
        .get("grpc-status")
        .is_some_and(|code| GRPC_REFUSALS_OF_CREDENTIALS.iter().any(|it| code == it));
    let keep = |(name, value): (&HeaderName, &HeaderValue)| {
        let is_details = name == "grpc-message" || name == "grpc-status-details-bin";
        if name == CONTENT_LENGTH || is_credential(name, value) || is_details && refuses_credentials
        {
            return None;
        }
        Some((name.to_string(), String::from_utf8(mask(value.as_bytes(), secrets)).ok()?))
    };
    let meaning = grpc::code(fields).map_or(Meaning::of_status(status), Meaning::of_grpc_code);
    RecordedReply {
        status: status.as_u16(),
        headers: fields.iter().filter_map(keep).collect(),
        body: Some(Bytes::new()),
        is_deferral: meaning == Meaning::Deferred,
    }
}

/// The response that a rerun is given in place of a new one. Reading a body that was not recorded
/// is an error, since an empty one could lead the work down another branch.
pub(in crate::client) fn restore<R>(reply: RecordedReply) -> Option<Response<Buffered<R>>> {
    let body =
        reply.body.map_or_else(|| Buffered::from_error(NO_BODY.into()), Buffered::from_bytes);
    let mut response = Response::new(body);
    *response.status_mut() = StatusCode::from_u16(reply.status).ok()?;
    for (name, value) in reply.headers {
        let name = HeaderName::try_from(name).ok()?;
        response.headers_mut().try_append(name, value.parse().ok()?).ok()?;
    }
    Some(response)
}

fn has_credential(body: &[u8], secrets: &[String]) -> bool {
    credential_fields(&String::from_utf8_lossy(body)).next().is_some()
        || mask(body, secrets) != body
}

/// The values in a query, a form or JSON whose names show them to be credentials.
fn credential_fields(text: &str) -> impl Iterator<Item = &str> {
    let pairs = words(text).zip(words(text).skip(1));
    let fields =
        pairs.filter(|(name, value)| value.len() >= LEAST_SECRET_LENGTH && names_credential(name));
    fields.map(|(_, value)| value)
}

/// The names and values in a header, a query, a form or JSON.
fn words(text: &str) -> impl Iterator<Item = &str> {
    let is_separator = |it: char| it.is_whitespace() || "\",:;=&{}[]".contains(it);
    text.split(is_separator).filter(|word| !word.is_empty())
}

/// Overwrites each secret with stars, which leaves JSON valid.
fn mask(text: &[u8], secrets: &[String]) -> Vec<u8> {
    let mut masked = text.to_vec();
    for secret in secrets.iter().map(String::as_bytes) {
        for (at, _) in text.windows(secret.len()).enumerate().filter(|(_, it)| *it == secret) {
            masked[at..][..secret.len()].fill(b'*');
        }
    }
    masked
}
