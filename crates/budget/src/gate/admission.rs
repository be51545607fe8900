//! Whether one retry goes, waits or is refused.

use std::{task::Waker, time::Duration};

use tower_steady_core::{
    Stop,
    budget::{Admission, PendingRetry, Permit},
};
use tower_steady_internal::Timestamp;

use super::Gate;
use crate::waiters::{Grant, PermitNote, Ticket, Waiter};

/// An outage that has lasted longer than this is not a restart, so no more retries start to wait
/// for its end.
const LONGEST_RESTART: Duration = Duration::from_secs(3);
/// The longest that a retry is held after its backoff, however far off its deadline is.
const LONGEST_HOLD: Duration = Duration::from_secs(10);
/// Held retries look again this often, in case the first in line is not being polled.
const RECHECK: Duration = Duration::from_secs(1);
/// Hedges that may go with no success between them. More would only double a hang.
const MAX_UNANSWERED_HEDGES: u32 = 8;

/// The conditions on which a retry may go.
struct Conditions {
    /// The retry may go only when it is given a grant.
    held: bool,
    /// The retry may go only if the allowance has room.
    charged: bool,
}

impl Gate {
    /// Admits or refuses a retry, or keeps its position in the queue.
    pub(crate) fn admit_retry(
        &mut self,
        now: Timestamp,
        retry: &mut PendingRetry,
        waker: &Waker,
    ) -> Admission {
        let ticket = retry.ticket.take();
        let grant = ticket.and_then(|ticket| self.waiters.remove(ticket)?.grant);
        self.decide(now, retry, ticket, grant, waker).unwrap_or_else(|stop| {
            grant.into_iter().for_each(|grant| self.give_back(now, grant));
            Admission::Refused(stop)
        })
    }

    /// Takes a retry out of the queue, and passes on any grant that it had not yet used.
    pub(crate) fn abandon_retry(&mut self, now: Timestamp, retry: &mut PendingRetry) {
        if let Some(grant) = retry.ticket.take().and_then(|it| self.waiters.remove(it)?.grant) {
            self.give_back(now, grant);
        }
    }

    /// Grants a retry to tower's own `Retry`, which can neither wait nor report how the retry
    /// ended.
    pub(crate) fn withdraw(&mut self, now: Timestamp) -> bool {
        self.conditions(now, &PendingRetry::between(now, now), true).is_ok_and(|it| !it.held)
            && self.limit.current().is_none()
            && self.available(now) > 0
            && self.allowance.try_withdraw(now)
    }

    fn conditions(
        &self,
        now: Timestamp,
        retry: &PendingRetry,
        new: bool,
    ) -> Result<Conditions, Stop> {
        if self.dial.off {
            return Err(Stop::Budget);
        }
        let charged = !retry.never_sent;
        let Some(unhealthy_for) = self.monitor.unhealthy_for(now) else {
            return Ok(Conditions { held: self.release.is_some(), charged });
        };
        let (throttled, down) = (self.monitor.is_throttled(), self.monitor.is_down());
        // A call that reached no server adds no load. Unless the whole dependency is down, another
        // of its servers may take the call.
        if retry.never_sent && !down {
            return Ok(Conditions { held: false, charged });
        }
        let waited = if retry.never_sent { self.monitor.failing_for(now) } else { unhealthy_for };
        if retry.invited && (throttled || !down) {
            Ok(Conditions { held: false, charged: true })
        } else if !retry.follows_overdue && (throttled || new && waited >= LONGEST_RESTART) {
            Err(Stop::Shedding)
        } else {
            Ok(Conditions { held: true, charged })
        }
    }

    fn decide(
        &mut self,
        now: Timestamp,
        retry: &mut PendingRetry,
        ticket: Option<Ticket>,
        grant: Option<Grant>,
        waker: &Waker,
    ) -> Result<Admission, Stop> {
        let new = ticket.is_none();
        let Conditions { held, charged } = self.conditions(now, retry, new)?;
        // A hedge may go at only one moment, which has always just passed when it asks.
        if retry.not_before.max(now) > retry.not_after && !retry.is_hedge {
            return Err(if held && !new { Stop::Shedding } else { Stop::Deadline });
        }
        if retry.is_hedge && self.unanswered_hedges >= MAX_UNANSWERED_HEDGES {
            return Err(Stop::Shedding);
        }
        let due = now >= retry.not_before;
        let going = grant.is_some() || (due && !held && self.has_room_in_flight());
        // Room that waiting retries have reserved cannot go to a new retry.
        if charged && (new || !going) && self.available(now) == 0 {
            return Err(Stop::Budget);
        }
        if going {
            let cohort = self.limit.admit(now, true)?;
            if charged && !self.allowance.try_withdraw(now) {
                self.limit.cancel(cohort);
                return Err(Stop::Budget);
            }
            self.unanswered_hedges += u32::from(retry.is_hedge);
            self.in_flight += u32::from(grant.is_none());
            let note = PermitNote { grant: grant.unwrap_or(Grant::Ordinary), cohort };
            return Ok(Admission::Granted(Permit::retry(note.bits())));
        }

        let give_up = retry.not_after.min(retry.not_before + LONGEST_HOLD);
        if now >= give_up {
            return Err(if held { Stop::Shedding } else { Stop::Budget });
        }
        if self.waiters.len() >= self.settings.max_waiting {
            return Err(Stop::Budget);
        }
        let probe = self.next_probe().filter(|_| self.waiters.is_first(ticket));
        let held_until = probe.unwrap_or(give_up).min(give_up).min(now + RECHECK);
        let wake_at = if due { held_until } else { retry.not_before };
        let waiter = Waiter { waker: waker.clone(), wake_at, charged, grant: None };
        retry.ticket = Some(self.waiters.insert(ticket, waiter, due));
        Ok(Admission::Wait(wake_at))
    }

    fn give_back(&mut self, now: Timestamp, grant: Grant) {
        self.release_slot(grant);
        if let Some(release) = &mut self.release {
            release.pass_on(now, grant);
        }
    }
}

#[cfg(test)]
mod tests;
