//! Whose request it is, and what its key is.

use http::{Method, header::CONTENT_ENCODING, request::Parts};
use tower_steady_core::IdempotencyKey;
use tower_steady_dedupe::RecordId;
use tower_steady_http::{
    Problem,
    headers::{self, is_grpc, read_key},
};

use super::{layer::Settings, respond::Rejection};

/// Whether a request needs a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyRule {
    /// Without one, it gets 400.
    Required,
    /// Without one, it passes straight through.
    Optional,
    /// It passes straight through.
    Ignored,
}

impl KeyRule {
    /// The default: `Ignored` for safe methods and for gRPC's own health and reflection services,
    /// `Required` for POST and PATCH, and so for other gRPC methods, and otherwise `Optional`.
    pub fn by_method(head: &Parts) -> Self {
        let is_under = |package: &str| head.uri.path().starts_with(package);
        let grpcs_own = || is_under("/grpc.health.v1.") || is_under("/grpc.reflection.v1");
        if head.method.is_safe() || (grpcs_own() && is_grpc(&head.headers)) {
            Self::Ignored
        } else if head.method == Method::POST || head.method == Method::PATCH {
            Self::Required
        } else {
            Self::Optional
        }
    }
}

impl Settings {
    /// Names the request's record.
    pub(super) fn identify(
        &self,
        head: &Parts,
        body: Option<&[u8]>,
    ) -> Result<RecordId, Rejection> {
        let key = self.key(head, body)?.ok_or_else(|| {
            // Taken for a request with no key, it might pass straight through.
            if self.key_from_body.is_some() && body.is_some_and(|body| is_compressed(head, body)) {
                let detail = format!("a compressed request needs its key in `{}`", self.key_header);
                return Rejection(Problem::MalformedKey, detail);
            }
            let detail = format!("send a unique key for this operation in `{}`", self.key_header);
            Rejection(Problem::MissingKey, detail)
        })?;
        let tenant = self.scope.tenant(head).ok_or_else(|| {
            let detail = "the request was not authenticated before its key was looked up";
            Rejection(Problem::MissingScope, detail.into())
        })?;
        Ok(RecordId::new(&self.namespace, tenant, &key))
    }

    fn key(&self, head: &Parts, body: Option<&[u8]>) -> Result<Option<IdempotencyKey>, Rejection> {
        let malformed = |error: &dyn ToString| Rejection(Problem::MalformedKey, error.to_string());
        let in_body = self.key_from_body.as_ref().zip(body).and_then(|(key, body)| {
            key(head, if is_grpc(&head.headers) { first_message(body)? } else { body })
        });
        // An unset protobuf field reads as an empty one.
        match in_body.filter(|key| !key.is_empty()) {
            Some(key) => key.parse().map(Some).map_err(|error| malformed(&error)),
            None => read_key(&head.headers, &self.key_header).map_err(|error| malformed(&error)),
        }
    }
}

fn is_compressed(head: &Parts, body: &[u8]) -> bool {
    let coding = headers::text(&head.headers, CONTENT_ENCODING).unwrap_or_default();
    !(coding.is_empty() || coding.eq_ignore_ascii_case("identity"))
        || (is_grpc(&head.headers) && body.starts_with(&[1]))
}

/// A gRPC message is a byte that is zero unless it is compressed, a length, and the content.
fn first_message(body: &[u8]) -> Option<&[u8]> {
    let (length, rest) = body.strip_prefix(&[0])?.split_first_chunk()?;
    rest.get(..u32::from_be_bytes(*length) as usize)
}
