//! What is particular to reqwest: its builder, its redirects, its errors and its middleware.

use std::{
    iter::repeat,
    sync::{Arc, Mutex},
};

use futures_util::stream;
use http::{Extensions, Method};
use reqwest::{Request, Response, multipart::Form, redirect};
use reqwest_middleware::{ClientBuilder, Next};
use tower_steady::{
    CallOptions, IdempotencyKey, Outcome, OutcomeExt, Policy, Report, reqwest::Client,
};
use tower_steady_test::{Fault, Proxy};

use crate::{
    adapters::reqwest_builder,
    support::{HANG, answer, deduping, drip, millis, plain, reply, streamed},
};

fn client(policy: Policy) -> Client {
    policy.build().unwrap().reqwest(reqwest_builder()).unwrap()
}

fn server(faults: impl IntoIterator<Item = Fault, IntoIter: Send + 'static>) -> Proxy {
    Proxy::to_service(axum::Router::new().fallback(async |_: bytes::Bytes| "done"), faults)
}

async fn closed_port() -> Proxy {
    let mut closed = server([]);
    closed.go_down().await;
    closed
}

fn redirect(status: u16, to: &str) -> Fault {
    answer(status, &[("location", to)])
}

fn told(report: Report) -> (&'static str, u32) {
    (report.outcome.as_str(), report.attempts)
}

/// Each request's method and target.
fn requests(server: &Proxy) -> Vec<String> {
    let seen = server.seen().into_iter().map(|seen| seen.request);
    seen.map(|request| format!("{} {}", request.method(), request.uri())).collect()
}

#[tokio::test]
async fn each_kind_of_body_is_sent_again_with_the_callers_key() {
    let (client, key) = (client(deduping()), IdempotencyKey::derive("charge", "17"));
    let chunks = || reqwest::Body::wrap(streamed(stream::iter(["am", "ount"])));
    for kind in ["json", "form", "multipart", "stream"] {
        let server = server([Fault::DropReply, Fault::status(503)]);
        let request = client.post(server.url("/charges")).query(&[("page", 2)]);
        let request = match kind {
            "json" => request.json(&serde_json::json!({ "amount": 5 })),
            "form" => request.form(&[("amount", 5)]),
            "multipart" => request.multipart(Form::new().text("amount", "5")),
            _ => request.body(chunks()),
        };
        let request = request.idempotency_key(key.clone()).options(CallOptions::new());
        let response = request.bearer_auth("token").send().await.unwrap();
        assert_eq!(told(response.report()), ("succeeded", 3), "{kind}");
        assert_eq!(response.url().as_str(), server.url("/charges?page=2"));
        assert_eq!(response.content_length(), Some(4));
        assert_eq!(response.text().await.unwrap(), "done");

        let seen = server.seen();
        assert!(String::from_utf8_lossy(seen[0].request.body()).contains("amount"));
        assert_eq!(seen[0].header("idempotency-key"), Some(key.as_str()));
        for again in &seen[1..] {
            let (first, again) = (&seen[0].request, &again.request);
            assert_eq!((first.uri(), first.headers()), (again.uri(), again.headers()));
            assert_eq!(first.body(), again.body());
        }
    }
}

#[tokio::test]
async fn a_requests_timeout_covers_all_attempts_and_the_body() {
    let hangs = server(repeat(HANG));
    let options = CallOptions::new().deadline(millis(60_000));
    let call = client(plain()).get(hangs.url("/")).timeout(millis(200)).options(options).send();
    let error = call.await.unwrap_err();
    assert!(error.is_timeout());
    assert_eq!(hangs.seen().len(), 1);

    let slow = async || axum::body::Body::new(streamed(drip(100, millis(100))));
    let slow = Proxy::to_service(axum::Router::new().fallback(slow), []);
    let response = client(plain()).get(slow.url("/")).timeout(millis(500)).send().await.unwrap();
    assert!(response.bytes().await.unwrap_err().is_timeout());
}

#[tokio::test]
async fn the_clients_own_timeout_is_an_attempt_timeout() {
    let (server, builder) = (server([HANG]), reqwest_builder().timeout(millis(300)));
    let client = plain().build().unwrap().reqwest(builder).unwrap();
    assert_eq!(told(client.get(server.url("/")).send().await.report()), ("succeeded", 2));
}

#[tokio::test]
async fn redirects_are_followed_as_reqwest_follows_them() {
    for (status, length, next) in
        [(303, 5, "GET"), (307, 1 << 20, "POST"), (308, 1 << 20, "PUT"), (302, 1 << 20, "PUT")]
    {
        let target = server([]);
        // This origin reads the whole upload before it answers.
        let moved = reply(status, &[("location", &target.url("/next"))]);
        let origin = server(repeat(Fault::ReplaceReply(moved)));
        let request = client(plain())
            .request(if next == "PUT" { Method::PUT } else { Method::POST }, origin.url("/"))
            .bearer_auth("token");
        let response = request.body(vec![7; length]).send().await.unwrap();
        assert_eq!(told(response.report()), ("succeeded", 1));
        assert_eq!(response.url().as_str(), target.url("/next"));
        assert_eq!(requests(&origin).len(), 1);
        assert_eq!(requests(&target), [format!("{next} /next")]);
        let arrived = target.seen().remove(0);
        assert_eq!(arrived.request.body().len(), if next == "GET" { 0 } else { length });
        assert_eq!(arrived.header("authorization"), None);
    }

    let origin = server([redirect(303, "/next")]);
    let builder = reqwest_builder().redirect(redirect::Policy::none());
    let client = plain().build().unwrap().reqwest(builder).unwrap();
    assert_eq!(client.post(origin.url("/")).send().await.unwrap().status(), 303);
}

#[tokio::test]
async fn a_post_that_a_redirect_may_have_dropped_is_unknown_and_is_sent_once() {
    let stream = || reqwest::Body::wrap(streamed(stream::iter(["a", "b"])));
    for (status, body, seen) in [
        (301, "ab".into(), &["POST /charges", "GET /charges/"][..]),
        (301, stream(), &["POST /charges", "GET /charges/"]),
        (302, "ab".into(), &["POST /charges", "GET /charges/"]),
        (307, stream(), &["POST /charges"]),
    ] {
        let origin = server([Fault::ReplaceReply(reply(status, &[("location", "/charges/")]))]);
        let result = client(plain()).post(origin.url("/charges")).body(body).send().await;
        assert_eq!(told(result.report()), ("unknown", 1), "{status}");
        assert_eq!(requests(&origin), seen);
    }
}

#[tokio::test]
async fn the_head_of_a_collected_reply_says_nothing_of_a_post_that_was_dropped() {
    let server = server([redirect(301, "/moved"), Fault::CutBody].into_iter().cycle());
    let result = client(deduping().collect_up_to(1024)).post(server.url("/")).send().await;
    assert_eq!(requests(&server), ["POST /", "GET /moved"].repeat(3));
    assert_eq!(told(result.unwrap().report()), ("unknown", 3));
}

#[tokio::test]
async fn a_failure_after_a_redirect_repeats_no_write_and_proves_nothing() {
    let closed = closed_port().await;
    for (location, then) in [
        (closed.url("/"), Fault::Pass),
        ("/poll".to_owned(), Fault::status(429)),
        ("/charges".to_owned(), Fault::status(404)),
    ] {
        for streams in [false, true] {
            let origin = server([redirect(303, &location), then.clone()]);
            let body = match streams {
                true => reqwest::Body::wrap(streamed(stream::iter(["a", "b"]))),
                false => "ab".into(),
            };
            let request = client(plain().refuses_before_work()).post(origin.url("/charges"));
            assert_eq!(
                told(request.body(body).send().await.report()),
                ("unknown", 1),
                "{location}"
            );
            assert_eq!(requests(&origin).iter().filter(|line| line.contains("POST")).count(), 1);
        }
    }
}

#[tokio::test]
async fn a_keyed_write_is_repeated_after_a_redirect_with_its_key() {
    let origin = server([redirect(303, "/poll"), Fault::status(429), redirect(303, "/poll")]);
    let result = client(deduping()).post(origin.url("/charges")).send().await;
    assert_eq!(told(result.report()), ("succeeded", 2));
    assert_eq!(requests(&origin), ["POST /charges", "GET /poll", "POST /charges", "GET /poll"]);
    let seen = origin.seen();
    assert_eq!(
        seen[0].header("idempotency-key").unwrap(),
        seen[2].header("idempotency-key").unwrap()
    );
}

#[tokio::test]
async fn an_error_shows_no_url() {
    let (closed, looping) = (closed_port().await, server(repeat(redirect(302, "/?token=hunter2"))));
    for (url, outcome) in [
        (format!("http://me:hunter2@{}/?token=hunter2", closed.address()), "not-sent"),
        (looping.url("/?token=hunter2"), "unknown"),
        ("ftp://127.0.0.1/?token=hunter2".to_owned(), "not-sent"),
        ("no url?token=hunter2".to_owned(), "not-sent"),
    ] {
        let error = client(plain()).post(url).send().await.unwrap_err();
        assert_eq!(error.outcome().as_str(), outcome, "{error}");
        assert!(!format!("{error} {error:?}").contains("hunter2"), "{error:?}");
    }
}

#[tokio::test]
async fn middleware_on_any_other_client_claims_only_what_it_can_prove() {
    let client = |policy: Policy| {
        let middleware = policy.build().unwrap().reqwest_middleware();
        ClientBuilder::new(reqwest_builder().build().unwrap()).with(middleware).build()
    };
    let closed = closed_port().await;
    for location in [closed.url("/"), "/".to_owned()] {
        let origin = server([redirect(303, &location), Fault::status(429)]);
        let result = client(plain().refuses_before_work()).post(origin.url("/")).send().await;
        assert_eq!(told(result.report()), ("unknown", 1));
    }
    for (fault, outcome) in [(redirect(301, "/moved"), "unknown"), (Fault::Pass, "succeeded")] {
        let origin = server([fault]);
        let result = client(plain()).post(origin.url("/a b?c=d#e")).send().await;
        assert_eq!(told(result.report()), (outcome, 1));
    }
    assert_eq!(told(client(plain()).get(closed.url("/")).send().await.report()), ("failed", 3));

    let (origin, key) = (server(repeat(Fault::DropReply)), IdempotencyKey::derive("charge", "17"));
    let request = client(deduping()).post(origin.url("/"));
    let result =
        request.with_extension(CallOptions::new().idempotency_key(key.clone())).send().await;
    assert_eq!((result.outcome(), origin.seen().len()), (Outcome::Unknown { key: Some(key) }, 3));
}

#[tokio::test]
async fn later_middleware_runs_for_each_attempt_and_keeps_its_extensions() {
    static LARGE: [u8; 1 << 20] = [0; _];
    struct Signer(Arc<Mutex<Vec<u32>>>);
    #[async_trait::async_trait]
    impl reqwest_middleware::Middleware for Signer {
        async fn handle(
            &self,
            mut request: Request,
            extensions: &mut Extensions,
            next: Next<'_>,
        ) -> reqwest_middleware::Result<Response> {
            let nonce = extensions.get_or_insert(0_u32);
            *nonce += 1;
            self.0.lock().unwrap().push(*nonce);
            assert_eq!(request.body().and_then(reqwest::Body::as_bytes), Some(&LARGE[..]));
            request.headers_mut().append("authorization", (*nonce).into());
            next.run(request, extensions).await
        }
    }
    let (origin, nonces) = (server([Fault::status(503), Fault::status(503)]), Arc::default());
    let client = ClientBuilder::new(tower_steady::reqwest::transport(reqwest_builder()).unwrap())
        .with(plain().build().unwrap().reqwest_middleware())
        .with(Signer(Arc::clone(&nonces)))
        .build();
    let result = client.put(origin.url("/")).body(&LARGE[..]).send().await;
    assert_eq!(told(result.report()), ("succeeded", 3));
    assert_eq!(*nonces.lock().unwrap(), [1, 2, 3]);
    let last = origin.seen().remove(2).request;
    assert_eq!(Vec::from_iter(last.headers().get_all("authorization")), ["3"]);
}

#[tokio::test]
async fn a_large_write_is_not_sent_again_for_a_later_hops_307() {
    let origin = server([Fault::ReplaceReply(reply(303, &[("location", "/")])), answer(307, &[])]);
    client(plain()).post(origin.url("/")).body(vec![7; 1 << 20]).send().await.unwrap();
    assert_eq!(requests(&origin), ["POST /", "GET /"]);
}

#[tokio::test]
async fn a_classifier_cannot_take_a_later_hops_error_for_proof() {
    let unsent = tower_steady::http::Classifier::new(|result| {
        let refused = result.err()?.find::<reqwest::Error>()?.is_connect();
        refused.then_some(tower_steady::Verdict::not_sent().transient())
    });
    let closed = closed_port().await;
    let origin = server(repeat(redirect(303, &closed.url("/"))));
    let result = client(plain().classifier(unsent)).post(origin.url("/")).send().await;
    assert_eq!(told(result.report()), ("unknown", 1));
}

#[tokio::test(start_paused = true)]
async fn a_large_body_in_memory_has_time_to_upload_though_its_progress_is_hidden() {
    struct Upload(u64);
    #[async_trait::async_trait]
    impl reqwest_middleware::Middleware for Upload {
        async fn handle(
            &self,
            _: Request,
            _: &mut Extensions,
            _: Next<'_>,
        ) -> reqwest_middleware::Result<Response> {
            tokio::time::sleep(millis(self.0 * 1000)).await;
            Ok(http::Response::new("").into())
        }
    }
    for (length, seconds, outcome) in
        [(4 << 20, 300, "succeeded"), (4 << 20, 400, "unknown"), (5, 31, "unknown")]
    {
        let client = ClientBuilder::new(reqwest_builder().build().unwrap());
        let client = client.with(plain().build().unwrap().reqwest_middleware());
        let request = client.with(Upload(seconds)).build().put("http://shop.invalid/");
        assert_eq!(told(request.body(vec![7; length]).send().await.report()), (outcome, 1));
    }
}
