//! Who goes, waits or is refused, over every key of a limit. Pure: the time is an argument, and
//! wake-ups are handed back.

use std::{collections::HashMap, mem, task::Waker, time::Duration};

use tower_steady_internal::{Deadline, Timestamp};

use super::{
    RateLimitKey, RateLimited,
    queue::{Queue, Rate, Ticket},
    replies::Replies,
};

/// The most attempts that wait under one key.
pub(super) const MAX_WAITING: usize = 100_000;
pub(super) const MAX_KEYS: usize = 100_000;
/// Idle keys are forgotten when a new key finds this many others, and at most this often.
const SWEEP_ABOVE: usize = 1_000;
const SWEEP_EVERY: Duration = Duration::from_secs(1);
/// One mistaken header must not stop a dependency's calls until the process restarts.
const LONGEST_PAUSE: Duration = Duration::from_secs(3_600);

/// What a limit says to an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Turn {
    Now,
    /// Ask again at this moment, or when woken.
    WaitUntil(Timestamp),
    Refused(RateLimited),
}

/// How long an attempt can wait for its turn. The default is for ever.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct WaitLimit {
    /// The call's fixed deadline, by which the answer must have come too.
    pub(crate) deadline: Option<Deadline>,
    /// The last moment at which a retry or hedge may be sent.
    pub(crate) not_after: Option<Timestamp>,
}

/// A call's key, and its attempt's ticket once that has had to wait.
#[derive(Debug)]
pub(super) struct QueuePosition {
    pub(super) key: RateLimitKey,
    pub(super) ticket: Option<Ticket>,
}

#[derive(Debug)]
pub(super) struct Pacer {
    pub(super) rate: Rate,
    queues: HashMap<RateLimitKey, Queue>,
    swept_at: Timestamp,
    last_ticket: Ticket,
    /// To be woken once the lock is released.
    pub(super) woken: Vec<Waker>,
}

impl Pacer {
    pub(super) fn new(rate: Rate) -> Self {
        let (queues, swept_at, last_ticket, woken) = Default::default();
        Self { rate, queues, swept_at, last_ticket, woken }
    }

    /// Says when an attempt may go, and queues it if that is later. A turn that has come is not
    /// used up until it is [taken](Self::take).
    pub(super) fn ask(
        &mut self,
        place: &mut QueuePosition,
        limit: WaitLimit,
        now: Timestamp,
        waker: &Waker,
    ) -> Turn {
        if !self.make_room_for(place.key, now) {
            return Turn::Refused(RateLimited::Full);
        }
        let ticket = self.ticket(place);
        let queue = self.queues.entry(place.key).or_default();
        let position = queue.position(ticket);
        let at = queue.turn_at(position, self.rate);
        // A call that need not wait loses nothing to the limit, however short its deadline is.
        if at <= now {
            return Turn::Now;
        }
        let in_time = limit.deadline.map(|deadline| queue.replies.last_useful_turn(deadline));
        let refusal = if Timestamp::sooner(in_time, limit.not_after).is_some_and(|it| at > it) {
            RateLimited::NoTurnFor(at - now)
        } else if position >= MAX_WAITING {
            RateLimited::Full
        } else {
            queue.wait(ticket, waker);
            (place.ticket, self.last_ticket) = (Some(ticket), self.last_ticket.max(ticket));
            return Turn::WaitUntil(at);
        };
        self.leave(place);
        Turn::Refused(refusal)
    }

    /// Uses up the attempt's turn, and says whether it has one at this moment.
    pub(super) fn take(&mut self, place: &mut QueuePosition, now: Timestamp) -> bool {
        if !self.make_room_for(place.key, now) {
            return false;
        }
        let ticket = self.ticket(place);
        let queue = self.queues.entry(place.key).or_default();
        let position = queue.position(ticket);
        let has_turn = queue.turn_at(position, self.rate) <= now;
        if has_turn {
            queue.take(place.ticket.take(), position, now, self.rate, &mut self.woken);
        }
        has_turn
    }

    pub(super) fn leave(&mut self, place: &mut QueuePosition) {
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

    /// The recent replies under `key`, unless the key has been forgotten.
    pub(super) fn replies(&mut self, key: RateLimitKey) -> Option<&mut Replies> {
        self.queues.get_mut(&key).map(|queue| &mut queue.replies)
    }

    pub(super) fn set_rate(&mut self, new: Rate, now: Timestamp) {
        let old = mem::replace(&mut self.rate, new);
        for queue in self.queues.values_mut().filter(|_| old != new) {
            queue.change_rate((old, new), now, &mut self.woken);
        }
    }

    /// The attempt's own ticket, or the one that it would get.
    fn ticket(&self, place: &QueuePosition) -> Ticket {
        place.ticket.unwrap_or(self.last_ticket + 1)
    }

    /// Whether `key` has a queue or may be given one. This forgets the keys that are idle.
    fn make_room_for(&mut self, key: RateLimitKey, now: Timestamp) -> bool {
        if self.queues.contains_key(&key) {
            return true;
        }
        if self.queues.len() >= SWEEP_ABOVE && now >= self.swept_at + SWEEP_EVERY {
            self.swept_at = now;
            self.queues.retain(|_, queue| !queue.is_idle(now));
            self.queues.shrink_to(2 * self.queues.len());
        }
        self.queues.len() < MAX_KEYS
    }
}
