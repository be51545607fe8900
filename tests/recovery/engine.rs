//! The engine in front of a store that hangs, and what it reports.

use std::{
    future::pending,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use axum::extract::State;
use futures_util::future::join_all;
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::{runtime::Handle, time::sleep};
use tower_steady_dedupe::{
    Answer, Dedupe, Ending, Fingerprint, Finished, Intent, Listing, MemoryStore, Record, RecordId,
    Store, StoreError,
    store::{Fence, Records, async_trait},
};
use tower_steady_server::InboundLayer;
use tower_steady_store::SqliteStore;

use crate::support::*;

#[derive(Clone, Copy, Debug, Default)]
enum Mode {
    #[default]
    Up,
    /// Claims are written and never answered. Other calls are lost.
    Hangs,
    /// Claims are written this late, whether or not their caller still waits.
    Delays(Duration),
}

/// A store with only the methods that the first release asked for.
#[derive(Clone, Debug, Default)]
struct Troubled {
    store: MemoryStore,
    state: Arc<Mutex<(Mode, usize)>>,
}

impl Troubled {
    /// Returns the calls since the last change.
    fn set(&self, mode: Mode) -> usize {
        std::mem::replace(&mut *self.state.lock().unwrap(), (mode, 0)).1
    }

    fn call(&self) -> Mode {
        let mut state = self.state.lock().unwrap();
        state.1 += 1;
        state.0
    }
}

#[async_trait]
impl Store for Troubled {
    async fn claim(&self, id: &RecordId, record: &Record) -> Result<Option<Record>, StoreError> {
        let (mode, store, id, record) =
            (self.call(), self.store.clone(), id.clone(), record.clone());
        let claim = tokio::spawn(async move {
            if let Mode::Delays(delay) = mode {
                sleep(delay).await;
            }
            store.claim(&id, &record).await
        });
        if let Mode::Hangs = mode { pending().await } else { claim.await.unwrap() }
    }

    async fn swap(
        &self,
        id: &RecordId,
        fence: Fence,
        next: Option<&Record>,
    ) -> Result<bool, StoreError> {
        if let Mode::Hangs = self.call() {
            pending().await
        } else {
            self.store.swap(id, fence, next).await
        }
    }

    async fn get(&self, id: &RecordId) -> Result<Option<Record>, StoreError> {
        if let Mode::Hangs = self.call() { pending().await } else { self.store.get(id).await }
    }

    fn list<'a>(&'a self, namespace: &'a str, listing: Listing) -> Records<'a> {
        self.store.list(namespace, listing)
    }

    async fn sweep(&self, limit: usize) -> Result<usize, StoreError> {
        self.store.sweep(limit).await
    }

    async fn now(&self) -> Result<SystemTime, StoreError> {
        self.store.now().await
    }
}

#[tokio::test(start_paused = true)]
async fn claims_that_time_out_leave_one_task_and_are_withdrawn_when_the_store_is_back() {
    let store = Troubled::default();
    let (app, _) = app(Dedupe::leased(store.clone()).max_running(1000).unwrap(), async || ());
    store.set(Mode::Hangs);
    for key in 0..4000 {
        tokio::spawn(ask(&app, &key.to_string()));
        sleep(ms(10)).await;
    }
    sleep(secs(6)).await;
    assert!(Handle::current().metrics().num_alive_tasks() <= 2);
    assert!(store.set(Mode::Up) < 4020);
    assert_eq!(ask(&app, "new").await, "200");
    sleep(secs(6)).await;
    assert_eq!(store.store.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_arrives_just_after_its_withdrawal_is_withdrawn_too() {
    let store = Troubled::default();
    let (app, _) = app(Dedupe::leased(store.clone()), async || ());
    store.set(Mode::Delays(ms(5200)));
    assert_eq!(ask(&app, "k").await, "503 store-unavailable");
    store.set(Mode::Up);
    sleep(secs(60)).await;
    assert_eq!(ask(&app, "k").await, "200");
}

#[tokio::test(start_paused = true)]
async fn work_whose_claim_outlasts_the_deadline_does_not_start_and_frees_its_key() {
    let store = Troubled::default();
    let (app, runs) = app(Dedupe::leased(store.clone()), async |runs: State<Count>| _ = runs.add());
    let app = app.layer(InboundLayer::new(secs(1)));
    store.set(Mode::Delays(secs(2)));
    assert_eq!(ask(&app, "k").await, "504 deadline-exceeded");
    store.set(Mode::Up);
    sleep(secs(2)).await;
    assert_eq!((runs.get(), &*ask(&app, "k").await), (0, "200"));
}

async fn succeed(dedupe: &Dedupe, key: &str) -> Answer<()> {
    let id = RecordId::new("n", "", &key.parse().unwrap());
    let work = async |_| Finished { ending: Ending::Success, data: "".into(), value: () };
    dedupe.run(Intent::new(id, Fingerprint::default(), secs(60)), work).await
}

#[tokio::test(start_paused = true)]
async fn a_store_that_cannot_be_read_never_means_that_the_key_failed() {
    let store = Troubled::default();
    let dedupe = Dedupe::leased(store.clone());
    succeed(&dedupe, "k").await;
    store.set(Mode::Hangs);
    let answer = succeed(&dedupe, "k").await;
    assert!(matches!(answer, Answer::Unavailable { may_have_applied: true, .. }), "{answer:?}");
}

#[tokio::test]
async fn a_series_that_the_exporter_dropped_as_idle_comes_back() {
    let builder =
        PrometheusBuilder::new().idle_timeout(metrics_util::MetricKindMask::ALL, Some(ms(20)));
    let recorder = builder.build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let dedupe = Dedupe::leased(MemoryStore::new());
    let shown = || recorder.handle().render().contains("result=\"ran\"} 1\n");
    succeed(&dedupe, "a").await;
    assert!(shown());
    until("the series is dropped", async || !shown()).await;
    succeed(&dedupe, "b").await;
    assert!(shown());
}

#[tokio::test]
async fn namespaces_on_one_engine_count_apart() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let dedupe = Dedupe::leased(MemoryStore::new());
    succeed(&dedupe, "a").await;
    ask(&app(dedupe, async || ()).0, "a").await;
    for layer in ["n", "requests"] {
        let series = format!("layer=\"{layer}\",result=\"ran\"}} 1\n");
        assert!(recorder.handle().render().contains(&series), "{layer}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn concurrent_writes_share_commits_on_postgres() {
    let database = Postgres::new().await;
    let dedupe = Dedupe::leased(database.store(10).await);
    let keys: Vec<_> = (0..200).map(|key| key.to_string()).collect();
    let answers = join_all(keys.iter().map(|key| succeed(&dedupe, key))).await;
    assert!(answers.iter().all(|answer| matches!(answer, Answer::Ran(_))));
    let commits = "SELECT count(DISTINCT xmin::text) FROM steady_records WHERE state = 1";
    assert!((1..20).contains(&database.number(commits).await));
}

#[tokio::test]
async fn concurrent_writes_share_commits_on_sqlite() {
    let folder = tempfile::tempdir().unwrap();
    let store = SqliteStore::open(folder.path().join("test.db")).await.unwrap();
    let dedupe = Dedupe::leased(store.clone());
    let keys: Vec<_> = (0..200).map(|key| key.to_string()).collect();
    let answers = join_all(keys.iter().map(|key| succeed(&dedupe, key))).await;
    assert!(answers.iter().all(|answer| matches!(answer, Answer::Ran(_))));
    // Each commit adds at least one page to the log.
    let checkpoint = sqlx::query_as("PRAGMA wal_checkpoint").fetch_one(store.pool());
    let (_, pages, _): (i64, i64, i64) = checkpoint.await.unwrap();
    assert!((1..200).contains(&pages), "{pages} pages for 400 writes");
}
