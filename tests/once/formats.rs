//! Results and journal entries that earlier and later releases stored.

use std::time::UNIX_EPOCH;

use tower_steady::{
    Effect, Outcome,
    dedupe::{Dedupe, Unreadable},
    journal::Journal,
    once::Task,
};

use crate::{
    databases::{Database, Sqlite},
    support::*,
};

async fn first_release() -> Sqlite {
    let database = Sqlite::new().await;
    database.execute(include_str!("fixtures/sqlite-1.sql")).await;
    database
}

#[tokio::test]
async fn the_first_releases_results_still_open() {
    let database = first_release().await;
    let once = once(database.instance().await);
    let order = task("order").payload(r#"{"sku":"A"}"#);
    let stored = once.run(&order, async |_| Ok((String::new(), 0.0))).await;
    assert_eq!(summary(stored), r#"replayed ("né", 0.1)"#);
    assert_eq!(summary(once.run(&order.step("ship"), never).await), "replayed 2");
    let slot = Task::slot("bill", UNIX_EPOCH + 20_000 * DAY);
    assert_eq!(summary(once.run(&slot, never).await), "replayed 3");
    let refused = once.run(&task("refused"), never).await.into_result().unwrap_err();
    assert_eq!(refused.to_string(), "the task failed for good: sold out");
}

#[tokio::test]
async fn the_first_releases_journal_still_opens() {
    let database = first_release().await;
    let journal = Journal::new(database.store().await.unwrap(), "payments", 36_500 * DAY).unwrap();
    for (key, outcome) in [("paid", Outcome::Succeeded), ("declined", Outcome::Failed)] {
        assert_eq!(journal.outcome(task(key).key()).await.unwrap(), Some(outcome));
    }
    let entry = journal.unresolved().await.unwrap().remove(0);
    assert_eq!((entry.key().as_str(), entry.payload()), ("lost", Ok(("eur".to_owned(), 1200))));
    let again = journal.send(entry.key(), &("eur", 1200), async || (Effect::Succeeded, ())).await;
    assert_eq!(again.unwrap().outcome, Outcome::Succeeded);
}

#[tokio::test]
async fn a_later_releases_values_are_named_and_never_rerun() {
    let database = first_release().await;
    database.execute("UPDATE steady_records SET data = X'0231'").await;
    let store = database.store().await.unwrap();
    let slot = Task::slot("bill", UNIX_EPOCH + 20_000 * DAY);
    let handled = once(Dedupe::leased(store.clone())).run(&slot, never).await;
    assert_eq!(summary(handled), format!("replayed, but {}", Unreadable::Version(2)));
    let entries = Journal::new(store, "payments", DAY).unwrap().unresolved().await.unwrap();
    assert_eq!(entries[0].payload::<u32>(), Err(Unreadable::Version(2)));
}
