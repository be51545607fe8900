//! A rate that a dependency has declared, and the turns that calls take to keep to it.

mod call;
mod pacer;
mod queue;
mod replies;
#[cfg(test)]
mod tests;

use std::{
    fmt::Display,
    hash::{DefaultHasher, Hash, Hasher},
    mem,
    sync::{Arc, Mutex},
    task::Waker,
    time::Duration,
};

use tower_steady_core::ConfigError;
use tower_steady_internal::{Timestamp, lock};

pub(crate) use self::{
    call::PacedCall,
    pacer::{Turn, WaitLimit},
};
use self::{pacer::Pacer, queue::Rate};

/// Attempts are spaced this much wider than declared. The network bunches requests, and a server
/// that counts them in a window would otherwise see one too many.
const MARGIN: f64 = 1.03;
const LONGEST_PERIOD: Duration = Duration::from_secs(31 * 86_400);

/// The rate of attempts that a dependency allows. Clones are handles to the same limit, so give
/// one to every client that shares the quota.
///
/// - Attempts are spaced evenly, at 97% of the rate. A call waits its turn if that leaves time for
///   an answer. Otherwise it ends at once, as `NotSent` with `Stop::RateLimited`.
/// - A retry joins the back of the queue, and a hedge takes only a turn that is free at once.
/// - A throttled reply that names a wait, or any reply that says its quota is spent, pauses every
///   call that shares the limit, for up to an hour.
/// - Calls with different [keys](RateLimitKey) each have the whole rate, and their own pauses.
///
/// At most 100,000 keys are in use at once, and at most 100,000 calls wait under each. Calls beyond
/// either are refused. A key is no longer in use once it has no pause and has earned back its burst.
///
/// ```
/// use std::time::Duration;
/// use tokio::time::Instant;
/// use tower::{BoxError, Layer, ServiceExt, service_fn};
/// use tower_steady_retry::{RateLimit, RetryLayer};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), BoxError> {
/// let limit = RateLimit::new(60, Duration::from_secs(60))?.with_burst(2)?;
/// let double = service_fn(async |n: u32| Ok::<_, BoxError>(n * 2));
/// let client = RetryLayer::default().rate_limit(limit).layer(double);
///
/// let start = Instant::now();
/// for n in 0..5 {
///     client.clone().oneshot(n).await?;
/// }
/// assert_eq!(start.elapsed().as_secs(), 3);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct RateLimit {
    pacer: Arc<Mutex<Pacer>>,
    key: RateLimitKey,
}

impl RateLimit {
    /// Allows `calls` attempts in each `period`.
    ///
    /// # Errors
    ///
    /// If `calls` is zero, or `period` is zero or over 31 days.
    pub fn new(calls: u32, period: Duration) -> Result<Self, ConfigError> {
        ConfigError::check(calls > 0, "calls", "must be at least 1")?;
        let is_sensible = !period.is_zero() && period <= LONGEST_PERIOD;
        ConfigError::check(is_sensible, "per", "must be above zero, and at most 31 days")?;
        let interval = (period.mul_f64(MARGIN) / calls).max(Duration::from_nanos(1));
        let rate = Rate { interval, burst: 1 };
        Ok(Self { pacer: Arc::new(Mutex::new(Pacer::new(rate))), key: RateLimitKey::default() })
    }

    /// Allows `calls` attempts in each second.
    ///
    /// # Errors
    ///
    /// If `calls` is zero.
    pub fn per_second(calls: u32) -> Result<Self, ConfigError> {
        Self::new(calls, Duration::from_secs(1))
    }

    /// Lets `burst` attempts go together after a quiet spell, as a token bucket of that size does.
    /// The default is 1. A period can then hold up to `burst - 1` attempts beyond the rate.
    ///
    /// # Errors
    ///
    /// If `burst` is zero. Also if the limit has been cloned or split by key, since all its handles
    /// have one burst.
    pub fn with_burst(self, burst: u32) -> Result<Self, ConfigError> {
        ConfigError::check(burst > 0, "burst", "must be at least 1")?;
        let is_only_handle = Arc::strong_count(&self.pacer) == 1;
        let problem = "must be set before the limit is cloned or split by key; \
            for a different burst, make another limit";
        ConfigError::check(is_only_handle, "burst", problem)?;
        self.with_pacer(|pacer| pacer.set_rate(Rate { burst, ..pacer.rate }, Timestamp::now()));
        Ok(self)
    }

    /// Takes the rate and burst of `other`, for every key and for the calls that are waiting too.
    /// Pauses go on.
    ///
    /// # Errors
    ///
    /// If this handle came from [`for_key`](Self::for_key), since all keys have one rate.
    pub fn set(&self, other: &Self) -> Result<(), ConfigError> {
        let problem = "has one rate for all its keys; \
            set it on the whole limit, or make another limit for this key";
        ConfigError::check(self.key == RateLimitKey::default(), "rate_limit", problem)?;
        let rate = lock(&other.pacer).rate;
        self.with_pacer(|pacer| pacer.set_rate(rate, Timestamp::now()));
        Ok(())
    }

    /// A handle to the part of the limit that belongs to `key`, such as one tenant's.
    #[must_use]
    pub fn for_key(&self, key: impl Display) -> Self {
        Self { pacer: self.pacer.clone(), key: RateLimitKey::new(key).within(self.key) }
    }

    /// Runs one step of the pacer, and wakes calls after its lock is released.
    fn with_pacer<R>(&self, step: impl FnOnce(&mut Pacer) -> R) -> R {
        let mut pacer = lock(&self.pacer);
        let result = step(&mut pacer);
        let woken = mem::take(&mut pacer.woken);
        drop(pacer);
        woken.into_iter().for_each(Waker::wake);
        result
    }
}

/// Says which part of a [`RateLimit`] a request uses. It keeps only a hash, so it can be made from
/// a token.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RateLimitKey(u64);

impl RateLimitKey {
    /// The key of every request whose `value` is written the same, so the number 7 and a header
    /// that says `7` are one key.
    pub fn new(value: impl Display) -> Self {
        Self::hash_of(value.to_string())
    }

    /// This key as a part of `outer`, such as one tenant's calls to one host. A key that is
    /// named twice, as by a handle and by its request, is still one key.
    #[must_use]
    pub fn within(self, outer: Self) -> Self {
        if outer == self || outer == Self::default() { self } else { Self::hash_of((outer, self)) }
    }

    fn hash_of(value: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        value.hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// The cause of an error when a [`RateLimit`] kept a call from being sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RateLimited {
    /// The call's turn would come after this long, which leaves too little of its deadline.
    #[error("the rate limit has no turn for {0:.1?}, which is too late for this call's deadline")]
    NoTurnFor(Duration),
    /// As many calls are waiting, or as many keys are in use, as a limit can hold.
    #[error(
        "the rate limit already has 100,000 calls waiting under this key, or 100,000 keys in use"
    )]
    Full,
}
