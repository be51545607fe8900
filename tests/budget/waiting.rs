//! An attempt that outlasts its timeout asks for a retry, and is still waited for.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{join_all, ready},
};
use tokio::time::{Instant, sleep};
use tower::{BoxError, Layer, Service, ServiceExt, limit::ConcurrencyLimit, service_fn};
use tower_steady::{
    Budget, BudgetLayer, DeadlineLayer, Error, Outcome, Policy, Report, Reported, RetryLayer,
    RetryPolicy, Safety, Verdict, retry::Cloned,
};
use tower_steady_internal::lock;

use crate::support::{OK, UNAVAILABLE, ms, report};

const NEVER: u64 = 1_000_000;

/// Answers each attempt with the next of `script` after its milliseconds, and then repeats the last.
fn scripted(
    script: &[(u64, Verdict)],
) -> impl Service<(), Response = Verdict, Error = BoxError> + Clone + use<> {
    let script = Arc::new(Mutex::new(script.to_vec()));
    service_fn(move |()| {
        let mut script = lock(&script);
        let (after, answer) = if script.len() > 1 { script.remove(0) } else { script[0] };
        async move {
            sleep(ms(after)).await;
            Ok(answer)
        }
    })
}

/// A 5 s deadline and a 1 s attempt timeout.
fn client<S>(
    budget: Budget,
    inner: S,
) -> impl Service<(), Response = Reported<Verdict>, Error = Error> + Clone
where
    S: Service<(), Response = Verdict, Error = BoxError> + Clone,
{
    let adapter = Cloned::new().safety(|()| Safety::Read).classifier(|it| it.ok().copied());
    let policy = RetryPolicy { attempt_timeout: Some(ms(1_000)), ..RetryPolicy::default() };
    let retry = RetryLayer::with_policy(adapter.reported(), policy).unwrap();
    (DeadlineLayer::new(ms(5_000)), BudgetLayer::new(budget), retry).layer(inner)
}

async fn timed(budget: Budget, script: &[(u64, Verdict)]) -> (Report, Duration) {
    let start = Instant::now();
    (report(client(budget, scripted(script)).oneshot(()).await), start.elapsed())
}

#[tokio::test(start_paused = true)]
async fn replies_slower_than_the_attempt_timeout_all_succeed_with_little_extra_load() {
    let budget = Budget::builder().breaker(true).build().unwrap();
    let client = client(budget.clone(), scripted(&[(1_500, OK)]));
    let call = async |index| {
        sleep(ms(index)).await;
        report(client.clone().oneshot(()).await).outcome
    };
    let outcomes = join_all((0..3_000).map(call)).await;
    assert!(outcomes.iter().all(|outcome| *outcome == Outcome::Succeeded));
    assert!(budget.totals().attempts <= 3_010, "{:?}", budget.totals());
}

#[tokio::test(start_paused = true)]
async fn an_attempt_is_not_given_up_for_a_retry_that_is_refused_or_does_worse() {
    let empty = Budget::builder().ratio(0.0).reserve(0).build().unwrap();
    for (budget, retry, attempts) in [
        (empty, OK, 1),
        (Budget::default(), UNAVAILABLE, 3),
        (Budget::default(), Verdict::refused(), 2),
        (Budget::default(), Verdict::unknown(), 2),
    ] {
        let (report, took) = timed(budget, &[(4_000, OK), (10, retry)]).await;
        assert_eq!(
            (report.outcome, report.attempts, took),
            (Outcome::Succeeded, attempts, ms(4_000))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_answers_first_wins() {
    let budget = Budget::default();
    let (report, took) = timed(budget.clone(), &[(NEVER, OK), (10, OK)]).await;
    assert_eq!((report.outcome, report.attempts), (Outcome::Succeeded, 2));
    assert!(took <= ms(1_111));
    assert_eq!((budget.snapshot().calls, budget.snapshot().in_flight), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn an_overdue_attempt_gives_way_to_a_retry_that_needs_its_place() {
    let one_place = ConcurrencyLimit::new(scripted(&[(NEVER, OK), (10, OK)]), 1);
    let report = report(client(Budget::default(), one_place).oneshot(()).await);
    assert_eq!((report.outcome, report.attempts), (Outcome::Succeeded, 2));
}

#[tokio::test(start_paused = true)]
async fn a_closures_overdue_attempt_ends_before_its_retry_starts() {
    let policy = Policy::new("work").deadline(ms(5_000)).attempt_timeout(ms(1_000));
    let retrier = policy.retrier(|_| None).unwrap().safety(Safety::Read);
    let (resource, mut waits) = (tokio::sync::Mutex::new(()), [NEVER, 10].into_iter());
    let work = retrier.run(|_| {
        let (resource, wait) = (&resource, waits.next().unwrap());
        async move {
            let _held = resource.try_lock()?;
            sleep(ms(wait)).await;
            Ok::<_, BoxError>(wait)
        }
    });
    assert_eq!(work.await.unwrap(), 10);
}

#[tokio::test(start_paused = true)]
async fn of_two_attempts_that_overlap_only_one_makes_an_unkeyed_write() {
    // The write comes after the retry has started, in the first attempt or in the retry.
    for waits in [[1_500, 1_500], [2_500, 10]] {
        let (mail, sent) = (Policy::new("mail").retrier(|_| None).unwrap(), Mutex::new(0));
        let waits = Mutex::new(waits.into_iter());
        let work = service_fn(|()| async {
            let wait = lock(&waits).next().unwrap();
            sleep(ms(wait)).await;
            mail.run(|_| ready(()).map(|()| *lock(&sent) += 1).map(Ok::<_, BoxError>)).await?;
            sleep(ms(2_000)).await;
            Ok(OK)
        });
        let report = report(client(Budget::default(), work).oneshot(()).await);
        assert_eq!((report.outcome, report.attempts, *lock(&sent)), (Outcome::Succeeded, 2, 1));
    }
}
