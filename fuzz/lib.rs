//! What the fuzz targets share.

use std::{convert::Infallible, future::ready};

use bytes::Bytes;
use http::{HeaderValue, Request, Response};
use tokio::runtime::Builder;
use tower::{Layer, ServiceExt, service_fn};
use tower_steady::{
    Policy,
    dedupe::{Dedupe, MemoryStore},
    http::Body,
    server::{DedupeLayer, Scope},
};

/// Runs `work` on a paused clock, and then ends every task that it left.
pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap().block_on(work)
}

/// A dedupe layer over `store`.
pub fn layer(store: &MemoryStore) -> DedupeLayer {
    DedupeLayer::new(Dedupe::leased(store.clone()), "requests", Scope::single_tenant())
}

/// Posts under one key, to a handler that answers 201.
pub async fn post(layer: &DedupeLayer, media: &[u8], body: &[u8]) -> Option<Response<Body>> {
    let request = Request::post("/").header("idempotency-key", "k");
    let request = request.header("content-type", HeaderValue::from_bytes(media).ok()?);
    let handler = service_fn(|_| ready(Response::builder().status(201).body(String::new())));
    let request = request.body(Body::from(Bytes::copy_from_slice(body))).unwrap();
    layer.layer(handler).oneshot(request).await.ok()
}

/// If `policy` builds, a gRPC call to `/a/b` that keeps failing must come to an end.
pub fn exercise(policy: Policy) {
    let Ok(stack) = policy.seeded(0).build() else { return };
    let unavailable = service_fn(async |_| {
        let response = Response::builder().header("content-type", "application/grpc");
        Ok::<_, Infallible>(response.header("grpc-status", 14).body(String::new()).unwrap())
    });
    let request = Request::post("/a/b").header("content-type", "application/grpc");
    let call =
        async { stack.layer(unavailable).oneshot(request.body(Body::empty()).unwrap()).await };
    _ = block_on(call);
}
