//! Timers that stay registered between calls.
//!
//! tokio takes a runtime-wide lock to register a `Sleep` and again to drop it, which is most of
//! what a timeout costs. Here a finished timer goes back, still registered, to a thread-local
//! pool. Its next user leaves it alone if it fires early enough, and re-arms it when it does.

use std::{
    pin::{Pin, pin},
    ptr,
    task::{Context, Poll, ready},
};

use tokio::{
    runtime::{self, Handle},
    task::coop,
    time::{Sleep, sleep_until},
};

use super::{
    Moment, Pool,
    pooled::{keep_spare, take_spare},
};

/// The most idle timers a thread keeps. Each holds its last user's waker until it fires.
const POOL_SIZE: usize = 4096;

thread_local! {
    static POOL: Pool<Alarm> = const { Pool::new(Vec::new()) };
}

/// A timer that costs nothing until it is first polled.
#[derive(Debug, Default)]
pub struct Timer(Option<Box<Alarm>>);

#[derive(Debug)]
struct Alarm {
    sleep: Pin<Box<Sleep>>,
    at: Moment,
    runtime: runtime::Id,
    /// The waker that `sleep` was last given. It holds a clone, so the address is not reused.
    waker: Option<(usize, usize)>,
}

impl Timer {
    /// Whether `at` has come. A timer that is due no later and has not fired spares the clock.
    #[inline]
    pub fn has_come(&mut self, at: Moment) -> bool {
        if self.0.is_none() {
            self.0 = take_spare(&POOL);
        }
        !self.0.as_deref().is_some_and(|alarm| alarm.will_fire_by(at)) && Moment::now() >= at
    }

    /// Ready once `at` has come. `at` may differ from one poll to the next.
    #[inline]
    pub fn poll_until(&mut self, at: impl Into<Moment>, cx: &mut Context<'_>) -> Poll<()> {
        let at = at.into();
        let alarm =
            self.0.get_or_insert_with(|| take_spare(&POOL).unwrap_or_else(|| Alarm::new(at)));
        let waker = Some((cx.waker().data().addr(), ptr::from_ref(cx.waker().vtable()).addr()));
        if alarm.waker == waker && alarm.will_fire_by(at) {
            return Poll::Pending;
        }
        // Another runtime's timer would hang, or panic once that has shut down. One that is still
        // set to wake this waker is being driven, so the check above need not ask.
        if Handle::try_current().is_ok_and(|current| current.id() != alarm.runtime) {
            *alarm = Alarm::new(at);
            drop(POOL.try_with(Pool::take));
        }
        alarm.waker = waker;
        alarm.arm(at, cx)
    }
}

impl Alarm {
    #[cold]
    fn new(at: Moment) -> Box<Self> {
        let (sleep, runtime) = (Box::pin(sleep_until(at.into())), Handle::current().id());
        Box::new(Self { sleep, at, runtime, waker: None })
    }

    #[inline]
    fn will_fire_by(&self, at: Moment) -> bool {
        self.at <= at && !self.sleep.is_elapsed()
    }

    fn reset(&mut self, at: Moment) {
        self.at = at;
        self.sleep.as_mut().reset(at.into());
    }

    fn arm(&mut self, at: Moment, cx: &mut Context<'_>) -> Poll<()> {
        if self.at > at {
            self.reset(at);
        }
        loop {
            // A future that always uses up the task's turn must not starve its own timeout.
            ready!(pin!(coop::unconstrained(self.sleep.as_mut())).poll(cx));
            if self.at == at {
                return Poll::Ready(());
            }
            self.reset(at);
        }
    }
}

impl Drop for Timer {
    #[inline]
    fn drop(&mut self) {
        if let Some(alarm) = self.0.take() {
            keep_spare(&POOL, alarm, POOL_SIZE);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{future::poll_fn, time::Duration};

    use tokio::time::Instant;

    use super::*;

    async fn time_taken(millis: u64) -> u128 {
        let (start, mut timer) = (Instant::now(), Timer::default());
        poll_fn(|cx| timer.poll_until(start + Duration::from_millis(millis), cx)).await;
        start.elapsed().as_millis()
    }

    async fn leave_registered(millis: u64) {
        let at = Instant::now() + Duration::from_millis(millis);
        let polled = poll_fn(|cx| Poll::Ready(Timer::default().poll_until(at, cx))).await;
        assert!(polled.is_pending());
    }

    #[tokio::test(start_paused = true)]
    async fn a_reused_timer_fires_neither_early_nor_late() {
        for (left_at, wanted) in [(10, 500), (500, 10), (70, 70)] {
            leave_registered(left_at).await;
            assert_eq!(time_taken(wanted).await, u128::from(wanted));
        }
    }

    #[test]
    fn timers_of_a_dead_runtime_are_not_reused() {
        for _ in 0..3 {
            let mut builder = runtime::Builder::new_current_thread();
            let runtime = builder.enable_time().start_paused(true).build().unwrap();
            let task = runtime.spawn(async {
                let taken = time_taken(20).await;
                leave_registered(5).await;
                taken
            });
            assert_eq!(runtime.block_on(task).unwrap(), 20);
        }
    }
}
