//! How the dependency answers when it has no queue, and the latencies that follow from that.

use super::cohorts::Cohort;

/// The first answers count equally. After this many, the baseline is an average over [`MEMORY`].
const FIRST_ANSWERS: f64 = 24.0;
/// The baseline averages over about this long, which is slow enough that a growing queue stands out
/// against it.
const MEMORY: f64 = 16.0;
/// While calls are being refused, the baseline only falls, and in about this long.
const MEMORY_IF_QUICKER: f64 = 2.0;
/// A mean within this many standard errors of another is no different.
const DEVIATIONS: f64 = 1.5;

#[derive(Debug, Default)]
pub(super) struct Baseline {
    latency: f64,
    variance: f64,
    /// The share of attempts that time out anyway, such as those to a hung route.
    timeouts: f64,
    /// The share of answers that are later than the target anyway, such as a slow route's.
    late_answers: f64,
    answers: f64,
    /// Fading sums of the attempts that showed no queue, and of the time over which they were sent.
    attempts: f64,
    span: f64,
}

impl Baseline {
    /// For a dependency whose answers have all been quick until now.
    pub(super) fn quick() -> Self {
        Self { answers: FIRST_ANSWERS, ..Self::default() }
    }

    pub(super) fn learn(&mut self, batch: &Cohort, span: f64) {
        let is_new = self.answers < FIRST_ANSWERS;
        self.answers += batch.answers;
        let weight = if is_new { batch.answers / self.answers } else { (span / MEMORY).min(0.5) };
        self.latency += weight * (batch.latency() - self.latency);
        self.variance += weight * (batch.variance() - self.variance);
        self.late_answers += weight * (batch.late_answers / batch.answers - self.late_answers);
        self.timeouts += weight * (batch.timeouts / batch.samples() - self.timeouts);
        if batch.latency() < self.unqueued() {
            let kept = (-span / MEMORY).exp();
            self.attempts = self.attempts * kept + batch.samples();
            self.span = self.span * kept + span;
        }
    }

    /// The attempts that are usually sent in a deadline, or infinity if that is not known.
    pub(super) fn traffic(&self) -> f64 {
        if self.span > 0.0 { self.attempts / self.span } else { f64::INFINITY }
    }

    /// A baseline that was learned while a queue grew is too slow, which shows once it drains.
    pub(super) fn learn_if_quicker(&mut self, batch: &Cohort, span: f64) {
        // Where the slow attempts have timed out, the answers that are left look too quick.
        if batch.timeouts > self.chance_of_timeout() * batch.samples() {
            return;
        }
        let weight = (span / MEMORY_IF_QUICKER).min(0.5).min(batch.answers / FIRST_ANSWERS);
        self.latency += weight * (batch.latency() - self.latency).min(0.0);
    }

    /// The share of attempts that usually time out. It is kept below 1.
    pub(super) fn timeouts(&self) -> f64 {
        self.timeouts.min(0.99)
    }

    /// A generous figure for the chance that an attempt times out when nothing is wrong.
    pub(super) fn chance_of_timeout(&self) -> f64 {
        (self.timeouts + 1.0 / (self.answers + 3.0) + 0.05).min(0.99)
    }

    /// A generous figure for the chance that an answer is later than the target when nothing is
    /// wrong.
    pub(super) fn chance_of_late_answer(&self) -> f64 {
        (self.late_answers + 0.3 / (self.answers + 3.0) + 0.03).min(0.99)
    }

    /// How far the mean of this many answers strays by chance.
    pub(super) fn noise(&self, answers: f64) -> f64 {
        DEVIATIONS * (self.variance / answers.max(1.0)).sqrt()
    }

    /// The latency below which answers show no queue.
    pub(super) fn unqueued(&self) -> f64 {
        self.queued_for(0.15)
    }

    /// The latency that a new limit must reach, to prove that sending less helps.
    pub(super) fn proof(&self) -> f64 {
        self.queued_for(0.3)
    }

    /// The latency that a limit keeps: enough of a queue that the dependency never idles, with
    /// room left for answers that are slower than the mean.
    pub(super) fn target(&self) -> f64 {
        self.queued_for(0.4)
    }

    /// The latency above which a limit is not doing its job.
    pub(super) fn tolerable(&self) -> f64 {
        self.queued_for(0.6)
    }

    /// The latency when attempts queue for this share of the time that they can spare.
    fn queued_for(&self, share: f64) -> f64 {
        self.latency + share * (1.0 - self.latency)
    }
}
