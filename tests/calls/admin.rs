//! The admin service, and the gauges of what is unresolved.

use axum::{Router, body::Body};
use http::Request;
use metrics_exporter_prometheus::PrometheusBuilder;
use serde_json::{Value, json};
use tower_steady::{
    Budget, IdempotencyKey,
    admin::Admin,
    dedupe::{Dedupe, MemoryStore},
    once::{Reason, RunOnce, Task},
};

use crate::{
    bank::*,
    databases::{Database, on_each_database},
    support::*,
};

on_each_database! {
    an_operation_is_found_by_any_key_or_id_and_resolved,
    an_abandoned_operation_is_not_rerun_while_it_is_undone,
}

/// Asks `admin` as it is mounted in a router.
async fn call(admin: &Admin, method: &str, path: &str, body: impl ToString) -> (u16, Value) {
    let request = Request::builder().method(method).uri(format!("/admin{path}"));
    let request = request.header("content-type", "application/json; charset=utf-8");
    let app = Router::new().nest_service("/admin", admin.clone());
    let reply = send(&app, request.body(Body::from(body.to_string())).unwrap()).await;
    (reply.status, reply.json())
}

async fn listed(admin: &Admin, query: &str) -> Vec<Value> {
    let (status, mut document) = call(admin, "GET", &format!("/unresolved?{query}"), "").await;
    assert_eq!(status, 200, "{document}");
    serde_json::from_value(document["unresolved"].take()).unwrap()
}

fn failing_shop<C: Send + 'static>(dedupe: Dedupe<C>, bank: &Bank) -> (Shop<C>, Admin) {
    let shop = Shop::new(dedupe, bank, async |run| {
        run.bank.post("/hooks/T0/a-secret-of-some-length?token=t", "card 4242").await.unwrap();
        run.answer(503).await
    });
    let admin = Admin::new().source(shop.layer.clone());
    (shop, admin)
}

async fn an_operation_is_found_by_any_key_or_id_and_resolved<D: Database>(database: D) {
    let bank = Bank::new();
    let (shop, admin) = failing_shop(database.instance().await, &bank);
    for key in ["a&b c", "other"] {
        shop.order_with(key).await;
    }
    let child = IdempotencyKey::new(&bank.keys()[0]).unwrap();
    let own = IdempotencyKey::new("a&b c").unwrap().operation_id();
    let queries = [
        "key=a%26b+c".into(),
        format!("key={}", child.as_str()),
        format!("operation_id={own}"),
        format!("namespace=requests&operation_id={}", child.operation_id()),
    ];
    for query in &queries {
        let [found] = &listed(&admin, query).await[..] else { panic!("one for {query}") };
        assert_eq!((&found["scope"], &found["key"]), (&json!("acme"), &json!("a&b c")));
        let (key, id) = (child.as_str(), child.operation_id().to_string());
        let sent = json!({
            "call": 0, "dependency": "bank", "step": "POST /hooks/T0/*", "outcome": "succeeded",
            "key": key, "operation_id": id,
        });
        assert_eq!(found["calls"], json!([sent]));
    }
    assert_eq!(call(&admin, "GET", "/unresolved?limit=1", "").await.1["more"], true);

    let id = listed(&admin, &queries[0]).await[0]["id"].take();
    let found = json!({ "id": id, "outcome": "succeeded", "result": { "order": 7 } });
    assert_eq!(call(&admin, "POST", "/resolve", &found).await.0, 200);
    assert_eq!(call(&admin, "POST", "/resolve", &found).await.0, 409);
    assert_eq!(send(&shop.app, post("a&b c")).await.json(), json!({ "order": 7 }));
    assert_eq!(listed(&admin, "").await.len(), 1);
}

async fn an_abandoned_operation_is_not_rerun_while_it_is_undone<D: Database>(database: D) {
    let (shop, admin) = failing_shop(database.instance().await, &Bank::new());
    shop.order().await;
    let id = listed(&admin, "").await[0]["id"].take();
    assert_eq!(call(&admin, "POST", "/abandon", json!({ "id": id })).await.0, 200);
    assert_eq!((&*shop.order().await, shop.runs.count()), ("500 unknown", 1));
    assert_eq!(listed(&admin, "").await[0]["calls"].as_array().unwrap().len(), 1);

    let refunded = json!({ "id": id, "outcome": "refused" });
    assert_eq!(call(&admin, "POST", "/resolve", refunded).await.0, 200);
    assert_eq!((&*shop.order().await, &*shop.state().await), ("410", "refused"));
    assert!(listed(&admin, "").await.is_empty());
}

#[tokio::test]
async fn a_task_that_is_found_not_to_have_applied_runs_again() {
    let tasks = RunOnce::new(Dedupe::leased(MemoryStore::new()), "mail", secs(60)).unwrap();
    let (admin, task) =
        (Admin::new().source(tasks.clone()), Task::new([0xff], "m".parse().unwrap()));
    let failed = tasks.run::<(), _>(&task, async |_| Err("lost".into())).await.into_result();
    assert!(matches!(failed, Err(Reason::Unknown(_))));

    let id = listed(&admin, "namespace=once/mail").await[0]["id"].take();
    let found = json!({ "id": id, "outcome": "not-applied" });
    assert_eq!(call(&admin, "POST", "/resolve", found).await.0, 200);
    assert_eq!(tasks.run(&task, async |_| Ok(2)).await.into_result().unwrap(), 2);
}

#[tokio::test]
async fn an_operators_slip_changes_nothing() {
    let (database, bank) = (crate::databases::Sqlite::new().await, Bank::new());
    let (shop, admin) = failing_shop(database.instance().await, &bank);
    shop.order().await;
    let id = listed(&admin, "").await[0]["id"].take();
    for (found, status, words) in [
        (json!({ "id": id, "calls": 0, "outcome": "succeeded" }), 400, "`calls` is none of"),
        (json!({ "id": id, "outcome": "not-applied" }), 409, "undone"),
        (json!({ "id": id, "outcome": "not-applied", "undone": true }), 409, "that call alone"),
        (json!({ "id": id, "call": 0, "outcome": "not-applied" }), 409, "undone"),
        (
            json!({ "id": id, "call": 0, "outcome": "not-applied", "undone": true }),
            200,
            "will go on",
        ),
    ] {
        assert_eq!(shop.unresolved().await[0].calls.len(), 1);
        let (answered, answer) = call(&admin, "POST", "/resolve", found).await;
        assert!(answered == status && answer.to_string().contains(words), "{answer}");
    }
}

#[tokio::test]
async fn the_dial_is_turned_and_reset() {
    let (bank, mail) = (Budget::default(), Budget::default());
    let admin = Admin::new().dial("the bank", &bank).dial("mail", &mail);
    assert_eq!(
        call(&admin, "PUT", "/dial/the%20bank", "0.05\n").await.1["the bank"]["ratio"],
        0.05
    );
    assert_eq!((bank.snapshot().ratio, mail.snapshot().ratio), (0.05, 0.2));
    call(&admin, "PUT", "/dial", "off").await;
    assert!(bank.snapshot().switched_off && mail.snapshot().switched_off);
    // The stricter dial wins.
    call(&admin, "PUT", "/dial/the%20bank", "0.1").await;
    call(&admin, "DELETE", "/dial/mail", "").await;
    assert!(bank.snapshot().switched_off && mail.snapshot().switched_off);
    call(&admin, "DELETE", "/dial", "").await;
    assert_eq!((bank.snapshot().ratio, bank.snapshot().switched_off), (0.1, false));
}

#[tokio::test]
async fn a_bad_request_is_told_its_fault() {
    let admin = Admin::new().source(in_memory()).dial("bank", &Budget::default());
    let large = " ".repeat(2 << 20);
    for (method, path, body, status, words) in [
        ("GET", "/unresolved?limit=0", "", 400, "`limit`"),
        ("GET", "/unresolved?keys=a", "", 400, "the parameters are"),
        ("GET", "/unresolved?namespace=a", "", 404, "namespace"),
        ("POST", "/resolve", "[", 400, "not JSON"),
        ("POST", "/resolve", "[]", 400, "`id`"),
        ("POST", "/resolve", r#"{"id":"61ff6bff"}"#, 400, "`outcome`"),
        ("POST", "/abandon", r#"{"id":"61ff6bff"}"#, 404, "namespace"),
        ("POST", "/resolve", &large, 400, "1 MiB"),
        ("PUT", "/dial/bank", "NaN", 400, "ratio"),
        ("PUT", "/dial/mail", "off", 404, "no dial"),
        ("GET", "/", "", 404, "the routes are"),
    ] {
        let (got, document) = call(&admin, method, path, body).await;
        assert!(got == status && document["error"].as_str().unwrap().contains(words), "{document}");
    }
    let form = Request::post("/resolve").body(Body::from("{}")).unwrap();
    assert_eq!(send(&admin, form).await.status, 415);
}

#[tokio::test(start_paused = true)]
async fn gauges_show_what_is_unresolved_on_a_replica_with_no_traffic() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let shows = |name: &str, value: u32| {
        let line = format!("{name}{{dependency=\"self\",layer=\"requests\"}} {value}\n");
        let text = recorder.handle().render();
        assert!(text.contains(&line), "{line} is not in {text}");
    };
    let store = MemoryStore::new();
    failing_shop(Dedupe::leased(store.clone()), &Bank::new()).0.order().await;

    let (_restarted, admin) = failing_shop(Dedupe::leased(store), &Bank::new());
    tokio::time::sleep(secs(61)).await;
    shows("steady_unresolved", 1);
    shows("steady_unresolved_age_seconds", 60);

    let id = listed(&admin, "").await[0]["id"].take();
    call(&admin, "POST", "/resolve", json!({ "id": id, "outcome": "refused" })).await;
    tokio::time::sleep(secs(30)).await;
    shows("steady_unresolved", 0);
}
