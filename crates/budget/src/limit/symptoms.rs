//! The two signs of a growing queue: latency that keeps climbing, and timeouts that follow slow
//! answers. A busy client sees the first before any call is late. A quiet one sees only the second.

use std::time::Duration;

use tower_steady_internal::Timestamp;

use super::{
    baseline::Baseline,
    cohorts::{Cohort, LEAST_AFFECTED},
};

/// A run of timeouts engages the limit if it would be this unlikely with nothing wrong…
const CHANCE_TO_ENGAGE: f64 = 1e-6;
/// …and comes this soon after the slow answers.
const SOON: f64 = 3.0;
/// A limit that is engaged needs less to drain the queue.
const CHANCE_TO_DRAIN: f64 = 0.01;
/// Timeouts beyond this are not counted, so that a few answers can end a long run.
const SUREST: f64 = 1e-7;
/// A queue drains within this long. Timeouts beside quick answers are then a hung route.
const LONGEST_DRAIN: f64 = 10.0;
/// Latency is climbing after this many batches in a row that were each slower than the last. A
/// step to a new latency makes two at most.
const RISES: u32 = 3;
/// A rise counts if its batch has this many answers, and latency gains this much in a deadline.
const ANSWERS_FOR_RISE: f64 = 30.0;
const LEAST_RISE: f64 = 0.1;

#[derive(Debug, Default)]
pub(super) struct Symptoms {
    /// When the latest attempts that showed a queue were sent.
    pub(super) queue_seen_at: Timestamp,
    /// The latest cohort that had slow answers.
    slow: SlowCohort,
    /// Timeouts since then, less those that the quick answers beside them account for.
    timeouts: f64,
    last_latency: f64,
    rises: u32,
}

#[derive(Debug, Default)]
struct SlowCohort {
    closed: Timestamp,
    latency: f64,
    throughput: f64,
    is_backlog: bool,
}

impl Symptoms {
    pub(super) fn add_cohort(&mut self, cohort: &Cohort, baseline: &Baseline, deadline: Duration) {
        let shows_queue = if cohort.slow_answers > 0.0 {
            let (latency, throughput) = (cohort.latency(), cohort.throughput());
            // Slow answers that follow a run of timeouts are a backlog which is clearing by itself.
            let is_backlog = latency > baseline.target()
                && (self.slow.is_backlog || self.chance(baseline) < CHANCE_TO_ENGAGE);
            self.slow = SlowCohort { closed: cohort.closed, latency, throughput, is_backlog };
            self.timeouts = 0.0;
            latency > baseline.unqueued() + baseline.noise(cohort.slow_answers)
        } else {
            let usual = baseline.timeouts();
            let tolerated = usual + LEAST_AFFECTED * (1.0 - usual);
            self.timeouts += cohort.timeouts - cohort.answers * tolerated / (1.0 - tolerated);
            let surest = SUREST.log(baseline.chance_of_timeout());
            let is_hung = cohort.answers > 0.0 && self.age(cohort, deadline) > LONGEST_DRAIN;
            self.timeouts = if is_hung { 0.0 } else { self.timeouts.clamp(0.0, surest) };
            self.slow.is_backlog &= cohort.answers == 0.0 || self.timeouts > 0.0;
            self.may_overflow(baseline)
        };
        if shows_queue {
            self.queue_seen_at = self.queue_seen_at.max(cohort.closed);
        }
    }

    /// Takes in a batch that was sent over `span`, and says whether latency is climbing.
    pub(super) fn add_batch(&mut self, batch: &Cohort, span: f64) -> bool {
        let rose = batch.answers >= ANSWERS_FOR_RISE
            && batch.latency() - self.last_latency > LEAST_RISE * span;
        self.rises = if rose { self.rises + 1 } else { 0 };
        self.last_latency = batch.latency();
        self.rises >= RISES
    }

    /// Whether the queue may be longer than the deadline.
    pub(super) fn may_overflow(&self, baseline: &Baseline) -> bool {
        self.chance(baseline) < CHANCE_TO_DRAIN
    }

    /// If `latest` makes it sure that a queue has outgrown the deadline, the throughput that the
    /// dependency had until then.
    pub(super) fn overflow(
        &self,
        latest: &Cohort,
        baseline: &Baseline,
        deadline: Duration,
    ) -> Option<f64> {
        let is_sure = self.chance(baseline) < CHANCE_TO_ENGAGE
            && self.slow.latency > baseline.target()
            && !self.slow.is_backlog
            && self.age(latest, deadline) < SOON;
        is_sure.then_some(self.slow.throughput)
    }

    fn chance(&self, baseline: &Baseline) -> f64 {
        baseline.chance_of_timeout().powf(self.timeouts)
    }

    /// How long after the last slow answers `cohort` was sent.
    fn age(&self, cohort: &Cohort, deadline: Duration) -> f64 {
        (cohort.closed - self.slow.closed).div_duration_f64(deadline)
    }
}
