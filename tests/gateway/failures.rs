//! What the caller is told when something goes wrong.

use std::{iter, time::Duration};

use axum::{Router, body::Body};
use futures_util::future::{join_all, pending};
use http::{HeaderMap, Response, Uri};
use http_body_util::BodyExt;
use tempfile::TempDir;
use tokio::{task::JoinSet, time::timeout};
use tower_steady_examples::payments;
use tower_steady_test::{Fault, Proxy, Reply};

use crate::support::*;

const FOR_EVER: Fault = Fault::Stall(Duration::from_secs(3600));

#[tokio::test]
async fn the_last_real_response_is_passed_on_with_its_retries_spent() {
    let busy = |text| Fault::Answer(Reply::new(503).with_header("x-id", text).with_body(text));
    let dependency = answering("ok", ["one", "two", "three"].map(busy));
    let gateway = fronting(&dependency, "").await;
    let response = gateway.call("GET", "/").await;
    assert_eq!(verdict(&response), (503, "failed", "false"));
    assert_eq!((header(&response, "x-id"), &**response.body()), ("three", "three"));

    dependency.inject([Fault::status(404)]);
    assert_eq!(verdict(&gateway.call("POST", "/").await), (404, "failed", ""));
    assert_eq!(verdict(&gateway.call("POST", "/").await), (200, "", ""));
}

#[tokio::test]
async fn no_response_is_a_502_that_names_no_address() {
    let mut dependency = answering("ok", []);
    dependency.go_down().await;
    let mut gateway = fronting(&dependency, "deadline = \"2s\"").await;
    let response = gateway.call("POST", "/?secret").await;
    assert_eq!(verdict(&response), (502, "not-sent", "false"));
    assert_eq!(json(&response)["type"], "urn:tower-steady:problem:bad-gateway");
    assert!(!["127.0.0.1", "secret"].iter().any(|word| response.body().contains(word)));

    gateway.client = client(true);
    let head = gateway.request("POST", "/a.B/C").header("content-type", "application/grpc");
    let response = gateway.send(head, ()).await;
    assert_eq!(verdict(&response), (200, "not-sent", ""));
    let status = ["grpc-status", "grpc-retry-pushback-ms"].map(|name| header(&response, name));
    assert_eq!(status, ["14", "-1"]);
}

#[tokio::test]
async fn a_timeout_is_a_504_whoever_set_it() {
    let dependency = answering("ok", iter::repeat(FOR_EVER));
    for (settings, asked) in [("deadline = \"300ms\"", 60_000), ("", 300)] {
        let gateway = fronting(&dependency, settings).await;
        let head = gateway.request("POST", "/").header("request-timeout-ms", asked);
        let response = gateway.send(head, "x").await;
        assert_eq!((verdict(&response).0, verdict(&response).1), (504, "unknown"));
    }
}

#[tokio::test]
async fn a_stalled_attempt_is_given_up_for_another() {
    let dependency = answering("ok", [FOR_EVER]);
    let gateway = fronting(&dependency, "attempt_timeout = \"300ms\"").await;
    assert_eq!(gateway.call("GET", "/").await.body(), "ok");
}

#[tokio::test]
async fn the_outcome_speaks_for_every_attempt_and_not_for_the_last() {
    let unsent = || Fault::Answer(Reply::new(503).with_header("request-outcome", "not-sent"));
    for (internal, first, outcome) in [
        (true, unsent(), "not-sent"),
        (true, Fault::DropReply, "unknown"),
        (false, unsent(), "unknown"),
    ] {
        let dependency = answering("ok", [first, unsent(), unsent()]);
        let gateway = fronting(&dependency, &format!("internal = {internal}")).await;
        assert_eq!(verdict(&gateway.call("PUT", "/").await), (503, outcome, "false"));
    }
}

#[tokio::test]
async fn a_grpc_failure_after_the_head_has_its_outcome_in_the_trailers() {
    let refusing = Router::new().fallback(async |uri: Uri| {
        let data = if uri.path() == "/a.B/Put" { "" } else { "message" };
        let body = Body::from(data).with_trailers(async move {
            if uri.path() == "/a.B/Stall" {
                pending::<()>().await;
            }
            Some(Ok(HeaderMap::from_iter([("grpc-status".parse().unwrap(), 9.into())])))
        });
        Response::builder()
            .header("content-type", "application/grpc")
            .body(Body::new(body))
            .unwrap()
    });
    let dependency = Proxy::to_service(refusing, []);
    let routes = "route.'/a.B/Put'.safety = 'repeatable'\nroute.'/a.B/Stall'.deadline = '500ms'";
    let gateway = fronting(&dependency, routes).await;
    for (path, fault, expected) in [
        ("/a.B/Put", Fault::Pass, ["9", "failed"]),
        ("/a.B/Put", Fault::DropReply, ["9", "unknown"]),
        ("/a.B/Post", Fault::Pass, ["9", "unknown"]),
        ("/a.B/Post", Fault::CutBody, ["14", "unknown"]),
        ("/a.B/Stall", Fault::Pass, ["4", "unknown"]),
    ] {
        dependency.inject([fault]);
        let head = gateway.request("POST", path).header("content-type", "application/grpc");
        let response = client(true).request(head.body("x".into()).unwrap()).await.unwrap();
        let trailers = response.into_body().collect().await.unwrap().trailers().unwrap().clone();
        assert_eq!([&trailers["grpc-status"], &trailers["request-outcome"]], expected, "{path}");
    }
}

#[tokio::test]
async fn posts_are_charged_once_through_dropped_replies() {
    let folder = TempDir::new().unwrap();
    let store = format!("sqlite://{}/payments.db", folder.path().display());
    let hop = Proxy::to_service(payments::app(&store, Duration::ZERO).await.unwrap().router, []);
    let mut gateway = fronting(&hop, "dedupe_window = \"24h\"").await;
    let send = async |gateway: &Gateway, method, key: Option<&str>, drops| {
        hop.inject(iter::repeat_n(Fault::DropReply, drops));
        let head = gateway.request(method, "/v1/charges").header("authorization", "Bearer alice");
        let head = key.into_iter().fold(head, |head, key| head.header("idempotency-key", key));
        let head = head.header("content-type", "application/x-www-form-urlencoded");
        gateway.send(head, "amount=5&currency=eur").await
    };
    let charges = async |gateway: &Gateway| {
        json(&send(gateway, "GET", None, 0).await)["data"].as_array().unwrap().len()
    };

    for key in [Some("mine"), None, None] {
        let response = send(&gateway, "POST", key, 2).await;
        assert_eq!((verdict(&response).0, header(&response, "idempotent-replayed")), (201, "true"));
    }
    assert!(hop.seen()[..3].iter().all(|seen| seen.header("idempotency-key") == Some("mine")));
    assert_eq!(charges(&gateway).await, 3);

    // With every reply lost, the caller settles the matter by the key that the gateway made.
    let lost = send(&gateway, "POST", None, 3).await;
    assert_eq!(verdict(&lost), (502, "unknown", "false"));
    assert_eq!(
        send(&gateway, "POST", Some(header(&lost, "idempotency-key")), 0).await.status(),
        201
    );
    assert_eq!(charges(&gateway).await, 4);

    // A key alone is no promise, so an undeclared dependency gets the write once.
    gateway = fronting(&hop, "").await;
    assert_eq!(verdict(&send(&gateway, "POST", Some("other"), 1).await), (502, "unknown", "false"));
    assert_eq!(charges(&gateway).await, 5);
}

#[tokio::test]
async fn one_dependencys_outage_leaves_another_its_retries() {
    let one_in_fifty = iter::once(Fault::status(503)).chain(iter::repeat_n(Fault::Pass, 49));
    let (mut down, up) = (answering("", []), answering("ok", one_in_fifty.cycle()));
    down.go_down().await;
    // One call may meet every one of the seven faults.
    let up = table("up", "/up", up.url(""), "max_attempts = 8");
    let tables = table("down", "/down", down.url(""), "") + &up;
    let gateway = Gateway::start(&tables).await;

    // The short deadline is the caller's. Were it the dependency's, each attempt during which the
    // gateway stood still for that long would count as a timeout, and a few as an overload.
    let count = async |path, succeeds: bool| {
        let caller = async || {
            for _ in 0..10 {
                let millis = if succeeds { 60_000 } else { 200 };
                let head = gateway.request("GET", path).header("request-timeout-ms", millis);
                let response = gateway.send(head, ()).await;
                assert_eq!(response.status().is_success(), succeeds, "{path}: {response:?}");
            }
        };
        join_all((0..30).map(|_| caller())).await;
    };
    count("/down", false).await;
    tokio::join!(count("/down", false), count("/up", true));

    let dials = json(&gateway.ask_admin("GET", "/dial", "").await);
    assert_eq!(dials["down"]["health"], "down");
    assert_eq!(dials["up"]["health"], "healthy");
    assert_eq!(gateway.metric(r#"steady_retries_total{dependency="up"}"#).await, 7);
}

#[tokio::test]
async fn a_stalled_dependency_cannot_take_every_socket() {
    let (stalled, up) = (answering("", iter::repeat(FOR_EVER)), answering("ok", []));
    let tables =
        table("a", "/a", stalled.url(""), "max_requests = 4") + &table("b", "/b", up.url(""), "");
    let mut gateway = Gateway::start(&tables).await;
    let head = || gateway.request("GET", "/a").body(Body::empty()).unwrap();
    let _stalled = JoinSet::from_iter((0..4).map(|_| gateway.client.request(head())));
    stalled.wait_for(4).await;
    // They still count after a reload.
    for _ in 0..2 {
        let shed = timeout(PATIENCE, gateway.call("POST", "/a")).await.unwrap();
        assert_eq!(verdict(&shed), (503, "not-sent", "false"));
        assert_eq!(gateway.call("GET", "/b").await.body(), "ok");
        assert!(gateway.reload(&format!("{ADDRESSES}{tables}")).await.contains("reloaded"));
    }
}
