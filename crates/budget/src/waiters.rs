//! The retries that are waiting. Trees, unlike tables, give their memory back as they empty.

use std::{
    collections::{BTreeMap, BTreeSet},
    task::Waker,
};

use tower_steady_core::budget::Permit;
use tower_steady_internal::Timestamp;

use crate::limit::CohortId;

/// A waiter's position in the queue. Those who asked first have the lowest.
pub(crate) type Ticket = u64;

/// Permission for a waiter to send. It counts as in flight from the moment that it is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Grant {
    Ordinary,
    /// Sent alone, to find out whether the others can follow.
    Probe,
}

/// What a [`Permit`]'s note says.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PermitNote {
    pub(crate) grant: Grant,
    /// Its cohort, if the limit on attempts in flight is following it.
    pub(crate) cohort: Option<CohortId>,
}

impl PermitNote {
    pub(crate) fn of(permit: &Permit) -> Self {
        let grant = if permit.note & 1 == 0 { Grant::Ordinary } else { Grant::Probe };
        Self { grant, cohort: CohortId::new((permit.note >> 1) as u16) }
    }

    pub(crate) fn bits(self) -> u32 {
        u32::from(self.grant == Grant::Probe) | u32::from(self.cohort.map_or(0, CohortId::get)) << 1
    }
}

#[derive(Debug)]
pub(crate) struct Waiter {
    pub(crate) waker: Waker,
    /// When the waiter will ask again without being woken.
    pub(crate) wake_at: Timestamp,
    /// Whether the waiter will need room in the allowance.
    pub(crate) charged: bool,
    pub(crate) grant: Option<Grant>,
}

#[derive(Debug, Default)]
pub(crate) struct Waiters {
    all: BTreeMap<Ticket, Waiter>,
    /// The waiters whose backoff is over, and who have no grant yet.
    held: BTreeSet<Ticket>,
    charged: u64,
    last_ticket: Ticket,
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

    /// The room in the allowance that waiters have reserved.
    pub(crate) fn charged(&self) -> u64 {
        self.charged
    }

    /// Adds `waiter` under its old ticket, or else at the back.
    pub(crate) fn insert(&mut self, ticket: Option<Ticket>, waiter: Waiter, held: bool) -> Ticket {
        self.last_ticket += 1;
        let ticket = ticket.unwrap_or(self.last_ticket);
        self.charged += u64::from(waiter.charged);
        self.all.insert(ticket, waiter);
        if held {
            self.held.insert(ticket);
        }
        ticket
    }

    pub(crate) fn remove(&mut self, ticket: Ticket) -> Option<Waiter> {
        self.held.remove(&ticket);
        self.all.remove(&ticket).inspect(|waiter| self.charged -= u64::from(waiter.charged))
    }

    /// Gives `grant` to the first in line.
    pub(crate) fn grant(&mut self, grant: Grant) {
        if let Some(first) = self.held.pop_first().and_then(|ticket| self.all.get_mut(&ticket)) {
            first.grant = Some(grant);
            self.woken.push(first.waker.clone());
        }
    }

    /// Makes sure that the first waiter asks again by `at`. Its timer serves as the probe's timer
    /// for the whole queue.
    pub(crate) fn wake_first_by(&mut self, at: Timestamp) {
        let first = self.held.first().and_then(|ticket| self.all.get_mut(ticket));
        if let Some(first) = first.filter(|first| first.wake_at > at) {
            first.wake_at = at;
            self.woken.push(first.waker.clone());
        }
    }

    /// Whether a waiter with `ticket` would be first in line.
    pub(crate) fn is_first(&self, ticket: Option<Ticket>) -> bool {
        self.held.first().is_none_or(|first| ticket.is_some_and(|ticket| ticket < *first))
    }

    /// Wakes everyone, newest first, since those who no longer fit leave as they wake.
    pub(crate) fn wake_all(&mut self) {
        self.woken.extend(self.all.values().rev().map(|waiter| waiter.waker.clone()));
    }
}
