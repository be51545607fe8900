//! A sliding count of calls and retries whose hot path is one uncontended add.
//!
//! Calls go to per-thread counters that only ever grow. Ten times a second their sum is noted
//! with the time, so the calls in the window are today's sum less the oldest note's.

use std::{
    collections::VecDeque,
    fmt,
    sync::{
        Mutex, MutexGuard,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use super::{
    sync::{ShardedCounter, lock},
    time::Timestamp,
};

const WINDOW: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_millis(100);
const MOST_SLOTS: usize = (WINDOW.as_millis() / TICK.as_millis()) as usize + 2;

/// A ceiling on retries: in any ten seconds, a share of the calls plus a reserve.
///
/// Time is kept in steps of 100 ms, rounded against the retry: a call stops counting up to two
/// steps early, and a retry up to one step late.
pub struct Allowance {
    /// The moment of the deposit that next moves the window on.
    next_tick: AtomicU64,
    calls: ShardedCounter,
    window: Box<Mutex<Window>>,
}

struct Window {
    ratio: f64,
    reserve: u32,
    /// Oldest first.
    slots: VecDeque<WindowSlot>,
    /// The sum of the slots' retries.
    retries: u64,
}

struct WindowSlot {
    opened: Timestamp,
    calls_before: u64,
    retries: u64,
}

/// An [`Allowance`]'s last ten seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Balance {
    /// Calls made.
    pub calls: u64,
    /// Retries sent.
    pub retries: u64,
    /// Further retries that there is room for.
    pub room: u64,
}

impl Default for Allowance {
    fn default() -> Self {
        Self::new(Self::RATIO, Self::RESERVE)
    }
}

impl Allowance {
    /// The default share of calls that may be retried.
    pub const RATIO: f64 = 0.2;
    /// The default number of retries allowed beyond that share.
    pub const RESERVE: u32 = 10;
    /// How often the window moves on.
    pub const STEP: Duration = TICK;

    /// Allows `ratio` retries for each call, and `reserve` more.
    pub fn new(ratio: f64, reserve: u32) -> Self {
        let slots = VecDeque::with_capacity(MOST_SLOTS);
        Self {
            next_tick: AtomicU64::new(0),
            calls: ShardedCounter::default(),
            window: Box::new(Mutex::new(Window { ratio, reserve, slots, retries: 0 })),
        }
    }

    /// Changes the ceiling and keeps the counts.
    pub fn set(&self, ratio: f64, reserve: u32) {
        let mut window = lock(&self.window);
        (window.ratio, window.reserve) = (ratio, reserve);
    }

    /// Counts one call, and says whether the window moved on. `now` may be as old as the call's
    /// start: it only paces the window.
    #[inline]
    pub fn deposit(&self, now: Timestamp) -> bool {
        let ticked = now.ticks() >= self.next_tick.load(Relaxed);
        if ticked {
            self.tick(now);
        }
        self.calls.add();
        ticked
    }

    /// Takes room for one retry, if there is any.
    pub fn try_withdraw(&self, now: Timestamp) -> bool {
        let mut window = self.window_at(now);
        let granted = window.balance(now, self.deposits()).room > 0;
        if granted && let Some(slot) = window.slots.back_mut() {
            slot.retries += 1;
            window.retries += 1;
        }
        granted
    }

    /// The ten seconds up to `now`.
    pub fn balance(&self, now: Timestamp) -> Balance {
        self.window_at(now).balance(now, self.deposits())
    }

    /// Every call ever counted.
    pub fn deposits(&self) -> u64 {
        self.calls.sum()
    }

    #[cold]
    fn tick(&self, now: Timestamp) {
        // The clock is read here so that calls longer than the window still count.
        drop(self.window_at(Timestamp::now().max(now)));
        self.next_tick.store((now + TICK).ticks(), Relaxed);
    }

    fn window_at(&self, now: Timestamp) -> MutexGuard<'_, Window> {
        let mut window = lock(&self.window);
        while window.slots.front().is_some_and(|slot| now >= slot.opened + WINDOW + TICK) {
            window.retries -= window.slots.pop_front().map_or(0, |old| old.retries);
        }
        if window.slots.back().is_none_or(|slot| now >= slot.opened + TICK) {
            window.slots.push_back(WindowSlot {
                opened: now,
                calls_before: self.deposits(),
                retries: 0,
            });
        }
        window
    }
}

impl Window {
    fn balance(&self, now: Timestamp, deposits: u64) -> Balance {
        let oldest = self.slots.iter().find(|slot| now < slot.opened + WINDOW);
        let calls = oldest.map_or(0, |slot| deposits.saturating_sub(slot.calls_before));
        // The nudge undoes binary rounding: 100 calls at 0.29 earn 29 retries, not 28.999….
        let earned = (calls as f64 * self.ratio * (1.0 + 4.0 * f64::EPSILON)) as u64;
        let ceiling = earned.saturating_add(self.reserve.into());
        Balance { calls, retries: self.retries, room: ceiling.saturating_sub(self.retries) }
    }
}

impl fmt::Debug for Allowance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Window { ratio, reserve, .. } = *lock(&self.window);
        f.debug_struct("Allowance")
            .field("ratio", &ratio)
            .field("reserve", &reserve)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::iter;

    use tokio::time::advance;

    use super::*;

    fn drain(allowance: &Allowance) -> usize {
        iter::repeat_with(|| allowance.try_withdraw(Timestamp::now())).take_while(|ok| *ok).count()
    }

    #[tokio::test(start_paused = true)]
    async fn every_ratio_is_exact() {
        for percent in 0..=300 {
            let allowance = Allowance::new(f64::from(percent) / 100.0, 0);
            (0..100).for_each(|_| _ = allowance.deposit(Timestamp::now()));
            assert_eq!(drain(&allowance), percent as usize);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn calls_and_retries_expire_after_ten_seconds() {
        let allowance = Allowance::default();
        (0..100).for_each(|_| _ = allowance.deposit(Timestamp::now()));
        assert_eq!(drain(&allowance), 30);
        advance(WINDOW - TICK).await;
        assert_eq!(drain(&allowance), 0);
        advance(2 * TICK).await;
        assert_eq!(drain(&allowance), 10);
    }

    #[tokio::test(start_paused = true)]
    async fn calls_longer_than_the_window_earn_retries_in_bounded_memory() {
        let (allowance, start) = (Allowance::new(0.5, 0), Timestamp::now());
        advance(3 * WINDOW).await;
        for call in 0..3_000 {
            allowance.deposit(start + call * TICK / 10);
            advance(TICK / 10).await;
            assert!(lock(&allowance.window).slots.len() <= MOST_SLOTS);
        }
        assert_eq!(drain(&allowance), 495);
    }
}
