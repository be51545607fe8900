//! How fast held retries are let go, from the gate's closing until none are left.

use std::time::Duration;

use tower_steady_internal::Timestamp;

use crate::waiters::Grant;

const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// If first attempts would release the whole backlog within this time, the release is not sped up.
/// Steady traffic always would, since retries join the backlog only in the first three seconds of
/// an outage.
const DRAIN_WITHIN: Duration = Duration::from_secs(4);

#[derive(Debug)]
pub(crate) struct ReleaseRate {
    /// How many waiting retries may go now. Each successful first attempt adds one.
    credits: u64,
    reopened: Timestamp,
    /// Successful first attempts since the release began.
    traffic: u64,
    /// Retries released since the release began.
    released: u64,
    /// When one retry may go with no credit, as a probe of the dependency.
    probe_at: Timestamp,
    /// When a probe that is under way stops holding up the next. It may hang, or belong to a
    /// future that nobody polls.
    probe_lapses: Option<Timestamp>,
}

impl ReleaseRate {
    pub(crate) fn new(now: Timestamp) -> Self {
        Self {
            credits: 0,
            reopened: now,
            traffic: 0,
            released: 0,
            probe_at: now + SHORTEST_PAUSE,
            probe_lapses: None,
        }
    }

    /// Clears the credits, since successes release nothing while the gate is still closed.
    pub(crate) fn hold(&mut self, now: Timestamp) {
        (self.credits, self.reopened, self.traffic, self.released) = (0, now, 0, 0);
    }

    /// Puts off the probe, since another attempt has just tested the dependency. Probes back off as
    /// an outage goes on.
    pub(crate) fn postpone_probe(&mut self, now: Timestamp, failing_for: Duration) {
        self.probe_at = now + (failing_for / 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
    }

    pub(crate) fn calls_succeeded(&mut self, count: u64) {
        self.traffic += count;
        self.credits += count;
    }

    /// If there are too few first attempts to release the backlog, each retry that succeeds
    /// releases two more, so the rate ramps up.
    pub(crate) fn retry_succeeded(&mut self, now: Timestamp, held: usize) {
        let backlog = self.released + held as u64;
        let elapsed = (now - self.reopened).as_secs_f64();
        if self.traffic as f64 * DRAIN_WITHIN.as_secs_f64() <= backlog as f64 * elapsed {
            self.credits += 2;
        }
    }

    pub(crate) fn take_grant(&mut self, now: Timestamp) -> Option<Grant> {
        if self.credits > 0 {
            self.credits -= 1;
            self.released += 1;
            return Some(Grant::Ordinary);
        }
        (now >= self.next_probe()).then(|| {
            self.probe_lapses = Some(now + LONGEST_PAUSE);
            Grant::Probe
        })
    }

    pub(crate) fn next_probe(&self) -> Timestamp {
        self.probe_lapses.map_or(self.probe_at, |lapses| lapses.max(self.probe_at))
    }

    pub(crate) fn probe_ended(&mut self) {
        self.probe_lapses = None;
    }

    /// Lets the next waiter have a grant like this one at once.
    pub(crate) fn pass_on(&mut self, now: Timestamp, grant: Grant) {
        match grant {
            Grant::Ordinary => self.credits += 1,
            Grant::Probe => self.probe_at = now,
        }
    }
}
