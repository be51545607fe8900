//! What 0.2.0 stored, and its relay on the migrated schema.

use sqlx::{Executor, query_as};
use tower_steady::outbox::SetAsideReason;

use crate::{
    databases::{Database, Postgres, on_each_database},
    support::*,
};

on_each_database! { stored_entries_still_open }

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

/// The statements are those of 0.2.0, and are prepared before the migration.
#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_relay_of_the_last_release_goes_on_beside_this_one() {
    const ROUND: &str = "SELECT id, key FROM steady_outbox_round(\
        'old', $1, '{0}', $2, '{0}', '{0}', 7, 10000, 9, 9, NULL) WHERE state <> 3";
    const ADD: &str = "INSERT INTO steady_outbox (outbox, key, ordering, payload, added_at, due_at) \
        SELECT 'old', 'key', 'ordering', '\\x0131', 0, 0";
    let database = Postgres::new().await;
    database.execute(Postgres::ENTRIES).await;
    let mut old = database.connect().await;
    let mut add_and_round = async |(id, key): (i64, String)| -> Vec<(i64, String)> {
        old.execute(sqlx::query(ADD)).await.unwrap();
        query_as(ROUND).bind([id]).bind([key]).fetch_all(&mut old).await.unwrap()
    };
    let first = add_and_round(Default::default()).await.remove(0);
    let outbox =
        tower_steady::outbox::Outbox::new(database.store().await.unwrap(), "old", DAY).unwrap();
    let inbox = Inbox::default();
    assert_eq!(add_and_round(Default::default()).await, []);
    inbox.relay(&outbox).drain(DAY).await;
    assert!(inbox.numbers().is_empty(), "the old relay has the key's first entry");

    let second = add_and_round(first).await.remove(0);
    database.execute(&format!("UPDATE steady_outbox SET due_at = 0 WHERE id = {}", second.0)).await;
    inbox.relay(&outbox).drain(DAY).await;
    assert_eq!((inbox.numbers().len(), waiting(&outbox).await), (2, 0));
}
