//! What counts for and against a dependency.

use std::{convert::Infallible, future::pending};

use bytes::Bytes;
use futures_util::{future::join_all, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::time::sleep;
use tower::{BoxError, Layer, ServiceBuilder, service_fn};
use tower_steady::{Budget, OutcomeExt, Policy, Stack, budget::Health, http::Body};

use crate::support::ms;

fn with_breaker() -> Stack {
    let budget = Budget::builder().breaker(true).build().unwrap();
    let policy = Policy::new("bank").deadline(ms(1_000)).attempt_timeout(ms(200));
    policy.budget(budget).build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn failures_count_whether_or_not_they_are_retried_and_refusals_do_not() {
    for (status, health) in [(500, Health::Down), (404, Health::Healthy), (302, Health::Healthy)] {
        let stack = with_breaker();
        let client = stack
            .layer(service_fn(async |_| Response::builder().status(status).body(String::new())));
        for _ in 0..8 {
            client.send(Request::post("/").body(Body::empty()).unwrap()).await.unwrap();
        }
        let now = stack.budget().snapshot();
        assert_eq!((now.health, now.breaker_open), (health, health == Health::Down), "{status}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_callers_stalled_upload_is_no_mark_against_the_dependency_but_a_hang_is() {
    let reads_then_hangs = service_fn(async |request: Request<Body>| {
        request.into_body().collect().await?;
        pending::<Result<Response<String>, BoxError>>().await
    });
    let stalled =
        || Body::new(StreamBody::new(stream::pending::<Result<Frame<Bytes>, Infallible>>()));
    for (body, is_blamed) in [(stalled as fn() -> Body, false), (|| Body::from("whole"), true)] {
        let stack = with_breaker();
        let client = stack.layer(reads_then_hangs);
        join_all((0..10).map(|_| client.send(Request::put("/").body(body()).unwrap()))).await;
        let now = stack.budget().snapshot();
        let marks = [now.health != Health::Healthy, now.breaker_open];
        assert_eq!(marks, [is_blamed; 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn time_in_a_rate_limit_inside_the_stack_is_no_mark_against_the_dependency() {
    for apart in [0_u64, 7] {
        let (stack, answer) = (with_breaker(), async |request: Request<Body>| {
            request.into_body().collect().await?;
            sleep(ms(1)).await;
            Ok::<_, BoxError>(Response::new(String::new()))
        });
        let paced = ServiceBuilder::new().buffer(1_000).rate_limit(1, ms(30)).service_fn(answer);
        let client = stack.layer(paced);
        let call = async |index: u64| {
            sleep(ms(index * apart)).await;
            let result = client.send(Request::new(Body::empty())).await;
            let now = stack.budget().snapshot();
            assert_eq!((now.health, now.breaker_open, now.limit), (Health::Healthy, false, None));
            assert_eq!(result.report().attempts, 1);
            result.is_err()
        };
        let timed_out = join_all((0..200).map(call)).await.into_iter().filter(|&it| it).count();
        assert!((100..180).contains(&timed_out), "{timed_out}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_connection_that_never_opens_is_a_mark_against_it() {
    let (stack, connects) = (with_breaker(), async |request: Request<Body>| {
        if request.uri() == "/later" {
            pending::<()>().await;
        }
        Ok::<_, BoxError>(Response::new(String::new()))
    });
    let client = stack.layer(service_fn(connects));
    let call = |path| client.send(Request::get(path).body(Body::empty()).unwrap());
    join_all((0..10).map(|_| call("/"))).await;
    sleep(ms(200)).await;
    join_all((0..10).map(|_| call("/later"))).await;
    assert!(stack.budget().snapshot().breaker_open);
}
