//! The admin port: health, metrics, the requests in doubt, and the dial that turns retries down.

mod unresolved;

use std::sync::Arc;

use axum::{
    Router,
    extract::{Request, State},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::get,
};
use http::{
    Method, StatusCode,
    header::{AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE},
};
use tower::ServiceExt;

use crate::{gateway::Gateway, metrics::Exporter, values::Secret};

type Shared = State<Arc<Gateway>>;

pub(crate) fn router(gateway: Arc<Gateway>, exporter: Exporter) -> Router {
    let metrics = async move |gateway: Shared| {
        // A snapshot brings an idle dependency's gauges up to date.
        let names = gateway.registry.names();
        let stacks = names.iter().filter_map(|name| gateway.registry.stack(name));
        stacks.for_each(|stack| _ = stack.budget().snapshot());
        ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], exporter.render(&names))
    };
    Router::new()
        .route("/metrics", get(metrics))
        .fallback(admin)
        .layer(from_fn_with_state(gateway.clone(), authorize))
        // Health checks carry no token, and `/health` tells them no more than the public port does.
        .route("/health", get(health))
        .with_state(gateway)
}

/// Health ignores the dependencies, since moving traffic to another gateway would not cure their
/// outage.
async fn health(gateway: Shared) -> (StatusCode, &'static str) {
    if gateway.is_stopping() {
        (StatusCode::SERVICE_UNAVAILABLE, "stopping\n")
    } else {
        (StatusCode::OK, "ok\n")
    }
}

/// The library's admin service, for the dependencies that the file has now.
async fn admin(gateway: Shared, request: Request) -> Response {
    let routes = gateway.routes();
    match (request.method(), request.uri().path().trim_end_matches('/')) {
        (&Method::GET, "/unresolved") => unresolved::list(&routes, request).await,
        (&Method::POST, "/resolve") => unresolved::resolve(&routes, request).await,
        _ => routes.admin.clone().oneshot(request).await.into_response(),
    }
}

async fn authorize(gateway: Shared, request: Request, next: Next) -> Response {
    let header = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    let (scheme, given) = header.and_then(|text| text.split_once(' ')).unwrap_or_default();
    // Hashes compare in constant time.
    let is_given = |Secret(token): &_| {
        scheme.eq_ignore_ascii_case("bearer")
            && blake3::hash(given.trim().as_ref()) == blake3::hash(token.as_ref())
    };
    let is_allowed = {
        let routes = gateway.read_routes();
        let top = &routes.config.settings.app;
        top.admin_token.as_ref().is_none_or(is_given)
            || request.uri().path() == "/metrics"
                && top.metrics_token.as_ref().is_some_and(is_given)
    };
    if is_allowed {
        return next.run(request).await;
    }
    let text = "Send `admin_token` as a bearer token.\n";
    (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "Bearer")], text).into_response()
}
