//! A timer that stays registered between calls.
//!
//! tokio takes a runtime-wide lock to register a `Sleep` and again to drop it, which is most of
//! what a timeout costs. Here a finished timer goes back to a thread-local pool, still registered.
//! Its next user leaves it alone if it fires early enough, and sets it again when it does.
//!
//! Only tasks of a multi-thread runtime leave one registered. Anywhere else it could move a test's
//! paused clock, keep a dropped runtime alive, or wait on a runtime that nothing is driving.

use std::{
    cell::RefCell,
    pin::{Pin, pin},
    ptr,
    task::{Context, Poll, ready},
};

use tokio::{
    runtime::{self, Handle, RuntimeFlavor},
    task::{self, coop},
    time::{Sleep, sleep_until},
};

use crate::time::Timestamp;

/// The most spare timers that a thread keeps.
const POOL_SIZE: usize = 1024;

thread_local! {
    #[expect(clippy::vec_box, reason = "a timer moves in and out of the pool as one pointer")]
    static POOL: RefCell<Vec<Box<Registration>>> = const { RefCell::new(Vec::new()) };
}

/// A timer that costs nothing until it is first polled. Dropping it returns it to the pool.
#[derive(Debug, Default)]
pub struct Timer(Option<Box<Registration>>);

#[derive(Debug)]
struct Registration {
    sleep: Pin<Box<Option<Sleep>>>,
    fires_at: Timestamp,
    /// The waker that `sleep` was last given. `sleep` holds a clone of it, so no other waker can
    /// have the same address.
    waker: WakerAddress,
    runtime: Option<runtime::Id>,
    stays_registered: bool,
}

type WakerAddress = (usize, usize);

#[inline]
fn address(cx: &Context<'_>) -> WakerAddress {
    (cx.waker().data().addr(), ptr::from_ref(cx.waker().vtable()).addr())
}

impl Timer {
    /// Ready once `at` has come. `at` may differ from one poll to the next.
    #[inline]
    pub fn poll_until(&mut self, at: impl Into<Timestamp>, cx: &mut Context<'_>) -> Poll<()> {
        let (at, timer) = (at.into(), self.0.get_or_insert_with(Registration::from_pool));
        let will_wake_in_time = timer.waker == address(cx)
            && timer.fires_at <= at
            && timer.sleep.as_ref().as_pin_ref().is_some_and(|sleep| !sleep.is_elapsed());
        if will_wake_in_time { Poll::Pending } else { timer.register(at, cx) }
    }
}

impl Drop for Timer {
    #[inline]
    fn drop(&mut self) {
        let Some(mut timer) = self.0.take() else { return };
        if !(timer.stays_registered && task::try_id().is_some()) {
            timer.sleep.set(None);
        }
        // A thread that is ending has no pool.
        _ = POOL.try_with(|pool| {
            let mut pool = pool.borrow_mut();
            if pool.len() < POOL_SIZE {
                pool.push(timer);
            }
        });
    }
}

impl Registration {
    #[inline]
    fn from_pool() -> Box<Self> {
        POOL.try_with(|pool| pool.borrow_mut().pop()).ok().flatten().unwrap_or_default()
    }

    fn register(&mut self, at: Timestamp, cx: &mut Context<'_>) -> Poll<()> {
        // With no runtime at hand, a timer that is already registered carries on with its own.
        if let Ok(current) = Handle::try_current()
            && self.runtime.replace(current.id()) != Some(current.id())
        {
            self.sleep.set(None);
            self.stays_registered = current.runtime_flavor() == RuntimeFlavor::MultiThread;
        }
        if self.sleep.is_none() {
            self.fires_at = at;
            self.sleep.set(Some(sleep_until(at.into())));
        }
        let mut sleep = self.sleep.as_mut().as_pin_mut().expect("it was just set");
        self.waker = address(cx);
        if self.fires_at > at {
            self.fires_at = at;
            sleep.as_mut().reset(at.into());
        }
        loop {
            // A future that always uses up the task's cooperative budget must not starve its own
            // timeout.
            ready!(pin!(coop::unconstrained(sleep.as_mut())).poll(cx));
            if self.fires_at == at {
                return Poll::Ready(());
            }
            self.fires_at = at;
            sleep.as_mut().reset(at.into());
        }
    }
}

impl Default for Registration {
    fn default() -> Self {
        let (sleep, fires_at) = (Box::pin(None), Timestamp::default());
        Self { sleep, fires_at, waker: (0, 0), runtime: None, stays_registered: false }
    }
}

#[cfg(test)]
mod tests {
    use std::{future::poll_fn, time::Duration};

    use tokio::time::Instant;

    use super::*;

    async fn time_taken(millis: u64) -> Duration {
        let (start, mut timer) = (Instant::now(), Timer::default());
        poll_fn(|cx| timer.poll_until(start + Duration::from_millis(millis), cx)).await;
        start.elapsed()
    }

    async fn leave_pending(millis: u64) {
        let at = Instant::now() + Duration::from_millis(millis);
        _ = poll_fn(|cx| Poll::Ready(Timer::default().poll_until(at, cx))).await;
    }

    #[tokio::test(start_paused = true)]
    async fn it_fires_at_the_time_of_its_latest_poll() {
        for (first, wanted) in [(10, 500), (500, 10), (70, 70)] {
            let (start, mut timer) = (Instant::now(), Timer::default());
            let after = |millis| start + Duration::from_millis(millis);
            assert!(
                poll_fn(|cx| Poll::Ready(timer.poll_until(after(first), cx))).await.is_pending()
            );
            poll_fn(|cx| timer.poll_until(after(wanted), cx)).await;
            assert_eq!(Instant::now(), after(wanted));
        }
    }

    /// On the real clock, since a paused one needs a current-thread runtime.
    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn one_that_was_left_registered_fires_neither_early_nor_at_its_old_time() {
        let task = tokio::spawn(async {
            for (left_at, wanted) in [(5, 40), (60_000, 5)] {
                leave_pending(left_at).await;
                let taken = time_taken(wanted).await.as_millis();
                assert!((u128::from(wanted)..30_000).contains(&taken), "{taken}");
            }
        });
        task.await.unwrap();
    }
}
