//! What one key's recent replies say of its next attempt. Each key has its own, so that one tenant's
//! slow or throttled calls change nothing for another.

use std::time::Duration;

use tower_steady_internal::{Deadline, Timestamp};

/// The least time that a call must have to spare, beyond what answers usually take, to wait.
const LEAST_MARGIN: Duration = Duration::from_millis(20);
/// A key is overloaded when more than this share of its replies are throttled. A budget uses the
/// same share for a whole dependency.
const OVERLOADED: f64 = 0.15;
/// The share is taken over about this many replies. Four 429s in a row then make a key overloaded,
/// and one call's three attempts do not.
const MEMORY: f64 = 20.0;

#[derive(Debug, Default)]
pub(super) struct Replies {
    /// The moving mean and mean deviation of the time that attempts take, as TCP keeps them.
    latency: Option<(Duration, Duration)>,
    /// The moving share of replies that were throttled.
    throttled: f64,
}

impl Replies {
    pub(super) fn add(&mut self, latency: Duration, is_throttled: bool) {
        self.throttled += (f64::from(is_throttled) - self.throttled) / MEMORY;
        // A refusal does no work, so it says nothing of how long an answer takes.
        if !is_throttled {
            let (mean, deviation) = self.latency.unwrap_or((latency, latency / 2));
            let deviation = (deviation * 3 + mean.abs_diff(latency)) / 4;
            self.latency = Some(((mean * 7 + latency) / 8, deviation));
        }
    }

    pub(super) fn is_overloaded(&self) -> bool {
        self.throttled > OVERLOADED
    }

    /// The latest turn that leaves time for an answer. Under a full queue every call waits for as
    /// long as it may, so with no margin they would all be sent only to time out.
    pub(super) fn last_useful_turn(&self, deadline: Deadline) -> Timestamp {
        let (mean, deviation) = self.latency.unwrap_or_default();
        let margin = (deviation * 4).max(mean / 4).max(LEAST_MARGIN);
        // A few very slow attempts must not leave the others no time to wait in.
        let spare = deadline.limit().saturating_sub(mean);
        deadline.at - (mean + margin.min(spare / 2))
    }
}
