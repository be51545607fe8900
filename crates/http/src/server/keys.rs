//! Whose request it is, and whether it needs a key.

use std::{fmt, sync::Arc};

use http::{Method, request::Parts};
use tower_steady_core::IdempotencyKey;
use tower_steady_dedupe::RecordId;

use crate::headers::is_grpc;

type Name = dyn Fn(&Parts, &str, &IdempotencyKey) -> Option<RecordId> + Send + Sync;

/// Finds the tenant that a request's key belongs to, so that no tenant can fetch another's reply.
///
/// It must come from authentication, outside the dedupe layer, and be the same on every retry. It
/// is stored, so use an account's id and never its credential. A request without one gets 401.
#[derive(Clone)]
pub struct Scope(Arc<Name>);

impl Scope {
    /// The request extension `T`, which an authentication layer has set.
    pub fn from_extension<T: AsRef<[u8]> + Send + Sync + 'static>() -> Self {
        Self(Arc::new(|head, namespace, key| {
            Some(RecordId::new(namespace, head.extensions.get::<T>()?, key))
        }))
    }

    /// Whatever `tenant` makes of the request's head.
    pub fn from_fn<T: AsRef<[u8]>>(
        tenant: impl Fn(&Parts) -> Option<T> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(move |head, namespace, key| {
            Some(RecordId::new(namespace, tenant(head)?, key))
        }))
    }

    /// One scope for all: any caller who knows a key and its request may have the reply.
    pub fn single_tenant() -> Self {
        Self::from_fn(|_| Some(""))
    }

    pub(super) fn id(
        &self,
        head: &Parts,
        namespace: &str,
        key: &IdempotencyKey,
    ) -> Option<RecordId> {
        (self.0)(head, namespace, key)
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").finish_non_exhaustive()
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
