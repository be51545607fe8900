//! The store's connections, and when they are given up.
//!
//! A connection is used again only if its last call was answered. If a call meets silence, a lost
//! connection or a read-only server, the other connections are probably no better, so the pools
//! are replaced.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use scopeguard::{ScopeGuard, guard};
use sqlx::{Connection as _, PgConnection, PgPool, Postgres, pool::PoolConnection};
use tokio::{
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout},
};
use tower_steady_internal::lock;

use crate::{
    silence::{self, RECONNECT_EVERY},
    sql::{code, is_going_away},
};

/// For connecting, and for tidying up after a call. It is under the engine's default limit.
pub(super) const TIMEOUT: Duration = Duration::from_secs(4);
pub(super) const READ_ONLY: &str = "25006";

/// What a connection is for. Each has a pool, so that handlers cannot starve replays.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Use {
    Transaction,
    Store,
}

#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub(super) transactions: u32,
    pub(super) store: u32,
}

pub(super) struct Connections {
    /// Gives its settings and hooks, and no connections.
    pub(super) application: PgPool,
    pub(super) sizes: Sizes,
    /// By [`Use`]. They outlast the pools, so old and new connections count together.
    permits: [Arc<Semaphore>; 2],
    pools: Mutex<Pools>,
}

#[derive(Default)]
struct Pools {
    generation: u64,
    replaced: Option<Instant>,
    /// By [`Use`], and made when first needed.
    pools: [Option<PgPool>; 2],
}

impl Connections {
    pub(super) fn new(application: PgPool, sizes: Sizes) -> Arc<Self> {
        let permits =
            [sizes.transactions, sizes.store].map(|it| Semaphore::new(it as usize).into());
        Arc::new(Self { application, sizes, permits, pools: Mutex::default() })
    }

    pub(super) async fn acquire(self: &Arc<Self>, purpose: Use) -> sqlx::Result<Connection> {
        let permit = self.permits[purpose as usize].clone().acquire_owned().await;
        let permit = permit.map_err(|_| sqlx::Error::PoolClosed)?;
        if self.application.is_closed() {
            lock(&self.pools).pools = Default::default();
            return Err(sqlx::Error::PoolClosed);
        }
        let (pool, generation) = self.pool(purpose);
        let reused = pool.num_idle() > 0;
        let held = if reused {
            (silence::watch(pool.acquire(), || self.replace(generation)).await?, permit)
        } else {
            // The application may have changed its password.
            pool.set_connect_options((*self.application.connect_options()).clone());
            // This goes on if its caller leaves. Otherwise a server that is slow to accept would
            // get one abandoned connection for each request.
            let connect = Box::pin(async move { pool.acquire().await.map(|raw| (raw, permit)) });
            let mut connect = guard(connect, spawn);
            let connected = connect.as_mut().await;
            drop(ScopeGuard::into_inner(connect));
            connected?
        };
        let (held, owner) = (Some(held), self.clone());
        Ok(Connection { held, owner, generation, reused, sound: true, in_own_transaction: false })
    }

    fn pool(&self, purpose: Use) -> (PgPool, u64) {
        let Pools { generation, pools, .. } = &mut *lock(&self.pools);
        let pool = pools[purpose as usize].get_or_insert_with(|| {
            let options = self.application.options().clone().min_connections(0);
            let limit = options.get_acquire_timeout().min(TIMEOUT);
            // `BEGIN` is as good a test as a ping, and is repeated if it fails. A batch is not.
            let options = match purpose {
                Use::Transaction => {
                    options.max_connections(self.sizes.transactions).test_before_acquire(false)
                }
                Use::Store => options.max_connections(self.sizes.store).test_before_acquire(true),
            };
            let connect = (*self.application.connect_options()).clone();
            options.acquire_timeout(limit).connect_lazy_with(connect)
        });
        (pool.clone(), *generation)
    }

    /// Closes the idle connections of `generation` now, and the others when their calls end.
    fn replace(&self, generation: u64) {
        let mut pools = lock(&self.pools);
        if pools.generation == generation {
            let replaced = Some(Instant::now());
            *pools = Pools { generation: generation + 1, replaced, pools: Default::default() };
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

pub(super) struct Connection {
    /// `None` only while it is dropped.
    held: Option<(PoolConnection<Postgres>, OwnedSemaphorePermit)>,
    owner: Arc<Connections>,
    generation: u64,
    reused: bool,
    /// Whether its last call was answered, by a server that is staying.
    sound: bool,
    /// Whether it is in a transaction that was begun by a plain statement, which sqlx does not see.
    pub(super) in_own_transaction: bool,
}

impl Connection {
    pub(super) fn raw(&self) -> &PgConnection {
        &self.held.as_ref().expect("not yet dropped").0
    }

    pub(super) fn raw_mut(&mut self) -> &mut PgConnection {
        &mut self.held.as_mut().expect("not yet dropped").0
    }

    pub(super) async fn call<'a, T, F: Future<Output = sqlx::Result<T>>>(
        &'a mut self,
        call: impl FnOnce(&'a mut PgConnection) -> F,
    ) -> sqlx::Result<T> {
        let Self { held, owner, generation, sound, .. } = self;
        *sound = false;
        let call = call(&mut held.as_mut().expect("not yet dropped").0);
        let result = silence::watch(call, || owner.replace(*generation)).await;
        let code = result.as_ref().err().and_then(code);
        *sound = result.is_ok() || code.as_deref().is_some_and(|code| !is_going_away(code));
        if !*sound || code.as_deref() == Some(READ_ONLY) && !owner.was_just_replaced() {
            owner.replace(*generation);
        }
        result
    }

    /// Whether the server may still hold a transaction for it.
    pub(super) fn is_unfinished(&self) -> bool {
        !self.sound || self.in_own_transaction || self.raw().is_in_transaction()
    }

    /// Whether it had been idle and is now given up, so that a new one may do better.
    pub(super) fn was_stale(&self) -> bool {
        self.reused && self.is_replaced()
    }

    fn is_replaced(&self) -> bool {
        lock(&self.owner.pools).generation != self.generation
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let discard = self.is_unfinished() || self.is_replaced();
        let Some((mut raw, permit)) = self.held.take() else { return };
        if discard || Handle::try_current().is_err() {
            return drop(raw.detach());
        }
        // sqlx would do the same with no time limit, and so lose the place to a silent connection.
        let returning = raw.return_to_pool();
        spawn(async move {
            let _ = timeout(TIMEOUT, returning).await;
            drop(permit);
        });
    }
}
