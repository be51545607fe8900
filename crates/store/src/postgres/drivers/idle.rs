//! A pool for libraries whose own cannot be copied, or cannot lend what a handler needs.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    runtime::Handle,
    time::{Instant, timeout},
};
use tower_steady_dedupe::store::async_trait;
use tower_steady_internal::lock;

use crate::postgres::driver::{Driver, Error, Pool, PoolOptions, Pooled, Result};

/// A driver that makes connections one by one.
#[async_trait]
pub(super) trait Connect<C: Send>: Driver<C> {
    /// Opens a connection. The library must believe that it is in a transaction, so that a
    /// handler's own transactions nest as savepoints.
    async fn connect(&self, options: PoolOptions) -> Result<C>;

    /// Does what the application's pool would before it lent the connection again, and returns
    /// whether it may be lent.
    async fn recycle(&self, connection: &mut C, age: Duration, idle: Duration) -> bool;
}

/// A list of idle connections. It has no size limit, since the store counts connections.
pub(super) struct IdleList<C> {
    driver: Arc<dyn Connect<C>>,
    options: PoolOptions,
    idle: Mutex<Vec<IdleConnection<C>>>,
}

struct IdleConnection<C> {
    /// `None` only while it is dropped.
    connection: Option<C>,
    opened: Instant,
    used: Instant,
    runtime: Handle,
}

impl<C: Send + 'static> IdleList<C> {
    pub(super) fn new(driver: Arc<dyn Connect<C>>, options: PoolOptions) -> Arc<Self> {
        Arc::new(Self { driver, options, idle: Mutex::default() })
    }

    async fn reuse_or_connect(&self) -> Result<IdleConnection<C>> {
        let latest = || lock(&self.idle).pop();
        while let Some(mut entry) = latest() {
            let (age, idle) = (entry.opened.elapsed(), entry.used.elapsed());
            let connection = entry.connection.as_mut().expect("not yet dropped");
            if self.driver.recycle(connection, age, idle).await && self.passes(connection).await {
                return Ok(entry);
            }
        }
        let (connection, now) = (Some(self.driver.connect(self.options).await?), Instant::now());
        Ok(IdleConnection { connection, opened: now, used: now, runtime: Handle::current() })
    }

    async fn passes(&self, connection: &mut C) -> bool {
        self.options.for_handlers || self.driver.script(connection, "").await.is_ok()
    }
}

#[async_trait]
impl<C: Send + 'static> Pool<C> for IdleList<C> {
    fn would_reuse(&self) -> bool {
        !lock(&self.idle).is_empty()
    }

    async fn acquire(self: Arc<Self>) -> Result<Box<dyn Pooled<C>>> {
        let entry = timeout(self.options.timeout, self.reuse_or_connect()).await;
        let entry = entry.map_err(|_| Error::other("timed out waiting for a connection"))??;
        Ok(Box::new(Acquired { entry, pool: self }))
    }
}

/// Closing a connection may spawn a task, and a store may be dropped outside its runtime.
impl<C> Drop for IdleConnection<C> {
    fn drop(&mut self) {
        let _entered = self.runtime.enter();
        self.connection = None;
    }
}

struct Acquired<C> {
    entry: IdleConnection<C>,
    pool: Arc<IdleList<C>>,
}

impl<C: Send> Pooled<C> for Acquired<C> {
    fn get(&self) -> &C {
        self.entry.connection.as_ref().expect("not yet dropped")
    }

    fn get_mut(&mut self) -> &mut C {
        self.entry.connection.as_mut().expect("not yet dropped")
    }

    fn give_back(mut self: Box<Self>) {
        self.entry.used = Instant::now();
        lock(&self.pool.idle).push(self.entry);
    }
}
