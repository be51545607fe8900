//! Changing a live budget.

use tokio::time::{Instant, sleep};
use tower_steady_budget::{Budget, Dial, Health};
use tower_steady_core::Stop;

use crate::support::{Client, OK, UNAVAILABLE, count, ms};

#[tokio::test(start_paused = true)]
async fn switching_off_ends_waiting_calls_at_once() {
    let (client, calls) = Client::with_waiters(Budget::builder(), 50).await;
    let (at, attempts) = (Instant::now(), client.dependency.attempts());
    client.budget.dial().switch_off();
    assert_eq!(count(calls, Some(Stop::Budget)).await, 50);
    assert_eq!((Instant::now(), client.dependency.attempts()), (at, attempts));
}

#[tokio::test(start_paused = true)]
async fn switching_off_cuts_a_long_backoff_short() {
    let client = Client::default();
    client.dependency.answer(UNAVAILABLE.retry_after(ms(3_000)));
    let (calls, at) = (client.start(1).await, Instant::now());
    client.budget.dial().switch_off();
    assert_eq!(count(calls, Some(Stop::Budget)).await, 1);
    assert_eq!(Instant::now(), at);
}

#[tokio::test(start_paused = true)]
async fn a_lower_ratio_turns_away_the_waiters_that_no_longer_fit() {
    let (client, calls) = Client::with_waiters(Budget::builder(), 100).await;
    client.budget.dial().limit_ratio(0.02).unwrap();
    sleep(ms(1)).await;
    assert_eq!(client.budget.snapshot().waiting, 32, "2% of 1,100 calls, plus 10");
    client.dependency.answer(OK);
    assert_eq!(count(calls, None).await, 32);
}

#[tokio::test(start_paused = true)]
async fn a_shared_dial_governs_its_members_and_no_others() {
    let [early, late, stranger] = [(); 3].map(|()| Client::default());
    let all = Dial::new();
    all.attach(&early.budget);
    all.switch_off();
    all.attach(&late.budget);
    for (client, attempts) in [(&early, 1), (&late, 1), (&stranger, 3)] {
        client.dependency.answer(UNAVAILABLE);
        assert_eq!(client.call().await.attempts, attempts);
    }

    late.budget.dial().switch_off();
    all.reset();
    assert_eq!((early.call().await.attempts, late.call().await.attempts), (3, 1));
}

#[tokio::test(start_paused = true)]
async fn new_settings_keep_the_counts_the_health_the_waiters_and_the_dial() {
    let (client, calls) = Client::with_waiters(Budget::builder(), 50).await;
    client.budget.dial().limit_ratio(0.4).unwrap();
    client.budget.reconfigure(Budget::builder().ratio(0.9).breaker(true)).unwrap();
    sleep(ms(1)).await;
    let now = client.budget.snapshot();
    assert_eq!((now.calls, now.health, now.waiting, now.ratio), (1_050, Health::Down, 50, 0.4));
    assert!(now.breaker_open);
    client.dependency.answer(OK);
    assert_eq!(count(calls, None).await, 50);
}
