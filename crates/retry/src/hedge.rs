use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tower_steady_core::{ConfigError, Safety};
use tower_steady_internal::lock;

/// When to send another copy of a read that has not answered. The first answer wins and the
/// others are cancelled. Each copy is an attempt, charged to the budget like a retry.
#[derive(Clone, Debug)]
pub struct Hedge {
    trigger: Trigger,
    repeatable_writes: bool,
}

#[derive(Clone, Debug)]
enum Trigger {
    Delay(Duration),
    Percentile(f64, Arc<Latencies>),
}

const SAMPLES: usize = 2_000;
const REFRESH_EVERY: usize = 100;

#[derive(Debug, Default)]
struct Latencies {
    /// The latest latencies in nanoseconds, and how many there have been in all.
    ring: Mutex<(Vec<u64>, usize)>,
    /// The latency after which to hedge, in nanoseconds plus one. It is zero until there are enough
    /// samples.
    threshold: AtomicU64,
}

impl Hedge {
    /// After a fixed `delay`.
    pub fn after(delay: Duration) -> Self {
        Self { trigger: Trigger::Delay(delay), repeatable_writes: false }
    }

    /// Once a read is slower than `percentile` (such as 95.0) of the last 2,000. Nothing is
    /// hedged until 100 have answered.
    pub fn at_percentile(percentile: f64) -> Self {
        Self { trigger: Trigger::Percentile(percentile, Arc::default()), repeatable_writes: false }
    }

    /// Also hedges writes that are safe to repeat and have a key that the dependency honours.
    ///
    /// An unkeyed write is never hedged, since its slower copy could arrive after a later call.
    pub fn including_repeatable_writes(self) -> Self {
        Self { repeatable_writes: true, ..self }
    }

    pub(crate) fn covers(&self, safety: Safety) -> bool {
        safety == Safety::Read || self.repeatable_writes && safety == Safety::Repeatable
    }

    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        let Trigger::Percentile(percentile, _) = self.trigger else { return Ok(()) };
        let problem = format_args!("must be a percentile from 50 to below 100, not {percentile}");
        ConfigError::check((50.0..100.0).contains(&percentile), "hedge", problem)
    }

    pub(crate) fn delay(&self) -> Option<Duration> {
        match &self.trigger {
            Trigger::Delay(delay) => Some(*delay),
            Trigger::Percentile(_, latencies) => {
                latencies.threshold.load(Relaxed).checked_sub(1).map(Duration::from_nanos)
            }
        }
    }

    pub(crate) fn observe(&self, latency: Duration) {
        let Trigger::Percentile(percentile, latencies) = &self.trigger else { return };
        let latency = u64::try_from(latency.as_nanos()).unwrap_or(u64::MAX);
        let (ring, seen) = &mut *lock(&latencies.ring);
        match ring.get_mut(*seen % SAMPLES) {
            Some(oldest) => *oldest = latency,
            None => ring.push(latency),
        }
        *seen = seen.wrapping_add(1);
        if seen.is_multiple_of(REFRESH_EVERY) {
            let rank = ((ring.len() - 1) as f64 * percentile / 100.0).ceil() as usize;
            let threshold = *ring.clone().select_nth_unstable(rank.min(ring.len() - 1)).1;
            latencies.threshold.store(threshold.saturating_add(1), Relaxed);
        }
    }
}
