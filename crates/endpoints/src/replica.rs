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
/// The longest pause between probes of an endpoint that refuses connections. It is short, since a
/// refused probe harms no call.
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
    /// The moving share of its answers that were refusals, such as a 404.
    refusals: f64,
    /// The attempts that the endpoint would still have in flight, if its quick refusals had taken
    /// the usual time. They count as load, so that refusing quickly wins it no calls.
    spared: f64,
    /// When its latest attempt ended.
    pub(crate) measured_at: Timestamp,
    pub(crate) answered_at: Timestamp,
    /// Failures in a row, and when the first of them ended.
    pub(crate) failures: u32,
    pub(crate) failing_since: Timestamp,
    /// While it is ejected, when its next probe is due.
    pub(crate) probe_at: Option<Timestamp>,
    /// Whether its latest failure was a connection that could not be made, or a throttled reply.
    pub(crate) was_refused: bool,
    pub(crate) was_throttled: bool,
    pause: Duration,
    returned_at: Timestamp,
}

impl Replica {
    pub(crate) fn new(endpoint: Endpoint, latency: f64, now: Timestamp) -> Self {
        Self {
            endpoint,
            in_flight: 0,
            latency,
            refusals: 0.0,
            spared: 0.0,
            measured_at: now,
            answered_at: Timestamp::default(),
            failures: 0,
            failing_since: Timestamp::default(),
            probe_at: None,
            was_refused: false,
            was_throttled: false,
            pause: Duration::ZERO,
            returned_at: Timestamp::default(),
        }
    }

    /// How long a new attempt can expect to take, in no fixed unit. Until it has answered, it is
    /// taken to have the `usual` latency.
    pub(crate) fn cost(&self, now: Timestamp, usual: f64) -> f64 {
        let latency = if self.latency == 0.0 { usual } else { self.latency };
        let faded = latency / (1.0 + (now - self.measured_at).as_secs_f64() / FADE_SECONDS);
        // Failing or refusing fast keeps an endpoint's load low, which must not win it more calls.
        let load = f64::from(self.in_flight + 1) + self.spared_at(now, usual);
        (faded + 1e-6) * load * (f64::from(self.failures.min(3) + 1) + self.refusals)
    }

    fn spared_at(&self, now: Timestamp, usual: f64) -> f64 {
        if self.spared == 0.0 {
            return 0.0;
        }
        self.spared * (-(now - self.measured_at).as_secs_f64() / usual).exp()
    }

    /// Records an answer, and returns the latency that it counts as. A refusal does no work, so it
    /// never counts as quicker than the `usual` success.
    pub(crate) fn answered(
        &mut self,
        latency: f64,
        is_refusal: bool,
        usual: f64,
        now: Timestamp,
    ) -> f64 {
        let counted = if is_refusal { latency.max(usual) } else { latency };
        self.measure(counted, usual, now);
        if counted > latency {
            self.spared += 1.0 - latency / counted;
        }
        self.refusals += SMOOTHING * (f64::from(is_refusal) - self.refusals);
        self.answered_at = now;
        counted
    }

    /// Whether it has not failed lately.
    pub(crate) fn is_promising(&self, now: Timestamp) -> bool {
        self.failures == 0 || now - self.measured_at >= RAMP
    }

    /// The part of its full share of calls that the endpoint gets, from 0.1 to 1.
    pub(crate) fn weight(&self, now: Timestamp) -> f64 {
        (now - self.returned_at).div_duration_f64(RAMP).clamp(0.1, 1.0)
    }

    pub(crate) fn measure(&mut self, latency: f64, usual: f64, now: Timestamp) {
        self.spared = self.spared_at(now, usual);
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
