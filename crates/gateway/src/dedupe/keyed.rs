//! A dependency's dedupe layer, and the choices that it makes for each request.

use http::{HeaderName, HeaderValue, Method, Request, Response, request::Parts};
use tower_steady::{
    dedupe::{Status, StoreError},
    http::{Body, Route},
    server::DedupeLayer,
};
use tower_steady_wire::{
    Problem,
    headers::{self, IDEMPOTENCY_KEY, REQUEST_OUTCOME},
};

use super::caller::Tenant;

pub(crate) struct KeyedRoutes {
    pub(crate) layer: DedupeLayer,
    /// The same layer for a dependency that honours keys itself, and the routes on which it does not.
    pub(super) resending: Option<(DedupeLayer, Vec<Route>)>,
    /// The headers that named tenants before the setting was changed.
    pub(super) previous_tenant: Option<Vec<HeaderName>>,
}

impl KeyedRoutes {
    /// Chooses the layer for `request`. If its key has a record under the previous tenant headers,
    /// the request is given that tenant. If the store cannot say, the answer is a 503.
    pub(crate) async fn prepare<B>(
        &self,
        request: Request<B>,
    ) -> Result<(&DedupeLayer, Request<B>), Response<Body>> {
        let (mut head, body) = request.into_parts();
        if let Some(names) = &self.previous_tenant
            && Box::pin(self.find_previous_tenant(&mut head, names)).await.is_err()
        {
            return Err(store_unavailable(headers::is_grpc(&head.headers)));
        }
        let layer = match &self.resending {
            Some((layer, unkeyed)) if is_deduped_by_service(&head, unkeyed) => layer,
            _ => &self.layer,
        };
        Ok((layer, Request::from_parts(head, body)))
    }

    async fn find_previous_tenant(
        &self,
        head: &mut Parts,
        names: &[HeaderName],
    ) -> Result<(), StoreError> {
        if let Ok(Some(key)) = headers::read_key(&head.headers, &IDEMPOTENCY_KEY)
            && let Some(tenant) = Tenant::of(head, names)
        {
            let status = self.layer.dedupe().status(&self.layer.record_id(tenant.0, &key)).await?;
            if !matches!(status, Status::Absent) {
                head.extensions.insert(tenant);
            }
        }
        Ok(())
    }
}

/// The key's record may be under either tenant, so running the request under one could double it.
fn store_unavailable(grpc: bool) -> Response<Body> {
    let detail = "the record of this key cannot be read; repeat the request later";
    let mut response = Problem::StoreUnavailable.response(grpc, detail).map(Body::from);
    response.headers_mut().insert(REQUEST_OUTCOME, HeaderValue::from_static("unknown"));
    response
}

/// `dedupe_window` speaks for a POST or a PATCH, unless it is gRPC or its route says otherwise.
fn is_deduped_by_service(head: &Parts, unkeyed: &[Route]) -> bool {
    matches!(head.method, Method::POST | Method::PATCH)
        && !headers::is_grpc(&head.headers)
        && !unkeyed.iter().any(|route| route.covers(head.uri.path()))
}
