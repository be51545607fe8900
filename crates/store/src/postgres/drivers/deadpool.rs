//! Connections from a deadpool. It cannot be copied, so the store takes connections out of it for
//! good, and the pool opens others when the application needs them.

use std::error::Error as StdError;

use deadpool::managed::{Manager, Metrics, Object, Pool};

use crate::postgres::driver::{Error, Result};

pub(super) fn max_connections<M: Manager>(pool: &Pool<M>) -> u32 {
    pool.status().max_size.clamp(1, 10_000) as u32
}

/// Takes a connection that the application has never used. A used one may have a role or a
/// `search_path` that was set for one request, or lead to a server that has gone silent.
pub(super) async fn take<M>(pool: &Pool<M>) -> Result<M::Type>
where
    M: Manager<Error: StdError + Send + Sync + 'static>,
{
    loop {
        // The pool opens a connection, and runs its hooks on it, only when it has no idle one.
        drop(pool.retain(|_, _| false));
        let object = pool.get().await.map_err(Error::other)?;
        let is_new = Object::metrics(&object).recycled.is_none();
        let connection = Object::take(object);
        if is_new {
            return Ok(connection);
        }
    }
}

/// Runs the pool's recycling method.
pub(super) async fn recycle<M: Manager>(pool: &Pool<M>, connection: &mut M::Type) -> bool {
    pool.manager().recycle(connection, &Metrics::default()).await.is_ok()
}
