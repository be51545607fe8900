//! One prepared write on each library, and its pool, which tests no connection before use.

use deadpool_postgres::{Manager, tokio_postgres::NoTls};
use diesel::ExpressionMethods;
use diesel_async::{
    AnsiTransactionManager, AsyncPgConnection, TransactionManager,
    pooled_connection::{AsyncDieselConnectionManager, ManagerConfig, RecyclingMethod, deadpool},
};
use sea_orm::{
    ConnectionTrait, DatabaseConnection, DatabaseTransaction, DbBackend, Statement,
    TransactionTrait,
};
use sqlx::{PgConnection, PgPool, postgres::PgPoolOptions};
use tower_steady_store::{PostgresPool, TokioPostgresClient};

const CONNECTIONS: u32 = 20;
const INSERT: &str = "INSERT INTO charges VALUES ($1, $2, $3)";

fn new_id() -> String {
    uuid::Uuid::now_v7().to_string()
}

pub(crate) trait Library: Send + 'static {
    type Pool: PostgresPool<Connection = Self> + Clone + Send + Sync + 'static;

    fn pool(url: &str) -> Self::Pool;

    fn write(&mut self) -> impl Future<Output = ()> + Send;

    fn write_in_transaction(pool: &Self::Pool) -> impl Future<Output = ()> + Send;
}

impl Library for PgConnection {
    type Pool = PgPool;

    fn pool(url: &str) -> PgPool {
        let options = PgPoolOptions::new().max_connections(CONNECTIONS).test_before_acquire(false);
        options.connect_lazy(url).unwrap()
    }

    async fn write(&mut self) {
        sqlx::query(INSERT).bind(new_id()).bind(1200_i64).bind("eur").execute(self).await.unwrap();
    }

    async fn write_in_transaction(pool: &PgPool) {
        let mut transaction = pool.begin().await.unwrap();
        transaction.write().await;
        transaction.commit().await.unwrap();
    }
}

impl Library for TokioPostgresClient {
    type Pool = deadpool_postgres::Pool;

    fn pool(url: &str) -> Self::Pool {
        let pool = Self::Pool::builder(Manager::new(url.parse().unwrap(), NoTls));
        pool.max_size(CONNECTIONS as usize).build().unwrap()
    }

    async fn write(&mut self) {
        let insert = self.prepare_cached(INSERT).await.unwrap();
        self.execute(&insert, &[&new_id(), &1200_i64, &"eur"]).await.unwrap();
    }

    async fn write_in_transaction(pool: &Self::Pool) {
        let mut client = pool.get().await.unwrap();
        let transaction = client.transaction().await.unwrap();
        let insert = transaction.prepare_cached(INSERT).await.unwrap();
        transaction.execute(&insert, &[&new_id(), &1200_i64, &"eur"]).await.unwrap();
        transaction.commit().await.unwrap();
    }
}

diesel::table! { charges { id -> Text, amount -> Int8, currency -> Text } }

impl Library for AsyncPgConnection {
    type Pool = deadpool::Pool<Self>;

    fn pool(url: &str) -> Self::Pool {
        let mut config = ManagerConfig::default();
        config.recycling_method = RecyclingMethod::Fast;
        let pool = Self::Pool::builder(AsyncDieselConnectionManager::new_with_config(url, config));
        pool.max_size(CONNECTIONS as usize).build().unwrap()
    }

    async fn write(&mut self) {
        let row = (charges::id.eq(new_id()), charges::amount.eq(1200), charges::currency.eq("eur"));
        let insert = diesel::insert_into(charges::table).values(row);
        diesel_async::RunQueryDsl::execute(insert, self).await.unwrap();
    }

    async fn write_in_transaction(pool: &Self::Pool) {
        let connection = &mut *pool.get().await.unwrap();
        AnsiTransactionManager::begin_transaction(connection).await.unwrap();
        connection.write().await;
        AnsiTransactionManager::commit_transaction(connection).await.unwrap();
    }
}

impl Library for DatabaseTransaction {
    type Pool = DatabaseConnection;

    fn pool(url: &str) -> DatabaseConnection {
        PgConnection::pool(url).into()
    }

    async fn write(&mut self) {
        let values = [new_id().into(), 1200_i64.into(), "eur".into()];
        let insert = Statement::from_sql_and_values(DbBackend::Postgres, INSERT, values);
        self.execute_raw(insert).await.unwrap();
    }

    async fn write_in_transaction(pool: &DatabaseConnection) {
        let mut transaction = pool.begin().await.unwrap();
        transaction.write().await;
        transaction.commit().await.unwrap();
    }
}
