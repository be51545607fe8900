//! Destinations, delays and age limits on each database, and what an operator can do with them.

use std::{sync::mpsc, time::Duration};

use futures_util::TryStreamExt;
use sqlx::Connection;
use tokio::time::{Instant, sleep};
use tower_steady::{
    Effect,
    outbox::{Outbox, OutboxError, SetAsideReason},
};

use crate::{databases::on_each_database, support::*};

on_each_database! {
    a_delivery_knows_its_destination_label_and_attempt,
    a_full_destination_refuses_only_its_own_entries,
    a_paused_destination_waits_until_it_is_resumed,
    a_delayed_entry_waits_and_holds_up_its_ordering_key,
    an_entry_past_its_age_limit_is_set_aside_and_can_be_redriven,
    a_destinations_entries_are_redriven_and_discarded_in_bulk,
    an_entry_that_is_being_sent_is_not_discarded,
    a_bad_destination_or_delay_is_named,
}

async fn add<D: OutboxDatabase>(
    database: &D,
    outbox: &Outbox<D::Connection>,
    destination: &str,
    numbers: std::ops::Range<i64>,
) {
    let mut connection = database.connect().await;
    let mut tx = connection.begin().await.unwrap();
    for number in numbers {
        outbox.entry(&number).to(destination).add(&mut tx).await.unwrap();
    }
    tx.commit().await.unwrap();
}

async fn a_delivery_knows_its_destination_label_and_attempt<D: OutboxDatabase>(database: D) {
    let (outbox, name) = (database.outbox(DAY).await, "it's \"é\" \\ %; --");
    let entry = outbox.entry(&1).to(name).label(format!("paid\n\0{}", "é".repeat(300)));
    let key = entry.add(&mut database.connect().await).await.unwrap();
    let (sender, received) = mpsc::channel();
    let _relay = outbox.relay_with(move |delivery, _: i64| {
        sender.send(delivery.clone()).unwrap();
        async move { if delivery.attempt == 1 { Effect::NotSent } else { Effect::Succeeded } }
    });
    until(async || waiting(&outbox).await == 0).await;
    let label = Some(format!("paid  {}", "é".repeat(194)));
    let seen = received.try_iter().map(|it| (it.attempt, it.key, it.destination, it.label));
    assert!(seen.eq([1, 2].map(|attempt| (attempt, key.clone(), name.to_owned(), label.clone()))));
}

async fn a_full_destination_refuses_only_its_own_entries<D: OutboxDatabase>(database: D) {
    let outbox = database.outbox(DAY).await.max_backlog(3).unwrap();
    add(&database, &outbox, "a", 0..3).await;
    let mut connection = database.connect().await;
    let mut tx = connection.begin().await.unwrap();
    let refused = outbox.entry(&3).to("a").add(&mut tx).await;
    assert!(matches!(refused, Err(OutboxError::Full(3))), "{refused:?}");
    outbox.entry(&3).to("b").add(&mut tx).await.unwrap();
    outbox.add(&mut tx, &3).await.unwrap();
    tx.commit().await.unwrap();
    let counts = outbox.backlog().destinations().await.unwrap();
    assert!(counts.iter().map(|(name, it)| (&**name, it.waiting)).eq([
        ("", 1),
        ("a", 3),
        ("b", 1)
    ]));
}

async fn a_paused_destination_waits_until_it_is_resumed<D: OutboxDatabase>(database: D) {
    let (outbox, operator, inbox) =
        (database.outbox(DAY).await, database.outbox(DAY).await, Inbox::default());
    let paused = operator.backlog().destination("a");
    paused.pause(Duration::MAX).await.unwrap();
    add(&database, &outbox, "a", 0..2).await;
    add(&database, &outbox, "b", 2..3).await;
    inbox.relay(&outbox).drain(DAY).await;
    assert!(inbox.numbers() == [2] && paused.paused_for().await.unwrap() > DAY);
    paused.resume().await.unwrap();
    inbox.relay(&outbox).drain(DAY).await;
    assert_eq!((inbox.sorted(), paused.paused_for().await.unwrap()), (vec![0, 1, 2], ms(0)));
}

async fn a_delayed_entry_waits_and_holds_up_its_ordering_key<D: OutboxDatabase>(database: D) {
    let (outbox, inbox) = (database.outbox(DAY).await, Inbox::default());
    let (mut connection, start) = (database.connect().await, Instant::now());
    outbox.entry(&0).after(30 * DAY).add(&mut connection).await.unwrap();
    outbox.entry(&1).ordered_by("a").after(ms(400)).add(&mut connection).await.unwrap();
    outbox.entry(&2).ordered_by("a").add(&mut connection).await.unwrap();
    let _relay = inbox.relay(&outbox);
    until(async || !inbox.numbers().is_empty()).await;
    assert!(start.elapsed() >= ms(398));
    until(async || waiting(&outbox).await == 1).await;
    assert_eq!((inbox.numbers(), outbox.backlog().stats().await.unwrap().lag), (vec![1, 2], ms(0)));
    let left: Vec<_> = outbox.backlog().waiting().try_collect().await.unwrap();
    assert!(left[0].due_in > 29 * DAY && left[0].payload() == Ok(0));
}

async fn an_entry_past_its_age_limit_is_set_aside_and_can_be_redriven<D: OutboxDatabase>(
    database: D,
) {
    let (outbox, inbox) = (database.outbox(DAY).await, Inbox::default());
    let brief = outbox.clone().max_age(ms(1)).unwrap();
    outbox.backlog().destination("paused").pause(DAY).await.unwrap();
    add(&database, &brief, "a", 0..1).await;
    add(&database, &brief, "paused", 1..2).await;
    sleep(ms(5)).await;
    let _relay = inbox.relay(&brief);
    until(async || waiting(&outbox).await == 0).await;
    assert_eq!(reasons(&outbox).await, [0, 1].map(|number| (number, SetAsideReason::Expired)));
    assert_eq!(outbox.backlog().destination("a").redrive(|_| true).await.unwrap(), 1);
    until(async || inbox.numbers() == [0]).await;
}

async fn a_destinations_entries_are_redriven_and_discarded_in_bulk<D: OutboxDatabase>(database: D) {
    let (outbox, inbox) = (database.outbox(ms(0)).await, Inbox::default());
    let [a, b] = ["a", "b"].map(|name| outbox.backlog().destination(name));
    add(&database, &outbox, "a", 0..70).await;
    add(&database, &outbox, "b", 70..140).await;
    let failing = async |number, _| if number == 0 { Effect::Unknown } else { Effect::Refused };
    Inbox::default().answering(&outbox, failing).drain(DAY).await;
    add(&database, &outbox, "b", 140..180).await;
    assert_eq!(b.waiting().try_collect::<Vec<_>>().await.unwrap().len(), 40);

    assert_eq!(a.redrive(|entry| entry.reason != Some(SetAsideReason::Unknown)).await.unwrap(), 69);
    assert_eq!(b.discard(|_| true).await.unwrap(), 110);
    inbox.relay(&outbox).drain(DAY).await;
    assert_eq!(inbox.sorted(), Vec::from_iter(1..70));
    assert_eq!(reasons(&outbox).await, [(0, SetAsideReason::Unknown)]);
}

async fn an_entry_that_is_being_sent_is_not_discarded<D: OutboxDatabase>(database: D) {
    let (outbox, inbox) = (database.outbox(DAY).await, Inbox::default());
    database.commit(&outbox, [(Some("a"), 1), (Some("a"), 2)]).await;
    let _relay = inbox.answering(&outbox, |_, _| std::future::pending());
    until(async || inbox.numbers() == [1]).await;
    let unnamed = outbox.backlog().destination("");
    assert_eq!(unnamed.redrive(|_| true).await.unwrap(), 0);
    assert_eq!((unnamed.discard(|_| true).await.unwrap(), waiting(&outbox).await), (1, 1));
}

async fn a_bad_destination_or_delay_is_named<D: OutboxDatabase>(database: D) {
    let (outbox, mut connection) = (database.outbox(DAY).await, database.connect().await);
    for (entry, word) in [
        (outbox.entry(&1).to("a\0"), "destination"),
        (outbox.entry(&1).to("a".repeat(1025)), "destination"),
        (outbox.entry(&1).after(Duration::MAX), "delay"),
    ] {
        let error = entry.add(&mut connection).await.unwrap_err();
        assert!(error.to_string().contains(word), "{error}");
    }
    let longest = outbox.clone().max_age(Duration::MAX).unwrap();
    longest.entry(&1).to("é".repeat(512)).after(36_500 * DAY).add(&mut connection).await.unwrap();
    assert_eq!(waiting(&outbox).await, 1);
}
