//! The library's settings format.

use std::{convert::Infallible, iter, time::Duration};

use http::{Request, Response};
use tokio::time::Instant;
use tower::{Layer, ServiceExt, service_fn};
use tower_steady::{
    Backoff, Budget, Hedge, Jitter, OutcomeExt, Policy, Stop,
    http::{Body, Route},
    settings::{Dependency, Settings},
};

fn refusal(fields: &str) -> String {
    <Settings>::parse("app.toml", &format!("[dependency.a]\n{fields}")).unwrap_err().to_string()
}

#[test]
fn every_mistake_names_its_file_line_and_field() {
    #[rustfmt::skip]
    let cases = [
        ("dedline = '5s'", "2: dependency.a.dedline", "expected one of `deadline`"),
        ("budget.ratio = 0.1\nbudget.rato = 1", "3: dependency.a.budget.rato", "unknown field"),
        ("budget = { reserve = 1, ratio = 'x' }", "2: dependency.a.budget.ratio", "invalid type"),
        ("budget = 0.2", "2: dependency.a.budget", "{ ratio = 0.2 }"),
        ("\n[dependency.a.budget]\nratio = nan", "4: dependency.a.budget.ratio", "from 0 to 1000"),
        ("deadline = 5", "2: dependency.a.deadline", "with its unit"),
        ("deadline = 5s", "2: dependency.a.deadline", "quoted"),
        ("deadline = '5'", "2: dependency.a.deadline", "unit"),
        ("deadline = '-5s'", "2: dependency.a.deadline", "not a duration"),
        ("deadline = '1,5s'", "2: dependency.a.deadline", "not a duration"),
        ("deadline = '0s'", "2: dependency.a.deadline", "above zero"),
        ("deadline = '1s'\ndeadline = '2s'", "3: deadline", "duplicate key"),
        ("dedupe_window = 'none'", "2: dependency.a.dedupe_window", "not a duration"),
        ("max_attempts = 0", "2: dependency.a.max_attempts", "at least 1"),
        ("max_attempts = -1", "2: dependency.a.max_attempts", "invalid value"),
        ("internal = 'yes'", "2: dependency.a.internal", "boolean"),
        ("key_header = 'a b'", "2: dependency.a.key_header", "header name"),
        ("replay.total = 'lots'", "2: dependency.a.replay.total", "lots"),
        ("backoff.jitter = 'some'", "2: dependency.a.backoff.jitter", "`decorrelated`"),
        ("backoff.base = '1s'\nbackoff.cap = '1ms'", "3: dependency.a.backoff.cap", "below the base"),
        ("hedge = { after = '1s', percentile = 95 }", "2: dependency.a.hedge", "either"),
        ("hedge.percentile = 0.95", "2: dependency.a.hedge", "from 50"),
        ("max_attempts = 1\nhedge.after = '1s'", "3: dependency.a.hedge", "at least 2"),
        ("dedupe_window = '1s'\ndeadline = '2s'", "3: dependency.a.deadline", "longer than"),
        ("deadline = '1s'\nattempt_timeout = '2s'", "3: dependency.a.attempt_timeout", "longer than"),
        ("route.'/x'.internal = true", "2: dependency.a.route.\"/x\".internal", "unknown field"),
        ("[dependency.a.route.'/x']\nkeyed = true", "3: dependency.a.route.\"/x\".keyed", "dedupe_window"),
        ("dedupe_window = '1s'\nroute.'/x'.deadline = '2s'", "3: dependency.a.route.\"/x\".deadline", "longer than"),
        ("[dependency.a.route.'/x/*']", "2: dependency.a.route.\"/x/*\"", "no wildcard"),
        ("[dependency.a.route.'pkg.Svc/Get']", "2: dependency.a.route.\"pkg.Svc/Get\"", "\"/path\""),
        ("route.'GET /x' = {}\nroute.'get /x' = {}", "3: dependency.a.route.\"get /x\"", "twice"),
        ("route.'/x'.retryable_codes = ['BUSY']", "2: dependency.a.route.\"/x\".retryable_codes", "\"BUSY\" is not the name"),
        ("route.'/x'.retryable_codes = [\n14,\n503,\n]", "2: dependency.a.route.\"/x\".retryable_codes", "503 is not the name"),
        ("route.'/x'.retryable_codes = ['OK']", "2: dependency.a.route.\"/x\".retryable_codes", "must not list OK"),
        ("service_config = 'absent.json'", "2: dependency.a.service_config", "absent.json: "),
        ("service_config = 'Cargo.toml'", "2: dependency.a.service_config", "Cargo.toml: bad gRPC service config"),
        ("[[dependency.a.route]]", "2: dependency.a.route", "invalid type"),
        ("[[dependency.b]]", "2: dependency.b", "expected a table"),
        ("[dependencies.b]", "2: dependencies", "expected one of `dependency`"),
    ];
    let said = cases.map(|(fields, place, problem)| (refusal(fields), place, problem));
    let wrong = said.iter().filter(|(said, place, problem)| {
        !said
            .strip_prefix(&format!("app.toml:{place}: "))
            .is_some_and(|rest| rest.contains(problem))
    });
    assert_eq!(Vec::from_iter(wrong), Vec::<&(String, &str, &str)>::new());
}

#[test]
fn a_damaged_or_oversized_file_is_refused_without_a_panic() {
    let text =
        "\u{feff}[dependency.'é']\r\nbudget = { ratio = 0.1 }\nroute.'GET /é'.deadline = \"1s\"";
    for (at, _) in text.char_indices() {
        for damaged in [text[..at].to_owned(), format!("{}é\"{}", &text[..at], &text[at..])] {
            let error = <Settings>::parse("app.toml", &damaged).err();
            assert!(error.is_none_or(|error| error.line().is_some()), "{damaged}");
        }
    }
    assert!(refusal(&"#".repeat(5 << 20)).contains("larger than 4 MiB"));
    assert!(refusal(&format!("x = {}", "[".repeat(100_000))).starts_with("app.toml:2: "));
    assert!(<Settings>::load("absent.toml").unwrap_err().to_string().starts_with("absent.toml: "));
}

/// Calls a dependency that always answers 503. Gives the attempts, the stop and the seconds taken.
async fn call(dependency: &Dependency, method: &str, path: &str) -> (u32, Stop, u64) {
    let busy = service_fn(async |_: Request<Body>| {
        Ok::<_, Infallible>(Response::builder().status(503).body(String::new()).unwrap())
    });
    let service = dependency.policy("a").unwrap().build().unwrap().layer(busy);
    let request = Request::builder().method(method).uri(path).body(Body::empty()).unwrap();
    let started = Instant::now();
    let report = service.oneshot(request).await.report();
    (report.attempts, report.stop.unwrap(), started.elapsed().as_secs_f64().round() as u64)
}

#[tokio::test(start_paused = true)]
async fn a_route_inherits_what_it_does_not_set() {
    let text = r#"
        [dependency.a]
        deadline = "6s"
        max_attempts = 2
        backoff = { base = "1s", multiplier = 1, jitter = "narrow" }
        route."/many/".max_attempts = 3
        route."/slow".backoff.base = "10s"
        route."/patient" = { deadline = "none", backoff.base = "10s" }
        route."post /search".safety = "read"
    "#;
    let dependency = &<Settings>::parse("app.toml", text).unwrap().dependencies["a"];
    assert_eq!(call(dependency, "GET", "/").await, (2, Stop::Attempts, 1));
    assert_eq!(call(dependency, "GET", "/many/1").await, (3, Stop::Attempts, 2));
    assert_eq!(call(dependency, "GET", "/slow").await, (1, Stop::Deadline, 0));
    assert!(matches!(call(dependency, "GET", "/patient").await, (2, Stop::Attempts, 8..=12)));
    assert_eq!(call(dependency, "POST", "/search").await, (2, Stop::Attempts, 1));
    assert_eq!(call(dependency, "PATCH", "/search").await, (1, Stop::UnsafeToRepeat, 0));
}

#[test]
fn each_field_sets_the_policy_that_its_method_would() {
    let dependency: Dependency = serde_json::from_value(serde_json::json!({
        "deadline": "9s", "attempt_timeout": "2s", "max_attempts": 4, "dedupe_window": "1h",
        "backoff": { "base": "1s", "cap": "3s", "multiplier": 1.5, "jitter": "decorrelated" },
        "hedge": { "after": "5s" },
        "budget": { "ratio": 0.5, "reserve": 6, "max_in_flight": 7, "max_waiting": 8, "breaker": true },
        "key_header": "X-Key", "replay": { "per_request": "2 KiB", "total": 4096 },
        "collect_up_to": "1 KiB",
        "route": { "/a.B/C": { "keyed": true, "collect_up_to": 0, "retryable_codes": [8, "UNAVAILABLE", "NotFound"] } },
        "internal": true, "honours_preconditions": true, "refuses_before_work": true,
        "honours_refused_stream": true, "quote_keys": true,
    }))
    .unwrap();
    let secs = Duration::from_secs;
    let budget = Budget::builder().name("a").ratio(0.5).reserve(6).max_in_flight(7).max_waiting(8);
    let backoff =
        Backoff { base: secs(1), cap: secs(3), multiplier: 1.5, jitter: Jitter::Decorrelated };
    let mut route = Route::new("/a.B/C");
    (route.keyed, route.collect_up_to, route.retryable_codes) =
        (Some(true), Some(0), Some(vec![8, 14, 5]));
    let by_hand = Policy::new("a")
        .deadline(secs(9))
        .attempt_timeout(secs(2))
        .max_attempts(4)
        .dedupe_window(secs(3600))
        .backoff(backoff)
        .hedge(Hedge::after(secs(5)))
        .budget(budget.breaker(true).build().unwrap())
        .key_header("x-key".parse().unwrap())
        .replay_limits(2048, 4096)
        .collect_up_to(1024)
        .route(route)
        .internal()
        .honours_preconditions()
        .honours_refused_stream()
        .quote_keys()
        .refuses_before_work();
    for (read, built) in iter::zip(
        [dependency, Dependency::default()],
        [by_hand, Policy::new("a").budget(Budget::builder().name("a").build().unwrap())],
    ) {
        assert_eq!(format!("{:?}", read.policy("a").unwrap()), format!("{built:?}"));
    }
}
