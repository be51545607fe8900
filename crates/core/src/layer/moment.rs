use std::{
    num::NonZero,
    ops::{Add, Sub},
    sync::LazyLock,
    time::Duration,
};

use tokio::time::Instant;

/// The longest wait, which stands for any that is longer: thirty years, in seconds.
const FOREVER: u64 = 30 * 365 * 86_400;

/// Any instant will do. It lies mid-range, since a paused clock can be behind it.
static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
const AT_EPOCH: u64 = 1 << 62;

/// `from + wait`, where a wait too long to represent is thirty years.
#[inline]
pub fn later(from: Instant, wait: Duration) -> Instant {
    from + Duration::from_nanos(nanos(wait))
}

#[inline]
pub(super) fn nanos(duration: Duration) -> u64 {
    nanos_within(duration, FOREVER)
}

#[inline]
fn nanos_within(duration: Duration, seconds: u64) -> u64 {
    duration.as_secs().min(seconds) * 1_000_000_000 + u64::from(duration.subsec_nanos())
}

/// An instant of tokio's clock in one word, whose arithmetic is inlined and never panics.
///
/// A call holds several. As `Instant`s, copying them was a fifth of the stack's cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(NonZero<u64>);

impl Moment {
    /// The present.
    #[inline]
    pub fn now() -> Self {
        Instant::now().into()
    }

    #[inline]
    pub(super) fn ticks(self) -> u64 {
        self.0.get()
    }

    #[inline]
    fn from_ticks(ticks: u64) -> Self {
        Self(NonZero::new(ticks).unwrap_or(NonZero::<u64>::MIN))
    }
}

/// The distant past.
impl Default for Moment {
    fn default() -> Self {
        Self::from_ticks(0)
    }
}

impl From<Instant> for Moment {
    #[inline]
    fn from(instant: Instant) -> Self {
        let epoch = *EPOCH;
        Self::from_ticks(match instant.into_std().checked_duration_since(epoch.into_std()) {
            Some(since) => AT_EPOCH + nanos_within(since, 4 * FOREVER),
            None => AT_EPOCH - nanos(epoch - instant),
        })
    }
}

impl From<Moment> for Instant {
    fn from(moment: Moment) -> Self {
        let span = Duration::from_nanos(moment.ticks().abs_diff(AT_EPOCH));
        if moment.ticks() >= AT_EPOCH {
            *EPOCH + span
        } else {
            EPOCH.checked_sub(span).unwrap_or(*EPOCH)
        }
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    #[inline]
    fn add(self, wait: Duration) -> Self {
        Self(self.0.saturating_add(nanos(wait)))
    }
}

impl Sub<Duration> for Moment {
    type Output = Self;

    #[inline]
    fn sub(self, wait: Duration) -> Self {
        Self::from_ticks(self.ticks().saturating_sub(nanos(wait)))
    }
}

/// Zero if `earlier` is in fact later.
impl Sub for Moment {
    type Output = Duration;

    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.ticks().saturating_sub(earlier.ticks()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn instants_on_both_sides_of_the_epoch_convert_exactly() {
        let span = Duration::new(3, 7);
        for instant in [*EPOCH - span, *EPOCH, *EPOCH + span, later(*EPOCH, Duration::MAX)] {
            assert_eq!(Instant::from(Moment::from(instant)), instant);
            assert_eq!(Moment::from(instant + span) - Moment::from(instant), span);
        }
    }
}
