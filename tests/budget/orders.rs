//! Every order of the four layers, and of any three.

use std::{
    collections::HashSet,
    future::ready,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::join_all;
use itertools::Itertools;
use tokio::time::sleep;
use tower::{BoxError, Layer, Service, ServiceExt, service_fn, util::BoxCloneService};
use tower_steady_budget::BudgetLayer;
use tower_steady_core::{Error, IdempotencyKey, Safety};
use tower_steady_deadline::DeadlineLayer;
use tower_steady_idempotency::IdempotencyKeyLayer;
use tower_steady_internal::lock;
use tower_steady_retry::{Cloned, RetryLayer};

use self::Part::{Budget, Deadline, Key, Retry};
use crate::support::ms;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Part {
    Deadline,
    Key,
    Budget,
    Retry,
}

#[derive(Clone, Default)]
struct Request {
    safety: Safety,
    key: Option<IdempotencyKey>,
}

type Stack = BoxCloneService<Request, (), BoxError>;

fn orders() -> impl Iterator<Item = Vec<Part>> {
    [4, 3]
        .into_iter()
        .flat_map(|parts| [Deadline, Key, Budget, Retry].into_iter().permutations(parts))
}

fn boxed<S>(service: S) -> Stack
where
    S: Service<Request, Response = (), Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + 'static,
{
    BoxCloneService::new(service.map_err(Into::into))
}

/// `order` is outermost first.
fn stack(order: &[Part], dependency: Stack) -> Stack {
    order.iter().rev().fold(dependency, |inner, part| match part {
        Deadline => boxed(DeadlineLayer::new(ms(5_000)).layer(inner)),
        Key => {
            let keys = IdempotencyKeyLayer::field("bank", |request: &mut Request| &mut request.key);
            boxed(keys.dedupe_window(Duration::from_secs(3_600)).layer(inner))
        }
        Budget => boxed(BudgetLayer::default().layer(inner)),
        Retry => boxed(
            RetryLayer::new(Cloned::new().safety(|request: &Request| request.safety)).layer(inner),
        ),
    })
}

#[tokio::test(start_paused = true)]
async fn no_order_applies_a_write_twice_or_denies_one_that_applied() {
    for order in orders() {
        // The bank applies each new key, and each request without one. Its first reply is lost.
        let ledger = Arc::new(Mutex::new((HashSet::new(), 0, 0)));
        let books = ledger.clone();
        let bank = service_fn(move |request: Request| {
            let (keys, effects, attempts) = &mut *lock(&books);
            *effects += u32::from(request.key.is_none_or(|key| keys.insert(key)));
            *attempts += 1;
            ready(if *attempts == 1 { Err("the reply was lost") } else { Ok(()) })
        });
        let result = stack(&order, boxed(bank)).oneshot(Request::default()).await;

        assert_eq!(lock(&ledger).1, 1, "{order:?}");
        let keyed_retry = order.iter().filter(|part| matches!(part, Key | Retry)).eq(&[Key, Retry]);
        match result.map_err(Error::new) {
            Ok(()) => assert!(keyed_retry, "{order:?}"),
            Err(error) => {
                assert!(!keyed_retry && error.outcome().is_unknown(), "{order:?}: {error}")
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn no_order_makes_a_storm() {
    for (order, apart) in orders().cartesian_product([ms(0), ms(10)]) {
        let attempts = Arc::new(Mutex::new(0));
        let seen = attempts.clone();
        let down = service_fn(move |_| {
            *lock(&seen) += 1;
            ready(Err("unavailable"))
        });
        let client = stack(&order, boxed(down));
        let call = async |(client, index): (Stack, u32)| {
            sleep(apart * index).await;
            client.oneshot(Request { safety: Safety::Repeatable, key: None }).await.unwrap_err();
        };
        join_all((0..300).map(|index| call((client.clone(), index)))).await;

        let attempts = *lock(&attempts);
        assert!(attempts <= 300 + 60 + 10, "{order:?} made {attempts} attempts");
        assert_eq!(attempts > 300, order.contains(&Retry), "{order:?}");
    }
}
