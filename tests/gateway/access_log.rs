//! The access log.

use serde_json::{Value, json};
use tower_steady::IdempotencyKey;
use tower_steady_test::Fault;

use crate::{support::*, wire::*};

fn summary(line: &Value) -> Value {
    json!([line["status"], line["outcome"], line["attempts"], line["replayed"], line["complete"]])
}

#[tokio::test]
async fn each_request_is_logged_with_its_outcome_attempts_and_operation() {
    let dependency = answering("ok", [Fault::status(503)]);
    let tables = table("api", "/v1", dependency.url(""), &dedupe("sqlite://r.db"));
    let mut gateway = Gateway::start(&tables).await;

    gateway.call("GET", "/v1").await;
    let line = gateway.logged().await;
    assert_eq!(summary(&line), json!([200, "succeeded", 2, false, true]));
    let who = json!([line["caller"], line["dependency"], line["method"], line["bytes"]]);
    assert_eq!(who, json!(["127.0.0.1", "api", "GET", 2]));
    gateway.call("GET", "/").await;
    assert_eq!(summary(&gateway.logged().await), json!([404, "not-sent", 0, false, true]));

    dependency.inject([Fault::Pass, Fault::DropReply]);
    for (key, expected) in [
        ("one", json!([200, "succeeded", 1, false, true])),
        ("one", json!([200, "succeeded", 0, true, true])),
        ("two", json!([502, "unknown", 1, false, true])),
        ("two", json!([502, "unknown", 0, true, true])),
    ] {
        let head = gateway.request("POST", "/v1").header("authorization", "a");
        gateway.send(head.header("idempotency-key", key), "x").await;
        let line = gateway.logged().await;
        assert_eq!(summary(&line), expected);
        assert_eq!(
            line["operation_id"],
            IdempotencyKey::new(key).unwrap().operation_id().to_string()
        );
    }

    dependency.inject([Fault::Stall(PATIENCE)]);
    let caller = send_raw(&gateway.address, "POST /v1 HTTP/1.1\r\nHost: a\r\n\r\n").await;
    dependency.wait_for(5).await;
    drop(caller);
    assert_eq!(summary(&gateway.logged().await), json!([null, "unknown", null, false, false]));
}

#[tokio::test]
async fn a_grpc_call_is_logged_by_its_last_status() {
    let url = format!("http://{}", echo_server(None).await);
    let mut gateway = Gateway::start(&table("api", "/", url, "")).await;
    gateway.client = client(true);
    let head =
        gateway.request("POST", "/echo.Echo/Chat").header("content-type", "application/grpc");
    gateway.send(head, "hi").await;
    let line = gateway.logged().await;
    assert_eq!(
        (summary(&line), &line["grpc_status"]),
        (json!([200, "succeeded", 1, false, true]), &json!(0))
    );
}

#[tokio::test]
async fn paths_are_logged_only_on_request_and_stay_text() {
    let dependency = answering("ok", []);
    let tables = table("api", "/", dependency.url(""), "");
    for (setting, path) in [("", json!(null)), ("log_paths = true", json!("/a\"}\\"))] {
        let mut gateway = Gateway::start(&format!("{setting}\n{tables}")).await;
        gateway.call("GET", "/a\"}\\?hunter2").await;
        assert_eq!(gateway.logged().await["path"], path);
    }
    let mut gateway = Gateway::start(&format!("access_log = false\n{tables}")).await;
    gateway.call("GET", "/").await;
    assert_eq!(gateway.stop().await, "");
}

#[tokio::test]
async fn a_log_that_nobody_reads_holds_up_no_request() {
    let dependency = answering("ok", []);
    let tables = table("api", "/", dependency.url(""), "");
    let mut gateway = Gateway::start(&format!("log_paths = true\n{tables}")).await;
    // More than the pipe and the gateway hold.
    for _ in 0..400 {
        assert_eq!(gateway.call("GET", &"/".repeat(30_000)).await.body(), "ok");
    }
    assert!(gateway.stop().await.contains("lines of the access log were not read in time"));
}

#[tokio::test]
async fn the_caller_is_the_last_address_that_trusted_proxies_vouch_for() {
    let dependency = answering("ok", []);
    let tables = table("api", "/", dependency.url(""), "");
    for (trusted, claim, caller) in [
        ("", "192.0.2.1", "127.0.0.1"),
        ("'127.0.0.1', '10.0.0.0/8'", "192.0.2.9, 192.0.2.1:443 ,10.1.1.1", "192.0.2.1"),
        ("'127.0.0.1'", "192.0.2.1, unknown", "127.0.0.1"),
    ] {
        let mut gateway = Gateway::start(&format!("trusted_proxies = [{trusted}]\n{tables}")).await;
        gateway.send(gateway.request("GET", "/").header("x-forwarded-for", claim), ()).await;
        assert_eq!(gateway.logged().await["caller"], caller);
    }
}
