//! Connecting to a server or a cluster, and checking that it keeps what it is given.

use std::{collections::HashMap, fmt, time::Duration};

use redis::{
    AsyncConnectionConfig, Client, Cmd, ErrorKind, FromRedisValue, InfoDict, RedisError,
    RedisResult, Value,
    aio::MultiplexedConnection,
    cluster::ClusterClient,
    cluster_async::ClusterConnection,
    cluster_routing::{MultipleNodeRoutingInfo, RoutingInfo},
    cmd,
};
use tokio::time::timeout;
use tower_steady_dedupe::StoreError;

/// A node that takes longer to answer on a new connection counts as down.
const CHECK_TIMEOUT: Duration = Duration::from_secs(1);
const VOUCH: &str = "if you know that it never drops a key, use `RedisStore::unchecked`";

/// What a server must show of itself.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Checks {
    None,
    /// The server never evicts keys.
    Eviction,
    /// The server never evicts keys, and keeps its data through a restart.
    Durability,
}

/// Either of the `redis` crate's clients. Both convert to it.
#[allow(clippy::large_enum_variant, reason = "only with TLS, and a store has one")]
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
    pub(super) async fn connect(&self) -> Result<Connection, StoreError> {
        let connected = match self {
            Self::Single(client) => {
                // Calls have a time limit of their own.
                let config = AsyncConnectionConfig::new().set_response_timeout(None);
                client
                    .get_multiplexed_async_connection_with_config(&config)
                    .await
                    .map(Connection::Single)
            }
            Self::Cluster(client) => client.get_async_connection().await.map(Connection::Cluster),
        };
        connected.map_err(StoreError::unwritten)
    }
}

fn check_info(node: &InfoDict, checks: Checks) -> Result<(), String> {
    let field = |name| {
        node.get::<String>(name).ok_or_else(|| format!("the server's INFO has no {name}; {VOUCH}"))
    };
    if let Some(Ok(major @ ..7_u32)) = field("redis_version")?.split('.').next().map(str::parse) {
        return Err(format!("the server is Redis {major}, and this needs 7 or later"));
    }
    let policy = field("maxmemory_policy")?;
    if policy != "noeviction" {
        return Err(format!(
            "the server's maxmemory-policy is {policy}, so it may evict the record of an \
             operation and let it run twice; set it to noeviction"
        ));
    }
    if checks == Checks::Durability && field("aof_enabled")? != "1" {
        return Err("the server has no append-only file, so a restart would let operations run \
             twice; set `appendonly yes`, or accept that with `RedisStore::volatile`"
            .into());
    }
    Ok(())
}

/// Whether the server answered, and its answer was an error.
pub(super) fn is_refusal(error: &RedisError) -> bool {
    matches!(error.kind(), ErrorKind::Server(_) | ErrorKind::Extension)
}

impl Connection {
    pub(super) async fn send<T: FromRedisValue>(&mut self, call: &Cmd) -> RedisResult<T> {
        match self {
            Self::Single(connection) => call.query_async(connection).await,
            Self::Cluster(connection) => call.query_async(connection).await,
        }
    }

    /// Returns each node's reply, by its address.
    pub(super) async fn ask_each<T: FromRedisValue>(
        &mut self,
        nodes: MultipleNodeRoutingInfo,
        command: &str,
    ) -> RedisResult<HashMap<String, T>> {
        match self {
            Self::Single(_) => Ok([(String::new(), self.send(&cmd(command)).await?)].into()),
            Self::Cluster(cluster) => {
                let route = RoutingInfo::MultiNode((nodes, None));
                parse(cluster.route_command(cmd(command), route).await?)
            }
        }
    }

    /// Whether the connection leads to a cluster that says it serves no key.
    pub(super) async fn is_cluster_down(&mut self) -> bool {
        if matches!(self, Self::Single(_)) {
            return false;
        }
        let info = timeout(CHECK_TIMEOUT, self.send::<String>(cmd("CLUSTER").arg("INFO"))).await;
        matches!(info, Ok(Ok(info)) if info.contains("cluster_state:fail"))
    }

    /// Checks that `nodes` answer, and keep their records.
    pub(super) async fn check(
        mut self,
        checks: Checks,
        nodes: MultipleNodeRoutingInfo,
    ) -> Result<Self, StoreError> {
        let checked = timeout(CHECK_TIMEOUT, self.check_settings(checks, nodes)).await;
        let checked = checked.unwrap_or_else(|_| Err("a node does not answer".into()));
        checked.map(|()| self).map_err(StoreError::unwritten)
    }

    /// Hosted servers that forbid `CONFIG GET` mostly answer `INFO`.
    async fn check_settings(
        &mut self,
        checks: Checks,
        nodes: MultipleNodeRoutingInfo,
    ) -> Result<(), String> {
        if checks == Checks::None {
            let answered = self.ask_each::<Value>(nodes, "TIME").await;
            return answered.map(drop).map_err(|error| error.to_string());
        }
        match self.ask_each(nodes, "INFO").await {
            Ok(nodes) => nodes.values().try_for_each(|node| check_info(node, checks)),
            Err(error) if is_refusal(&error) => {
                Err(format!("the server refuses INFO ({error}); allow that command, or, {VOUCH}"))
            }
            Err(error) => Err(error.to_string()),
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
