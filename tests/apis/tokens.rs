//! When tokens are fetched, and whose time and fault that is.

use std::{
    convert::Infallible,
    io,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
};

use futures_util::{future::join_all, stream};
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::BodyExt;
use tokio::time::{Instant, sleep};
use tower::{Layer, Service, service_fn};
use tower_steady::{
    BoxError, Credentials, Endpoints, Outcome, OutcomeExt, Policy, budget::Health, http::Body,
};
use tower_steady_core::internal::LostWrites;
use tower_steady_test::Fault;

use crate::{mock::Mock, reqwest_builder, support::*};

/// Calls `fetch` with 1, 2, 3 and so on, and counts those calls.
fn counted<F: Send + 'static>(
    fetch: impl Fn(u32) -> F + Send + Sync + 'static,
) -> (impl Fn() -> F + Send + Sync + 'static, Arc<AtomicU32>) {
    let fetches = Arc::new(AtomicU32::new(0));
    let counter = fetches.clone();
    (move || fetch(counter.fetch_add(1, SeqCst) + 1), fetches)
}

/// Makes a POST every 10 ms for a minute.
async fn call_for_a_minute(credentials: Credentials, mock: Mock) -> Vec<Outcome> {
    let client = plain().build().unwrap().layer(credentials.layer(mock));
    let call = async |index| {
        sleep(millis(10) * index).await;
        client.send(post().body(Body::empty()).unwrap()).await.outcome()
    };
    join_all((0..6_000).map(call)).await
}

#[tokio::test(start_paused = true)]
async fn a_failing_issuer_is_asked_about_once_a_second() {
    let (fetch, fetches) = counted(async |_| Err::<String, _>(io::Error::other("down")));
    let outcomes = call_for_a_minute(Credentials::bearer(fetch), Mock::new([])).await;
    assert!(outcomes.iter().all(|outcome| *outcome == Outcome::NotSent));
    assert!((55..=65).contains(&fetches.load(SeqCst)), "{fetches:?}");
}

#[tokio::test(start_paused = true)]
async fn a_route_that_always_answers_401_costs_about_one_fetch_a_second() {
    let (fetch, fetches) = counted(async |number| Ok::<_, Infallible>(number.to_string()));
    let mock = Mock::new([Fault::Pass, Fault::status(401)].into_iter().cycle());
    call_for_a_minute(Credentials::bearer(fetch), mock).await;
    assert!((55..=65).contains(&fetches.load(SeqCst)), "{fetches:?}");
}

#[tokio::test(start_paused = true)]
async fn a_token_that_is_rejected_in_trailers_is_replaced() {
    // As grpcio answers once its handler has sent initial metadata.
    let server = service_fn(async |request: Request<Body>| {
        let code = if request.headers()["authorization"] == "Bearer 1" { "16" } else { "0" };
        let trailers = HeaderMap::from_iter([("grpc-status".parse()?, code.parse()?)]);
        let body = framed(stream::iter([Ok(Frame::trailers(trailers))]));
        Ok::<_, BoxError>(
            Response::builder().header("content-type", "application/grpc").body(body)?,
        )
    });
    for (policy, first) in [(plain(), "failed"), (plain().collect_up_to(1 << 10), "succeeded")] {
        let (fetch, fetches) = counted(async |number| Ok::<_, Infallible>(number.to_string()));
        let client = policy.build().unwrap().layer(Credentials::bearer(fetch).layer(server));
        for expected in [first, "succeeded"] {
            let request = post().header("content-type", "application/grpc").body(Body::empty());
            let mut response = client.send(request.unwrap()).await.unwrap();
            while response.frame().await.is_some() {}
            assert_eq!(response.outcome().as_str(), expected);
        }
        assert_eq!(fetches.load(SeqCst), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_token_fetched_by_post_is_not_a_lost_write() {
    let issuer = Policy::new("issuer").build().unwrap().layer(Mock::new([]));
    let credentials = Credentials::bearer(move || {
        let call = issuer.send(post().body(Body::empty()).unwrap());
        async { call.await.map(|_| "token".to_owned()) }
    });
    let lost = LostWrites::watch();
    let client = plain().build().unwrap().layer(credentials.layer(Mock::new([])));
    client.send(get().body(Body::empty()).unwrap()).await.unwrap();
    assert_eq!(lost.latest(), None);
}

fn slow_issuer() -> Credentials {
    Credentials::bearer(async || {
        sleep(secs(20)).await;
        Ok::<_, Infallible>("token".to_owned())
    })
}

#[tokio::test(start_paused = true)]
async fn a_wait_for_a_token_is_neither_doubt_nor_the_dependencys_fault() {
    let stack = plain().deadline(secs(1)).attempt_timeout(millis(100)).build().unwrap();
    let (credentials, mock, url) = (slow_issuer(), Mock::new([]), "http://127.0.0.1:9/");
    let hyper = stack.layer(credentials.layer(mock.clone()));
    let reqwest = stack.reqwest(reqwest_builder()).unwrap().credentials(credentials.clone());
    let transport = tower_steady::reqwest::transport(reqwest_builder()).unwrap();
    let chain = reqwest_middleware::ClientBuilder::new(transport).with(stack.reqwest_middleware());
    let chain = chain.with(credentials).build();
    for _ in 0..6 {
        let outcomes = [
            hyper.send(post().body(Body::empty()).unwrap()).await.outcome(),
            reqwest.post(url).send().await.outcome(),
            chain.post(url).send().await.outcome(),
        ];
        assert_eq!(outcomes, [const { Outcome::NotSent }; 3]);
    }
    let snapshot = stack.budget().snapshot();
    assert_eq!((snapshot.health, snapshot.limit, mock.seen().len()), (Health::Healthy, None, 0));
}

#[tokio::test(start_paused = true)]
async fn a_token_is_renewed_before_it_expires_and_no_call_waits() {
    // The second fetch fails, while the first token is still good.
    let (fetch, fetches) = counted(async |number| {
        sleep(millis(500)).await;
        let token = (number != 2).then(|| (number.to_string(), secs(20)));
        token.ok_or(io::Error::other("down"))
    });
    let (credentials, mock) = (Credentials::expiring_bearer(fetch), Mock::new([]));
    let client = plain().build().unwrap().layer(credentials.layer(mock.clone()));
    let token_of_a_call = async || {
        client.send(get().body(Body::empty()).unwrap()).await.unwrap();
        mock.seen().pop().unwrap().header("authorization").unwrap().to_owned()
    };
    assert_eq!(token_of_a_call().await, "Bearer 1");
    while mock.now() < 19_500 {
        let start = Instant::now();
        token_of_a_call().await;
        assert!(start.elapsed().is_zero());
        sleep(millis(100)).await;
    }
    assert_eq!((token_of_a_call().await.as_str(), fetches.load(SeqCst)), ("Bearer 3", 3));

    credentials.invalidate();
    assert_eq!(token_of_a_call().await, "Bearer 4");
    sleep(secs(60)).await;
    assert_eq!(token_of_a_call().await, "Bearer 5");
}

#[tokio::test(start_paused = true)]
async fn a_retry_waits_for_the_next_fetch_though_another_replica_is_free() {
    let (fetch, _) =
        counted(async |number| (number > 1).then(String::new).ok_or(io::Error::other("down")));
    let replicas = Endpoints::new(["http://a.test", "http://b.test", "http://c.test"]).unwrap();
    let client = plain().endpoints(replicas).build().unwrap();
    let client = client.layer(Credentials::bearer(fetch).layer(Mock::new([])));
    assert_eq!(
        ended(&client.send(post().body(Body::empty()).unwrap()).await),
        "200 succeeded, sent 2"
    );
}

#[tokio::test(start_paused = true)]
async fn a_client_that_was_made_ready_does_not_send_a_token_that_was_then_invalidated() {
    let (fetch, _) = counted(async |number| Ok::<_, Infallible>(number.to_string()));
    let (credentials, mock) = (Credentials::bearer(fetch), Mock::new([]));
    let mut client = plain().build().unwrap().layer(credentials.layer(mock.clone()));
    client.ready().await.unwrap();
    credentials.invalidate();
    client.call(get().body(Body::empty()).unwrap()).await.unwrap();
    assert_eq!(mock.seen()[0].header("authorization"), Some("Bearer 2"));
}

#[tokio::test(start_paused = true)]
async fn a_signer_that_panics_on_a_retry_loses_no_permit() {
    let signatures = AtomicU32::new(0);
    let credentials = Credentials::new(
        async || Ok::<_, Infallible>(()),
        move |(), _, _, _| {
            assert_eq!(signatures.fetch_add(1, SeqCst), 0, "a signer that panics");
            Ok(())
        },
    );
    let stack = plain().build().unwrap();
    let client = stack.layer(credentials.layer(Mock::new([Fault::Reset])));
    assert!(tokio::spawn(client.send(get().body(Body::empty()).unwrap())).await.is_err());
    assert_eq!(stack.budget().snapshot().in_flight, 0);
}
