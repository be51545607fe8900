//! The retries that are waiting. Trees, unlike tables, give their memory back as they empty.

use std::{
    collections::{BTreeMap, BTreeSet},
    task::Waker,
};

use tokio::time::Instant;

/// A waiter's place. Those who asked first have the lowest.
pub(crate) type Place = u64;

/// Leave to send, which takes up one of the places in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Turn {
    Ordinary,
    /// Sent alone, to find out whether the others can follow.
    Probe,
}

#[derive(Debug)]
pub(crate) struct Waiter {
    pub(crate) waker: Waker,
    /// When it will look again by itself.
    pub(crate) alarm: Instant,
    /// Whether it will need room in the allowance.
    pub(crate) charged: bool,
    pub(crate) turn: Option<Turn>,
}

#[derive(Debug, Default)]
pub(crate) struct Waiters {
    all: BTreeMap<Place, Waiter>,
    /// Those whose backoff is over, and who have no turn yet.
    held: BTreeSet<Place>,
    charged: u64,
    last_place: Place,
    /// To be woken once the lock is released.
    pub(crate) woken: Vec<Waker>,
}

impl Waiters {
    pub(crate) fn len(&self) -> u32 {
        self.all.len() as u32
    }

    pub(crate) fn held(&self) -> usize {
        self.held.len()
    }

    /// The room in the allowance that is spoken for.
    pub(crate) fn charged(&self) -> u64 {
        self.charged
    }

    /// Adds `waiter` at its old place, or else at the back.
    pub(crate) fn insert(&mut self, place: Option<Place>, waiter: Waiter, held: bool) -> Place {
        self.last_place += 1;
        let place = place.unwrap_or(self.last_place);
        self.charged += u64::from(waiter.charged);
        self.all.insert(place, waiter);
        if held {
            self.held.insert(place);
        }
        place
    }

    pub(crate) fn remove(&mut self, place: Place) -> Option<Waiter> {
        self.held.remove(&place);
        self.all.remove(&place).inspect(|waiter| self.charged -= u64::from(waiter.charged))
    }

    /// Gives `turn` to the first in line.
    pub(crate) fn grant(&mut self, turn: Turn) {
        if let Some(first) = self.held.pop_first().and_then(|place| self.all.get_mut(&place)) {
            first.turn = Some(turn);
            self.woken.push(first.waker.clone());
        }
    }

    /// Sees that the first in line looks again by `at`. It keeps the probe's timer for all.
    pub(crate) fn alarm_first(&mut self, at: Instant) {
        let first = self.held.first().and_then(|place| self.all.get_mut(place));
        if let Some(first) = first.filter(|first| first.alarm > at) {
            first.alarm = at;
            self.woken.push(first.waker.clone());
        }
    }

    /// Whether a waiter at `place` would be first in line.
    pub(crate) fn is_first(&self, place: Option<Place>) -> bool {
        self.held.first().is_none_or(|first| place.is_some_and(|place| place < *first))
    }

    /// Wakes everyone, newest first, since those who no longer fit leave as they wake.
    pub(crate) fn wake_all(&mut self) {
        self.woken.extend(self.all.values().rev().map(|waiter| waiter.waker.clone()));
    }
}
