//! Attempts that run side by side, and copies that arrive after their call has ended.

use std::{
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::stream;
use http::{Request, Response};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tokio::time::sleep;
use tower::{Layer, ServiceBuilder, service_fn};
use tower_steady::{BoxError, Endpoints, Hedge, OutcomeExt, Policy, http::Body};
use tower_steady_test::Fault;

use crate::{
    mock::{Mock, send},
    support::*,
};

/// PUTs the versions 1 to 1,000 in turn over a network that holds one request in twenty back, and
/// counts those that overwrote a later version, though their own call had succeeded.
async fn stale_overwrites(policy: Policy, inner_timeout: Duration) -> usize {
    let (arrivals, network) =
        (Arc::new(Mutex::new(Vec::new())), Mutex::new(SmallRng::seed_from_u64(1)));
    let server = service_fn(|request: Request<Body>| {
        let version: u32 = request.headers()["version"].to_str().unwrap().parse().unwrap();
        let delay = millis(if network.lock().unwrap().random_ratio(1, 20) { 900 } else { 10 });
        let arrivals = arrivals.clone();
        // Dropping the attempt does not call its request back.
        let delivery = tokio::spawn(async move {
            sleep(delay).await;
            arrivals.lock().unwrap().push(version);
            Response::new(Body::empty())
        });
        async { Ok::<_, BoxError>(delivery.await?) }
    });
    let transport = ServiceBuilder::new().timeout(inner_timeout).service(server);
    let (client, mut confirmed) =
        (policy.deadline(secs(5)).build().unwrap().layer(transport), Vec::new());
    for version in 1..=1_000 {
        let result =
            client.send(put().header("version", version).body(Body::empty()).unwrap()).await;
        confirmed.extend((!result.outcome().is_unknown()).then_some(version));
    }
    sleep(secs(1)).await;
    assert!(confirmed.len() > 900);
    let arrivals = arrivals.lock().unwrap();
    arrivals.windows(2).filter(|pair| pair[1] < pair[0] && confirmed.contains(&pair[1])).count()
}

#[tokio::test(start_paused = true)]
async fn no_timeout_or_hedge_lets_an_old_put_overwrite_a_newer_one() {
    let replicas = Endpoints::new(["http://a.test", "http://b.test"]).unwrap().seeded(1);
    let counts = [
        stale_overwrites(plain().attempt_timeout(millis(100)), DAY).await,
        stale_overwrites(plain().attempt_timeout(millis(100)).endpoints(replicas), DAY).await,
        stale_overwrites(plain().idle_timeout(millis(100)), DAY).await,
        stale_overwrites(
            plain().hedge(Hedge::after(millis(100)).including_repeatable_writes()),
            DAY,
        )
        .await,
        stale_overwrites(plain(), millis(100)).await,
    ];
    assert_eq!(counts, [0; 5]);
}

#[tokio::test(start_paused = true)]
async fn a_slow_put_is_waited_for_unless_it_has_a_key() {
    let story = async |policy: Policy| {
        let mock = Mock::new([Fault::Stall(secs(2))]);
        (mock.story(policy.attempt_timeout(secs(1)), put()).await, mock.now() / 1000)
    };
    assert_eq!(story(plain()).await, ("200 succeeded, sent 1".into(), 2));
    assert_eq!(story(deduping().keyed("/things")).await, ("200 succeeded, sent 2".into(), 1));
}

#[tokio::test(start_paused = true)]
async fn a_failure_ends_a_call_only_when_no_other_attempt_is_open() {
    for status in [500, 404] {
        for policy in [plain().hedge(Hedge::after(secs(1))), plain().attempt_timeout(secs(1))] {
            let policy = policy.deadline(secs(5));
            let mock = Mock::new([Fault::Stall(secs(3)), Fault::status(status)]);
            assert_eq!(mock.story(policy.clone(), get()).await, "200 succeeded, sent 2");

            // If the other never answers, the caller still gets the response that there was.
            let story = Mock::new([HANG, Fault::status(status)]).story(policy, get()).await;
            assert_eq!(story, format!("{status} failed, sent 2, stop not-retryable"));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_report_says_when_an_earlier_copy_may_still_arrive() {
    for (policy, head, fault, expected) in [
        (plain(), put(), Fault::Reset, true),
        (plain(), put(), Fault::status(504), true),
        (plain(), put(), Fault::status(429), false),
        (plain(), get(), Fault::Reset, false),
        (deduping(), post(), Fault::Reset, false),
    ] {
        let client = policy.build().unwrap().layer(Mock::new([fault]));
        let report = client.send(head.body(Body::empty()).unwrap()).await.report();
        assert_eq!((report.attempts, report.may_apply_again), (2, expected));
        assert_eq!(report.to_string().contains("may still apply"), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_is_sent_after_a_final_answer() {
    let policy = deduping().deadline(secs(30)).attempt_timeout(secs(1)).idle_timeout(secs(5));
    let story = Mock::new([HANG, Fault::status(400)]).story(policy, post()).await;
    assert_eq!(story, "400 unknown, sent 2, stop not-retryable");
}

#[tokio::test(start_paused = true)]
async fn a_success_whose_body_is_cut_still_tells_of_an_earlier_copy() {
    let attempts = Mutex::new(0..);
    let server = service_fn(async |_| {
        let reset = || BoxError::from(io::Error::from(io::ErrorKind::ConnectionReset));
        let is_first = attempts.lock().unwrap().next() == Some(0);
        if is_first {
            Err(reset())
        } else {
            Ok(Response::new(framed(stream::iter([Err(reset())]))))
        }
    });
    let report = send(plain().collect_up_to(1 << 10), server, put(), Body::empty()).await.report();
    assert_eq!((report.outcome.as_str(), report.may_apply_again), ("succeeded", true));
}
