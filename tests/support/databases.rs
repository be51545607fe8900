//! The two SQL databases behind one trait, each new and with a table of effects.

use sqlx::{
    AssertSqlSafe, Executor, PgConnection, PgPool, SqliteConnection, SqlitePool,
    postgres::PgPoolOptions, sqlite::SqliteConnectOptions,
};
use tempfile::TempDir;
use tower_steady_dedupe::{Dedupe, StoreError, TransactionalStore};
use tower_steady_services::postgres_schema;
use tower_steady_store::{PgStore, SqliteStore};

/// Runs each generic test on SQLite, and on PostgreSQL.
#[macro_export]
macro_rules! on_each_database {
    ($($test:ident),* $(,)?) => {
        mod sqlite {$(
            #[tokio::test]
            async fn $test() {
                super::$test($crate::databases::Sqlite::new().await).await;
            }
        )*}
        mod postgres {$(
            #[tokio::test]
            #[ignore = "needs PostgreSQL"]
            async fn $test() {
                super::$test($crate::databases::Postgres::new().await).await;
            }
        )*}
    };
}
pub use crate::on_each_database;

const EFFECTS: &str = "CREATE TABLE effects (number BIGINT NOT NULL)";

pub trait Database: Sync + 'static {
    type Connection: sqlx::Connection<Database: sqlx::Database<Connection = Self::Connection>>
        + 'static;
    type Store: TransactionalStore<Connection = Self::Connection>
        + tower_steady_outbox::store::OutboxWriter<Connection = Self::Connection>
        + Clone;
    /// Records as the first release stored them.
    const FIXTURE: &str;

    /// A store with connections of its own, as another process would have.
    async fn store(&self) -> Result<Self::Store, StoreError>;

    fn try_on(
        connection: &mut Self::Connection,
        sql: &str,
    ) -> impl Future<Output = sqlx::Result<()>> + Send;

    #[allow(dead_code, reason = "not every test binary uses it")]
    async fn connection(&self) -> Self::Connection;

    async fn execute(&self, sql: &str);

    async fn numbers(&self, sql: &'static str) -> Vec<i64>;

    async fn instance(&self) -> Dedupe<Self::Connection> {
        Dedupe::transactional(self.store().await.unwrap())
    }

    fn write(connection: &mut Self::Connection, number: i64) -> impl Future<Output = ()> + Send {
        async move {
            Self::try_on(connection, &format!("INSERT INTO effects VALUES ({number})"))
                .await
                .unwrap();
        }
    }

    async fn rows(&self) -> Vec<i64> {
        self.numbers("SELECT number FROM effects ORDER BY number").await
    }
}

macro_rules! queries {
    () => {
        async fn try_on(connection: &mut Self::Connection, sql: &str) -> sqlx::Result<()> {
            connection.execute(AssertSqlSafe(sql)).await.map(drop)
        }

        async fn connection(&self) -> Self::Connection {
            self.pool.acquire().await.unwrap().detach()
        }

        async fn execute(&self, sql: &str) {
            self.pool.execute(AssertSqlSafe(sql)).await.unwrap();
        }

        async fn numbers(&self, sql: &'static str) -> Vec<i64> {
            sqlx::query_scalar(sql).fetch_all(&self.pool).await.unwrap()
        }
    };
}

pub struct Sqlite {
    pub pool: SqlitePool,
    pub folder: TempDir,
}

impl Sqlite {
    pub async fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let options = SqliteConnectOptions::new().filename(folder.path().join("test.db"));
        let pool = SqlitePool::connect_with(options.create_if_missing(true)).await.unwrap();
        pool.execute(EFFECTS).await.unwrap();
        Self { pool, folder }
    }
}

impl Database for Sqlite {
    type Connection = SqliteConnection;
    type Store = SqliteStore;
    const FIXTURE: &str = include_str!("../server/fixtures/sqlite-1.sql");

    async fn store(&self) -> Result<SqliteStore, StoreError> {
        SqliteStore::open(self.folder.path().join("test.db")).await
    }

    queries!();
}

pub struct Postgres {
    pub pool: PgPool,
    url: String,
}

impl Postgres {
    pub async fn new() -> Self {
        Self::at(postgres_schema().await).await
    }

    pub async fn at(url: String) -> Self {
        let pool = PgPool::connect(&url).await.unwrap();
        pool.execute(EFFECTS).await.unwrap();
        Self { pool, url }
    }
}

impl Database for Postgres {
    type Connection = PgConnection;
    type Store = PgStore;
    const FIXTURE: &str = include_str!("../server/fixtures/postgres-1.sql");

    async fn store(&self) -> Result<PgStore, StoreError> {
        PgStore::new(PgPoolOptions::new().max_connections(4).connect_lazy(&self.url).unwrap()).await
    }

    queries!();
}
