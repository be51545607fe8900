//! The connection to a server or a cluster, made again and checked again when it fails.

use std::sync::RwLock;

use redis::{
    Cmd, ErrorKind, FromRedisValue, RedisError, ServerErrorKind,
    cluster_routing::{MultipleNodeRoutingInfo, RoutingInfo, SingleNodeRoutingInfo},
};
use tokio::sync::Mutex;
use tower_steady_dedupe::StoreError;

use super::connect::{Connection, RedisClient, parse};

/// A cluster node's host and port, or `None` for any node.
pub(super) type Node = Option<(String, u16)>;

pub(super) struct Link {
    client: RedisClient,
    durable: bool,
    current: RwLock<Option<Connection>>,
    connecting: Mutex<()>,
}

impl Link {
    pub(super) async fn connect(client: RedisClient, durable: bool) -> Result<Self, StoreError> {
        let link =
            Self { client, durable, current: RwLock::default(), connecting: Mutex::default() };
        link.connection().await?;
        Ok(link)
    }

    pub(super) async fn send<T: FromRedisValue>(&self, call: &Cmd) -> Result<T, StoreError> {
        self.connection().await?.send(call).await.map_err(|error| self.failed(error))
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
        let nodes = connection.info(MultipleNodeRoutingInfo::AllMasters).await;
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
        let connection = Box::pin(self.client.connect(self.durable)).await?;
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
        let single = matches!(self.client, RedisClient::Single(_));
        let refused = matches!(error.kind(), ErrorKind::Server(_) | ErrorKind::Extension);
        if single && (!refused || error.kind() == ServerErrorKind::ReadOnly.into()) {
            self.replace(None);
        }
        // A cluster connection resends, so its last error does not speak for the first try.
        if refused && single { StoreError::unwritten(error) } else { StoreError::new(error) }
    }
}
