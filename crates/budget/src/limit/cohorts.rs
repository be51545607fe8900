//! Attempts, grouped by when they were sent and handed over in that order.
//!
//! Quick answers come back first and timeouts last, so the attempts that end together are no fair
//! sample of anything. Those that were sent together are.

use std::{collections::VecDeque, num::NonZero, time::Duration};

use tower_steady_core::budget::{AttemptEnd, Signal};
use tower_steady_internal::Timestamp;

/// An answer within this share of its deadline is quick, and says nothing of a queue.
const QUICK: f64 = 0.125;
/// How long a cohort takes new attempts.
const SPAN: f64 = 0.1;
/// How long a cohort takes new attempts, until the first sample shows how long a deadline is.
const FIRST_SPAN: Duration = Duration::from_millis(100);
/// An attempt that outlasts this is a stream or a transfer, and its cohort goes on without it.
const LONGEST_ATTEMPT: f64 = 1.125;

/// Names a cohort, in the bits that a permit has to spare.
pub(crate) type CohortId = NonZero<u16>;

/// An attempt that was answered or timed out.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sample {
    pub(super) took: Duration,
    /// The time that the attempt's call had in all.
    pub(super) call_time: Duration,
    answered: bool,
}

impl Sample {
    /// An error says nothing of a queue, and neither does a stream that outlasts its deadline.
    pub(super) fn of(now: Timestamp, end: &AttemptEnd) -> Option<Self> {
        let (took, call_time) = (now - end.sent_at, end.call_time.filter(|it| !it.is_zero())?);
        let answered = end.signal == Signal::Healthy && took <= call_time;
        (answered || end.signal == Signal::TimedOut).then_some(Self { took, call_time, answered })
    }

    fn latency(self) -> f64 {
        self.took.div_duration_f64(self.call_time)
    }
}

/// What became of the attempts that were sent from `opened` until `closed`.
#[derive(Debug)]
pub(super) struct Cohort {
    pub(super) opened: Timestamp,
    pub(super) closed: Timestamp,
    pub(super) answers: f64,
    /// The answers that were not quick.
    pub(super) slow_answers: f64,
    /// The answers that took longer than the latency that a limit aims for.
    pub(super) late_answers: f64,
    pub(super) timeouts: f64,
    /// Sums over the answers: of latency, its square and its cube, and of latency times attempts in flight.
    latency_sum: f64,
    square_sum: f64,
    cube_sum: f64,
    load_sum: f64,
}

impl Cohort {
    pub(super) fn empty(at: Timestamp) -> Self {
        Self {
            opened: at,
            closed: at,
            answers: 0.0,
            slow_answers: 0.0,
            late_answers: 0.0,
            timeouts: 0.0,
            latency_sum: 0.0,
            square_sum: 0.0,
            cube_sum: 0.0,
            load_sum: 0.0,
        }
    }

    fn add(&mut self, sample: Sample, load: f64, target: f64) {
        if !sample.answered {
            self.timeouts += 1.0;
            return;
        }
        // On a paused clock an answer can take no time, and the averages divide by latency.
        let latency = sample.latency().max(1e-6);
        self.answers += 1.0;
        self.slow_answers += f64::from(latency > QUICK);
        self.late_answers += f64::from(latency > target);
        self.latency_sum += latency;
        self.square_sum += latency * latency;
        self.cube_sum += latency * latency * latency;
        self.load_sum += latency * load;
    }

    pub(super) fn merge(&mut self, later: &Self) {
        self.closed = later.closed;
        self.answers += later.answers;
        self.slow_answers += later.slow_answers;
        self.late_answers += later.late_answers;
        self.timeouts += later.timeouts;
        self.latency_sum += later.latency_sum;
        self.square_sum += later.square_sum;
        self.cube_sum += later.cube_sum;
        self.load_sum += later.load_sum;
    }

    /// Makes every attempt count for only this `share` of what it did.
    pub(super) fn fade(&mut self, share: f64) {
        self.answers *= share;
        self.slow_answers *= share;
        self.late_answers *= share;
        self.timeouts *= share;
        self.latency_sum *= share;
        self.square_sum *= share;
        self.cube_sum *= share;
        self.load_sum *= share;
    }

    pub(super) fn samples(&self) -> f64 {
        self.answers + self.timeouts
    }

    /// The answers' mean latency, each weighted by its own. Replies that skip the queue then weigh
    /// next to nothing, however many they are.
    pub(super) fn latency(&self) -> f64 {
        self.square_sum / self.latency_sum
    }

    /// The variance of that latency.
    pub(super) fn variance(&self) -> f64 {
        (self.cube_sum / self.latency_sum - self.latency().powi(2)).max(0.0)
    }

    /// The attempts that were in flight beside the answers, weighted as their latency is.
    pub(super) fn load(&self) -> f64 {
        self.load_sum / self.latency_sum
    }

    /// Attempts in flight over latency: by Little's law, how many are served in a deadline.
    pub(super) fn throughput(&self) -> f64 {
        self.load() / self.latency()
    }
}

#[derive(Debug)]
struct OpenCohort {
    id: CohortId,
    ended: Cohort,
    in_flight: u32,
    joined: f64,
    /// The sum of the attempts in flight, taken as each attempt joined.
    load_sum: f64,
}

/// The cohorts that have yet to be judged, oldest first.
#[derive(Debug, Default)]
pub(super) struct Cohorts {
    open: VecDeque<OpenCohort>,
    in_flight: u32,
    last_id: u16,
}

impl Cohorts {
    pub(super) fn in_flight(&self) -> f64 {
        self.in_flight.into()
    }

    /// The attempts that have been answered while earlier ones are still in flight.
    pub(super) fn answered_ahead(&self) -> f64 {
        self.open.iter().map(|cohort| cohort.ended.answers).sum()
    }

    pub(super) fn join(&mut self, now: Timestamp, deadline: Duration) -> CohortId {
        if self.open.back().is_none_or(|newest| now >= newest.ended.closed) {
            let id = NonZero::new(self.last_id.wrapping_add(1)).unwrap_or(CohortId::MIN);
            let span = if deadline.is_zero() { FIRST_SPAN } else { deadline.mul_f64(SPAN) };
            let ended = Cohort { closed: now + span, ..Cohort::empty(now) };
            self.last_id = id.get();
            self.open.push_back(OpenCohort { id, ended, in_flight: 0, joined: 0.0, load_sum: 0.0 });
        }
        self.in_flight += 1;
        let newest = self.open.back_mut().expect("one was just opened");
        newest.in_flight += 1;
        newest.joined += 1.0;
        newest.load_sum += f64::from(self.in_flight);
        newest.id
    }

    /// Records the end of an attempt, which was late if its latency was above `target`.
    pub(super) fn leave(&mut self, id: CohortId, sample: Option<Sample>, target: f64) {
        // A very long attempt may find its cohort's id in use again.
        let is_own = |it: &&mut OpenCohort| it.id == id && it.in_flight > 0;
        let Some(cohort) = self.open.iter_mut().rev().find(is_own) else { return };
        self.in_flight -= 1;
        cohort.in_flight -= 1;
        if let Some(sample) = sample {
            cohort.ended.add(sample, cohort.load_sum / cohort.joined, target);
        }
    }

    /// The oldest cohort, once it is closed and its attempts are over.
    pub(super) fn pop_ended(&mut self, now: Timestamp, deadline: Duration) -> Option<Cohort> {
        let oldest = self.open.front()?;
        let wait = if oldest.in_flight == 0 { 0.0 } else { LONGEST_ATTEMPT };
        if now < oldest.ended.closed + deadline.mul_f64(wait) {
            return None;
        }
        self.in_flight -= oldest.in_flight;
        self.open.pop_front().map(|oldest| oldest.ended)
    }
}
