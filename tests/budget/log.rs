//! What a budget says when its gate closes and reopens.

use std::{
    fs::{self, File},
    sync::Arc,
};

use tempfile::NamedTempFile;
use tower_steady_budget::Budget;
use tracing::Level;
use tracing_subscriber::{filter::Targets, prelude::*};

use crate::support::{Client, OK, count};

#[tokio::test(start_paused = true)]
async fn an_outage_is_logged_once_and_so_is_its_end() {
    let file = NamedTempFile::new().unwrap();
    let writer = Arc::new(File::create(file.path()).unwrap());
    let subscriber = tracing_subscriber::fmt()
        .with_ansi(false)
        .without_time()
        .with_target(false)
        .with_writer(writer);
    // A subscriber for this thread alone would race with other tests over tracing's cache.
    let only_budgets = Targets::new().with_target("tower_steady_budget", Level::INFO);
    subscriber.finish().with(only_budgets).init();

    let (client, calls) = Client::with_waiters(Budget::builder().name("payments"), 100).await;
    client.dependency.answer(OK);
    assert_eq!(count(calls, None).await, 100);

    let log = fs::read_to_string(file.path()).unwrap();
    let lines: Vec<_> = log.lines().filter(|line| line.contains("payments")).collect();
    let [closed, reopened] = lines[..] else { panic!("{lines:?}") };
    assert!(closed.ends_with(r#"retry budget closed dependency="payments" health="down""#));
    assert!(reopened.ends_with(r#"retry budget reopened dependency="payments""#));
    assert!(closed.contains("WARN") && reopened.contains("INFO"));
}
