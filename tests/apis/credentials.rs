//! One refresh for all the calls that meet an expired token, and no second effect.

use std::{
    collections::HashMap,
    convert::Infallible,
    io,
    iter::repeat,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use futures_util::{FutureExt, future::join_all};
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::{sync::Semaphore, task::unconstrained, time::sleep};
use tower::{Layer, ServiceExt, service_fn};
use tower_steady::{
    BoxError, Context, Credentials, Outcome, OutcomeExt, Policy, Report, Stack, http::Body,
    with_report,
};
use tower_steady_test::{Fault, serve};

use crate::{mock::Mock, reqwest_builder, support::*};

const CALLS: usize = 1_000;

/// Gives the tokens 1, 2, 3 and so on, and counts them.
fn numbered() -> (Credentials, Arc<AtomicUsize>) {
    let (credentials, fetches, _) = numbered_when(1);
    (credentials, fetches)
}

/// Gives them only once the semaphore has a permit.
fn numbered_when(permits: usize) -> (Credentials, Arc<AtomicUsize>, Arc<Semaphore>) {
    let (fetches, gate) = (Arc::new(AtomicUsize::new(0)), Arc::new(Semaphore::new(permits)));
    let (counter, open) = (fetches.clone(), gate.clone());
    let credentials = Credentials::bearer(move || {
        let (token, open) = (counter.fetch_add(1, SeqCst) + 1, open.clone());
        async move {
            drop(open.acquire().await);
            sleep(millis(20)).await;
            Ok::<_, Infallible>(format!("{token}\n"))
        }
    });
    (credentials, fetches, gate)
}

/// Makes 1,000 calls at once to a server that does not dedupe, and for which token 1 has expired.
async fn meet_an_expired_token<F, C>(connect: impl FnOnce(Stack, Credentials, String) -> C)
where
    C: Fn() -> F,
    F: Future<Output = Report> + Send + 'static,
{
    // For each key, whether each of its attempts was applied.
    let attempts = Arc::new(Mutex::new(HashMap::<_, Vec<bool>>::new()));
    let log = attempts.clone();
    let server = serve(service_fn(move |request: Request<hyper::body::Incoming>| {
        let headers = request.headers();
        let is_valid = headers["authorization"] != "Bearer 1";
        log.lock().unwrap().entry(headers["idempotency-key"].clone()).or_default().push(is_valid);
        let response = if headers.contains_key("content-type") {
            let code = if is_valid { "0" } else { "16" };
            Response::builder()
                .header("content-type", "application/grpc")
                .header("grpc-status", code)
        } else {
            Response::builder().status(if is_valid { 200 } else { 401 })
        };
        // A server that answers before it has read the body resets the stream, and hyper refuses
        // new streams once too many have been reset.
        async { request.collect().await.map(|_| response.body(String::new()).unwrap()) }
    }));
    let (credentials, fetches, all_waiting) = numbered_when(0);
    let stack = Policy::new("bank").dedupe_window(DAY).keyed("/bank.Bank/Post").build().unwrap();
    let call = connect(stack, credentials, server.url("/bank.Bank/Post"));

    let mut calls: Vec<_> = (0..CALLS).map(|_| Box::pin(unconstrained(call()))).collect();
    // Every call is waiting when the first token comes, so many are sent with it.
    calls.iter_mut().for_each(|call| assert!(call.now_or_never().is_none()));
    all_waiting.add_permits(1);
    let reports = join_all(calls.into_iter().map(tokio::spawn)).await;
    for report in reports.into_iter().map(Result::unwrap) {
        assert_eq!(report.outcome, Outcome::Succeeded, "{report}");
    }
    assert_eq!(fetches.load(SeqCst), 2, "the first token, and one refresh");
    let attempts = attempts.lock().unwrap();
    assert_eq!(attempts.len(), CALLS);
    assert!(attempts.values().all(|applied| matches!(applied[..], [true] | [false, true])));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_thousand_hyper_calls_share_one_refresh() {
    meet_an_expired_token(|stack, credentials, url| {
        let transport = Client::builder(TokioExecutor::new()).http2_only(true).build_http();
        let client = stack.layer(credentials.layer(transport));
        move || {
            let call = client.send(Request::post(&url).body(Body::from("5")).unwrap());
            async { call.await.report() }
        }
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_thousand_reqwest_calls_share_one_refresh() {
    meet_an_expired_token(|stack, credentials, url| {
        let client = stack.reqwest(reqwest_builder().http2_prior_knowledge()).unwrap();
        let client = client.credentials(credentials);
        move || {
            let call = client.post(&url).body("5").send();
            async { call.await.report() }
        }
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_thousand_middleware_calls_share_one_refresh() {
    meet_an_expired_token(|stack, credentials, url| {
        let transport = tower_steady::reqwest::transport(reqwest_builder().http2_prior_knowledge());
        let client = reqwest_middleware::ClientBuilder::new(transport.unwrap());
        let client = client.with(stack.reqwest_middleware()).with(credentials).build();
        move || {
            let call = client.post(&url).body("5").send();
            async { call.await.report() }
        }
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_thousand_tonic_calls_share_one_refresh() {
    meet_an_expired_token(|stack, credentials, url| {
        let channel = tonic::transport::Channel::from_shared(url.clone()).unwrap().connect_lazy();
        let channel = stack.tonic(credentials.layer(channel));
        move || {
            let request = Request::post(&url).header("content-type", "application/grpc");
            let call = channel.clone().oneshot(request.body(tonic::body::Body::empty()).unwrap());
            async { with_report(call).await.report }
        }
    })
    .await;
}

async fn story(policy: Policy, credentials: &Credentials, mock: &Mock) -> String {
    let client = policy.build().unwrap().layer(credentials.layer(mock.clone()));
    ended(&client.send(post().body(streamed(drip(2, millis(1)))).unwrap()).await)
}

#[tokio::test(start_paused = true)]
async fn a_plain_write_is_resent_once_unless_the_401_leaves_doubt() {
    let rejected = Fault::status(401);
    let doubtful = answer(401, &[("request-outcome", "unknown")]);
    for (faults, expected) in [
        (vec![rejected.clone()], "200 succeeded, sent 2"),
        (vec![rejected.clone(), rejected], "401 failed, sent 2, stop not-retryable"),
        (vec![doubtful], "401 unknown, sent 1, stop unsafe-to-repeat"),
        (vec![Fault::status(403)], "403 failed, sent 1, stop not-retryable"),
    ] {
        let mock = Mock::new(faults);
        assert_eq!(story(plain().max_attempts(1), &numbered().0, &mock).await, expected);
        assert!(mock.seen().iter().all(|seen| seen.request.body() == "xx"));
    }
}

#[tokio::test(start_paused = true)]
async fn wrong_credentials_are_fetched_about_once_a_second() {
    let ((credentials, fetches), mock) = (numbered(), Mock::new(repeat(Fault::status(401))));
    while mock.now() < 2_500 {
        assert!(story(plain(), &credentials, &mock).await.starts_with("401 failed"));
    }
    assert_eq!(fetches.load(SeqCst), 4);
}

#[tokio::test(start_paused = true)]
async fn a_fetch_that_fails_panics_or_hangs_sends_nothing_and_is_tried_again() {
    let fetches = AtomicUsize::new(0);
    let credentials = Credentials::bearer(move || {
        let number = fetches.fetch_add(1, SeqCst);
        async move {
            sleep(if number == 2 { DAY } else { millis(1) }).await;
            assert_ne!(number, 1, "a fetch that panics");
            if number == 0 { Err(BoxError::from("denied")) } else { Ok("token".to_owned()) }
        }
    });
    let (mock, policy) = (Mock::new([]), || plain().max_attempts(1).deadline(secs(60)));
    for _ in 0..3 {
        let stories = join_all([(); 5].map(|()| story(policy(), &credentials, &mock))).await;
        assert!(stories.iter().all(|story| story.contains(" not-sent")), "{stories:?}");
        sleep(secs(1)).await;
    }
    assert!(mock.seen().is_empty());
    assert_eq!(story(policy(), &credentials, &mock).await, "200 succeeded, sent 1");
}

#[tokio::test(start_paused = true)]
async fn fetching_a_token_is_no_child_write() {
    let issuer = Policy::new("issuer").build().unwrap().layer(Mock::new([]));
    let credentials = Credentials::bearer(move || {
        let call = issuer.send(post().body(Body::empty()).unwrap());
        async { call.await.map(|_| "token".to_owned()).map_err(io::Error::other) }
    });
    let mock = Mock::new([503, 400].map(Fault::status));
    let (handler, policy) = (Context::detached(), plain().refuses_before_work());
    let story = handler.scope(story(policy, &credentials, &mock)).await;
    assert_eq!(story, "400 failed, sent 2, stop not-retryable");
    assert!(!handler.may_have_applied());
}
