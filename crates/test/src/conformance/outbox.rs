use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::TryStreamExt;
use tokio::time::{sleep, timeout};
use tower_steady_core::Effect;
use tower_steady_dedupe::{Dedupe, Ending, Operation, TransactionalStore};
use tower_steady_outbox::{Delivery, Outbox, OutboxError, SetAsideReason, store::OutboxWriter};

use super::{LONG, SHORT, engine::run, new_id, new_namespace};

const ORDERED: u32 = 12;
/// Each of these payloads goes to the destination of its own number.
const REFUSED: u32 = 100;
const FLAKY: u32 = 101;
const PAUSED: u32 = 102;
const DELAYED: u32 = 103;
const LIMIT: u32 = ORDERED + 4;

/// Checks an outbox's store, by adding entries in operations and sending them with two real relays.
///
/// # Panics
///
/// If the store fails, or breaks a rule.
pub async fn check_outbox<S, C>(store: &S)
where
    S: TransactionalStore<Connection = C> + OutboxWriter<Connection = C> + Clone,
    C: Send + 'static,
{
    let outbox = Outbox::new(store.clone(), &new_namespace(), LONG).expect("a valid name");
    let outbox = outbox.max_per_transaction(LIMIT).expect("a valid limit");
    let (dedupe, backlog) = (Dedupe::transactional(store.clone()), outbox.backlog());
    let waiting = async || backlog.stats().await.expect("counting").waiting;
    for (ending, kept) in [(Ending::Failure, 0), (Ending::Success, LIMIT)] {
        let work = async |operation: Operation<C>| {
            add_entries(&outbox, &mut operation.transaction().await.expect("taking it")).await;
            ending
        };
        assert_eq!(run(&dedupe, &new_id(), work).await, "ran", "an operation adds entries");
        assert_eq!(waiting().await, u64::from(kept), "entries commit with their operation");
    }
    backlog.destination(PAUSED).pause(LONG).await.expect("pausing");

    let sends = Arc::new(Mutex::new(Vec::new()));
    let relays = [(); 2].map(|()| {
        let sends = sends.clone();
        outbox.relay_with(move |delivery: Delivery, payload: u32| {
            let mut sends = sends.lock().expect("no send panics");
            let is_first = sends.iter().all(|(sent, _)| *sent != payload);
            sends.push((payload, delivery.key.as_str().to_owned()));
            std::future::ready(match payload {
                REFUSED if is_first => Effect::Refused,
                FLAKY if is_first => Effect::Unknown,
                _ => Effect::Succeeded,
            })
        })
    });
    let until_waiting = async |left: u64, rule: &str| {
        let polling = async {
            while waiting().await > left {
                sleep(SHORT).await;
            }
        };
        timeout(Duration::from_secs(30), polling).await.expect(rule);
        assert_eq!(waiting().await, left, "{rule}");
    };
    until_waiting(2, "all is sent, but for what is delayed or paused").await;
    let set_aside: Vec<_> = backlog.set_aside().try_collect().await.expect("listing");
    let [refused] = &set_aside[..] else { panic!("only a refused entry is set aside") };
    assert_eq!((refused.payload(), refused.reason), (Ok(REFUSED), Some(SetAsideReason::Refused)));
    backlog.redrive(refused).await.expect("redriving");
    backlog.destination(PAUSED).resume().await.expect("resuming");
    until_waiting(1, "what is redriven or resumed is sent").await;
    let discarded = backlog.destination(DELAYED).discard(|_| true).await.expect("discarding");
    assert_eq!((discarded, waiting().await), (1, 0), "a waiting entry can be discarded");
    for relay in relays {
        relay.drain(Duration::from_secs(5)).await;
    }

    let sends = sends.lock().expect("no send panics");
    let ordered = sends.iter().map(|&(payload, _)| payload).filter(|&payload| payload < ORDERED);
    assert!(ordered.eq(0..ORDERED), "entries of one ordering key are sent once each, in order");
    let mut keys = BTreeMap::<_, Vec<_>>::new();
    sends.iter().for_each(|(payload, key)| keys.entry(*payload).or_default().push(key));
    let counts = [REFUSED, FLAKY, PAUSED, DELAYED].map(|it| keys.get(&it).map_or(0, Vec::len));
    assert_eq!(counts, [2, 2, 1, 0], "only what failed is sent again");
    assert_eq!(BTreeSet::from_iter(&keys[&FLAKY]).len(), 1, "a repeat has the same key");
}

async fn add_entries<C: Send + 'static>(outbox: &Outbox<C>, transaction: &mut C) {
    for payload in 0..ORDERED {
        outbox.entry(&payload).ordered_by("one").add(transaction).await.expect("adding");
    }
    for payload in [REFUSED, FLAKY, PAUSED, DELAYED] {
        let delay = if payload == DELAYED { LONG } else { Duration::ZERO };
        outbox.entry(&payload).to(payload).after(delay).add(transaction).await.expect("adding");
    }
    let past_the_limit = outbox.add(transaction, &0).await;
    assert!(matches!(past_the_limit, Err(OutboxError::TooManyEntries(_))), "the limit holds");
}
