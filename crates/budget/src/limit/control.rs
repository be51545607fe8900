//! Steers a limit that is engaged. Behind a queue, latency is in proportion to the attempts in
//! flight, so each batch says what limit would have given the latency that is wanted.

use tower_steady_internal::Timestamp;

use super::{baseline::Baseline, cohorts::Cohort};

/// While the queue is longer than the deadline, only this share of the limit is admitted, so that
/// the queue drains. The dependency is still working on attempts that have timed out.
const TO_DRAIN: f64 = 0.12;
/// A limit that has fallen to this share of its start, with answers still slow, does not help.
const LOWEST: f64 = 0.2;
/// A limit does not help if it has gone this long without bringing timeouts and latency back down.
/// That is long enough to drain the queue that grows before a limit engages.
const PATIENCE: f64 = 7.0;
/// The share of attempts that may time out, beyond the usual share, under a limit that helps.
const TOLERABLE_TIMEOUTS: f64 = 0.15;
/// The limit lifts when no attempt sent for this long has shown a queue. An attempt takes up to
/// one deadline to show it, and a drained queue takes about as long to form again.
const LIFT_AFTER: f64 = 3.0;
const LIFT_AFTER_RELAPSE: f64 = 5.0;
const MOST_GROWTH: f64 = 4.0;
/// The limit takes about this long to follow the batches, and no batch moves it over half way.
const SMOOTHING: f64 = 0.2;

#[derive(Debug)]
pub(super) struct Control {
    limit: f64,
    start: f64,
    /// Whether latency has been seen to follow the load.
    is_proven: bool,
    /// Whether the queue came back when an earlier limit lifted. That also proves that the limit
    /// helps.
    is_relapse: bool,
    /// The attempts of about the last deadline. One batch may have too few to judge by.
    recent: Cohort,
    /// The time since the recent attempts last had tolerable latency and timeouts.
    unwell_for: f64,
}

impl Control {
    pub(super) fn new(start: f64, is_relapse: bool) -> Self {
        let recent = Cohort::empty(Timestamp::default());
        Self { limit: start, start, is_proven: is_relapse, is_relapse, recent, unwell_for: 0.0 }
    }

    /// How long the limit stays with no sign of a queue.
    pub(super) fn lifts_after(&self) -> f64 {
        if self.is_relapse { LIFT_AFTER_RELAPSE } else { LIFT_AFTER }
    }

    pub(super) fn limit(&self, is_overflowing: bool) -> f64 {
        (self.limit * if is_overflowing { TO_DRAIN } else { 1.0 }).round().max(1.0)
    }

    /// Whether sending less has been shown not to help.
    pub(super) fn is_useless(&self) -> bool {
        self.limit < self.start * LOWEST || self.unwell_for > PATIENCE
    }

    /// Notes whether latency and timeouts are tolerable, after a batch that was sent over `span`.
    pub(super) fn observe(&mut self, batch: &Cohort, span: f64, baseline: &Baseline) {
        let recent = &mut self.recent;
        recent.fade((-span).exp());
        recent.merge(batch);
        let tolerable = (baseline.chance_of_timeout() + TOLERABLE_TIMEOUTS) * recent.samples();
        let is_well = recent.answers > 0.0
            && recent.timeouts <= tolerable
            && recent.latency() < baseline.tolerable();
        self.unwell_for = if is_well { 0.0 } else { self.unwell_for + span };
    }

    /// Moves the limit to suit a batch that was sent over `span`, and had answers.
    pub(super) fn adjust(&mut self, batch: &Cohort, span: f64, baseline: &Baseline) {
        let latency = batch.latency();
        self.is_proven |= latency < baseline.proof();
        let aim = if self.is_proven { baseline.target() } else { baseline.unqueued() };
        let fitting = batch.load() * (aim / latency).min(MOST_GROWTH);
        let wanted = if latency < aim { fitting.max(self.limit) } else { fitting.min(self.limit) };
        // With no queue to be seen, every refusal may be needless.
        let weight = if latency < baseline.unqueued() { 1.0 } else { (span / SMOOTHING).min(0.5) };
        self.limit += weight * (wanted - self.limit);
    }
}
