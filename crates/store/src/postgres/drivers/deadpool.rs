//! Connections from a deadpool. It cannot be copied, so the store takes connections out of it for
//! good, and the pool opens others when the application needs them.

use std::error::Error as StdError;

use deadpool::managed::{Manager, Metrics, Object, Pool};

use crate::postgres::driver::{Error, PoolOptions, Result};

pub(super) fn max_connections<M: Manager>(pool: &Pool<M>) -> u32 {
    pool.status().max_size.clamp(1, 10_000) as u32
}

/// Drops the application's idle connections if the store's have gone bad. They lead to the same
/// server, and the store would take them next.
pub(super) fn drop_suspects<M: Manager>(pool: &Pool<M>, options: PoolOptions) {
    if options.is_replacement {
        drop(pool.retain(|_, _| false));
    }
}

pub(super) async fn take<M>(pool: &Pool<M>) -> Result<M::Type>
where
    M: Manager<Error: StdError + Send + Sync + 'static>,
{
    pool.get().await.map(Object::take).map_err(Error::other)
}

/// Runs the pool's recycling method.
pub(super) async fn recycle<M: Manager>(pool: &Pool<M>, connection: &mut M::Type) -> bool {
    pool.manager().recycle(connection, &Metrics::default()).await.is_ok()
}
