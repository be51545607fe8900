//! Bounds on waiters, retries in flight and memory.

use allocation_counter::measure;
use tokio::{runtime, time::sleep};
use tower::{BoxError, Service, ServiceBuilder, ServiceExt};
use tower_steady_budget::{Budget, BudgetLayer};
use tower_steady_core::Stop;

use crate::support::{Client, OK, REFUSED, count, ms};

fn paused() -> runtime::Runtime {
    runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn retries_in_flight_are_limited_and_the_rest_wait_for_a_place() {
    let (client, calls) = Client::with_waiters(Budget::builder().max_in_flight(3), 60).await;
    client.dependency.answer(OK);
    let mut most = 0;
    for _ in 0..1_000 {
        sleep(ms(1)).await;
        most = most.max(client.budget.snapshot().in_flight);
    }
    assert_eq!((most, count(calls, None).await), (3, 60));
}

#[tokio::test(start_paused = true)]
async fn cancelled_calls_give_everything_back() {
    let (client, calls) = Client::with_waiters(Budget::builder(), 50).await;
    client.dependency.answer(OK);
    client.warm_up(5).await;
    sleep(ms(1)).await;
    calls.iter().for_each(|call| call.abort());
    sleep(ms(1)).await;
    let left = client.budget.snapshot();
    assert_eq!((left.waiting, left.in_flight, left.retries), (0, 0, 5));
    assert_eq!(left.available, 1_055 / 5 + 10 - 5);
}

#[test]
fn a_hundred_thousand_failures_wait_in_bounded_memory_and_return_it() {
    let runtime = paused();
    let client = runtime.block_on(async { Client::default() });
    // Fills the runtime's queues and this thread's pool of timers, which both stay.
    runtime.block_on(client.warm_up(100_000));
    let let_timers_fire = || runtime.block_on(async { sleep(ms(10_000)).await });
    let_timers_fire();

    let mut calls = Vec::new();
    let held = measure(|| {
        client.dependency.answer(REFUSED);
        calls = runtime.block_on(client.start(100_000));
        calls.retain(|call| !call.is_finished());
        calls.shrink_to_fit();
    });
    assert_eq!((calls.len(), client.budget.snapshot().waiting), (10_000, 10_000));

    let returned = measure(|| {
        client.dependency.answer(OK);
        assert_eq!(runtime.block_on(count(calls, None)), 10_000);
        let_timers_fire();
    });
    let left = client.budget.snapshot();
    assert_eq!((left.waiting, left.in_flight), (0, 0));
    assert!(held.bytes_current < 10_000 * 2_048, "{held:?}");
    assert!(held.bytes_current + returned.bytes_current < 16_384, "{returned:?}");
}

#[tokio::test(start_paused = true)]
async fn a_full_queue_refuses_at_once() {
    let client = Client::new(Budget::builder().max_waiting(5));
    client.dependency.answer(REFUSED);
    let mut calls = client.start(20).await;
    calls.retain(|call| call.is_finished());
    assert_eq!(count(calls, Some(Stop::Budget)).await, 15);
}

#[test]
fn a_warm_success_allocates_nothing() {
    let runtime = paused();
    let mut client = ServiceBuilder::new()
        .layer(BudgetLayer::default())
        .service_fn(|()| async { Ok::<_, BoxError>(()) });
    let mut calls = |count| {
        runtime.block_on(async {
            for _ in 0..count {
                client.ready().await.unwrap().call(()).await.unwrap();
                sleep(ms(10)).await;
            }
        });
    };
    calls(2);
    assert_eq!(measure(|| calls(3_000)).count_total, 0);
}
