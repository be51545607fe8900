use std::{collections::VecDeque, sync::Mutex, time::Duration};

use tokio::time::Instant;

use super::lock;

/// A ceiling on retries: in any ten seconds, a share of the calls plus a reserve.
#[derive(Debug)]
pub struct Allowance {
    ratio: f64,
    reserve: u32,
    window: Mutex<[VecDeque<Instant>; 2]>,
}

impl Default for Allowance {
    fn default() -> Self {
        Self { ratio: 0.2, reserve: 10, window: Mutex::default() }
    }
}

impl Allowance {
    /// Counts one call.
    pub fn deposit(&self, now: Instant) {
        lock(&self.window)[0].push_back(now);
    }

    /// Takes room for one retry, if there is any.
    pub fn try_withdraw(&self, now: Instant) -> bool {
        let [calls, retries] = &mut *lock(&self.window);
        for events in [&mut *calls, &mut *retries] {
            events.retain(|at| now - *at < Duration::from_secs(10));
        }
        let room =
            (retries.len() + 1) as f64 <= calls.len() as f64 * self.ratio + f64::from(self.reserve);
        if room {
            retries.push_back(now);
        }
        room
    }
}
