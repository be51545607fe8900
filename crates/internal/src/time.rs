//! Instants and deadlines.

use std::{
    num::NonZero,
    ops::{Add, Sub},
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::Instant;

/// The longest wait, which stands for any that is longer: thirty years, in seconds.
const FOREVER: u64 = 30 * 365 * 86_400;

/// Timestamps count from this instant. It maps to the middle of their range, since a paused clock
/// can be behind it.
static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
const AT_EPOCH: u64 = 1 << 62;

/// `from + wait`, where a wait too long to represent is thirty years.
#[inline]
pub fn later(from: Instant, wait: Duration) -> Instant {
    from + Duration::from_nanos(nanos(wait))
}

/// The part of a dedupe `window` in which a key may be sent again. The last twentieth is left for
/// the request to arrive while the dependency still remembers the key.
pub fn usable_window(window: Duration) -> Duration {
    window - window / 20
}

#[inline]
fn nanos(duration: Duration) -> u64 {
    nanos_within(duration, FOREVER)
}

#[inline]
fn nanos_within(duration: Duration, seconds: u64) -> u64 {
    duration.as_secs().min(seconds) * 1_000_000_000 + u64::from(duration.subsec_nanos())
}

/// An instant of tokio's clock in one word, whose arithmetic is inlined and never panics.
///
/// A call holds several, and adds and compares them on every poll.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(NonZero<u64>);

impl Timestamp {
    /// The present.
    #[inline]
    pub fn now() -> Self {
        Instant::now().into()
    }

    /// The earlier of two times, either of which may be absent.
    #[inline]
    pub fn sooner(a: Option<Self>, b: Option<Self>) -> Option<Self> {
        match (a, b) {
            (Some(a), Some(b)) => Some(a.min(b)),
            _ => a.or(b),
        }
    }

    #[inline]
    pub(crate) fn ticks(self) -> u64 {
        self.0.get()
    }

    #[inline]
    fn from_ticks(ticks: u64) -> Self {
        Self(NonZero::new(ticks).unwrap_or(NonZero::<u64>::MIN))
    }
}

/// The distant past.
impl Default for Timestamp {
    fn default() -> Self {
        Self::from_ticks(0)
    }
}

impl From<Instant> for Timestamp {
    #[inline]
    fn from(instant: Instant) -> Self {
        let epoch = *EPOCH;
        Self::from_ticks(match instant.into_std().checked_duration_since(epoch.into_std()) {
            Some(since) => AT_EPOCH + nanos_within(since, 4 * FOREVER),
            None => AT_EPOCH - nanos(epoch - instant),
        })
    }
}

impl From<Timestamp> for Instant {
    fn from(timestamp: Timestamp) -> Self {
        let span = Duration::from_nanos(timestamp.ticks().abs_diff(AT_EPOCH));
        if timestamp.ticks() >= AT_EPOCH {
            *EPOCH + span
        } else {
            EPOCH.checked_sub(span).unwrap_or(*EPOCH)
        }
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    #[inline]
    fn add(self, wait: Duration) -> Self {
        Self(self.0.saturating_add(nanos(wait)))
    }
}

impl Sub<Duration> for Timestamp {
    type Output = Self;

    #[inline]
    fn sub(self, wait: Duration) -> Self {
        Self::from_ticks(self.ticks().saturating_sub(nanos(wait)))
    }
}

/// Zero if `earlier` is in fact later.
impl Sub for Timestamp {
    type Output = Duration;

    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.ticks().saturating_sub(earlier.ticks()))
    }
}

/// When a call must be over.
#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    /// The moment itself.
    pub at: Timestamp,
    /// The time that the deadline allowed when it was set.
    limit_nanos: u64,
    kind: DeadlineKind,
}

/// Whose limit a [`Deadline`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeadlineKind {
    /// The dependency's own deadline. Running out of it counts against the dependency's health.
    Dependency,
    /// A caller's deadline, which may be too short even for a healthy dependency.
    Caller,
    /// The dependency's limit on silence. It moves on while a body flows, and binds no other call.
    Idle,
}

impl Deadline {
    /// The deadline `limit` after `start`.
    #[inline]
    pub fn new(kind: DeadlineKind, start: Timestamp, limit: Duration) -> Self {
        Self { at: start + limit, limit_nanos: nanos(limit), kind }
    }

    /// Whose limit it is.
    #[inline]
    pub fn kind(self) -> DeadlineKind {
        self.kind
    }

    /// The same deadline, as the calls inside its call see it.
    #[inline]
    pub fn for_children(self) -> Self {
        Self { kind: DeadlineKind::Caller, ..self }
    }

    /// How long it was when it was set.
    #[inline]
    pub fn limit(self) -> Duration {
        Duration::from_nanos(self.limit_nanos)
    }

    /// Whether it is a limit on silence.
    #[inline]
    pub fn is_idle(self) -> bool {
        self.kind() == DeadlineKind::Idle
    }

    /// Whichever of the two ends first.
    #[inline]
    pub fn soonest(self, other: Option<Self>) -> Self {
        other.filter(|other| other.at < self.at).unwrap_or(self)
    }

    /// Moves an idle limit on past the last progress of the request's body.
    pub fn follow(&mut self, upload: Option<&Activity>) {
        if let Some(Activity(ticks)) = upload.filter(|_| self.is_idle()) {
            self.at = self.at.max(Timestamp::from_ticks(ticks.load(Relaxed)) + self.limit());
        }
    }

    /// The error for it, if it had passed by `now`.
    #[inline]
    pub fn passed(&mut self, now: Timestamp, upload: Option<&Activity>) -> Option<TimedOut> {
        if now >= self.at {
            self.follow(upload);
        }
        (now >= self.at).then(|| self.timed_out())
    }

    /// Starts it again from `now`.
    pub fn restart(&mut self, now: Timestamp) {
        self.at = now + self.limit();
    }

    /// The error for having passed it.
    pub fn timed_out(self) -> TimedOut {
        if self.is_idle() { TimedOut::Idle(self.limit()) } else { TimedOut::Deadline(self.limit()) }
    }
}

/// The cause of an error when time ran out, with the limit that was passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TimedOut {
    /// The call's deadline.
    #[error("the deadline of {0:?} passed")]
    Deadline(Duration),
    /// The limit on silence.
    #[error("nothing was sent or received for {0:?}")]
    Idle(Duration),
    /// One attempt's timeout.
    #[error("the attempt timed out after {0:?}")]
    Attempt(Duration),
}

/// When a request's body last moved.
#[derive(Clone, Debug, Default)]
pub struct Activity(Arc<AtomicU64>);

impl Activity {
    /// Notes that it just did.
    pub fn touch(&self) {
        self.set(Timestamp::now());
    }

    /// Takes it to move until `moment`, for a transport that does not show its progress.
    pub fn set(&self, moment: Timestamp) {
        self.0.store(moment.ticks(), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn instants_on_both_sides_of_the_epoch_convert_exactly() {
        let span = Duration::new(3, 7);
        for instant in [*EPOCH - span, *EPOCH, *EPOCH + span, later(*EPOCH, Duration::MAX)] {
            assert_eq!(Instant::from(Timestamp::from(instant)), instant);
            assert_eq!(Timestamp::from(instant + span) - Timestamp::from(instant), span);
        }
    }
}
