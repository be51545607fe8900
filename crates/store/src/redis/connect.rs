//! Connecting to a server or a cluster, and checking that it keeps what it is given.

use std::{collections::HashMap, fmt, time::Duration};

use redis::{
    AsyncConnectionConfig, Client, Cmd, FromRedisValue, InfoDict, RedisResult, Value,
    aio::MultiplexedConnection,
    cluster::ClusterClient,
    cluster_async::ClusterConnection,
    cluster_routing::{MultipleNodeRoutingInfo, RoutingInfo},
    cmd,
};
use tower_steady_dedupe::StoreError;

/// Under the engine's default limit, so that a silent connection is noticed and replaced.
const TIMEOUT: Duration = Duration::from_secs(4);

/// Either of the `redis` crate's clients. Both convert to it.
pub enum RedisClient {
    /// For one server.
    Single(Client),
    /// For a cluster.
    Cluster(Box<ClusterClient>),
}

#[derive(Clone)]
pub(super) enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl RedisClient {
    /// If `durable`, each node must also keep its data through a restart.
    pub(super) async fn connect(&self, durable: bool) -> Result<Connection, StoreError> {
        let connected = match self {
            Self::Single(client) => {
                let config = AsyncConnectionConfig::new().set_response_timeout(Some(TIMEOUT));
                client
                    .get_multiplexed_async_connection_with_config(&config)
                    .await
                    .map(Connection::Single)
            }
            Self::Cluster(client) => client.get_async_connection().await.map(Connection::Cluster),
        };
        let mut connection = connected.map_err(StoreError::unwritten)?;
        let nodes = connection.info(MultipleNodeRoutingInfo::AllNodes).await;
        let nodes = nodes.map_err(StoreError::unwritten)?;
        match nodes.values().find_map(|node| objection(node, durable)) {
            Some(objection) => Err(StoreError::unwritten(objection)),
            None => Ok(connection),
        }
    }
}

fn objection(node: &InfoDict, durable: bool) -> Option<String> {
    let text = |name| node.get::<String>(name);
    let major = text("redis_version").and_then(|version| version.split('.').next()?.parse().ok());
    if let Some(major @ ..7_u32) = major {
        return Some(format!("the server is Redis {major}, and this needs 7 or later"));
    }
    if let Some(policy) = text("maxmemory_policy").filter(|policy| policy != "noeviction") {
        return Some(format!(
            "the server's maxmemory-policy is {policy}, so it may evict the record of an \
             operation and let it run twice; set it to noeviction"
        ));
    }
    (durable && node.get("aof_enabled") == Some(0)).then(|| {
        "the server has no append-only file, so a restart would let operations run twice; set \
         `appendonly yes`, or accept that with `RedisStore::volatile`"
            .into()
    })
}

impl Connection {
    pub(super) async fn send<T: FromRedisValue>(&mut self, call: &Cmd) -> RedisResult<T> {
        match self {
            Self::Single(connection) => call.query_async(connection).await,
            Self::Cluster(connection) => call.query_async(connection).await,
        }
    }

    /// By address. Hosted servers that forbid `CONFIG GET` still answer `INFO`.
    pub(super) async fn info(
        &mut self,
        nodes: MultipleNodeRoutingInfo,
    ) -> RedisResult<HashMap<String, InfoDict>> {
        match self {
            Self::Single(_) => Ok([(String::new(), self.send(&cmd("INFO")).await?)].into()),
            Self::Cluster(cluster) => {
                let route = RoutingInfo::MultiNode((nodes, None));
                parse(cluster.route_command(cmd("INFO"), route).await?)
            }
        }
    }
}

pub(super) fn parse<T: FromRedisValue>(value: Value) -> RedisResult<T> {
    Ok(T::from_redis_value(value.extract_error()?)?)
}

impl From<Client> for RedisClient {
    fn from(client: Client) -> Self {
        Self::Single(client)
    }
}

impl From<ClusterClient> for RedisClient {
    fn from(client: ClusterClient) -> Self {
        Self::Cluster(Box::new(client))
    }
}

impl fmt::Debug for RedisClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisClient").finish_non_exhaustive()
    }
}
