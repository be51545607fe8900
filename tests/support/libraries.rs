//! PostgreSQL through each library. All but sqlx need the feature `drivers`.

use async_trait::async_trait;
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection, postgres::PgPoolOptions};
use tower_steady_core::BoxError;
use tower_steady_store::PgStore;

/// Runs each generic test on each library's connection.
#[macro_export]
macro_rules! on_each_library {
    (#[$kind:meta] $($test:ident),* $(,)?) => {
        $crate::on_each_library!(@ sqlx_driver, ::sqlx::PgConnection, $kind, $($test)*);
        #[cfg(feature = "drivers")]
        $crate::on_each_library!(@ tokio_postgres_driver, ::tower_steady_store::TokioPostgresClient, $kind, $($test)*);
        #[cfg(feature = "drivers")]
        $crate::on_each_library!(@ diesel_driver, ::diesel_async::AsyncPgConnection, $kind, $($test)*);
        #[cfg(feature = "drivers")]
        $crate::on_each_library!(@ sea_orm_driver, ::sea_orm::DatabaseTransaction, $kind, $($test)*);
    };
    (@ $module:ident, $connection:ty, $kind:meta, $($test:ident)*) => {
        mod $module {$(
            #[$kind]
            #[ignore = "needs PostgreSQL"]
            async fn $test() {
                super::$test::<$connection>().await;
            }
        )*}
    };
}

/// Whether the long tests of each library are to go through PgBouncer.
pub fn is_pooled() -> bool {
    std::env::var_os("STEADY_POOLED").is_some()
}

/// A library's connection.
#[async_trait]
pub trait Library: Send + Sized + 'static {
    /// The feature that selects it.
    const NAME: &str;

    /// A store on a new pool of this size.
    async fn store(url: &str, connections: u32) -> Result<PgStore<Self>, BoxError>;

    /// Runs any number of statements.
    async fn run(&mut self, sql: &str) -> Result<(), BoxError>;

    /// Runs `sql` in a nested transaction, as the library's users would.
    async fn run_nested(&mut self, sql: &str, commit: bool) -> Result<(), BoxError>;
}

#[async_trait]
impl Library for PgConnection {
    const NAME: &str = "postgres";

    async fn store(url: &str, connections: u32) -> Result<PgStore, BoxError> {
        Ok(PgStore::new(PgPoolOptions::new().max_connections(connections).connect_lazy(url)?)
            .await?)
    }

    async fn run(&mut self, sql: &str) -> Result<(), BoxError> {
        Ok(self.execute(AssertSqlSafe(sql)).await.map(drop)?)
    }

    async fn run_nested(&mut self, sql: &str, commit: bool) -> Result<(), BoxError> {
        let mut nested = self.begin().await?;
        nested.run(sql).await?;
        Ok(if commit { nested.commit().await } else { nested.rollback().await }?)
    }
}

#[cfg(feature = "drivers")]
mod others {
    use async_trait::async_trait;
    use deadpool_postgres::{Manager, tokio_postgres::NoTls};
    use diesel_async::{
        AnsiTransactionManager, AsyncPgConnection, SimpleAsyncConnection, TransactionManager,
        pooled_connection::{AsyncDieselConnectionManager, deadpool},
    };
    use sea_orm::{ConnectOptions, ConnectionTrait, DatabaseTransaction, TransactionTrait};
    use tower_steady_core::BoxError;
    use tower_steady_store::{PgStore, TokioPostgresClient};

    use super::Library;

    #[async_trait]
    impl Library for TokioPostgresClient {
        const NAME: &str = "tokio-postgres";

        async fn store(url: &str, connections: u32) -> Result<PgStore<Self>, BoxError> {
            let pool = deadpool_postgres::Pool::builder(Manager::new(url.parse()?, NoTls));
            Ok(PgStore::new(pool.max_size(connections as usize).build()?).await?)
        }

        async fn run(&mut self, sql: &str) -> Result<(), BoxError> {
            Ok(self.batch_execute(sql).await?)
        }

        async fn run_nested(&mut self, sql: &str, commit: bool) -> Result<(), BoxError> {
            let end = if commit { "RELEASE" } else { "ROLLBACK TO" };
            self.run(&format!("SAVEPOINT nested; {sql}; {end} nested")).await
        }
    }

    #[async_trait]
    impl Library for AsyncPgConnection {
        const NAME: &str = "diesel-async";

        async fn store(url: &str, connections: u32) -> Result<PgStore<Self>, BoxError> {
            let pool = deadpool::Pool::<Self>::builder(AsyncDieselConnectionManager::new(url));
            Ok(PgStore::new(pool.max_size(connections as usize).build()?).await?)
        }

        async fn run(&mut self, sql: &str) -> Result<(), BoxError> {
            Ok(self.batch_execute(sql).await?)
        }

        async fn run_nested(&mut self, sql: &str, commit: bool) -> Result<(), BoxError> {
            AnsiTransactionManager::begin_transaction(self).await?;
            self.run(sql).await?;
            Ok(match commit {
                true => AnsiTransactionManager::commit_transaction(self).await,
                false => AnsiTransactionManager::rollback_transaction(self).await,
            }?)
        }
    }

    #[async_trait]
    impl Library for DatabaseTransaction {
        const NAME: &str = "sea-orm";

        async fn store(url: &str, connections: u32) -> Result<PgStore<Self>, BoxError> {
            let mut options = ConnectOptions::new(url);
            options.max_connections(connections).connect_lazy(true);
            Ok(PgStore::new(sea_orm::Database::connect(options).await?).await?)
        }

        async fn run(&mut self, sql: &str) -> Result<(), BoxError> {
            Ok(self.execute_unprepared(sql).await.map(drop)?)
        }

        async fn run_nested(&mut self, sql: &str, commit: bool) -> Result<(), BoxError> {
            let mut nested = self.begin().await?;
            nested.run(sql).await?;
            Ok(if commit { nested.commit().await } else { nested.rollback().await }?)
        }
    }
}
