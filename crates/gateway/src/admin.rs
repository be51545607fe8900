//! The admin port: health, metrics, the requests in doubt, and the dial that turns retries down.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use axum::{
    Router,
    extract::{Request, State},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::get,
};
use http::{
    StatusCode,
    header::{AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE},
};
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::time::sleep;
use tower::ServiceExt;
use tower_steady::BoxError;

use crate::{Gateway, secret::Secret};

/// In seconds, as OpenTelemetry's conventions give them for HTTP.
const BUCKETS: [f64; 14] =
    [0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0];

type Shared = State<Arc<Gateway>>;

pub(crate) fn router(gateway: Arc<Gateway>) -> Result<Router, BoxError> {
    let recorder = PrometheusBuilder::new().set_buckets(&BUCKETS)?.install_recorder()?;
    // A histogram's samples would otherwise pile up until the next scrape.
    let kept = recorder.clone();
    tokio::spawn(async move {
        loop {
            sleep(Duration::from_secs(1)).await;
            kept.run_upkeep();
        }
    });
    let metrics = async move |gateway: Shared| {
        // A snapshot brings an idle dependency's gauges up to date.
        let stacks =
            gateway.registry.names().into_iter().filter_map(|it| gateway.registry.stack(&it));
        stacks.for_each(|stack| _ = stack.budget().snapshot());
        ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], recorder.render())
    };
    Ok(Router::new()
        .route("/metrics", get(metrics))
        .fallback(admin)
        .layer(from_fn_with_state(gateway.clone(), authorize))
        // Probes have no token, and this tells them no more than the public port does.
        .route("/health", get(health))
        .with_state(gateway))
}

/// It says nothing of the dependencies, whose outage another gateway would not cure.
async fn health(gateway: Shared) -> (StatusCode, &'static str) {
    if gateway.stopping.load(Relaxed) {
        (StatusCode::SERVICE_UNAVAILABLE, "stopping\n")
    } else {
        (StatusCode::OK, "ok\n")
    }
}

/// The library's admin service, for the dependencies that the file has now.
async fn admin(gateway: Shared, request: Request) -> impl IntoResponse {
    let admin = gateway.routes().admin.clone();
    admin.oneshot(request).await
}

async fn authorize(gateway: Shared, request: Request, next: Next) -> Response {
    // Hashes compare in constant time.
    let hash = |Secret(token): &_| blake3::hash(token.as_bytes());
    let token = gateway.routes().config.settings.app.admin_token.as_ref().map(hash);
    let header = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    let (scheme, given) = header.and_then(|text| text.split_once(' ')).unwrap_or_default();
    let matches = |token: blake3::Hash| blake3::hash(given.trim().as_ref()) == token;
    if token.is_none_or(|token| scheme.eq_ignore_ascii_case("bearer") && matches(token)) {
        return next.run(request).await;
    }
    let text = "Send `admin_token` as a bearer token.\n";
    (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "Bearer")], text).into_response()
}
