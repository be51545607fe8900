//! Claims, fences and order in each store, and in the simulation's model of them.

use futures_util::{FutureExt, StreamExt};
use sqlx::Connection;
use tokio::time::{sleep, timeout};
use tower_steady::outbox::{
    Outbox, OutboxEntry, SetAsideReason,
    store::{Action, ClaimRequest, OutboxStore, Settlement},
};

use crate::{
    databases::{Database, Postgres, on_each_database},
    model::Model,
    support::*,
};

on_each_database! {
    claims_are_fenced_and_remember_doubt,
    adding_an_entry_wakes_the_relay,
    stored_entries_still_open,
}

async fn round(
    store: &impl OutboxStore,
    settled: &[(&OutboxEntry, Action)],
    claim: ClaimRequest,
) -> Vec<OutboxEntry> {
    let settle = |&(entry, action): &(&OutboxEntry, _)| Settlement {
        id: entry.id,
        token: entry.token,
        key: entry.key.clone(),
        action,
    };
    let settlements: Vec<_> = settled.iter().map(settle).collect();
    store.settle_and_claim("mail", &settlements, claim).await.unwrap().entries
}

fn claim(token: i64) -> ClaimRequest {
    ClaimRequest { token, lease: DAY, limit: 9, retries: 9, lost: None }
}

fn only(mut entries: Vec<OutboxEntry>) -> OutboxEntry {
    assert_eq!(entries.len(), 1, "{entries:?}");
    entries.remove(0)
}

/// The store has the entries 1 and 2, under one ordering key.
async fn check_claims(store: &impl OutboxStore) {
    let retry = |in_doubt| Action::Retry { after: ms(0), in_doubt };
    let first = only(round(store, &[], claim(10)).await);
    assert_eq!((first.payload(), first.attempts, first.in_doubt_for), (Ok(1), 1, None));
    assert!(round(store, &[], claim(20)).await.is_empty());

    let unsent = only(round(store, &[], ClaimRequest { lost: Some(10), ..claim(30) }).await);
    assert!(round(store, &[(&first, retry(false))], claim(40)).await.is_empty(), "fenced");
    let no_retries = ClaimRequest { retries: 0, ..claim(50) };
    assert!(round(store, &[(&unsent, retry(false))], no_retries).await.is_empty());
    let lapsing = only(round(store, &[], ClaimRequest { lease: ms(1), ..claim(60) }).await);
    assert_eq!(lapsing.in_doubt_for, None);

    sleep(ms(30)).await;
    assert!(round(store, &[(&lapsing, Action::Renew(DAY))], claim(70)).await.is_empty());
    let taken = only(round(store, &[(&lapsing, Action::Renew(ms(0)))], claim(80)).await);
    assert!(taken.in_doubt_for >= Some(ms(25)), "{:?}", taken.in_doubt_for);
    let again = only(round(store, &[(&taken, retry(false))], claim(90)).await);
    assert!(again.in_doubt_for >= taken.in_doubt_for);

    let aside = Action::SetAside(SetAsideReason::Unknown);
    assert!(round(store, &[(&again, aside)], claim(100)).await.is_empty());
    assert!(round(store, &[(&again, Action::Renew(ms(0)))], claim(110)).await.is_empty());
    let listed = only(store.set_aside("mail", 0).await.unwrap());
    let redriven = only(round(store, &[(&listed, retry(false))], claim(120)).await);
    assert_eq!((redriven.in_doubt_for, redriven.reason), (None, None));
    assert!(
        only(round(store, &[(&redriven, retry(true))], claim(130)).await).in_doubt_for.is_some()
    );

    let stranger = OutboxEntry { key: "other".parse().unwrap(), ..first.clone() };
    assert!(round(store, &[(&stranger, Action::Remove)], claim(140)).await.is_empty());
    let next = only(round(store, &[(&first, Action::Remove)], claim(150)).await);
    assert_eq!(next.payload(), Ok(2), "a success counts, however late");
}

async fn claims_are_fenced_and_remember_doubt<D: OutboxDatabase>(database: D) {
    database.commit(&database.outbox(DAY).await, [(Some("a"), 1), (Some("a"), 2)]).await;
    check_claims(&database.store().await.unwrap()).await;
}

#[tokio::test(start_paused = true)]
async fn the_model_does_as_the_databases_do() {
    let model = Model::default();
    let outbox = Outbox::new(model.clone(), "mail", DAY).unwrap();
    for number in [1, 2] {
        outbox.add_ordered(&mut (), "a", &number).await.unwrap();
    }
    check_claims(&model).await;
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
        round(&store, &[], claim(10)).await
    };
    assert_eq!(only(tokio::join!(commit, relay).1).payload(), Ok(1));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn an_entry_that_commits_late_waits_for_the_one_being_delivered() {
    let database = Postgres::new().await;
    let (store, outbox) = (database.store().await.unwrap(), database.outbox(DAY).await);
    let mut slow = database.pool.begin().await.unwrap();
    outbox.add_ordered(&mut slow, "a", &1).await.unwrap();
    database.commit(&outbox, [(Some("a"), 2)]).await;
    let first = only(round(&store, &[], claim(10)).await);
    slow.commit().await.unwrap();
    assert!(round(&store, &[], claim(20)).await.is_empty());
    assert_eq!(only(round(&store, &[(&first, Action::Remove)], claim(30)).await).payload(), Ok(1));
}

async fn stored_entries_still_open<D: OutboxDatabase>(database: D) {
    database.execute(D::ENTRIES).await;
    let (outbox, inbox) = (database.outbox(ms(0)).await, Inbox::default());
    // It waits only if ordering keys are hashed as they were.
    database.commit(&outbox, [(Some("order-17"), 5)]).await;
    inbox.relay(&outbox).drain(DAY).await;
    assert_eq!((inbox.numbers(), inbox.keys_of(1)), (vec![1], vec!["new".parse().unwrap()]));
    assert_eq!(
        reasons(&outbox).await,
        [(2, SetAsideReason::Unknown), (3, SetAsideReason::Refused)]
    );
    outbox.backlog().discard(&set_aside(&outbox).await[1]).await.unwrap();
    inbox.relay(&outbox).drain(DAY).await;
    assert_eq!(inbox.numbers(), [1, 4, 5]);
}
