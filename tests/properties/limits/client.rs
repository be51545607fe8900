//! The limits of a client's stack.

use std::{
    iter,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{StreamExt, stream};
use http::{Request, Response, response::Builder};
use http_body::Frame;
use http_body_util::StreamBody;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};
use tower::{Layer, ServiceExt, service_fn};
use tower_steady::{
    Budget, IdempotencyKey, InvalidKey, OutcomeExt, Policy, Registry, RetryLayer, Stack, Stop,
    http::{Body, Classifier, Http},
    settings::Settings,
};

use super::{DAY, KIB, MIB, capped, length, streamed};

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn one_mib_of_a_streamed_request_is_kept_for_replay() {
    for (size, attempts) in [(MIB, 3), (MIB + 1, 1), (512 * MIB, 1)] {
        let transport = service_fn(async |request: Request<Body>| {
            assert_eq!(length(request.into_body()).await, size);
            Response::builder().status(503).body(String::new())
        });
        capped(2 * MIB, async {
            let client = Policy::new("uploads").build().unwrap().layer(transport);
            let result = client.oneshot(Request::put("/").body(streamed(size)).unwrap()).await;
            assert_eq!(result.report().attempts, attempts);
        });
    }
}

#[test]
fn sixty_four_mib_of_streamed_requests_are_kept_in_all() {
    for (calls, kept) in [(63, 63), (640, 63)] {
        let transport = service_fn(async |request: Request<Body>| {
            length(request.into_body()).await;
            sleep(Duration::from_secs(1)).await;
            Response::builder().status(503).body(String::new())
        });
        capped(70 * MIB, async {
            let client = Policy::new("uploads").build().unwrap().layer(transport);
            let call = |_| client.clone().oneshot(Request::put("/").body(streamed(MIB)).unwrap());
            let results = futures_util::future::join_all((0..calls).map(call)).await;
            let lost = Some(Stop::BodyNotReplayable);
            assert_eq!(results.iter().filter(|result| result.report().stop != lost).count(), kept);
        });
    }
}

#[test]
fn a_classifier_sees_64_kib_of_a_failure_and_the_caller_all_of_it() {
    for size in [64 * KIB, 512 * MIB] {
        let seen = Arc::new(AtomicUsize::new(0));
        let note = seen.clone();
        let classifier = Classifier::reading_body(move |reply| {
            note.store(reply.ok()?.body.len(), Relaxed);
            None
        });
        let transport = service_fn(async |_| Response::builder().status(500).body(streamed(size)));
        capped(MIB, async {
            let stack = Policy::new("reports").classifier(classifier).build();
            let response = stack.unwrap().layer(transport).oneshot(Request::new(Body::empty()));
            assert_eq!(length(response.await.unwrap().into_body()).await, size);
        });
        // The frame that passes the limit is not split.
        assert!((64 * KIB..=96 * KIB).contains(&seen.load(Relaxed)));
    }
}

#[test]
fn a_classifier_waits_a_second_for_a_failures_body() {
    for (delay, seen, waited) in [(SECOND * 9 / 10, true, SECOND * 9 / 10), (DAY, false, SECOND)] {
        let refuse_if_read = Classifier::reading_body(|reply| {
            (reply.ok()?.body == b"late").then_some(tower_steady::Verdict::refused())
        });
        let transport = service_fn(async |_| {
            let late = stream::once(sleep(delay))
                .map(|()| Ok::<_, http::Error>(Frame::data("late".into())));
            Response::builder().status(500).body(StreamBody::new(late))
        });
        capped(MIB, async {
            let stack = Policy::new("reports").classifier(refuse_if_read).build().unwrap();
            let (start, request) = (Instant::now(), Request::post("/").body(Body::empty()));
            let outcome = stack.layer(transport).oneshot(request.unwrap()).await.outcome();
            assert_eq!((!outcome.is_unknown(), start.elapsed()), (seen, waited));
        });
    }
}

#[test]
fn a_collected_response_is_read_ahead_only_to_its_limit() {
    for size in [MIB, 512 * MIB] {
        let transport = service_fn(async |_| Response::builder().body(streamed(size)));
        capped(4 * MIB, async {
            let client =
                Policy::new("reports").collect_up_to(MIB).build().unwrap().layer(transport);
            let response = client.oneshot(Request::new(Body::empty())).await.unwrap();
            assert_eq!(length(response.into_body()).await, size);
        });
    }
}

#[test]
fn a_call_with_no_deadline_may_be_silent_for_thirty_seconds() {
    for (silence, answered) in [(SECOND * 29, true), (DAY, false)] {
        let transport = service_fn(async |_| {
            sleep(silence).await;
            Response::builder().body(String::new())
        });
        capped(MIB, async {
            let (start, stack) = (Instant::now(), Policy::new("slow").build().unwrap());
            let result = stack.layer(transport).oneshot(Request::new(Body::empty())).await;
            assert_eq!((result.is_ok(), start.elapsed()), (answered, silence.min(SECOND * 30)));
        });
    }
}

#[test]
fn with_no_deadline_layer_a_hint_may_be_sixty_seconds() {
    for (hint, attempts) in [("60".into(), 3), ("61".into(), 1), ("9".repeat(MIB), 1)] {
        let busy = async |_| {
            Response::builder().status(429).header("retry-after", &hint).body(String::new())
        };
        capped(4 * MIB, async {
            let client = RetryLayer::new(Http::default()).layer(service_fn(busy));
            let result = client.oneshot(Request::new(Body::empty())).await;
            assert_eq!(result.report().attempts, attempts);
        });
    }
}

#[test]
fn a_key_has_255_bytes() {
    for size in [255, 256, 64 * MIB] {
        let text = "k".repeat(size);
        capped(64 * KIB, async {
            let refusal = IdempotencyKey::new(&text).err();
            assert_eq!(refusal, (size > 255).then_some(InvalidKey::Length(size)));
        });
    }
}

/// Starts `calls` whose first attempts get `failure` and whose retries hang. Gives their budget's
/// retries in flight and waiting two seconds later, and how many of the calls have been refused.
async fn retries_held(calls: usize, failure: fn() -> Builder) -> (u32, u32, usize) {
    // The allowance would otherwise bind first.
    let budget = Budget::builder().reserve(u32::MAX).build().unwrap();
    let stack = Policy::new("busy").internal().budget(budget).build().unwrap();
    let client = stack.layer(service_fn(move |request: Request<Body>| async move {
        if request.headers().contains_key("retry-attempt") {
            sleep(DAY).await;
        }
        failure().body(String::new())
    }));
    let (mut running, mut refused) = (JoinSet::new(), 0);
    for index in 1..=calls {
        running.spawn(client.send(Request::new(Body::empty())));
        if index % 1000 == 0 || index == calls {
            sleep(if index == calls { SECOND * 2 } else { SECOND / 1000 }).await;
            for result in iter::from_fn(|| running.try_join_next()) {
                assert_eq!(result.unwrap().report().stop, Some(Stop::Budget));
                refused += 1;
            }
        }
    }
    let held = stack.budget().snapshot();
    (held.in_flight, held.waiting, refused)
}

#[test]
fn a_thousand_retries_are_in_flight_and_ten_thousand_wait() {
    // An invited retry is not held at the gate, so only these two limits bind.
    let soon = || Response::builder().status(429).header("retry-after", 1);
    let later = || Response::builder().status(429).header("retry-after", 20);
    for (calls, failure, expected) in [
        (1_000, soon as fn() -> _, (1_000, 0, 0)),
        (10_000, soon, (1_000, 9_000, 0)),
        (10_000, later, (0, 10_000, 0)),
        (50_000, later, (0, 10_000, 40_000)),
    ] {
        capped(64 * MIB, async { assert_eq!(retries_held(calls, failure).await, expected) });
    }
}

#[test]
fn a_dependency_keeps_budgets_for_1024_authorities() {
    let call = async |stack: Stack| {
        let transport = service_fn(async |_| Response::builder().body(String::new()));
        stack.layer(transport).oneshot(Request::new(Body::empty())).await.unwrap();
    };
    for hosts in [1_024, 50_000] {
        capped(64 * MIB, async {
            let registry = Registry::new();
            registry.load(&<Settings>::parse("", "[dependency.a]").unwrap().dependencies).unwrap();
            for host in 0..hosts {
                call(registry.stack_for("a", &format!("{host}.test").parse().unwrap()).unwrap())
                    .await;
            }
            assert_eq!(registry.stack("a").unwrap().budget().totals().calls, hosts - 1_024);
        });
    }
}

#[test]
fn a_thread_keeps_a_bounded_pool_after_a_burst_of_calls() {
    let kept_after = |calls| {
        let burst = || {
            capped(256 * MIB, async {
                let client = Policy::new("slow").build().unwrap().layer(service_fn(async |_| {
                    sleep(SECOND).await;
                    Response::builder().body(String::new())
                }));
                let call = |_| client.send(Request::new(Body::empty()));
                JoinSet::from_iter((0..calls).map(call)).join_all().await;
            });
        };
        let measure = || allocation_counter::measure(burst).bytes_current;
        std::thread::scope(|scope| scope.spawn(measure).join().unwrap())
    };
    let (full, flooded) = (kept_after(4_096), kept_after(40_000));
    assert!(flooded <= full + full / 10 && full < 4 * MIB as i64, "{full}, then {flooded}");
}
