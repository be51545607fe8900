//! A full server turns retries away before first attempts.

use std::future::pending;

use axum::{Router, response::Response};
use http::Method;
use tokio::{task::JoinSet, time::sleep};
use tower::ServiceExt;
use tower_steady::{Outcome, OutcomeExt, Stop, http::Problem};

use crate::support::{Dependency, LIMIT, header, inbound, ms, policy, request};

/// A server with room for eight requests, which `running` of them are taking up.
async fn busy(running: usize) -> (Router, JoinSet<()>) {
    let handler = async |method: Method| {
        if method == Method::GET {
            pending::<()>().await;
        }
    };
    let server = Router::new().fallback(handler).layer(inbound().shed_above(8));
    let hang = || server.clone().oneshot(request(Method::GET, &[]));
    let tasks = (0..running).map(|_| hang()).map(async |call| _ = call.await).collect();
    sleep(ms(1)).await;
    (server, tasks)
}

async fn post(server: &Router, headers: &[(&str, &str)]) -> Response {
    server.clone().oneshot(request(Method::POST, headers)).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn retries_are_shed_before_first_attempts() {
    let firsts = [("retry-attempt", "0"), ("retry-attempt", "x"), ("x-envoy-attempt-count", "1")];
    let retries = [
        ("retry-attempt", "1"),
        ("grpc-previous-rpc-attempts", "2"),
        ("x-envoy-attempt-count", "2"),
    ];
    for (running, first, retry) in [(5, 200, 200), (6, 200, 503), (7, 200, 503), (8, 503, 503)] {
        let (server, _tasks) = busy(running).await;
        assert_eq!(post(&server, &[]).await.status(), first);
        for (headers, status) in [(firsts, first), (retries, retry)] {
            for header in headers {
                assert_eq!(post(&server, &[header]).await.status(), status, "{running} {header:?}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn what_is_shed_is_marked_as_not_sent_and_not_to_be_retried() {
    let (server, _tasks) = busy(8).await;
    let response = Dependency::on(policy("busy"), server).call(Method::POST).await.unwrap();
    assert_eq!(Problem::of(response.headers()), Some(Problem::Overloaded));
    let report = response.report();
    assert_eq!((report.outcome, report.attempts), (Outcome::NotSent, 1));
    assert_eq!(report.stop, Some(Stop::ServerSaidNo));

    let (server, _tasks) = busy(8).await;
    let response = post(&server, &[("content-type", "application/grpc")]).await;
    assert_eq!(header(&response, "grpc-status"), Some("14"));
    assert_eq!(header(&response, "grpc-retry-pushback-ms"), Some("-1"));
}

#[tokio::test(start_paused = true)]
async fn room_comes_back_when_requests_are_cancelled_or_time_out() {
    let (server, mut tasks) = busy(8).await;
    tasks.shutdown().await;
    assert_eq!(post(&server, &[("retry-attempt", "1")]).await.status(), 200);

    let (server, _tasks) = busy(8).await;
    sleep(LIMIT).await;
    assert_eq!(post(&server, &[("retry-attempt", "1")]).await.status(), 200);
}
