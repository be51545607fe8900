//! A dependency's dedupe layer, and the choices that it makes for each request.

use http::{HeaderName, Method, Request, request::Parts};
use tower_steady::{dedupe::Status, http::Route, server::DedupeLayer};
use tower_steady_wire::headers::{self, IDEMPOTENCY_KEY};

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
    /// the request is given that tenant.
    pub(crate) async fn prepare<B>(&self, request: Request<B>) -> (&DedupeLayer, Request<B>) {
        let (mut head, body) = request.into_parts();
        if let Some(names) = &self.previous_tenant {
            Box::pin(self.find_previous_tenant(&mut head, names)).await;
        }
        let layer = match &self.resending {
            Some((layer, unkeyed)) if is_deduped_by_service(&head, unkeyed) => layer,
            _ => &self.layer,
        };
        (layer, Request::from_parts(head, body))
    }

    async fn find_previous_tenant(&self, head: &mut Parts, names: &[HeaderName]) {
        let Ok(Some(key)) = headers::read_key(&head.headers, &IDEMPOTENCY_KEY) else { return };
        let Some(tenant) = Tenant::of(head, names) else { return };
        // If the store fails, the record may exist. So the request takes the previous tenant, under
        // which the record cannot be missed.
        let status = self.layer.dedupe().status(&self.layer.record_id(tenant.0, &key)).await;
        if !matches!(status, Ok(Status::Absent)) {
            head.extensions.insert(tenant);
        }
    }
}

/// `dedupe_window` speaks for a POST or a PATCH, unless it is gRPC or its route says otherwise.
fn is_deduped_by_service(head: &Parts, unkeyed: &[Route]) -> bool {
    matches!(head.method, Method::POST | Method::PATCH)
        && !headers::is_grpc(&head.headers)
        && !unkeyed.iter().any(|route| route.covers(head.uri.path()))
}
