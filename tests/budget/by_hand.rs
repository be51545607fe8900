//! Layers stacked by hand keep to their own dependency, and end a call as a `Stack` does.

use std::{
    convert::Infallible,
    future::ready,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use http::{Request, Response};
use tower::{BoxError, Layer, Service, ServiceExt, limit::ConcurrencyLimit, service_fn};
use tower_steady::{
    Budget, BudgetLayer, CallOptions, DeadlineLayer, Error, IdempotencyKey, IdempotencyKeyLayer,
    Policy, RetryLayer, Stop,
    budget::Totals,
    http::{Body, Http},
    idempotency::Stamp,
};

use crate::support::ms;

const HOUR: Duration = Duration::from_secs(3_600);

type Charge = Option<IdempotencyKey>;

/// How often a nested client, whose replies are all lost, sends the write that `nested` makes.
async fn sends_under<K: Stamp<Charge> + Clone, R: Clone + 'static>(
    keys: IdempotencyKeyLayer<K>,
    nested: fn(Charge) -> R,
) -> u32 {
    let sent = AtomicU32::new(0);
    let lossy = service_fn(|_: R| {
        sent.fetch_add(1, Relaxed);
        ready(Err::<(), BoxError>("the reply was lost".into()))
    });
    let mut client = RetryLayer::default().layer(lossy);
    let bank = service_fn(|charge: Charge| client.call(nested(charge)));
    keys.dedupe_window(HOUR).layer(bank).oneshot(None).await.unwrap_err();
    sent.into_inner()
}

#[tokio::test(start_paused = true)]
async fn a_key_makes_only_the_request_that_carries_it_repeatable() {
    #[derive(Clone)]
    struct Custom;
    impl Stamp<Charge> for Custom {
        fn stamp(&self, charge: &mut Charge) -> Charge {
            Some(charge.get_or_insert_with(IdempotencyKey::random).clone())
        }

        fn key(&self, charge: &mut Charge) -> Charge {
            charge.clone()
        }
    }
    let field = || IdempotencyKeyLayer::field("bank", |charge: &mut Charge| charge);

    assert_eq!(sends_under(field(), |charge| charge).await, 3);
    assert_eq!(sends_under(field(), |_| "a mail").await, 1);
    assert_eq!(sends_under(field(), |_| Charge::None).await, 1);
    assert_eq!(sends_under(field(), |_| Some(IdempotencyKey::random())).await, 1);
    assert_eq!(sends_under(IdempotencyKeyLayer::new(Custom), |charge| charge).await, 3);
    assert_eq!(sends_under(IdempotencyKeyLayer::new(Custom), |_| "a mail").await, 1);
    assert_eq!(sends_under(IdempotencyKeyLayer::new(Custom), |_| Charge::None).await, 1);
}

/// The totals and outcome of one call, through a `Stack` and then through the same layers by hand.
async fn both_ways(free_places: usize, options: CallOptions) -> [(Totals, &'static str); 2] {
    let answer = service_fn(async |_| Ok::<_, Infallible>(Response::new(String::new())));
    let transport = ConcurrencyLimit::new(answer, free_places);
    let request = || Request::post("/").extension(options.clone()).body(Body::empty()).unwrap();
    let seen = |budget: &Budget, error: Error| (budget.totals(), error.outcome().as_str());

    let stack = Policy::new("bank").deadline(ms(100)).build().unwrap();
    let built = stack.layer(transport.clone()).oneshot(request()).await.unwrap_err();
    let (http, budget) = (Http::default(), Budget::default());
    let layers = (
        DeadlineLayer::new(ms(100)).covering(http.clone()),
        IdempotencyKeyLayer::new(http.clone()),
        BudgetLayer::new(budget.clone()),
        RetryLayer::new(http),
    );
    let by_hand = layers.layer(transport).oneshot(request()).await.unwrap_err();
    [seen(stack.budget(), built), seen(&budget, by_hand)]
}

#[tokio::test(start_paused = true)]
async fn an_expired_call_ends_the_same_both_ways() {
    let expired = || CallOptions::new().deadline(ms(0));
    for (free_places, options, outcome) in [
        (1, expired(), "not-sent"),
        (0, CallOptions::new(), "not-sent"),
        (1, expired().resend(), "unknown"),
    ] {
        let [built, by_hand] = both_ways(free_places, options).await;
        assert_eq!((built.0.calls, built.0.stops[&Stop::Deadline], built.1), (1, 1, outcome));
        // A deadline layer does not pass an expired call on, so the budget inside it counts nothing.
        assert_eq!((by_hand.0.calls, by_hand.1), (0, outcome));
    }
}
