//! What each PostgreSQL library must do, beyond sessions, connections and faults.

use axum::Router;
use futures_util::{FutureExt, StreamExt, future::join_all};
use sqlx::PgConnection;
use tokio::time::timeout;
use tower_steady_core::{BoxError, Effect};
use tower_steady_dedupe::Dedupe;
use tower_steady_outbox::{Outbox, store::OutboxStore};
use tower_steady_server::dedupe::Tx;
use tower_steady_test::conformance::{check_outbox, check_store, check_transactions};
use tower_steady_tests::{libraries::Library, on_each_library, services::Private};

use crate::{relay::Relay, support::*};

on_each_library! {
    #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
    the_store_conforms,
    the_store_conforms_behind_pgbouncer_and_leaves_nothing_on_its_sessions,
    the_manuals_example_runs,
    a_replica_shares_its_keys_with_one_on_sqlx,
    a_transaction_adds_the_round_trips_that_the_manual_says,
    a_relay_is_woken_by_an_addition,
}

include!(concat!(env!("OUT_DIR"), "/drivers.rs"));

pub(crate) async fn conforms<C: Library>(database: &Postgres, url: &str) {
    let store = C::store(url, 8).await.unwrap();
    let write = async |connection: &mut C, number: i64| {
        connection.run(&format!("INSERT INTO effects VALUES ('{number}')")).await.unwrap();
    };
    let is_written = async |number| {
        database.number(&format!("SELECT count(*) FROM effects WHERE key = '{number}'")).await > 0
    };
    check_store(&store).await;
    check_transactions(&store, write, is_written).await;
    check_outbox(&store).await;
}

async fn the_store_conforms<C: Library>() {
    let database = Postgres::new().await;
    conforms::<C>(&database, &database.url).await;
}

async fn the_store_conforms_behind_pgbouncer_and_leaves_nothing_on_its_sessions<C: Library>() {
    const LEFTOVERS: &str = "SELECT (SELECT count(*) FROM pg_listening_channels()) \
        + (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()) \
        + length(coalesce(current_setting('steady.record', true), ''))";
    let server = Private::start("pgbouncer");
    let database = Postgres::at(server.url.clone()).await;
    conforms::<C>(&database, &database.url).await;

    let store = C::store(&database.url, 1).await.unwrap();
    let mut wakeups = store.wakeups("mail");
    wakeups.next().await;
    // Open transactions have a session each, so these see all of the pooler's 20.
    let pool = sqlx::postgres::PgPoolOptions::new().max_connections(20);
    let pool = pool.connect_lazy(&database.url).unwrap();
    for session in &mut join_all((0..20).map(|_| pool.begin())).await {
        let left = sqlx::query_scalar::<_, i64>(LEFTOVERS);
        assert_eq!(left.fetch_one(&mut **session.as_mut().unwrap()).await.unwrap(), 0);
    }
}

async fn the_manuals_example_runs<C: Library>() {
    let database = Postgres::new().await;
    database.execute("CREATE TABLE charges (id bigserial PRIMARY KEY, amount bigint)").await;
    let app = example(C::NAME, &database.url).await.unwrap();
    assert_eq!([ask(&app, "k").await, ask(&app, "k").await], ["201", "201 replayed"]);
    assert_eq!(database.number("SELECT sum(amount)::bigint FROM charges").await, 500);
}

async fn a_replica_shares_its_keys_with_one_on_sqlx<C: Library>() {
    const KEYS: usize = 40;
    let database = Postgres::new().await;
    let replicas = [
        writing(Dedupe::transactional(database.store_on::<C>(4).await), "").0,
        writing(Dedupe::transactional(database.store(4).await), "").0,
    ];
    let asks = (0..2 * KEYS).map(|n| tokio::spawn(ask(&replicas[n % 2], &(n / 2).to_string())));
    let answers = join_all(asks).await.into_iter().map(Result::unwrap);
    assert_eq!(answers.filter(|answer| answer == "201 replayed").count(), KEYS);
    assert_eq!(database.effects().await, KEYS as i64);
}

async fn a_transaction_adds_the_round_trips_that_the_manual_says<C: Library>() {
    // `BEGIN`, the write and `COMMIT`, and the ping with which these two libraries' pools recycle.
    let bare = 3 + usize::from(["postgres", "diesel-async"].contains(&C::NAME));
    let row = format!("| `{}` |", C::NAME);
    let row = include_str!("../../docs/drivers.md").lines().find(|line| line.starts_with(&row));
    let added: usize = row.unwrap().rsplit('|').nth(1).unwrap().trim().parse().unwrap();
    let database = Postgres::new().await;
    let relay = Relay::to(&database.url);
    let store = C::store(&relay.url(&database.url), 1).await.unwrap();
    let (app, _) = writing(Dedupe::transactional(store), "");
    let mut counts = Vec::new();
    for key in 0..21 {
        let before = relay.round_trips();
        assert_eq!(ask(&app, &key.to_string()).await, "201");
        tokio::time::sleep(ms(10)).await;
        counts.push(relay.round_trips() - before);
    }
    // The first request also connects, and a sweep may fall within any.
    counts.sort();
    assert_eq!(counts[counts.len() / 2], bare + added, "{counts:?}");
}

async fn a_relay_is_woken_by_an_addition<C: Library>() {
    let store = Postgres::new().await.store_on::<C>(1).await;
    let name = format!("mail-{}", rand::random::<u64>());
    let mut wakeups = store.wakeups(&name);
    wakeups.next().await;
    assert!(wakeups.next().now_or_never().is_none());
    let outbox = Outbox::new(store.clone(), &name, secs(60)).unwrap();
    let (app, _) = app(Dedupe::transactional(store), async move |mut tx: Tx<C>| {
        outbox.add(&mut tx, &"ada").await.unwrap();
    });
    assert_eq!(ask(&app, "k").await, "200");
    timeout(secs(20), wakeups.next()).await.unwrap();
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_trigger_adds_entries_that_a_relay_hears_of_and_delivers_in_order() {
    let database = Postgres::new().await;
    let store = database.store(1).await;
    let name = database.schema();
    let mut wakeups = store.wakeups(name);
    wakeups.next().await;
    database
        .execute(&format!(
            "CREATE FUNCTION announce() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                PERFORM steady_outbox_add('{name}', to_jsonb(NEW.key), 'acme', ordered_by => 'all');
                RETURN NULL;
            END $$;
            CREATE TRIGGER announce AFTER INSERT ON effects FOR EACH ROW EXECUTE FUNCTION announce()"
        ))
        .await;
    database.execute("BEGIN; INSERT INTO effects VALUES ('undone'); ROLLBACK").await;
    database.execute("INSERT INTO effects SELECT 'é\"' || n FROM generate_series(0, 9) AS n").await;
    let later = format!(
        "SELECT steady_outbox_add('{name}', '\"later\"', delay => '1 hour', label => E'a\\nb')"
    );
    database.execute(&later).await;
    timeout(secs(20), wakeups.next()).await.unwrap();

    let outbox = Outbox::<PgConnection>::new(store, name, secs(60)).unwrap();
    let (sender, mut sent) = tokio::sync::mpsc::unbounded_channel();
    let relay = outbox.relay_with(move |delivery, text: String| {
        sender.send((delivery.key, text)).unwrap();
        async { Effect::Succeeded }
    });
    let mut keys = std::collections::HashSet::new();
    for number in 0..10 {
        let (key, text) = timeout(secs(20), sent.recv()).await.unwrap().unwrap();
        assert!(keys.insert(key) && text == format!("é\"{number}"), "{text}");
    }
    relay.drain(secs(5)).await;
    let waiting: Vec<_> = outbox.backlog().waiting().map(Result::unwrap).collect().await;
    let [delayed] = &waiting[..] else { panic!("{waiting:?}") };
    assert!(delayed.due_in > secs(3500) && delayed.label.as_deref() == Some("a b"), "{delayed:?}");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_sql_function_names_the_argument_that_is_wrong() {
    let database = Postgres::new().await;
    database.store(1).await;
    for (arguments, wrong) in [
        ("'', '1'", "outbox"),
        ("NULL, '1'", "outbox"),
        ("'mail', NULL", "payload"),
        ("'mail', to_jsonb(repeat('x', 2 << 20))", "payload"),
        ("'mail', '1', E'a\\nb'", "destination"),
        ("'mail', '1', NULL", "destination"),
        ("'mail', '1', delay => '-1 second'", "delay"),
        ("'mail', '1', max_age => '0'", "max_age"),
    ] {
        let add = sqlx::AssertSqlSafe(format!("SELECT steady_outbox_add({arguments})"));
        let error = sqlx::raw_sql(add).execute(&database.pool).await.unwrap_err().to_string();
        assert!(error.contains(&format!("steady_outbox_add: {wrong} must")), "{error}");
    }
    let manual = include_str!("../../docs/drivers.md").split_once("```sql").unwrap().1;
    database.execute(manual.split_once("```").unwrap().0).await;
    assert_eq!(database.number("SELECT count(*) FROM steady_outbox").await, 1);
}
