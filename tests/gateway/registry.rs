//! Budgets across reloads, and for each authority.

use std::{collections::BTreeMap, convert::Infallible, fs, time::Duration};

use http::{Request, Response};
use serde_json::{Value, json};
use tower::{Layer, ServiceExt, service_fn};
use tower_steady::{
    Context, OutcomeExt, Registry, Stack, Verdict,
    budget::Health,
    http::{Body, Classifier},
    settings::{Dependency, Settings},
};

fn dependencies(tables: Value) -> BTreeMap<String, Dependency> {
    serde_json::from_value(tables).unwrap()
}

/// Makes one call that gets `status`, and gives its attempts.
async fn call(stack: &Stack, status: u16) -> u32 {
    let transport = service_fn(move |_: Request<Body>| async move {
        Ok::<_, Infallible>(Response::builder().status(status).body(String::new()).unwrap())
    });
    stack.layer(transport).oneshot(Request::new(Body::empty())).await.report().attempts
}

fn host(registry: &Registry, host: &str) -> Stack {
    registry.stack_for("a", &host.parse().unwrap()).unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_reload_keeps_health_and_counts_and_changes_the_rest() {
    let registry = Registry::new();
    registry.load(&dependencies(json!({ "a": { "max_attempts": 1 }, "gone": {} }))).unwrap();
    for _ in 0..8 {
        call(&registry.stack("a").unwrap(), 503).await;
    }
    registry.dial().limit_ratio(0.4).unwrap();
    let tables = json!({ "a": { "budget": { "ratio": 0.3 } }, "b": { "max_attempts": 2, "budget": { "ratio": 1 } } });
    registry.load(&dependencies(tables)).unwrap();

    assert_eq!(registry.names(), ["a", "b"]);
    let [a, b] = ["a", "b"].map(|name| registry.stack(name).unwrap());
    let (kept, new) = (a.budget().snapshot(), b.budget().snapshot());
    assert_eq!((kept.health, kept.calls, kept.ratio), (Health::Down, 8, 0.3));
    assert_eq!((new.health, new.calls, new.ratio), (Health::Healthy, 0, 0.4));
    assert_eq!(call(&b, 503).await, 2);
}

#[tokio::test(start_paused = true)]
async fn a_refused_reload_changes_nothing() {
    let registry = Registry::new();
    registry.load(&dependencies(json!({ "a": {} }))).unwrap();
    let tables = json!({ "a": { "max_attempts": 1, "budget": { "ratio": 0.9 } }, "b": { "max_attempts": 0 } });
    assert_eq!(
        registry.load(&dependencies(tables)).unwrap_err().field(),
        "dependency.b.max_attempts"
    );

    let stack = registry.stack("a").unwrap();
    assert_eq!((call(&stack, 503).await, stack.budget().snapshot().ratio), (3, 0.2));
    assert_eq!(registry.names(), ["a"]);
}

#[tokio::test(start_paused = true)]
async fn code_adds_what_no_file_can_hold() {
    let transient = Classifier::new(|_| Some(Verdict::unknown().transient()));
    let registry = Registry::adjusting(move |_, policy| policy.classifier(transient.clone()));
    registry.load(&dependencies(json!({ "a": { "max_attempts": 2 } }))).unwrap();
    assert_eq!(call(&registry.stack("a").unwrap(), 500).await, 2);
}

#[tokio::test(start_paused = true)]
async fn each_authority_has_its_own_budget_under_the_dependencys_settings_and_dial() {
    let registry = Registry::new();
    registry.load(&dependencies(json!({ "a": {} }))).unwrap();
    call(&host(&registry, "one.test"), 200).await;
    registry.load(&dependencies(json!({ "a": { "budget": { "ratio": 0.5 } } }))).unwrap();
    registry.stack("a").unwrap().budget().dial().switch_off();

    for (name, calls) in [("ONE.test", 1), ("one.test:81", 0), ("two.test", 0)] {
        let now = host(&registry, name).budget().snapshot();
        assert_eq!((now.calls, now.ratio, now.switched_off), (calls, 0.5, true), "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn authorities_past_the_limit_share_a_budget_until_others_go_idle() {
    let registry = Registry::new();
    registry.load(&dependencies(json!({ "a": {} }))).unwrap();
    let (shared, busy) = (registry.stack("a").unwrap(), host(&registry, "busy.test"));
    for number in 1..1_030 {
        call(&host(&registry, &format!("{number}.test")), 200).await;
    }
    assert_eq!(shared.budget().totals().calls, 6);

    tokio::time::advance(Duration::from_secs(61)).await;
    call(&busy, 200).await;
    call(&host(&registry, "late.test"), 200).await;
    assert_eq!(shared.budget().totals().calls, 6);
    assert_eq!(host(&registry, "busy.test").budget().totals().calls, 1);
}

#[tokio::test(start_paused = true)]
async fn a_service_config_is_found_beside_the_file_and_read_again_on_a_reload() {
    let (folder, registry) = (tempfile::tempdir().unwrap(), Registry::new());
    let file = folder.path().join("app.toml");
    let text = "[dependency.a]\nservice_config = 'a.json'\nbudget.reserve = 50\n\
                route.'/a.B/Get'.safety = 'read'\nroute.'/a.B/Put'.max_attempts = 2";
    fs::write(&file, text).unwrap();
    let unavailable = service_fn(async |_: Request<Body>| {
        Ok::<_, Infallible>(tonic::Status::unavailable("").into_http::<String>())
    });
    for (attempts, ratio) in [(4, 0.5), (1, 0.25)] {
        let policy = json!({ "maxAttempts": attempts, "retryableStatusCodes": [14] });
        let config = json!({
            "methodConfig": [{ "name": [{ "service": "a.B" }], "retryPolicy": policy }],
            "retryThrottling": { "maxTokens": 2, "tokenRatio": ratio },
        });
        fs::write(folder.path().join("a.json"), config.to_string()).unwrap();
        registry.load(&<Settings>::load(&file).unwrap().dependencies).unwrap();

        let stack = registry.stack("a").unwrap();
        for budget in [stack.budget(), host(&registry, "one.test").budget()] {
            assert_eq!(budget.snapshot().ratio, ratio);
        }
        for (path, expected) in [("/a.B/Get", attempts), ("/a.B/Put", 2)] {
            let request = Request::post(path).header("content-type", "application/grpc");
            let call = stack.layer(unavailable).oneshot(request.body(Body::empty()).unwrap());
            assert_eq!(call.await.report().attempts, expected, "{path}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn each_host_gets_the_same_child_key_whatever_the_order_of_a_rerun() {
    let registry = Registry::new();
    registry.load(&dependencies(json!({ "a": { "dedupe_window": "1h" } }))).unwrap();
    let echo = service_fn(async |request: Request<Body>| {
        Response::builder().header("key", &request.headers()["idempotency-key"]).body(String::new())
    });
    let run = async |hosts: [&'static str; 2]| {
        let mut keys = BTreeMap::new();
        for name in hosts {
            let hook = Request::post(format!("http://{name}/hook")).body(Body::empty()).unwrap();
            let response = host(&registry, name).layer(echo).oneshot(hook).await.unwrap();
            keys.insert(name, response.headers()["key"].to_str().unwrap().to_owned());
        }
        keys
    };
    let handler = || Context::detached().with_keys(b"tenant", &"op-1".parse().unwrap());
    let first = handler().scope(run(["x.test", "y.test"])).await;

    assert_eq!(handler().scope(run(["y.test", "x.test"])).await, first);
    assert_ne!(first["x.test"], first["y.test"]);
}
