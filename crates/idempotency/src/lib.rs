//! Gives each operation one key, and tells the retry layer inside it whether the dependency
//! honours keys.
//!
//! ```
//! use std::{convert::Infallible, time::Duration};
//! use tower::{Layer, ServiceExt, service_fn};
//! use tower_steady_core::IdempotencyKey;
//! use tower_steady_idempotency::IdempotencyKeyLayer;
//!
//! struct Charge {
//!     key: Option<IdempotencyKey>,
//! }
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() {
//! let bank = service_fn(async |charge: Charge| Ok::<_, Infallible>(charge.key));
//! let bank = IdempotencyKeyLayer::field("bank", |charge: &mut Charge| &mut charge.key)
//!     .dedupe_window(Duration::from_secs(24 * 3600))
//!     .layer(bank);
//!
//! assert!(bank.oneshot(Charge { key: None }).await.unwrap().is_some());
//! # }
//! ```

mod stamp;

use std::{
    marker::PhantomData,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

pub use stamp::{Field, KeyField, Stamp};
use tower_layer::Layer;
use tower_service::Service;
#[doc(inline)]
pub use tower_steady_core::internal::next_key;
use tower_steady_core::internal::{CallKey, CallSettings};

use crate::stamp::KeyReader;

/// Puts a key on each request that lacks one. A caller's own key is never replaced.
///
/// Keys are random, unless the call is made under a [`Context`](tower_steady_core::Context) with
/// keys or inside another retry: then a rerun repeats them.
///
/// A key makes a write repeatable only if the request that reaches the retry layer still carries
/// it. So convert requests to another type outside this layer, or inside the retry layer.
#[derive(Clone, Debug)]
pub struct IdempotencyKeyLayer<K> {
    stamp: K,
    window: Option<Duration>,
}

impl<K> IdempotencyKeyLayer<K> {
    /// Keys requests through `stamp`.
    pub fn new(stamp: K) -> Self {
        Self { stamp, window: None }
    }

    /// Declares that the dependency applies each key once, and remembers it for `window`.
    /// Without this a key makes no write safe to repeat.
    pub fn dedupe_window(self, window: Duration) -> Self {
        Self { window: Some(window), ..self }
    }
}

impl<Req: 'static> IdempotencyKeyLayer<Field<Req>> {
    /// Keys requests to the dependency called `name`, in the field that `field` points to.
    pub fn field(name: &'static str, field: KeyField<Req>) -> Self {
        Self::new(Field { name, field })
    }
}

impl<S, K: Clone> Layer<S> for IdempotencyKeyLayer<K> {
    type Service = IdempotencyKeyService<S, K>;

    fn layer(&self, inner: S) -> Self::Service {
        IdempotencyKeyService { inner, layer: self.clone() }
    }
}

/// The service that an [`IdempotencyKeyLayer`] makes.
#[derive(Clone, Debug)]
pub struct IdempotencyKeyService<S, K> {
    inner: S,
    layer: IdempotencyKeyLayer<K>,
}

impl<S, K> IdempotencyKeyService<S, K> {
    /// The inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }
}

impl<S: Service<Req>, K: Stamp<Req> + Clone, Req: 'static> Service<Req>
    for IdempotencyKeyService<S, K>
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    #[inline]
    fn call(&mut self, mut request: Req) -> S::Future {
        let IdempotencyKeyLayer { stamp, window } = &self.layer;
        let key = stamp.stamp(&mut request).map(|key| {
            let reader = Arc::new(KeyReader(stamp.clone(), PhantomData));
            CallKey { key, window: *window, reader: Some(reader) }
        });
        // An unkeyed request hides any outer layer's key.
        CallSettings::provide(|it| &mut it.key, key, || self.inner.call(request)).0
    }
}
