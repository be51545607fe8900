//! Real stores that are down, read-only or full, and commits that get no reply.

use std::{net::SocketAddr, sync::Arc};

use axum::{Router, extract::State};
use http::StatusCode;
use sqlx::{Executor, PgConnection, PgPool, postgres::PgConnectOptions, sqlite::SqlitePoolOptions};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::Mutex,
    time::sleep,
};
use tower_steady_dedupe::{Dedupe, RecordId, Store};
use tower_steady_server::dedupe::Tx;
use tower_steady_store::{PgStore, RedisStore, SqliteStore};
use tower_steady_tests::services::Private;

use crate::{
    databases::{Database, Postgres, Sqlite},
    support::*,
};

fn writing<D: Database>(dedupe: Dedupe<D::Connection>, reply_size: usize) -> (Router, Runs) {
    let dedupe = dedupe.store_timeout(secs(1)).unwrap();
    app(layer(dedupe), move |runs: State<Runs>, mut tx: Tx<D::Connection>| async move {
        D::write(&mut tx, runs.add() as i64).await;
        (StatusCode::CREATED, vec![0; reply_size])
    })
}

async fn assert_refused((app, runs): &(Router, Runs), key: &str) {
    let before = runs.count();
    assert_eq!((&*ask(app, key).await, runs.count()), ("503 store-unavailable", before), "{key}");
}

async fn assert_recovers((app, _): &(Router, Runs), key: &str) {
    for _ in 0..200 {
        match &*ask(app, key).await {
            "503 store-unavailable" => sleep(millis(50)).await,
            reply => return assert_eq!(reply, "201", "{key}"),
        }
    }
    panic!("no recovery after {key}");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn postgres_down_or_read_only_runs_nothing_and_recovers() {
    let server = Private::start("postgres");
    let database = Postgres::at(server.url.clone()).await;
    let leased = Dedupe::leased(database.store().await.unwrap()).store_timeout(secs(1)).unwrap();
    let apps = [
        writing::<Postgres>(database.instance().await, 0),
        charging(named(leased, "leased"), secs(0)),
    ];
    server.control("stop");
    for app in &apps {
        assert_refused(app, "down").await;
    }
    server.control("start");
    for app in &apps {
        assert_recovers(app, "down").await;
    }
    database.execute("ALTER SYSTEM SET default_transaction_read_only = on").await;
    server.control("restart");
    for app in &apps {
        assert_refused(app, "read-only").await;
        assert_eq!(ask(&app.0, "down").await, "201 replayed");
    }
    database.execute("ALTER SYSTEM RESET ALL").await;
    database.execute("SELECT pg_reload_conf()").await;
    for app in &apps {
        assert_recovers(app, "read-only").await;
    }
    assert_eq!(database.rows().await, [1, 2]);
}

#[tokio::test]
async fn sqlite_read_only_or_full_commits_nothing_and_recovers() {
    let database = Sqlite::new().await;
    database.store().await.unwrap();
    let limit = Arc::new(Mutex::new(""));
    let applied = limit.clone();
    let options =
        SqlitePoolOptions::new().max_lifetime(millis(1)).after_connect(move |connection, _| {
            let limit = applied.clone();
            Box::pin(async move { connection.execute(*limit.lock().await).await.map(drop) })
        });
    for (pragma, runs) in [("PRAGMA query_only = ON", 0), ("PRAGMA max_page_count = 1", 1)] {
        *limit.lock().await = pragma;
        let pool = options.clone().connect_lazy_with((*database.pool.connect_options()).clone());
        let app = writing::<Sqlite>(
            Dedupe::transactional(SqliteStore::new(pool).await.unwrap()),
            100_000,
        );
        let reply = send(&app.0, post(pragma)).await;
        assert_eq!(
            (&*reply.summary(), reply.header("request-outcome")),
            ("503 store-unavailable", "unknown")
        );
        assert_eq!((app.1.count(), database.rows().await), (runs, vec![]));

        *limit.lock().await = "";
        assert_recovers(&app, pragma).await;
        assert_eq!(database.rows().await.len(), 1);
        database.execute("DELETE FROM effects").await;
    }
}

#[tokio::test]
async fn sqlite_records_no_success_for_writes_that_it_rolled_back() {
    let database = Sqlite::new().await;
    let handler = async |mut tx: Tx<sqlx::SqliteConnection>| {
        Sqlite::write(&mut tx, 1).await;
        tx.execute("INSERT OR ROLLBACK INTO effects VALUES (NULL)").await.unwrap_err();
        StatusCode::CREATED
    };
    let (app, _) = app(layer(database.instance().await), handler);
    assert_eq!(ask(&app, "k").await, "503 store-unavailable");
    assert_eq!(database.numbers("SELECT count(*) FROM steady_records").await, [0]);
}

#[tokio::test]
async fn sqlite_commits_no_write_of_a_handler_whose_transaction_has_ended() {
    for ending in ["INSERT OR ROLLBACK INTO effects VALUES (NULL)", "COMMIT"] {
        let database = Sqlite::new().await;
        let handler = async move |runs: State<Runs>, mut tx: Tx<sqlx::SqliteConnection>| {
            Sqlite::write(&mut tx, 1).await;
            if runs.add() == 1 {
                let _ = tx.execute(ending).await;
                let _ = tx.execute("INSERT INTO effects VALUES (2)").await;
            }
        };
        let (app, _) = app(layer(database.instance().await), handler);
        assert_eq!([ask(&app, "k").await, ask(&app, "k").await], ["503 store-unavailable", "200"]);
        assert_eq!(database.rows().await, [1], "{ending}");
    }
}

#[tokio::test]
#[ignore = "needs Redis"]
async fn redis_down_read_only_or_full_runs_nothing_and_recovers() {
    let server = Private::start("redis");
    let client = redis::Client::open(&*server.url).unwrap();
    let order = |words: &str| {
        let words: Vec<_> = words.split(' ').collect();
        redis::cmd(words[0]).arg(&words[1..]).exec(&mut client.get_connection().unwrap()).unwrap();
    };
    let store = RedisStore::new(client.clone()).await.unwrap();
    let app = charging(layer(Dedupe::leased(store)), secs(0));
    server.control("stop");
    assert_refused(&app, "down").await;
    server.control("start");
    assert_recovers(&app, "down").await;

    let silent_primary = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let demote = format!("REPLICAOF 127.0.0.1 {}", silent_primary.local_addr().unwrap().port());
    for (fault, cure) in
        [(&*demote, "REPLICAOF NO ONE"), ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0")]
    {
        order(fault);
        assert_refused(&app, fault).await;
        assert_eq!(ask(&app.0, "down").await, "201 replayed");
        order(cure);
        assert_recovers(&app, fault).await;
    }

    order("CONFIG SET appendonly no");
    let refusal = RedisStore::new(client.clone()).await.unwrap_err().to_string();
    assert!(refusal.contains("appendonly yes"), "{refusal}");
    RedisStore::volatile(client.clone()).await.unwrap();

    for policy in ["allkeys-lru", "volatile-ttl"] {
        order(&format!("CONFIG SET maxmemory-policy {policy}"));
        let refusal = RedisStore::volatile(client.clone()).await.unwrap_err().to_string();
        assert!(refusal.contains(policy) && refusal.contains("noeviction"), "{refusal}");
    }
}

#[tokio::test]
#[ignore = "needs Redis"]
async fn a_silent_redis_connection_is_replaced() {
    let server = Private::start("redis");
    let client = redis::Client::open(&*server.url).unwrap();
    let store = RedisStore::new(client.clone()).await.unwrap();
    let admin = &mut client.get_connection().unwrap();
    redis::cmd("CLIENT").arg(&["PAUSE", "60000", "WRITE"]).exec(admin).unwrap();
    let id = RecordId::new("n", "", &"k".parse().unwrap());
    assert!(store.get(&id).await.unwrap_err().to_string().contains("timed out"));
    // On the old connection, this would wait behind the script.
    store.now().await.unwrap();
}

/// What a relay does with the next `COMMIT` that it sees.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Cut {
    Before,
    After,
    AfterAndStayDown,
}

/// Relays connections to `upstream`, and breaks the first that commits once `cut` is set.
async fn relay(upstream: (String, u16), cut: Arc<Mutex<Option<Cut>>>) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let pass = async move |mut client: TcpStream, upstream, cut: Arc<Mutex<Option<Cut>>>| {
        let mut server = TcpStream::connect(upstream).await.ok()?;
        let (mut up, mut down) = (vec![0; 1 << 16], vec![0; 1 << 16]);
        loop {
            tokio::select! {
                read = client.read(&mut up) => {
                    let sent = &up[..read.ok().filter(|&length| length > 0)?];
                    // A new connection is also sent a plain `COMMIT`, which commits no work.
                    let commits_work = sent.ends_with(b"steady_commit(); COMMIT\0");
                    let cut = cut.lock().await.take_if(|_| commits_work);
                    if cut != Some(Cut::Before) {
                        server.write_all(sent).await.ok()?;
                    }
                    if let Some(cut) = cut {
                        return Some((cut, client));
                    }
                }
                read = server.read(&mut down) => {
                    client.write_all(&down[..read.ok().filter(|&length| length > 0)?]).await.ok()?;
                }
            }
        }
    };
    tokio::spawn(async move {
        let mut relays = tokio::task::JoinSet::new();
        loop {
            tokio::select! {
                Ok((client, _)) = listener.accept() => drop(relays.spawn(pass(client, upstream.clone(), cut.clone()))),
                Some(Ok(ended)) = relays.join_next() => {
                    if let Some((Cut::AfterAndStayDown, _last_to_close)) = ended {
                        drop(listener);
                        return relays.shutdown().await;
                    }
                }
            }
        }
    });
    address
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_commit_that_gets_no_reply_is_settled_by_the_record() {
    let database = Postgres::new().await;
    let (direct, _) = writing::<Postgres>(database.instance().await, 0);
    let options = PgConnectOptions::clone(&database.pool.connect_options());
    let next_cut = Arc::new(Mutex::new(None));
    let relay = relay((options.get_host().into(), options.get_port()), next_cut.clone()).await;
    let pool = PgPool::connect_lazy_with(options.port(relay.port()));
    let dedupe: Dedupe<PgConnection> = Dedupe::transactional(PgStore::new(pool).await.unwrap());
    let (relayed, _) = writing::<Postgres>(dedupe, 0);
    for (cut, answer, outcome, retried) in [
        (Cut::Before, "503 store-unavailable", "unknown", "201"),
        (Cut::After, "201", "", "201 replayed"),
        (Cut::AfterAndStayDown, "503 store-unavailable", "unknown", "201 replayed"),
    ] {
        *next_cut.lock().await = Some(cut);
        let key = format!("{cut:?}");
        let reply = send(&relayed, post(&key)).await;
        assert_eq!(
            (&*reply.summary(), reply.header("request-outcome")),
            (answer, outcome),
            "{key}"
        );
        assert_eq!(*next_cut.lock().await, None);
        assert_eq!(ask(&direct, &key).await, retried);
    }
    assert_eq!(database.rows().await.len(), 3);
}
