//! Who goes, waits or is refused, over every key of a limit. Pure: the time is an argument, and
//! wake-ups are handed back.

use std::{collections::HashMap, mem, task::Waker, time::Duration};

use tower_steady_internal::{Deadline, Timestamp};

use super::{
    RateLimitKey, RateLimited,
    queue::{Queue, Rate, Ticket},
};

/// The most attempts that wait under one key.
pub(super) const MAX_WAITING: usize = 100_000;
pub(super) const MAX_KEYS: usize = 100_000;
/// Idle keys are forgotten at most this often, and only when a new key comes.
const SWEEP_EVERY: Duration = Duration::from_secs(1);
/// One mistaken header must not stop a dependency's calls until the process restarts.
const LONGEST_PAUSE: Duration = Duration::from_secs(3_600);
/// The least time that a call must have to spare, beyond what answers usually take, to wait.
const LEAST_MARGIN: Duration = Duration::from_millis(20);

/// What a limit says to an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Turn {
    Now,
    /// Ask again at this moment, or when woken.
    WaitUntil(Timestamp),
    Refused(RateLimited),
}

/// The attempt that asks for a turn.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Asking {
    /// A first attempt, whose call may have a fixed deadline.
    First(Option<Deadline>),
    /// A retry or hedge, which is useful until this moment.
    Retry(Timestamp),
}

/// A call's key, and its attempt's ticket once that has had to wait.
#[derive(Debug)]
pub(super) struct Place {
    pub(super) key: RateLimitKey,
    pub(super) ticket: Option<Ticket>,
}

#[derive(Debug)]
pub(super) struct Pacer {
    pub(super) rate: Rate,
    queues: HashMap<RateLimitKey, Queue>,
    swept_at: Timestamp,
    last_ticket: u64,
    /// The moving mean and mean deviation of the time that attempts take, as TCP keeps them.
    latency: Option<(Duration, Duration)>,
    /// To be woken once the lock is released.
    pub(super) woken: Vec<Waker>,
}

impl Pacer {
    pub(super) fn new(rate: Rate) -> Self {
        let (queues, swept_at, last_ticket, latency, woken) = Default::default();
        Self { rate, queues, swept_at, last_ticket, latency, woken }
    }

    /// Says when an attempt may go, and queues it if that is later. A turn that has come is not
    /// used up until it is [taken](Self::take).
    pub(super) fn ask(
        &mut self,
        place: &mut Place,
        asking: Asking,
        now: Timestamp,
        waker: &Waker,
    ) -> Turn {
        if !self.make_room_for(place.key, now) {
            return Turn::Refused(RateLimited::Full);
        }
        let (ticket, not_after) = (self.ticket(place, asking), self.last_useful_turn(asking));
        let queue = self.queues.entry(place.key).or_default();
        let position = queue.position(ticket);
        let at = queue.turn_at(position, self.rate);
        // A call that need not wait loses nothing to the limit, however short its deadline is.
        if at <= now {
            return Turn::Now;
        }
        let refusal = if not_after.is_some_and(|not_after| at > not_after) {
            RateLimited::NoTurnFor(at - now)
        } else if position >= MAX_WAITING {
            RateLimited::Full
        } else {
            queue.wait(ticket, waker);
            (place.ticket, self.last_ticket) = (Some(ticket), self.last_ticket.max(ticket.number));
            return Turn::WaitUntil(at);
        };
        self.leave(place);
        Turn::Refused(refusal)
    }

    /// Uses up the attempt's turn, and says whether it has one at this moment.
    pub(super) fn take(&mut self, place: &mut Place, asking: Asking, now: Timestamp) -> bool {
        if !self.make_room_for(place.key, now) {
            return false;
        }
        let ticket = self.ticket(place, asking);
        let queue = self.queues.entry(place.key).or_default();
        let position = queue.position(ticket);
        let has_turn = queue.turn_at(position, self.rate) <= now;
        if has_turn {
            queue.take(place.ticket.take(), position, now, self.rate, &mut self.woken);
        }
        has_turn
    }

    pub(super) fn leave(&mut self, place: &mut Place) {
        if let Some((ticket, queue)) = place.ticket.take().zip(self.queues.get_mut(&place.key)) {
            queue.leave(ticket, &mut self.woken);
        }
    }

    pub(super) fn pause(&mut self, key: RateLimitKey, now: Timestamp, wait: Duration) {
        if self.make_room_for(key, now) {
            let until = now + wait.min(LONGEST_PAUSE);
            self.queues.entry(key).or_default().pause(now, until, &mut self.woken);
        }
    }

    pub(super) fn measure(&mut self, latency: Duration) {
        let (mean, deviation) = self.latency.unwrap_or((latency, latency / 2));
        let deviation = (deviation * 3 + mean.abs_diff(latency)) / 4;
        self.latency = Some(((mean * 7 + latency) / 8, deviation));
    }

    pub(super) fn set_rate(&mut self, new: Rate, now: Timestamp) {
        let old = mem::replace(&mut self.rate, new);
        for queue in self.queues.values_mut().filter(|_| old != new) {
            queue.change_rate((old, new), now, &mut self.woken);
        }
    }

    /// The attempt's own ticket, or the one that it would get.
    fn ticket(&self, place: &Place, asking: Asking) -> Ticket {
        let is_retry = matches!(asking, Asking::Retry(_));
        place.ticket.unwrap_or(Ticket { is_retry, number: self.last_ticket + 1 })
    }

    /// The latest turn that leaves time for an answer. Under a full queue every call waits for as
    /// long as it may, so with no margin they would all be sent only to time out.
    fn last_useful_turn(&self, asking: Asking) -> Option<Timestamp> {
        let deadline = match asking {
            Asking::First(deadline) => deadline?,
            Asking::Retry(not_after) => return Some(not_after),
        };
        let (mean, deviation) = self.latency.unwrap_or_default();
        let margin = (deviation * 4).max(mean / 4).max(LEAST_MARGIN);
        // A few very slow attempts must not leave the others no time to wait in.
        let spare = deadline.limit().saturating_sub(mean);
        Some(deadline.at - (mean + margin.min(spare / 2)))
    }

    /// Whether `key` has a queue or may be given one. This forgets the keys that are idle.
    fn make_room_for(&mut self, key: RateLimitKey, now: Timestamp) -> bool {
        if self.queues.contains_key(&key) {
            return true;
        }
        if now >= self.swept_at + SWEEP_EVERY {
            self.swept_at = now;
            self.queues.retain(|_, queue| !queue.is_idle(now));
            self.queues.shrink_to(2 * self.queues.len());
        }
        self.queues.len() < MAX_KEYS
    }
}
