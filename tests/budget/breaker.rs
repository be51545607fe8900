//! Failing first attempts fast.

use std::future::pending;

use tokio::time::sleep;
use tower::{BoxError, ServiceBuilder, ServiceExt};
use tower_steady_budget::{BreakerOpen, Budget, BudgetLayer};
use tower_steady_core::{Context, Outcome, Report, Stop};
use tower_steady_deadline::DeadlineLayer;

use crate::support::{Client, OK, UNAVAILABLE, count, ms};

async fn tripped() -> Client {
    let client = Client::new(Budget::builder().breaker(true).ratio(0.0).reserve(0));
    client.dependency.answer(UNAVAILABLE);
    assert_eq!(count(client.start(8).await, Some(Stop::Budget)).await, 8);
    client
}

#[tokio::test(start_paused = true)]
async fn an_open_breaker_sends_nothing_and_says_so() {
    let client = tripped().await;
    let handler = Context::detached();
    let error = handler.scope(client.reply()).await.unwrap_err();
    assert_eq!(error.report(), Report::new(Outcome::NotSent, 0, Some(Stop::BreakerOpen)));
    assert!(error.find::<BreakerOpen>().is_some());
    assert!(client.budget.snapshot().breaker_open);
    assert_eq!(client.dependency.attempts(), 8);
    assert!(handler.child_effects().retries_spent() && !handler.may_have_applied());
}

#[tokio::test(start_paused = true)]
async fn probes_slow_down_and_the_first_success_closes_it() {
    let client = tripped().await;
    for _ in 0..3_000 {
        client.call().await;
        sleep(ms(10)).await;
    }
    assert!((15..=25).contains(&(client.dependency.attempts() - 8)));

    client.dependency.answer(OK);
    sleep(ms(2_000)).await;
    assert_eq!(count(client.start(10).await, Some(Stop::BreakerOpen)).await, 9);
    assert_eq!(count(client.start(10).await, None).await, 10);
}

#[tokio::test(start_paused = true)]
async fn without_it_first_attempts_always_go() {
    let (client, _calls) = Client::with_waiters(Budget::builder(), 50).await;
    assert!(!client.budget.snapshot().breaker_open);
    assert_ne!(client.call().await.attempts, 0);
}

#[tokio::test(start_paused = true)]
async fn it_works_with_no_retry_layer() {
    let budget = Budget::builder().breaker(true).build().unwrap();
    let client = ServiceBuilder::new()
        .layer(BudgetLayer::new(budget))
        .service_fn(|()| async { Err::<(), BoxError>("no route".into()) });
    for call in 1..=10 {
        let error = client.clone().oneshot(()).await.unwrap_err();
        assert_eq!(error.find::<BreakerOpen>().is_some(), call > 8);
    }
}

#[tokio::test(start_paused = true)]
async fn with_no_retry_layer_a_hang_opens_it_but_a_callers_short_deadline_does_not() {
    for (callers_limit, opens) in [(ms(100), false), (ms(9_000), true)] {
        let budget = Budget::builder().breaker(true).build().unwrap();
        let client = ServiceBuilder::new()
            .layer((DeadlineLayer::new(ms(1_000)), BudgetLayer::new(budget.clone())))
            .service_fn(|()| pending::<Result<(), BoxError>>());
        for _ in 0..8 {
            let caller = Context::detached().with_deadline(callers_limit);
            assert!(caller.scope(client.clone().oneshot(())).await.unwrap_err().is_timeout());
        }
        assert_eq!(budget.snapshot().breaker_open, opens);
    }
}
