//! The HTTP/1.1 connections that are waiting for a request.

use std::{pin::pin, sync::Mutex};

use tokio::{
    sync::{Notify, Semaphore},
    task::yield_now,
    time::Instant,
};
use tower_steady_internal::lock;

use super::http1::Connection;

/// How many requests that found no idle connection may go on, before the runtime reads the
/// dependency's responses again.
const TURNS: usize = 64;

pub(super) struct Idle {
    /// The idle connections. The one that has been silent longest is first.
    connections: Mutex<Vec<Connection>>,
    turns: Semaphore,
    /// Each time a connection becomes idle, wakes one request that is opening a new one.
    freed: Notify,
}

impl Idle {
    pub(super) fn new() -> Self {
        Self { connections: Mutex::default(), turns: Semaphore::new(TURNS), freed: Notify::new() }
    }

    pub(super) fn put(&self, connection: Connection) {
        if !connection.is_closed() {
            let mut connections = lock(&self.connections);
            let place = connections.partition_point(|other| other.heard_at <= connection.heard_at);
            connections.insert(place, connection);
            drop(connections);
            self.freed.notify_one();
        }
    }

    fn take(&self) -> Option<Connection> {
        loop {
            let mut connection = lock(&self.connections).pop()?;
            if connection.is_usable(Instant::now()) {
                return Some(connection);
            }
        }
    }

    /// A busy gateway has responses waiting, each of which frees a connection. So a request that
    /// finds none lets those be read first, and the pool grows only if the dependency is the slow
    /// one. Nothing here waits for the network.
    pub(super) async fn take_in_turn(&self) -> Option<Connection> {
        if self.turns.available_permits() > 0
            && let Some(connection) = self.take()
        {
            return Some(connection);
        }
        let _turn = self.turns.acquire().await;
        yield_now().await;
        self.take()
    }

    /// Waits until a connection is idle.
    pub(super) async fn take_freed(&self) -> Connection {
        loop {
            let mut freed = pin!(self.freed.notified());
            freed.as_mut().enable();
            if let Some(connection) = self.take() {
                return connection;
            }
            freed.await;
        }
    }

    pub(super) fn retain(&self, is_kept: impl FnMut(&mut Connection) -> bool) {
        lock(&self.connections).retain_mut(is_kept);
    }
}
