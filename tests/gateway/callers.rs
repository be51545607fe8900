//! A recorded reply goes only to the caller whose request it answered, and no write doubles.

use futures_util::future::join_all;
use tower_steady::{
    IdempotencyKey,
    dedupe::{Dedupe, Ending, Fingerprint, Finished, Intent, RecordId},
    store::SqliteStore,
};
use tower_steady_test::Fault;

use crate::support::*;

const ALICE: (&str, &str) = ("authorization", "Bearer alice");
const REFRESHED: (&str, &str) = ("authorization", "Bearer alice again");

#[tokio::test]
async fn another_account_or_host_is_refused_with_the_header_that_differs() {
    let dependency = counting();
    let gateway = fronting(&dependency, &(dedupe("sqlite://r.db") + "keep_host = true")).await;
    let names = [
        "stripe-account",
        "openai-project",
        "x-tenant-id",
        "x_api_key",
        "x-auth-request-user",
        "x-forwarded-host",
        "x-forwarded-email",
        "cf-access-jwt-assertion",
        "x-agent-token",
        "x-agent-id",
        "x-arr-clientcert",
        "l5d-client-id",
        // The gateway has never heard of these.
        "x-seller",
        "dropbox-api-select-admin",
        "cookie",
        "host",
    ];
    for name in names {
        let first = gateway.post("/", name, &[ALICE, (name, "a")]).await;
        for other in [&[ALICE, (name, "b")][..], &[ALICE]] {
            let response = gateway.post("/", name, other).await;
            assert_eq!((verdict(&response).0, verdict(&response).1), (422, "unknown"), "{name}");
            assert!(response.body().contains(&format!("`{name}`")), "{response:?}");
        }
        let again = gateway.post("/", name, &[(name, "a"), ALICE]).await;
        assert_eq!((again.body(), header(&again, "steady-request")), (first.body(), ""));
    }
    assert_eq!(dependency.seen().len(), names.len());
}

#[tokio::test]
async fn headers_that_describe_an_attempt_do_not_cost_a_retry_its_reply() {
    let dependency = counting();
    let gateway = fronting(&dependency, DEDUPE).await;
    let names = [
        "x-request-id",
        "traceparent",
        "x-cloud-trace-context",
        "x-stainless-retry-count",
        "user-agent",
        "x-stripe-client-telemetry",
        "x-stripe-client-user-agent",
        "x-forwarded-for",
        "request-context",
        "x-real-ip",
        "cf-ray",
        "x-amzn-trace-id",
        "x-envoy-attempt-count",
        "accept-encoding",
    ];
    for (value, host) in [("1", "10.0.0.1:80"), ("2", "[::1]:81")] {
        let headers = [&names.map(|name| (name, value))[..], &[("host", host)]].concat();
        assert_eq!(gateway.post("/", "k", &headers).await.body(), "1");
    }
}

#[tokio::test]
async fn an_unknown_header_that_differs_in_each_retry_can_be_ignored() {
    let dependency = counting();
    let gateway = fronting(&dependency, &format!("{DEDUPE}dedupe.ignored_headers = 'x-hop'")).await;
    for hop in ["1", "2"] {
        assert_eq!(gateway.post("/", "k", &[("x-hop", hop)]).await.body(), "1");
    }
}

#[tokio::test]
async fn a_record_from_before_a_header_was_ignored_replays_to_a_request_that_repeats_it() {
    let dependency = counting();
    let file = |ignored| {
        let settings = format!("{DEDUPE}dedupe.ignored_headers = {ignored}");
        ADDRESSES.to_owned() + &table("api", "/", dependency.url(""), &settings)
    };
    let mut gateway = Gateway::from_file(&file("[]")).await;
    gateway.post("/", "k", &[("x-hop", "1")]).await;
    gateway.reload(&file("'x-hop'")).await;
    assert_eq!(gateway.post("/", "k", &[("x-hop", "1")]).await.body(), "1");
    assert_eq!(gateway.post("/", "k", &[("x-hop", "2")]).await.status(), 422);
}

#[tokio::test]
async fn neither_a_refreshed_token_nor_a_missing_one_doubles_a_write_or_gets_its_reply() {
    let account = ("x-account", "7");
    for tenant in ["", "dedupe.tenant_header = 'x-account'"] {
        let dependency = counting();
        let gateway = fronting(&dependency, &format!("{DEDUPE}{tenant}")).await;
        // The others arrive while the first is running.
        dependency.inject([Fault::StallReply(tower_steady_tests::ms(300)), Fault::DropReply]);
        let callers = [&[account, ALICE][..], &[account, REFRESHED], &[account]];
        let others = async {
            dependency.wait_for(1).await;
            join_all(callers.map(|headers| gateway.post("/", "k", headers))).await
        };
        let (first, again) = tokio::join!(gateway.post("/", "k", callers[0]), others);
        assert_eq!(Vec::from_iter(again.iter().map(|it| verdict(it).0)), [200, 422, 422]);
        assert_eq!(again[0].body(), first.body());

        // So it is with a result that an operator has supplied.
        gateway.post("/", "lost", callers[0]).await;
        let id = &gateway.unresolved().await[0]["id"];
        gateway.resolve(serde_json::json!({ "id": id, "outcome": "succeeded", "result": 1 })).await;
        let again = join_all(callers.map(|headers| gateway.post("/", "lost", headers))).await;
        assert_eq!(Vec::from_iter(again.iter().map(|it| verdict(it).0)), [200, 422, 422]);
        assert_eq!(dependency.seen().len(), 2);
    }
}

#[tokio::test]
async fn behind_an_authenticating_proxy_a_refreshed_token_gets_the_reply() {
    let dependency = counting();
    let tenant = "dedupe.tenant_header = 'x-account'\ndedupe.ignored_headers = ['Authorization']";
    let gateway = fronting(&dependency, &format!("{DEDUPE}{tenant}")).await;
    for (account, token, reply) in [("7", ALICE, "1"), ("7", REFRESHED, "1"), ("8", ALICE, "2")] {
        assert_eq!(gateway.post("/", "k", &[("x-account", account), token]).await.body(), reply);
    }
}

#[tokio::test]
async fn a_tenant_of_several_headers_has_its_own_keys_in_whatever_order_they_are_listed() {
    let dependency = counting();
    let file = |names| {
        let tenant = format!("{DEDUPE}dedupe.tenant_header = {names}");
        ADDRESSES.to_owned() + &table("api", "/", dependency.url(""), &tenant)
    };
    let mut gateway = Gateway::from_file(&file("['authorization', 'stripe-account']")).await;
    let (a, b) = (("stripe-account", "a"), ("stripe-account", "b"));
    for _ in 0..2 {
        for (headers, reply) in [(&[ALICE, a][..], "1"), (&[ALICE, b], "2"), (&[ALICE], "3")] {
            assert_eq!(gateway.post("/", "k", headers).await.body(), reply);
        }
        assert_eq!(gateway.post("/", "k", &[]).await.status(), 401);
        gateway.reload(&file("['Stripe-Account', 'Authorization']")).await;
    }
}

#[tokio::test]
async fn a_record_of_version_0_2_replays_to_its_caller_even_after_the_tenant_is_changed() {
    // The id, fingerprint and data are spelt out as that version made them.
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("r.db");
    let tenant = blake3::hash(b"steady-gateway tenant 1\nBearer alice").to_hex();
    let id = RecordId::new("api", tenant.as_str(), &IdempotencyKey::new("k").unwrap());
    let mut fingerprint = Fingerprint::builder();
    let fingerprint =
        fingerprint.bytes("POST").bytes("/").bytes("").bytes("").bytes("amount=5").finish();
    let reply = async |_| Finished {
        ending: Ending::Success,
        data: b"\x01\0\0\xc8\0\0old"[..].into(),
        value: (),
    };
    let old = Dedupe::leased(SqliteStore::open(&path).await.unwrap());
    old.run(Intent::new(id, fingerprint, 10 * PATIENCE), reply).await;

    let (dependency, store) = (counting(), dedupe(&format!("sqlite://{}", path.display())));
    for (settings, is_warned) in
        [(store.clone(), true), (store.replace("tenant_", "previous_tenant_"), false)]
    {
        let mut gateway = fronting(&dependency, &settings).await;
        assert_eq!(gateway.post("/", "k", &[ALICE, ("stripe-account", "a")]).await.body(), "old");
        assert_ne!(gateway.post("/", "k", &[("authorization", "Bearer bob")]).await.body(), "old");
        assert_eq!(gateway.stop().await.contains("names a credential"), is_warned);
    }
    assert_eq!(dependency.seen().len(), 1);
}
