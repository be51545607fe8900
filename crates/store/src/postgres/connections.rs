//! The store's connections, and when they are given up.
//!
//! A connection is used again only if its last call was answered. If a call meets silence, a lost
//! connection or a read-only server, the other connections are probably no better, so the pools
//! are replaced.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::BoxFuture;
use scopeguard::{ScopeGuard, guard};
use tokio::{
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore},
    time::Instant,
};
use tower_steady_internal::lock;

use super::driver::{Driver, Error, FailedPart, Pool, PoolOptions, Pooled, Result, Row};
use crate::{
    silence::{self, RECONNECT_EVERY},
    values::{Sql, Value},
};

/// The time limit for connecting, and for tidying up after a call. It is under the engine's default
/// `store_timeout`.
pub(super) const TIMEOUT: Duration = Duration::from_secs(4);
pub(super) const READ_ONLY: &str = "25006";
pub(super) const UNKNOWN_SAVEPOINT: &str = "3B001";
/// Begins a transaction of the store's own.
pub(super) const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED";

/// What a connection is for. Each has a pool, so that handlers cannot starve replays.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Transaction,
    Store,
}

#[derive(Clone, Copy)]
pub(super) struct PoolSizes {
    pub(super) transactions: u32,
    pub(super) store: u32,
}

pub(super) struct Connections<C> {
    pub(super) driver: Arc<dyn Driver<C>>,
    pub(super) sizes: PoolSizes,
    /// How long getting a connection may take.
    timeout: Duration,
    /// A limit for each [`Purpose`]. The limits outlast the pools, so old and new connections count
    /// together.
    permits: [Arc<Semaphore>; 2],
    pools: Mutex<Pools<C>>,
}

struct Pools<C> {
    generation: u64,
    replaced: Option<Instant>,
    /// By [`Purpose`], and made when first needed.
    pools: [Option<Arc<dyn Pool<C>>>; 2],
}

impl<C: Send + 'static> Connections<C> {
    pub(super) fn new(
        driver: Arc<dyn Driver<C>>,
        sizes: PoolSizes,
        timeout: Duration,
    ) -> Arc<Self> {
        let permits =
            [sizes.transactions, sizes.store].map(|it| Semaphore::new(it as usize).into());
        let pools = Mutex::new(Pools { generation: 0, replaced: None, pools: [None, None] });
        Arc::new(Self { driver, sizes, timeout, permits, pools })
    }

    pub(super) async fn acquire(self: &Arc<Self>, purpose: Purpose) -> Result<Connection<C>> {
        let permit = self.permits[purpose as usize].clone().acquire_owned().await;
        let permit = permit.map_err(Error::other)?;
        if self.driver.is_closed() {
            lock(&self.pools).pools = [None, None];
            return Err(Error::other("the application's pool is closed"));
        }
        let (pool, generation) = self.pool(purpose);
        let reused = pool.would_reuse();
        let held = if reused {
            let acquired = silence::watch(pool.acquire(), || self.replace(generation)).await;
            (acquired.inspect_err(|_| self.replace(generation))?, permit)
        } else {
            // Connecting goes on if the caller leaves. Otherwise a server that is slow to accept
            // would get one abandoned connection for each request.
            let connect = Box::pin(async move { pool.acquire().await.map(|raw| (raw, permit)) });
            let mut connect = guard(connect, |connect| {
                spawn(async { connect.await.map(|(raw, _permit)| raw.give_back()) });
            });
            let connected = connect.as_mut().await;
            drop(ScopeGuard::into_inner(connect));
            connected?
        };
        let (held, owner) = (Some(held), self.clone());
        Ok(Connection {
            held,
            owner,
            generation,
            reused,
            sound: true,
            in_transaction: false,
            lost_savepoint: false,
        })
    }

    fn pool(&self, purpose: Purpose) -> (Arc<dyn Pool<C>>, u64) {
        let Pools { generation, pools, .. } = &mut *lock(&self.pools);
        let pool = pools[purpose as usize].get_or_insert_with(|| {
            // A handler's connection needs no ping, since its `BEGIN` is repeated if it fails. A
            // batch of writes is not repeated, so its connection is pinged.
            let for_handlers = purpose == Purpose::Transaction;
            let size = if for_handlers { self.sizes.transactions } else { self.sizes.store };
            self.driver.clone().pool(PoolOptions { size, timeout: self.timeout, for_handlers })
        });
        (pool.clone(), *generation)
    }

    /// Closes the idle connections of `generation` now, and the others when their calls end.
    fn replace(&self, generation: u64) {
        let mut pools = lock(&self.pools);
        if pools.generation == generation {
            let replaced = Some(Instant::now());
            *pools = Pools { generation: generation + 1, replaced, pools: [None, None] };
        }
    }

    fn was_just_replaced(&self) -> bool {
        lock(&self.pools).replaced.is_some_and(|at| at.elapsed() < RECONNECT_EVERY)
    }
}

/// Does nothing once the runtime has gone, since its sockets are then closed anyway.
pub(super) fn spawn(task: impl Future<Output: Send> + Send + 'static) {
    if let Ok(runtime) = Handle::try_current() {
        runtime.spawn(task);
    }
}

pub(super) struct Connection<C> {
    /// `None` only while it is dropped.
    held: Option<(Box<dyn Pooled<C>>, OwnedSemaphorePermit)>,
    owner: Arc<Connections<C>>,
    generation: u64,
    reused: bool,
    /// Whether the last call was answered, by a server that is not shutting down.
    sound: bool,
    /// Whether a transaction may be open. If so, dropping the connection closes it.
    pub(super) in_transaction: bool,
    /// Whether a savepoint was missing. The library's count of nested transactions may then be
    /// wrong, so the connection is not used again.
    lost_savepoint: bool,
}

impl<C: Send + 'static> Connection<C> {
    pub(super) fn raw(&self) -> &C {
        self.held.as_ref().expect("not yet dropped").0.get()
    }

    pub(super) fn raw_mut(&mut self) -> &mut C {
        self.held.as_mut().expect("not yet dropped").0.get_mut()
    }

    pub(super) async fn query(&mut self, sql: &Sql, values: &[Value<'_>]) -> Result<Vec<Row>> {
        self.call(|driver, raw| driver.query(raw, sql, values)).await
    }

    pub(super) async fn script(&mut self, sql: &str) -> Result<()> {
        self.call(|driver, raw| driver.script(raw, sql)).await
    }

    /// Runs a script that begins a transaction.
    pub(super) async fn begin(&mut self, sql: &str) -> Result<()> {
        self.in_transaction = true;
        self.script(sql).await
    }

    /// Runs `COMMIT` or `ROLLBACK`.
    pub(super) async fn end(&mut self, sql: &str) -> Result<()> {
        self.script(sql).await?;
        self.in_transaction = false;
        Ok(())
    }

    /// Runs a last query, and then a script that ends the transaction.
    pub(super) async fn end_after(
        &mut self,
        query: (&Sql, &[Value<'_>]),
        script: &str,
    ) -> Result<(), FailedPart> {
        self.call(|driver, raw| driver.query_then_script(raw, query, script)).await?;
        self.in_transaction = false;
        Ok(())
    }

    async fn call<'a, T, E: AsRef<Error>>(
        &'a mut self,
        call: impl FnOnce(&'a dyn Driver<C>, &'a mut C) -> BoxFuture<'a, Result<T, E>>,
    ) -> Result<T, E> {
        let Self { held, owner, generation, sound, lost_savepoint, .. } = self;
        *sound = false;
        let call = call(&*owner.driver, held.as_mut().expect("not yet dropped").0.get_mut());
        let result = silence::watch(call, || owner.replace(*generation)).await;
        let error = result.as_ref().err().map(E::as_ref);
        *sound = error.is_none_or(Error::is_refusal);
        *lost_savepoint |= error.is_some_and(|error| error.code() == UNKNOWN_SAVEPOINT);
        let is_read_only = error.is_some_and(|error| error.code() == READ_ONLY);
        if !*sound || is_read_only && !owner.was_just_replaced() {
            owner.replace(*generation);
        }
        result
    }
}

impl<C> Connection<C> {
    /// Whether the server may still hold a transaction for it.
    pub(super) fn is_unfinished(&self) -> bool {
        !self.sound || self.in_transaction
    }

    /// Whether the connection came from a pool that has since been replaced, so that a new
    /// connection may do better.
    pub(super) fn was_stale(&self) -> bool {
        self.reused && self.is_replaced()
    }

    fn is_replaced(&self) -> bool {
        lock(&self.owner.pools).generation != self.generation
    }
}

impl<C> Drop for Connection<C> {
    fn drop(&mut self) {
        let is_usable = !self.is_unfinished() && !self.lost_savepoint && !self.is_replaced();
        let keep = is_usable && Handle::try_current().is_ok();
        if let Some((raw, _permit)) = self.held.take().filter(|_| keep) {
            raw.give_back();
        }
    }
}
