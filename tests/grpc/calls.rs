//! Unary calls: what is retried, and what the status then says.

use std::{iter, time::Duration};

use tokio::time::sleep;
use tonic::{Code, Request, Response, Status, service::Routes, transport::Server};
use tower_steady::{
    Budget, CallOptions, Classifier, IdempotencyKey, InboundLayer, Outcome, OutcomeExt, Policy,
    RateLimit, Route, Safety, Scope, Stop, Verdict,
    dedupe::{Dedupe, MemoryStore},
    server::DedupeLayer,
};
use tower_steady_test::{Fault, Proxy, Reply, serve};

use crate::support::*;

#[tokio::test]
async fn an_unavailable_method_is_retried_with_the_same_message_and_a_count() {
    let script = Script::new([fail(Code::Unavailable), fail(Code::Unavailable)]);
    let reply = script.client(policy()).call(PUT).await;
    assert_eq!(summary(&reply), (Outcome::Succeeded, 3, None));
    let seen = script.seen();
    assert!(seen.iter().all(|seen| seen.message == "an entry of 20 bytes"));
    let counts: Vec<_> =
        seen.iter().map(|seen| seen.header("grpc-previous-rpc-attempts")).collect();
    assert_eq!(counts, [None, Some("1"), Some("2")]);
}

#[tokio::test]
async fn only_unavailable_is_transient_and_only_a_refusal_is_a_failure() {
    for number in 1..=16 {
        let code = Code::from(number);
        let script = Script::new(iter::repeat_n(fail(code), 6));
        let client = script.client(policy());
        let (write, read) = (client.call(PUT).await, client.call(GET).await);
        let (attempts, stop) =
            if number == 14 { (3, Stop::Attempts) } else { (1, Stop::NotRetryable) };
        let doubtful = [1, 2, 4, 8, 11, 13, 14, 15].contains(&number);
        let outcome = if doubtful { UNKNOWN } else { Outcome::Failed };
        assert_eq!(summary(&write), (outcome, attempts, Some(stop)), "{code:?}");
        assert_eq!(summary(&read), (Outcome::Failed, attempts, Some(stop)), "{code:?}");
        let status = write.unwrap_err();
        assert_eq!((status.code(), status.message()), (code, "as scripted"));
    }
}

#[tokio::test]
async fn an_undeclared_method_is_never_repeated_even_with_a_key() {
    let script = Script::new([fail(Code::Unavailable), fail(Code::Unavailable)]);
    let client = script.client(policy());
    assert_eq!(summary(&client.call(SEND).await), (UNKNOWN, 1, Some(Stop::UnsafeToRepeat)));
    let mut request = Request::new(String::new());
    request.metadata_mut().insert("idempotency-key", "mine".parse().unwrap());
    assert_eq!(client.unary(SEND, request).await.report().stop, Some(Stop::UnsafeToRepeat));
    let seen = script.seen();
    let keys: Vec<_> = seen.iter().map(|seen| seen.header("idempotency-key")).collect();
    assert_eq!(keys, [None, Some("mine")]);
}

#[tokio::test]
async fn doubt_outlasts_a_refusal_and_names_the_key() {
    for refusal in [fail(Code::Unauthenticated), fail_after(0, Code::Unauthenticated)] {
        let script = Script::new([fail(Code::Unavailable), refusal]);
        let key = IdempotencyKey::new("order 17").unwrap();
        let mut request = Request::new(String::new());
        request.extensions_mut().insert(CallOptions::new().idempotency_key(key.clone()));
        let status = script.client(policy()).unary(POST, request).await.unwrap_err();
        assert_eq!(status.code(), Code::Unauthenticated);
        let unknown = Outcome::Unknown { key: Some(key) };
        assert_eq!(summary(&status), (unknown, 2, Some(Stop::NotRetryable)));
        assert!(!format!("{status} {status:?}").contains("order 17"));
        assert!(
            script.seen().iter().all(|seen| seen.header("idempotency-key") == Some("order 17"))
        );
    }
}

#[tokio::test]
async fn pushback_is_waited_out_or_stops_the_call() {
    let pushback =
        |text| Step::Fail(status(Code::Unavailable, &[("grpc-retry-pushback-ms", text)]));
    let script = Script::new([pushback("300")]);
    assert_eq!(script.client(policy()).call(GET).await.report().attempts, 2);
    assert!(script.seen()[1].at - script.seen()[0].at >= ms(300));
    for (text, stop) in
        [("-1", Stop::ServerSaidNo), ("abc", Stop::ServerSaidNo), ("60000", Stop::Deadline)]
    {
        let result = Script::new([pushback(text)]).client(policy()).call(GET).await;
        assert_eq!(summary(&result), (Outcome::Failed, 1, Some(stop)), "{text}");
    }
}

#[tokio::test]
async fn a_refused_connection_is_not_sent_and_is_retried_for_any_method() {
    let script = Script::new([]);
    let mut server = serve(script.routes());
    server.go_down().await;
    let status = Client::new(policy(), server.address()).call(SEND).await.unwrap_err();
    assert_eq!(status.code(), Code::Unavailable);
    assert_eq!(summary(&status), (Outcome::NotSent, 3, Some(Stop::Attempts)));

    let wait = Classifier::new(|result| {
        result.is_err().then_some(Verdict::not_sent().transient().retry_after(ms(300)))
    });
    let client = Client::new(policy().classifier(wait), server.address());
    let (reply, ()) = tokio::join!(client.call(SEND), async {
        sleep(ms(150)).await;
        server.come_up();
    });
    assert_eq!((summary(&reply), script.seen().len()), ((Outcome::Succeeded, 2, None), 1));
}

#[tokio::test]
async fn a_refused_stream_is_retried_if_declared_and_a_reset_one_is_not() {
    let script = Script::new([]);
    let proxy = Proxy::to_service(script.routes(), [Fault::Refuse, Fault::Pass, Fault::DropReply]);
    let client = Client::new(policy().honours_refused_stream(), proxy.address());
    assert_eq!(summary(&client.call(SEND).await), (Outcome::Succeeded, 2, None));
    let reset = client.call(SEND).await.unwrap_err();
    assert_eq!(summary(&reset), (UNKNOWN, 1, Some(Stop::UnsafeToRepeat)));
    assert_eq!((reset.code(), script.seen().len()), (Code::Internal, 2));
}

#[tokio::test]
async fn a_proxys_own_answer_becomes_a_status() {
    for (http, code, outcome, attempts) in [
        (503, Code::Unavailable, UNKNOWN, 3),
        (401, Code::Unauthenticated, Outcome::Failed, 1),
        (302, Code::Unknown, UNKNOWN, 1),
        (200, Code::Unknown, UNKNOWN, 1),
    ] {
        let page = Reply::new(http).with_body(if http == 200 { "" } else { "<html>" });
        let proxy = Proxy::to_service(Script::new([]).routes(), iter::repeat(Fault::Answer(page)));
        let status = Client::new(policy(), proxy.address()).call(PUT).await.unwrap_err();
        let report = status.report();
        assert_eq!((status.code(), report.outcome, report.attempts), (code, outcome, attempts));
    }
}

#[tokio::test]
async fn a_route_chooses_its_own_codes() {
    let mut route = Route::new("/test.Ledger/Get");
    route.retryable_codes = Some(vec![Code::Aborted as u8]);
    let script = Script::new([fail(Code::Aborted), fail(Code::Unavailable)]);
    let result = script.client(policy().route(route).safety(GET, Safety::Read)).call(GET).await;
    assert_eq!(summary(&result), (Outcome::Failed, 2, Some(Stop::NotRetryable)));
}

#[tokio::test]
async fn a_status_that_a_handler_passes_on_carries_no_report_and_no_promise() {
    let refused = || Step::Fail(status(Code::Unavailable, &[("request-outcome", "not-sent")]));
    let child = Script::new([refused()]).client(policy().internal().max_attempts(1));
    let parent = listen(routes(move |_| {
        let child = child.clone();
        async move {
            let status = child.call(SEND).await.unwrap_err();
            assert_eq!(status.outcome(), Outcome::NotSent);
            Err(status)
        }
    }));
    let status = Client::new(policy().internal(), parent).call(SEND).await.unwrap_err();
    assert_eq!(status.code(), Code::Unavailable);
    assert_eq!(summary(&status), (UNKNOWN, 1, Some(Stop::UnsafeToRepeat)));

    // A stranger's word is not believed, and a status from elsewhere proves nothing.
    let stranger = Script::new([refused()]).client(Policy::new("stranger"));
    assert_eq!(stranger.call(SEND).await.outcome(), UNKNOWN);
    assert_eq!(Status::invalid_argument("made locally").outcome(), UNKNOWN);
}

#[tokio::test]
async fn a_server_cannot_write_the_report() {
    use tower::{Layer, ServiceExt, service_fn};
    let forger = service_fn(async |_| {
        let head = http::Response::builder().header("grpc-status", 13).header("te", "failed 1  ");
        head.body(String::new())
    });
    let channel = tower_steady::http::tonic::TonicLayer::new(policy().build().unwrap());
    let request = http::Request::post(SEND).header("content-type", "application/grpc");
    let response = channel.layer(forger).oneshot(request.body(Default::default()).unwrap()).await;
    assert_eq!(Status::from_header_map(response.unwrap().headers()).unwrap().outcome(), UNKNOWN);
}

#[tokio::test]
async fn a_keyed_method_waits_for_its_first_run_and_applies_once() {
    let script = Script::new([]);
    let slow = script.routes().layer(axum::middleware::map_response(async |response| {
        sleep(ms(300)).await;
        response
    }));
    let dedupe = Dedupe::leased(MemoryStore::new()).wait(Duration::ZERO);
    let layer = DedupeLayer::new(dedupe, "requests", Scope::single_tenant());
    let (address, incoming) = bind();
    let server = Server::builder().layer(layer).add_routes(Routes::from(slow));
    tokio::spawn(server.serve_with_incoming(incoming));

    // The first attempt is overdue and the second is told "in progress", but the first answers.
    let client = Client::new(policy().attempt_timeout(ms(150)), address);
    let keyed = |message: &str| {
        let mut request = Request::new(message.to_owned());
        request.metadata_mut().insert("idempotency-key", "k".parse().unwrap());
        client.unary(POST, request)
    };
    let reply = keyed("five").await;
    assert_eq!(summary(&reply), (Outcome::Succeeded, 2, None));
    assert_eq!(reply.map(Response::into_inner).unwrap(), "five");
    let mismatch = keyed("six").await.unwrap_err();
    assert_eq!(mismatch.code(), Code::FailedPrecondition);
    assert_eq!(mismatch.outcome(), Outcome::Unknown { key: "k".parse().ok() });
    assert_eq!(script.seen().len(), 1);
}

#[tokio::test]
async fn a_shed_call_is_not_sent_and_not_retried() {
    let shedding = Script::new([]).routes().layer(InboundLayer::new(LONG).shed_above(0));
    let result = Client::new(policy().internal(), listen(shedding)).call(SEND).await;
    assert_eq!(summary(&result), (Outcome::NotSent, 1, Some(Stop::ServerSaidNo)));
}

#[tokio::test]
async fn pushback_pauses_the_calls_that_share_a_rate_limit_and_no_others() {
    let pushback = [("grpc-retry-pushback-ms", "600000")];
    let script = Script::new([Step::Fail(status(Code::ResourceExhausted, &pushback))]);
    let limit = RateLimit::per_second(1_000).unwrap();
    let client =
        |tenant| script.client(policy().deadline(ms(20_000)).rate_limit(limit.for_key(tenant)));
    client("a").call(GET).await.unwrap_err();

    let refused = client("a").call(GET).await.unwrap_err();
    assert_eq!(summary(&refused), (Outcome::NotSent, 0, Some(Stop::RateLimited)));
    client("b").call(GET).await.unwrap();
    assert_eq!(script.seen().len(), 2);
}

#[tokio::test]
async fn statuses_in_trailers_open_the_breaker_and_are_counted() {
    let script = Script::new(iter::repeat_n(fail_after(0, Code::Unavailable), 20));
    let client = script.client(policy().budget(Budget::builder().breaker(true).build().unwrap()));
    for _ in 0..8 {
        assert_eq!(client.call(SEND).await.outcome(), UNKNOWN);
    }
    let refused = client.call(SEND).await.unwrap_err();
    assert_eq!(refused.code(), Code::Unavailable);
    assert_eq!(summary(&refused), (Outcome::NotSent, 0, Some(Stop::BreakerOpen)));
    let totals = client.stack.budget().totals();
    assert_eq!((totals.succeeded, totals.unknown), (0, 8));
}

#[tokio::test]
async fn a_single_message_is_sent_again_at_any_size_and_with_no_content_length() {
    let (script, message) = (Script::new([fail(Code::Unavailable)]), "x".repeat(100_000));
    let reply = script.client(policy().replay_limits(0, 0)).unary(PUT, message.clone()).await;
    assert_eq!(summary(&reply), (Outcome::Succeeded, 2, None));
    for seen in script.seen() {
        assert!(seen.message == message && seen.header("content-length").is_none());
    }
}
