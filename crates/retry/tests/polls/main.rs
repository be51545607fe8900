//! The driver, one poll at a time: what it sends, when it wakes, and what it tells the budget.

mod adapter;
mod attempts;
mod layers;

use std::{
    fmt::Debug,
    mem,
    sync::{Arc, Mutex},
    task::Waker,
    time::Duration,
};

use tokio::time::advance;
use tokio_test::{assert_pending, assert_ready, task};
use tower::{Layer, Service};
use tower_steady_budget::BudgetLayer;
use tower_steady_core::{
    Error, Outcome, Report, Reported, Safety, Stop, Verdict,
    budget::{Admission, AttemptEnd, PendingRetry, Permit, RetryBudget},
};
use tower_steady_deadline::DeadlineLayer;
use tower_steady_internal::{Timestamp, lock};
use tower_steady_retry::{Backoff, Cloned, Hedge, Judge, Replay, RetryLayer, RetryPolicy};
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
            retry.not_before = Timestamp::now() + HELD;
        }
        if Timestamp::now() < retry.not_before {
            return Admission::Wait(retry.not_before);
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

    fn call_ended(&self, report: &Report, _: Option<Timestamp>, replayed: bool) {
        lock(&self.0).extend(replayed.then(|| "replayed".into()));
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

trait CallFuture: Future<Output = Result<Reported<Verdict>, Error>> + Debug + Unpin {}
impl<F: Future<Output = Result<Reported<Verdict>, Error>> + Debug + Unpin> CallFuture for F {}

fn policy() -> RetryPolicy {
    RetryPolicy { backoff: Backoff { base: ms(1), ..Backoff::default() }, ..RetryPolicy::default() }
}

/// The request says how safe it is, and the response is its own verdict.
fn call(safety: Safety, policy: RetryPolicy) -> Call<impl CallFuture> {
    let adapter = Cloned::new().safety(|it: &Safety| *it).classifier(|it| it.ok().copied());
    let retry = RetryLayer::with_policy(adapter.reported(), policy).unwrap();
    call_through(DeadlineLayer::new(DEADLINE), retry, safety)
}

fn call_through<P>(
    deadline: DeadlineLayer,
    retry: RetryLayer<P>,
    safety: Safety,
) -> Call<impl CallFuture + use<P>>
where
    P: Replay<Safety, Request = Safety, Saved = Safety>
        + Judge<Safety, Verdict, Response = Reported<Verdict>>,
{
    let (budget, (inner, service)) = (RecordingBudget::default(), mock::pair());
    let layers = (deadline, BudgetLayer::new(budget.clone()), retry);
    let mut client = layers.layer(inner);
    assert_ready!(task::spawn(()).enter(|cx, _| client.poll_ready(cx))).unwrap();
    Call { future: task::spawn(client.call(safety)), service, budget }
}

impl<F: CallFuture> Call<F> {
    /// Polls the call, which must go on, and returns the attempt that has been sent, if any.
    #[track_caller]
    fn poll_sent(&mut self) -> Option<SendResponse<Verdict>> {
        assert_pending!(self.future.poll());
        self.sent()
    }

    fn sent(&mut self) -> Option<SendResponse<Verdict>> {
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
