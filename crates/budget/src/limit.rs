//! The adaptive limit on attempts in flight. Pure: the time is an argument.
//!
//! A queue, unlike an outage, a pause or a hung route, makes answers slower before they stop, and
//! quicker again when it is sent less. So the limit engages only after answers have slowed, and
//! stays only while it changes their latency. It cannot tell routes apart, so it does not engage
//! for trouble that one route could explain.
//!
//! [`cohorts`] groups attempts by when they were sent. Each finished group is compared with the
//! [`baseline`], the dependency's usual answers. [`symptoms`] decides when the limit engages, and
//! [`control`] steers it and decides when it lifts.
//!
//! Latencies and spans of time are in deadlines: 0.5 is half of the time that a call has.

mod baseline;
mod cohorts;
mod control;
mod symptoms;

use std::time::Duration;

use tower_steady_core::{Stop, budget::AttemptEnd};
use tower_steady_internal::Timestamp;

pub(crate) use self::cohorts::CohortId;
use self::{
    baseline::Baseline,
    cohorts::{Cohort, Cohorts, Sample},
    control::Control,
    symptoms::Symptoms,
};

/// Following attempts takes a lock. So the limit stops following a client that has this many
/// answers in one deadline, unless one was noticeable within [`WATCH_FOR`].
const BUSY: u32 = 1_000;
/// An attempt is noticeable if it takes more than its deadline divided by this.
const NOTICEABLE: u32 = 32;
/// How long attempts are followed after a noticeable one.
const WATCH_FOR: f64 = 12.0;
/// For this long after a refusal, slow answers are enough to bring back a limit that has lifted.
const REMEMBER_FOR: f64 = 8.0;
/// Cohorts are judged together until they hold this many attempts, or span a deadline.
const BATCH: f64 = 8.0;
/// The share of the traffic that must be stuck for a limit to engage.
const MOSTLY: f64 = 0.85;
/// The share of the limit that retries may fill, so that they are refused before first attempts.
const FOR_RETRIES: f64 = 0.75;

#[derive(Debug)]
pub(crate) struct AttemptLimit {
    /// `None` while attempts are not being followed.
    watch: Option<Observations>,
    first_sample_at: Option<Timestamp>,
}

/// What is known while attempts are being followed.
#[derive(Debug, Default)]
struct Observations {
    /// The time that a call has in all, as the latest noticeable attempt showed. Zero before any
    /// sample.
    deadline: Duration,
    noticed_at: Timestamp,
    /// Samples since this moment, which is at most a deadline ago.
    recent: (u32, Timestamp),
    cohorts: Cohorts,
    /// Cohorts that are over, but too small to judge yet.
    batch: Option<Cohort>,
    baseline: Baseline,
    symptoms: Symptoms,
    /// `None` unless the limit is engaged.
    control: Option<Control>,
    /// When a call was last refused, or the limit engaged, if that was recent.
    refused_at: Option<Timestamp>,
}

impl Default for AttemptLimit {
    fn default() -> Self {
        Self { watch: Some(Observations::default()), first_sample_at: None }
    }
}

impl AttemptLimit {
    pub(crate) fn current(&self) -> Option<u32> {
        self.watch.as_ref()?.current().map(|limit| limit as u32)
    }

    /// Whether the limit must be told of every attempt. Otherwise it needs only the noticeable
    /// ones.
    pub(crate) fn is_watching(&self) -> bool {
        self.watch.is_some()
    }

    /// The latency above which an attempt is noticeable, for a call that has `call_time`.
    #[inline]
    pub(crate) fn noticeable(call_time: Duration) -> Duration {
        call_time / NOTICEABLE
    }

    /// Forgets every attempt, and follows none until one is noticeable.
    pub(crate) fn stop_watching(&mut self) {
        self.watch = None;
    }

    /// Judges the attempts that are over. Comes before every other step.
    pub(crate) fn catch_up(&mut self, now: Timestamp) {
        if let Some(watch) = self.watch.as_mut().filter(|it| !it.deadline.is_zero()) {
            watch.catch_up(now);
        }
    }

    /// Admits an attempt, and names its cohort if attempts are being followed.
    pub(crate) fn admit(
        &mut self,
        now: Timestamp,
        is_retry: bool,
    ) -> Result<Option<CohortId>, Stop> {
        let Some(watch) = &mut self.watch else { return Ok(None) };
        let limit = watch.current().unwrap_or(f64::INFINITY);
        let room = if is_retry { limit * FOR_RETRIES } else { limit };
        if watch.cohorts.in_flight() + 1.0 > room {
            watch.refused_at = Some(now);
            return Err(Stop::AtLimit);
        }
        Ok(Some(watch.cohorts.join(now, watch.deadline)))
    }

    /// Takes back the place of an attempt that was admitted, and then not sent.
    pub(crate) fn cancel(&mut self, id: Option<CohortId>) {
        if let Some((watch, id)) = self.watch.as_mut().zip(id) {
            watch.cohorts.leave(id, None, watch.baseline.target());
        }
    }

    pub(crate) fn attempt_ended(&mut self, now: Timestamp, id: Option<CohortId>, end: &AttemptEnd) {
        // Cohorts are measured in deadlines, so calls that have none cannot be followed.
        if end.call_time.is_none() {
            self.watch.take_if(|watch| watch.deadline.is_zero());
        }
        let sample = Sample::of(now, end);
        if let Some(sample) = sample {
            self.start_or_stop_watching(now, sample);
        }
        if let Some((watch, id)) = self.watch.as_mut().zip(id) {
            watch.cohorts.leave(id, sample, watch.baseline.target());
        }
    }

    fn start_or_stop_watching(&mut self, now: Timestamp, sample: Sample) {
        let first_sample_at = *self.first_sample_at.get_or_insert(now);
        if sample.took > Self::noticeable(sample.call_time) {
            let watch = self.watch.get_or_insert_with(|| {
                // The dependency counts as quick only if slow answers had time to arrive and none
                // did.
                let was_quick = now - first_sample_at > sample.call_time;
                let baseline = if was_quick { Baseline::quick() } else { Baseline::default() };
                Observations { baseline, ..Observations::default() }
            });
            (watch.deadline, watch.noticed_at) = (sample.call_time, now);
        } else if let Some(watch) = &mut self.watch {
            if watch.deadline.is_zero() {
                watch.deadline = sample.call_time;
            }
            let (count, since) = watch.recent;
            watch.recent =
                if watch.since(since, now) < 1.0 { (count + 1, since) } else { (1, now) };
            if count >= BUSY && watch.since(watch.noticed_at, now) > WATCH_FOR {
                self.stop_watching();
            }
        }
    }
}

impl Observations {
    fn current(&self) -> Option<f64> {
        let overflowing = self.symptoms.may_overflow(&self.baseline);
        self.control.as_ref().map(|control| control.limit(overflowing))
    }

    /// The time from `then` to `now`, in deadlines.
    fn since(&self, then: Timestamp, now: Timestamp) -> f64 {
        (now - then).div_duration_f64(self.deadline)
    }

    fn catch_up(&mut self, now: Timestamp) {
        while let Some(cohort) = self.cohorts.pop_ended(now, self.deadline) {
            self.judge_cohort(now, &cohort);
        }
        self.refused_at = self.refused_at.filter(|&at| self.since(at, now) <= REMEMBER_FOR);
        let calm_for = self.since(self.symptoms.queue_seen_at, now);
        self.control.take_if(|it| self.refused_at.is_none() || calm_for > it.lifts_after());
    }

    fn judge_cohort(&mut self, now: Timestamp, cohort: &Cohort) {
        self.symptoms.add_cohort(cohort, &self.baseline);
        if self.control.is_none()
            && let Some(throughput) = self.symptoms.overflow(cohort, &self.baseline, self.deadline)
            && self.is_mostly_stuck()
        {
            return self.engage(now, throughput);
        }
        let mut batch = self.batch.take().unwrap_or_else(|| Cohort::empty(cohort.opened));
        batch.merge(cohort);
        let span = self.since(batch.opened, batch.closed);
        if batch.samples() >= BATCH || span >= 1.0 {
            self.judge_batch(now, &batch, span);
            if self.control.as_ref().is_some_and(Control::is_useless) {
                self.start_afresh();
            }
            batch = Cohort::empty(cohort.closed);
        }
        self.batch = Some(batch);
    }

    fn judge_batch(&mut self, now: Timestamp, batch: &Cohort, span: f64) {
        let is_climbing = self.symptoms.add_batch(batch, span);
        if let Some(control) = &mut self.control {
            control.observe(batch, span, &self.baseline);
        }
        if batch.answers == 0.0 || self.symptoms.may_overflow(&self.baseline) {
            return;
        }
        let (was_limited, throughput) = (self.refused_at.is_some(), batch.throughput());
        if let Some(control) = &mut self.control {
            control.adjust(batch, span, &self.baseline);
        } else if batch.latency() > self.baseline.target() {
            // More in flight than is served in a deadline: the newest attempts will time out.
            let will_overflow = is_climbing && self.cohorts.in_flight() > throughput;
            if was_limited || will_overflow && self.is_mostly_stuck() {
                self.engage(now, throughput);
            }
        }
        if self.refused_at.is_some() {
            self.baseline.learn_if_quicker(batch, span);
        } else {
            self.baseline.learn(batch, span);
        }
    }

    /// Whether nearly all of the latest attempts are still in flight, or as many as the dependency
    /// usually gets in a deadline. Fewer may all belong to one hung route, and a limit would refuse
    /// the healthy routes too.
    fn is_mostly_stuck(&self) -> bool {
        let in_flight = self.cohorts.in_flight();
        let latest = in_flight + self.cohorts.answered_ahead();
        in_flight >= MOSTLY * latest.min(self.baseline.traffic())
    }

    /// Lifts a limit that does not help. The dependency has no queue, so the way that it answers now
    /// is learned as its usual way.
    fn start_afresh(&mut self) {
        (self.control, self.refused_at) = (None, None);
        (self.baseline, self.symptoms) = Default::default();
    }

    /// Starts from the `throughput` that the dependency was seen to have, in attempts a deadline.
    fn engage(&mut self, now: Timestamp, throughput: f64) {
        let is_relapse = self.refused_at.replace(now).is_some();
        self.control = Some(Control::new(throughput * self.baseline.target(), is_relapse));
        self.symptoms.queue_seen_at = now;
    }
}
