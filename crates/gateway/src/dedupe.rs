//! A dependency's `dedupe` table, and its store.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    time::Duration,
};

use bytesize::ByteSize;
use http::{HeaderName, request::Parts};
use serde::{Deserialize, Serialize, Serializer};
use tokio::time::timeout;
use tower_steady::{
    BoxError, ConfigError,
    dedupe::{Dedupe, MemoryStore},
    server::{DedupeLayer, KeyRule, Scope},
};

use crate::{
    config::{FieldError, Span},
    secret::Secret,
};

const OPEN_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "a table with `store` and `tenant_header`")]
pub(crate) struct DedupeTable {
    #[serde(serialize_with = "without_credentials")]
    store: Secret,
    tenant_header: String,
    require_key: Option<bool>,
    retention: Option<Span>,
    lease: Option<Span>,
    work_limit: Option<Span>,
    max_request: Option<ByteSize>,
    max_reply: Option<ByteSize>,
}

fn without_credentials<S: Serializer>(Secret(url): &Secret, to: S) -> Result<S::Ok, S::Error> {
    match url.split_once("://").unwrap_or_default() {
        ("sqlite", _) => to.serialize_str(url),
        (scheme, _) => to.collect_str(&format_args!("{scheme}://…")),
    }
}

impl DedupeTable {
    /// Checks all that can be checked without opening the store.
    pub(crate) fn check(&self, folder: &Path) -> Result<(), FieldError> {
        Store::parse(&self.store.0, folder).map_err(|error| ("store", error))?;
        self.tenant_header()?;
        self.limit(Dedupe::leased(MemoryStore::new())).map(drop)
    }

    fn tenant_header(&self) -> Result<HeaderName, FieldError> {
        // HTTP allows a final period, but here it is a slip that would refuse every keyed request.
        let header = Some(self.tenant_header.trim()).filter(|name| !name.ends_with('.'));
        let header = header.and_then(|name| name.parse().ok());
        header.ok_or_else(|| ("tenant_header", "must be a header's name".into()))
    }

    fn limit(&self, mut dedupe: Dedupe) -> Result<Dedupe, FieldError> {
        if let Some(lease) = self.lease {
            dedupe = dedupe.lease(lease.into()).map_err(named("lease"))?;
        }
        if let Some(limit) = self.work_limit {
            dedupe = dedupe.work_limit(limit.into()).map_err(named("work_limit"))?;
        }
        Ok(dedupe)
    }

    pub(crate) fn layer(
        &self,
        dedupe: Dedupe,
        name: &str,
        max_requests: usize,
    ) -> Result<DedupeLayer, FieldError> {
        let dedupe =
            self.limit(dedupe)?.max_running(max_requests).map_err(named("max_requests"))?;
        let header = self.tenant_header()?;
        let scope = Scope::from_fn(move |head| tenant(head, &header));
        let mut layer = DedupeLayer::new(dedupe, name, scope);
        if let Some(retention) = self.retention {
            layer = layer.retention(retention.into()).map_err(named("retention"))?;
        }
        let bytes = |size: ByteSize| usize::try_from(size.0).unwrap_or(usize::MAX);
        layer = self.max_request.map(bytes).into_iter().fold(layer, DedupeLayer::max_request);
        layer = self.max_reply.map(bytes).into_iter().fold(layer, DedupeLayer::max_reply);
        let require_key = self.require_key == Some(true);
        Ok(layer.keys(move |head| match KeyRule::by_method(head) {
            KeyRule::Required if !require_key => KeyRule::Optional,
            rule => rule,
        }))
    }
}

fn named(field: &'static str) -> impl Fn(ConfigError) -> FieldError {
    move |error| (field, error.into())
}

/// A hash of every line of the header, in hex. It names stored records, so it may never change.
fn tenant(head: &Parts, header: &HeaderName) -> Option<[u8; 64]> {
    let lines = head.headers.get_all(header).iter().filter(|line| !line.is_empty());
    let mut hasher = blake3::Hasher::new();
    hasher.update(b"steady-gateway tenant 1");
    let count = lines.map(|line| _ = hasher.update(b"\n").update(line.as_bytes())).count();
    hasher.finalize().to_hex().as_bytes().try_into().ok().filter(|_| count > 0)
}

/// Every store that has been opened, by its dependency's name and its URL. One that a reload has
/// replaced may still have records to write.
#[derive(Default)]
pub(crate) struct Stores(HashMap<(String, String), Dedupe>);

impl Stores {
    pub(crate) async fn open(
        &mut self,
        name: &str,
        table: &DedupeTable,
        folder: &Path,
    ) -> Result<Dedupe, BoxError> {
        let id = (name.to_owned(), table.store.0.clone());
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

enum Store {
    #[cfg_attr(not(feature = "sqlite"), expect(dead_code))]
    Sqlite(PathBuf),
    #[cfg(feature = "postgres")]
    Postgres(Box<sqlx::postgres::PgConnectOptions>),
    #[cfg(feature = "redis")]
    Redis(Box<redis::Client>),
}

impl Store {
    /// No message repeats a server's URL.
    fn parse(url: &str, folder: &Path) -> Result<Self, BoxError> {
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
