//! Each store's statements, beside the model that the simulations run on.

use futures_util::{FutureExt, StreamExt};
use itertools::Itertools;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus, seq::IndexedRandom};
use sqlx::Connection;
use tokio::time::{sleep, timeout};
use tower_steady::{
    Context,
    outbox::{Outbox, SetAsideReason, store::*},
};

use crate::{databases::on_each_database, model::Model, support::*};

on_each_database! {
    generated_reads_and_writes_match_the_model,
    adding_an_entry_wakes_the_relay,
    a_transaction_that_is_dropped_changes_nothing_and_gives_up_its_turn,
}

const DESTINATIONS: [&str; 4] = ["", "a", "b \"é'\\", "c"];
const FAR_OFF: i64 = 1 << 50;

/// What a row holds, apart from its payload and the times that its store's clock gave it.
fn fields(row: &Row) -> String {
    let Row { id, key, destination, ordering, label, state, token, attempts, reason, .. } = row;
    let times = (row.due_at, row.claimed_at, row.doubted_at, row.expires_at, row.was_abandoned);
    format!(
        "{:?}",
        (id, key.as_str(), destination, ordering, label, state, token, attempts, reason, times)
    )
}

/// Makes the same calls on any store, and returns what they read.
async fn play<C: Send + 'static>(
    store: impl OutboxWriter<Connection = C> + Clone,
    connection: &mut C,
) -> Vec<Vec<String>> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(28);
    let outbox = Outbox::new(store.clone(), "mail", DAY).unwrap();
    let keys = Context::detached().with_keys(b"", &"seeded".parse().unwrap());
    for number in 0..60 {
        let entry = outbox.entry(&number).to(DESTINATIONS[number % 4]).label(number);
        let entry = if number % 5 == 0 { entry } else { entry.ordered_by([number as u8 % 2]) };
        keys.scope(entry.add(connection)).await.unwrap();
    }
    let (ids, mut read) = (Vec::from_iter(1..=60), Vec::new());
    let mut others = Vec::new();
    let mut note = |rows: &[Row]| read.push(rows.iter().map(fields).sorted().collect_vec());
    for round in 0..40 {
        let mut transaction = store.lock("mail").await.unwrap();
        let mut rows = transaction.rows(&ids).await.unwrap();
        rows.sort_by_key(|row| row.id);
        let changed = rows.iter().filter_map(|row| {
            // No two rows have the same time, so that every store finds the same ones earliest.
            let mut time =
                || random.random_bool(0.7).then(|| random.random_range(0..2) * FAR_OFF - row.id);
            let (claimed_at, doubted_at, expires_at) = (time(), time(), time());
            let state = State::from_number(*[0, 1, 2, 2, 2, 3, 4].choose(&mut random)?)?;
            let is_aside = state == State::SetAside;
            let next = Row {
                key: row.key.child("next"),
                state,
                token: random.random_range(1..1 << 62),
                attempts: *[0, 0, 1, 2].choose(&mut random)?,
                reason: is_aside.then(|| SetAsideReason::from_number(row.id % 4)),
                due_at: if is_aside { 0 } else { random.random_range(0..2) * FAR_OFF - row.id },
                claimed_at,
                doubted_at,
                was_abandoned: random.random(),
                expires_at,
                ..row.clone()
            };
            let is_stale = round > 0 && random.random_bool(0.2);
            (round == 0 || random.random_bool(0.5))
                .then_some((row.token + i64::from(is_stale), next))
        });
        transaction.update(&changed.collect_vec()).await.unwrap();
        // A row that has just had its key changed is not deleted.
        transaction.delete(&[rows.choose(&mut random).unwrap()]).await.unwrap();
        let paused = DESTINATIONS.sample(&mut random, round as usize % 3).copied().collect_vec();
        let ends = paused.iter().map(|&name| (name, random.random_range(0..2) * FAR_OFF));
        transaction.pause(&ends.collect_vec()).await.unwrap();
        others.push(format!("{:?}", transaction.pauses(&DESTINATIONS[..3]).await.unwrap()));
        others.push(format!("{:?}", transaction.payloads(&[round, round + 9]).await.unwrap()));

        note(&transaction.rows(&ids).await.unwrap());
        note(&transaction.due(3).await.unwrap());
        let orderings =
            rows.iter().filter_map(|row| row.ordering.as_deref()).unique().collect_vec();
        note(&transaction.firsts(&orderings).await.unwrap());
        for queue in [Queue::New, Queue::Repeats] {
            let from = DESTINATIONS.choose(&mut random).unwrap();
            let names = transaction.destinations(queue, from, 3).await.unwrap();
            let asked = names.iter().map(|name| (&**name, random.random_range(1..4))).collect_vec();
            note(&transaction.ready(queue, &asked).await.unwrap());
        }
        transaction.commit().await.unwrap();
        let destination = DESTINATIONS.get(random.random_range(0..6)).copied();
        for filter in [Filter::SetAside, Filter::Waiting] {
            note(&store.list("mail", destination, filter, round).await.unwrap().rows);
        }
        let counts = store.stats("mail", destination).await.unwrap().into_iter();
        let counts = counts.map(|(name, stats)| (name, stats.waiting, stats.set_aside));
        others.push(format!("{:?}", counts.sorted().collect_vec()));
    }
    read.push(others);
    read
}

async fn generated_reads_and_writes_match_the_model<D: OutboxDatabase>(database: D) {
    let expected = play(Model::default(), &mut ()).await;
    let found = play(database.store().await.unwrap(), &mut database.connect().await).await;
    assert!(expected.iter().filter(|rows| !rows.is_empty()).count() > 250);
    for (place, (found, expected)) in found.iter().zip_eq(&expected).enumerate() {
        assert_eq!(found, expected, "read {place}");
    }
}

/// With no pause and no poll, the round that follows the wake-up finds the entry.
async fn adding_an_entry_wakes_the_relay<D: OutboxDatabase>(database: D) {
    let store = database.store().await.unwrap();
    let (outbox, mut wakeups) =
        (Outbox::new(store.clone(), "mail", DAY).unwrap(), store.wakeups("mail"));
    // On PostgreSQL, the first says that it is listening.
    let _ = timeout(2 * SECOND, wakeups.next()).await;
    assert!(wakeups.next().now_or_never().is_none());
    let mut connection = database.connect().await;
    let commit = async {
        let mut tx = connection.begin().await.unwrap();
        outbox.add(&mut tx, &1).await.unwrap();
        sleep(ms(200)).await;
        tx.commit().await.unwrap();
    };
    let relay = async {
        timeout(20 * SECOND, wakeups.next()).await.unwrap();
        store.lock("mail").await.unwrap().ready(Queue::New, &[("", 9)]).await.unwrap()
    };
    assert_eq!(tokio::join!(commit, relay).1.len(), 1);
}

async fn a_transaction_that_is_dropped_changes_nothing_and_gives_up_its_turn<D: OutboxDatabase>(
    database: D,
) {
    let (store, other) = (database.store().await.unwrap(), database.store().await.unwrap());
    let mut first = store.lock("mail").await.unwrap();
    first.pause(&[("a", FAR_OFF)]).await.unwrap();
    let mut second = other.lock("mail");
    assert!(timeout(ms(100), &mut second).await.is_err(), "two had the turn at once");
    drop(first);
    assert!(second.await.unwrap().pauses(&["a"]).await.unwrap().is_empty());
    assert!(store.lock("mail").await.unwrap().pauses(&["a"]).await.unwrap().is_empty());
}
