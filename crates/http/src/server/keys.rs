//! Whose request it is, and whether it needs a key.

use http::{Method, request::Parts};
use tower_steady_core::IdempotencyKey;
use tower_steady_dedupe::RecordId;

use crate::{Scope, headers::is_grpc};

impl Scope {
    pub(super) fn id(
        &self,
        head: &Parts,
        namespace: &str,
        key: &IdempotencyKey,
    ) -> Option<RecordId> {
        Some(RecordId::new(namespace, self.tenant(head)?, key))
    }
}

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
        if head.method.is_safe()
            || (head.uri.path().starts_with("/grpc.") && is_grpc(&head.headers))
        {
            Self::Ignored
        } else if head.method == Method::POST || head.method == Method::PATCH {
            Self::Required
        } else {
            Self::Optional
        }
    }
}
