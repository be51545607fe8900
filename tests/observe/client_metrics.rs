//! A client's counters and gauges, in a scrape and on its budget's handle.

use std::{
    cell::Cell,
    collections::{BTreeMap, HashSet},
};

use bytes::Bytes;
use futures_util::stream;
use http::{Method, Request};
use http_body_util::StreamBody;
use hyper::body::Frame;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tower::{BoxError, Layer, ServiceExt};
use tower_steady::{Budget, CallOptions, Hedge, Policy, RateLimit, Stop, http::Body};
use tower_steady_test::{Fault, Reply};

use crate::support::{HANG, keyed_policy, ms, recorder, scrape, scripted};

fn bank() -> Policy {
    Policy::new("bank").seeded(1)
}

fn calls(method: Method, count: usize) -> Vec<Request<Body>> {
    (0..count).map(|_| Request::builder().method(&method).body(Body::empty()).unwrap()).collect()
}

fn statuses(statuses: &[u16]) -> Vec<Fault> {
    statuses.iter().copied().map(Fault::status).collect()
}

fn saying(status: u16, name: &str, value: &str) -> Fault {
    Fault::Answer(Reply::new(status).with_header(name, value))
}

/// Makes the calls, giving up on each after ten seconds. Checks that a scrape agrees with the
/// budget's totals, and gives the counters that moved.
async fn run(policy: Policy, calls: Vec<Request<Body>>, script: Vec<Fault>) -> String {
    let recorder = recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let stack = policy.build().unwrap();
    let (client, count) = (stack.layer(scripted(script)), calls.len());
    for call in calls {
        _ = timeout(ms(10_000), client.clone().oneshot(call)).await;
    }

    let totals = stack.budget().totals();
    let outcome = |name, total| (name, "calls", Some("outcome"), total);
    let mut figures = vec![
        outcome("succeeded", totals.succeeded),
        outcome("not-sent", totals.not_sent),
        outcome("failed", totals.failed),
        outcome("unknown", totals.unknown),
        ("attempts", "attempts", None, totals.attempts),
        ("retries", "retries", None, totals.retries),
        ("retry-successes", "retry_successes", None, totals.retry_successes),
        ("replayed", "dedupe", Some("result"), totals.replayed),
    ];
    for stop in Stop::ALL {
        let total = totals.stops.get(stop).copied().unwrap_or(0);
        figures.push((stop.as_str(), "stops", Some("reason"), total));
    }
    let series = figures.iter().map(|&(name, metric, label, total)| {
        let label = label.map(|label| format!(",{label}=\"{name}\"")).unwrap_or_default();
        (format!("steady_{metric}_total{{dependency=\"bank\"{label}}}"), total)
    });
    let mut counters = scrape(&recorder);
    counters.retain(|series, _| series.contains("_total"));
    assert_eq!(counters, series.collect::<BTreeMap<_, _>>());
    assert_eq!(totals.calls, count as u64);

    let moved = figures.iter().filter(|(.., total)| *total > 0).map(|&(name, metric, _, total)| {
        format!("{}{name}={total}", if metric == "stops" { "stop:" } else { "" })
    });
    moved.collect::<Vec<_>>().join(" ")
}

#[tokio::test(start_paused = true)]
async fn three_failures_are_one_call_three_attempts_two_retries_and_no_retry_success() {
    let counted = run(bank(), calls(Method::GET, 1), statuses(&[503; 3])).await;
    assert_eq!(counted, "failed=1 attempts=3 retries=2 stop:attempts=1");
}

#[tokio::test(start_paused = true)]
async fn successes_are_told_apart_by_how_they_came() {
    let mut script = statuses(&[200, 200, 503, 503, 200, 502]);
    script.push(saying(200, "idempotent-replayed", "true"));
    let counted = run(keyed_policy("bank"), calls(Method::POST, 4), script).await;
    assert_eq!(counted, "succeeded=4 attempts=7 retries=3 retry-successes=2 replayed=1");

    let hedged = bank().hedge(Hedge::after(ms(50)));
    let counted = run(hedged, calls(Method::GET, 1), vec![HANG]).await;
    assert_eq!(counted, "succeeded=1 attempts=2 retries=1 retry-successes=1");
}

#[tokio::test(start_paused = true)]
async fn every_stop_is_counted_under_its_reason() {
    let (get, post) = (|| calls(Method::GET, 1), || calls(Method::POST, 1));
    let expired = Request::post("/").extension(CallOptions::new().deadline(ms(0)));
    let frames = ["too", "long"].map(|data| Ok::<_, BoxError>(Frame::data(Bytes::from(data))));
    let streamed = Body::new(StreamBody::new(stream::iter(frames)));
    let empty = Budget::builder().ratio(0.0).reserve(0).build().unwrap();
    let breaker = Budget::builder().breaker(true).build().unwrap();
    #[rustfmt::skip]
    let cases = [
        (bank(), post(), statuses(&[400]), "failed=1 attempts=1 stop:not-retryable=1"),
        (bank(), post(), statuses(&[503]), "unknown=1 attempts=1 stop:unsafe-to-repeat=1"),
        (bank().internal(), post(), vec![saying(503, "request-outcome", "not-sent"); 3],
            "not-sent=1 attempts=3 retries=2 stop:attempts=1"),
        (bank().deadline(ms(500)), post(), vec![HANG], "unknown=1 attempts=1 stop:deadline=1"),
        (bank(), vec![expired.body(Body::empty()).unwrap()], vec![], "not-sent=1 stop:deadline=1"),
        (bank().budget(empty), get(), statuses(&[503]), "failed=1 attempts=1 stop:budget=1"),
        (bank(), calls(Method::GET, 2), statuses(&[429; 4]),
            "failed=2 attempts=4 retries=2 stop:attempts=1 stop:shedding=1"),
        (bank(), get(), vec![saying(503, "should-retry", "false")],
            "failed=1 attempts=1 stop:server-said-no=1"),
        (bank().replay_limits(4, 4), vec![Request::put("/").body(streamed).unwrap()], statuses(&[503]),
            "unknown=1 attempts=1 stop:body-not-replayable=1"),
        (bank().budget(breaker).max_attempts(1), calls(Method::GET, 9), statuses(&[503; 8]),
            "not-sent=1 failed=8 attempts=8 stop:attempts=8 stop:breaker-open=1"),
        (bank().deadline(ms(500)).rate_limit(RateLimit::per_second(1).unwrap()), calls(Method::GET, 2), vec![],
            "succeeded=1 not-sent=1 attempts=1 stop:rate-limited=1"),
        (bank(), post(), vec![HANG], "unknown=1 attempts=1 stop:cancelled=1"),
        (bank(), get(), vec![Fault::retry_after(503, ms(20_000))],
            "failed=1 attempts=1 stop:cancelled=1"),
    ];
    let mut unseen: HashSet<_> = Stop::ALL.iter().collect();
    for (policy, calls, script, expected) in cases {
        assert_eq!(run(policy, calls, script).await, expected);
        unseen.retain(|stop| !expected.contains(&format!("stop:{}=", stop.as_str())));
    }
    assert_eq!(unseen, HashSet::from([&Stop::AtLimit]), "that one needs calls that overlap");
}

#[tokio::test(start_paused = true)]
async fn the_limit_on_attempts_shows_with_the_calls_that_it_refuses() {
    let recorder = recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    // A queue that serves a call in 10 ms gets one every 5 ms.
    let busy_until = Cell::new(Instant::now());
    let client = bank().deadline(ms(500)).retrier(|_| None).unwrap();
    let call = async |index: u64| {
        sleep(ms(5 * index)).await;
        let reply = async |_| {
            busy_until.set(busy_until.get().max(Instant::now()) + ms(10));
            sleep_until(busy_until.get()).await;
            Ok::<_, BoxError>(())
        };
        client.run(reply).await.is_err_and(|error| error.report().stop == Some(Stop::AtLimit))
    };
    let calls = futures_util::future::join_all((0..1_000).map(call)).await;
    let refused = calls.into_iter().filter(|&is_refused| is_refused).count() as u64;
    let page = scrape(&recorder);
    assert!(refused > 0 && page[r#"steady_attempt_limit{dependency="bank"}"#] > 0);
    assert_eq!(page[r#"steady_stops_total{dependency="bank",reason="at-limit"}"#], refused);
}

#[tokio::test(start_paused = true)]
async fn gauges_follow_a_retry_from_its_wait_to_its_cancellation() {
    let recorder = recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let gauges = || {
        let page = scrape(&recorder);
        ["budget_available", "retries_waiting", "retries_in_flight"]
            .map(|name| page[&format!("steady_{name}{{dependency=\"bank\"}}")])
    };
    let script = [Fault::retry_after(503, ms(1_000)), HANG];
    let client = bank().build().unwrap().layer(scripted(script));

    let call = tokio::spawn(client.oneshot(Request::new(Body::empty())));
    sleep(ms(500)).await;
    assert_eq!(gauges(), [9, 1, 0]);
    sleep(ms(1_000)).await;
    assert_eq!(gauges(), [9, 0, 1]);
    call.abort();
    sleep(ms(1)).await;
    assert_eq!(gauges(), [9, 0, 0]);
}
