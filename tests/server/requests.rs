//! Which requests are duplicates of which, and which are refused.

use axum::{Router, body::Body, extract::State};
use http::{Request, StatusCode};
use tower_steady_dedupe::{Dedupe, MemoryStore};
use tower_steady_server::dedupe::{DedupeLayer, KeyRule, Scope};

use crate::support::*;

fn request(method: &str, uri: &str, headers: &[(&str, &str)]) -> Request<Body> {
    let head = Request::builder().method(method).uri(uri);
    let head = headers.iter().fold(head, |head, &(name, value)| head.header(name, value));
    head.body(Body::empty()).unwrap()
}

#[tokio::test(start_paused = true)]
async fn tenants_never_share_a_record() {
    let (app, runs) = charging(in_memory(), secs(0));
    let names = [("a", "k1"), ("b", "k1"), ("a", "K1"), ("a:b", "c"), ("a", "b:c")];
    for _ in 0..2 {
        for (number, (tenant, key)) in (1..).zip(names) {
            let request = request("POST", "/c", &[("tenant", tenant), ("idempotency-key", key)]);
            assert_eq!(send(&app, request).await.body, number.to_string());
        }
    }
    assert_eq!(runs.count(), names.len());
}

#[tokio::test(start_paused = true)]
async fn a_request_with_no_tenant_does_not_run() {
    let scope = Scope::from_extension::<String>();
    let (app, runs) =
        charging(DedupeLayer::new(Dedupe::leased(MemoryStore::new()), "requests", scope), secs(0));
    assert_eq!(ask(&app, "k").await, "401 missing-scope");
    assert_eq!(runs.count(), 0);
    let known = head("k").extension("acme".to_owned()).body(Body::empty()).unwrap();
    assert_eq!(send(&app, known).await.status, 201);
}

#[tokio::test(start_paused = true)]
async fn another_request_under_the_same_key_is_refused() {
    let (app, runs) = charging(in_memory(), secs(0));
    assert_eq!(ask(&app, "k").await, "201");
    for other in [
        head("k").method("PATCH").body(Body::empty()).unwrap(),
        head("k").uri("/refunds").body(Body::empty()).unwrap(),
        head("k").uri("/charges?dry=1").body(Body::empty()).unwrap(),
        head("k").body("more".into()).unwrap(),
        typed("k", "text/plain", ""),
    ] {
        let reply = send(&app, other).await;
        assert_eq!(reply.summary(), "422 key-mismatch");
        assert_eq!(reply.json()["error"]["type"], "idempotency_error");
    }
    let retry = head("k").header("x-stainless-retry-count", "1").body(Body::empty()).unwrap();
    assert_eq!(send(&app, retry).await.summary(), "201 replayed");
    assert_eq!(runs.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn nested_routers_are_told_apart_by_their_whole_path() {
    let (inner, _) = charging(in_memory(), secs(0));
    let app = Router::new().nest("/v1", inner.clone()).nest("/v2", inner);
    for (path, expected) in [("/v1/charges", "201"), ("/v2/charges", "422 key-mismatch")] {
        let request = head("k").uri(path).body(Body::empty()).unwrap();
        assert_eq!(send(&app, request).await.summary(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn json_is_compared_by_its_meaning() {
    let (app, _) = charging(in_memory(), secs(0));
    for (content_type, body, expected) in [
        ("application/json", r#"{"a":{"x":1,"y":[1,2]},"b":9007199254740992}"#, "201"),
        (
            "Application/JSON; charset=UTF-8",
            r#"{ "b":9007199254740992, "a":{"y":[1,2],"x":1} }"#,
            "201 replayed",
        ),
        ("application/json", r#"{"a":{"x":1,"y":[2,1]},"b":9007199254740992}"#, "422 key-mismatch"),
        ("application/json", r#"{"a":{"x":1,"y":[1,2]},"b":9007199254740993}"#, "422 key-mismatch"),
        (
            "application/json; version=2",
            r#"{"a":{"x":1,"y":[1,2]},"b":9007199254740992}"#,
            "422 key-mismatch",
        ),
    ] {
        assert_eq!(send(&app, typed("k", content_type, body)).await.summary(), expected, "{body}");
    }
    for (body, expected) in [(r#"{"a":1,"b":2}"#, "201"), (r#"{"b":2,"a":1}"#, "201 replayed")] {
        let patch = typed("suffix", "application/merge-patch+json", body);
        assert_eq!(send(&app, patch).await.summary(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_multipart_boundary_does_not_matter() {
    let (app, _) = charging(in_memory(), secs(0));
    for (parameter, boundary, file, expected) in [
        ("b1", "b1", "x--b1", "201"),
        ("\"B 2\"", "B 2", "x--b1", "201 replayed"),
        ("b2", "b2", "x--b2", "422 key-mismatch"),
    ] {
        let part = "Content-Disposition: form-data; name=file";
        let body = format!("--{boundary}\r\n{part}\r\n\r\n{file}\r\n--{boundary}--\r\n");
        let request = typed("k", &format!("multipart/form-data; boundary={parameter}"), body);
        assert_eq!(send(&app, request).await.summary(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn each_method_has_its_rule_for_keys() {
    let (app, runs) = charging(in_memory(), secs(0));
    for (method, unkeyed, repeated) in [
        ("POST", "400 missing-key", "201 replayed"),
        ("PATCH", "400 missing-key", "201 replayed"),
        ("PUT", "201", "201 replayed"),
        ("DELETE", "201", "201 replayed"),
        ("GET", "201", "201"),
    ] {
        let headers = [("tenant", "a"), ("idempotency-key", method)];
        assert_eq!(send(&app, request(method, "/c", &headers[..1])).await.summary(), unkeyed);
        send(&app, request(method, "/c", &headers)).await;
        assert_eq!(send(&app, request(method, "/c", &headers)).await.summary(), repeated);
    }
    assert_eq!(runs.count(), 9);

    let name = http::HeaderName::from_static("request-id");
    let (app, _) = charging(in_memory().keys(|_| KeyRule::Optional).key_header(name), secs(0));
    for (header, expected) in [("idempotency-key", "201"), ("request-id", "201 replayed")] {
        let repeat = || send(&app, request("POST", "/c", &[("tenant", "a"), (header, "k")]));
        repeat().await;
        assert_eq!(repeat().await.summary(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn only_grpcs_own_services_need_no_key() {
    let (app, _) = charging(in_memory(), secs(0));
    for (path, expected) in [
        ("/grpc.health.v1.Health/Watch", "201"),
        ("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", "201"),
        ("/grpc.Payments/Charge", "200 missing-key"),
        ("/grpc.healthcare.Claims/File", "200 missing-key"),
    ] {
        let call = request("POST", path, &[("content-type", "application/grpc")]);
        assert_eq!(send(&app, call).await.summary(), expected, "{path}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_that_compression_may_hide_is_not_taken_for_none() {
    let layer = in_memory().keys(|_| KeyRule::Optional).key_from_body(|_, _| None);
    let (app, _) = charging(layer, secs(0));
    let (grpc, gzip) = (("content-type", "application/grpc"), ("content-encoding", "gzip"));
    for (headers, body, expected) in [
        (&[grpc][..], "\0\0\0\0\x01x", "201"),
        (&[grpc], "\x01\0\0\0\x01x", "200 malformed-key"),
        (&[gzip], "x", "400 malformed-key"),
        (&[("content-encoding", "identity")], "x", "201"),
        (&[gzip, ("tenant", "a"), ("idempotency-key", "k")], "x", "400 malformed-key"),
    ] {
        let call = request("POST", "/c", headers).map(|_| body.into());
        assert_eq!(send(&app, call).await.summary(), expected, "{headers:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_is_one_key_quoted_or_bare_and_a_bad_one_is_named() {
    let (app, runs) = charging(in_memory(), secs(0));
    assert_eq!(ask(&app, "\"8e03\"").await, "201");
    assert_eq!(ask(&app, "8e03").await, "201 replayed");
    assert_eq!(ask(&app, &"k".repeat(255)).await, "201");
    for (key, cause) in
        [("", "not 0"), (&"k".repeat(256), "not 256"), ("\"open", "closed"), ("a\tb", "ASCII")]
    {
        let reply = send(&app, post(key)).await;
        assert_eq!(reply.summary(), "400 malformed-key");
        assert_eq!(reply.header("content-type"), "application/problem+json");
        assert!(reply.json()["detail"].as_str().unwrap().contains(cause), "{reply:?}");
    }
    assert_eq!(runs.count(), 2);
}

#[test]
#[ignore = "needs ../shared/data"]
fn quoted_keys_agree_with_the_structured_field_tests() {
    use tower_steady_wire::headers::{IDEMPOTENCY_KEY, read_key};
    let path = "/../../shared/data/structured-field-tests/string.json";
    let cases = std::fs::read(env!("CARGO_MANIFEST_DIR").to_owned() + path).unwrap();
    let mut compared = 0;
    for case in serde_json::from_slice::<Vec<serde_json::Value>>(&cases).unwrap() {
        let lines = case["raw"].as_array().unwrap().iter().map(|line| line.as_str().unwrap());
        let raw = lines.collect::<Vec<_>>().join(", ");
        if !raw.starts_with('"') {
            continue;
        }
        let key = raw.parse().ok().and_then(|value| {
            read_key(&[(IDEMPOTENCY_KEY, value)].into_iter().collect(), &IDEMPOTENCY_KEY).ok()?
        });
        let expected = case["expected"][0].as_str().filter(|text| (1..=255).contains(&text.len()));
        assert_eq!(key.as_ref().map(|key| key.as_str()), expected, "{}", case["name"]);
        compared += 1;
    }
    assert_eq!(compared, 13);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_too_large_or_cut_short_does_not_run() {
    let (app, runs) = charging(in_memory(), secs(0));
    let endless = futures_util::stream::repeat_with(|| Ok::<_, String>(vec![0; 1 << 16]));
    let cut = futures_util::stream::iter([Ok("part"), Err("reset")]);
    for (body, expected) in [
        (Body::from(vec![0; (2 << 20) + 1]), "413 request-too-large"),
        (Body::from_stream(endless), "413 request-too-large"),
        (Body::from_stream(cut), "400 unreadable-request"),
        (Body::from(vec![0; 2 << 20]), "201"),
    ] {
        assert_eq!(send(&app, head("k").body(body).unwrap()).await.summary(), expected);
    }
    assert_eq!(runs.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_rewrites_its_key_is_still_recorded_under_the_first() {
    let store = MemoryStore::new();
    let handler = async |runs: State<Runs>, mut request: Request<Body>| {
        request.headers_mut().insert("idempotency-key", runs.add().into());
        StatusCode::CREATED
    };
    let (app, _) = app(layer(Dedupe::leased(store.clone())), handler);
    assert_eq!([ask(&app, "k").await, ask(&app, "k").await], ["201", "201 replayed"]);
    assert_eq!(store.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn authorization_outside_the_layer_also_guards_replays() {
    let (app, runs) = charging(in_memory(), secs(0));
    let revoked_after_one_run = move |request, next: axum::middleware::Next| {
        let granted = runs.count() == 0;
        async move { if granted { Ok(next.run(request).await) } else { Err(StatusCode::FORBIDDEN) } }
    };
    let app = app.layer(axum::middleware::from_fn(revoked_after_one_run));
    assert_eq!(ask(&app, "k").await, "201");
    let reply = send(&app, post("k")).await;
    assert_eq!((reply.status, reply.body.len()), (403, 0));
}

#[tokio::test(start_paused = true)]
async fn a_call_whose_status_is_inside_its_reply_is_refused_unrun() {
    let (app, runs) = charging(in_memory(), secs(0));
    for (media, summary, grpc_status) in [
        ("application/grpc-web", "200 unreadable-request", "3"),
        ("application/grpc-web-text+proto", "200 unreadable-request", "3"),
        ("application/connect+json", "400 unreadable-request", ""),
    ] {
        let reply = send(&app, typed("k", media, "")).await;
        assert_eq!((&*reply.summary(), reply.header("grpc-status")), (summary, grpc_status));
        assert_eq!(reply.header("content-type") == media, !grpc_status.is_empty());
    }
    assert_eq!(runs.count(), 0);
}
