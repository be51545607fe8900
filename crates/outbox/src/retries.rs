//! When entries are sent again, and how many.
//!
//! A stack takes each delivery for a new call, so its budget cannot stop a long backlog from being
//! sent over and over to a dependency that is down. The relay has a budget of its own for that.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    time::Duration,
};

use tokio::time::Instant;

use super::OutboxEntry;

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const RETRIES_A_SECOND: f64 = 10.0;

/// A pause that doubles with each attempt. Its key spreads it over the upper half of the range.
pub(super) fn pause(entry: &OutboxEntry) -> Duration {
    let doubled = FIRST_PAUSE * 2u32.pow(entry.attempts.saturating_sub(1).min(16));
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one((&entry.key, entry.attempts));
    doubled.min(LONGEST_PAUSE).mul_f64(0.5 + hash as f64 / u64::MAX as f64 / 2.0)
}

/// Limits one relay's repeats, while every entry's first delivery goes freely.
pub(super) struct RepeatBudget {
    balance: f64,
    topped_up: Instant,
    running: u32,
    concurrency: u32,
}

impl RepeatBudget {
    pub(super) fn new(concurrency: u32) -> Self {
        Self { balance: concurrency.into(), topped_up: Instant::now(), running: 0, concurrency }
    }

    /// How many may start now. Repeats that hang leave half of the places to new entries.
    pub(super) fn available(&mut self) -> u32 {
        let now = Instant::now();
        self.deposit((now - self.topped_up).as_secs_f64() * RETRIES_A_SECOND);
        self.topped_up = now;
        (self.balance as u32).min(self.concurrency.div_ceil(2).saturating_sub(self.running))
    }

    pub(super) fn start(&mut self) {
        self.balance -= 1.0;
        self.running += 1;
    }

    /// Each repeat that gets through pays for two more, so a backlog clears soon after an outage.
    pub(super) fn finish(&mut self, delivered: bool) {
        self.running -= 1;
        self.deposit(if delivered { 2.0 } else { 0.0 });
    }

    fn deposit(&mut self, amount: f64) {
        self.balance =
            (self.balance + amount).min(f64::from(self.concurrency).max(RETRIES_A_SECOND));
    }
}
