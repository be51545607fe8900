//! The engine's rules that HTTP never reaches, and its counts of what is rare.

use std::{future::pending, time::Duration};

use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::time::{Instant, sleep, timeout};
use tower_steady_core::Context;
use tower_steady_dedupe::{Dedupe, MemoryStore, Store};
use tower_steady_once::{Handled, Reason, RunOnce, Task};
use tower_steady_server::dedupe::Tx;

use crate::{
    databases::{Database, Sqlite},
    support::*,
};

fn task(key: &str) -> Task {
    Task::new("", key.parse().unwrap())
}

fn summary(handled: Handled<()>) -> &'static str {
    match handled {
        Handled::Acknowledge { replayed: false, .. } => "ran",
        Handled::Acknowledge { .. } => "replayed",
        Handled::Redeliver { reason: Reason::InProgress, .. } => "in-progress",
        Handled::SetAside(Reason::Unknown(_)) => "unknown",
        Handled::SetAside(Reason::Expired) => "expired",
        _ => "other",
    }
}

async fn succeed<C: Send + 'static>(jobs: &RunOnce<C>, task: &Task) -> &'static str {
    summary(jobs.run(task, async |_| Ok(())).await)
}

#[tokio::test(start_paused = true)]
async fn a_task_older_than_its_retention_is_refused_and_never_rerun() {
    let store = MemoryStore::new();
    let early = task("early").issued_at(store.now().await.unwrap() + secs(100));
    let jobs = RunOnce::new(Dedupe::leased(store), "jobs", secs(60)).unwrap();
    assert_eq!(succeed(&jobs, &early).await, "ran");
    let mut answers = Vec::new();
    for _ in 0..1000 {
        sleep(millis(300)).await;
        answers.push(succeed(&jobs, &early).await);
    }
    answers.dedup();
    assert_eq!(answers, ["replayed", "expired"]);
}

#[tokio::test(start_paused = true)]
async fn a_task_shares_its_callers_deadline_and_fate() {
    let dedupe = Dedupe::leased(MemoryStore::new()).wait(Duration::ZERO);
    let (jobs, began) = (RunOnce::new(dedupe, "jobs", secs(60)).unwrap(), Instant::now());
    let endless = async |key| summary(jobs.run(&task(key), |_| pending()).await);
    let answer = Context::current().with_deadline(secs(2)).scope(endless("late")).await;
    assert_eq!((answer, began.elapsed()), ("unknown", secs(2)));

    timeout(secs(1), endless("dropped")).await.unwrap_err();
    assert_eq!(succeed(&jobs, &task("dropped")).await, "in-progress");
    sleep(secs(30)).await;
    assert_eq!(succeed(&jobs, &task("dropped")).await, "unknown");
}

#[tokio::test]
async fn what_expires_is_aborted_or_finds_no_store_is_counted() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let database = Sqlite::new().await;
    let dedupe = database.instance().await;
    let jobs = RunOnce::new(dedupe.clone(), "jobs", secs(60)).unwrap();
    let (panics, _) =
        app(layer(dedupe.clone()), async |_: Tx<sqlx::SqliteConnection>| assert_eq!(1, 2));

    succeed(&jobs, &task("old").issued_at(std::time::UNIX_EPOCH)).await;
    for _ in 0..2 {
        ask(&panics, "k").await;
    }
    database.execute("DROP TABLE steady_records").await;
    for _ in 0..3 {
        ask(&panics, "k").await;
    }

    let expected = [("aborted", 2), ("expired", 1), ("unavailable", 3)];
    let counted = dedupe.totals().into_iter().filter(|&(_, total)| total > 0);
    assert_eq!(Vec::from_iter(counted), expected);
    let scrape = recorder.handle().render();
    for (result, total) in expected {
        assert!(scrape.contains(&format!("result=\"{result}\"}} {total}\n")), "{scrape}");
    }
}
