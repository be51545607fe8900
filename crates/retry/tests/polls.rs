//! The driver, one poll at a time: what it sends, when it wakes, and what it tells the budget.

use std::{
    future::pending,
    mem,
    sync::{Arc, Mutex},
    task::Waker,
    time::Duration,
};

use tokio::time::{advance, sleep, timeout};
use tokio_test::{assert_pending, assert_ready, task};
use tower::{
    Layer, Service, service_fn,
    util::{AndThenLayer, MapFutureLayer},
};
use tower_steady_budget::BudgetLayer;
use tower_steady_core::{
    Effect, Error, Outcome, Report, Reported, Safety, Stop, Verdict,
    layer::{Admission, AttemptEnd, PendingRetry, Permit, RetryBudget, Timestamp, lock, next_key},
};
use tower_steady_deadline::DeadlineLayer;
use tower_steady_retry::{Backoff, Cloned, Hedge, RetryLayer, RetryPolicy};
use tower_test::mock::{self, SendResponse};

const DEADLINE: Duration = ms(5_000);
const HELD: Duration = ms(100);
const OK: Verdict = Verdict::succeeded();
const BROKEN: Verdict = Verdict::unknown().transient();

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Admits a hedge at once and a retry after `HELD`, and writes down all that it hears.
#[derive(Clone, Debug, Default)]
struct RecordingBudget(Arc<Mutex<Vec<String>>>);

impl RetryBudget for RecordingBudget {
    fn admit_retry(&self, retry: &mut PendingRetry, _: &Waker) -> Admission {
        if !retry.is_hedge && retry.ticket.replace(0).is_none() {
            return Admission::Wait(Timestamp::now() + HELD);
        }
        Admission::Granted(Permit::retry(0))
    }

    fn abandon_retry(&self, _: &mut PendingRetry) {
        lock(&self.0).push("abandoned".into());
    }

    fn attempt_overdue(&self, _: Timestamp) {
        lock(&self.0).push("overdue".into());
    }

    fn attempt_ended(&self, permit: Permit, end: &AttemptEnd) {
        let kind = if permit.is_retry { "retry" } else { "first" };
        lock(&self.0).push(format!("{kind} {:?} in {:?}", end.signal, end.latency()));
    }

    fn call_ended(&self, report: &Report, _: Option<Timestamp>, _: bool) {
        lock(&self.0).push(report.stop.map_or("succeeded", |stop| stop.as_str()).into());
    }
}

impl From<RecordingBudget> for Arc<dyn RetryBudget> {
    fn from(budget: RecordingBudget) -> Self {
        Arc::new(budget)
    }
}

/// One call, and the service's side of it.
struct Call<F> {
    future: task::Spawn<F>,
    service: mock::Handle<Safety, Verdict>,
    budget: RecordingBudget,
}

trait CallFuture: Future<Output = Result<Reported<Verdict>, Error>> {}
impl<F: Future<Output = Result<Reported<Verdict>, Error>>> CallFuture for F {}

fn policy() -> RetryPolicy {
    RetryPolicy { backoff: Backoff { base: ms(1), ..Backoff::default() }, ..RetryPolicy::default() }
}

/// The request says how safe it is, and the response is its own verdict.
fn call(safety: Safety, policy: RetryPolicy) -> Call<impl CallFuture> {
    let adapter = Cloned::new().safety(|it: &Safety| *it).classifier(|it| it.ok().copied());
    let retry = RetryLayer::with_policy(adapter.reported(), policy).unwrap();
    let (budget, (inner, service)) = (RecordingBudget::default(), mock::pair());
    let layers = (DeadlineLayer::new(DEADLINE), BudgetLayer::new(budget.clone()), retry);
    let mut client = layers.layer(inner);
    assert_ready!(task::spawn(()).enter(|cx, _| client.poll_ready(cx))).unwrap();
    Call { future: task::spawn(client.call(safety)), service, budget }
}

impl<F: CallFuture> Call<F> {
    /// Polls the call, which must go on, and returns the attempt that has been sent, if any.
    #[track_caller]
    fn poll_sent(&mut self) -> Option<SendResponse<Verdict>> {
        assert_pending!(self.future.poll());
        let std::task::Poll::Ready(Some((_, reply))) = self.service.poll_request() else {
            return None;
        };
        Some(reply)
    }

    /// Checks that the call is next woken in exactly `wait`.
    async fn wakes_in(&mut self, wait: Duration) {
        advance(wait - ms(1)).await;
        assert!(!self.future.is_woken(), "it woke before {wait:?}");
        advance(ms(1)).await;
        assert!(self.future.is_woken(), "it slept past {wait:?}");
    }

    #[track_caller]
    fn poll_ended(&mut self) -> (Outcome, u32, Option<Stop>) {
        let report = assert_ready!(self.future.poll()).map_or_else(|e| e.report(), |it| it.report);
        (report.outcome, report.attempts, report.stop)
    }

    fn heard(&self) -> String {
        mem::take(&mut *lock(&self.budget.0)).join(", ")
    }
}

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

#[tokio::test(start_paused = true)]
async fn a_retry_waits_for_the_service_to_be_ready() {
    let mut call = call(Safety::Read, policy());
    call.poll_sent().unwrap().send_response(BROKEN);
    call.service.allow(0);
    assert!(call.poll_sent().is_none());
    call.wakes_in(HELD).await;
    assert!(call.poll_sent().is_none());

    call.service.allow(1);
    assert!(call.future.is_woken());
    call.poll_sent().unwrap().send_response(OK);
    assert_eq!(call.poll_ended(), (Outcome::Succeeded, 2, None));
}

#[tokio::test(start_paused = true)]
async fn a_service_that_is_never_ready_again_costs_no_attempt() {
    let mut call = call(Safety::Read, policy());
    call.poll_sent().unwrap().send_response(BROKEN);
    call.service.allow(0);
    assert!(call.poll_sent().is_none());
    call.wakes_in(HELD).await;
    assert!(call.poll_sent().is_none());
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
    let mut call = call(Safety::Repeatable, impatient);
    let _stalled = call.poll_sent().unwrap();
    call.wakes_in(ms(1_000)).await;
    assert!(call.poll_sent().is_none());
    call.wakes_in(HELD).await;
    call.poll_sent().unwrap().send_response(Verdict::new(Effect::RefusalReplayed));
    assert_eq!(call.poll_ended(), (Outcome::Failed, 2, Some(Stop::NotRetryable)));
}

#[tokio::test(start_paused = true)]
async fn a_deadline_layer_keeps_a_timer_only_for_a_foreign_layer_inside_it() {
    fn timers(mut client: impl Service<u8>) -> usize {
        let mut call = task::spawn(client.call(7));
        assert!(call.poll().is_pending());
        // Each timer holds the waker, as does the test.
        call.waker_ref_count() - 1
    }
    let silent = service_fn(|_: u8| pending::<Result<(), Error>>());
    let (deadline, retry) = (DeadlineLayer::new(DEADLINE), RetryLayer::default());
    let foreign = MapFutureLayer::new(Box::pin);

    assert_eq!(timers((&deadline, &retry).layer(silent)), 1);
    assert_eq!(timers((&deadline, BudgetLayer::default(), &retry).layer(silent)), 1);
    assert_eq!(timers((&deadline, &foreign, &retry).layer(silent)), 2);
    assert_eq!(timers((&deadline, BudgetLayer::default(), &foreign, &retry).layer(silent)), 2);
}

#[tokio::test(start_paused = true)]
async fn the_deadline_covers_a_layer_that_works_on_after_the_retry_layer() {
    let answers = service_fn(async |_: u8| Ok::<_, Error>(()));
    let hangs = AndThenLayer::new(|()| pending::<Result<(), Error>>());
    let layers =
        (DeadlineLayer::new(DEADLINE), hangs, BudgetLayer::default(), RetryLayer::default());

    let call = timeout(2 * DEADLINE, layers.layer(answers).call(7));
    assert!(call.await.expect("it outlasted its deadline").unwrap_err().is_timeout());
}

#[tokio::test(start_paused = true)]
async fn retries_share_child_keys_that_the_first_attempt_never_asked_for() {
    // The second attempt fails, or is still in flight when the third goes.
    for second_takes in [ms(0), ms(4_000)] {
        let (attempts, keys) = (Mutex::new(0), Mutex::new(Vec::new()));
        let service = service_fn(async |_: u8| {
            let attempt = *lock(&attempts);
            *lock(&attempts) += 1;
            if attempt > 0 {
                lock(&keys).push([next_key(&[b"step"]), next_key(&[b"step"])]);
            }
            sleep(if attempt == 1 { second_takes } else { ms(0) }).await;
            if attempt < 2 { Err("reset") } else { Ok(()) }
        });
        let policy = RetryPolicy { attempt_timeout: Some(ms(1_000)), ..policy() };
        let retry = RetryLayer::with_policy(Cloned::new().safety(|_| Safety::Read), policy);
        (DeadlineLayer::new(DEADLINE), retry.unwrap()).layer(service).call(7).await.unwrap();

        let keys = keys.into_inner().unwrap();
        assert_eq!((keys.len(), &keys[0]), (2, &keys[1]));
        assert_ne!(keys[0][0], keys[0][1]);
    }
}
