//! The file of call logs, beside the database. The database's one writer may be the very handler
//! whose write must be logged.

use std::{path::PathBuf, sync::Arc};

use sqlx::{SqlitePool, sqlite::SqliteConnectOptions};
use tokio::sync::OnceCell;
use tower_steady_dedupe::{
    MemoryStore, Store, StoreError,
    store::{SideStore, async_trait},
};

use super::{SqliteStore, files::create_private, values::failed};

pub(super) struct SideFile {
    /// `None` if the database is in memory.
    path: Option<PathBuf>,
    options: Arc<SqliteConnectOptions>,
    store: OnceCell<Arc<dyn Store>>,
}

impl SideFile {
    pub(super) async fn beside(pool: &SqlitePool) -> Result<Self, StoreError> {
        const PATH: &str = "SELECT file FROM pragma_database_list WHERE name = 'main'";
        let path: String = sqlx::query_scalar(PATH).fetch_one(pool).await.map_err(failed)?;
        let path = (!path.is_empty()).then(|| format!("{path}-calls").into());
        Ok(Self { path, options: pool.connect_options(), store: OnceCell::new() })
    }

    async fn connect(&self) -> Result<Arc<dyn Store>, StoreError> {
        let Some(path) = &self.path else { return Ok(Arc::new(MemoryStore::new())) };
        create_private(path, Some(self.options.get_filename()));
        let options = (*self.options).clone().filename(path).create_if_missing(true);
        let pool = SqlitePool::connect_with(options).await.map_err(StoreError::unwritten)?;
        Ok(Arc::new(SqliteStore::new(pool).await?))
    }
}

#[async_trait]
impl SideStore for SideFile {
    fn exists(&self) -> bool {
        let is_there = |path: &PathBuf| path.try_exists().unwrap_or(true);
        self.store.initialized() || self.path.as_ref().is_some_and(is_there)
    }

    async fn open(&self) -> Result<Arc<dyn Store>, StoreError> {
        self.store.get_or_try_init(|| self.connect()).await.cloned()
    }
}
