use std::ops::Deref;

use http::Extensions;
use tower_steady_dedupe as dedupe;

use super::{TxError, transaction::Unkeyed};

/// The operation that this request is, with ids, keys and a time that are the same in every run.
/// `C` is the store's connection in transactional mode, and `()` in leased mode.
///
/// It is the engine's [`Operation`](dedupe::Operation), as a handler takes it. With axum, it is an
/// extractor. With tonic or hyper, call [`of`](Self::of).
///
/// ```
/// # use {http::{Request, Response}, tower::{BoxError, Layer, ServiceExt, service_fn}};
/// # use tower_steady_dedupe::{Dedupe, MemoryStore};
/// # use tower_steady_server::dedupe::{DedupeLayer, Operation, Scope};
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), BoxError> {
/// let layer = DedupeLayer::new(Dedupe::leased(MemoryStore::new()), "orders", Scope::single_tenant());
/// let orders = layer.layer(service_fn(async |request: Request<_>| {
///     let order = <Operation>::of(request.extensions())?.uuid("order");
///     Ok::<_, BoxError>(Response::new(order.to_string()))
/// }));
///
/// let request = Request::post("/").header("idempotency-key", "k").body(String::new())?;
/// assert!(orders.oneshot(request).await?.status().is_success());
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Operation<C = ()>(dedupe::Operation<C>);

impl<C: Send + 'static> Operation<C> {
    /// The operation of the request with these extensions.
    ///
    /// # Errors
    ///
    /// If the request has no key, or no dedupe layer covers it. Return the error from the handler.
    pub fn of(extensions: &Extensions) -> Result<Self, TxError> {
        match extensions.get::<dedupe::Operation<C>>() {
            Some(operation) => Ok(Self(operation.clone())),
            None if extensions.get::<Unkeyed>().is_some() => Err(TxError::MissingKey),
            None => Err(TxError::MissingLayer),
        }
    }
}

impl<C> Deref for Operation<C> {
    type Target = dedupe::Operation<C>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<C> Clone for Operation<C> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
