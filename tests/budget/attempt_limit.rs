//! The adaptive limit on attempts in flight.

use std::{
    cell::RefCell,
    iter,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, future::join_all, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tokio::time::{Instant, sleep};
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

/// 200 calls a second for `seconds`, to a queue that serves 100 a second.
async fn overload(client: &Retrier, seconds: u64) -> Vec<Error> {
    let (start, busy_until) = (Instant::now(), AtomicU64::new(0));
    let queue = |_| {
        let now = start.elapsed().as_millis() as u64;
        busy_until.fetch_max(now, Relaxed);
        busy_until.fetch_add(10, Relaxed) + 10 - now
    };
    calls(client, seconds * 200, 5, queue).await
}

#[tokio::test(start_paused = true)]
async fn a_growing_queue_engages_it_and_a_refused_call_is_not_sent() {
    let client = reads(Budget::builder());
    let errors = overload(&client, 30).await;
    let refused = errors.last().unwrap();
    assert_eq!((refused.outcome(), refused.report().stop), (Outcome::NotSent, Some(Stop::AtLimit)));
    assert!(refused.find::<AtLimit>().is_some());
    assert!(errors.len() < 3_000, "{}", errors.len());
    assert!(client.budget().snapshot().limit.is_some());

    sleep(ms(16_000)).await;
    assert_eq!(client.budget().snapshot().limit, None);
}

#[tokio::test(start_paused = true)]
async fn it_can_be_switched_off() {
    let client = reads(Budget::builder().adaptive_limit(false));
    assert!(overload(&client, 30).await.iter().all(Error::is_timeout));
}

#[tokio::test(start_paused = true)]
async fn a_client_too_busy_to_follow_its_attempts_still_finds_a_queue() {
    let client = reads(Budget::builder());
    assert!(calls(&client, 6_000, 1, |_| 10).await.is_empty());
    assert!(overload(&client, 30).await.len() < 3_000);
}

#[tokio::test(start_paused = true)]
async fn a_pause_leaves_no_limit_on_a_mix_of_slow_and_quick_replies() {
    let with_nothing_set = Policy::new("search").retrier(|_| None).unwrap();
    for (client, slow, apart) in
        [(reads(Budget::builder()), 3_000, 10), (with_nothing_set, 20_000, 70)]
    {
        let pause = 1_000 * apart..2_000 * apart;
        let latency = |index: u64| {
            let waits =
                if pause.contains(&(index * apart)) { pause.end - index * apart } else { 0 };
            waits + if index.is_multiple_of(10) { 20 } else { slow }
        };
        let errors = calls(&client, 6_000, apart, latency).await;
        assert!(!errors.is_empty() && errors.iter().all(Error::is_timeout));
    }
}

#[tokio::test(start_paused = true)]
async fn calls_that_hang_do_not_limit_those_that_are_answered_promptly() {
    for (hung, apart) in [(8, 0), (8, 6_000), (500, 50)] {
        let client = reads(Budget::builder());
        assert_eq!(calls(&client, hung, apart, |_| NEVER).await.len() as u64, hung);
        assert!(calls(&client, 100, 0, |_| 10).await.is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn a_route_that_starts_to_hang_beside_a_slow_one_limits_no_healthy_call() {
    let rng = RefCell::new(SmallRng::seed_from_u64(1));
    let latency = |index| match rng.borrow_mut().random_range(0..100) {
        0..60 if index >= 600 => NEVER,
        90.. => 4_000,
        _ => 100,
    };
    let errors = calls(&reads(Budget::builder()), 6_000, 50, latency).await;
    assert!(errors.len() > 3_000 && errors.iter().all(Error::is_timeout));
}

#[tokio::test(start_paused = true)]
async fn a_route_that_slows_and_then_hangs_limits_no_other_route() {
    for (hung_of_ten, apart) in [(5, 200), (5, 10), (7, 10)] {
        let latency = |index: u64| match index % 10 < hung_of_ten {
            true => 200 + (index * apart).saturating_sub(20_000) / 2,
            false => 50,
        };
        let errors = calls(&reads(Budget::builder()), 60_000 / apart, apart, latency).await;
        assert!(
            !errors.is_empty() && errors.iter().all(Error::is_timeout),
            "{hung_of_ten} {apart}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn traffic_and_latency_that_rise_together_with_no_queue_are_not_limited() {
    for (growth, seconds) in [(2.0, 10.0), (3.0, 10.0), (10.0, 10.0), (10.0, 3.0)] {
        let client = reads(Budget::builder());
        let risen = |at: f64| ((at - 15.0) / seconds).clamp(0.0, 1.0);
        let next = |&at: &f64| Some(at + 0.01 / (1.0 + (growth - 1.0) * risen(at)));
        let call = async |at: f64| {
            sleep(Duration::from_secs_f64(at)).await;
            let latency = Duration::from_secs_f64(0.5 + 3.0 * risen(at));
            client.run(|_| sleep(latency).map(Ok::<_, BoxError>)).await
        };
        let arrivals = iter::successors(Some(0.0), next).take_while(|&at| at < 22.0 + seconds);
        let ended = join_all(arrivals.map(call)).await;
        assert!(ended.iter().all(Result::is_ok), "{growth} times over {seconds} s");
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_that_does_not_help_lifts_within_ten_deadlines() {
    // Answers slow down as a queue's would, and from then on nearly all of them never come.
    let latency = |index: u64| match index {
        ..1_000 => 100,
        1_000..1_200 => 100 + 24 * (index - 1_000),
        _ if index.is_multiple_of(20) => 100,
        _ => NEVER,
    };
    let client = reads(Budget::builder());
    let limited = async {
        sleep(ms(45_000)).await;
        let at_first = client.budget().snapshot().limit.is_some();
        sleep(ms(35_000)).await;
        (at_first, client.budget().snapshot().limit.is_some())
    };
    assert_eq!(tokio::join!(calls(&client, 3_400, 25, latency), limited).1, (true, false));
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
