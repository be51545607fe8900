//! Finding a request's tenant and key.

use http::{Method, header::CONTENT_ENCODING, request::Parts};
use tower_steady_core::IdempotencyKey;
use tower_steady_dedupe::RecordId;
use tower_steady_wire::{
    Problem,
    headers::{self, is_grpc, read_key},
};

use super::{layer::Settings, messages, respond::Rejection};

/// Whether a request needs a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyRule {
    /// A request without a key gets 400.
    Required,
    /// A request without a key passes straight through.
    Optional,
    /// The request passes straight through, with or without a key.
    Ignored,
}

impl KeyRule {
    /// The default: `Ignored` for safe methods and for gRPC's own health and reflection services,
    /// `Required` for POST and PATCH, and so for other gRPC methods, and otherwise `Optional`.
    pub fn by_method(head: &Parts) -> Self {
        let is_under = |package: &str| head.uri.path().starts_with(package);
        let is_built_in = || is_under("/grpc.health.v1.") || is_under("/grpc.reflection.v1");
        if head.method.is_safe() || (is_built_in() && is_grpc(&head.headers)) {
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
        if let Some(id) = &self.event_id {
            return id.key(head, body.unwrap_or_default()).map(Some);
        }
        match body.map_or(Ok(None), |body| self.key_in_body(head, body))? {
            Some(key) => key.parse().map(Some).map_err(malformed),
            None => read_key(&head.headers, &self.key_header).map_err(malformed),
        }
    }

    /// A body that cannot be searched is refused. It may hold a key, so the header's key, which
    /// can differ between duplicates, must not stand in for it.
    fn key_in_body(&self, head: &Parts, body: &[u8]) -> Result<Option<String>, Rejection> {
        let Some(find) = &self.key_from_body else { return Ok(None) };
        // An unset protobuf field reads as an empty one.
        let find = |content: &[u8]| find(head, content).filter(|key| !key.is_empty());
        if !is_grpc(&head.headers) {
            return match find(body) {
                None if is_compressed(head) => Err(malformed(
                    "the key cannot be read from a compressed body; send the body uncompressed",
                )),
                found => Ok(found),
            };
        }
        match messages::decompressed(&head.headers, body, self.max_request).next() {
            Some(Some(message)) => Ok(find(&message)),
            Some(None) => Err(malformed(format!(
                "the key cannot be read from the first message, which must be whole, \
                 uncompressed or gzip, and at most {} bytes",
                self.max_request
            ))),
            None => Ok(None),
        }
    }
}

fn malformed(why: impl ToString) -> Rejection {
    Rejection(Problem::MalformedKey, why.to_string())
}

pub(super) fn is_compressed(head: &Parts) -> bool {
    let coding = headers::text(&head.headers, CONTENT_ENCODING).unwrap_or_default();
    !(coding.is_empty() || coding.eq_ignore_ascii_case("identity"))
}
