mod link;
mod value;

use std::{
    fmt,
    sync::{Arc, LazyLock},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use bytes::Bytes;
use futures_util::future::try_join_all;
use redis::{Client, Cmd, FromRedisValue, Script, cluster::ClusterClient, cmd};
use tower_steady_dedupe::{
    Listing, Record, RecordId, State, Store, StoreError,
    store::{Fence, Records, async_trait},
};

use self::link::{Link, Node, Server};
use crate::format::{PAGE, Page, paged};

const SOURCE: &str = include_str!("record.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

/// Records in Redis or Valkey 6 or later, on one node or a cluster, for leased mode.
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
    /// Connects to one server. Its keys start with `steady:`.
    ///
    /// # Errors
    ///
    /// If it cannot be reached, or may evict keys: its `maxmemory-policy` must be `noeviction`.
    pub async fn new(client: Client) -> Result<Self, StoreError> {
        Ok(Self { link: Arc::new(Link::connect(Server::Single(client)).await?) })
    }

    /// Connects to a cluster.
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new), for any of its nodes.
    pub async fn cluster(client: ClusterClient) -> Result<Self, StoreError> {
        Ok(Self { link: Arc::new(Link::connect(Server::Cluster(Box::new(client))).await?) })
    }

    /// Runs the script on one key.
    async fn eval<T: FromRedisValue>(
        &self,
        key: &[u8],
        arguments: impl Fn(&mut Cmd) -> &mut Cmd,
    ) -> Result<T, StoreError> {
        let call = |name, script| {
            let mut call = Cmd::with_capacity(8, 256);
            arguments(call.arg(name).arg(script).arg(1).arg(key));
            call
        };
        let fallback = || call("EVAL", SOURCE);
        self.link.eval(&call("EVALSHA", SCRIPT.get_hash()), fallback).await
    }

    async fn read(&self, key: &[u8]) -> Result<Option<(RecordId, Record)>, StoreError> {
        let found: Option<Bytes> = self.eval(key, |call| call.arg("get")).await?;
        found.map(value::decode_with_id).transpose()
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
        let wanted = found.into_iter().flatten().filter(|(id, record)| {
            id.namespace() == namespace
                && (listing == Listing::All || record.state == State::Running)
        });
        Ok((wanted.collect(), Some(Some((nodes, position)))))
    }
}

#[async_trait]
impl Store for RedisStore {
    async fn claim(&self, id: &RecordId, record: &Record) -> Result<Option<Record>, StoreError> {
        let (key, body) = (value::key(id), value::encode(id, record));
        let found: Option<Bytes> =
            self.eval(&key, |call| call.arg("claim").arg(&body).arg(record.ttl_millis())).await?;
        found.map(value::decode).transpose()
    }

    async fn swap(
        &self,
        id: &RecordId,
        fence: Fence,
        next: Option<&Record>,
    ) -> Result<bool, StoreError> {
        let body = next.map(|record| value::encode(id, record)).unwrap_or_default();
        let (ttl, token) = (next.map_or(0, Record::ttl_millis), fence.token.to_be_bytes());
        let action = if fence.lapsed { "swap-lapsed" } else { "swap" };
        self.eval(&value::key(id), |call| call.arg(action).arg(&body).arg(ttl).arg(&token[..]))
            .await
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
