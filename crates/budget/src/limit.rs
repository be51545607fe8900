//! The adaptive limit on attempts in flight. Pure: the time is an argument.
//!
//! There is none until timeouts show a standing queue. It then follows latency, to keep that queue
//! between a quarter and a half of the time that calls can spare.

use std::time::Duration;

use tower_steady_internal::Timestamp;

/// Timeouts in a row, none of them overtaken, that show a standing queue.
const TIMEOUTS_TO_ENGAGE: u32 = 8;
const LOWEST: f64 = 2.0;
/// The share of the limit that retries may fill, so that they are refused before first attempts.
const FOR_RETRIES: f64 = 0.75;
/// One call in this many goes despite the limit. Attempts that hang would otherwise hide a recovery
/// until their deadline.
const REFUSALS_PER_PROBE: u32 = 100;

#[derive(Debug, Default)]
pub(crate) struct Limit {
    engaged: Option<Engaged>,
    /// Attempts that were admitted under the limit, and have not ended.
    in_flight: u32,
    timeouts_in_a_row: u32,
}

#[derive(Debug)]
struct Engaged {
    limit: f64,
    /// Attempts sent before this reflect an older limit.
    cut_at: Timestamp,
    refused_at: Timestamp,
    refusals: u32,
    call_time: Duration,
    /// The quickest reply so far, which is taken for the dependency's time with no queue.
    quickest: Duration,
}

/// An attempt that was answered or timed out.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sample {
    pub(crate) sent_at: Timestamp,
    pub(crate) call_time: Duration,
    /// Whether an attempt that was sent later has been answered.
    pub(crate) overtaken: bool,
}

impl Limit {
    pub(crate) fn current(&self) -> Option<u32> {
        self.engaged.as_ref().map(|engaged| engaged.limit as u32)
    }

    /// Lifts the limit once it has refused nothing for twice a call's time, or is switched off.
    pub(crate) fn lift_if_unused(&mut self, now: Timestamp, enabled: bool) {
        self.engaged
            .take_if(|it| !enabled || now - it.refused_at >= it.call_time.saturating_mul(2));
    }

    /// Whether an attempt may go, and if so whether it counts against the limit.
    pub(crate) fn admit(&mut self, now: Timestamp, is_retry: bool) -> Option<bool> {
        let Some(engaged) = &mut self.engaged else { return Some(false) };
        let room = if is_retry { engaged.limit * FOR_RETRIES } else { engaged.limit };
        if f64::from(self.in_flight + 1) > room {
            engaged.refused_at = now;
            engaged.refusals += u32::from(!is_retry);
            if engaged.refusals < REFUSALS_PER_PROBE {
                return None;
            }
            engaged.refusals = 0;
        }
        self.in_flight += 1;
        Some(true)
    }

    /// Frees the place of an attempt that counted against the limit.
    pub(crate) fn release(&mut self) {
        self.in_flight -= 1;
    }

    /// Hears of an answer, at no known latency.
    pub(crate) fn answered(&mut self) {
        self.timeouts_in_a_row = 0;
    }

    pub(crate) fn replied(&mut self, now: Timestamp, sample: Sample) {
        let Some(engaged) = self.engaged.as_mut().filter(|it| sample.sent_at >= it.cut_at) else {
            return;
        };
        let latency = now - sample.sent_at;
        engaged.quickest = engaged.quickest.min(latency);
        let spare = sample.call_time.saturating_sub(engaged.quickest);
        let queued = latency - engaged.quickest;
        if queued > spare / 2 {
            if !sample.overtaken {
                engaged.cut(now, 0.8);
            }
        } else if f64::from(self.in_flight) >= engaged.limit / 2.0 {
            engaged.limit += if queued <= spare / 4 { 0.5 } else { engaged.limit.recip() };
        }
    }

    pub(crate) fn timed_out(&mut self, now: Timestamp, sample: Sample) {
        let Sample { sent_at, call_time, overtaken } = sample;
        if overtaken {
            return self.answered();
        }
        self.timeouts_in_a_row = self.timeouts_in_a_row.saturating_add(1);
        match &mut self.engaged {
            Some(engaged) if sent_at >= engaged.cut_at => engaged.cut(now, 0.5),
            None if self.timeouts_in_a_row >= TIMEOUTS_TO_ENGAGE => {
                self.timeouts_in_a_row = 0;
                let (cut_at, refused_at, quickest) = (now, now, Duration::MAX);
                self.engaged = Some(Engaged {
                    limit: LOWEST,
                    cut_at,
                    refused_at,
                    refusals: 0,
                    call_time,
                    quickest,
                });
            }
            _ => {}
        }
    }
}

impl Engaged {
    fn cut(&mut self, now: Timestamp, factor: f64) {
        (self.limit, self.cut_at) = ((self.limit * factor).max(LOWEST), now);
    }
}
