use std::{sync::Arc, task::Poll};

use tower_steady_core::budget::Signal;
use tower_steady_internal::Allowance;

use super::*;
use crate::settings::Settings;

const GOES: Poll<Result<(), Stop>> = Poll::Ready(Ok(()));
const SECOND: Duration = Duration::from_secs(1);

fn with_reserve(reserve: u32) -> (Gate, Timestamp) {
    (Gate::new(Settings::default(), Arc::new(Allowance::new(0.0, reserve))), Timestamp::now())
}

fn failing_in_runs_of(failures_in_a_row: u32) -> (Gate, Timestamp) {
    let (mut gate, start) = with_reserve(100);
    for _ in 0..20 {
        gate.monitor.succeeded(start, 1);
        gate.fail(start, failures_in_a_row);
    }
    (gate, start)
}

fn between(not_before: Timestamp, not_after: Timestamp) -> PendingRetry {
    PendingRetry::between(not_before, not_after)
}

fn refused(stop: Stop) -> Poll<Result<(), Stop>> {
    Poll::Ready(Err(stop))
}

impl Gate {
    fn ask(&mut self, now: Timestamp, retry: &mut PendingRetry) -> Poll<Result<(), Stop>> {
        match self.admit_retry(now, retry, Waker::noop()) {
            Admission::Granted(_) => GOES,
            Admission::Wait(_) => Poll::Pending,
            Admission::Refused(stop) => refused(stop),
        }
    }

    fn fail(&mut self, now: Timestamp, calls: u32) {
        (0..calls).for_each(|_| self.call_ended(now, Signal::Failed));
        self.settle(now);
    }
}

#[test]
fn eight_hedges_go_with_no_success_between_them_and_retries_still_do() {
    let (mut gate, due) = with_reserve(100);
    let now = due + Duration::from_nanos(1);
    for _ in 0..2 {
        for _ in 0..MAX_UNANSWERED_HEDGES {
            assert_eq!(gate.ask(now, &mut PendingRetry::hedge(due)), GOES);
        }
        assert_eq!(gate.ask(now, &mut PendingRetry::hedge(due)), refused(Stop::Shedding));
        assert_eq!(gate.ask(now, &mut between(due, now)), GOES);
        gate.retry_ended(now, Grant::Ordinary, Signal::Healthy);
    }
}

#[test]
fn a_retry_that_is_late_blames_the_gate_only_if_it_was_held() {
    for (failures, after_waiting) in [(0, Stop::Deadline), (8, Stop::Shedding)] {
        let (mut gate, start) = with_reserve(100);
        gate.fail(start, failures);
        let (due, late) = (start + SECOND, start + 2 * SECOND);
        assert_eq!(gate.ask(late, &mut between(start, due)), refused(Stop::Deadline));

        let mut waiter = between(due, due);
        assert!(gate.ask(start, &mut waiter).is_pending() && waiter.ticket.is_some());
        assert_eq!(gate.ask(late, &mut waiter), refused(after_waiting));
        assert!(waiter.ticket.is_none());
    }
}

#[test]
fn in_lasting_trouble_only_an_unsent_call_goes_and_only_if_some_calls_succeed() {
    for (failures_in_a_row, answer) in [(3, GOES), (8, refused(Stop::Shedding))] {
        let (mut gate, start) = failing_in_runs_of(failures_in_a_row);
        let now = start + LONGEST_RESTART;
        let mut retry = between(now, now + SECOND);
        assert_eq!(gate.ask(now, &mut retry), refused(Stop::Shedding));
        retry.never_sent = true;
        assert_eq!(gate.ask(now, &mut retry), answer);
    }
}

#[test]
fn a_waiter_keeps_its_room_from_newcomers_until_the_allowance_shrinks() {
    let (mut gate, now) = with_reserve(1);
    let mut waiter = between(now + SECOND, now + 2 * SECOND);
    assert!(gate.ask(now, &mut waiter).is_pending());
    assert_eq!(gate.ask(now, &mut between(now, now + SECOND)), refused(Stop::Budget));
    assert!(!gate.withdraw(now));

    gate.allowance.set(0.0, 0);
    assert_eq!(gate.ask(now, &mut waiter), refused(Stop::Budget));
}

#[test]
fn a_grant_that_is_not_taken_is_given_back() {
    let (mut gate, now) = with_reserve(100);
    gate.fail(now, 8);
    let mut waiter = between(now, now + 5 * SECOND);
    assert!(gate.ask(now, &mut waiter).is_pending());
    gate.settle(now + SECOND);
    assert_eq!(gate.in_flight, 1);
    gate.abandon_retry(now + SECOND, &mut waiter);
    assert_eq!(gate.in_flight, 0);
}

#[test]
fn an_invitation_passes_shedding_and_waits_out_an_outage() {
    for (failures_in_a_row, answer) in [(3, GOES), (8, Poll::Pending)] {
        let (mut gate, now) = failing_in_runs_of(failures_in_a_row);
        let mut retry = between(now, now + SECOND);
        retry.invited = true;
        assert_eq!(gate.ask(now, &mut retry), answer);
    }
}
