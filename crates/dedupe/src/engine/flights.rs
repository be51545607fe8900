//! The operations under way in this process.
//!
//! One request for each key goes to the store. Its duplicates wait here, where they hold no
//! connection, and are handed the record that it comes back with.

use std::{
    pin::pin,
    sync::{Arc, Mutex},
};

use foldhash::HashMap;
use tokio::sync::{Notify, watch};
use tower_steady_core::layer::lock;

use super::Settings;
use crate::{Record, RecordId, State};

/// One key may fill this share of the waiting room, so that a flood leaves room for other keys.
const SHARE_OF_ONE_KEY: usize = 4;

#[derive(Debug, Default)]
pub(super) struct Flights {
    board: Mutex<Board>,
    idle: Notify,
}

#[derive(Debug, Default)]
struct Board {
    /// A key gets a channel when its first duplicate arrives.
    keys: HashMap<[u8; 16], Option<watch::Sender<Option<Record>>>>,
    running: usize,
    waiting: usize,
    draining: bool,
}

pub(super) enum Place {
    First(Flight),
    Behind(Waiter),
    NoRoomToRun,
    NoRoomToWait,
}

impl Flights {
    pub(super) fn join(self: &Arc<Self>, id: &RecordId, settings: &Settings) -> Place {
        let board = &mut *lock(&self.board);
        if let Some(channel) = board.keys.get_mut(id.digest()) {
            let channel = channel.get_or_insert_with(|| watch::Sender::new(None));
            if board.waiting >= settings.max_waiting
                || channel.receiver_count() * SHARE_OF_ONE_KEY >= settings.max_waiting
            {
                return Place::NoRoomToWait;
            }
            board.waiting += 1;
            return Place::Behind(Waiter { flights: self.clone(), landing: channel.subscribe() });
        }
        if board.running >= settings.max_running {
            return Place::NoRoomToRun;
        }
        board.running += 1;
        board.keys.insert(*id.digest(), None);
        Place::First(Flight { flights: Some(self.clone()), key: Some(*id.digest()) })
    }

    pub(super) fn has(&self, id: &RecordId) -> bool {
        lock(&self.board).keys.contains_key(id.digest())
    }

    pub(super) async fn drain(&self) {
        loop {
            let idle = pin!(self.idle.notified());
            {
                let mut board = lock(&self.board);
                if board.running == 0 {
                    return;
                }
                board.draining = true;
            }
            idle.await;
        }
    }
}

/// The right to go to the store for a key, and a place among the running operations.
pub(super) struct Flight {
    /// `None` once it has ended.
    flights: Option<Arc<Flights>>,
    key: Option<[u8; 16]>,
}

impl Flight {
    /// Ends the flight, with the record that the store now holds.
    pub(super) fn land(mut self, record: Record) {
        if let Some(duplicates) = self.end() {
            duplicates.send_replace(Some(record).filter(|record| record.state != State::Running));
        }
    }

    /// Lets duplicates go to the store, but keeps the place.
    pub(super) fn give_up_key(&mut self) {
        if let (Some(flights), Some(key)) = (&self.flights, self.key.take()) {
            lock(&flights.board).keys.remove(&key);
        }
    }

    /// Gives the channel to its duplicates. If that is dropped unused, they go to the store.
    fn end(&mut self) -> Option<watch::Sender<Option<Record>>> {
        let flights = self.flights.take()?;
        let mut board = lock(&flights.board);
        let duplicates = self.key.and_then(|key| board.keys.remove(&key)).flatten();
        board.running -= 1;
        let drained = board.draining && board.running == 0;
        drop(board);
        if drained {
            flights.idle.notify_waiters();
        }
        duplicates
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        self.end();
    }
}

pub(super) struct Waiter {
    flights: Arc<Flights>,
    landing: watch::Receiver<Option<Record>>,
}

impl Waiter {
    /// Waits for the flight ahead to end, with a finished record or without.
    pub(super) async fn landed(mut self) -> Option<Record> {
        self.landing.changed().await.ok()?;
        self.landing.borrow().clone()
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        lock(&self.flights.board).waiting -= 1;
    }
}
