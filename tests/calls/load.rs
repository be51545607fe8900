//! What calling out costs in connections and in storage.

use axum::{Router, http::StatusCode};
use futures_util::future::join_all;
use http::Response;
use itertools::Itertools;
use sqlx::{PgConnection, postgres::PgPoolOptions};
use tokio::time::Instant;
use tower::{Layer, service_fn};
use tower_steady::{Policy, dedupe::Dedupe, http::Body, server::Operation, store::PgStore};
use tower_steady_tests::services::{Private, postgres_schema};

use crate::{
    bank::*,
    databases::{Database, Postgres},
    support::*,
};

/// Signs a customer up through a provider that takes 500 ms, on 10 connections.
async fn replica(url: &str, has_stack: bool) -> Router {
    let pool = PgPoolOptions::new().max_connections(10).connect_lazy(url).unwrap();
    let provider = service_fn(async |_| {
        tokio::time::sleep(millis(500)).await;
        Ok::<_, std::io::Error>(Response::new(Body::empty()))
    });
    let provider =
        Policy::new("provider").dedupe_window(secs(3600)).build().unwrap().layer(provider);
    let layer = layer(Dedupe::transactional(PgStore::new(pool).await.unwrap()));
    let sign_up = async move |operation: Operation<PgConnection>| {
        match has_stack {
            true => _ = provider.send(request("/charges", "5")).await.unwrap(),
            false => tokio::time::sleep(millis(500)).await,
        }
        if let Ok(mut tx) = operation.transaction().await {
            Postgres::write(&mut tx, 1).await;
        }
        StatusCode::CREATED
    };
    app(layer, sign_up).0
}

async fn sign_up_at_once(database: &Postgres, replicas: &[Router], count: usize) {
    // A request waits at most 5 s for a connection, so one burst must not slow another.
    static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _turn = TURN.lock().await;
    let began = Instant::now();
    let sign_up = |number: usize| {
        let app = replicas[number % replicas.len()].clone();
        tokio::spawn(async move { send(&app, post(&number.to_string())).await })
    };
    let replies = join_all((0..count).map(sign_up)).await.into_iter().map(Result::unwrap);
    let refusals = replies.filter(|reply| reply.status != 201).counts_by(|reply| reply.body);
    println!("{count} sign-ups in {:.2?}", began.elapsed());
    assert!(refusals.is_empty(), "{refusals:#?}");
    assert_eq!(database.rows().await.len(), count);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_thousand_sign_ups_share_ten_connections() {
    let url = postgres_schema().await;
    let database = Postgres::at(url.clone()).await;
    sign_up_at_once(&database, &[replica(&url, true).await], 1000).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_handler_that_waits_on_an_unseen_client_holds_no_connection() {
    let url = postgres_schema().await;
    let database = Postgres::at(url.clone()).await;
    sign_up_at_once(&database, &[replica(&url, false).await], 200).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL and PgBouncer"]
async fn a_thousand_sign_ups_share_two_replicas_behind_pgbouncer() {
    let pooler = Private::start("pgbouncer");
    let database = Postgres::at(pooler.url.clone()).await;
    let replicas = [replica(&pooler.url, true).await, replica(&pooler.url, true).await];
    sign_up_at_once(&database, &replicas, 1000).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_duplicate_on_another_replica_waits_for_a_handler_that_holds_only_a_lease() {
    let (database, bank) = (Postgres::new().await, Bank::new());
    let mut shops = Vec::new();
    for _ in 0..4 {
        shops.push(Shop::new(database.instance().await, &bank, async |run| {
            // Longer than the lease, which must be renewed.
            tokio::time::sleep(millis(3_500)).await;
            run.answer(201).await
        }));
    }
    assert_eq!(join_all(shops.iter().map(|shop| shop.order())).await, ["201"; 4]);
    assert_eq!(shops.iter().map(|shop| shop.runs.count()).sum::<usize>(), 1);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_bytes_that_a_log_writes_grow_with_its_calls() {
    let database = Postgres::new().await;
    let shop = Shop::new(database.instance().await, &Bank::new(), async |run| {
        for line in 0..run.operation.id().key().as_str().parse().unwrap() {
            run.bank.post("/transfers", &usize::to_string(&line)).await.unwrap();
        }
        run.answer(201).await
    });
    let count_bytes = "CREATE TABLE written (bytes BIGINT); \
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql \
        AS 'BEGIN INSERT INTO written VALUES (length(NEW.data)); RETURN NULL; END'; \
        CREATE TRIGGER note AFTER INSERT OR UPDATE ON steady_records \
        FOR EACH ROW EXECUTE FUNCTION note()";
    database.execute(count_bytes).await;
    let mut totals = Vec::new();
    for calls in ["100", "1000"] {
        assert_eq!(shop.order_with(calls).await, "201");
        totals.push(
            database.numbers("DELETE FROM written RETURNING bytes").await.iter().sum::<i64>(),
        );
    }
    println!("bytes written for 100 and 1,000 calls: {totals:?}");
    assert!(totals[1] < 12 * totals[0], "{totals:?}");
}
