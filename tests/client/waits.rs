//! What happens between attempts: backoff, polls of running work, the key's window, cancelling.

use std::iter::{repeat, repeat_n};

use tokio::time::{sleep, timeout};
use tower::{Layer, ServiceExt, limit::ConcurrencyLimit};
use tower_steady::{Backoff, Budget, Jitter, Policy, http::Body};
use tower_steady_test::Fault;

use crate::{adapters::Via, mock::Mock, support::*};

on_sockets!([http1, http2]:
    cancelling_a_waiting_retry_sends_nothing_more,
    a_hint_beyond_the_deadline_returns_the_response,
    a_failures_connection_is_reused_by_the_retry,
);

async fn cancelling_a_waiting_retry_sends_nothing_more(via: Via) {
    let budget = Budget::default();
    let policy = deduping().budget(budget.clone()).backoff(waits_of(millis(300)));
    let scene = via.scene(policy, [Fault::status(503)]);
    let waiting = async {
        while budget.snapshot().waiting == 0 {
            sleep(millis(1)).await;
        }
    };
    tokio::select! {
        result = scene.call(post()) => panic!("it did not wait: {}", ended(&result)),
        () = waiting => {}
    }
    assert_eq!(budget.snapshot().waiting, 0);
    sleep(millis(500)).await;
    assert_eq!((scene.proxy.seen().len(), scene.applied().len()), (1, 0));
}

async fn a_hint_beyond_the_deadline_returns_the_response(via: Via) {
    let busy = reply(429, &[("retry-after", "3600")]).with_body("later");
    let result =
        via.scene(deduping().deadline(secs(600)), [Fault::Answer(busy)]).call(post()).await;
    assert_eq!(ended(&result), "429 failed, sent 1, stop deadline");
    assert_eq!(read(result.unwrap()).await, "later");
}

async fn a_failures_connection_is_reused_by_the_retry(via: Via) {
    let busy = Fault::Answer(reply(503, &[]).with_body(vec![0; 40_000]));
    let scene = via.scene(plain().backoff(waits_of(millis(200))), [busy]);
    assert_eq!(ended(&scene.call(get()).await), "201 succeeded, sent 2");
    assert_eq!(scene.proxy.connections(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_dropped_call_leaves_no_task_and_holds_no_permit() {
    // Dropped in its backoff, and with its retry under way.
    for dropped_at in [millis(50), secs(3)] {
        let mock = Mock::new([Fault::status(503), HANG]);
        let stack = plain().backoff(waits_of(secs(2))).build().unwrap();
        let mut service = stack.layer(ConcurrencyLimit::new(mock.clone(), 1));
        let call = (&mut service).oneshot(get().body(Body::from("")).unwrap());
        assert!(timeout(dropped_at, call).await.is_err());
        let sent = mock.seen().len();
        assert_eq!(sent, if dropped_at < secs(1) { 1 } else { 2 });

        let budget = stack.budget().snapshot();
        assert_eq!((budget.waiting, budget.in_flight), (0, 0));
        assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 0);
        sleep(secs(10)).await;
        assert_eq!(mock.seen().len(), sent);
        let ready = ServiceExt::<http::Request<Body>>::ready(&mut service);
        assert!(timeout(millis(1), ready).await.is_ok());
    }
}

/// The waits of one call that fails `failures` times.
async fn waits(policy: Policy, failures: usize) -> Vec<u128> {
    let mock = Mock::new(repeat_n(Fault::status(503), failures));
    mock.story(policy, get()).await;
    mock.arrivals().windows(2).map(|pair| pair[1] - pair[0]).collect()
}

#[tokio::test(start_paused = true)]
async fn default_waits_are_full_jitter_from_100_ms() {
    let (mut first, mut second) = (Vec::new(), Vec::new());
    for seed in 0..200 {
        let [one, two] = waits(Policy::new("shop").seeded(seed), 5).await[..] else {
            panic!("a call has three attempts");
        };
        first.push(one);
        second.push(two);
    }
    for (mut waits, most) in [(first, 100), (second, 200)] {
        waits.sort_unstable();
        assert!(waits[0] < most / 10 && (most * 9 / 10..=most).contains(&waits[199]), "{waits:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn waits_stay_under_the_cap_and_spread_however_many_retries_there_are() {
    use tower_steady::{RetryLayer, RetryPolicy, http::Http};
    for jitter in [Jitter::Full, Jitter::Decorrelated] {
        // Slow replies keep the retries inside the allowance.
        let mock = Mock::new(repeat(Fault::status(503))).with_latency(secs(2));
        let backoff = Backoff { cap: millis(500), jitter, ..Backoff::default() };
        let policy = RetryPolicy { max_attempts: 10_010, backoff, ..RetryPolicy::default() };
        let service = RetryLayer::with_policy(Http::default(), policy).unwrap().seeded(1);
        let result = service.layer(mock.clone()).oneshot(get().body(Body::from("")).unwrap()).await;
        assert_eq!(ended(&result), "503 failed, sent 10010, stop attempts");

        let arrivals = mock.arrivals();
        let mut waits: Vec<_> = arrivals[9..].windows(2).map(|at| at[1] - at[0] - 2_000).collect();
        waits.sort_unstable();
        assert!(waits[9_999] <= 500 && waits[9_900] < 500, "{jitter:?}");
        assert!(waits[9_000] - waits[1_000] > 250, "{jitter:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn running_work_is_polled_a_second_apart_without_using_up_attempts() {
    let stripes = reply(409, &[("content-type", "application/json")])
        .with_body(r#"{"error": {"code": "idempotency_key_in_use"}}"#);
    let drafts = answer(409, &[("retry-after", "0")]);
    for running in [in_progress(), Fault::Answer(stripes), drafts] {
        let mock = Mock::new([HANG].into_iter().chain(repeat_n(running, 5)));
        let budget = Budget::default();
        let policy = deduping().attempt_timeout(millis(100)).budget(budget.clone());
        assert_eq!(mock.story(policy, post()).await, "200 succeeded, sent 7");
        assert!(mock.arrivals()[1..].windows(2).all(|pair| pair[1] - pair[0] >= 1_000));
        assert_eq!(budget.snapshot().retries, 6);
    }
}

#[tokio::test(start_paused = true)]
async fn work_still_running_at_the_deadline_is_unknown() {
    let mock = Mock::new(repeat(in_progress()));
    let story = mock.story(deduping().deadline(millis(3_900)), post()).await;
    assert_eq!(story, "409 unknown, sent 4, stop deadline");
    assert!(mock.now() < 3_900);
}

#[tokio::test(start_paused = true)]
async fn work_under_a_key_that_is_not_ours_is_not_polled() {
    let story = Mock::new([answer(409, &[("retry-after", "1")])]).story(plain(), put()).await;
    assert_eq!(story, "409 failed, sent 1, stop not-retryable");
    let story = Mock::new([in_progress()]).story(plain(), put()).await;
    assert_eq!(story, "409 unknown, sent 1, stop not-retryable");
}

#[tokio::test(start_paused = true)]
async fn no_attempt_is_sent_once_the_key_may_be_forgotten() {
    let policy = || plain().dedupe_window(secs(5)).max_attempts(9).backoff(waits_of(secs(3)));
    let mock = Mock::new(repeat(Fault::DropReply));
    assert_eq!(
        mock.story(policy().seeded(1), post()).await,
        "error unknown, sent 2, stop unsafe-to-repeat"
    );

    let slow = Mock::new([Fault::DropReply]).with_latency(secs(6));
    assert_eq!(slow.story(policy(), post()).await, "error unknown, sent 1, stop unsafe-to-repeat");
    let hinted = Mock::new([Fault::retry_after(503, secs(5))]);
    assert_eq!(hinted.story(policy(), post()).await, "503 unknown, sent 1, stop unsafe-to-repeat");
    let polled = Mock::new(repeat(in_progress()));
    assert!(polled.story(policy(), post()).await.ends_with("stop unsafe-to-repeat"));
    assert!(polled.now() < 5_000);
}
