use std::time::Duration;

use tower_steady_core::ConfigError;

/// How long to wait between attempts. The default is full jitter from 100 ms, doubling up to 20 s.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Backoff {
    /// The longest first wait; for decorrelated jitter, the shortest wait.
    pub base: Duration,
    /// No wait is longer, unless the server asks for it.
    pub cap: Duration,
    /// How much the wait grows with each retry. Decorrelated jitter ignores it.
    pub multiplier: f64,
    /// How waits are spread, so that clients do not return together.
    pub jitter: Jitter,
}

/// How a [`Backoff`] spreads its waits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Jitter {
    /// Anywhere from zero to the grown wait.
    #[default]
    Full,
    /// Anywhere from the base to three times the previous wait.
    Decorrelated,
    /// From 80% to 120% of the grown wait, as gRPC does.
    Narrow,
}

impl Default for Backoff {
    fn default() -> Self {
        Self {
            base: Duration::from_millis(100),
            cap: Duration::from_secs(20),
            multiplier: 2.0,
            jitter: Jitter::Full,
        }
    }
}

impl Backoff {
    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        let Self { base, cap, multiplier, .. } = *self;
        ConfigError::check(!base.is_zero(), "backoff.base", "must be above zero")?;
        ConfigError::check(
            cap >= base,
            "backoff.cap",
            format_args!("({cap:?}) is below the base ({base:?})"),
        )?;
        let grows = multiplier.is_finite() && multiplier >= 1.0;
        ConfigError::check(
            grows,
            "backoff.multiplier",
            format_args!("must be at least 1, not {multiplier}"),
        )
    }

    /// The wait before retry number `retry`, counted from 1, for a `draw` from `0.0..1.0`.
    ///
    /// The range is capped before the draw, so waits stay spread at the cap.
    pub(crate) fn delay(&self, retry: u32, previous: Duration, draw: f64) -> Duration {
        let (base, cap) = (self.base.as_secs_f64(), self.cap.as_secs_f64());
        let grown = (base * self.multiplier.powf(f64::from(retry) - 1.0)).min(cap);
        let (low, high) = match self.jitter {
            Jitter::Full => (0.0, grown),
            Jitter::Decorrelated => (base, previous.as_secs_f64().max(base) * 3.0),
            Jitter::Narrow => (grown * 0.8, grown * 1.2),
        };
        let seconds = low + (high.min(cap) - low) * draw;
        Duration::try_from_secs_f64(seconds).unwrap_or(self.cap).min(self.cap)
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::SmallRng};

    use super::*;

    const JITTERS: [Jitter; 3] = [Jitter::Full, Jitter::Decorrelated, Jitter::Narrow];

    #[test]
    fn late_retries_wait_the_cap_without_overflow() {
        for cap in [Duration::from_secs(10), Duration::MAX] {
            let backoff = Backoff {
                base: Duration::from_secs(1 << 30).min(cap / 2),
                cap,
                ..Backoff::default()
            };
            for retry in [40, 64, 65, 1_100, u32::MAX] {
                assert_eq!(backoff.delay(retry, cap, 1.0), cap);
            }
        }
    }

    #[test]
    fn waits_stay_spread_at_the_cap() {
        let (cap, mut rng) = (Duration::from_millis(500), SmallRng::seed_from_u64(1));
        for jitter in [Jitter::Full, Jitter::Decorrelated] {
            let backoff = Backoff { cap, jitter, ..Backoff::default() };
            let mut waits: Vec<_> =
                (0..10_000).map(|_| backoff.delay(30, cap, rng.random())).collect();
            waits.sort();
            assert!(waits[9_999] <= cap && waits[9_900] < cap);
            assert!(waits[9_999] - waits[0] > cap / 2);
        }
    }

    #[test]
    fn any_valid_backoff_stays_under_its_cap_and_never_shrinks() {
        let mut rng = SmallRng::seed_from_u64(2);
        for case in 0..30_000 {
            let base =
                Duration::from_nanos((rng.random::<u64>() >> rng.random_range(0..64)).max(1));
            let cap = base.saturating_mul(rng.random_range(1..1_000_000));
            let backoff = Backoff {
                base,
                cap,
                multiplier: rng.random_range(1.0..10.0),
                jitter: JITTERS[case % 3],
            };
            assert_eq!(backoff.check(), Ok(()));
            let (retry, draw) = (rng.random_range(1..200), rng.random());
            let (wait, next) =
                (backoff.delay(retry, base, draw), backoff.delay(retry + 1, cap, draw));
            assert!(wait <= next && next <= cap, "{backoff:?} at retry {retry}");
        }
    }

    #[test]
    fn each_jitter_draws_from_its_stated_range() {
        let ranges = JITTERS.map(|jitter| {
            let backoff = Backoff { base: Duration::from_secs(1), jitter, ..Backoff::default() };
            [0.0, 1.0].map(|draw| backoff.delay(3, Duration::from_secs(2), draw).as_millis())
        });
        assert_eq!(ranges, [[0, 4_000], [1_000, 6_000], [3_200, 4_800]]);
    }
}
