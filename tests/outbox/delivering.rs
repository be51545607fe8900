//! Relays on real databases and sockets.

use futures_util::TryStreamExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use itertools::Itertools;
use tower::Layer;
use tower_steady::{
    Effect, Policy,
    http::Body,
    outbox::{SetAsideReason, effect_of},
};
use tower_steady_test::{Fault, Mock, Proxy};

use crate::{
    databases::{Sqlite, on_each_database},
    support::*,
};

on_each_database! {
    replicas_deliver_each_entry_once_and_each_ordering_key_in_order,
    a_refused_entry_holds_up_only_its_own_ordering_key_until_it_is_redriven,
    many_entries_can_be_discarded_while_they_are_listed,
}

async fn replicas_deliver_each_entry_once_and_each_ordering_key_in_order<D: OutboxDatabase>(
    database: D,
) {
    let (inbox, mut relays) = (Inbox::default(), Vec::new());
    for _ in 0..3 {
        let outbox = database.outbox(ms(0)).await.concurrency(8).unwrap();
        relays.push(inbox.answering(&outbox, async |number, _| {
            tokio::time::sleep(ms(number as u64 % 3)).await;
            Effect::Succeeded
        }));
    }
    let outbox = database.outbox(ms(0)).await;
    let ordering = |number: i64| [None, Some("a"), Some("b"), Some("c")][number as usize % 4];
    for batch in 0..20 {
        database.commit(&outbox, (batch * 20..batch * 20 + 20).map(|it| (ordering(it), it))).await;
    }
    futures_util::future::join_all(relays.into_iter().map(|relay| relay.drain(DAY))).await;
    assert_eq!(inbox.sorted(), Vec::from_iter(0..400));
    for key in ["a", "b", "c"] {
        assert!(inbox.numbers().into_iter().filter(|&it| ordering(it) == Some(key)).is_sorted());
    }
}

async fn a_refused_entry_holds_up_only_its_own_ordering_key_until_it_is_redriven<
    D: OutboxDatabase,
>(
    database: D,
) {
    let (outbox, inbox) = (database.outbox(DAY).await.concurrency(2).unwrap(), Inbox::default());
    database.commit(&outbox, (1..=9).map(|it| (Some("a"), it)).chain([(Some("b"), 10)])).await;
    let refusing = async |number, _| if number == 1 { Effect::Refused } else { Effect::Succeeded };
    inbox.answering(&outbox, refusing).drain(DAY).await;
    assert_eq!(inbox.numbers(), [1, 10]);
    assert_eq!(reasons(&outbox).await, [(1, SetAsideReason::Refused)]);
    let stats = outbox.backlog().stats().await.unwrap();
    assert!((stats.waiting, stats.set_aside) == (8, 1) && stats.lag > ms(0), "{stats:?}");

    outbox.backlog().redrive(&set_aside(&outbox).await[0]).await.unwrap();
    inbox.relay(&outbox).drain(DAY).await;
    assert_eq!(inbox.numbers()[2..], Vec::from_iter(1..=9));
    assert!(inbox.keys_of(1).iter().all_unique(), "the old key would replay its refusal");
}

async fn many_entries_can_be_discarded_while_they_are_listed<D: OutboxDatabase>(database: D) {
    let outbox = database.outbox(ms(0)).await;
    database.commit(&outbox, (0..70).map(|it| (None, it))).await;
    Inbox::default().answering(&outbox, async |_, _| Effect::Unknown).drain(DAY).await;
    let (mut entries, mut listed) = (outbox.backlog().set_aside(), Vec::<i64>::new());
    while let Some(entry) = entries.try_next().await.unwrap() {
        listed.push(entry.payload().unwrap());
        outbox.backlog().discard(&entry).await.unwrap();
    }
    assert_eq!(listed, Vec::from_iter(0..70));
    assert_eq!(outbox.backlog().stats().await.unwrap(), Default::default());
}

fn dependency(faults: impl IntoIterator<Item = Fault, IntoIter: Send + 'static>) -> Proxy {
    let ok = async |_| Ok::<_, std::convert::Infallible>(http::Response::new(String::new()));
    Proxy::to_service(tower::service_fn(ok), faults)
}

/// Delivers one entry on hyper, by a closure that forgets to pass the key on.
async fn deliver(policy: Policy, server: &Proxy) -> Vec<(i64, SetAsideReason)> {
    let database = Sqlite::new().await;
    let outbox = database.outbox(DAY).await;
    let transport = Client::builder(TokioExecutor::new()).build_http();
    let (client, url) = (policy.max_attempts(1).build().unwrap().layer(transport), server.url("/"));
    let relay = outbox.relay(move |_, _: i64| {
        let sending = client.send(http::Request::post(&url).body(Body::empty()).unwrap());
        async { effect_of(sending.await) }
    });
    database.commit(&outbox, [(None, 1)]).await;
    until(async || waiting(&outbox).await == 0).await;
    relay.drain(DAY).await;
    reasons(&outbox).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stack_sends_every_delivery_of_an_entry_under_one_key() {
    let server = dependency([Fault::status(401), Fault::DropReply]);
    let set_aside = deliver(Policy::new("mail").dedupe_window(DAY), &server).await;
    let seen = server.seen();
    assert_eq!((seen.len(), set_aside), (3, vec![]));
    assert!(seen.iter().map(|it| it.header("idempotency-key").unwrap()).all_equal());
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unkeyed_write_in_doubt_is_not_repeated_whatever_the_window() {
    let server = dependency([Fault::DropReply]);
    let set_aside = deliver(Policy::new("mail"), &server).await;
    assert_eq!((server.seen().len(), set_aside), (1, vec![(1, SetAsideReason::Unknown)]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refusal_through_reqwest_sets_the_entry_aside() {
    #[allow(deprecated, reason = "ring builds without a C++ toolchain")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let (database, server) = (Sqlite::new().await, dependency([Fault::status(422)]));
    let stack = Policy::new("mail").dedupe_window(DAY).build().unwrap();
    let (client, url) = (stack.reqwest(reqwest::Client::builder()).unwrap(), server.url("/"));
    let outbox = database.outbox(DAY).await;
    database.commit(&outbox, [(None, 1)]).await;
    let relay = outbox.relay(move |key, number: i64| {
        let request = client.post(&url).json(&number).idempotency_key(key);
        async { effect_of(request.send().await) }
    });
    relay.drain(DAY).await;
    assert_eq!(reasons(&outbox).await, [(1, SetAsideReason::Refused)]);
    let key = set_aside(&outbox).await.remove(0).key;
    assert_eq!(server.seen()[0].header("idempotency-key"), Some(key.as_str()));
}

#[tokio::test]
async fn a_replayed_refusal_after_another_write_is_in_doubt() {
    let database = Sqlite::new().await;
    let outbox = database.outbox(DAY).await;
    database.commit(&outbox, [(None, 1)]).await;
    let client = Policy::new("mail").dedupe_window(DAY).build().unwrap().layer(Mock::new([]));
    let relay = outbox.relay(move |_, _: i64| {
        let other_write = client.send(http::Request::post("/").body(Body::empty()).unwrap());
        async { other_write.await.map_or(Effect::Unknown, |_| Effect::RefusalReplayed) }
    });
    relay.drain(DAY).await;
    assert_eq!(reasons(&outbox).await, [(1, SetAsideReason::Unknown)]);
}
