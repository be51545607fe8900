//! Two server processes on one store, under `kill -9`, dropped replies and a database restart.
//!
//! Each run has 50 operations for every kill, and 6 kills unless `STEADY_KILLS` gives a number.
//! With `STEADY_POOLED`, each PostgreSQL library's run goes through PgBouncer.

use std::{net::TcpListener, os::fd::OwnedFd, path::PathBuf, process::Stdio, sync::Arc};

use axum::body::Body;
use http::Request;
use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{
    io::AsyncReadExt,
    process::{Child, Command},
    sync::Semaphore,
    task::JoinSet,
    time::{sleep, timeout},
};
use tower_steady_test::{Fault, Proxy, seeded};
use tower_steady_tests::{
    libraries::{Library, is_pooled},
    on_each_library,
    services::Private,
};

use crate::support::{Reply, millis, secs};

const OPERATIONS_PER_KILL: usize = 50;
const AT_ONCE: usize = 16;

struct Server {
    socket: TcpListener,
    arguments: [String; 3],
    process: Option<Child>,
}

impl Server {
    async fn kill_and_start(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().await.unwrap();
        }
        let socket = OwnedFd::from(self.socket.try_clone().unwrap());
        let mut command = Command::new(env!("CARGO_BIN_EXE_crash-server"));
        command.args(&self.arguments).stdin(socket).stdout(Stdio::piped()).kill_on_drop(true);
        let output = self.process.insert(command.spawn().unwrap()).stdout.as_mut().unwrap();
        timeout(secs(60), output.read_u8()).await.expect("the server starts").unwrap();
    }
}

#[derive(Debug, Default)]
struct Tally {
    acknowledged: usize,
    unknown: usize,
    charged_twice: usize,
    acknowledged_but_lost: usize,
}

/// Sends until the answer is final: 201, or an outcome that the server says is unknown for good.
async fn settle(urls: Arc<[String; 2]>, method: &str, number: usize) -> Reply {
    let client = Client::builder(TokioExecutor::new()).build_http();
    for attempt in number.. {
        let request = Request::builder()
            .method(method)
            .uri(&urls[attempt % 2])
            .header("authorization", "Bearer test")
            .header("content-type", "application/json")
            .header("idempotency-key", number)
            .body(Body::from(json!({ "amount": number + 1, "currency": "eur" }).to_string()));
        if let Ok(response) = client.request(request.unwrap()).await
            && let (head, body) = response.into_parts()
            && let Ok(body) = body.collect().await
        {
            let reply = Reply::read(http::Response::from_parts(head, body)).await;
            match (reply.status, reply.header("request-outcome")) {
                (200 | 201, _) | (500, "unknown") => return reply,
                (409 | 502 | 503, _) => {}
                _ => panic!("{reply:?}"),
            }
        }
        sleep(millis(20)).await;
    }
    unreachable!()
}

/// `options` is added to the store's URL.
async fn run(mode: &str, service: Option<&'static str>, options: &str) -> Tally {
    let kills = std::env::var("STEADY_KILLS").map_or(6, |kills| kills.parse().unwrap());
    let (folder, database) = (TempDir::new().unwrap(), service.map(Private::start).map(Arc::new));
    let file = |name| folder.path().join(name).display().to_string();
    let store =
        database.as_ref().map_or(format!("sqlite://{}", file("db")), |db| db.url.clone()) + options;
    let has_table = !["bare", "leased", "transactional"].contains(&mode);
    if has_table {
        query(&store, "CREATE TABLE ledger (charge text)").await;
    }
    let mut servers = [(); 2].map(|()| Server {
        socket: TcpListener::bind("127.0.0.1:0").unwrap(),
        arguments: [mode.into(), store.clone(), file("ledger")],
        process: None,
    });
    futures_util::future::join_all(servers.iter_mut().map(Server::kill_and_start)).await;
    let proxies = [0, 1].map(|n| {
        let address = servers[n].socket.local_addr().unwrap();
        Proxy::to_address(
            address,
            seeded(n as u64, [(0.1, Fault::DropReply), (0.05, Fault::DeliverTwice)]),
        )
    });
    let urls = Arc::new([0, 1].map(|n| proxies[n].url("/v1/charges")));

    let (mut random, mut operations) = (StdRng::seed_from_u64(7), JoinSet::new());
    let turns = Arc::new(Semaphore::new(AT_ONCE));
    for kill in 0..kills {
        let moment = random.random_range(AT_ONCE..OPERATIONS_PER_KILL);
        for step in 0..OPERATIONS_PER_KILL {
            let (urls, number) = (urls.clone(), kill * OPERATIONS_PER_KILL + step);
            let turn = turns.clone().acquire_owned().await.unwrap();
            operations.spawn(async move {
                let reply = timeout(secs(60), settle(urls, "POST", number)).await;
                drop(turn);
                (number, reply.expect("no key is stuck").status == 201)
            });
            if step == moment {
                sleep(millis(random.random_range(0..10))).await;
                servers[random.random_range(0..2)].kill_and_start().await;
            }
        }
        if let Some(database) = database.clone().filter(|_| kill == kills / 2) {
            tokio::task::spawn_blocking(move || database.control("restart")).await.unwrap();
        }
    }
    let answers = operations.join_all().await;

    let mut charges = vec![0; answers.len()];
    let made = match has_table {
        true => query(&store, "SELECT charge FROM ledger").await,
        false => charges_made(mode, urls, file("ledger").into()).await,
    };
    for charge in made {
        charges[charge["amount"].as_u64().unwrap() as usize - 1] += 1;
    }
    let mut tally = Tally::default();
    for (number, acknowledged) in answers {
        *(if acknowledged { &mut tally.acknowledged } else { &mut tally.unknown }) += 1;
        tally.charged_twice += usize::from(charges[number] > 1);
        tally.acknowledged_but_lost += usize::from(acknowledged && charges[number] == 0);
    }
    println!("{mode} on {}{options}, {kills} kills: {tally:?}", service.unwrap_or("sqlite"));
    tally
}

async fn query(url: &str, sql: &'static str) -> Vec<Value> {
    let pool = sqlx::PgPool::connect(url).await.unwrap();
    let rows: Vec<String> = sqlx::query_scalar(sql).fetch_all(&pool).await.unwrap();
    rows.iter().map(|row| row.parse().unwrap()).collect()
}

async fn charges_made(mode: &str, urls: Arc<[String; 2]>, ledger: PathBuf) -> Vec<Value> {
    if mode == "transactional" {
        return settle(urls, "GET", 0).await.json()["data"].as_array().unwrap().clone();
    }
    std::fs::read_to_string(ledger).unwrap().lines().map(|line| line.parse().unwrap()).collect()
}

async fn check_transactional(service: Option<&'static str>, options: &str) {
    let tally = run("transactional", service, options).await;
    assert_eq!((tally.charged_twice, tally.acknowledged_but_lost, tally.unknown), (0, 0, 0));
}

async fn check_leased(service: Option<&'static str>) {
    let tally = run("leased", service, "").await;
    assert_eq!((tally.charged_twice, tally.acknowledged_but_lost), (0, 0));
    assert!(tally.acknowledged > tally.unknown, "{tally:?}");
}

#[tokio::test]
async fn transactions_on_sqlite_charge_exactly_once() {
    check_transactional(None, "").await;
}

on_each_library! {
    #[tokio::test]
    transactions_on_postgres_charge_exactly_once,
}

async fn transactions_on_postgres_charge_exactly_once<C: Library>() {
    let tally = run(C::NAME, Some(if is_pooled() { "pgbouncer" } else { "postgres" }), "").await;
    assert_eq!((tally.charged_twice, tally.acknowledged_but_lost, tally.unknown), (0, 0, 0));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn transactions_under_repeatable_read_charge_exactly_once() {
    let options = "?options=-c%20default_transaction_isolation%3Drepeatable%5C%20read";
    check_transactional(Some("postgres"), options).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn serializable_transactions_charge_exactly_once() {
    let options = "?options=-c%20default_transaction_isolation%3Dserializable";
    check_transactional(Some("postgres"), options).await;
}

#[tokio::test]
async fn leases_on_sqlite_never_charge_twice() {
    check_leased(None).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn leases_on_postgres_never_charge_twice() {
    check_leased(Some("postgres")).await;
}

#[tokio::test]
#[ignore = "needs Redis"]
async fn leases_on_redis_never_charge_twice() {
    check_leased(Some("redis")).await;
}

#[tokio::test]
async fn without_the_layer_the_same_faults_charge_twice() {
    assert!(run("bare", None, "").await.charged_twice > 0);
}
