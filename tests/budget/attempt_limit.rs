//! The adaptive limit on attempts in flight.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures_util::{FutureExt, StreamExt, future::join_all, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::time::sleep;
use tower::{BoxError, Layer, service_fn};
use tower_steady::{
    Budget, CallOptions, Error, Outcome, Policy, Retrier, Safety, Stop,
    budget::{AtLimit, BudgetBuilder},
};

use crate::support::ms;

const NEVER: u64 = 1_000_000;

fn reads(budget: BudgetBuilder) -> Retrier {
    let policy = Policy::new("search").deadline(ms(5_000)).budget(budget.build().unwrap());
    policy.retrier(|_| None).unwrap().safety(Safety::Read)
}

/// Makes `count` calls, `apart` milliseconds apart, and returns the errors.
async fn calls(
    client: &Retrier,
    count: u64,
    apart: u64,
    latency: impl Fn(u64) -> u64,
) -> Vec<Error> {
    let call = async |index| {
        sleep(ms(index * apart)).await;
        let reply = |_| sleep(ms(latency(index))).map(Ok::<_, BoxError>);
        client.run(reply).await.err()
    };
    join_all((0..count).map(call)).await.into_iter().flatten().collect()
}

#[tokio::test(start_paused = true)]
async fn eight_timeouts_in_a_row_engage_it_and_a_refused_call_is_not_sent() {
    let client = reads(Budget::builder());
    calls(&client, 7, 1, |_| NEVER).await;
    assert_eq!(client.budget().snapshot().limit, None);
    calls(&client, 1, 1, |_| NEVER).await;
    assert_eq!(client.budget().snapshot().limit, Some(2));

    let refused = calls(&client, 3, 0, |_| 10).await;
    let [error] = &refused[..] else { panic!("{refused:?}") };
    assert_eq!((error.outcome(), error.report().stop), (Outcome::NotSent, Some(Stop::AtLimit)));
    assert!(error.find::<AtLimit>().is_some());

    sleep(ms(10_000)).await;
    assert_eq!(client.budget().snapshot().limit, None);
}

#[tokio::test(start_paused = true)]
async fn it_can_be_switched_off() {
    let client = reads(Budget::builder().adaptive_limit(false));
    calls(&client, 20, 1, |_| NEVER).await;
    assert!(calls(&client, 100, 0, |_| 10).await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_healthy_dependency_is_never_limited_however_slow_bursty_or_mixed() {
    type Traffic = (u64, u64, fn(u64) -> u64, usize);
    let traffic: [Traffic; 4] = [
        (10_000, 0, |index| 10 + index / 5, 0),
        (2_000, 10, |_| 4_900, 0),
        (2_000, 10, |index| if index % 2 == 0 { 10 } else { 4_900 }, 0),
        // Long polls that run out of time, beside a few quick calls.
        (2_001, 10, |index| if index % 50 == 0 { 10 } else { NEVER }, 1_960),
    ];
    for (count, apart, latency, timeouts) in traffic {
        let client = reads(Budget::builder());
        let errors = calls(&client, count, apart, latency).await;
        assert!(errors.iter().all(Error::is_timeout));
        assert_eq!((errors.len(), client.budget().snapshot().limit), (timeouts, None));
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_dependency_outgrows_the_limit_that_an_outage_left() {
    let client = reads(Budget::builder());
    calls(&client, 8, 1, |_| NEVER).await;
    let last_sent = AtomicU64::new(0);
    let errors = calls(&client, 2_000, 50, |index| {
        last_sent.store(index, Relaxed);
        4_000
    });
    let refused = errors.await.len();
    assert_eq!((client.budget().snapshot().limit, last_sent.into_inner()), (None, 1_999));
    assert!(refused < 700, "{refused}");
}

#[tokio::test(start_paused = true)]
async fn streams_that_outlast_the_deadline_are_never_limited() {
    for options in [CallOptions::new(), CallOptions::new().endless_response()] {
        let stack = Policy::new("events").deadline(ms(5_000)).build().unwrap();
        let client = stack.layer(service_fn(async |_| {
            let event =
                |_| sleep(ms(1_000)).map(|()| Ok::<_, BoxError>(Frame::data("event".into())));
            Ok::<_, BoxError>(Response::new(StreamBody::new(
                stream::iter(0..20).then(event).boxed(),
            )))
        }));
        let watch = async |index: u64| {
            sleep(ms(20 * index)).await;
            let request = Request::builder().extension(options.clone()).body(String::new());
            _ = client.send(request.unwrap()).await.unwrap().into_body().collect().await;
            assert_eq!(stack.budget().snapshot().limit, None);
        };
        join_all((0..500).map(watch)).await;
    }
}
