mod around;

use std::fmt;

pub use self::around::with_report;
use crate::{IdempotencyKey, Safety};

/// What became of a call. It is true of every attempt, not only the last.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Deserialize, serde::Serialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
pub enum Outcome {
    /// The dependency said that the request is done, perhaps in a replay.
    Succeeded,
    /// There is proof that no attempt reached the application.
    NotSent,
    /// The dependency refused the request, and no earlier attempt may have applied.
    Failed,
    /// The request may have applied.
    Unknown {
        /// The key to reconcile by, if the request had one.
        key: Option<IdempotencyKey>,
    },
}

impl Outcome {
    /// Whether the call may or may not have taken effect.
    pub fn is_unknown(&self) -> bool {
        matches!(self, Self::Unknown { .. })
    }

    /// The name used in metrics and in the `request-outcome` header.
    pub fn as_str(&self) -> &'static str {
        match self {
            Self::Succeeded => "succeeded",
            Self::NotSent => "not-sent",
            Self::Failed => "failed",
            Self::Unknown { .. } => "unknown",
        }
    }
}

/// Why a call that did not succeed made no further attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Deserialize, serde::Serialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
#[non_exhaustive]
pub enum Stop {
    /// The failure is not transient.
    NotRetryable,
    /// Repeating the request could apply it twice.
    UnsafeToRepeat,
    /// Every allowed attempt was made.
    Attempts,
    /// The deadline passed, or left no room for the wait and another attempt.
    Deadline,
    /// The retry budget had no room, or its retries are switched off.
    Budget,
    /// The dependency is overloaded or down, so retries would only add to it.
    Shedding,
    /// The server, or a retry layer further in, said not to retry.
    ServerSaidNo,
    /// The request's body was not kept whole.
    BodyNotReplayable,
    /// The circuit breaker is open, so not even the first attempt went.
    BreakerOpen,
    /// The caller dropped the call. Only metrics and traces see this.
    Cancelled,
    /// The dependency has a standing queue, and as many attempts in flight as it can answer in time.
    AtLimit,
    /// The dependency's declared rate limit had no turn for an attempt in time.
    RateLimited,
}

impl Stop {
    /// Every reason.
    pub const ALL: &[Self] = &[
        Self::NotRetryable,
        Self::UnsafeToRepeat,
        Self::Attempts,
        Self::Deadline,
        Self::Budget,
        Self::Shedding,
        Self::ServerSaidNo,
        Self::BodyNotReplayable,
        Self::BreakerOpen,
        Self::Cancelled,
        Self::AtLimit,
        Self::RateLimited,
    ];

    /// The name used in metrics and logs.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::NotRetryable => "not-retryable",
            Self::UnsafeToRepeat => "unsafe-to-repeat",
            Self::Attempts => "attempts",
            Self::Deadline => "deadline",
            Self::Budget => "budget",
            Self::Shedding => "shedding",
            Self::ServerSaidNo => "server-said-no",
            Self::BodyNotReplayable => "body-not-replayable",
            Self::BreakerOpen => "breaker-open",
            Self::AtLimit => "at-limit",
            Self::RateLimited => "rate-limited",
            Self::Cancelled => "cancelled",
        }
    }
}

/// A call's outcome, with how it got there.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Deserialize, serde::Serialize))]
#[non_exhaustive]
pub struct Report {
    /// What became of the call.
    pub outcome: Outcome,
    /// How many times the request was handed to the transport.
    pub attempts: u32,
    /// Why no further attempt was made; `None` after a success.
    pub stop: Option<Stop>,
    /// Whether the call succeeded, and an earlier attempt of it may still reach the dependency.
    ///
    /// This happens when an unkeyed write, such as a PUT, is sent again after its connection broke.
    /// The earlier copy could then overwrite what a later call writes.
    #[cfg_attr(feature = "serde", serde(default, skip_serializing_if = "std::ops::Not::not"))]
    pub may_apply_again: bool,
}

impl Report {
    /// For a call that succeeded on its first attempt.
    pub const PLAIN_SUCCESS: Self = Self::new(Outcome::Succeeded, 1, None);

    /// For an exchange of which nothing is known.
    pub const UNJUDGED: Self =
        Self::new(Outcome::Unknown { key: None }, 1, Some(Stop::NotRetryable));

    /// A report with these parts.
    pub const fn new(outcome: Outcome, attempts: u32, stop: Option<Stop>) -> Self {
        Self { outcome, attempts, stop, may_apply_again: false }
    }

    /// Tells any [`with_report`] around it that a call has ended. A retry layer does this.
    #[inline]
    pub fn announce(&self, safety: Safety) {
        around::hear(self, safety);
    }

    /// Whether this call's retries were used up or refused, so that its own callers should not
    /// add theirs.
    pub fn retries_spent(&self) -> bool {
        match self.stop {
            None | Some(Stop::NotRetryable) => false,
            Some(
                Stop::Budget
                | Stop::Shedding
                | Stop::ServerSaidNo
                | Stop::BreakerOpen
                | Stop::AtLimit,
            ) => true,
            Some(
                Stop::UnsafeToRepeat
                | Stop::Attempts
                | Stop::Deadline
                | Stop::BodyNotReplayable
                | Stop::Cancelled,
            ) => self.attempts > 1,
            // A call that got no turn added no load, and may come back when there is one.
            Some(Stop::RateLimited) => self.attempts > 0,
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "outcome: {}, attempts: {}", self.outcome.as_str(), self.attempts)?;
        if self.may_apply_again {
            f.write_str(", an earlier attempt may still apply")?;
        }
        self.stop.map_or(Ok(()), |stop| write!(f, ", stopped by: {}", stop.as_str()))
    }
}

/// A response beside its report, for response types that have no room for one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reported<T> {
    /// The last real response.
    pub response: T,
    /// What became of the call.
    pub report: Report,
}
