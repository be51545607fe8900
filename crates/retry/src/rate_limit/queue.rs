//! One key's waiting attempts, and when each one's turn comes. Pure: the time is an argument.
//!
//! No turn is booked. Each is worked out from the attempt's position whenever it asks, so a pause,
//! a new rate or a cancelled call changes the turns of all who wait.

use std::{collections::VecDeque, task::Waker, time::Duration};

use tower_steady_internal::Timestamp;

use super::replies::Replies;

/// Timers fire late. A waiting attempt that goes up to this late does not delay the next one.
const TIMER_SLACK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Rate {
    pub(super) interval: Duration,
    pub(super) burst: u32,
}

impl Rate {
    fn time_for(self, attempts: u32) -> Duration {
        self.interval.saturating_mul(attempts)
    }
}

/// An attempt's number in a queue, by arrival. A retry gets a new number, so it goes ahead of no
/// waiting call.
pub(super) type Ticket = u64;

#[derive(Debug, Default)]
pub(super) struct Queue {
    /// Sorted by ticket.
    waiting: VecDeque<(Ticket, Waker)>,
    /// When the rate will have paid for all the attempts that were sent. From then, a whole burst
    /// may go.
    spent_until: Timestamp,
    paused_until: Timestamp,
    pub(super) replies: Replies,
}

impl Queue {
    /// Whether the queue can be forgotten with no risk to the rate.
    pub(super) fn is_idle(&self, now: Timestamp) -> bool {
        self.waiting.is_empty() && self.spent_until.max(self.paused_until) <= now
    }

    /// How many attempts are waiting ahead of `ticket`.
    pub(super) fn position(&self, ticket: Ticket) -> usize {
        self.waiting.partition_point(|(other, _)| *other < ticket)
    }

    /// When the turn at `position` comes, if nothing changes. It may have passed.
    pub(super) fn turn_at(&self, position: usize, rate: Rate) -> Timestamp {
        let start = self.spent_until.max(self.paused_until);
        let evenly_spaced = start + rate.time_for(position as u32);
        (evenly_spaced - rate.time_for(rate.burst - 1)).max(self.paused_until)
    }

    /// Adds `ticket`, or renews its waker.
    pub(super) fn wait(&mut self, ticket: Ticket, waker: &Waker) {
        match self.find(ticket) {
            Ok(index) => self.waiting[index].1.clone_from(waker),
            Err(index) => self.waiting.insert(index, (ticket, waker.clone())),
        }
    }

    /// Removes `ticket`. If it was first in line, the next is woken, since its turn may be sooner
    /// than it was last told.
    pub(super) fn leave(&mut self, ticket: Ticket, woken: &mut Vec<Waker>) {
        let Ok(index) = self.find(ticket) else { return };
        self.waiting.remove(index);
        if index == 0 {
            self.wake(1, woken);
        }
    }

    /// Uses up a turn that has come. `ticket` is `None` for an attempt that never waited.
    pub(super) fn take(
        &mut self,
        ticket: Option<Ticket>,
        position: usize,
        now: Timestamp,
        rate: Rate,
        woken: &mut Vec<Waker>,
    ) {
        // The attempts ahead of this one have missed their turns, and may never be polled again. So
        // they are removed and woken. If they ask again, their tickets put them back in front.
        woken.extend(self.waiting.drain(..position).map(|(_, waker)| waker));
        ticket.into_iter().for_each(|ticket| self.leave(ticket, woken));
        let sent_at = if ticket.is_some() { now - TIMER_SLACK } else { now };
        self.spent_until = self.spent_until.max(self.paused_until).max(sent_at) + rate.interval;
    }

    /// Sends nothing before `until`. A new pause wakes all who wait, so that those whose deadlines
    /// it outlasts end at once.
    pub(super) fn pause(&mut self, now: Timestamp, until: Timestamp, woken: &mut Vec<Waker>) {
        if self.paused_until <= now {
            self.wake(usize::MAX, woken);
        }
        self.paused_until = self.paused_until.max(until);
    }

    /// Converts what has been spent at the `old` rate into the same number of attempts at the `new`
    /// one.
    pub(super) fn change_rate(
        &mut self,
        (old, new): (Rate, Rate),
        now: Timestamp,
        woken: &mut Vec<Waker>,
    ) {
        let spent = (self.spent_until - now).div_duration_f64(old.interval).min(new.burst.into());
        self.spent_until = now + new.interval.mul_f64(spent);
        self.wake(usize::MAX, woken);
    }

    fn find(&self, ticket: Ticket) -> Result<usize, usize> {
        self.waiting.binary_search_by_key(&ticket, |(ticket, _)| *ticket)
    }

    fn wake(&self, count: usize, woken: &mut Vec<Waker>) {
        woken.extend(self.waiting.iter().take(count).map(|(_, waker)| waker.clone()));
    }
}
