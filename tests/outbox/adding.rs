//! An entry exists exactly if its transaction commits, and within the limits.

use axum::{Router, body::Body, extract::Path, routing::post};
use http::{Request, StatusCode};
use sqlx::Connection;
use tower::ServiceExt;
use tower_steady::{
    Context, Scope,
    dedupe::{Dedupe, Unreadable},
    outbox::{Outbox, OutboxError},
    server::{DedupeLayer, Tx},
};

use crate::{
    databases::{Postgres, on_each_database},
    support::*,
};

on_each_database! {
    only_a_handler_that_commits_has_its_entry_delivered,
    an_entry_follows_any_transaction_and_its_savepoints,
    a_rerun_gives_its_entries_the_same_keys,
    a_large_payload_is_refused_and_the_largest_is_delivered,
    a_full_outbox_refuses_entries_until_some_are_delivered,
    a_transaction_may_add_only_so_many,
    names_and_ordering_keys_stay_text_and_keep_outboxes_apart,
}

async fn only_a_handler_that_commits_has_its_entry_delivered<D: OutboxDatabase>(database: D) {
    let store = database.store().await.unwrap();
    let (outbox, inbox) = (Outbox::new(store.clone(), "mail", DAY).unwrap(), Inbox::default());
    let relay = inbox.relay(&outbox);
    let handler = async move |Path(status): Path<u16>, mut tx: Tx<D::Connection>| {
        outbox.add(&mut tx, &status).await.unwrap();
        StatusCode::from_u16(status).unwrap()
    };
    let layer = DedupeLayer::new(Dedupe::transactional(store), "shop", Scope::single_tenant());
    let app = Router::new().route("/{status}", post(handler)).route_layer(layer);
    for status in [201, 402, 503, 201] {
        let request = Request::post(format!("/{status}")).header("idempotency-key", status);
        let reply = app.clone().oneshot(request.body(Body::empty()).unwrap()).await.unwrap();
        assert_eq!(reply.status(), status);
    }
    relay.drain(DAY).await;
    assert_eq!(inbox.numbers(), [201]);
    assert_eq!(database.numbers("SELECT count(*) FROM steady_outbox").await, [0]);
}

async fn an_entry_follows_any_transaction_and_its_savepoints<D: OutboxDatabase>(database: D) {
    let (outbox, inbox) = (database.outbox(DAY).await, Inbox::default());
    let (relay, mut connection) = (inbox.relay(&outbox), database.connect().await);
    let mut tx = connection.begin().await.unwrap();
    outbox.add(&mut tx, &1).await.unwrap();
    tx.rollback().await.unwrap();

    let mut tx = connection.begin().await.unwrap();
    let key = outbox.add(&mut tx, &2).await.unwrap();
    let mut nested = tx.begin().await.unwrap();
    outbox.add(&mut nested, &3).await.unwrap();
    nested.rollback().await.unwrap();
    tokio::time::sleep(ms(300)).await;
    assert!(inbox.numbers().is_empty());
    tx.commit().await.unwrap();
    relay.drain(DAY).await;
    assert_eq!((inbox.numbers(), inbox.keys_of(2)), (vec![2], vec![key]));
}

async fn a_rerun_gives_its_entries_the_same_keys<D: OutboxDatabase>(database: D) {
    let (outbox, mut connection) = (database.outbox(DAY).await, database.connect().await);
    let mut run = async |tenant: &str| {
        let context = Context::detached().with_keys(tenant.as_bytes(), &"k".parse().unwrap());
        let first = context.scope(outbox.add(&mut connection, &1)).await.unwrap();
        [first, context.scope(outbox.add(&mut connection, &1)).await.unwrap()]
    };
    let keys = run("acme").await;
    assert_ne!(keys[0], keys[1]);
    assert_eq!(run("acme").await, keys);
    assert_ne!(run("other").await[0], keys[0]);
}

async fn a_large_payload_is_refused_and_the_largest_is_delivered<D: OutboxDatabase>(database: D) {
    let (outbox, mut connection) = (database.outbox(DAY).await, database.connect().await);
    let largest = "x".repeat((2 << 20) - 2);
    let error = outbox.add(&mut connection, &format!("{largest}x")).await.unwrap_err();
    assert!(matches!(error, OutboxError::Payload(Unreadable::TooLarge(_))), "{error}");
    outbox.add(&mut connection, &largest).await.unwrap();
    let (sender, received) = std::sync::mpsc::channel();
    let relay = outbox.relay(move |_, text: String| {
        sender.send(text).unwrap();
        async { tower_steady::Effect::Succeeded }
    });
    relay.drain(DAY).await;
    assert!(received.try_iter().eq([largest]));
}

async fn a_full_outbox_refuses_entries_until_some_are_delivered<D: OutboxDatabase>(database: D) {
    let (outbox, inbox) = (database.outbox(DAY).await.max_backlog(3).unwrap(), Inbox::default());
    let mut connection = database.connect().await;
    for _ in 0..5 {
        let mut tx = connection.begin().await.unwrap();
        outbox.add(&mut tx, &0).await.expect("what was rolled back takes no room");
        tx.rollback().await.unwrap();
    }
    for number in 1..=3 {
        outbox.add(&mut connection, &number).await.unwrap();
    }
    let restarted = database.outbox(DAY).await.max_backlog(3).unwrap();
    for outbox in [&outbox, &restarted] {
        let error = outbox.add(&mut connection, &9).await.unwrap_err();
        assert!(error.to_string().contains("`max_backlog` is 3"), "{error}");
    }
    inbox.relay(&restarted).drain(DAY).await;
    assert_eq!(inbox.sorted(), [1, 2, 3]);
    until(async || outbox.add(&mut connection, &4).await.is_ok()).await;
}

async fn a_transaction_may_add_only_so_many<D: OutboxDatabase>(database: D) {
    let outbox = database.outbox(DAY).await.max_per_transaction(2).unwrap();
    let mut connection = database.connect().await;
    for _ in 0..3 {
        let mut tx = connection.begin().await.unwrap();
        outbox.add(&mut tx, &1).await.unwrap();
        outbox.add(&mut tx, &2).await.unwrap();
        let error = outbox.add(&mut tx, &3).await.unwrap_err();
        assert!(matches!(error, OutboxError::TooManyEntries(2)), "{error}");
        tx.commit().await.unwrap();
    }
    assert_eq!(waiting(&outbox).await, 6);
}

async fn names_and_ordering_keys_stay_text_and_keep_outboxes_apart<D: OutboxDatabase>(database: D) {
    let store = database.store().await.unwrap();
    assert_eq!(Outbox::new(store.clone(), "a\0", DAY).unwrap_err().setting(), "name");
    let [first, second] =
        ["it's \"é\"; --", "%"].map(|it| Outbox::new(store.clone(), it, DAY).unwrap());
    let ordering = "\0'\"".repeat(5000);
    database.commit(&first, [(Some(&*ordering), 1)]).await;
    database.commit(&second, [(Some(&*ordering), 2)]).await;
    let inbox = Inbox::default();
    inbox.relay(&second).drain(DAY).await;
    assert_eq!((inbox.numbers(), waiting(&first).await), (vec![2], 1));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn serializable_transactions_do_not_conflict_over_their_entries() {
    let database = Postgres::new().await;
    let (outbox, inbox) = (database.outbox(DAY).await, Inbox::default());
    let mut open = Vec::new();
    for number in 0..5 {
        let begin = "BEGIN ISOLATION LEVEL SERIALIZABLE; SET LOCAL search_path = pg_catalog";
        let mut tx = database.pool.begin_with(begin).await.unwrap();
        outbox.add_ordered(&mut tx, "same", &number).await.unwrap();
        open.push(tx);
    }
    for tx in open {
        tx.commit().await.unwrap();
    }
    inbox.relay(&outbox).drain(DAY).await;
    assert_eq!(inbox.numbers(), [0, 1, 2, 3, 4]);
}
