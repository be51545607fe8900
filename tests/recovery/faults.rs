//! Each store and mode under steady load, through each fault: the manual's recovery table.
//!
//! A fault lasts 3 s and `store_timeout` is 1 s. With `STEADY_FAULT_SECONDS` it lasts that long,
//! under default settings. `STEADY_RATE` is the requests in a second, 25 unless set. With
//! `STEADY_POOLED`, transactions go through PgBouncer.

use std::{
    process::Command,
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use axum::Router;
use http::{HeaderMap, StatusCode};
use sqlx::{Connection, Executor, PgConnection, SqliteConnection, SqlitePool};
use tokio::{
    runtime::Handle,
    time::{Instant, interval, sleep},
};
use tower_steady_dedupe::Dedupe;
use tower_steady_server::dedupe::Tx;
use tower_steady_store::SqliteStore;
use tower_steady_tests::{
    libraries::{Library, is_pooled},
    on_each_library,
};

use crate::{
    backends::{Backend, Fault, Fault::*, Kind},
    support::*,
};

const MAX_REQUESTS: usize = 50_000;
/// On PostgreSQL: for transactions, for the store, and the application's own.
const MAX_CONNECTIONS: usize = 10 + 4 + 1;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|number| number.parse().unwrap())
}

fn fault_length() -> Duration {
    secs(setting("STEADY_FAULT_SECONDS").unwrap_or(3))
}

fn store_timeout() -> Duration {
    secs(setting("STEADY_FAULT_SECONDS").map_or(1, |_| 5))
}

/// When a request was answered, and whether it succeeded.
type Answered = Option<(Instant, bool)>;

/// A server, and a client that sends it a new key at a steady rate.
struct Load {
    app: Router,
    /// By key.
    answers: Arc<Mutex<Vec<Answered>>>,
    /// For each key, how often a leased handler ran.
    runs: Arc<Mutex<Vec<u8>>>,
    rate: usize,
}

impl Load {
    async fn new<C: Library>(backend: &Backend, kind: Kind, transactional: bool) -> Self {
        let runs = Arc::new(Mutex::new(vec![0; MAX_REQUESTS]));
        let leased = |dedupe: Dedupe| {
            let runs = runs.clone();
            app(dedupe.store_timeout(store_timeout()).unwrap(), async move |headers: HeaderMap| {
                runs.lock().unwrap()[key_of(&headers).parse::<usize>().unwrap()] += 1;
                StatusCode::CREATED
            })
        };
        let (app, _) = match kind {
            Kind::Redis | Kind::Cluster => leased(Dedupe::leased(backend.redis().await)),
            Kind::Postgres | Kind::PgBouncer => {
                let database = Postgres::at(backend.url()).await;
                database.pool.close().await;
                match database.store_on::<C>(10).await {
                    store if transactional => {
                        let dedupe = Dedupe::transactional(store).store_timeout(store_timeout());
                        writing(dedupe.unwrap().work_limit(store_timeout() * 2).unwrap(), "")
                    }
                    store => leased(Dedupe::leased(store)),
                }
            }
            Kind::Sqlite => {
                let pool = SqlitePool::connect(&backend.url()).await.unwrap();
                pool.execute(EFFECTS).await.unwrap();
                match SqliteStore::new(pool).await.unwrap() {
                    store if transactional => app(Dedupe::transactional(store), write_to_sqlite),
                    store => leased(Dedupe::leased(store)),
                }
            }
        };
        let answers = Arc::new(Mutex::new(Vec::with_capacity(MAX_REQUESTS)));
        Self { app, answers, runs, rate: setting("STEADY_RATE").unwrap_or(25) as usize }
    }

    async fn send_until(&self, mut done: impl FnMut() -> bool) {
        let mut ticks = interval(secs(1) / self.rate as u32);
        while !done() {
            ticks.tick().await;
            let key = self.answers.lock().unwrap().len();
            self.answers.lock().unwrap().push(None);
            let (asked, answers) = (ask(&self.app, &key.to_string()), self.answers.clone());
            tokio::spawn(async move {
                let succeeded = asked.await == "201";
                answers.lock().unwrap()[key] = Some((Instant::now(), succeeded));
            });
        }
    }

    /// Returns how many calls the store got in a second.
    async fn send_for(&self, length: Duration, calls: impl Fn() -> usize) -> f64 {
        let (start, before) = (Instant::now(), calls());
        self.send_until(|| start.elapsed() >= length).await;
        (calls() - before) as f64 / start.elapsed().as_secs_f64()
    }

    /// Goes on sending while `step` blocks.
    async fn send_during(&self, step: impl FnOnce() + Send + 'static) {
        let step = thread::spawn(step);
        self.send_until(|| step.is_finished()).await;
        step.join().unwrap();
    }

    /// When the latest unbroken run of successes began, once it has lasted for a second.
    fn back_at(&self, from: usize) -> Option<Instant> {
        let answers = self.answers.lock().unwrap();
        let answered = answers[from..].iter().rev().skip(self.rate / 2);
        let run = answered.map_while(|answer| answer.filter(|&(_, succeeded)| succeeded));
        run.clone().nth(self.rate).and(run.map(|(at, _)| at).min())
    }
}

async fn write_to_sqlite(headers: HeaderMap, mut tx: Tx<SqliteConnection>) -> StatusCode {
    let insert = sqlx::query("INSERT INTO effects VALUES ($1)").bind(key_of(&headers));
    let written = insert.execute(&mut *tx).await;
    written.map_or(StatusCode::SERVICE_UNAVAILABLE, |_| StatusCode::CREATED)
}

async fn duplicate_rows(kind: Kind, url: &str) -> i64 {
    const SQL: &str = "SELECT count(*) - count(DISTINCT key) FROM effects";
    if kind != Kind::Sqlite {
        let mut connection = PgConnection::connect(url).await.unwrap();
        return sqlx::query_scalar(SQL).fetch_one(&mut connection).await.unwrap();
    }
    let mut connection = SqliteConnection::connect(url).await.unwrap();
    sqlx::query_scalar(SQL).fetch_one(&mut connection).await.unwrap()
}

/// `C` matters only on PostgreSQL.
fn recovers<C: Library>(kind: Kind, transactional: bool, fault: Fault) {
    let (runtime, backend) = (one_thread(), Backend::start(kind, fault));
    let load = runtime.block_on(Load::new::<C>(&backend, kind, transactional));
    let (url, backend) = (backend.url(), Arc::new(Mutex::new(backend)));
    let calls = || backend.lock().unwrap().relays.iter().map(|relay| relay.calls()).sum();
    let open = || backend.lock().unwrap().relays.iter().map(|it| it.open()).sum::<usize>();
    let step = |step: fn(&mut Backend)| {
        let backend = backend.clone();
        load.send_during(move || step(&mut backend.lock().unwrap()))
    };
    let tasks = || Handle::current().metrics().num_alive_tasks();
    let sent = || load.answers.lock().unwrap().len();
    let (healthy_calls, healthy_tasks) = runtime.block_on(async {
        let calls = load.send_for(secs(2), calls).await;
        until("health", async || load.answers.lock().unwrap().iter().all(Option::is_some)).await;
        (calls, tasks())
    });

    let (mut fault_calls, mut back, mut failed) = (0.0, Duration::ZERO, 0);
    let memory = allocation_counter::measure(|| {
        runtime.block_on(async {
            step(Backend::begin_fault).await;
            let (mut since, mut from) = (Instant::now(), sent());
            // A cluster promotes a replica by itself, and silence has no end.
            let ends_unaided = fault == Silent || (kind, fault) == (Kind::Cluster, Failover);
            let length = if ends_unaided { secs(3) } else { fault_length() };
            fault_calls = load.send_for(length, calls).await;
            if fault != Silent {
                step(Backend::end_fault).await;
                (since, from) = (Instant::now(), sent());
            }
            load.send_until(|| load.back_at(from).is_some() || since.elapsed() > secs(20)).await;
            back = load.back_at(from).expect("the service comes back") - since;
            // tokio-postgres has a task for each connection.
            let per_connection = usize::from(["tokio-postgres", "diesel-async"].contains(&C::NAME));
            until("tasks end", async || tasks() <= healthy_tasks + 2 + per_connection * open())
                .await;
            until("connections close", async || open() <= MAX_CONNECTIONS).await;
            sleep(ms(100)).await;
        });
    });

    let connections = open();
    let duplicates = runtime.block_on(async {
        let answers = load.answers.lock().unwrap().clone();
        let succeeded = |key: usize| answers[key].is_some_and(|(_, succeeded)| succeeded);
        failed = (0..answers.len()).filter(|&key| !succeeded(key)).count();
        // Replication is asynchronous, so a failover may lose what was acknowledged.
        for key in (0..answers.len()).filter(|&key| fault != Failover || !succeeded(key)) {
            ask(&load.app, &key.to_string()).await;
        }
        let reruns = load.runs.lock().unwrap().iter().filter(|&&runs| runs > 1).count();
        if transactional { duplicate_rows(kind, &url).await as usize } else { reruns }
    });
    let kib = memory.bytes_current / 1024;
    let figures = format!(
        "{kind:?}, transactional {transactional}, {fault:?}: back in {back:.1?}, {failed} failed, \
         {duplicates} duplicates, {fault_calls:.0} calls a second beside {healthy_calls:.0}, \
         {connections} connections, {kib} KiB more"
    );
    println!("{figures}");
    let noticing = if fault == Silent { store_timeout() * 2 } else { Duration::ZERO };
    assert!(back <= noticing + secs(5) && duplicates == 0, "{figures}");
    // The tenth allows for new connections' handshakes, and for where the periods' edges fall.
    // A cluster's client also asks each node who now holds the slots.
    let allowed = if kind == Kind::Cluster { 1.5 } else { 1.1 };
    assert!(fault_calls <= healthy_calls * allowed, "{figures}");
    // SQLite's own threads free what this one allocates, so its count means nothing.
    assert!(kind == Kind::Sqlite || kib < 1024, "{figures}");
}

fn recovers_from_each_fault<C: Library>(kind: Kind, transactional: bool) {
    thread::scope(|scope| {
        for fault in [Frozen, Silent, Failover, ReadOnly, Full] {
            if (kind, fault) == (Kind::PgBouncer, Failover) {
                continue;
            }
            let named = thread::Builder::new().name(format!("{kind:?} {transactional} {fault:?}"));
            named.spawn_scoped(scope, move || recovers::<C>(kind, transactional, fault)).unwrap();
        }
    });
}

on_each_library! {
    #[tokio::test]
    transactions_on_postgres_recover,
}

async fn transactions_on_postgres_recover<C: Library>() {
    recovers_from_each_fault::<C>(if is_pooled() { Kind::PgBouncer } else { Kind::Postgres }, true);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn leases_on_postgres_recover() {
    recovers_from_each_fault::<PgConnection>(Kind::Postgres, false);
}

#[test]
#[ignore = "needs Redis"]
fn leases_on_redis_recover() {
    recovers_from_each_fault::<PgConnection>(Kind::Redis, false);
}

#[test]
#[ignore = "needs Redis"]
fn leases_on_a_redis_cluster_recover() {
    recovers_from_each_fault::<PgConnection>(Kind::Cluster, false);
}

#[test]
fn sqlite_recovers_from_a_held_write_lock() {
    thread::scope(|scope| {
        scope.spawn(|| recovers::<PgConnection>(Kind::Sqlite, true, Frozen));
        recovers::<PgConnection>(Kind::Sqlite, false, Frozen);
    });
}

/// The limit on files holds for a whole process, so each mode gets one.
#[test]
#[ignore = "needs prlimit"]
fn sqlite_recovers_from_a_full_disk() {
    if let Some(mode) = setting("STEADY_TRANSACTIONAL") {
        return recovers::<PgConnection>(Kind::Sqlite, mode == 1, Full);
    }
    thread::scope(|scope| {
        for mode in ["0", "1"] {
            scope.spawn(move || {
                let mut alone = Command::new("sh");
                alone.args(["-c", "trap '' XFSZ; exec \"$@\"", "sh"]);
                alone.arg(std::env::current_exe().unwrap()).env("STEADY_TRANSACTIONAL", mode);
                alone.args(["sqlite_recovers_from_a_full_disk", "--ignored", "--nocapture"]);
                let output = alone.output().unwrap();
                print!("{}", String::from_utf8_lossy(&output.stdout));
                assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            });
        }
    });
}
