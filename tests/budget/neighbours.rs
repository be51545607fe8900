//! tower's own layers, inside and outside the stack.

use futures_util::future::join_all;
use tokio::time::Instant;
use tower::{
    BoxError, Layer, Service, ServiceBuilder, ServiceExt, balance::p2c::Balance,
    discover::ServiceList, load::Constant, load_shed::error::Overloaded,
};
use tower_steady::{BudgetLayer, RetryLayer, Safety, retry::Cloned};
use tower_steady_budget::{Budget, Health};
use tower_steady_core::{Error, Outcome, Report, Reported, Stop, Verdict};

use crate::support::{Dependency, OK, REFUSED, UNAVAILABLE, ms, report, stack};

async fn together<S>(service: &S, calls: usize) -> Vec<Report>
where
    S: Service<(), Response = Reported<Verdict>, Error: Into<BoxError>> + Clone,
{
    let call = |_| async { report(service.clone().oneshot(()).await.map_err(Error::new)) };
    join_all((0..calls).map(call)).await
}

/// Two calls at once to a dependency that fails, each of which must make its three attempts under
/// the budget. Returns how long that took.
async fn exhausts_attempts<S>(build: impl FnOnce(&Budget, Dependency) -> S) -> u128
where
    S: Service<(), Response = Reported<Verdict>, Error: Into<BoxError>> + Clone,
{
    let (budget, dependency, began) =
        (Budget::default(), Dependency::new(UNAVAILABLE), Instant::now());
    for report in together(&build(&budget, dependency.clone()), 2).await {
        assert_eq!((report.attempts, report.stop), (3, Some(Stop::Attempts)));
    }
    let left = budget.snapshot();
    assert_eq!((dependency.attempts(), left.calls, left.retries, left.in_flight), (6, 2, 4, 0));
    began.elapsed().as_millis()
}

#[tokio::test(start_paused = true)]
async fn a_concurrency_limit_works_on_either_side() {
    let limit = || ServiceBuilder::new().concurrency_limit(1);
    exhausts_attempts(|budget, inner| stack(budget).layer(limit().service(inner))).await;
    exhausts_attempts(|budget, inner| limit().service(stack(budget).layer(inner))).await;
}

#[tokio::test(start_paused = true)]
async fn a_buffer_works_on_either_side() {
    let buffer = || ServiceBuilder::new().buffer(1);
    exhausts_attempts(|budget, inner| stack(budget).layer(buffer().service(inner))).await;
    exhausts_attempts(|budget, inner| buffer().service(stack(budget).layer(inner))).await;
}

#[tokio::test(start_paused = true)]
async fn a_rate_limit_inside_paces_attempts_and_outside_paces_calls() {
    let limit = || ServiceBuilder::new().buffer(4).rate_limit(1, ms(700));
    let inside = exhausts_attempts(|budget, inner| stack(budget).layer(limit().service(inner)));
    assert!(inside.await >= 5 * 700);
    let outside = exhausts_attempts(|budget, inner| limit().service(stack(budget).layer(inner)));
    assert!((700..2 * 700).contains(&outside.await));
}

#[tokio::test(start_paused = true)]
async fn a_call_shed_inside_is_not_retried_and_is_no_mark_against_the_dependency() {
    let (budget, dependency) = (Budget::default(), Dependency::new(OK));
    let shed = ServiceBuilder::new().load_shed().concurrency_limit(1).service(dependency.clone());
    let reports = together(&stack(&budget).layer(shed), 50).await;
    assert_eq!(reports[0].outcome, Outcome::Succeeded);
    assert!(
        reports[1..]
            .iter()
            .all(|report| report.outcome == Outcome::NotSent && report.attempts <= 1)
    );
    let left = budget.snapshot();
    assert_eq!((dependency.attempts(), left.retries, left.health), (1, 0, Health::Healthy));
}

#[tokio::test(start_paused = true)]
async fn backpressure_reaches_a_load_shed_outside() {
    let dependency = Dependency::new(OK);
    let builder = ServiceBuilder::new().load_shed().layer(stack(&Budget::default()));
    let service = builder.concurrency_limit(1).service(dependency.clone());
    let (first, second) = tokio::join!(service.clone().oneshot(()), service.clone().oneshot(()));
    assert!(first.is_ok() && second.unwrap_err().is::<Overloaded>());
    assert_eq!(dependency.attempts(), 1);
}

fn balanced<S>(services: [S; 2]) -> Balance<Constant<ServiceList<[S; 2]>, u8>, ()>
where
    S: Service<(), Error: Into<BoxError>> + Unpin,
{
    Balance::new(Constant::new(ServiceList::new::<()>(services), 0))
}

#[tokio::test(start_paused = true)]
async fn a_balancer_works_on_either_side() {
    let buffer = || ServiceBuilder::new().buffer(4);
    exhausts_attempts(|budget, inner| {
        stack(budget).layer(buffer().service(balanced([inner.clone(), inner])))
    })
    .await;
    exhausts_attempts(|budget, inner| {
        buffer().service(balanced([(); 2].map(|()| stack(budget).layer(inner.clone()))))
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_balancer_inside_lets_a_retry_reach_another_server() {
    let servers = [Dependency::new(REFUSED), Dependency::new(OK)];
    let service = ServiceBuilder::new()
        .layer(stack(&Budget::default()))
        .buffer(64)
        .service(balanced(servers));
    let mut reports = Vec::new();
    for _ in 0..100 {
        reports.extend(together(&service, 1).await);
    }
    assert!(
        reports.iter().any(|report| report.outcome == Outcome::Succeeded && report.attempts > 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_buffer_between_the_budget_and_retry_leaves_retry_its_own_allowance() {
    let (budget, dependency) = (Budget::default(), Dependency::new(UNAVAILABLE));
    let (deadline, outer, retry) = stack(&budget);
    let service = ServiceBuilder::new()
        .layer((deadline, outer))
        .buffer(1_000)
        .layer(retry)
        .service(dependency.clone());
    together(&service, 1_000).await;
    assert!((1_001..=1_210).contains(&dependency.attempts()));
    assert_eq!(budget.snapshot().calls, 1_000);
}

#[tokio::test(start_paused = true)]
async fn clones_of_one_retry_service_each_keep_to_the_budget_outside_them() {
    let failing = tower::service_fn(async |()| Err::<(), BoxError>("down".into()));
    let mut retry = RetryLayer::new(Cloned::new().safety(|()| Safety::Read)).layer(failing);
    let budgets = [Budget::default(), Budget::default()];
    for budget in [0, 1, 0].map(|which| &budgets[which]) {
        BudgetLayer::new(budget.clone()).layer(&mut retry).oneshot(()).await.unwrap_err();
    }
    retry.oneshot(()).await.unwrap_err();
    assert_eq!(budgets.map(|budget| budget.snapshot().retries), [4, 2]);
}
