//! The gateway's file, and its signals.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{task::JoinSet, time::timeout};
use tower_steady_test::Fault;

use crate::support::*;

const SAMPLE: &str = include_str!("../../crates/gateway/gateway.toml");
const STORE: &str = "dedupe.store = \"sqlite://records.db\"";

#[tokio::test]
async fn the_file_means_the_same_however_it_was_saved() {
    let clean = check(SAMPLE).await.unwrap();
    assert!(clean.contains("deadline = \"5s\"") && clean.contains("ratio = 0.2"), "{clean}");
    for text in [
        SAMPLE.replace('\n', "\r\n"),
        format!("\u{feff}{SAMPLE}"),
        format!("\u{feff}# café\r\n\r\n{}", SAMPLE.replace(" = ", "\t=").trim_end()),
        SAMPLE.replace('"', "'"),
        SAMPLE.replace("dedupe.store", "[dependency.payments.dedupe]\nstore"),
        clean.clone(),
    ] {
        assert_eq!(check(&text).await.as_ref(), Ok(&clean), "{text}");
    }
    for (written, read) in [
        ("5 s", "5s"),
        ("5 seconds", "5s"),
        ("1m 30s", "1m 30s"),
        ("90s", "1m 30s"),
        ("1.5s", "1s 500ms"),
    ] {
        let parsed = check(&SAMPLE.replace("5s", written)).await.unwrap();
        assert_eq!(parsed, clean.replace("5s", read));
    }
}

#[tokio::test]
async fn the_gateways_own_fields_are_checked_with_their_lines() {
    let url = "http://127.0.0.1:7001";
    let twin = format!("{STORE}\n[dependency.twin]\nurl = \"{url}\"\nprefix = \"/\"");
    for (from, to, complaint) in [
        ("listen", "listen_on", ":1: listen_on: unknown field, expected one of `listen`"),
        ("listen", "# listen", "gateway.toml: missing field `listen`"),
        (":8080", "", ":1: listen: invalid socket address"),
        ("url", "# url", ":4: dependency.payments.url: is missing"),
        (
            "prefix",
            "urls = ['http://a']\nprefix",
            ":5: dependency.payments.url: cannot be set beside",
        ),
        (url, "127.0.0.1:7001", ":5: dependency.payments.url: `url` must be a scheme and a host"),
        (":7001", ":7001/v1?k=hunter2", ":5: dependency.payments.url: `url` must have no path"),
        (":7001", ":70010", ":5: dependency.payments.url: "),
        ("http://", "http://me:hunter2@", "must not hold a user name or password"),
        (
            "deadline",
            "ca_file = 'ca.pem'\ndeadline",
            ":7: dependency.payments.ca_file: needs an https",
        ),
        ("deadline", "keep_host = true\nhttp2 = true\ndeadline", "keep_host: works only over"),
        (
            "admin",
            "caller_timeout = 30\nadmin",
            ":2: caller_timeout: must be a duration with its unit",
        ),
        ("admin", "max_timeout = '0s'\nadmin", ":2: max_timeout: must be above zero"),
        (
            "admin",
            "trusted_proxies = ['10.0.0/8']\nadmin",
            ":2: trusted_proxies: \"10.0.0/8\" is not",
        ),
        (
            "admin",
            "admin_token = '${TEST_UNSET}'\nadmin",
            ":2: admin_token: the environment variable TEST_UNSET",
        ),
        ("admin", "admin_token = '${hunter2'\nadmin", ":2: admin_token: `${` must be followed"),
        (
            "sqlite://",
            "mysql://me:hunter2@",
            ":13: dependency.payments.dedupe.store: must start with",
        ),
        (
            "sqlite://",
            "postgres://me:hunter2@db:port/",
            "dedupe.store: error with configuration: invalid port",
        ),
        ("records.db", "absent/records.db", "dedupe.store: there is no folder"),
        ("records.db", ":memory:", "dedupe.store: must be a file's path"),
        (STORE, "dedupe.lease = '5s'", "dependency.payments.dedupe: missing field `store`"),
        (
            "dedupe.store",
            "dedupe.lease = '1ms'\ndedupe.store",
            ":13: dependency.payments.dedupe.lease",
        ),
        ("\"/\"", "\"/v1/*\"", ":6: dependency.payments.prefix: must be a path"),
        (STORE, &twin, ":16: dependency.twin.prefix: is also the prefix of `payments`"),
    ] {
        let said = check(&SAMPLE.replacen(from, to, 1)).await.unwrap_err();
        assert!(said.contains(complaint) && !said.contains("hunter2"), "{said}");
    }
}

#[tokio::test]
async fn a_bad_line_is_named() {
    let (top, table) = (true, false);
    for (place, line, complaint) in [
        (top, "drain_delay = 5", "must be a duration with its unit"),
        (top, "drain_timeout = '0s'", "must be above zero"),
        (top, "metrics_token = 'hunter2'", "needs an `admin_token`"),
        (table, "host = 'https://api.example.com'", "with no scheme, port or wildcard"),
        (table, "host = ['a', 'b:8080']", "with no scheme, port or wildcard"),
        (table, "host = '*.example.com'", "with no scheme, port or wildcard"),
        (table, "host = 'a, b'", "must be a name"),
        (table, "host = 5", "a name in quotes, or a list"),
        (table, "strip_prefix = '/v1'", "expected a boolean"),
        (table, "pool_idle_timeout = '5'", "must be a duration with its unit"),
        (table, "tls = { certificate = 'a.pem', key = 'b.pem' }", "needs an https://"),
        (table, "dedupe.tenant_header = 'authorization.'", "must be a header's name"),
        (table, "dedupe.tenant_header = ['a', 'Authorization:']", "must be a header's name"),
        (table, "dedupe.previous_tenant_header = 'a, b'", "must be a header's name, or a list"),
        (table, "dedupe.ignored_headers = 'Authorization'", "needs a `tenant_header`"),
        (table, "dedupe.route = { '/v1/*' = 'ignored' }", "with no wildcard"),
        (table, "dedupe.route.'/v1' = 'off'", "expected one of `required`"),
    ] {
        let (file, number) = if place == top {
            (format!("{line}\n{SAMPLE}"), 1)
        } else {
            (format!("{SAMPLE}{line}"), 14)
        };
        let said = check(&file).await.unwrap_err();
        let field = line.split([' ', '\'']).next().unwrap().trim_end_matches('.');
        let is_named = [&format!("gateway.toml:{number}: "), field, complaint]
            .iter()
            .all(|it| said.contains(it));
        assert!(is_named && !said.contains("hunter2"), "{line}: {said}");
    }
}

#[tokio::test]
async fn the_sample_never_repeats_a_post_to_a_service_that_ignores_keys() {
    let dependency = answering("ok", std::iter::repeat(Fault::DropReply));
    let sample = SAMPLE.replace(":8080", ":0").replace(":9090", ":0");
    let gateway =
        Gateway::from_file(&sample.replace("http://127.0.0.1:7001", &dependency.url(""))).await;
    assert_eq!(verdict(&gateway.call("POST", "/").await), (502, "unknown", "false"));
    for _ in 0..2 {
        let head = gateway.request("POST", "/").header("authorization", "a");
        let response = gateway.send(head.header("idempotency-key", "k"), "x").await;
        assert_eq!(verdict(&response), (502, "unknown", "false"));
    }
    assert_eq!(dependency.seen().len(), 2);
}

#[tokio::test]
async fn reloads_under_load_fail_no_request() {
    // Each is slow enough for every reload to find requests under way, and allows them no retry.
    let slow = || std::iter::repeat(Fault::StallReply(Duration::from_millis(5)));
    let dependencies = [answering("blue", slow()), answering("green", slow())];
    let file = |turn: usize| {
        let settings = format!("max_attempts = 1\ndeadline = \"{}s\"", 30 + turn);
        ADDRESSES.to_owned() + &table("api", "/", dependencies[turn % 2].url(""), &settings)
    };
    let mut gateway = Gateway::from_file(&file(0)).await;

    let (done, mut callers) = (Arc::new(AtomicBool::new(false)), JoinSet::new());
    for caller in 0..16 {
        let (done, url) = (done.clone(), format!("http://{}/", gateway.address));
        callers.spawn(async move {
            let (client, mut answers) = (client(caller % 2 == 0), Vec::new());
            while !done.load(Relaxed) {
                let request = http::Request::post(&url).body("x".into()).unwrap();
                answers.push(collect(client.request(request).await.unwrap()).await.into_body());
            }
            answers
        });
    }
    for turn in 1..=20 {
        assert!(gateway.reload(&file(turn)).await.contains("reloaded"));
        let current = &dependencies[turn % 2];
        timeout(PATIENCE, current.wait_for(current.seen().len() + 32)).await.unwrap();
    }
    done.store(true, Relaxed);
    let answers = callers.join_all().await.concat();
    let succeeded = r#"steady_calls_total{dependency="api",outcome="succeeded"}"#;
    assert_eq!(gateway.metric(succeeded).await, answers.len() as u64);
    assert_eq!(BTreeSet::from_iter(answers), ["blue", "green"].map(String::from).into());
}

#[tokio::test]
async fn a_bad_file_is_reported_and_the_old_settings_stay() {
    let (old, new) = (answering("old", []), answering("new", []));
    let mut gateway = fronting(&old, "").await;
    let good = ADDRESSES.to_owned() + &table("api", "/", new.url(""), "budget.ratio = 0.5");
    for (text, complaint) in [
        (
            good.clone() + &table("b", "/b", new.url(""), "max_attempts = 0"),
            ":10: dependency.b.max",
        ),
        (good.replacen(":0", ":1", 1), ":1: listen: can only be changed by a restart"),
        (good.clone() + &dedupe("sqlite://gateway.toml"), "dedupe.store: cannot be opened"),
        (
            format!("tls = {{ certificate = 'a.pem', key = 'b.pem' }}\n{good}"),
            "a.pem: No such file",
        ),
        (ADDRESSES.into(), "there is no `[dependency.NAME]` table"),
    ] {
        let said = gateway.reload(&text).await;
        assert!(said.contains("keeping the old settings") && said.contains(complaint), "{said}");
        assert_eq!(gateway.call("GET", "/").await.body(), "old");
        assert_eq!(json(&gateway.ask_admin("GET", "/dial", "").await)["api"]["ratio"], 0.2);
    }
    assert_eq!(gateway.metric(r#"steady_gateway_reloads_total{result="failed"}"#).await, 5);
    assert_eq!(gateway.metric("steady_gateway_last_reload_failed").await, 1);
    gateway.reload(&good).await;
    assert_eq!(gateway.metric("steady_gateway_last_reload_failed").await, 0);
    assert_eq!(gateway.call("GET", "/").await.body(), "new");
}

#[tokio::test]
async fn sigterm_lets_a_request_under_way_finish() {
    let dependency = answering("ok", [Fault::StallReply(Duration::from_millis(500))]);
    let mut gateway =
        Gateway::start(&format!("drain_delay = '0s'\n{}", table("a", "/", dependency.url(""), "")))
            .await;
    let (response, ()) = tokio::join!(gateway.call("POST", "/"), async {
        dependency.wait_for(1).await;
        gateway.signal("TERM").await;
    });
    assert_eq!(response.body(), "ok");
    assert!(timeout(PATIENCE, gateway.process.wait()).await.unwrap().unwrap().success());
}

#[tokio::test]
async fn health_fails_while_new_callers_are_still_served() {
    let dependency = answering("ok", []);
    let mut gateway =
        Gateway::start(&format!("drain_delay = '1h'\n{}", table("a", "/", dependency.url(""), "")))
            .await;
    gateway.signal("TERM").await;
    while gateway.ask_admin("GET", "/health", "").await.status() != 503 {}
    let response = gateway.call("POST", "/").await;
    assert_eq!((&**response.body(), header(&response, "connection")), ("ok", "close"));
    gateway.stop().await;
}

#[tokio::test]
async fn a_keyed_request_outlasts_a_shutdown_unless_the_drain_timeout_is_shorter() {
    for (setting, stall, is_answered) in
        [("", long_wait(), true), ("drain_timeout = '1s'", PATIENCE, false)]
    {
        let dependency = answering("ok", [Fault::StallReply(stall)]);
        let mut gateway = Gateway::start(&format!(
            "{setting}\n{}",
            table("a", "/", dependency.url(""), &dedupe("sqlite://r.db"))
        ))
        .await;
        let head = gateway
            .request("POST", "/")
            .header("idempotency-key", "k")
            .header("authorization", "a");
        let response = tokio::spawn(gateway.client.request(head.body("x".into()).unwrap()));
        dependency.wait_for(1).await;
        assert_eq!(gateway.stop().await.contains("still under way"), !is_answered);
        assert_eq!(response.await.unwrap().is_ok_and(|it| it.status() == 200), is_answered);
    }
}
