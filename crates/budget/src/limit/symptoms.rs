//! The two signs of a growing queue: latency that keeps climbing, and timeouts that follow slow
//! answers. A busy client sees the first before any call is late. A quiet one sees only the second.

use std::time::Duration;

use tower_steady_internal::Timestamp;

use super::{baseline::Baseline, cohorts::Cohort};

/// A queue slows down, or times out, at least this share of attempts. The rest may bypass it.
const LEAST_AFFECTED: f64 = 0.4;
/// A run of timeouts engages the limit only if its chance, with nothing wrong, is below this. It
/// must also meet [`SOON`] and [`ODDS_TO_ENGAGE`].
const CHANCE_TO_ENGAGE: f64 = 1e-6;
/// The timeouts must come this soon after slow answers.
const SOON: f64 = 3.0;
/// The latest answers must be this many times likelier with a queue than without. Otherwise a hung
/// route's timeouts, beside the few late answers that some dependencies always have, would pass for
/// a queue.
const ODDS_TO_ENGAGE: f64 = 7.5;
/// The odds are capped at this, so that they soon fall once answers are prompt again.
const HIGHEST_ODDS: f64 = 1e13;
/// One cohort lowers the logarithm of the odds by at most this. Once a queue outgrows the deadline,
/// only the replies that bypass it are answered, and those must not hide the queue.
const FASTEST_FALL: f64 = 1.0;
/// Once the limit is engaged, a run of timeouts with this chance is enough to lower it and drain
/// the queue.
const CHANCE_TO_DRAIN: f64 = 0.01;
/// Timeouts beyond this are not counted, so that a few answers can end a long run.
const SUREST: f64 = 1e-7;
/// Latency is climbing after this many batches in a row that were each slower than the last. A
/// step to a new latency makes two at most.
const RISES: u32 = 3;
/// A rise counts if its batch has this many answers, and latency gains this much in a deadline.
const ANSWERS_FOR_RISE: f64 = 30.0;
const LEAST_RISE: f64 = 0.1;
/// Over the rises, latency must gain this much, and throughput grow by less than this factor. A
/// dependency that serves more as it is sent more has no queue, however its latency climbs.
const LEAST_CLIMB: f64 = 0.2;
const FLAT: f64 = 1.05;

#[derive(Debug, Default)]
pub(super) struct Symptoms {
    /// When the latest attempts that showed a queue were sent.
    pub(super) queue_seen_at: Timestamp,
    /// The latest cohort that had slow answers.
    slow: SlowCohort,
    /// Timeouts since that cohort, less those that the quick answers beside them account for.
    timeouts: f64,
    /// The logarithm of the odds that the latest answers came from a queue.
    log_odds: f64,
    last_latency: f64,
    rises: u32,
    /// The latency at the first rise of a climb, and the throughput at the second. A queue begins
    /// partway through the first batch, so that batch's throughput is too low to compare with.
    climb_latency: f64,
    climb_throughput: f64,
}

#[derive(Debug, Default)]
struct SlowCohort {
    closed: Timestamp,
    latency: f64,
    throughput: f64,
    is_backlog: bool,
}

impl Symptoms {
    pub(super) fn add_cohort(&mut self, cohort: &Cohort, baseline: &Baseline) {
        self.weigh_answers(cohort, baseline);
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
            self.timeouts = self.timeouts.clamp(0.0, surest);
            self.slow.is_backlog &= cohort.answers == 0.0 || self.timeouts > 0.0;
            self.may_overflow(baseline)
        };
        if shows_queue {
            self.queue_seen_at = self.queue_seen_at.max(cohort.closed);
        }
    }

    /// A CUSUM test: each late answer raises the odds of a queue, and each prompt one lowers them.
    fn weigh_answers(&mut self, cohort: &Cohort, baseline: &Baseline) {
        let usual = baseline.chance_of_late_answer();
        let if_queued = usual + LEAST_AFFECTED * (1.0 - usual);
        let (late, prompt) = (cohort.late_answers, cohort.answers - cohort.late_answers);
        let evidence = late * (if_queued / usual).ln() + prompt * (1.0 - LEAST_AFFECTED).ln();
        self.log_odds = (self.log_odds + evidence.max(-FASTEST_FALL)).clamp(0.0, HIGHEST_ODDS.ln());
    }

    /// Records a batch that was sent over `span`, and says whether latency is climbing.
    pub(super) fn add_batch(&mut self, batch: &Cohort, span: f64) -> bool {
        let rose = batch.answers >= ANSWERS_FOR_RISE
            && batch.latency() - self.last_latency > LEAST_RISE * span;
        self.last_latency = batch.latency();
        self.rises = if rose { self.rises + 1 } else { 0 };
        if self.rises > 2 && batch.throughput() > self.climb_throughput * FLAT {
            self.rises = 1;
        }
        match self.rises {
            1 => self.climb_latency = batch.latency(),
            2 => self.climb_throughput = batch.throughput(),
            _ => {}
        }
        self.rises >= RISES && batch.latency() - self.climb_latency > LEAST_CLIMB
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
            && self.log_odds >= ODDS_TO_ENGAGE.ln()
            && !self.slow.is_backlog
            && (latest.closed - self.slow.closed).div_duration_f64(deadline) < SOON;
        is_sure.then_some(self.slow.throughput)
    }

    /// The chance of the present run of timeouts, if nothing were wrong.
    fn chance(&self, baseline: &Baseline) -> f64 {
        baseline.chance_of_timeout().powf(self.timeouts)
    }
}
