//! Which connections a store keeps, and which servers it accepts.

use std::{convert::Infallible, time::Duration};

use axum::extract::State;
use futures_util::future::join_all;
use sqlx::{Executor, PgConnection};
use tokio::time::{Instant, sleep};
use tower_steady_dedupe::Dedupe;
use tower_steady_server::dedupe::Tx;
use tower_steady_store::RedisStore;
use tower_steady_tests::{libraries::Library, on_each_library, services::Private};

use crate::{backends::redis_command, relay::Relay, support::*};

on_each_library! {
    #[tokio::test]
    one_timeout_replaces_every_silent_connection,
    a_handler_cancelled_in_a_long_query_frees_its_connection_and_its_key,
    a_holder_that_goes_silent_frees_its_key_once_its_process_notices,
    postgres_gets_no_more_connections_than_are_set,
}

async fn one_timeout_replaces_every_silent_connection<C: Library>() {
    let database = Postgres::new().await;
    let relay = Relay::to(&database.url);
    let dedupe = Dedupe::transactional(C::store(&relay.url(&database.url), 4).await.unwrap());
    let (app, _) = writing(dedupe.store_timeout(secs(2)).unwrap(), "SELECT pg_sleep(0.1)");
    join_all(["a", "b", "c", "d"].map(|key| ask(&app, key))).await;
    sleep(ms(200)).await;
    relay.silence();
    assert_eq!([ask(&app, "e").await, ask(&app, "e").await], ["503 store-unavailable", "201"]);
    assert_eq!(ask(&app, "a").await, "201 replayed");
}

async fn a_handler_cancelled_in_a_long_query_frees_its_connection_and_its_key<C: Library>() {
    let database = Postgres::new().await;
    let dedupe = Dedupe::transactional(database.store_on::<C>(1).await);
    let (slow, _) = writing(dedupe.clone().work_limit(ms(500)).unwrap(), "SELECT pg_sleep(30)");
    assert_eq!(ask(&slow, "k").await, "500 handler-failed");
    assert_eq!(ask(&writing(dedupe, "").0, "k").await, "201");
    assert_eq!(database.effects().await, 1);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn connections_to_a_standby_are_dropped_when_the_address_moves_to_the_primary() {
    let server = Private::start("postgres-replicated");
    let (primary, standby) = server.url.split_once(',').unwrap();
    let database = Postgres::at(primary.into()).await;
    assert_eq!(
        ask(&writing(Dedupe::transactional(database.store(1).await), "").0, "a").await,
        "201"
    );
    let replica = sqlx::PgPool::connect(standby).await.unwrap();
    let replicated = async || sqlx::query("SELECT FROM effects").fetch_one(&replica).await.is_ok();
    until("the standby catches up", replicated).await;

    let relays = [Relay::to(standby), Relay::to(standby)];
    let transactional = Dedupe::transactional(store_at(&relays[0].url(standby), 4).await);
    let leased = Dedupe::leased(store_at(&relays[1].url(standby), 4).await);
    let apps = [writing(transactional, "").0, app(leased, async || http::StatusCode::CREATED).0];
    for ((app, relay), key) in apps.iter().zip(&relays).zip(["b", "c"]) {
        assert_eq!(ask(app, "a").await, "201 replayed");
        assert_eq!(ask(app, key).await, "503 store-unavailable");
        relay.move_to(primary);
        let moved = Instant::now();
        until("the primary is used", async || ask(app, key).await == "201").await;
        assert!(moved.elapsed() < secs(5));
    }
}

async fn a_holder_that_goes_silent_frees_its_key_once_its_process_notices<C: Library>() {
    let database = Postgres::new().await;
    let relay = std::sync::Arc::new(Relay::to(&database.url));
    let dedupe = Dedupe::transactional(C::store(&relay.url(&database.url), 1).await.unwrap());
    let (cut_off, _) =
        app(dedupe.store_timeout(secs(1)).unwrap(), async move |_: Tx<C>| relay.silence());
    assert_eq!(ask(&cut_off, "k").await, "503 store-unavailable");
    let (other, _) = writing(Dedupe::transactional(database.store_on::<C>(1).await), "");
    assert_eq!(ask(&other, "k").await, "201");
}

#[tokio::test]
#[ignore = "needs Redis"]
async fn a_silent_redis_connection_is_replaced_under_a_short_store_timeout() {
    let url = tower_steady_tests::services::variable("STEADY_REDIS_URL");
    let relay = Relay::to(&url);
    let store = RedisStore::new(redis::Client::open(relay.url(&url)).unwrap()).await.unwrap();
    let (app, _) = app(Dedupe::leased(store).store_timeout(secs(1)).unwrap(), async || ());
    let key = rand::random::<u64>().to_string();
    relay.silence();
    assert_eq!([ask(&app, &key).await, ask(&app, &key).await], ["503 store-unavailable", "200"]);
}

/// Answers every command with the same text, as a server that only speaks Redis's protocol might.
async fn look_alike(info: &'static str) -> redis::Client {
    use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("redis://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        let (read, mut write) = listener.accept().await.unwrap().0.into_split();
        let mut lines = BufReader::new(read).lines();
        while let Ok(Some(line)) = lines.next_line().await {
            if line.starts_with('*') {
                write.write_all(format!("${}\r\n{info}\r\n", info.len()).as_bytes()).await.unwrap();
            }
        }
    });
    redis::Client::open(url).unwrap()
}

#[tokio::test]
async fn a_redis_that_does_not_say_whether_it_keeps_records_is_refused() {
    for (info, missing) in [
        ("redis_version:7.2.0\r\naof_enabled:1", "maxmemory_policy"),
        ("redis_version:7.2.0\r\nmaxmemory_policy:noeviction", "aof_enabled"),
    ] {
        let refusal = RedisStore::new(look_alike(info).await).await.unwrap_err().to_string();
        assert!(refusal.contains(missing) && refusal.contains("unchecked"), "{refusal}");
    }
}

#[tokio::test]
#[ignore = "needs Redis"]
async fn a_redis_that_denies_info_can_be_vouched_for() {
    const COMMANDS: &str = "+set +get +del +pttl +eval +evalsha +scan +time +select";
    let server = Private::start("redis");
    redis_command(&server.url, &format!("ACL SETUSER app on >secret ~steady:* {COMMANDS}"));
    let client = redis::Client::open(server.url.replace("//", "//app:secret@") + "/1").unwrap();
    let refusal = RedisStore::new(client.clone()).await.unwrap_err().to_string();
    assert!(refusal.contains("INFO") && refusal.contains("unchecked"), "{refusal}");
    tower_steady_test::conformance::check_store(&RedisStore::unchecked(client).await.unwrap())
        .await;
}

async fn postgres_gets_no_more_connections_than_are_set<C: Library>() {
    let database = Postgres::new().await;
    let relay = Relay::to(&database.url);
    let store = C::store(&relay.url(&database.url), 10).await.unwrap();
    assert!(store.clone().transaction_connections(0).is_err());
    let store = store.transaction_connections(3).unwrap().store_connections(2).unwrap();
    let (app, _) = writing(Dedupe::transactional(store), "SELECT pg_sleep(0.02)");
    let answers = join_all((0..60).map(|key| ask(&app, &key.to_string()))).await;
    assert_eq!(answers, ["201"; 60]);
    assert!((3..=3 + 2).contains(&relay.open()), "{}", relay.open());
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_key_of_a_handler_cancelled_after_an_unkeyed_call_is_never_free() {
    let database = Postgres::new().await;
    let dedupe = Dedupe::transactional(database.store(1).await).work_limit(ms(500)).unwrap();
    let (first, mails) = app(dedupe, async |mails: State<Count>, mut tx: Tx<PgConnection>| {
        let mail = tower_steady::Policy::new("mail").retrier(|_| None).unwrap();
        mail.run(async |_| Ok::<_, Infallible>(mails.add())).await.unwrap();
        tx.execute("SELECT pg_sleep(30)").await.unwrap();
    });
    let first = tokio::spawn(ask(&first, "k"));
    until("it sends", async || mails.get() == 1).await;
    let eager = Dedupe::transactional(database.store(1).await).wait(Duration::ZERO);
    let (rival, runs) = writing(eager, "");
    while ask(&rival, "k").await == "409 in-progress" {}
    assert_eq!((&*first.await.unwrap(), runs.get()), ("500 outcome-unknown", 0));
}
