//! One effect for each key, in front of a dependency that knows nothing of keys.

use std::fs;

use futures_util::future::join_all;
use http::Response;
use tokio::net::TcpSocket;
use tower_steady_test::{Fault, Reply};
use tower_steady_tests::{ms, services};

use crate::{support::*, wire::*};

async fn post(gateway: &Gateway, token: &str, key: &str) -> Response<String> {
    gateway.post("/", key, &[("authorization", token)]).await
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
    let unsent = post(&gateway, "a", "down").await;
    assert_eq!((verdict(&unsent).0, verdict(&unsent).1), (502, "not-sent"));
    assert!(unsent.body().contains("not-sent"), "{unsent:?}");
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
        assert_eq!(gateway.resolve(finding).await.status(), 200);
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
    let head = "POST / HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: a\r\nIdempotency-Key: k\r\n";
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

#[tokio::test]
async fn a_keyed_put_or_delete_is_forwarded_once() {
    let dependency = answering("ok", std::iter::repeat(Fault::DropReply));
    let gateway = fronting(&dependency, &dedupe("sqlite://r.db")).await;
    for method in ["PUT", "PUT", "DELETE", "DELETE"] {
        let head = gateway.request(method, "/").header("authorization", "a");
        let response = gateway.send(head.header("idempotency-key", method), ()).await;
        assert_eq!(verdict(&response), (502, "unknown", "false"));
    }
    assert_eq!(dependency.seen().len(), 2);
}

#[tokio::test]
async fn a_key_follows_only_the_redirects_that_it_was_given_and_each_runs_once() {
    let dependency = counting();
    let gateway = fronting(&dependency, &dedupe("sqlite://r.db")).await;
    let redirect = |status, to| Fault::Answer(Reply::new(status).with_header("location", to));
    dependency.inject([
        redirect(307, "/b?q"),
        redirect(308, "http://shop/c"),
        Fault::Pass,
        redirect(302, "/b"),
    ]);
    let status =
        async |path, key| gateway.post(path, key, &[("authorization", "a")]).await.status();
    for _ in 0..2 {
        for (path, expected) in [("/a", 307), ("/b", 422), ("/b?q", 308), ("/c", 200), ("/d", 422)]
        {
            assert_eq!(status(path, "k").await, expected, "{path}");
        }
        assert_eq!([status("/a", "form").await, status("/b", "form").await], [302, 422]);
    }
    assert_eq!((dependency.seen().len(), gateway.unresolved().await.len()), (4, 0));
}

#[tokio::test]
async fn a_key_follows_a_redirect_that_changes_only_the_scheme_or_the_host() {
    let dependency = counting();
    let gateway = fronting(&dependency, DEDUPE).await;
    let redirect = |to| Fault::Answer(Reply::new(307).with_header("location", to));
    dependency.inject([redirect("https://shop/a"), redirect("https://www.shop/a")]);
    for _ in 0..2 {
        for (scheme, host, expected) in
            [("http", "shop", 307), ("https", "shop", 307), ("https", "www.shop", 200)]
        {
            let headers = [("x-forwarded-proto", scheme), ("host", host)];
            assert_eq!(gateway.post("/a", "k", &headers).await.status(), expected);
        }
    }
    assert_eq!(dependency.seen().len(), 3);
}

#[tokio::test]
async fn a_key_is_not_forwarded_while_its_previous_tenant_cannot_be_looked_up() {
    let folder = tempfile::tempdir().unwrap();
    let url = format!("sqlite://{}", folder.path().join("r.db").display());
    let tenants = "dedupe.tenant_header = 'x-account'\ndedupe.previous_tenant_header = []";
    let dependency = counting();
    let gateway = fronting(&dependency, &format!("dedupe.store = '{url}'\n{tenants}")).await;
    let post = async || gateway.post("/", "k", &[("x-account", "7")]).await;
    assert_eq!(post().await.body(), "1");
    let pool = sqlx::SqlitePool::connect(&url).await.unwrap();
    let run = async |sql: &'static str| sqlx::raw_sql(sql).execute(&pool).await.unwrap();
    run("ALTER TABLE steady_records RENAME TO away").await;
    let refused = post().await;
    assert_eq!((verdict(&refused).0, verdict(&refused).1), (503, "unknown"));
    assert!(refused.body().contains("cannot be read;"), "{refused:?}");
    run("ALTER TABLE away RENAME TO steady_records").await;
    assert_eq!((&**post().await.body(), dependency.seen().len()), ("1", 1));
}

#[tokio::test]
async fn each_route_requires_takes_or_ignores_keys() {
    let dependency = counting();
    let routes =
        "dedupe.route = { '/v1/' = 'required', '/v1/chat' = 'ignored', '/v1/notes/' = 'optional' }";
    let gateway = fronting(&dependency, &format!("{DEDUPE}{routes}")).await;
    for (path, unkeyed, is_deduped) in [
        ("/", 200, true),
        ("/v1/pay", 400, true),
        ("/v1/chat", 200, false),
        ("/v1/chat/", 200, false),
        ("/v1/notes/1", 200, true),
    ] {
        assert_eq!(gateway.call("POST", path).await.status(), unkeyed, "{path}");
        let (first, second) =
            (gateway.post(path, path, &[]).await, gateway.post(path, path, &[]).await);
        assert_eq!(first.body() == second.body(), is_deduped, "{path}");
    }
    assert_eq!(gateway.call("POST", "/%761/pay").await.status(), 400);
}

#[tokio::test]
async fn a_service_that_honours_keys_settles_a_resend_and_no_other_is_sent_one() {
    let dependency = counting();
    let window = |time| {
        format!("{DEDUPE}max_attempts = 1\ndedupe_window = '{time}'\nroute.'/plain'.keyed = false")
    };
    let gateway = fronting(&dependency, &window("24h")).await;
    let (alice, bob) = ([("authorization", "alice")], [("authorization", "bob")]);
    dependency.inject([Fault::DropReply, Fault::status(503)]);
    for status in [502, 503] {
        let response = gateway.post("/", "k", &alice).await;
        assert_eq!((verdict(&response).0, verdict(&response).1), (status, "unknown"));
        assert_eq!(gateway.unresolved().await.len(), 1);
    }
    assert_eq!(gateway.post("/", "k", &bob).await.status(), 422);
    for _ in 0..2 {
        assert_eq!(gateway.post("/", "k", &alice).await.body(), "2");
    }
    assert_eq!((dependency.seen().len(), gateway.unresolved().await.len()), (3, 0));

    // A resend may take all of `work_limit`, by when a short window would be over.
    for (gateway, path) in [(gateway, "/plain"), (fronting(&dependency, &window("30s")).await, "/")]
    {
        let before = dependency.seen().len();
        dependency.inject([Fault::DropReply]);
        for _ in 0..2 {
            assert_eq!(verdict(&gateway.post(path, "other", &alice).await).1, "unknown");
        }
        assert_eq!(dependency.seen().len() - before, 1);
    }
}

#[tokio::test]
async fn the_list_says_what_each_request_was_and_many_are_resolved_at_once() {
    let dependency = counting();
    let gateway = fronting(&dependency, &dedupe("sqlite://r.db")).await;
    let started = humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string();
    dependency.inject([Fault::DropReply, Fault::status(500)]);
    for key in ["502", "500"] {
        post(&gateway, "a", key).await;
    }
    let listed = gateway.unresolved().await;
    for entry in &listed {
        assert_eq!(
            [&entry["method"], &entry["status"].to_string().into()],
            ["POST", entry["key"].as_str().unwrap()]
        );
        assert!(entry["time"].as_str().unwrap() >= &*started, "{entry}");
    }
    let ids = [&listed[0]["id"], &"none".into(), &listed[1]["id"]];
    let answer = gateway.resolve(serde_json::json!({ "ids": ids, "outcome": "not-applied" })).await;
    assert_eq!((answer.status().as_u16(), &json(&answer)["changed"]), (409, &2.into()));
    assert_eq!(json(&answer)["unchanged"][0]["id"], "none");
    assert_eq!(
        (gateway.unresolved().await.len(), verdict(&post(&gateway, "a", "500").await).0),
        (0, 200)
    );
}
