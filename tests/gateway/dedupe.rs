//! One effect for each key, in front of a dependency that knows nothing of keys.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use axum::Router;
use futures_util::future::join_all;
use http::Response;
use tokio::net::TcpSocket;
use tower_steady_test::{Fault, Proxy};
use tower_steady_tests::{ms, services};

use crate::{support::*, wire::*};

/// Answers each request with its number.
fn counting() -> Proxy {
    let count = Arc::new(AtomicU32::new(1));
    let number = async move |_: bytes::Bytes| count.fetch_add(1, Relaxed).to_string();
    Proxy::to_service(Router::new().fallback(number), [])
}

async fn post(gateway: &Gateway, token: &str, key: &str) -> Response<String> {
    let head = gateway.request("POST", "/").header("authorization", token);
    gateway.send(head.header("idempotency-key", key), "amount=5").await
}

async fn two_gateways_keep_each_callers_keys_apart(store: &str) {
    let (dependency, store) = (counting(), dedupe(store));
    let gateways = [fronting(&dependency, &store).await, fronting(&dependency, &store).await];
    let key = format!("{:x}", rand::random::<u64>());
    let copies = |token| join_all(gateways.iter().cycle().take(8).map(|it| post(it, token, &key)));
    let (alice, bob) = tokio::join!(copies("Bearer alice"), copies("Bearer bob"));
    for replies in [&alice, &bob] {
        assert!(replies.iter().all(|it| it.status() == 200 && it.body() == replies[0].body()));
    }
    assert_ne!(alice[0].body(), bob[0].body());
    assert_eq!(post(&gateways[0], "", &key).await.status(), 401);
    assert_eq!(dependency.seen().len(), 2);
}

#[tokio::test]
async fn callers_with_one_key_never_share_a_reply_on_sqlite() {
    let folder = tempfile::tempdir().unwrap();
    two_gateways_keep_each_callers_keys_apart(&format!(
        "sqlite://{}/r.db",
        folder.path().display()
    ))
    .await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn callers_with_one_key_never_share_a_reply_on_postgres() {
    two_gateways_keep_each_callers_keys_apart(&services::postgres_schema().await).await;
}

#[tokio::test]
#[ignore = "needs Redis"]
async fn callers_with_one_key_never_share_a_reply_on_redis() {
    two_gateways_keep_each_callers_keys_apart(&services::variable("STEADY_REDIS_URL")).await;
}

#[tokio::test]
async fn a_key_is_freed_only_by_a_request_that_had_no_effect() {
    let mut dependency = counting();
    let gateway =
        fronting(&dependency, &("max_attempts = 1\n".to_owned() + &dedupe("sqlite://r.db"))).await;
    dependency.go_down().await;
    assert_eq!(post(&gateway, "a", "down").await.status(), 502);
    dependency.come_up();
    assert_eq!(post(&gateway, "a", "down").await.body(), "1");

    for (key, fault, first, again) in [
        ("limited", Fault::status(429), (429, "failed"), 200),
        ("unauthorized", Fault::status(401), (401, "failed"), 200),
        ("invalid", Fault::status(400), (400, ""), 400),
        // Under a key, this is also how a dependency says that an earlier copy is running.
        ("conflict", Fault::status(409), (409, "unknown"), 409),
        ("unavailable", Fault::status(503), (503, "unknown"), 503),
        ("lost", Fault::DropReply, (502, "unknown"), 502),
    ] {
        let before = dependency.seen().len();
        dependency.inject([fault]);
        let response = post(&gateway, "a", key).await;
        assert_eq!((verdict(&response).0, verdict(&response).1), first, "{key}");
        assert_eq!(post(&gateway, "a", key).await.status(), again, "{key}");
        assert_eq!(dependency.seen().len() - before, if again == 200 { 2 } else { 1 }, "{key}");
    }
}

#[tokio::test]
async fn an_operator_finds_and_resolves_what_is_in_doubt() {
    let dependency = counting();
    let gateway = fronting(&dependency, &dedupe("sqlite://r.db")).await;
    post(&gateway, "hunter2", "sure").await;
    for (key, fault, outcome, then) in [
        ("applied", Fault::DropReply, "succeeded", "\"found\""),
        ("lost", Fault::Reset, "not-applied", "3"),
    ] {
        dependency.inject([fault]);
        assert_eq!(verdict(&post(&gateway, "hunter2", key).await).1, "unknown");
        let listing = gateway.ask_admin("GET", "/unresolved", "").await;
        assert!(!listing.body().contains("hunter2"));
        let [entry] = &json(&listing)["unresolved"].as_array().unwrap().clone()[..] else {
            panic!("{listing:?}")
        };
        assert_eq!([&entry["namespace"], &entry["key"]], ["api", key]);

        let finding =
            serde_json::json!({ "id": entry["id"], "outcome": outcome, "result": "found" });
        let head = http::Request::post(format!("http://{}/resolve", gateway.admin));
        let head = head.header("content-type", "application/json");
        assert_eq!(gateway.send(head, finding.to_string()).await.status(), 200);
        assert_eq!(post(&gateway, "hunter2", key).await.body(), then);
    }
}

#[tokio::test]
async fn a_write_with_no_key_passes_unless_one_is_required() {
    for (more, status) in [("", 200), ("dedupe.require_key = true", 400)] {
        let dependency = counting();
        let gateway = fronting(&dependency, &(dedupe("sqlite://r.db") + more)).await;
        assert_eq!(gateway.call("POST", "/").await.status(), status);
        assert_eq!(gateway.call("GET", "/").await.status(), 200);
    }
}

#[tokio::test]
async fn a_request_whose_caller_left_is_recorded_through_a_reload_and_a_shutdown() {
    let (dependency, folder) = (counting(), tempfile::tempdir().unwrap());
    let store = dedupe(&format!("sqlite://{}/r.db", folder.path().display()));
    let tables = table("api", "/", dependency.url(""), &store);
    let mut gateway = Gateway::start(&tables).await;
    dependency.inject([Fault::StallReply(ms(1_000))]);
    let head = "POST / HTTP/1.1\r\nHost: a\r\nAuthorization: a\r\nIdempotency-Key: k\r\n";
    let caller =
        send_raw(&gateway.address, &format!("{head}Content-Length: 8\r\n\r\namount=5")).await;
    dependency.wait_for(1).await;
    drop(caller);
    assert!(gateway.reload(&format!("{ADDRESSES}{tables}")).await.contains("reloaded"));
    gateway.stop().await;

    let response = post(&Gateway::start(&tables).await, "a", "k").await;
    assert_eq!((&**response.body(), header(&response, "idempotent-replayed")), ("1", "true"));
}

#[tokio::test]
async fn no_credential_is_in_the_store_or_a_log() {
    let dependency = counting();
    let tables = table("api", "/", dependency.url(""), &dedupe("sqlite://r.db"));
    let mut gateway = Gateway::start(&format!("admin_token = '${{TEST_SECRET}}'\n{tables}")).await;
    dependency.inject([Fault::Pass, Fault::DropReply]);
    for key in ["key-one", "key-two", "key-one"] {
        let head = gateway.request("POST", "/hunter2?token=hunter2").header("cookie", "hunter2");
        let head = head.header("authorization", "Bearer hunter2").header("idempotency-key", key);
        gateway.send(head, "password=hunter2").await;
    }
    let log = gateway.stop().await;
    assert!(
        log.matches("operation_id").count() >= 3
            && !log.contains("hunter2")
            && !log.contains("key-"),
        "{log}"
    );

    let files = fs::read_dir(&gateway.folder).unwrap().map(|file| fs::read(file.unwrap().path()));
    let stored =
        String::from_utf8_lossy(&files.flat_map(Result::unwrap).collect::<Vec<_>>()).into_owned();
    assert!(stored.contains("key-two") && !stored.contains("hunter2"));
    // A change to this hash would let every recorded request run again.
    let hash = blake3::hash(b"steady-gateway tenant 1\nBearer hunter2").to_hex();
    assert!(stored.contains(hash.as_str()));
}

#[tokio::test]
async fn a_store_that_cannot_be_opened_is_named_without_its_password() {
    let closed = TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    for scheme in ["postgres", "redis"] {
        let url = format!("{scheme}://me:${{TEST_SECRET}}@{}/0", closed.local_addr().unwrap());
        let file =
            ADDRESSES.to_owned() + &table("api", "/", "http://127.0.0.1:1".into(), &dedupe(&url));
        assert!(check(&file).await.unwrap().contains(&format!("\"{scheme}://…\"")));
        let said = run(&file, &[]).await.unwrap_err();
        let named = said.contains(":6: dependency.api.dedupe.store: cannot be opened");
        assert!(named && said.contains("refused") && !said.contains("hunter2"), "{said}");
    }
}
