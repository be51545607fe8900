//! When attempts go, and how they end.

use tower_steady_core::{
    Effect,
    internal::{CallKey, CallSettings},
};

use super::*;

#[tokio::test(start_paused = true)]
async fn a_success_ends_its_permit_with_its_latency() {
    let mut call = call(Safety::Write, policy());
    let first = call.poll_sent().unwrap();
    advance(ms(7)).await;
    first.send_response(OK);
    assert!(call.future.is_woken());
    assert_eq!(call.poll_ended(), (Outcome::Succeeded, 1, None));
    assert_eq!(call.heard(), "first Healthy in 7ms, succeeded");
}

#[tokio::test(start_paused = true)]
async fn each_retry_goes_when_the_budget_says_until_the_attempts_are_spent() {
    let mut call = call(Safety::Read, policy());
    for _ in 0..2 {
        call.poll_sent().unwrap().send_response(BROKEN);
        assert!(call.poll_sent().is_none());
        call.wakes_in(HELD).await;
    }
    call.poll_sent().unwrap().send_response(BROKEN);
    assert_eq!(call.poll_ended(), (Outcome::Failed, 3, Some(Stop::Attempts)));
    let failures = "first Failed in 0ns, retry Failed in 0ns, retry Failed in 0ns";
    assert_eq!(call.heard(), format!("{failures}, attempts"));
}

/// A call whose retry has been admitted, and whose service is not ready.
async fn call_awaiting_readiness() -> Call<impl CallFuture> {
    let mut call = call(Safety::Read, policy());
    call.poll_sent().unwrap().send_response(BROKEN);
    call.service.allow(0);
    assert!(call.poll_sent().is_none());
    call.wakes_in(HELD).await;
    assert!(call.poll_sent().is_none());
    call
}

#[tokio::test(start_paused = true)]
async fn a_retry_waits_for_the_service_to_be_ready() {
    let mut call = call_awaiting_readiness().await;
    call.service.allow(1);
    assert!(call.future.is_woken());
    call.poll_sent().unwrap().send_response(OK);
    assert_eq!(call.poll_ended(), (Outcome::Succeeded, 2, None));
}

#[tokio::test(start_paused = true)]
async fn a_service_that_is_never_ready_again_costs_no_attempt() {
    let mut call = call_awaiting_readiness().await;
    call.heard();

    // A retry needs 100 ms of the call's time to be of use.
    call.wakes_in(DEADLINE - HELD - ms(100)).await;
    assert_eq!(call.poll_ended(), (Outcome::Failed, 1, Some(Stop::Deadline)));
    assert_eq!(call.heard(), "retry Neutral in 0ns, deadline");
}

#[tokio::test(start_paused = true)]
async fn the_deadline_ends_a_silent_write_in_doubt() {
    let mut call = call(Safety::Write, policy());
    let _unanswered = call.poll_sent().unwrap();
    call.wakes_in(DEADLINE).await;
    assert_eq!(call.poll_ended(), (Outcome::Unknown { key: None }, 1, Some(Stop::Deadline)));
    assert_eq!(call.heard(), "first TimedOut in 5s, deadline");
}

#[tokio::test(start_paused = true)]
async fn an_overdue_attempt_runs_on_beside_its_retry_and_may_still_win() {
    let mut call = call(Safety::Read, RetryPolicy { attempt_timeout: Some(ms(1_000)), ..policy() });
    let first = call.poll_sent().unwrap();
    call.wakes_in(ms(1_000)).await;
    assert!(call.poll_sent().is_none());
    call.wakes_in(HELD).await;
    let _second = call.poll_sent().unwrap();
    assert_eq!(call.heard(), "overdue");

    first.send_response(OK);
    assert_eq!(call.poll_ended(), (Outcome::Succeeded, 2, None));
    assert_eq!(call.heard(), "retry Neutral in 0ns, overdue, first Healthy in 1.1s, succeeded");
}

#[tokio::test(start_paused = true)]
async fn only_a_read_is_hedged_and_the_loser_is_cancelled() {
    let hedged = RetryPolicy { hedge: Some(Hedge::after(ms(50))), ..policy() };
    let mut read = call(Safety::Read, hedged.clone());
    let _slow = read.poll_sent().unwrap();
    read.wakes_in(ms(50)).await;
    read.poll_sent().unwrap().send_response(OK);
    assert_eq!(read.poll_ended(), (Outcome::Succeeded, 2, None));
    assert_eq!(read.heard(), "first Neutral in 50ms, retry Healthy in 0ns, succeeded");

    let mut write = call(Safety::Write, hedged);
    let _slow = write.poll_sent().unwrap();
    write.wakes_in(DEADLINE).await;
}

#[tokio::test(start_paused = true)]
async fn a_hedge_learns_its_delay_from_reads_that_did_not_back_off() {
    let learning = RetryPolicy { hedge: Some(Hedge::at_percentile(50.0)), ..policy() };
    for latency in [ms(20); 100] {
        let mut call = call(Safety::Read, learning.clone());
        let first = call.poll_sent().unwrap();
        advance(latency).await;
        first.send_response(OK);
        call.poll_ended();
    }
    let mut call = call(Safety::Read, learning);
    let _slow = call.poll_sent().unwrap();
    advance(ms(15)).await;
    assert!(call.poll_sent().is_none());
    advance(ms(15)).await;
    assert!(call.poll_sent().is_some());
}

#[tokio::test(start_paused = true)]
async fn dropping_a_call_gives_back_all_that_it_held() {
    let mut sending = call(Safety::Read, policy());
    let _unanswered = sending.poll_sent().unwrap();
    drop(sending.future);
    assert_eq!(*lock(&sending.budget.0), ["first Neutral in 0ns", "cancelled"]);

    let mut waiting = call(Safety::Read, policy());
    waiting.poll_sent().unwrap().send_response(BROKEN);
    assert!(waiting.poll_sent().is_none());
    drop(waiting.future);
    assert_eq!(*lock(&waiting.budget.0), ["first Failed in 0ns", "abandoned", "cancelled"]);
}

#[tokio::test(start_paused = true)]
async fn a_replayed_refusal_settles_an_attempt_that_is_still_in_flight() {
    let impatient = RetryPolicy { attempt_timeout: Some(ms(1_000)), ..policy() };
    let mut call = {
        let window = Some(DEADLINE);
        let key = Some(CallKey { key: adapter::key(), window, reader: None });
        let retry = RetryLayer::with_policy(adapter::Responses::Plain, impatient).unwrap();
        let call = || call_through(DeadlineLayer::new(DEADLINE), retry, Safety::Write);
        CallSettings::provide(|it| &mut it.key, key, call).0
    };
    let _stalled = call.poll_sent().unwrap();
    call.wakes_in(ms(1_000)).await;
    assert!(call.poll_sent().is_none());
    call.wakes_in(HELD).await;
    call.poll_sent().unwrap().send_response(Verdict::new(Effect::RefusalReplayed));
    assert_eq!(call.poll_ended(), (Outcome::Failed, 2, Some(Stop::NotRetryable)));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_first_polled_at_its_deadline_is_not_sent() {
    let [mut in_time, mut late] = [(); 2].map(|()| call(Safety::Write, policy()));
    advance(DEADLINE - ms(1)).await;
    assert!(in_time.poll_sent().is_some());
    advance(ms(1)).await;
    assert_eq!(late.poll_ended(), (Outcome::NotSent, 0, Some(Stop::Deadline)));
    assert!(late.sent().is_none());
}

#[tokio::test(start_paused = true)]
async fn an_attempt_times_out_while_its_hedge_is_not_yet_due() {
    let (hedge, attempt_timeout) = (Some(Hedge::after(ms(2_000))), Some(ms(1_000)));
    let mut call = call(Safety::Read, RetryPolicy { hedge, attempt_timeout, ..policy() });
    let _slow = call.poll_sent().unwrap();
    call.wakes_in(ms(1_000)).await;
}

#[tokio::test(start_paused = true)]
async fn a_call_shows_its_attempts_when_debugged() {
    let mut call = call(Safety::Read, policy());
    let _unanswered = call.poll_sent();
    let shown = format!("{:?}", *call.future);
    assert!(shown.contains("attempts: 1"), "{shown}");
}
