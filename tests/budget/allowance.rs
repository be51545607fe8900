//! How many retries may go.

use std::{iter, sync::Barrier, thread};

use tokio::time::{Duration, sleep};
use tower::retry::budget::Budget as _;
use tower_steady_budget::Budget;
use tower_steady_core::Stop;

use crate::support::{Client, OK, UNAVAILABLE, count};

fn drain(budget: &Budget) -> usize {
    iter::repeat_with(|| budget.withdraw()).take_while(|granted| *granted).count()
}

#[tokio::test(start_paused = true)]
async fn a_ratio_is_not_rounded_to_a_whole_fraction() {
    for (ratio, calls, retries) in [(0.6, 10, 6), (0.4, 100, 40), (1.0 / 3.0, 9, 3), (2.5, 4, 10)] {
        let budget = Budget::builder().ratio(ratio).reserve(0).build().unwrap();
        (0..calls).for_each(|_| budget.deposit());
        assert_eq!(drain(&budget), retries, "at a ratio of {ratio}");
    }
}

#[tokio::test(start_paused = true)]
async fn six_calls_that_fail_together_on_a_fresh_budget_are_all_retried() {
    let client = Client::default();
    client.dependency.answer(UNAVAILABLE);
    let calls = client.start(6).await;
    client.dependency.answer(OK);
    assert_eq!(count(calls, None).await, 6);
    assert_eq!(client.dependency.attempts(), 12);
}

#[tokio::test(start_paused = true)]
async fn one_call_a_minute_always_gets_its_retries() {
    let client = Client::default();
    client.dependency.answer(UNAVAILABLE);
    for _ in 0..20 {
        assert_eq!(client.call().await.attempts, 3);
        sleep(Duration::from_secs(60)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn calls_refill_a_drained_budget() {
    let client = Client::new(Budget::builder().ratio(0.1));
    assert_eq!(drain(&client.budget), 10);
    client.warm_up(100).await;
    assert_eq!(drain(&client.budget), 10);
}

#[test]
fn racing_threads_lose_no_deposit_and_overdraw_nothing() {
    let budget = Budget::builder().ratio(10.0 / 6_400.0).reserve(0).build().unwrap();
    let barrier = Barrier::new(64);
    let race = || {
        (0..100).for_each(|_| budget.deposit());
        barrier.wait();
        budget.withdraw()
    };
    let granted = thread::scope(|scope| {
        let threads: Vec<_> = (0..64).map(|_| scope.spawn(race)).collect();
        threads.into_iter().map(|thread| usize::from(thread.join().unwrap())).sum::<usize>()
    });
    assert_eq!(granted, 10);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn successes_on_many_threads_are_all_counted() {
    let client = Client::default();
    client.warm_up(5_000).await;
    assert_eq!(client.budget.snapshot().calls, 5_000);
}

#[tokio::test(start_paused = true)]
async fn retries_in_their_backoff_count_against_the_allowance() {
    let client = Client::default();
    client.dependency.answer(UNAVAILABLE);
    let calls = client.start(1_000).await;
    assert_eq!(client.budget.snapshot().available, 0);
    client.dependency.answer(OK);
    assert_eq!(count(calls, None).await, 210);
    assert_eq!(client.dependency.attempts(), 1_210);
}

#[tokio::test(start_paused = true)]
async fn an_empty_budget_sends_the_first_attempt_and_returns_its_answer() {
    let (client, other) = (Client::default(), Client::default());
    drain(&client.budget);
    client.dependency.answer(UNAVAILABLE);
    let reply = client.reply().await.unwrap();
    assert_eq!(reply.response, UNAVAILABLE);
    assert_eq!((reply.report.attempts, reply.report.stop), (1, Some(Stop::Budget)));
    assert_eq!(other.budget.snapshot().available, 10);
}

#[test]
fn a_setting_that_makes_no_sense_is_refused_by_name() {
    let new = Budget::builder;
    let ratios =
        [-0.1, f64::NAN, f64::INFINITY, 1_001.0].map(|ratio| (new().ratio(ratio), "ratio"));
    let limits = [(new().max_in_flight(0), "max_in_flight"), (new().max_waiting(0), "max_waiting")];
    for (settings, name) in ratios.into_iter().chain(limits) {
        assert_eq!(settings.build().unwrap_err().setting(), name);
    }
    let error = Budget::default().dial().limit_ratio(-1.0).unwrap_err();
    assert_eq!(error.to_string(), "`ratio` must be from 0 to 1000, not -1");
}
