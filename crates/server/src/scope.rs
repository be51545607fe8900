use std::{fmt, sync::Arc};

use http::request::Parts;
use smallvec::SmallVec;

type Tenant = SmallVec<[u8; 64]>;
type FindTenant = dyn Fn(&Parts) -> Option<Tenant> + Send + Sync;

/// Finds the tenant that a request's key belongs to, so that no tenant can fetch another's reply
/// or share its child keys.
///
/// It must come from authentication, outside the layer that uses it, and be the same on every
/// retry. The dedupe layer stores it, so use an account's id and never its credential; that layer
/// answers 401 to a request without one.
///
/// ```
/// # use tower_steady_server::Scope;
/// #[derive(Clone)]
/// struct Account { id: u64 }
///
/// let scope = Scope::from_fn(|head| Some(head.extensions.get::<Account>()?.id.to_be_bytes()));
/// ```
#[derive(Clone)]
pub struct Scope(Arc<FindTenant>);

impl Scope {
    /// The request extension `T`, which an authentication layer has set.
    pub fn from_extension<T: AsRef<[u8]> + Send + Sync + 'static>() -> Self {
        Self(Arc::new(|head| Some(Tenant::from_slice(head.extensions.get::<T>()?.as_ref()))))
    }

    /// The value that `tenant` finds in the request's head.
    pub fn from_fn<T: AsRef<[u8]>>(
        tenant: impl Fn(&Parts) -> Option<T> + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(move |head| Some(Tenant::from_slice(tenant(head)?.as_ref()))))
    }

    /// One scope for all: any caller who knows a key and its request may have the reply.
    pub fn single_tenant() -> Self {
        Self::from_fn(|_| Some(""))
    }

    pub(crate) fn tenant(&self, head: &Parts) -> Option<Tenant> {
        (self.0)(head)
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").finish_non_exhaustive()
    }
}
