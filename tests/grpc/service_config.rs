//! gRPC's service config, on a paused clock.

use std::{
    convert::Infallible,
    fs,
    sync::{Arc, Mutex},
    time::Duration,
};

use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use tonic::{Code, Status};
use tower::{Layer, ServiceExt, service_fn};
use tower_steady::{
    Outcome, OutcomeExt, Policy, Report, Safety, ServiceConfig, Stack, Stop, http::Route,
};

use crate::support::{UNKNOWN, ms};

const DATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../shared/data/grpc-service-config");

struct Call {
    report: Report,
    /// When each attempt was sent, in milliseconds from the call's start.
    sent: Vec<u128>,
    /// The first attempt's `grpc-timeout`.
    timeout: Option<String>,
}

/// Calls a server that gives each attempt the next answer, and later ones the last.
async fn call(stack: &Stack, path: &str, answers: &[(u64, Code)]) -> Call {
    let (start, seen) = (Instant::now(), Arc::new(Mutex::new(Vec::new())));
    let server = service_fn(async |request: http::Request<_>| {
        let timeout = request.headers().get("grpc-timeout").map(|value| value.to_str().unwrap());
        let (wait, code) = {
            let mut seen = seen.lock().unwrap();
            seen.push((start.elapsed().as_millis(), timeout.map(str::to_owned)));
            answers[seen.len().min(answers.len()) - 1]
        };
        sleep(ms(wait)).await;
        Ok::<_, Infallible>(Status::new(code, "").into_http::<String>())
    });
    let request = http::Request::post(path).header("content-type", "application/grpc");
    let report = stack.layer(server).oneshot(request.body(String::new()).unwrap()).await.report();
    let seen = seen.lock().unwrap();
    Call { report, sent: seen.iter().map(|seen| seen.0).collect(), timeout: seen[0].1.clone() }
}

async fn attempts(stack: &Stack, path: &str, code: Code) -> u32 {
    // Lets the budget forget earlier failures.
    call(stack, path, &[(0, Code::Ok)]).await;
    sleep(Duration::from_secs(60)).await;
    call(stack, path, &[(0, code)]).await.report.attempts
}

fn stack(policy: Policy, config: impl ToString) -> Stack {
    policy.service_config(config.to_string().parse().unwrap()).build().unwrap()
}

fn plain(config: impl ToString) -> Stack {
    stack(Policy::new("ledger"), config)
}

fn retrying(name: Value, attempts: u32) -> Value {
    let policy = json!({
        "maxAttempts": attempts, "initialBackoff": "0.1s", "maxBackoff": "1s",
        "backoffMultiplier": 2, "retryableStatusCodes": ["UNAVAILABLE"],
    });
    json!({ "name": [name], "timeout": "10s", "retryPolicy": policy })
}

#[tokio::test(start_paused = true)]
#[ignore = "needs ../shared/data"]
async fn every_method_of_every_published_config_behaves_as_written() {
    let files = fs::read_dir(DATA).unwrap().map(|entry| entry.unwrap().path());
    let files: Vec<_> = files.filter(|path| path.extension() == Some("json".as_ref())).collect();
    assert_eq!(files.len(), 30);
    for file in files {
        let text = fs::read_to_string(&file).unwrap();
        let (stack, config) = (plain(&text), text.parse::<Value>().unwrap());
        for entry in config["methodConfig"].as_array().unwrap() {
            let policy = &entry["retryPolicy"];
            for name in entry["name"].as_array().unwrap() {
                let method = name["method"].as_str().unwrap_or("Unlisted");
                let path = format!("/{}/{method}", name["service"].as_str().unwrap());
                for (code, name) in [(Code::Unavailable, "UNAVAILABLE"), (Code::Aborted, "ABORTED")]
                {
                    let codes = policy["retryableStatusCodes"].as_array();
                    let listed = codes.is_some_and(|codes| codes.contains(&name.into()));
                    let made = call(&stack, &path, &[(0, code), (0, Code::Ok)]).await;
                    assert_eq!(made.sent.len(), 1 + usize::from(listed), "{path} {name}");
                    assert_eq!(made.timeout.is_none(), entry["timeout"] == "0s", "{path}");
                    sleep(Duration::from_secs(60)).await;
                }
            }
        }
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "needs ../shared/data"]
async fn published_attempts_waits_and_timeouts_are_kept() {
    let load = |name| plain(fs::read_to_string(format!("{DATA}/{name}.json")).unwrap());
    let publish = "/google.pubsub.v1.Publisher/Publish";
    let made = call(&load("pubsub_v1"), publish, &[(0, Code::Internal)]).await;
    assert_eq!(
        (made.report.stop, made.timeout.unwrap()),
        (Some(Stop::Attempts), "59950000u".into())
    );
    let waits: Vec<_> = made.sent.windows(2).map(|pair| pair[1] - pair[0]).collect();
    assert_eq!(waits.len(), 4);
    for (wait, grown) in waits.into_iter().zip([100, 400, 1600, 6400]) {
        assert!((grown * 8 / 10..=grown * 12 / 10 + 1).contains(&wait), "{wait}");
    }
    // This file has no `maxAttempts`.
    let lookup = "/google.datastore.v1.Datastore/Lookup";
    assert_eq!(attempts(&load("datastore_v1"), lookup, Code::DeadlineExceeded).await, 5);
}

#[tokio::test(start_paused = true)]
async fn the_most_specific_name_applies_alone() {
    let stack = plain(json!({ "methodConfig": [
        retrying(json!({}), 2),
        retrying(json!({ "service": "a.B" }), 100),
        { "name": [{ "service": "a.B", "method": "Commit" }] },
    ]}));
    for (path, expected) in [("/x.Y/Z", 2), ("/a.B/Get", 5), ("/a.B/Commit", 1), ("/a.BB/Get", 2)] {
        assert_eq!(attempts(&stack, path, Code::Unavailable).await, expected, "{path}");
    }
    assert_eq!(call(&stack, "/a.B/Commit", &[(0, Code::Ok)]).await.timeout, None);
}

#[tokio::test(start_paused = true)]
async fn the_policys_own_words_come_first_and_the_sooner_deadline_wins() {
    let config = json!({ "methodConfig": [retrying(json!({ "service": "a.B" }), 4)] });
    let stack = |limit| {
        stack(Policy::new("ledger").deadline(ms(limit)).safety("/a.B/Get", Safety::Read), &config)
    };
    let read = call(&stack(20_000), "/a.B/Get", &[(0, Code::Unavailable)]).await;
    assert_eq!(read.report, Report::new(Outcome::Failed, 4, Some(Stop::Attempts)));
    assert_eq!(read.timeout.unwrap(), "9950000u");
    let write = call(&stack(5_000), "/a.B/Put", &[(0, Code::Unavailable)]).await;
    assert_eq!((write.report.outcome, write.timeout.unwrap()), (UNKNOWN, "4950000u".into()));
}

#[tokio::test(start_paused = true)]
async fn plain_http_requests_are_left_to_the_policy() {
    let names = [json!({}), json!({ "service": "v1" }), json!({ "service": "v1", "method": "a" })];
    let config = json!({ "methodConfig": names.map(|name| retrying(name, 5)) });
    let own = Route { deadline: Some(ms(20_000)), ..Route::new("/v1/own") };
    let busy = service_fn(async |_| http::Response::builder().status(503).body(String::new()));
    for path in ["/charges", "/v1/charges", "/v1/a", "/v1/own"] {
        for (method, expected) in [("POST", 1), ("GET", 3)] {
            let client = stack(Policy::new("shop").route(own.clone()), &config).layer(busy);
            let request = http::Request::builder().method(method).uri(path).body(String::new());
            let report = client.oneshot(request.unwrap()).await.report();
            assert_eq!(report.attempts, expected, "{method} {path}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_service_declared_a_write_stays_one_whatever_the_config_lists() {
    let config =
        json!({ "methodConfig": [retrying(json!({ "service": "a.B", "method": "Put" }), 4)] });
    let narrower = Route { deadline: Some(ms(5_000)), ..Route::new("/a.B/Put") };
    for method in [None, Some(http::Method::POST)] {
        let wider = Route { method, safety: Some(Safety::Write), ..Route::new("/a.B/") };
        let policy = Policy::new("ledger").route(wider);
        for policy in [policy.clone(), policy.route(narrower.clone())] {
            assert_eq!(attempts(&stack(policy, &config), "/a.B/Put", Code::Unavailable).await, 1);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn hedges_of_a_keyed_method_go_at_their_delay_and_any_success_wins() {
    let config = |policy| json!({ "methodConfig": [{ "name": [{}], "hedgingPolicy": policy }] });
    let hedged = |policy| {
        let keyed = Policy::new("ledger").dedupe_window(crate::support::LONG).keyed("/a.B/Put");
        keyed.service_config(config(policy).to_string().parse().unwrap()).build().unwrap()
    };
    let unkeyed = plain(config(json!({ "maxAttempts": 3 })));
    assert_eq!(call(&unkeyed, "/a.B/Put", &[(9000, Code::Ok)]).await.sent, [0]);

    let stack = hedged(json!({ "maxAttempts": 3, "hedgingDelay": "0.5s" }));
    let made =
        call(&stack, "/a.B/Put", &[(9000, Code::Ok), (9000, Code::Ok), (10, Code::Ok)]).await;
    assert_eq!((made.report.outcome, made.sent), (Outcome::Succeeded, vec![0, 500, 1000]));
    let made = call(&stack, "/a.B/Put", &[(9000, Code::Ok), (10, Code::AlreadyExists)]).await;
    assert_eq!((made.report.outcome, made.sent), (Outcome::Succeeded, vec![0, 500]));
    assert_eq!(attempts(&stack, "/a.B/Put", Code::Unavailable).await, 1);

    let stack = hedged(json!({ "maxAttempts": 3, "nonFatalStatusCodes": [14] }));
    let made = call(&stack, "/a.B/Put", &[(10, Code::Unavailable), (100, Code::Ok)]).await;
    assert_eq!((made.report.outcome, made.sent), (Outcome::Succeeded, vec![0, 0, 0]));
}

#[tokio::test]
async fn a_tonic_call_is_hedged_once_its_message_has_been_sent() {
    use crate::support::{SEND, Script, Step};
    let config =
        json!({ "methodConfig": [{ "name": [{}], "hedgingPolicy": { "maxAttempts": 2 } }] });
    let policy = Policy::new("ledger").safety(SEND, tower_steady::Safety::Read);
    let policy = policy.service_config(config.to_string().parse().unwrap());
    let report = Script::new([Step::Hang]).client(policy).call(SEND).await.report();
    assert_eq!(report, Report::new(Outcome::Succeeded, 2, None));
}

#[tokio::test(start_paused = true)]
async fn throttling_becomes_the_budget() {
    let stack = plain(json!({
        "methodConfig": [retrying(json!({}), 5)],
        "retryThrottling": { "maxTokens": 6, "tokenRatio": 0.1 },
    }));
    assert_eq!(stack.budget().snapshot().ratio, 0.1);
    let report = call(&stack, "/a.B/Get", &[(0, Code::Unavailable)]).await.report;
    assert_eq!((report.attempts, report.stop), (3, Some(Stop::Budget)));
}

#[test]
fn other_spellings_mean_the_same() {
    let clean = json!({ "methodConfig": [retrying(json!({ "service": "a.B" }), 3)] }).to_string();
    let other = "\u{feff}{ \"loadBalancingConfig\": [], \"retryThrottling\": null,\r\n\
        \"method_config\": [{ \"name\": [{ \"service\": \"a.B\", \"method\": \"\" }, { \"service\": \"a.B\" }],\r\n\
        \"waitForReady\": true, \"timeout\": \"10.000s\", \"retry_policy\": { \"max_attempts\": \"3\",\r\n\
        \"initial_backoff\": \".1s\", \"max_backoff\": \"1 s\", \"backoff_multiplier\": \"2.0\",\r\n\
        \"retryable_status_codes\": [\"unavailable\"] } }] }\r\n";
    let read = |text: &str| format!("{:?}", text.parse::<ServiceConfig>().unwrap());
    assert_eq!(read(other), read(&clean));
    assert_eq!(read(&clean.replace("\"UNAVAILABLE\"", "14")), read(&clean));
}

#[test]
fn a_bad_config_names_its_fault() {
    let entry = retrying(json!({ "service": "a.B", "method": "Get" }), 3);
    let good = json!({ "methodConfig": [entry] }).to_string();
    for (from, to, complaint) in [
        ("\"10s\"", "\"100ms\"", "\"100ms\" is not a duration in seconds"),
        ("\"10s\"", "10", "10 is not a duration in seconds"),
        ("\"10s\"", "\"-1s\"", "at line 1 column"),
        ("\"0.1s\"", "\"0s\"", "methodConfig[0] needs an initialBackoff"),
        (":3", ":0", "0 is not a whole number of attempts"),
        (":2", ":\"NaN\"", "\"NaN\" is not a number above 0"),
        ("UNAVAILABLE", "UNAVAILIBLE", "\"UNAVAILIBLE\" is not the name or number"),
        ("\"method\"", "\"mehtod\"", "unknown field `mehtod`"),
        ("a.B", "", "names the method \"Get\" but no service"),
        ("a.B", "/a.B", "has a slash"),
        ("\"timeout\"", "\"hedgingPolicy\":{},\"timeout\"", "has both"),
        ("[{\"name\"", &format!("[{entry},{{\"name\""), "\"/a.B/Get\", as methodConfig[0] does"),
        ("\"10s\"", &"[".repeat(100_000), "recursion limit"),
        (&good, "// comment\n{}", "not plain JSON"),
    ] {
        let error = good.replace(from, to).parse::<ServiceConfig>().unwrap_err().to_string();
        assert!(error.contains(complaint), "{error}");
    }
}
