use std::{borrow::Cow, fmt, sync::Arc};

use http::request::Parts;

type Tenant = dyn Fn(&Parts) -> Option<Cow<'_, [u8]>> + Send + Sync;

/// Finds the tenant that a request's key belongs to, so that no tenant can fetch another's reply
/// or share its child keys.
///
/// It must come from authentication, outside the layer that uses it, and be the same on every
/// retry. The dedupe layer stores it, so use an account's id and never its credential; that layer
/// answers 401 to a request without one.
#[derive(Clone)]
pub struct Scope(Arc<Tenant>);

impl Scope {
    /// The request extension `T`, which an authentication layer has set.
    pub fn from_extension<T: AsRef<[u8]> + Send + Sync + 'static>() -> Self {
        Self(Arc::new(|head| Some(head.extensions.get::<T>()?.as_ref().into())))
    }

    /// Whatever `tenant` makes of the request's head.
    pub fn from_fn<T: AsRef<[u8]>>(
        tenant: impl Fn(&Parts) -> Option<T> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(move |head| Some(tenant(head)?.as_ref().to_vec().into())))
    }

    /// One scope for all: any caller who knows a key and its request may have the reply.
    pub fn single_tenant() -> Self {
        Self::from_fn(|_| Some(""))
    }

    pub(crate) fn tenant<'a>(&self, head: &'a Parts) -> Option<Cow<'a, [u8]>> {
        (self.0)(head)
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").finish_non_exhaustive()
    }
}
