//! A call that is made in time but cannot start until too late.

use std::{
    convert::Infallible,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    task::Poll,
    time::Duration,
};

use http::{Request, Response};
use tokio::{
    task::yield_now,
    time::{Instant, sleep},
};
use tower::{Layer, Service, ServiceExt, limit::ConcurrencyLimit, service_fn};
use tower_steady::{
    CallOptions, Context, DeadlineLayer, Error, IdempotencyKey, IdempotencyKeyLayer, Outcome,
    Policy, RetryLayer, http::Route,
};

const LIMIT: Duration = Duration::from_secs(1);

type Charge = Option<IdempotencyKey>;

/// Makes two calls that are polled in time, and one that is not.
async fn late_error(mut service: impl Service<Charge, Response = (), Error = Error>) -> Error {
    for delay in [Duration::ZERO, LIMIT / 2] {
        let call = service.ready().await.unwrap().call(None);
        sleep(delay).await;
        call.await.unwrap();
    }
    let call = service.ready().await.unwrap().call(None);
    sleep(LIMIT).await;
    call.await.unwrap_err()
}

#[tokio::test(start_paused = true)]
async fn a_transport_that_sends_when_polled_sends_nothing_past_the_deadline() {
    let sent = AtomicU32::new(0);
    let lazy = service_fn(|_: Charge| async {
        sent.fetch_add(1, Relaxed);
        yield_now().await;
        Ok::<_, Infallible>(())
    });
    let key = IdempotencyKeyLayer::field("bank", |key: &mut Charge| key);

    let alone = late_error(DeadlineLayer::new(LIMIT).layer(lazy)).await;
    let stacked =
        late_error((DeadlineLayer::new(LIMIT), key, RetryLayer::default()).layer(lazy)).await;

    assert_eq!(sent.load(Relaxed), 4);
    assert!(alone.is_timeout() && stacked.is_timeout());
    assert_eq!(stacked.outcome(), Outcome::NotSent);
}

#[tokio::test(start_paused = true)]
async fn a_retry_layer_alone_sends_nothing_past_an_inherited_deadline() {
    let sent = AtomicU32::new(0);
    let lazy = service_fn(|()| async { Ok::<_, Infallible>(sent.fetch_add(1, Relaxed)) });
    let mut service = RetryLayer::default().layer(lazy);
    let context = Context::current().with_deadline(LIMIT);
    let call = context.scope(std::future::poll_fn(|_| Poll::Ready(service.call(())))).await;
    sleep(LIMIT).await;

    assert!(call.await.unwrap_err().is_timeout());
    assert_eq!(sent.load(Relaxed), 0);
}

#[tokio::test(start_paused = true)]
async fn a_calls_own_deadline_bounds_its_wait_for_readiness() {
    let answer = service_fn(async |_| Ok::<_, Infallible>(Response::new(String::new())));
    let route = Route { deadline: Some(LIMIT), ..Route::new("/route") };
    let client = Policy::new("full").route(route).build().unwrap();
    let client = client.layer(ConcurrencyLimit::new(answer, 0));
    let own = Request::get("/").extension(CallOptions::new().deadline(LIMIT));
    for request in [own, Request::get("/route")] {
        let start = Instant::now();
        let error = client.send(request.body(String::new()).unwrap()).await.unwrap_err();
        assert_eq!((error.outcome(), start.elapsed()), (Outcome::NotSent, LIMIT));
    }
}

/// On the real clock, since a blocked thread does not move a paused one.
#[tokio::test]
async fn a_thread_that_blocks_before_the_first_poll_sends_nothing_past_the_deadline() {
    let (limit, sent) = (Duration::from_millis(100), AtomicU32::new(0));
    let lazy = service_fn(|()| async {
        sent.fetch_add(1, Relaxed);
        yield_now().await;
        Ok::<_, Infallible>(())
    });
    let mut service = DeadlineLayer::new(limit).layer(lazy);
    // This leaves a timer that has not fired.
    _ = service.call(()).await;
    let (call, before) = (service.call(()), sent.load(Relaxed));
    std::thread::sleep(limit);

    assert!(call.await.unwrap_err().is_timeout());
    assert_eq!(sent.load(Relaxed), before);
}
