//! The admin port: health, metrics, the requests in doubt, and the dial that turns retries down.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use axum::{
    Json, Router,
    extract::{Path, Request, State},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use http::{
    StatusCode,
    header::{AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE},
};
use metrics_exporter_prometheus::PrometheusBuilder;
use serde_json::{Value, json};
use tokio::time::sleep;
use tower::ServiceExt;
use tower_steady::{BoxError, Dial};

use crate::{Gateway, secret::Secret};

/// In seconds, as OpenTelemetry's conventions give them for HTTP.
const BUCKETS: [f64; 14] =
    [0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0];

type Shared = State<Arc<Gateway>>;
/// One dependency, or all of them.
type Name = Option<Path<String>>;
type Answer = Result<Json<Value>, (StatusCode, &'static str)>;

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
        _ = read(gateway, None).await;
        ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], recorder.render())
    };
    let dial = get(read).put(turn).delete(reset);
    Ok(Router::new()
        .route("/metrics", get(metrics))
        .route("/dial", dial.clone())
        .route("/dial/{name}", dial)
        .route("/unresolved", get(records))
        .route("/resolve", post(records))
        .route("/abandon", post(records))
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

async fn records(gateway: Shared, request: Request) -> impl IntoResponse {
    let records = gateway.routes().records.clone();
    records.oneshot(request).await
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

async fn read(gateway: Shared, name: Name) -> Answer {
    dial(&gateway, &name)?;
    let names = name.map_or_else(|| gateway.registry.names(), |Path(name)| vec![name]);
    let states = names.into_iter().filter_map(|name| {
        let now = gateway.registry.stack(&name)?.budget().snapshot();
        let state = json!({
            "ratio": now.ratio,
            "switched_off": now.switched_off,
            "health": now.health.as_str(),
            "breaker_open": now.breaker_open,
            "calls": now.calls,
            "retries": now.retries,
            "available": now.available,
            "waiting": now.waiting,
            "in_flight": now.in_flight,
        });
        Some((name, state))
    });
    Ok(Json(states.collect()))
}

async fn turn(gateway: Shared, name: Name, body: String) -> Answer {
    let (dial, setting) = (dial(&gateway, &name)?, body.trim());
    if setting == "off" {
        dial.switch_off();
    } else if setting.parse().is_ok_and(|ratio| dial.limit_ratio(ratio).is_ok()) {
        dial.switch_on();
    } else {
        let text = "The body must be `off`, or a ratio from 0 to 1000 such as 0.05.\n";
        return Err((StatusCode::BAD_REQUEST, text));
    }
    tracing::warn!(dependency = name.as_deref(), setting, "the dial was turned");
    read(gateway, name).await
}

async fn reset(gateway: Shared, name: Name) -> Answer {
    dial(&gateway, &name)?.reset();
    tracing::warn!(dependency = name.as_deref(), "the dial was reset");
    read(gateway, name).await
}

fn dial(gateway: &Gateway, name: &Name) -> Result<Dial, (StatusCode, &'static str)> {
    let Some(Path(name)) = name else { return Ok(gateway.registry.dial().clone()) };
    let dial = gateway.registry.stack(name).map(|stack| stack.budget().dial().clone());
    dial.ok_or((StatusCode::NOT_FOUND, "No dependency has that name.\n"))
}
