mod connect;
mod reconnect;
mod value;

use std::{
    error::Error,
    fmt,
    sync::{Arc, LazyLock, Mutex},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use bytes::{BufMut, Bytes};
use futures_util::future::try_join_all;
use redis::{Cmd, FromRedisValue, RedisError, Script, cmd};
use tokio::time::Instant;
use tower_steady_dedupe::{
    Listing, Record, RecordId, State, Store, StoreError,
    store::{Fence, Records, async_trait},
};
use tower_steady_internal::lock;

pub use self::connect::RedisClient;
use self::{
    connect::{Checks, is_refusal},
    reconnect::{Node, Reconnecting},
};
use crate::format::{PAGE, Page, damaged, paged};

/// How long after a refusal claims go straight to the script, so that each still costs one call.
const REFUSAL_LASTS: Duration = Duration::from_secs(1);
const SOURCE: &str = include_str!("record.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

/// Records in Redis or Valkey 7 or later, on one node or a cluster, for leased mode.
///
/// A first request costs two round trips, and a replay one. Records are only as durable as the
/// server makes them: a failover can lose the latest, whose operations could then run again.
///
/// An ACL must allow `SET`, `GET`, `DEL`, `PTTL`, `EVAL`, `EVALSHA`, `SCAN`, `TIME` and `INFO`, on
/// the keys `steady:*`, and `SELECT` for any database but 0. A cluster's client also needs
/// `CLUSTER SLOTS`, `CLUSTER INFO`, `PING`, `READONLY` and `ASKING`. Listing what is unresolved
/// scans every key of every primary. For TLS, enable it in the `redis` crate.
///
/// ```no_run
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// # use {tower_steady_dedupe::Dedupe, tower_steady_store::RedisStore};
/// let client = redis::Client::open("redis://127.0.0.1")?;
/// let dedupe = Dedupe::leased(RedisStore::new(client).await?);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct RedisStore {
    connection: Arc<Reconnecting>,
    /// When the server last refused a claim.
    refused: Arc<Mutex<Option<Instant>>>,
}

impl RedisStore {
    /// Connects through a [`redis::Client`] or a [`redis::cluster::ClusterClient`]. Its keys start
    /// with `steady:`.
    ///
    /// # Errors
    ///
    /// If it cannot be reached, or a node may lose records: each must show `appendonly yes` and
    /// `maxmemory-policy noeviction`.
    pub async fn new(client: impl Into<RedisClient>) -> Result<Self, StoreError> {
        Self::open(client.into(), Checks::Durability).await
    }

    /// As [`new`](Self::new), but takes a server without `appendonly`. Unless something else keeps
    /// its data, a restart lets every operation that it recorded run again.
    ///
    /// # Errors
    ///
    /// If it cannot be reached, or a node may evict keys.
    pub async fn volatile(client: impl Into<RedisClient>) -> Result<Self, StoreError> {
        Self::open(client.into(), Checks::Eviction).await
    }

    /// As [`new`](Self::new), but takes your word for a server that does not show its settings.
    /// If it ever evicts or loses a record, that operation can run again.
    ///
    /// # Errors
    ///
    /// If it cannot be reached.
    pub async fn unchecked(client: impl Into<RedisClient>) -> Result<Self, StoreError> {
        Self::open(client.into(), Checks::None).await
    }

    async fn open(client: RedisClient, checks: Checks) -> Result<Self, StoreError> {
        Ok(Self { connection: Reconnecting::open(client, checks).await?, refused: Arc::default() })
    }

    /// Runs the script on one key.
    async fn eval<T: FromRedisValue>(
        &self,
        key: &[u8],
        arguments: impl Fn(&mut Cmd) -> &mut Cmd,
    ) -> Result<T, StoreError> {
        let call = |name, script| {
            let mut call = Cmd::with_capacity(8, 512);
            arguments(call.arg(name).arg(script).arg(1).arg(key));
            call
        };
        let fallback = || call("EVAL", SOURCE);
        self.connection.eval(&call("EVALSHA", SCRIPT.get_hash()), fallback).await
    }

    /// Reads the record at `key`, with the bytes of its `RecordId`. A listing needs those, since
    /// the key holds only the id's hash.
    async fn read(&self, key: &[u8]) -> Result<Option<(Bytes, Record)>, StoreError> {
        let found: Option<(Bytes, i64)> = self.eval(key, |call| call).await?;
        found.map(|(value, left)| value::decode(value, Some(left))).transpose()
    }

    /// Claims through the script, which is slower than `SET` but reads first. So a server that is
    /// full or read-only can still replay, and a refusal shows that the key has no claim.
    async fn read_or_claim(
        &self,
        id: &RecordId,
        record: &Record,
    ) -> Result<Option<Record>, StoreError> {
        let (body, life) = (value::encode(id, record), value::life(record));
        let found =
            self.eval(&value::key(id), |call| call.arg("").arg(0).arg(&body).arg(life)).await;
        let found: Option<(Bytes, i64)> = found.map_err(|error| {
            let Some(refusal) = refusal(&error) else { return error };
            *lock(&self.refused) = Some(Instant::now());
            StoreError::unwritten(refusal.clone())
        })?;
        found.map(|(value, left)| Ok(value::decode(value, Some(left))?.1)).transpose()
    }

    /// One step of a scan of every primary. `cursor` is `None` before the first.
    async fn page(
        &self,
        namespace: &str,
        listing: Listing,
        cursor: Option<(Vec<Node>, u64)>,
    ) -> Result<Page<Option<(Vec<Node>, u64)>>, StoreError> {
        let (mut nodes, position) = match cursor {
            Some(cursor) => cursor,
            None => (self.connection.primaries().await?, 0),
        };
        let Some(node) = nodes.last() else { return Ok((Vec::new(), None)) };
        let mut scan = cmd("SCAN");
        scan.arg(position).arg("MATCH").arg(value::pattern(namespace)).arg("COUNT").arg(PAGE);
        let (position, keys): (u64, Vec<Vec<u8>>) = self.connection.ask(node, scan).await?;
        if position == 0 {
            nodes.pop();
        }
        let found = try_join_all(keys.iter().map(|key| self.read(key))).await?;
        let mut records = Vec::new();
        for (id, record) in found.into_iter().flatten() {
            let id = RecordId::from_bytes(&id).ok_or_else(damaged)?;
            if id.namespace() == namespace
                && (listing == Listing::All || !record.state.is_resolved())
            {
                records.push((id, record));
            }
        }
        Ok((records, Some(Some((nodes, position)))))
    }
}

#[async_trait]
impl Store for RedisStore {
    async fn claim(&self, id: &RecordId, record: &Record) -> Result<Option<Record>, StoreError> {
        let refused_lately = lock(&self.refused).is_some_and(|at| at.elapsed() < REFUSAL_LASTS);
        if !refused_lately {
            let (mut body, life) = (value::encode(id, record), value::life(record));
            body.put_f64(life as f64);
            let mut set = Cmd::with_capacity(7, 128 + body.len());
            set.arg("SET").arg(value::key(id)).arg(body).arg("NX").arg("GET").arg("PX").arg(life);
            match self.connection.send(&set).await {
                Ok(None) => return Ok(None),
                Ok(Some(value)) => match value::decode(value, None)?.1 {
                    // What is left of a lease must be read together with its record.
                    Record { state: State::Running, .. } => {}
                    finished => return Ok(Some(finished)),
                },
                Err(error) if refusal(&error).is_none() => return Err(error),
                Err(_) => {}
            }
        }
        self.read_or_claim(id, record).await
    }

    async fn swap(
        &self,
        id: &RecordId,
        fence: Fence,
        next: Option<&Record>,
    ) -> Result<bool, StoreError> {
        let next = next.map(|record| (value::encode(id, record), value::life(record)));
        let token = fence.token.to_be_bytes();
        let most_left = if fence.lapsed { value::CENTURY } else { i64::MAX };
        self.eval(&value::key(id), |call| call.arg(&token[..]).arg(most_left).arg(&next)).await
    }

    async fn get(&self, id: &RecordId) -> Result<Option<Record>, StoreError> {
        Ok(self.read(&value::key(id)).await?.map(|(_, record)| record))
    }

    fn list<'a>(&'a self, namespace: &'a str, listing: Listing) -> Records<'a> {
        paged(None, move |cursor| self.page(namespace, listing, cursor))
    }

    /// The server expires finished records by itself.
    async fn sweep(&self, _: usize) -> Result<usize, StoreError> {
        Ok(0)
    }

    async fn now(&self) -> Result<SystemTime, StoreError> {
        let (seconds, micros) = self.connection.ask(&None, cmd("TIME")).await?;
        Ok(UNIX_EPOCH + Duration::from_secs(seconds) + Duration::from_micros(micros))
    }
}

/// The server's own error, if that is the cause.
fn refusal(error: &StoreError) -> Option<&RedisError> {
    error.source()?.downcast_ref().filter(|&error| is_refusal(error))
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore").finish_non_exhaustive()
    }
}
