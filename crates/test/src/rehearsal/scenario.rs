//! Playing one fault: the run that meets it, and the reruns.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::Path,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::TryStreamExt;
use sqlx::AssertSqlSafe;
use tokio::{
    runtime::{Builder, Runtime},
    sync::Notify,
    time::{sleep, timeout},
};
use tower::{BoxError, service_fn};
use tower_steady_dedupe::{Dedupe, Unresolved};
use tower_steady_store::SqliteStore;

use super::{
    Rehearsal, Stage, lock,
    provider::{self, Books, Effect},
    store::Watched,
};

const MAX_RUNS: usize = 6;
/// No rival runs beside the work, so a short lease only saves waiting after a crash.
const LEASE: Duration = Duration::from_millis(100);
/// A little over the engine's default limit on work.
const RUN_LIMIT: Duration = Duration::from_secs(70);

/// What goes wrong in a scenario's first run. Calls and commits are numbered from 0.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Mishap {
    #[default]
    None,
    CrashBeforeCall(usize),
    CrashAfterCall(usize),
    LostReply(usize),
    /// The replies to the call's retries are lost too.
    LostReplies(usize),
    /// The call and its retries get 429.
    Throttled(usize),
    /// As `Throttled`, and if the work goes on to a commit, it crashes before that.
    ThrottledAndCrash(usize),
    CrashBeforeCommit(usize),
    CrashAfterCommit(usize),
}

/// What the provider and the store of one scenario share.
pub(super) struct Scenario {
    pub(super) rehearsal: Rehearsal,
    pub(super) books: Mutex<Books>,
    pub(super) namespaces: Mutex<BTreeSet<String>>,
    pub(super) crash: Notify,
    pub(super) mishap: Mishap,
    run: AtomicUsize,
    commits: AtomicUsize,
    /// How many effects came before the last commit.
    accounted: AtomicUsize,
}

/// How a scenario ended.
#[derive(Default)]
pub(super) struct Played {
    pub(super) mishap: Mishap,
    /// The routes of the first run's calls, and the number of its commits.
    pub(super) calls: Vec<String>,
    commits: usize,
    /// The route of the last call of any run.
    pub(super) last_call: String,
    pub(super) effects: Vec<Effect>,
    /// The effects that at some time had neither a commit nor a listing.
    pub(super) unlisted: Vec<Effect>,
    /// How many rows each of the work's own tables has at the end.
    pub(super) rows: BTreeMap<String, i64>,
    /// What is listed at the end.
    pub(super) listed: Vec<Unresolved>,
    /// Why the first run, and the last, did not finish.
    pub(super) first_error: Option<String>,
    pub(super) error: Option<String>,
}

impl Played {
    pub(super) fn has_diverged(&self) -> bool {
        self.listed.iter().any(|listed| listed.reason.contains("has diverged"))
    }
}

impl Mishap {
    pub(super) fn all_in(plain: &Played) -> Vec<Self> {
        let at_calls = [
            Self::CrashBeforeCall,
            Self::CrashAfterCall,
            Self::LostReply,
            Self::LostReplies,
            Self::Throttled,
            Self::ThrottledAndCrash,
        ];
        let at_commits = [Self::CrashBeforeCommit, Self::CrashAfterCommit];
        let at_calls = (0..plain.calls.len()).flat_map(|number| at_calls.map(|it| it(number)));
        at_calls
            .chain((0..plain.commits).flat_map(|number| at_commits.map(|it| it(number))))
            .collect()
    }

    pub(super) fn throttles(self) -> bool {
        matches!(self, Self::Throttled(_) | Self::ThrottledAndCrash(_))
    }
}

impl Scenario {
    pub(super) fn run(&self) -> usize {
        self.run.load(SeqCst)
    }

    pub(super) fn meets(&self, mishap: Mishap) -> bool {
        self.mishap == mishap && self.run() == 1
    }

    pub(super) fn crashes_before_commit(&self, number: usize) -> bool {
        self.meets(Mishap::CrashBeforeCommit(number))
            || matches!(self.mishap, Mishap::ThrottledAndCrash(_)) && self.run() == 1
    }

    /// Returns the commit's number.
    pub(super) fn begin_commit(&self) -> usize {
        self.commits.fetch_add(1, SeqCst)
    }

    pub(super) fn account_for_effects(&self) {
        self.accounted.store(lock(&self.books).effects.len(), SeqCst);
    }

    /// The effects since the last commit that `listed` does not show. A step or an unkeyed write is
    /// listed with no key, so it may stand for any effect.
    fn unlisted(&self, listed: &[Unresolved]) -> Vec<Effect> {
        let is_listed = |effect: &&Effect| {
            let mut keys = listed.iter().flat_map(|it| &it.calls).map(|call| call.key.as_ref());
            keys.any(|key| key.is_none_or(|key| Some(key.as_str()) == effect.key.as_deref()))
        };
        let effects = &lock(&self.books).effects[self.accounted.load(SeqCst)..];
        effects.iter().filter(|effect| !is_listed(effect)).cloned().collect()
    }
}

impl fmt::Debug for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scenario").finish_non_exhaustive()
    }
}

pub(super) fn play<F: Future<Output = Result<(), BoxError>>>(
    rehearsal: &Rehearsal,
    mishap: Mishap,
    work: &impl Fn(Stage) -> F,
) -> Played {
    let folder = tempfile::tempdir().expect("no temporary folder can be made");
    let (database, outside) = (folder.path().join("rehearsal.db"), runtime());
    let scenario = Arc::new(Scenario {
        rehearsal: rehearsal.clone(),
        books: Mutex::default(),
        namespaces: Mutex::default(),
        crash: Notify::new(),
        mishap,
        run: AtomicUsize::new(0),
        commits: AtomicUsize::new(0),
        accounted: AtomicUsize::new(0),
    });
    let shared = scenario.clone();
    let provider = service_fn(move |request| provider::serve(shared.clone(), request));
    let provider = outside.block_on(async { crate::serve(provider) });
    let mut played = Played { mishap, ..Played::default() };
    for run in 1..=MAX_RUNS {
        scenario.run.store(run, SeqCst);
        played.error =
            live(&scenario, &database, provider.url(""), work).err().map(|it| it.to_string());
        if run == 1 {
            played.first_error.clone_from(&played.error);
            played.calls = lock(&scenario.books).calls.clone();
            played.commits = scenario.commits.load(SeqCst);
        }
        played.listed = outside.block_on(list(&scenario, &database)).expect("SQLite failed");
        if played.error.is_none() {
            break;
        }
        played.unlisted.extend(scenario.unlisted(&played.listed));
    }
    played.last_call = lock(&scenario.books).calls.last().cloned().unwrap_or_default();
    played.effects = lock(&scenario.books).effects.clone();
    played.rows = outside.block_on(count_rows(&database)).expect("SQLite failed");
    played
}

/// One life of the work's process, in a runtime of its own.
fn live<F: Future<Output = Result<(), BoxError>>>(
    scenario: &Arc<Scenario>,
    database: &Path,
    provider: String,
    work: &impl Fn(Stage) -> F,
) -> Result<(), BoxError> {
    let process = runtime();
    let mut life = Box::pin(async {
        let store = SqliteStore::open(database).await?;
        let watched = Watched { inner: store.clone(), scenario: scenario.clone() };
        let dedupe = Dedupe::transactional(watched).lease(LEASE)?;
        timeout(RUN_LIMIT, work(Stage { dedupe, store, provider, run: scenario.run() })).await?
    });
    let ended = process.block_on(async {
        tokio::select! {
            biased;
            () = scenario.crash.notified() => Err("it crashed".into()),
            ended = &mut life => ended,
        }
    });
    // The work is dropped after its runtime, so that nothing which it spawns on the way out runs.
    let handle = process.handle().clone();
    process.shutdown_timeout(Duration::from_secs(1));
    let _entered = handle.enter();
    drop(life);
    ended
}

/// What an operator would see, once a crashed run's lease has lapsed.
async fn list(scenario: &Scenario, database: &Path) -> Result<Vec<Unresolved>, BoxError> {
    sleep(2 * LEASE).await;
    let dedupe = Dedupe::transactional(SqliteStore::open(database).await?);
    let (namespaces, mut listed) = (lock(&scenario.namespaces).clone(), Vec::new());
    for namespace in &namespaces {
        listed.extend(dedupe.unresolved(namespace).try_collect::<Vec<_>>().await?);
    }
    Ok(listed)
}

async fn count_rows(database: &Path) -> Result<BTreeMap<String, i64>, BoxError> {
    const TABLES: &str = "SELECT name FROM sqlite_schema WHERE type = 'table' \
        AND name NOT GLOB 'steady_*' AND name NOT GLOB 'sqlite_*'";
    let (store, mut rows) = (SqliteStore::open(database).await?, BTreeMap::new());
    for table in sqlx::query_scalar::<_, String>(TABLES).fetch_all(store.pool()).await? {
        let count =
            AssertSqlSafe(format!("SELECT count(*) FROM \"{}\"", table.replace('"', "\"\"")));
        rows.insert(table, sqlx::query_scalar(count).fetch_one(store.pool()).await?);
    }
    Ok(rows)
}

fn runtime() -> Runtime {
    let built = Builder::new_multi_thread().worker_threads(2).enable_all().build();
    built.expect("no runtime can be started")
}
