//! The payments API on real sockets, and a service on plain hyper.

use std::{convert::Infallible, time::Duration};

use axum::{Router, body::Body};
use http::{Request, Response};
use tempfile::TempDir;
use tower::{Layer, service_fn};
use tower_steady_examples::payments;
use tower_steady_test::{Fault, Probe, Proxy, check_idempotency, serve};
use tower_steady_tests::services::{postgres_schema, variable};

use crate::support::*;

const FORM: &str = "application/x-www-form-urlencoded";

async fn on_sqlite(work: Duration) -> (Router, TempDir) {
    let folder = TempDir::new().unwrap();
    let url = format!("sqlite://{}/payments.db", folder.path().display());
    (payments::app(&url, work).await.unwrap().router, folder)
}

async fn get(app: &Router, token: &str, path: &str) -> Reply {
    let request = Request::get(path).header("authorization", format!("Bearer {token}"));
    send(app, request.header("idempotency-key", "k").body(Body::empty()).unwrap()).await
}

async fn amounts(app: &Router, token: &str) -> Vec<u64> {
    let charges = get(app, token, "/v1/charges").await.json();
    charges["data"]
        .as_array()
        .unwrap()
        .iter()
        .map(|charge| charge["amount"].as_u64().unwrap())
        .collect()
}

fn probe(probe: Probe) -> http::Result<Request<&'static str>> {
    Request::post("/v1/charges")
        .header("idempotency-key", probe.key)
        .header("tenant", probe.tenant)
        .header("authorization", ["Bearer alice", "Bearer bob"][probe.tenant])
        .header("content-type", FORM)
        .body(["amount=10&currency=eur", "amount=99&currency=eur"][probe.payload])
}

async fn check(app: Router) {
    let server = serve(app.clone());
    let rows =
        async || (amounts(&app, "alice").await.len() + amounts(&app, "bob").await.len()) as u64;
    check_idempotency(server.address(), probe, rows).await.unwrap();
}

#[tokio::test]
async fn the_api_is_idempotent_on_sqlite() {
    let (app, _folder) = on_sqlite(millis(20)).await;
    check(app).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_api_is_idempotent_on_postgres() {
    check(payments::app(&postgres_schema().await, millis(20)).await.unwrap().router).await;
}

#[tokio::test]
async fn a_service_on_plain_hyper_is_idempotent() {
    let runs = Runs::default();
    let counted = runs.clone();
    let server = serve(in_memory().layer(service_fn(move |_| {
        let number = counted.add();
        async move {
            tokio::time::sleep(millis(20)).await;
            Ok::<_, Infallible>(Response::new(number.to_string()))
        }
    })));
    check_idempotency(server.address(), probe, async || runs.count() as u64).await.unwrap();
}

#[tokio::test]
async fn a_bad_charge_is_named_and_can_be_corrected_under_its_key() {
    let (app, _folder) = on_sqlite(Duration::ZERO).await;
    let charge = |content_type, body: &'static str| {
        let head = head("k").uri("/v1/charges").header("authorization", "Bearer alice");
        send(&app, head.header("content-type", content_type).body(body.into()).unwrap())
    };
    for (content_type, body, cause) in [
        (FORM, "amount=0&currency=eur", "amount"),
        (FORM, "amount=9223372036854775808&currency=eur", "amount"),
        (FORM, "amount=1&currency=%00", "currency"),
        ("application/json", r#"{"amount":1.5,"currency":"eur"}"#, "amount"),
        ("application/json", r#"{"amount":1}"#, "currency"),
    ] {
        let reply = charge(content_type, body).await;
        assert_eq!(reply.status, 400);
        assert!(reply.json()["error"]["message"].as_str().unwrap().contains(cause), "{reply:?}");
    }
    let made =
        charge("application/json", r#"{"amount":9223372036854775807,"currency":"eur","x":1}"#)
            .await;
    assert_eq!((made.status, made.json()["amount"].as_i64()), (201, Some(i64::MAX)));
    assert_eq!(get(&app, "alice", made.header("location")).await.json(), made.json());
    assert_eq!(get(&app, "bob", made.header("location")).await.status, 404);
    assert_eq!(get(&app, "alice", "/v1/idempotency-status").await.json()["state"], "succeeded");
    assert_eq!(get(&app, "", "/v1/charges").await.status, 401);
}

#[tokio::test]
#[ignore = "needs Python with Stripe's SDK"]
async fn stripes_sdk_charges_once_through_dropped_replies() {
    let (app, _folder) = on_sqlite(Duration::ZERO).await;
    let proxy =
        Proxy::to_service(app.clone(), [Fault::DropReply, Fault::Pass].into_iter().cycle().take(8));
    let mut python = tokio::process::Command::new(variable("STEADY_PYTHON"));
    python
        .args(["-c", include_str!("stripe_client.py"), &proxy.url("")])
        .env("NO_PROXY", "127.0.0.1");
    let output = python.output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(amounts(&app, "sk_test_1").await, [1, 2, 3, 4]);
    assert_eq!(proxy.seen().len(), 9);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn an_id_that_postgres_cannot_hold_is_no_charge() {
    let app = payments::app(&postgres_schema().await, Duration::ZERO).await.unwrap().router;
    assert_eq!(get(&app, "alice", "/v1/charges/%00").await.status, 404);
}
