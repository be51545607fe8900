//! The connection to a server or a cluster, made again and checked again when it fails.

use std::{collections::HashMap, sync::RwLock, time::Duration};

use redis::{
    AsyncConnectionConfig, Client, Cmd, ErrorKind, FromRedisValue, InfoDict, RedisError,
    RedisResult, ServerErrorKind, Value,
    aio::MultiplexedConnection,
    cluster::ClusterClient,
    cluster_async::ClusterConnection,
    cluster_routing::{MultipleNodeRoutingInfo, RoutingInfo, SingleNodeRoutingInfo},
    cmd,
};
use tokio::sync::Mutex;
use tower_steady_dedupe::StoreError;

/// Under the engine's default limit, so that a silent connection is noticed and replaced.
const TIMEOUT: Duration = Duration::from_secs(4);

pub(super) enum Server {
    Single(Client),
    Cluster(Box<ClusterClient>),
}

#[derive(Clone)]
enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

/// A cluster node's host and port, or `None` for any node.
pub(super) type Node = Option<(String, u16)>;

pub(super) struct Link {
    server: Server,
    current: RwLock<Option<Connection>>,
    connecting: Mutex<()>,
}

impl Link {
    pub(super) async fn connect(server: Server) -> Result<Self, StoreError> {
        let link = Self { server, current: RwLock::default(), connecting: Mutex::default() };
        link.connection().await?;
        Ok(link)
    }

    /// Sends `call`, and then `fallback` if the server does not know the script.
    pub(super) async fn eval<T: FromRedisValue>(
        &self,
        call: &Cmd,
        fallback: impl FnOnce() -> Cmd,
    ) -> Result<T, StoreError> {
        let mut connection = self.connection().await?;
        let mut reply = connection.send(call).await;
        if reply.as_ref().is_err_and(|error| error.kind() == ServerErrorKind::NoScript.into()) {
            reply = connection.send(&fallback()).await;
        }
        reply.map_err(|error| self.failed(error))
    }

    pub(super) async fn ask<T: FromRedisValue>(
        &self,
        node: &Node,
        call: Cmd,
    ) -> Result<T, StoreError> {
        let route = node.clone().map_or(SingleNodeRoutingInfo::Random, |(host, port)| {
            SingleNodeRoutingInfo::ByAddress { host, port }
        });
        let reply = match self.connection().await? {
            Connection::Cluster(mut cluster) => {
                cluster.route_command(call, RoutingInfo::SingleNode(route)).await.and_then(parse)
            }
            mut single => single.send(&call).await,
        };
        reply.map_err(|error| self.failed(error))
    }

    pub(super) async fn primaries(&self) -> Result<Vec<Node>, StoreError> {
        let mut connection = self.connection().await?;
        let nodes = connection.memory_info(MultipleNodeRoutingInfo::AllMasters).await;
        let node = |address: String| {
            let (host, port) = address.rsplit_once(':')?;
            Some((host.to_owned(), port.parse().ok()?))
        };
        Ok(nodes.map_err(|error| self.failed(error))?.into_keys().map(node).collect())
    }

    async fn connection(&self) -> Result<Connection, StoreError> {
        let current = || self.current.read().ok()?.clone();
        if let Some(connection) = current() {
            return Ok(connection);
        }
        let _one_at_a_time = self.connecting.lock().await;
        if let Some(connection) = current() {
            return Ok(connection);
        }
        let connection = Box::pin(self.server.connect()).await?;
        self.replace(Some(connection.clone()));
        Ok(connection)
    }

    fn replace(&self, connection: Option<Connection>) {
        if let Ok(mut current) = self.current.write() {
            *current = connection;
        }
    }

    /// A cluster connection mends itself. A single one is dropped, also when its server has
    /// become a replica, since the name may now lead to the new primary.
    fn failed(&self, error: RedisError) -> StoreError {
        let single = matches!(self.server, Server::Single(_));
        let refused = matches!(error.kind(), ErrorKind::Server(_) | ErrorKind::Extension);
        if single && (!refused || error.kind() == ServerErrorKind::ReadOnly.into()) {
            self.replace(None);
        }
        // A cluster connection resends, so its last error does not speak for the first try.
        if refused && single { StoreError::unwritten(error) } else { StoreError::new(error) }
    }
}

impl Server {
    async fn connect(&self) -> Result<Connection, StoreError> {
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
        let nodes = connection.memory_info(MultipleNodeRoutingInfo::AllNodes).await;
        for info in nodes.map_err(StoreError::unwritten)?.into_values() {
            if let Some(policy) = info.get::<String>("maxmemory_policy")
                && policy != "noeviction"
            {
                return Err(StoreError::unwritten(format!(
                    "the server's maxmemory-policy is {policy}, so it may evict the record of an \
                     operation and let it run twice; set it to noeviction"
                )));
            }
        }
        Ok(connection)
    }
}

impl Connection {
    async fn send<T: FromRedisValue>(&mut self, call: &Cmd) -> RedisResult<T> {
        match self {
            Self::Single(connection) => call.query_async(connection).await,
            Self::Cluster(connection) => call.query_async(connection).await,
        }
    }

    /// By address. Hosted servers that forbid `CONFIG GET` still answer `INFO`.
    async fn memory_info(
        &mut self,
        nodes: MultipleNodeRoutingInfo,
    ) -> RedisResult<HashMap<String, InfoDict>> {
        let mut info = cmd("INFO");
        info.arg("memory");
        match self {
            Self::Single(_) => Ok([(String::new(), self.send(&info).await?)].into()),
            Self::Cluster(cluster) => {
                parse(cluster.route_command(info, RoutingInfo::MultiNode((nodes, None))).await?)
            }
        }
    }
}

fn parse<T: FromRedisValue>(value: Value) -> RedisResult<T> {
    Ok(T::from_redis_value(value.extract_error()?)?)
}
