//! The gate's wake-ups, under every interleaving that loom can find.
//!
//! The clock stands still, so no timer can make up for a lost wake-up: loom reports it as a
//! deadlock.

use std::{
    future::poll_fn,
    task::{Poll, Waker},
    time::Duration,
};

use loom::{
    future::block_on,
    thread::{self, JoinHandle},
};
use tokio::runtime;
use tower_steady_core::{
    Stop,
    budget::{Admission, AttemptEnd, PendingRetry, Permit, RetryBudget, Signal},
};
use tower_steady_internal::Timestamp;

use crate::{Budget, BudgetBuilder};

/// loom's own stacks are too small for a runtime in a debug build.
fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    thread::Builder::new().stack_size(1 << 15).spawn(work).unwrap()
}

/// Runs `scenario` in every interleaving, and checks that it leaves nothing behind.
fn check(settings: BudgetBuilder, scenario: fn(&Budget)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(3);
    model.check(move || {
        let settings = settings.clone();
        let run = move || {
            let mut builder = runtime::Builder::new_current_thread();
            let runtime = builder.enable_time().start_paused(true).build().unwrap();
            let _clock = runtime.enter();
            let budget = settings.build().unwrap();
            scenario(&budget);
            let left = budget.snapshot();
            assert_eq!((left.waiting, left.in_flight), (0, 0));
        };
        spawn(run).join().unwrap();
    });
}

fn end(budget: &Budget, permit: Permit, signal: Signal) {
    budget.state.attempt_ended(permit, &AttemptEnd::new(signal, Timestamp::now(), None));
}

fn calls(budget: &Budget, count: usize, signal: Signal) {
    (0..count).for_each(|_| end(budget, Permit::first(0), signal));
}

/// A retry, with the budget that it asks.
struct Asking(Budget, PendingRetry);

impl Asking {
    fn wait(mut self) -> Result<Permit, Stop> {
        block_on(poll_fn(|cx| match self.0.state.admit_retry(&mut self.1, cx.waker()) {
            Admission::Granted(permit) => Poll::Ready(Ok(permit)),
            Admission::Wait(_) => Poll::Pending,
            Admission::Refused(stop) => Poll::Ready(Err(stop)),
        }))
    }
}

fn ask(budget: &Budget) -> Asking {
    let now = Timestamp::now();
    Asking(budget.clone(), PendingRetry::between(now, now + Duration::from_secs(5)))
}

/// A retry that is already in line.
fn held(budget: &Budget) -> Asking {
    let mut asking = ask(budget);
    assert!(matches!(budget.state.admit_retry(&mut asking.1, Waker::noop()), Admission::Wait(_)));
    asking
}

fn retry(asking: Asking, signal: Signal) -> JoinHandle<Result<(), Stop>> {
    let budget = asking.0.clone();
    spawn(move || asking.wait().map(|permit| end(&budget, permit, signal)))
}

#[test]
fn a_success_releases_a_retry_that_is_just_arriving() {
    check(Budget::builder(), |budget| {
        calls(budget, 8, Signal::Failed);
        let waiter = retry(ask(budget), Signal::Healthy);
        calls(budget, 1, Signal::Healthy);
        assert_eq!(waiter.join().unwrap(), Ok(()));
    });
}

#[test]
fn two_racing_successes_release_two_retries() {
    check(Budget::builder(), |budget| {
        calls(budget, 8, Signal::Failed);
        let (first, second) = (held(budget), held(budget));
        let other = budget.clone();
        let caller = spawn(move || calls(&other, 1, Signal::Healthy));
        let waiter = retry(second, Signal::Neutral);
        calls(budget, 1, Signal::Healthy);
        assert_eq!(waiter.join().unwrap(), Ok(()));
        end(budget, first.wait().unwrap(), Signal::Neutral);
        caller.join().unwrap();
    });
}

#[test]
fn a_cancelled_retry_passes_its_grant_on() {
    check(Budget::builder(), |budget| {
        calls(budget, 8, Signal::Failed);
        let (mut first, second) = (held(budget), held(budget));
        let canceller = spawn(move || first.0.state.abandon_retry(&mut first.1));
        let waiter = retry(second, Signal::Healthy);
        calls(budget, 1, Signal::Healthy);
        assert_eq!(waiter.join().unwrap(), Ok(()));
        canceller.join().unwrap();
    });
}

#[test]
fn a_freed_place_in_flight_goes_to_one_waiter_at_a_time() {
    check(Budget::builder().max_in_flight(1), |budget| {
        let permit = ask(budget).wait().unwrap();
        let waiters = [budget.clone(), budget.clone()].map(|budget| {
            spawn(move || {
                let permit = ask(&budget).wait().unwrap();
                assert_eq!(budget.snapshot().in_flight, 1);
                end(&budget, permit, Signal::Neutral);
            })
        });
        end(budget, permit, Signal::Neutral);
        waiters.into_iter().for_each(|waiter| waiter.join().unwrap());
    });
}

#[test]
fn switching_off_refuses_retries_that_wait_or_are_just_arriving() {
    check(Budget::builder(), |budget| {
        calls(budget, 8, Signal::Failed);
        let waiters = [held(budget), ask(budget)].map(|asked| retry(asked, Signal::Healthy));
        budget.dial().switch_off();
        assert_eq!(waiters.map(|waiter| waiter.join().unwrap()), [Err(Stop::Budget); 2]);
    });
}

#[test]
fn racing_retries_never_overdraw_the_allowance() {
    check(Budget::builder().ratio(0.0).reserve(1), |budget| {
        let waiters = [ask(budget), ask(budget)].map(|asked| retry(asked, Signal::Healthy));
        let granted = waiters.map(|waiter| waiter.join().unwrap().is_ok());
        assert_ne!(granted[0], granted[1]);
    });
}
