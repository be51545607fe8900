//! What the retry layer asks of a budget.

use std::{fmt::Debug, task::Waker, time::Duration};

use tower_steady_internal::Deadline;
pub use tower_steady_internal::Timestamp;

use crate::{Error, Report, Stop};

/// Decides whether and when a dependency's attempts go, and hears how each ended.
///
/// Every attempt takes a [`Permit`], and gives it back exactly once, even if its call is dropped.
///
/// ```
/// use std::task::Waker;
/// use tower_steady_core::budget::{
///     Admission, AttemptEnd, PendingRetry, Permit, RetryBudget, Timestamp,
/// };
///
/// /// Lets every retry go once its backoff is over.
/// #[derive(Debug)]
/// struct Unlimited;
///
/// impl RetryBudget for Unlimited {
///     fn admit_retry(&self, retry: &mut PendingRetry, _: &Waker) -> Admission {
///         if Timestamp::now() < retry.not_before {
///             return Admission::Wait(retry.not_before);
///         }
///         Admission::Granted(Permit::retry(0))
///     }
///
///     fn attempt_ended(&self, _: Permit, _: &AttemptEnd) {}
/// }
/// ```
pub trait RetryBudget: Debug + Send + Sync + 'static {
    /// Admits a call's first attempt, or refuses it unsent.
    ///
    /// # Errors
    ///
    /// Why it may not go, made by [`Error::not_sent`].
    fn admit_call(&self) -> Result<Permit, Error> {
        Ok(Permit::first(0))
    }

    /// Decides on a retry or hedge. After [`Admission::Wait`] it is asked again, until it grants
    /// or refuses, or [`abandon_retry`](Self::abandon_retry) is called.
    fn admit_retry(&self, retry: &mut PendingRetry, waker: &Waker) -> Admission;

    /// Called when a retry that was told to wait is no longer wanted.
    fn abandon_retry(&self, _retry: &mut PendingRetry) {}

    /// Called when an attempt has outlasted its timeout, and its call still waits for it.
    fn attempt_overdue(&self, _sent_at: Timestamp) {}

    /// Whether an attempt that has run out of time spent it in a queue of this process. `is_unread`
    /// says that the transport has yet to read its request.
    fn was_queued_here(&self, _sent_at: Timestamp, _is_unread: bool) -> bool {
        false
    }

    /// Called when an attempt has `waited` this long for its turn under a rate limit.
    fn attempt_paced(&self, _waited: Duration) {}

    /// Takes back the permit of an attempt that is over.
    fn attempt_ended(&self, permit: Permit, end: &AttemptEnd);

    /// Called when a call is over. `started` is when it began, or `None` if it was refused at once.
    /// `replayed` says that the dependency answered from its record.
    fn call_ended(&self, _report: &Report, _started: Option<Timestamp>, _replayed: bool) {}

    /// The dependency's name, for traces.
    fn name(&self) -> Option<&str> {
        None
    }
}

/// Permission to send one attempt.
#[derive(Debug)]
#[non_exhaustive]
pub struct Permit {
    /// Whether the attempt is a retry or hedge.
    pub is_retry: bool,
    /// Whatever the budget wants to remember until the attempt ends.
    pub note: u32,
}

impl Permit {
    /// For a call's first attempt.
    #[inline]
    pub fn first(note: u32) -> Self {
        Self { is_retry: false, note }
    }

    /// For any later attempt.
    pub fn retry(note: u32) -> Self {
        Self { is_retry: true, note }
    }
}

/// A retry or hedge that has yet to be admitted.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PendingRetry {
    /// When the backoff ends.
    pub not_before: Timestamp,
    /// The last moment at which the attempt would still be useful.
    pub not_after: Timestamp,
    /// It would run beside an attempt that has not failed, so it goes at once or not at all.
    pub is_hedge: bool,
    /// It follows an attempt that has timed out and may yet be answered, so it can wait for as
    /// long as the call does.
    pub follows_overdue: bool,
    /// No earlier attempt left this process, so this one adds no load.
    pub never_sent: bool,
    /// The server named a time to come back.
    pub invited: bool,
    /// The budget's own name for it while it waits, such as its position in a queue.
    pub ticket: Option<u64>,
}

impl PendingRetry {
    /// An ordinary retry, to be sent between these two moments.
    pub fn between(not_before: Timestamp, not_after: Timestamp) -> Self {
        let (is_hedge, follows_overdue, never_sent, invited) = (false, false, false, false);
        Self { not_before, not_after, is_hedge, follows_overdue, never_sent, invited, ticket: None }
    }

    /// A hedge that is due `now`.
    pub fn hedge(now: Timestamp) -> Self {
        Self { is_hedge: true, ..Self::between(now, now) }
    }
}

/// A budget's answer to a [`PendingRetry`].
#[derive(Debug)]
pub enum Admission {
    /// Send it now.
    Granted(Permit),
    /// Ask again at this moment, or when woken.
    Wait(Timestamp),
    /// Do not send it.
    Refused(Stop),
}

/// How an attempt ended.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct AttemptEnd {
    /// What its verdict says of the dependency's health.
    pub signal: Signal,
    /// When it was sent.
    pub sent_at: Timestamp,
    /// The time that its call had in all, if that was limited.
    pub call_time: Option<Duration>,
}

impl AttemptEnd {
    /// An attempt, sent at `sent_at`, that has just ended, of a call with this `deadline`.
    #[inline]
    pub fn new(signal: Signal, sent_at: Timestamp, deadline: Option<Deadline>) -> Self {
        Self { signal, sent_at, call_time: deadline.map(Deadline::limit) }
    }

    /// How long it took. This reads the clock, which most successes never need.
    pub fn latency(&self) -> Duration {
        Timestamp::now() - self.sent_at
    }
}

/// What an attempt says of the dependency's health.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// The dependency answered: a success, or a refusal such as a 400.
    Healthy,
    /// The attempt failed, whether or not that is worth a retry.
    Failed,
    /// The dependency said that it has too much to do.
    Throttled,
    /// The dependency did not answer in time.
    TimedOut,
    /// The attempt says nothing of the dependency: a local error, a caller's short deadline, or a
    /// cancellation.
    Neutral,
}
