//! What attempts have shown of one endpoint. Pure: the time is an argument.

use std::time::Duration;

use tower_steady_internal::Timestamp;

use crate::endpoint::Endpoint;

/// The share of an average that each new latency replaces.
const SMOOTHING: f64 = 0.1;
/// An unused endpoint's latency fades over this time, so that a slow spell is not held against it
/// for ever.
const FADE_SECONDS: f64 = 5.0;
const FIRST_PROBE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A probe that is refused harms no call, so those stay more frequent.
const LONGEST_PAUSE_IF_REFUSED: Duration = Duration::from_secs(2);
/// An endpoint that comes back gets its full share after this long. If it is ejected again
/// sooner, its probes carry on from their last pause.
const RAMP: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(crate) struct Replica {
    pub(crate) endpoint: Endpoint,
    pub(crate) in_flight: u32,
    /// A moving average, in seconds.
    pub(crate) latency: f64,
    /// When its latest attempt ended.
    pub(crate) measured_at: Timestamp,
    pub(crate) answered_at: Timestamp,
    /// Failures in a row, and when the first of them ended.
    pub(crate) failures: u32,
    pub(crate) failing_since: Timestamp,
    /// While it is ejected, when its next probe is due.
    pub(crate) probe_at: Option<Timestamp>,
    pub(crate) was_refused: bool,
    pause: Duration,
    returned_at: Timestamp,
}

impl Replica {
    pub(crate) fn new(endpoint: Endpoint, latency: f64, now: Timestamp) -> Self {
        Self {
            endpoint,
            in_flight: 0,
            latency,
            measured_at: now,
            answered_at: Timestamp::default(),
            failures: 0,
            failing_since: now,
            probe_at: None,
            was_refused: false,
            pause: Duration::ZERO,
            returned_at: Timestamp::default(),
        }
    }

    /// How long a new attempt can expect to take, in no fixed unit. Until it has answered, it is
    /// taken to have the `usual` latency.
    pub(crate) fn cost(&self, now: Timestamp, usual: f64) -> f64 {
        let latency = if self.latency == 0.0 { usual } else { self.latency };
        let faded = latency / (1.0 + (now - self.measured_at).as_secs_f64() / FADE_SECONDS);
        // Failing fast keeps an endpoint's load low, which must not win it more calls.
        (faded + 1e-6) * f64::from(self.in_flight + 1) * f64::from(self.failures.min(3) + 1)
    }

    /// The part of its full share that it gets, from 0.1 to 1.
    pub(crate) fn weight(&self, now: Timestamp) -> f64 {
        (now - self.returned_at).div_duration_f64(RAMP).clamp(0.1, 1.0)
    }

    pub(crate) fn measure(&mut self, latency: f64, now: Timestamp) {
        self.latency = average(self.latency, latency);
        self.measured_at = now;
    }

    /// Sets the next probe, after a longer pause than the last.
    pub(crate) fn postpone_probe(&mut self, now: Timestamp) -> Timestamp {
        if self.probe_at.is_none() && now - self.returned_at >= RAMP {
            self.pause = Duration::ZERO;
        }
        let longest = if self.was_refused { LONGEST_PAUSE_IF_REFUSED } else { LONGEST_PAUSE };
        self.pause = (self.pause * 2).clamp(FIRST_PROBE, longest);
        *self.probe_at.insert(now + self.pause)
    }

    pub(crate) fn reinstate(&mut self, latency: f64, now: Timestamp) {
        (self.probe_at, self.returned_at, self.latency) = (None, now, latency);
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        self.endpoint.unlist();
    }
}

/// Adds `latency` to a moving average, which is zero until there has been one.
pub(crate) fn average(old: f64, latency: f64) -> f64 {
    if old == 0.0 { latency } else { old + SMOOTHING * (latency - old) }
}
