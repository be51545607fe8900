//! A caller's time, and its leaving, travel down.

use std::{convert::Infallible, future::pending, time::Duration};

use axum::{Router, body::to_bytes, response::Response};
use http::{HeaderMap, Method, StatusCode};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep, timeout},
};
use tower::{Layer, ServiceExt, service_fn};
use tower_steady::{Context, InboundLayer, Outcome, OutcomeExt, Policy, Stop, http::Problem};
use tower_steady_test::serve;

use crate::support::{Dependency, LIMIT, Log, header, inbound, ms, policy, request, time_left};

/// The time that a handler gets for a request with these headers, or the answer if it never ran.
async fn granted(layer: InboundLayer, headers: &[(&str, &str)]) -> Result<Duration, Response> {
    let log = Log::new();
    let noted = log.clone();
    let server = Router::new().fallback(async move || noted.push(time_left())).layer(layer);
    let response = server.oneshot(request(Method::POST, headers)).await.unwrap();
    log.take().pop().ok_or(response)
}

#[tokio::test(start_paused = true)]
async fn a_callers_timeout_is_clamped_to_the_servers_own() {
    let huge = "9".repeat(5_000);
    for (headers, time) in [
        (&[][..], LIMIT),
        (&[("grpc-timeout", "1H")], LIMIT),
        (&[("grpc-timeout", "99999999H")], LIMIT),
        (&[("request-timeout-ms", "18446744073709551616")], LIMIT),
        (&[("request-timeout-ms", &huge)], LIMIT),
        (&[("grpc-timeout", "200m")], ms(200)),
        (&[("request-timeout-ms", " 0200.0 ")], ms(200)),
        (&[("x-envoy-expected-rq-timeout-ms", "200")], ms(200)),
        (&[("request-timeout-ms", "900, 200")], ms(200)),
        (&[("request-timeout-ms", "900"), ("request-timeout-ms", "200")], ms(200)),
        (&[("request-timeout-ms", "900"), ("grpc-timeout", "200m")], ms(200)),
    ] {
        assert_eq!(granted(inbound(), headers).await.unwrap(), time, "{headers:?}");
    }
    let unlimited = InboundLayer::new(Duration::MAX);
    assert!(granted(unlimited, &[("request-timeout-ms", &huge)]).await.unwrap() > LIMIT);
}

#[tokio::test(start_paused = true)]
async fn a_malformed_timeout_is_refused_by_name() {
    let millis = ["", "-1", "+1", "1e3", "nan", "inf", "5s", ".", "1.2.3", "200,"];
    let grpc = ["", "200", "-1S", "1s", "100000000S"];
    let cases = millis.map(|text| ("request-timeout-ms", text)).into_iter();
    for (name, text) in cases.chain(grpc.map(|text| ("grpc-timeout", text))) {
        let response = granted(inbound(), &[(name, text)]).await.expect_err(text);
        assert_eq!(response.status(), 400);
        assert_eq!(Problem::of(response.headers()), Some(Problem::MalformedTimeout));
        assert_eq!(header(&response, "request-outcome"), Some("not-sent"));
        let body = to_bytes(response.into_body(), 1024).await.unwrap();
        assert!(str::from_utf8(&body).unwrap().contains(&format!("`{name}` must be")));
    }
}

#[tokio::test(start_paused = true)]
async fn expired_work_is_refused_unstarted() {
    let response = granted(inbound(), &[("request-timeout-ms", "0")]).await.unwrap_err();
    assert_eq!(response.status(), 504);
    assert_eq!(header(&response, "request-outcome"), Some("not-sent"));
}

/// Notes the timeout that each request announces.
fn listener(log: Log<Option<Duration>>) -> Router {
    Router::new().fallback(async move |headers: HeaderMap| {
        let told = headers.get("request-timeout-ms");
        log.push(told.map(|told| ms(told.to_str().unwrap().parse().unwrap())));
    })
}

#[tokio::test(start_paused = true)]
async fn the_next_hop_is_told_what_is_left_less_a_margin() {
    for (policy, asked, told) in [
        (policy("next"), "200m", Some(95)),
        (policy("next").deadline(ms(9_000)), "200m", Some(95)),
        (policy("next").deadline(ms(40)), "200m", Some(38)),
        (policy("next"), "1H", Some(29_850)),
        (Policy::new("external"), "200m", None),
    ] {
        let log = Log::new();
        let next = Dependency::on(policy, listener(log.clone()));
        let server = Router::new().fallback(async move || {
            sleep(ms(100)).await;
            next.status(Method::GET).await
        });
        let call = request(Method::GET, &[("grpc-timeout", asked)]);
        server.layer(inbound()).oneshot(call).await.unwrap();
        assert_eq!(log.take(), [told.map(ms)]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_timeout_is_a_length_of_time_so_no_senders_clock_matters() {
    for date in ["Thu, 01 Jan 1970 00:00:00 GMT", "Fri, 01 Jan 2100 00:00:00 GMT"] {
        let log = Log::new();
        let noted = log.clone();
        let server = Router::new().fallback(async move || noted.push(time_left()));
        let caller = Dependency::on(policy("next").deadline(ms(10_000)), server.layer(inbound()));
        caller.send(request(Method::GET, &[("date", date)])).await.unwrap();
        assert_eq!(log.take(), [ms(9_950)]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_outruns_its_time_is_dropped_and_its_outcome_unknown() {
    let (server, start) = (Router::new().fallback(pending::<()>).layer(inbound()), Instant::now());
    let caller = Dependency::on(policy("next").deadline(ms(1_000)), server);
    let response = caller.call(Method::POST).await.unwrap();
    assert_eq!((response.status().as_u16(), start.elapsed()), (504, ms(950)));
    assert!(response.outcome().is_unknown());
}

#[tokio::test(start_paused = true)]
async fn a_call_made_after_the_deadline_is_not_sent() {
    let log = Log::new();
    let next = Dependency::on(policy("next"), listener(log.clone()));
    let late = Context::current().with_deadline(ms(100)).scope(async {
        sleep(ms(100)).await;
        next.call(Method::POST).await.report()
    });
    let report = late.await;
    assert_eq!((report.outcome, report.stop), (Outcome::NotSent, Some(Stop::Deadline)));
    assert_eq!(log.take(), []);
}

#[tokio::test(start_paused = true)]
async fn a_deadline_crosses_spawn_only_when_it_is_carried() {
    let log = Log::new();
    let next = Dependency::on(policy("next"), listener(log.clone()));
    let server = Router::new().fallback(async move || {
        _ = tokio::spawn(next.call(Method::GET)).await;
        _ = tokio::spawn(Context::current().scope(next.call(Method::GET))).await;
    });
    let call = request(Method::GET, &[("request-timeout-ms", "200")]);
    server.layer(inbound()).oneshot(call).await.unwrap();
    assert_eq!(log.take(), [None, Some(ms(190))]);
}

#[tokio::test]
async fn a_plain_hyper_service_passes_its_callers_deadline_on() {
    let log = Log::new();
    let last = serve(listener(log.clone()));
    let next = Dependency::at(policy("last"), last.url(""));
    let server = serve(inbound().layer(service_fn(move |_| {
        let call = next.call(Method::GET);
        async { Ok::<_, Infallible>(call.await.unwrap()) }
    })));
    let caller = Dependency::at(policy("first").deadline(ms(10_000)), server.url(""));
    assert_eq!(caller.status(Method::GET).await, StatusCode::OK);
    let told = log.take()[0].unwrap();
    assert!(told > ms(5_000) && told <= ms(9_900), "{told:?}");
}

#[tokio::test]
async fn when_the_caller_leaves_work_stops_at_every_hop() {
    let (started, mut handlers) = mpsc::unbounded_channel();
    let (mut next, mut servers) = (None::<Dependency>, Vec::new());
    for _ in 0..4 {
        let started = started.clone();
        let handler = async move || {
            // The channel closes when this handler is dropped.
            let (_running, stopped) = oneshot::channel::<()>();
            started.send(stopped).unwrap();
            match next {
                Some(next) => next.status(Method::POST).await,
                None => pending().await,
            }
        };
        let server = serve(Router::new().fallback(handler).layer(inbound()));
        next = Some(Dependency::at(policy("next"), server.url("")));
        servers.push(server);
    }
    let call = tokio::spawn(next.unwrap().call(Method::POST));
    let mut running = Vec::new();
    for _ in 0..4 {
        running.push(handlers.recv().await.unwrap());
    }

    let left = Instant::now();
    call.abort();
    for stopped in running {
        timeout(LIMIT / 3, stopped).await.expect("a handler ran on").unwrap_err();
    }
    println!("the last of four hops stopped after {:?}", left.elapsed());
    assert!(handlers.is_empty());
}
