//! Opening the stores that the file names.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::time::timeout;
use tower_steady::{BoxError, dedupe::Dedupe};

const OPEN_TIMEOUT: Duration = Duration::from_secs(15);

/// Every store that has been opened, by its dependency's name and its URL. One that a reload has
/// replaced may still have records to write.
#[derive(Default)]
pub(crate) struct Stores(HashMap<(String, String), Dedupe>);

impl Stores {
    pub(crate) async fn open(
        &mut self,
        name: &str,
        url: &str,
        folder: &Path,
    ) -> Result<Dedupe, BoxError> {
        let id = (name.to_owned(), url.to_owned());
        if !self.0.contains_key(&id) {
            let opened = timeout(OPEN_TIMEOUT, Store::parse(&id.1, folder)?.open()).await;
            let opened = opened.map_err(|_| format!("gave no answer in {OPEN_TIMEOUT:?}"))?;
            self.0.insert(id.clone(), opened.map_err(|e| format!("cannot be opened: {e}"))?);
        }
        Ok(self.0[&id].clone())
    }

    pub(crate) async fn drain(&self) {
        for dedupe in self.0.values() {
            dedupe.drain().await;
        }
    }
}

pub(super) enum Store {
    #[cfg_attr(not(feature = "sqlite"), expect(dead_code))]
    Sqlite(PathBuf),
    #[cfg(feature = "postgres")]
    Postgres(Box<sqlx::postgres::PgConnectOptions>),
    #[cfg(feature = "redis")]
    Redis(Box<redis::Client>),
}

impl Store {
    /// No message repeats a server's URL.
    pub(super) fn parse(url: &str, folder: &Path) -> Result<Self, BoxError> {
        let feature = match url.trim().split_once("://").unwrap_or_default() {
            ("sqlite", path) if cfg!(feature = "sqlite") => return Self::file(path, folder),
            #[cfg(feature = "postgres")]
            ("postgres" | "postgresql", _) => return Ok(Self::Postgres(Box::new(url.parse()?))),
            #[cfg(feature = "redis")]
            ("redis" | "rediss", _) => return Ok(Self::Redis(redis::Client::open(url)?.into())),
            (scheme, _) => ["sqlite", "postgres", "redis"]
                .into_iter()
                .find(|name| matches!(scheme.strip_prefix(name), Some("" | "ql" | "s"))),
        };
        let feature = feature.ok_or("must start with sqlite://, postgres:// or redis://")?;
        Err(format!("needs a gateway that was installed with `--features {feature}`").into())
    }

    fn file(path: &str, folder: &Path) -> Result<Self, BoxError> {
        if path.is_empty() || path.contains('?') || path == ":memory:" {
            return Err("must be a file's path with no options, such as sqlite://records.db".into());
        }
        let path = std::path::absolute(folder.join(path))?;
        match path.parent().filter(|parent| !parent.is_dir()) {
            Some(parent) => Err(format!("there is no folder {}", parent.display()).into()),
            None => Ok(Self::Sqlite(path)),
        }
    }

    async fn open(self) -> Result<Dedupe, BoxError> {
        #[cfg(any(feature = "postgres", feature = "redis", feature = "sqlite"))]
        use tower_steady::store;
        match self {
            #[cfg(feature = "sqlite")]
            Self::Sqlite(path) => Ok(Dedupe::leased(store::SqliteStore::open(path).await?)),
            #[cfg(not(feature = "sqlite"))]
            Self::Sqlite(_) => unreachable!("`parse` refuses it"),
            #[cfg(feature = "postgres")]
            Self::Postgres(options) => {
                use sqlx::{ConnectOptions, Connection};
                // A pool would keep trying, and then report only its own timeout.
                options.connect().await?.close().await?;
                let pool = sqlx::PgPool::connect_lazy_with(*options);
                Ok(Dedupe::leased(store::PgStore::new(pool).await?))
            }
            #[cfg(feature = "redis")]
            Self::Redis(client) => Ok(Dedupe::leased(store::RedisStore::new(*client).await?)),
        }
    }
}
