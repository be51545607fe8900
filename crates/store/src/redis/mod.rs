mod connect;
mod link;
mod value;

use std::{
    fmt,
    sync::{Arc, LazyLock},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use bytes::{BufMut, Bytes};
use futures_util::future::try_join_all;
use redis::{Cmd, FromRedisValue, Script, cmd};
use tower_steady_dedupe::{
    Listing, Record, RecordId, State, Store, StoreError,
    store::{Fence, Records, async_trait},
};

pub use self::connect::RedisClient;
use self::link::{Link, Node};
use crate::format::{PAGE, Page, damaged, paged};

const SOURCE: &str = include_str!("record.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

/// Records in Redis or Valkey 7 or later, on one node or a cluster, for leased mode.
///
/// A first request costs two round trips, and a replay one. Records are only as durable as the
/// server makes them: a failover can lose the latest, whose operations could then run again.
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
    link: Arc<Link>,
}

impl RedisStore {
    /// Connects through a [`redis::Client`] or a [`redis::cluster::ClusterClient`]. Its keys start
    /// with `steady:`.
    ///
    /// # Errors
    ///
    /// If it cannot be reached, or a node may lose records: each must have `appendonly yes` and
    /// `maxmemory-policy noeviction`.
    pub async fn new(client: impl Into<RedisClient>) -> Result<Self, StoreError> {
        Ok(Self { link: Arc::new(Link::connect(client.into(), true).await?) })
    }

    /// As [`new`](Self::new), but takes a server without `appendonly`. Unless something else keeps
    /// its data, a restart lets every operation that it recorded run again.
    ///
    /// # Errors
    ///
    /// If it cannot be reached, or a node may evict keys.
    pub async fn volatile(client: impl Into<RedisClient>) -> Result<Self, StoreError> {
        Ok(Self { link: Arc::new(Link::connect(client.into(), false).await?) })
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
        self.link.eval(&call("EVALSHA", SCRIPT.get_hash()), fallback).await
    }

    /// The id's bytes, and the record.
    async fn read(&self, key: &[u8]) -> Result<Option<(Bytes, Record)>, StoreError> {
        let found: Option<(Bytes, i64)> = self.eval(key, |call| call).await?;
        found.map(|(value, left)| value::decode(value, Some(left))).transpose()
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
            None => (self.link.primaries().await?, 0),
        };
        let Some(node) = nodes.last() else { return Ok((Vec::new(), None)) };
        let mut scan = cmd("SCAN");
        scan.arg(position).arg("MATCH").arg(value::pattern(namespace)).arg("COUNT").arg(PAGE);
        let (position, keys): (u64, Vec<Vec<u8>>) = self.link.ask(node, scan).await?;
        if position == 0 {
            nodes.pop();
        }
        let found = try_join_all(keys.iter().map(|key| self.read(key))).await?;
        let mut records = Vec::new();
        for (id, record) in found.into_iter().flatten() {
            let id = RecordId::from_bytes(&id).ok_or_else(damaged)?;
            if id.namespace() == namespace
                && (listing == Listing::All || record.state == State::Running)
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
        let (mut body, life) = (value::encode(id, record), value::life(record));
        body.put_f64(life as f64);
        let mut set = Cmd::with_capacity(7, 128 + body.len());
        set.arg("SET").arg(value::key(id)).arg(body).arg("NX").arg("GET").arg("PX").arg(life);
        let is_finished = |found: &Record| found.state != State::Running;
        loop {
            let found = match self.link.send(&set).await {
                Ok(None) => return Ok(None),
                Ok(Some(value)) => value::decode(value, None)?.1,
                // A server that is full or read-only can still replay.
                Err(error) => {
                    let found = self.get(id).await.ok().flatten();
                    found.filter(is_finished).ok_or(error)?
                }
            };
            if is_finished(&found) {
                return Ok(Some(found));
            }
            // What is left of a lease must be read together with its record.
            if let Some(found) = self.get(id).await? {
                return Ok(Some(found));
            }
        }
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
        let (seconds, micros) = self.link.ask(&None, cmd("TIME")).await?;
        Ok(UNIX_EPOCH + Duration::from_secs(seconds) + Duration::from_micros(micros))
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore").finish_non_exhaustive()
    }
}
