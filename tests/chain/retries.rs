//! Retries do not multiply down a chain.

use std::{future::pending, iter, time::Duration};

use axum::Router;
use futures_util::future::join_all;
use http::{HeaderMap, Method, StatusCode};
use tokio::time::{Instant, sleep};
use tower_steady::{OutcomeExt, Policy, Stop};
use tower_steady_test::{Fault, Proxy, serve};

use crate::support::{Dependency, Log, header, inbound, ms, policy, request};

/// The attempts that a failing service sees for one call through three retrying ones.
async fn attempts_at_the_end(marked: bool) -> usize {
    let last = Proxy::to_service(Router::new(), iter::repeat(Fault::status(503)));
    let (mut origin, mut servers) = (last.url(""), Vec::new());
    for _ in 0..3 {
        // A new stack for each call, so that no budget hides what the mark does.
        let relay = move || Dependency::at(policy("next"), origin).status(Method::GET);
        let router = Router::new().fallback(relay);
        let server = serve(if marked { router.layer(inbound()) } else { router });
        origin = server.url("");
        servers.push(server);
    }
    let caller = Dependency::at(policy("first").max_attempts(1), origin);
    assert_eq!(caller.status(Method::GET).await, 503);
    last.seen().len()
}

#[tokio::test]
async fn three_retrying_services_send_three_attempts_and_not_twenty_seven() {
    assert_eq!(attempts_at_the_end(true).await, 3);
    assert_eq!(attempts_at_the_end(false).await, 27);
}

#[tokio::test(start_paused = true)]
async fn the_mark_reaches_the_first_caller_through_every_hop() {
    let mut server = Router::new().fallback(StatusCode::SERVICE_UNAVAILABLE);
    for _ in 0..3 {
        server = Dependency::on(policy("next"), server).relay().layer(inbound());
    }
    let response = Dependency::on(policy("first"), server).call(Method::GET).await.unwrap();
    assert_eq!(header(&response, "should-retry"), Some("false"));
    assert_eq!((response.report().attempts, response.report().stop), (1, Some(Stop::ServerSaidNo)));
}

#[tokio::test(start_paused = true)]
async fn a_failure_that_nobody_below_retried_is_left_to_the_caller() {
    let failing = Router::new().fallback(StatusCode::SERVICE_UNAVAILABLE);
    let server = Dependency::on(policy("next").max_attempts(1), failing).relay().layer(inbound());
    let report = Dependency::on(policy("first"), server).call(Method::GET).await.report();
    assert_eq!((report.attempts, report.stop), (3, Some(Stop::Attempts)));
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_gets_by_without_its_dependency_is_not_marked() {
    let failing = Router::new().fallback(StatusCode::SERVICE_UNAVAILABLE);
    let optional = Dependency::on(policy("next"), failing);
    let server = Router::new().fallback(async move || _ = optional.call(Method::GET).await);
    let response = Dependency::on(policy("first"), server.layer(inbound())).call(Method::GET).await;
    assert_eq!(header(&response.unwrap(), "should-retry"), None);
}

const CALLS: usize = 2_000;
const DEADLINE: Duration = Duration::from_secs(5);

/// Sends 100 calls a second for 20 s through three services, the last of which calls a
/// service that hangs three times at once. Gives the attempts that it sees.
async fn attempts_at_a_hanging_service(max_attempts: u32, timeouts: [Option<u64>; 4]) -> usize {
    let policy = |timeout: Option<u64>| {
        let policy = Policy::new("next").internal().max_attempts(max_attempts).seeded(1);
        timeout.map(ms).into_iter().fold(policy, Policy::attempt_timeout)
    };
    let (start, ages) = (Instant::now(), Log::new());
    let log = ages.clone();
    let hanging = Router::new().fallback(async move |headers: HeaderMap| {
        let began = ms(headers["began"].to_str().unwrap().parse().unwrap());
        log.push(start.elapsed() - began);
        pending::<()>().await;
    });
    let read =
        |next: &Dependency, began: &str| next.send(request(Method::GET, &[("began", began)]));
    let mut server = hanging;
    for (timeout, width) in [(timeouts[3], 3), (timeouts[2], 1), (timeouts[1], 1)] {
        let next = Dependency::far(policy(timeout), server, ms(1));
        let fan_out = async move |headers: HeaderMap| {
            join_all((0..width).map(|_| read(&next, headers["began"].to_str().unwrap()))).await;
            StatusCode::GATEWAY_TIMEOUT
        };
        server = Router::new().fallback(fan_out).layer(inbound());
    }
    let caller = Dependency::far(policy(timeouts[0]).deadline(DEADLINE), server, ms(1));
    let mut calls = Vec::new();
    for _ in 0..CALLS {
        calls.push(tokio::spawn(read(&caller, &start.elapsed().as_millis().to_string())));
        sleep(ms(10)).await;
    }
    join_all(calls).await;
    sleep(DEADLINE).await;

    let ages = ages.take();
    assert!(ages.iter().all(|&age| age < DEADLINE), "an attempt came after its caller's deadline");
    ages.len()
}

#[tokio::test(start_paused = true)]
async fn a_fan_out_to_a_service_that_hangs_adds_under_a_tenth() {
    let unretried = CALLS * 3;
    assert_eq!(attempts_at_a_hanging_service(1, [None; 4]).await, unretried);
    for timeouts in [
        [Some(1_000); 4],
        [Some(2_000), Some(1_500), Some(1_000), Some(200)],
        [Some(500), Some(1_000), Some(1_500), Some(2_000)],
        [Some(1_000), None, None, None],
        [None, None, None, Some(1_000)],
    ] {
        let ratio = attempts_at_a_hanging_service(3, timeouts).await as f64 / unretried as f64;
        println!("attempt timeouts {timeouts:?}: {ratio:.4} attempts for each unretried one");
        assert!((1.0..=1.1).contains(&ratio));
    }
}

#[tokio::test]
async fn retries_of_refused_streams_are_charged() {
    use hyper_util::{client::legacy::Client, rt::TokioExecutor};
    use tower::Layer;
    use tower_steady_test::{Fault, Proxy};

    let server = Proxy::to_service(Router::new(), [Fault::Refuse, Fault::Refuse]);
    let stack = policy("full").honours_refused_stream().build().unwrap();
    let client = stack.layer(Client::builder(TokioExecutor::new()).http2_only(true).build_http());
    client.send(http::Request::post(server.url("/")).body(String::new()).unwrap()).await.unwrap();
    assert_eq!((server.seen().len(), stack.budget().snapshot().retries), (3, 2));
}
