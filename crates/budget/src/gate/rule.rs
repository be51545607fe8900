//! Whether one retry goes, waits or is refused.

use std::{
    task::{Poll, Waker},
    time::Duration,
};

use tokio::time::Instant;
use tower_steady_core::{
    Stop,
    layer::{Ask, later},
};

use super::Gate;
use crate::waiters::{Place, Turn, Waiter};

/// Trouble older than this is not a restart, and no more retries start to wait it out.
const PATIENCE: Duration = Duration::from_secs(3);
/// The longest that a retry is held after its backoff, however far off its deadline is.
const LONGEST_HOLD: Duration = Duration::from_secs(10);
/// Held retries look again this often, in case the first in line is not being polled.
const RECHECK: Duration = Duration::from_secs(1);
/// Hedges that may go with no success between them. More would only double a hang.
const BLIND_HEDGES: u32 = 8;

/// One retry's dealings with the gate.
#[derive(Debug)]
pub(crate) struct Ticket {
    ask: Ask,
    place: Option<Place>,
    /// While it is pending, when to poll again if nothing wakes it.
    pub(crate) alarm: Instant,
}

impl Ticket {
    pub(crate) fn new(ask: Ask) -> Self {
        Self { ask, place: None, alarm: ask.not_before }
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.place.is_some()
    }
}

/// The terms on which a retry may go.
struct Terms {
    /// Only when it is given a turn.
    held: bool,
    /// Only with room in the allowance.
    charged: bool,
}

impl Gate {
    /// Admits or refuses a retry, or keeps its place and sets its alarm.
    pub(crate) fn poll(
        &mut self,
        now: Instant,
        ticket: &mut Ticket,
        waker: &Waker,
    ) -> Poll<Result<Turn, Stop>> {
        let place = ticket.place.take();
        let turn = place.and_then(|place| self.waiters.remove(place)?.turn);
        let decision = self.decide(now, ticket, place, turn, waker);
        if let (Some(turn), Poll::Ready(Err(_))) = (turn, decision) {
            self.give_back(now, turn);
        }
        decision
    }

    /// Gives up the ticket's place, and any turn that it had not yet taken.
    pub(crate) fn leave(&mut self, now: Instant, ticket: &mut Ticket) {
        if let Some(turn) = ticket.place.take().and_then(|place| self.waiters.remove(place)?.turn) {
            self.give_back(now, turn);
        }
    }

    /// Grants a retry that can neither wait nor be followed.
    pub(crate) fn withdraw(&mut self, now: Instant) -> bool {
        self.terms(now, Ask::between(now, now), true).is_ok_and(|terms| !terms.held)
            && self.available(now) > 0
            && self.allowance.try_withdraw(now)
    }

    fn terms(&self, now: Instant, ask: Ask, new: bool) -> Result<Terms, Stop> {
        if self.limits.off {
            return Err(Stop::Budget);
        }
        let charged = !ask.never_sent;
        let Some(troubled_for) = self.monitor.troubled_for(now) else {
            return Ok(Terms { held: self.pace.is_some(), charged });
        };
        let (throttled, down) = (self.monitor.is_throttled(), self.monitor.is_down());
        let lasting = troubled_for >= PATIENCE;
        if ask.invited && (throttled || !down) {
            Ok(Terms { held: false, charged: true })
        } else if throttled {
            Err(Stop::Shedding)
        } else if lasting && !down && ask.never_sent {
            // Some of its servers are gone, and the rest have not seen this call.
            Ok(Terms { held: false, charged: true })
        } else if lasting && new {
            Err(Stop::Shedding)
        } else {
            Ok(Terms { held: true, charged })
        }
    }

    fn decide(
        &mut self,
        now: Instant,
        ticket: &mut Ticket,
        place: Option<Place>,
        turn: Option<Turn>,
        waker: &Waker,
    ) -> Poll<Result<Turn, Stop>> {
        let refuse = |stop| Poll::Ready(Err(stop));
        let (ask, new) = (ticket.ask, place.is_none());
        let Terms { held, charged } = self.terms(now, ask, new)?;
        // A hedge's one moment has always just passed when it asks.
        let hedge = new && ask.not_before == ask.not_after && now >= ask.not_after;
        if ask.not_before.max(now) > ask.not_after && !hedge {
            return refuse(if held && !new { Stop::Shedding } else { Stop::Deadline });
        }
        if hedge && self.blind_hedges >= BLIND_HEDGES {
            return refuse(Stop::Shedding);
        }

        let due = now >= ask.not_before;
        let going = turn.is_some() || (due && !held && self.has_room_in_flight());
        // Room that waiters have spoken for is only theirs to take.
        if charged && (new || !going) && self.available(now) == 0 {
            return refuse(Stop::Budget);
        }
        if going {
            if charged && !self.allowance.try_withdraw(now) {
                return refuse(Stop::Budget);
            }
            self.blind_hedges += u32::from(hedge);
            self.in_flight += u32::from(turn.is_none());
            return Poll::Ready(Ok(turn.unwrap_or(Turn::Ordinary)));
        }

        let give_up = ask.not_after.min(later(ask.not_before, LONGEST_HOLD));
        if now >= give_up {
            return refuse(if held { Stop::Shedding } else { Stop::Budget });
        }
        if self.waiters.len() >= self.settings.max_waiting {
            return refuse(Stop::Budget);
        }
        if due {
            let probe = self.next_probe().filter(|_| self.waiters.is_first(place));
            ticket.alarm = probe.unwrap_or(give_up).min(give_up).min(now + RECHECK);
        }
        let waiter = Waiter { waker: waker.clone(), alarm: ticket.alarm, charged, turn: None };
        ticket.place = Some(self.waiters.insert(place, waiter, due));
        Poll::Pending
    }

    fn give_back(&mut self, now: Instant, turn: Turn) {
        self.land(turn);
        if let Some(pace) = &mut self.pace {
            pace.pass_on(now, turn);
        }
    }
}

#[cfg(test)]
mod tests;
