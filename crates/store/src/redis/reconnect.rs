//! The connection to a server or a cluster, made again and checked again when it fails.
//!
//! One task at a time connects. A single server's calls wait for that try, and fail with it. A
//! cluster's old connection goes on serving the shards that answer until a new one reaches every
//! primary: by itself it never learns that a silent primary has been replaced.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::future::join;
use redis::{
    Cmd, FromRedisValue, RedisResult, ServerErrorKind, Value,
    cluster_routing::{
        MultipleNodeRoutingInfo::{AllMasters, AllNodes},
        RoutingInfo, SingleNodeRoutingInfo,
    },
};
use tokio::{
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore, watch},
    time::{Instant, sleep, timeout},
};
use tower_steady_dedupe::StoreError;

use super::connect::{Checks, Connection, RedisClient, is_refusal, parse};
use crate::silence::{self, RECONNECT_EVERY};

/// The time limit for a call, and for connecting. It is under the engine's default `store_timeout`.
const TIMEOUT: Duration = Duration::from_secs(4);

/// A cluster node's host and port, or `None` for any node.
pub(super) type Node = Option<(String, u16)>;

pub(super) struct Reconnecting {
    client: RedisClient,
    checks: Checks,
    /// The connection and when it was made, or why there is none.
    current: watch::Sender<Result<(Connection, Instant), StoreError>>,
    /// The task that is connecting holds its one permit.
    task: Arc<Semaphore>,
}

async fn connect(client: &RedisClient) -> Result<Connection, StoreError> {
    let connected = timeout(TIMEOUT, Box::pin(client.connect())).await;
    connected.map_err(|_| StoreError::unwritten("connecting timed out"))?
}

impl Reconnecting {
    pub(super) async fn open(client: RedisClient, checks: Checks) -> Result<Arc<Self>, StoreError> {
        let connection = connect(&client).await?.check(checks, AllNodes).await?;
        let current = watch::Sender::new(Ok((connection, Instant::now())));
        Ok(Arc::new(Self { client, checks, current, task: Arc::new(Semaphore::new(1)) }))
    }

    pub(super) async fn send<T: FromRedisValue>(
        self: &Arc<Self>,
        call: &Cmd,
    ) -> Result<T, StoreError> {
        self.call(|mut connection| async move { connection.send(call).await }).await
    }

    /// Sends `call`, and then `fallback` if the server does not know the script.
    pub(super) async fn eval<T: FromRedisValue>(
        self: &Arc<Self>,
        call: &Cmd,
        fallback: impl FnOnce() -> Cmd,
    ) -> Result<T, StoreError> {
        let reply = self.call(|mut connection| async move {
            match connection.send(call).await {
                Err(error) if error.kind() == ServerErrorKind::NoScript.into() => {}
                reply => return reply,
            }
            connection.send(&fallback()).await
        });
        reply.await
    }

    pub(super) async fn ask<T: FromRedisValue>(
        self: &Arc<Self>,
        node: &Node,
        call: Cmd,
    ) -> Result<T, StoreError> {
        let route = node.clone().map_or(SingleNodeRoutingInfo::Random, |(host, port)| {
            SingleNodeRoutingInfo::ByAddress { host, port }
        });
        let reply = self.call(|connection| async move {
            match connection {
                Connection::Cluster(mut cluster) => {
                    parse(cluster.route_command(call, RoutingInfo::SingleNode(route)).await?)
                }
                mut single => single.send(&call).await,
            }
        });
        reply.await
    }

    pub(super) async fn primaries(self: &Arc<Self>) -> Result<Vec<Node>, StoreError> {
        let nodes =
            self.call(|mut it| async move { it.ask_each::<Value>(AllMasters, "TIME").await });
        let node = |address: String| {
            let (host, port) = address.rsplit_once(':')?;
            Some((host.to_owned(), port.parse().ok()?))
        };
        Ok(nodes.await?.into_keys().map(node).collect())
    }

    async fn call<T, F: Future<Output = RedisResult<T>>>(
        self: &Arc<Self>,
        call: impl FnOnce(Connection) -> F,
    ) -> Result<T, StoreError> {
        let (connection, made) = self.connection().await?;
        let reply = timeout(TIMEOUT, silence::watch(call(connection), || self.give_up(made))).await;
        reply.map_err(|_| StoreError::new("the call timed out"))?.map_err(|error| {
            // A cluster connection reconnects by itself after an error. It also resends the call,
            // so the last error does not show that the first try wrote nothing.
            if self.is_cluster() {
                return StoreError::new(error);
            }
            // If the server has become a replica, reconnect, since its name may now lead to the new
            // primary.
            let demoted = error.kind() == ServerErrorKind::ReadOnly.into();
            if !is_refusal(&error) || demoted && made.elapsed() >= RECONNECT_EVERY {
                self.give_up(made);
            }
            if is_refusal(&error) { StoreError::unwritten(error) } else { StoreError::new(error) }
        })
    }

    fn is_cluster(&self) -> bool {
        matches!(self.client, RedisClient::Cluster(_))
    }

    async fn connection(self: &Arc<Self>) -> Result<(Connection, Instant), StoreError> {
        if let Ok(current) = &*self.current.borrow() {
            return Ok(current.clone());
        }
        let mut current = self.current.subscribe();
        if current.borrow().is_err() {
            self.start_connecting();
            // A cluster's task goes on trying, and has just found it down.
            if !self.is_cluster() {
                let _ = current.changed().await;
            }
        }
        current.borrow().clone()
    }

    /// Replaces the connection that was made at `made`, unless it has been replaced already.
    fn give_up(self: &Arc<Self>, made: Instant) {
        self.current.send_if_modified(|current| {
            if current.as_ref().is_ok_and(|&(_, current)| current == made) {
                if self.is_cluster() {
                    self.start_connecting();
                } else {
                    *current = Err(StoreError::unwritten("the connection was lost"));
                }
            }
            // Callers share the result of one reconnection attempt.
            false
        });
    }

    fn start_connecting(self: &Arc<Self>) {
        if let Ok(permit) = self.task.clone().try_acquire_owned()
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(Self::reconnect(Arc::downgrade(self), permit));
        }
    }

    async fn reconnect(this: Weak<Self>, permit: OwnedSemaphorePermit) {
        while let Some(this) = this.upgrade() {
            let checked = this.connect_and_check().await;
            if checked.is_ok() || !this.is_cluster() {
                // In this order, a caller that finds no permit is sure to see the result.
                drop(permit);
                return drop(this.current.send_replace(checked.map(|it| (it, Instant::now()))));
            }
            drop(this);
            sleep(RECONNECT_EVERY.mul_f64(rand::random_range(1.0..2.0))).await;
        }
    }

    async fn connect_and_check(&self) -> Result<Connection, StoreError> {
        let connection = connect(&self.client).await?;
        let (down, checked) =
            join(connection.clone().is_cluster_down(), connection.check(self.checks, AllMasters))
                .await;
        if !down {
            return checked;
        }
        // The old connection would send each call again and again.
        let error = StoreError::unwritten("the cluster is down");
        drop(self.current.send_replace(Err(error.clone())));
        Err(error)
    }
}
