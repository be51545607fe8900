//! The operations under way in this process, and the limits on their number.
//!
//! One request for each key, its leader, goes to the store. Its duplicates wait here, where they
//! hold no connection, and are handed the leader's record.

use std::{
    pin::pin,
    sync::{Arc, Mutex},
};

use foldhash::HashMap;
use tokio::sync::{Notify, SetOnce};
use tower_steady_internal::lock;

use super::Settings;
use crate::{Record, RecordId, State};

/// One key's duplicates may take a quarter of `max_waiting`, so that a flood leaves room for others.
const SHARE_OF_ONE_KEY: usize = 4;

/// Hands followers the leader's record, if it left one. They wake in the order that they came.
type Channel = Arc<SetOnce<Option<Record>>>;

#[derive(Debug, Default)]
pub(super) struct Singleflight {
    in_flight: Mutex<InFlight>,
    idle: Notify,
}

#[derive(Debug, Default)]
struct InFlight {
    /// A key gets a channel when its first duplicate arrives.
    keys: HashMap<[u8; 16], Option<Channel>>,
    running: usize,
    waiting: usize,
    draining: bool,
}

pub(super) enum Joined {
    Leader(Leader),
    Follower(Follower),
    /// `max_running` is reached. A caller that got a place among the waiting may still look for a
    /// record to replay.
    TooManyRunning(Option<Waiting>),
    TooManyWaiting,
}

impl Singleflight {
    pub(super) fn join(self: &Arc<Self>, id: &RecordId, settings: &Settings) -> Joined {
        let InFlight { keys, running, waiting, .. } = &mut *lock(&self.in_flight);
        let mut wait = || {
            (*waiting < settings.max_waiting).then(|| {
                *waiting += 1;
                Waiting(self.clone())
            })
        };
        if let Some(channel) = keys.get_mut(id.digest()) {
            let channel = channel.get_or_insert_default();
            let followers = Arc::strong_count(channel) - 1;
            let has_room = followers * SHARE_OF_ONE_KEY < settings.max_waiting;
            return has_room.then(wait).flatten().map_or(Joined::TooManyWaiting, |_waiting| {
                Joined::Follower(Follower { _waiting, record: channel.clone() })
            });
        }
        if *running >= settings.max_running {
            return Joined::TooManyRunning(wait());
        }
        *running += 1;
        keys.insert(*id.digest(), None);
        Joined::Leader(Leader { group: Some(self.clone()), key: Some(*id.digest()) })
    }

    pub(super) fn contains(&self, id: &RecordId) -> bool {
        lock(&self.in_flight).keys.contains_key(id.digest())
    }

    pub(super) async fn drain(&self) {
        loop {
            let idle = pin!(self.idle.notified());
            {
                let mut in_flight = lock(&self.in_flight);
                if in_flight.running == 0 {
                    return;
                }
                in_flight.draining = true;
            }
            idle.await;
        }
    }
}

/// The right to go to the store for a key, while its duplicates wait as followers. It counts
/// against `max_running`.
pub(super) struct Leader {
    /// `None` once it has ended.
    group: Option<Arc<Singleflight>>,
    key: Option<[u8; 16]>,
}

impl Leader {
    /// Ends, and gives the followers the record that the store now holds.
    pub(super) fn finish(mut self, record: Record) {
        self.end(Some(record).filter(|record| record.state != State::Running));
    }

    /// Lets duplicates go to the store. The leader still counts as running.
    pub(super) fn release_key(&mut self) {
        if let (Some(group), Some(key)) = (&self.group, self.key.take()) {
            let followers = lock(&group.in_flight).keys.remove(&key).flatten();
            _ = followers.map(|followers| followers.set(None));
        }
    }

    /// Wakes the followers. With no `record` to give them, they go to the store themselves.
    fn end(&mut self, record: Option<Record>) {
        let Some(group) = self.group.take() else { return };
        let mut in_flight = lock(&group.in_flight);
        let followers = self.key.and_then(|key| in_flight.keys.remove(&key)).flatten();
        in_flight.running -= 1;
        let drained = in_flight.draining && in_flight.running == 0;
        drop(in_flight);
        if drained {
            group.idle.notify_waiters();
        }
        _ = followers.map(|followers| followers.set(record));
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        self.end(None);
    }
}

pub(super) struct Follower {
    _waiting: Waiting,
    record: Channel,
}

impl Follower {
    /// Waits for the leader to end, with a finished record or without.
    pub(super) async fn wait(self) -> Option<Record> {
        self.record.wait().await.clone()
    }
}

/// Counts against `max_waiting`.
pub(super) struct Waiting(Arc<Singleflight>);

impl Drop for Waiting {
    fn drop(&mut self) {
        lock(&self.0.in_flight).waiting -= 1;
    }
}
