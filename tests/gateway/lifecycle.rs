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

#[tokio::test]
async fn the_file_means_the_same_however_it_was_saved() {
    let clean = check(SAMPLE).await.unwrap();
    assert!(clean.contains("deadline = \"5s\"") && clean.contains("ratio = 0.2"), "{clean}");
    for text in [
        SAMPLE.replace('\n', "\r\n"),
        format!("\u{feff}{SAMPLE}"),
        format!("\u{feff}# café\r\n\r\n{}", SAMPLE.replace(" = ", "\t=").trim_end()),
        SAMPLE.replace('"', "'"),
        SAMPLE
            .replace("dedupe.store", "[dependency.payments.dedupe]\nstore")
            .replace("dedupe.t", "t"),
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
    let twin = format!("\"authorization\"\n[dependency.twin]\nurl = \"{url}\"\nprefix = \"/\"");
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
        ("authorization", "authorization.", "dedupe.tenant_header: must be a header's name"),
        ("records.db", ":memory:", "dedupe.store: must be a file's path"),
        ("dedupe.tenant_header", "# ", "dependency.payments.dedupe: missing field `tenant_header`"),
        (
            "\"authorization\"",
            "'Authorization:'",
            ":14: dependency.payments.dedupe.tenant_header: must be",
        ),
        (
            "dedupe.store",
            "dedupe.lease = '1ms'\ndedupe.store",
            ":13: dependency.payments.dedupe.lease",
        ),
        ("\"/\"", "\"/v1/*\"", ":6: dependency.payments.prefix: must be a path"),
        (
            "\"authorization\"",
            &twin,
            ":17: dependency.twin.prefix: is also the prefix of `payments`",
        ),
    ] {
        let said = check(&SAMPLE.replacen(from, to, 1)).await.unwrap_err();
        assert!(said.contains(complaint) && !said.contains("hunter2"), "{said}");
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
    gateway.reload(&good).await;
    assert_eq!(gateway.call("GET", "/").await.body(), "new");
}

#[tokio::test]
async fn sigterm_lets_a_request_under_way_finish() {
    let dependency = answering("ok", [Fault::StallReply(Duration::from_millis(500))]);
    let mut gateway = fronting(&dependency, "").await;
    let (response, ()) = tokio::join!(gateway.call("POST", "/"), async {
        dependency.wait_for(1).await;
        gateway.signal("TERM").await;
    });
    assert_eq!(response.body(), "ok");
    assert!(timeout(PATIENCE, gateway.process.wait()).await.unwrap().unwrap().success());
}
