//! Whole transactions, retried by the sqlx classifier on real databases.

use std::cell::Cell;

use sqlx::{Executor, PgPool, SqlitePool};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::Barrier,
};
use tower_steady::{Policy, Retrier, Stop, store::classify_sqlx};
use tower_steady_tests::services::postgres_schema;

use crate::{
    databases::{Database, Postgres, Sqlite},
    support::*,
};

fn retrier() -> Retrier {
    Policy::new("database").max_attempts(6).retrier(classify_sqlx).unwrap()
}

/// Runs two transactions that meet between their two statements, and counts their attempts.
async fn collide(pool: &PgPool, begin: &'static str, scripts: [[&'static str; 2]; 2]) -> u32 {
    let (retrier, meeting) = (retrier(), Barrier::new(2));
    let run = async |[first, second]: [&'static str; 2]| {
        let met = Cell::new(false);
        let work = async |_| {
            let mut transaction = pool.begin_with(begin).await?;
            transaction.execute(first).await?;
            if !met.replace(true) {
                meeting.wait().await;
            }
            transaction.execute(second).await?;
            transaction.commit().await
        };
        retrier.run_with(task("t").key().clone(), work).await.unwrap().report.attempts
    };
    futures_util::future::join_all(scripts.map(run)).await.iter().sum()
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_serialization_failure_reruns_the_whole_transaction() {
    let database = Postgres::new().await;
    let script = ["SELECT * FROM effects", "INSERT INTO effects SELECT count(*) FROM effects"];
    assert!(collide(&database.pool, "BEGIN ISOLATION LEVEL SERIALIZABLE", [script; 2]).await > 2);
    assert_eq!(database.rows().await, [0, 1]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_deadlock_reruns_the_whole_transaction() {
    let database = Postgres::new().await;
    database.execute("INSERT INTO effects VALUES (0), (100)").await;
    let low = "UPDATE effects SET number = number + 1 WHERE number < 100";
    let high = "UPDATE effects SET number = number + 1 WHERE number >= 100";
    assert!(collide(&database.pool, "BEGIN", [[low, high], [high, low]]).await > 2);
    assert_eq!(database.rows().await, [2, 102]);
}

#[tokio::test]
async fn a_stale_sqlite_snapshot_is_rerun_and_a_constraint_is_not() {
    let database = Sqlite::new().await;
    database.store().await.unwrap();
    let (pool, interfered): (&SqlitePool, _) = (&database.pool, Cell::new(false));
    let work = async |_| {
        let mut transaction = pool.begin().await?;
        transaction.execute("SELECT * FROM effects").await?;
        if !interfered.replace(true) {
            pool.execute("INSERT INTO effects VALUES (1)").await?;
        }
        transaction.execute("INSERT INTO effects VALUES (2)").await?;
        transaction.commit().await
    };
    assert_eq!(retrier().run_with(task("t").key().clone(), work).await.unwrap().report.attempts, 2);
    assert_eq!(database.rows().await, [1, 2]);

    let null = |_| pool.execute("INSERT INTO effects VALUES (NULL)");
    let report = retrier().run(null).await.unwrap_err().report();
    assert_eq!((report.outcome.as_str(), report.attempts), ("failed", 1));
}

/// Carries one connection, and closes it in place of the reply to its `COMMIT`.
async fn lose_the_commit(listener: TcpListener, server: String) {
    let (mut client, _) = listener.accept().await.unwrap();
    let mut server = TcpStream::connect(server).await.unwrap();
    let (mut up, mut down) = ([0; 4096], [0; 4096]);
    loop {
        tokio::select! {
            read = client.read(&mut up) => server.write_all(&up[..read.unwrap()]).await.unwrap(),
            read = server.read(&mut down) => match &down[..read.unwrap()] {
                reply if reply.windows(6).any(|word| word == b"COMMIT") => return,
                reply => client.write_all(reply).await.unwrap(),
            },
        }
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_lost_commit_is_unknown_and_is_not_rerun() {
    let database = Postgres::at(postgres_schema().await).await;
    let (direct, hop) =
        (database.pool.connect_options(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let pool = PgPool::connect_lazy_with((*direct).clone().port(hop.local_addr().unwrap().port()));
    tokio::spawn(lose_the_commit(hop, format!("{}:{}", direct.get_host(), direct.get_port())));
    let work = async |_| {
        let mut transaction = pool.begin().await?;
        transaction.execute("INSERT INTO effects VALUES (1)").await?;
        transaction.commit().await
    };
    let report = retrier().run(work).await.unwrap_err().report();
    assert!(report.outcome.is_unknown());
    assert_eq!((report.attempts, report.stop), (1, Some(Stop::UnsafeToRepeat)));
    assert_eq!(database.rows().await, [1]);
}
