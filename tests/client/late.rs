//! A call that is made in time but first polled too late.

use std::{
    convert::Infallible,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use tokio::{task::yield_now, time::sleep};
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_steady::{
    DeadlineLayer, Error, IdempotencyKey, IdempotencyKeyLayer, Outcome, RetryLayer,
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
    let call = service.ready().await.unwrap().call(Some("late".parse().unwrap()));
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
    assert_eq!(stacked.outcome(), Outcome::Unknown { key: "late".parse().ok() });
}
