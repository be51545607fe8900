//! Ordered entries of transactions that overlap, which only PostgreSQL allows.

use tower_steady::outbox::Outbox;

use crate::{databases::Postgres, support::*};

async fn sent(outbox: &Outbox<sqlx::PgConnection>) -> Vec<i64> {
    let inbox = Inbox::default();
    // An entry that waits for a commit looks again after a moment.
    tokio::time::sleep(ms(60)).await;
    inbox.relay(outbox).drain(DAY).await;
    inbox.numbers()
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn an_entry_waits_for_an_earlier_one_of_its_key_that_commits_later() {
    let database = Postgres::new().await;
    let outbox = database.outbox(DAY).await;
    database.commit(&outbox, [(Some("a"), 1)]).await;
    let [mut commits, mut rolls_back] =
        [database.pool.begin().await.unwrap(), database.pool.begin().await.unwrap()];
    outbox.add_ordered(&mut commits, "a", &2).await.unwrap();
    outbox.add_ordered(&mut rolls_back, "b", &0).await.unwrap();
    database.commit(&outbox, [(Some("a"), 3), (Some("b"), 4), (Some("c"), 5), (None, 6)]).await;
    assert_eq!(sent(&outbox).await, [1, 5, 6]);
    commits.commit().await.unwrap();
    assert_eq!(sent(&outbox).await, [2, 3]);
    rolls_back.rollback().await.unwrap();
    assert_eq!(sent(&outbox).await, [4]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_transaction_with_many_keys_takes_few_locks_and_holds_up_only_its_destination() {
    let database = Postgres::new().await;
    let outbox = database.outbox(DAY).await;
    let mut bulk = database.pool.begin().await.unwrap();
    for number in 0..500_i64 {
        outbox
            .entry(&number)
            .to("bulk")
            .ordered_by(number.to_string())
            .add(&mut bulk)
            .await
            .unwrap();
    }
    let locks =
        "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()";
    assert_eq!(sqlx::query_scalar::<_, i64>(locks).fetch_one(&mut *bulk).await.unwrap(), 33);
    let mut other = database.connect().await;
    outbox.entry(&500).to("bulk").ordered_by("499").add(&mut other).await.unwrap();
    outbox.entry(&501).to("other").ordered_by("499").add(&mut other).await.unwrap();
    assert_eq!(sent(&outbox).await, [501]);
    bulk.commit().await.unwrap();
    let rest = sent(&outbox).await;
    assert!(rest.len() == 501 && rest.iter().filter(|&&it| it >= 499).is_sorted());
}
