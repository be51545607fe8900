//! Timers that stay registered between calls.
//!
//! tokio takes a runtime-wide lock to register a `Sleep` and again to drop it, which is most of
//! what a timeout costs. Here a finished timer goes back, still registered, to a thread-local
//! pool. Its next user leaves it alone if it fires early enough, and re-arms it when it does.
//!
//! By the same rule, one task's timers can [share](Timer::share) a `Sleep`: it is only ever put
//! later after it has fired, which wakes them all to ask again.

use std::{
    mem,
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
    slot::{Loan, Slot, slot},
};

thread_local! {
    /// Each holds its last user's waker until it fires.
    static POOL: Pool<Alarm> = const { Pool::new(Vec::new()) };
}

// The alarm that is being shared.
slot!(Shared = None);
type Shared = Option<Box<Alarm>>;

type WakerId = (usize, usize);

#[inline(always)]
fn waker_id(cx: &Context<'_>) -> WakerId {
    (cx.waker().data().addr(), ptr::from_ref(cx.waker().vtable()).addr())
}

/// A timer that costs nothing until it is first polled.
#[derive(Debug, Default)]
pub struct Timer(Option<Box<Alarm>>);

#[derive(Debug)]
pub struct Alarm {
    sleep: Pin<Box<Sleep>>,
    at: Moment,
    runtime: runtime::Id,
    /// The waker that `sleep` was last given. It holds a clone, so the address is not reused.
    waker: WakerId,
    /// While it is shared, the waker of the task that may use it.
    shared_with: WakerId,
}

impl Timer {
    /// Whether `at` has come. A timer that is due no later and has not fired spares the clock.
    #[inline]
    pub fn has_come(&self, at: Moment) -> bool {
        !self.0.as_deref().is_some_and(|alarm| alarm.will_fire_by(at)) && Moment::now() >= at
    }

    /// Ready once `at` has come. `at` may differ from one poll to the next.
    #[inline]
    pub fn poll_until(&mut self, at: impl Into<Moment>, cx: &mut Context<'_>) -> Poll<()> {
        let (at, waker) = (at.into(), waker_id(cx));
        if self.0.as_deref().is_some_and(|alarm| alarm.will_wake(waker, at)) {
            return Poll::Pending;
        }
        self.arm(at, cx)
    }

    /// Lets the timers that `poll` polls on this task do without alarms of their own, if this one
    /// has an alarm yet.
    #[inline(always)]
    pub fn share<R>(
        &mut self,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> R,
    ) -> R {
        if let Some(alarm) = &mut self.0 {
            alarm.shared_with = waker_id(cx);
        }
        let loan = Loan::new(self.0.take());
        let result = poll(cx);
        mem::forget(mem::replace(&mut self.0, loan.end()));
        result
    }

    fn arm(&mut self, at: Moment, cx: &mut Context<'_>) -> Poll<()> {
        let waker = waker_id(cx);
        let shared = Shared::with(|shared| shared.take_if(|alarm| alarm.shared_with == waker));
        let Some(mut shared) = shared else {
            let spare = || take_spare(&POOL).unwrap_or_else(|| Alarm::new(at));
            return self.0.get_or_insert_with(spare).poll_until(at, cx);
        };
        let polled = shared.poll_until(at, cx);
        Some(shared).exchange();
        polled
    }
}

impl Alarm {
    #[cold]
    fn new(at: Moment) -> Box<Self> {
        let (sleep, runtime) = (Box::pin(sleep_until(at.into())), Handle::current().id());
        Box::new(Self { sleep, at, runtime, waker: (0, 0), shared_with: (0, 0) })
    }

    #[inline]
    fn will_fire_by(&self, at: Moment) -> bool {
        self.at <= at && !self.sleep.is_elapsed()
    }

    #[inline]
    fn will_wake(&self, waker: WakerId, by: Moment) -> bool {
        self.waker == waker && self.will_fire_by(by)
    }

    fn reset(&mut self, at: Moment) {
        self.at = at;
        self.sleep.as_mut().reset(at.into());
    }

    #[inline]
    fn poll_until(&mut self, at: Moment, cx: &mut Context<'_>) -> Poll<()> {
        if self.will_wake(waker_id(cx), at) { Poll::Pending } else { self.register(at, cx) }
    }

    #[inline(never)]
    fn register(&mut self, at: Moment, cx: &mut Context<'_>) -> Poll<()> {
        // Another runtime's timer would hang, or panic once that has shut down. One that is still
        // set to wake this waker is being driven, so `will_wake` need not ask.
        if Handle::try_current().is_ok_and(|current| current.id() != self.runtime) {
            *self = Self { shared_with: self.shared_with, ..*Self::new(at) };
        }
        self.waker = waker_id(cx);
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
            keep_spare(&POOL, alarm);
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

    #[tokio::test(start_paused = true)]
    async fn timers_that_share_an_alarm_each_fire_on_time_in_any_order() {
        for order in [[10, 20, 30], [30, 20, 10], [20, 30, 10], [30, 10, 10]] {
            let (start, mut lender) = (Instant::now(), Timer::default());
            let end = start + Duration::from_millis(99);
            assert!(poll_fn(|cx| Poll::Ready(lender.poll_until(end, cx))).await.is_pending());
            let mut timers = order.map(|millis| (millis, Timer::default(), None));
            poll_fn(|cx| {
                lender.share(cx, |cx| {
                    for (millis, timer, fired) in timers.iter_mut().filter(|each| each.2.is_none())
                    {
                        let polled = timer.poll_until(start + Duration::from_millis(*millis), cx);
                        *fired = polled.is_ready().then(|| start.elapsed().as_millis() as u64);
                        assert!(timer.0.is_none());
                    }
                });
                lender.poll_until(end, cx)
            })
            .await;
            assert_eq!(timers.map(|(.., fired)| fired), order.map(Some));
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
