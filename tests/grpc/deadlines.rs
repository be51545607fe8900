//! `grpc-timeout` going out, coming in, and crossing to and from HTTP.

use std::{convert::Infallible, iter, time::Duration};

use axum::{Router, routing::any};
use futures_util::{StreamExt, stream};
use hyper_util::{client::legacy, rt::TokioExecutor};
use tokio::time::sleep;
use tonic::{Code, Request, Response, service::Routes, transport::Server};
use tower::{Layer, ServiceExt, service_fn};
use tower_steady::{CallOptions, InboundLayer, Outcome, OutcomeExt, Policy, Stop, http::Body};
use tower_steady_test::{Proxy, serve};

use crate::support::*;

fn within(timeout: Duration) -> Request<String> {
    let mut request = Request::new(String::new());
    request.set_timeout(timeout);
    request
}

fn raw(address: std::net::SocketAddr, timeout: &str) -> http::Request<Body> {
    let request = http::Request::post(format!("http://{address}{PUT}"))
        .header("content-type", "application/grpc")
        .header("grpc-timeout", timeout);
    request.body(vec![0; 5].into()).unwrap()
}

fn http2() -> legacy::Client<legacy::connect::HttpConnector, Body> {
    legacy::Client::builder(TokioExecutor::new()).http2_only(true).build_http()
}

#[tokio::test]
async fn each_attempt_is_told_what_is_left_of_the_soonest_deadline() {
    let pushback = Step::Fail(status(Code::Unavailable, &[("grpc-retry-pushback-ms", "200")]));
    let script = Script::new([pushback]);
    let client = script.client(policy().deadline(ms(8000)));
    client.unary(PUT, within(ms(4000))).await.unwrap();
    client.unary(PUT, within(LONG)).await.unwrap();
    let told: Vec<_> = script.seen().iter().map(|seen| seen.timeout().unwrap()).collect();
    assert!((ms(3000)..=ms(3950)).contains(&told[0]), "{told:?}");
    assert!((ms(7000)..=ms(7950)).contains(&told[2]), "{told:?}");
    assert!(told[1] <= ms(3750) && told[1] > ms(2000), "{told:?}");
}

#[tokio::test]
async fn no_timeout_is_sent_without_a_deadline_or_for_an_endless_stream() {
    let script = Script::new([]);
    script.client(policy()).call(GET).await.unwrap();
    let mut endless = Request::new(String::new());
    endless.extensions_mut().insert(CallOptions::new().endless_response());
    script.client(policy().deadline(LONG)).unary(GET, endless).await.unwrap();
    assert!(script.seen().iter().all(|seen| seen.timeout().is_none()));
}

#[tokio::test]
async fn an_expired_call_fails_unsent() {
    let script = Script::new([]);
    let status = script.client(policy()).unary(SEND, within(Duration::ZERO)).await.unwrap_err();
    assert_eq!((status.code(), script.seen().len()), (Code::DeadlineExceeded, 0));
    assert_eq!(summary(&status), (Outcome::NotSent, 0, Some(Stop::Deadline)));
}

#[tokio::test]
async fn a_deadline_is_deadline_exceeded_whichever_timer_fires() {
    let script = Script::new(iter::repeat_n(Step::Hang, 3));
    // Only the second server has a timer of its own.
    let plain = serve(script.routes());
    let timed = listen(script.routes());
    for address in [plain.address(), timed] {
        let result = Client::new(policy(), address).unary(SEND, within(ms(300))).await;
        assert_eq!(summary(&result), (UNKNOWN, 1, Some(Stop::Deadline)));
        assert_eq!(result.unwrap_err().code(), Code::DeadlineExceeded);
    }
}

#[tokio::test]
async fn an_attempt_that_outlasts_its_timeout_is_retried() {
    let policy = || policy().deadline(LONG).attempt_timeout(ms(200));
    let script = Script::new([Step::Hang]);
    assert_eq!(summary(&script.client(policy()).call(GET).await), (Outcome::Succeeded, 2, None));
    assert!(script.seen()[0].timeout() > Some(LONG - ms(100)), "it is told the call's time");

    let inbound = Script::new([Step::Hang]).routes().layer(InboundLayer::new(LONG));
    let inbound = serve(inbound);
    for address in [listen(Script::new([Step::Hang]).routes()), inbound.address()] {
        let client =
            policy().safety(PUT, tower_steady::Safety::Read).build().unwrap().layer(http2());
        assert_eq!(client.oneshot(raw(address, "20S")).await.report().attempts, 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_servers_cancelled_is_a_timeout_only_when_the_time_it_was_told_is_up() {
    for (after, code, stop) in [(950, "4", Stop::Deadline), (500, "1", Stop::NotRetryable)] {
        let server = service_fn(async |_| {
            sleep(ms(after)).await;
            Ok::<_, Infallible>(tonic::Status::cancelled("Timeout expired").into_http::<String>())
        });
        let client = policy().build().unwrap().layer(server);
        let response = client.oneshot(raw(([127, 0, 0, 1], 0).into(), "1S")).await.unwrap();
        assert_eq!(response.headers()["grpc-status"], code);
        assert_eq!(summary(&response), (UNKNOWN, 1, Some(stop)));
    }
}

#[tokio::test]
async fn a_server_refuses_expired_and_malformed_timeouts_and_answers_its_own_in_grpc() {
    let script = Script::new([Step::Hang]);
    let (address, incoming) = bind();
    let mut server = Server::builder().layer(InboundLayer::new(ms(200)));
    tokio::spawn(server.add_routes(Routes::from(script.routes())).serve_with_incoming(incoming));
    let malformed = ["-1S", "+1S", "1s", "S", ""].map(|timeout| (timeout, "3", 0));
    for (timeout, code, runs) in
        malformed.into_iter().chain([("0n", "4", 0), ("99999999H", "4", 1)])
    {
        let response = http2().request(raw(address, timeout)).await.unwrap();
        assert_eq!(response.status(), 200);
        assert_eq!(response.headers()["content-type"], "application/grpc");
        assert_eq!(response.headers()["grpc-status"], code, "{timeout}");
        assert_eq!(script.seen().len(), runs);
    }
}

#[tokio::test]
async fn a_deadline_crosses_from_http_to_grpc() {
    let script = Script::new([]);
    let ledger = script.client(policy());
    let front =
        Router::new().fallback(any(async move || ledger.call(GET).await.is_ok().to_string()));
    let request = http::Request::get("/").header("request-timeout-ms", 3000).body(Body::empty());
    InboundLayer::new(LONG).layer(front).oneshot(request.unwrap()).await.unwrap();
    let told = script.seen()[0].timeout().unwrap();
    assert!(told <= ms(2950) && told > ms(2000), "{told:?}");
}

#[tokio::test]
async fn a_deadline_crosses_from_grpc_to_http() {
    let back = Proxy::to_service(Router::new(), []);
    let stack = Policy::new("back").internal().build().unwrap();
    let (client, url) = (stack.layer(http2()), back.url("/"));
    let front = routes(move |_| {
        let call = client.clone().oneshot(http::Request::get(&url).body(Body::empty()).unwrap());
        async { Ok(Response::new(stream::iter([Ok(call.await.is_ok().to_string())]).boxed())) }
    });
    let (address, incoming) = bind();
    let mut server = Server::builder().layer(InboundLayer::new(LONG));
    tokio::spawn(server.add_routes(Routes::from(front)).serve_with_incoming(incoming));

    Client::new(policy(), address).unary(GET, within(ms(3000))).await.unwrap();
    let told: u64 = back.seen()[0].header("request-timeout-ms").unwrap().parse().unwrap();
    assert!((2000..=2900).contains(&told), "{told}");
}
