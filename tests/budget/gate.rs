//! When retries go.

use tokio::time::{Duration, Instant, sleep};
use tower::retry::budget::Budget as _;
use tower_steady_budget::{Budget, Health};
use tower_steady_core::{Stop, Verdict};

use crate::support::{Client, OK, REFUSED, THROTTLED, UNAVAILABLE, count, ms};

#[tokio::test(start_paused = true)]
async fn with_no_traffic_one_waiter_at_a_time_probes_and_its_success_releases_the_rest() {
    let client = Client::default();
    client.dependency.answer(REFUSED);
    let calls = client.start(200).await;
    sleep(ms(2_500)).await;
    assert_eq!(client.budget.snapshot().health, Health::Down);
    assert!((203..=207).contains(&client.dependency.attempts()));

    client.dependency.answer(OK);
    assert_eq!(count(calls, None).await, 200);
    assert_eq!(client.budget.snapshot().retries, 0, "calls that were never sent are free");
}

#[tokio::test(start_paused = true)]
async fn each_successful_call_releases_one_waiter() {
    let (client, _calls) = Client::with_waiters(Budget::builder(), 50).await;
    client.dependency.answer(OK);
    client.warm_up(5).await;
    let snapshot = client.budget.snapshot();
    assert_eq!((snapshot.health, snapshot.waiting + snapshot.in_flight), (Health::Healthy, 50));
    sleep(ms(1)).await;
    assert_eq!(client.budget.snapshot().in_flight, 5);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_returns_its_last_answer_before_its_deadline() {
    let began = Instant::now();
    let (_client, calls) = Client::with_waiters(Budget::builder(), 50).await;
    for call in calls {
        assert_eq!(call.await.unwrap().unwrap().response, UNAVAILABLE);
    }
    assert!((ms(4_000)..=ms(5_020)).contains(&began.elapsed()));
}

#[tokio::test(start_paused = true)]
async fn after_three_seconds_down_a_failure_returns_at_once() {
    let (client, _calls) = Client::with_waiters(Budget::builder(), 50).await;
    sleep(ms(3_000)).await;
    let began = Instant::now();
    let report = client.call().await;
    assert_eq!((report.attempts, report.stop), (1, Some(Stop::Shedding)));
    assert_eq!(began.elapsed(), ms(10));
}

#[tokio::test(start_paused = true)]
async fn a_refusal_is_a_healthy_answer() {
    let client = Client::default();
    client.dependency.answer(Verdict::refused());
    assert_eq!(count(client.start(100).await, Some(Stop::NotRetryable)).await, 100);
    assert_eq!(client.budget.snapshot().health, Health::Healthy);
}

#[tokio::test(start_paused = true)]
async fn throttling_stops_retries_unless_the_server_invites_them() {
    let client = Client::default();
    client.dependency.answer(THROTTLED);
    assert_eq!(count(client.start(20).await, Some(Stop::Shedding)).await, 20);
    assert_eq!(client.budget.snapshot().health, Health::Shedding);
    assert!(!client.budget.withdraw());

    client.dependency.answer(THROTTLED.retry_after(ms(500)));
    let calls = client.start(30).await;
    client.dependency.answer(OK);
    assert_eq!(count(calls, None).await, 20, "20% of 50 calls, plus 10");
}

#[tokio::test(start_paused = true)]
async fn trouble_is_forgotten_after_a_quiet_spell() {
    for answer in [UNAVAILABLE, THROTTLED] {
        let client = Client::default();
        client.dependency.answer(answer);
        assert_eq!(count(client.start(50).await, None).await, 0);
        assert_ne!(client.budget.snapshot().health, Health::Healthy);

        sleep(Duration::from_secs(20)).await;
        assert_eq!(client.budget.snapshot().health, Health::Healthy);
        let calls = client.start(1).await;
        client.dependency.answer(OK);
        assert_eq!(count(calls, None).await, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_nobody_polls_holds_up_no_other() {
    let client = Client::default();
    client.warm_up(1_000).await;
    client.dependency.answer(UNAVAILABLE);
    let first_eight = client.start(8).await;
    first_eight.iter().for_each(|call| call.abort());
    let mut neglected = Box::pin(client.call());
    tokio::time::timeout(ms(150), &mut neglected).await.unwrap_err();

    let calls = client.start(20).await;
    client.dependency.answer(OK);
    assert_eq!(count(calls, None).await, 20);
}
