//! Each store against the conformance suite, its schema, and the records of earlier releases.

use std::time::{Duration, SystemTime};

use futures_util::{TryStreamExt, future::try_join_all};
use redis::{AsyncCommands, cluster::ClusterClient};
use sqlx::SqliteConnection;
use tower_steady_dedupe::{
    Dedupe, Fingerprint, Listing, MemoryStore, Record, RecordId, State, Store, StoreError,
    TransactionalStore,
    store::{Begun, Fence, HoldOptions, Records, async_trait},
};
use tower_steady_store::{RedisStore, SqliteStore};
use tower_steady_test::conformance::{check_outbox, check_store, check_transactions};
use tower_steady_tests::services::variable;

use crate::{
    databases::{Database, Postgres, Sqlite, on_each_database},
    support::*,
};

on_each_database! {
    conforms,
    replicas_may_migrate_at_once,
    a_later_releases_schema_or_record_is_refused,
    sweeping_deletes_expired_rows_in_batches,
    the_first_releases_records_still_open,
}

fn redis_client() -> redis::Client {
    redis::Client::open(variable("STEADY_REDIS_URL")).unwrap()
}

#[tokio::test(start_paused = true)]
async fn the_memory_store_conforms() {
    check_store(&MemoryStore::new()).await;
}

#[tokio::test]
async fn a_sqlite_database_that_each_connection_has_to_itself_is_refused() {
    for path in [":memory:", ""] {
        let error = SqliteStore::open(path).await.unwrap_err();
        assert!(error.to_string().contains("use a file"), "{error}");
    }
    let shared = sqlx::sqlite::SqlitePoolOptions::new().max_connections(1);
    check_store(&SqliteStore::new(shared.connect("sqlite::memory:").await.unwrap()).await.unwrap())
        .await;
}

#[tokio::test]
#[ignore = "needs Redis"]
async fn redis_conforms() {
    check_store(&RedisStore::new(redis_client()).await.unwrap()).await;
}

#[tokio::test]
#[ignore = "needs a Redis Cluster"]
async fn a_redis_cluster_conforms() {
    let client = ClusterClient::new(variable("STEADY_REDIS_CLUSTER_URLS").split(',')).unwrap();
    check_store(&RedisStore::new(client).await.unwrap()).await;
}

async fn conforms<D: Database>(database: D) {
    let store = database.store().await.unwrap();
    check_store(&store).await;
    let write = async |connection: &mut D::Connection, number| D::write(connection, number).await;
    check_transactions(&store, write, async |number| database.rows().await.contains(&number)).await;
    check_outbox(&store).await;
}

/// SQLite with no side store: a step cannot be logged while its handler has the one writer.
#[derive(Clone, Debug)]
struct OneWriter(SqliteStore);

#[async_trait]
impl Store for OneWriter {
    async fn claim(&self, id: &RecordId, record: &Record) -> Result<Option<Record>, StoreError> {
        self.0.claim(id, record).await
    }

    async fn swap(
        &self,
        id: &RecordId,
        fence: Fence,
        next: Option<&Record>,
    ) -> Result<bool, StoreError> {
        self.0.swap(id, fence, next).await
    }

    async fn get(&self, id: &RecordId) -> Result<Option<Record>, StoreError> {
        self.0.get(id).await
    }

    fn list<'a>(&'a self, namespace: &'a str, listing: Listing) -> Records<'a> {
        self.0.list(namespace, listing)
    }

    async fn sweep(&self, limit: usize) -> Result<usize, StoreError> {
        self.0.sweep(limit).await
    }

    async fn now(&self) -> Result<SystemTime, StoreError> {
        self.0.now().await
    }
}

#[async_trait]
impl TransactionalStore for OneWriter {
    type Connection = SqliteConnection;

    async fn begin(
        &self,
        id: &RecordId,
        options: HoldOptions,
    ) -> Result<Begun<SqliteConnection>, StoreError> {
        self.0.begin(id, options).await
    }
}

#[tokio::test]
#[should_panic = "needs a side store"]
async fn a_store_with_one_writer_and_no_side_store_does_not_conform() {
    let database = Sqlite::new().await;
    let store = OneWriter(database.store().await.unwrap());
    let write = async |connection: &mut _, number| Sqlite::write(connection, number).await;
    check_transactions(&store, write, async |number| database.rows().await.contains(&number)).await;
}

async fn replicas_may_migrate_at_once<D: Database>(database: D) {
    try_join_all((0..8).map(|_| database.store())).await.unwrap();
    assert_eq!(database.numbers("SELECT count(*) FROM steady_schema").await, [1]);
}

async fn a_later_releases_schema_or_record_is_refused<D: Database>(database: D) {
    let (app, runs) = charging(layer(database.instance().await), secs(0));
    assert_eq!(ask(&app, "k").await, "201");
    database
        .execute("UPDATE steady_records SET version = 2; UPDATE steady_schema SET version = 9")
        .await;
    assert_eq!((&*ask(&app, "k").await, runs.count()), ("503 store-unavailable", 1));
    let refusal = database.store().await.unwrap_err().to_string();
    assert!(refusal.contains("the schema has version 9"), "{refusal}");
}

async fn sweeping_deletes_expired_rows_in_batches<D: Database>(database: D) {
    let store = database.store().await.unwrap();
    for key in 0..6 {
        let ttl = if key == 0 { secs(60) } else { Duration::ZERO };
        let id = RecordId::new("n", "", &key.to_string().parse().unwrap());
        let record = Record::new(State::Succeeded, Fingerprint::default(), "".into(), ttl);
        store.claim(&id, &record).await.unwrap();
    }
    for (swept, left) in [(3, 3), (2, 1), (0, 1)] {
        assert_eq!(store.sweep(3).await.unwrap(), swept);
        assert_eq!(database.numbers("SELECT count(*) FROM steady_records").await, [left]);
    }
}

async fn the_first_releases_records_still_open<D: Database>(database: D) {
    database.execute(D::FIXTURE).await;
    check_fixture(database.store().await.unwrap()).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn records_in_the_second_postgres_schema_still_open() {
    let database = Postgres::new().await;
    database.execute(include_str!("fixtures/postgres-2.sql")).await;
    check_fixture(database.store().await.unwrap()).await;
}

#[tokio::test]
#[ignore = "needs Redis"]
async fn the_first_releases_redis_records_still_open() {
    let mut connection = redis_client().get_multiplexed_async_connection().await.unwrap();
    for line in include_str!("fixtures/redis-1.txt").lines().filter(|line| !line.starts_with('#')) {
        let [key, life, hex] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
        let value: Vec<u8> = (0..hex.len()).step_by(2).map(byte).collect();
        connection.pset_ex::<_, _, ()>(key, value, life.parse().unwrap()).await.unwrap();
    }
    check_fixture(RedisStore::new(redis_client()).await.unwrap()).await;
}

/// The fixtures pin the id, the fingerprint, the stored reply and the store's own layout.
async fn check_fixture(store: impl Store) {
    let layer = named(Dedupe::leased(store), "fixture");
    let (app, runs) = charging(layer.clone(), secs(0));
    for (key, content_type, body) in fixture_requests() {
        let reply = send(&app, typed(key, content_type, body)).await;
        if key == "crashed" {
            assert_eq!(reply.summary(), "500 outcome-unknown");
            continue;
        }
        assert_eq!((&*reply.summary(), reply.header("location")), ("201 replayed", "/charges/1"));
        assert_eq!(
            (&reply.body[..], &reply.trailers.unwrap()["etag"]),
            (&b"\xff\0ok"[..], &1.into())
        );
    }
    let unresolved: Vec<_> = layer.list(Listing::Unresolved).try_collect().await.unwrap();
    assert_eq!(
        unresolved.iter().map(|(id, _)| id.key()).collect::<Vec<_>>(),
        ["crashed".parse().unwrap()]
    );
    assert_eq!(runs.count(), 0);
}

fn fixture_requests() -> [(&'static str, &'static str, String); 4] {
    let long = "x".repeat(2000);
    [
        ("json", "application/json", format!(r#"{{"b":[1.50,null,true],"a":{{"é":"{long}"}}}}"#)),
        ("multipart", "multipart/form-data; boundary=b", "--b\r\n\r\nfile\r\n--b--".into()),
        ("text", "text/plain; charset=latin1", long),
        ("crashed", "", String::new()),
    ]
}
