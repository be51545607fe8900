//! The four layers around a closure.

use std::{cell::Cell, future::pending, io, sync::Mutex};

use tokio::time::{Instant, sleep};
use tower_steady::{
    BoxError, Context, Error, IdempotencyKey, Outcome, Policy, Retrier, Safety, Stop, Verdict,
    once::Failure,
};

use crate::support::*;

fn retrier(policy: Policy) -> Retrier {
    let busy =
        |error: &Error| error.find::<io::Error>().map(|_| Verdict::not_applied().transient());
    policy.seeded(1).retrier(busy).unwrap()
}

async fn busy(_: IdempotencyKey) -> io::Result<()> {
    Err(io::ErrorKind::ResourceBusy.into())
}

fn ending(error: Error) -> (&'static str, u32, Stop) {
    let report = error.report();
    (report.outcome.as_str(), report.attempts, report.stop.unwrap())
}

#[tokio::test(start_paused = true)]
async fn a_write_that_may_have_applied_is_repeated_only_if_that_is_safe() {
    let (plain, lost) = (retrier(Policy::new("bank")), async |_| Err::<(), _>("lost"));
    for (retrier, expected) in [
        (plain.safety(Safety::Read), ("failed", 3, Stop::Attempts)),
        (plain.safety(Safety::Repeatable), ("unknown", 3, Stop::Attempts)),
        (retrier(Policy::new("bank").dedupe_window(DAY)), ("unknown", 3, Stop::Attempts)),
        (plain, ("unknown", 1, Stop::UnsafeToRepeat)),
    ] {
        assert_eq!(ending(retrier.run(lost).await.unwrap_err()), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_closure_may_borrow_on_a_spawned_task_and_keeps_its_key() {
    async fn call(bank: &Retrier, key: &IdempotencyKey, text: &str) -> (usize, u32) {
        let keys = Mutex::new(Vec::new());
        let work = async |key: IdempotencyKey| {
            keys.lock().unwrap().push(key.clone());
            sleep(SECOND).await;
            let first = keys.lock().unwrap().len() == 1;
            if first { busy(key).await.map(|()| 0) } else { Ok(text.len()) }
        };
        let done = bank.run_with(key.clone(), work).await.unwrap();
        assert_eq!(*keys.lock().unwrap(), [key.clone(), key.clone()]);
        (done.response, done.report.attempts)
    }
    let bank = retrier(Policy::new("bank"));
    let spawned = tokio::spawn(async move { call(&bank, &IdempotencyKey::random(), "text").await });
    assert_eq!(spawned.await.unwrap(), (4, 2));
}

#[tokio::test(start_paused = true)]
async fn the_soonest_deadline_ends_the_call_and_its_outcome_has_the_key() {
    let (bank, key) = (retrier(Policy::new("bank").deadline(5 * SECOND)), IdempotencyKey::random());
    for (callers, expected) in [(DAY, 5 * SECOND), (SECOND, SECOND)] {
        let (start, context) = (Instant::now(), Context::current().with_deadline(callers));
        let call = bank.run_with(key.clone(), |_| pending::<io::Result<()>>());
        let error = context.scope(call).await.unwrap_err();
        assert!(error.is_timeout());
        assert_eq!(error.outcome(), Outcome::Unknown { key: Some(key.clone()) });
        assert_eq!(start.elapsed(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn calls_share_a_budget() {
    let bank = retrier(Policy::new("bank"));
    let calls = (0..1000).map(async |_| bank.run(busy).await.unwrap_err().report().attempts);
    let attempts: u32 = futures_util::future::join_all(calls).await.iter().sum();
    assert!((1001..1500).contains(&attempts), "{attempts}");
}

#[tokio::test(start_paused = true)]
async fn a_retrier_inside_another_does_not_multiply() {
    let (outer, inner) = (retrier(Policy::new("outer")), retrier(Policy::new("inner")));
    let attempts = Cell::new(0);
    let work = |key| {
        attempts.update(|count| count + 1);
        busy(key)
    };
    let error = outer.run(|_| inner.run(work)).await.unwrap_err();
    assert_eq!((ending(error), attempts.get()), (("failed", 1, Stop::ServerSaidNo), 3));
}

#[tokio::test(start_paused = true)]
async fn a_task_gives_its_calls_the_same_keys_in_each_run() {
    let (once, bank) = (leased(), retrier(Policy::new("bank").dedupe_window(DAY)));
    let keys_of = async |task| {
        let mut keys = Vec::new();
        let work = async |_| {
            for _ in 0..2 {
                keys.push(bank.run(async |key| Ok::<_, BoxError>(key)).await?);
            }
            Err::<(), _>(Failure::not_applied("run it again").into())
        };
        assert_eq!(summary(once.run(&task, work).await), "redeliver Incomplete");
        keys
    };
    let first = keys_of(task("a")).await;
    assert_ne!(first[0], first[1]);
    assert_eq!(
        first[0].as_str(),
        "a61aa2e9-52db-823b-bd3f-c79ca0ba0218",
        "a run may resume under a later release"
    );
    assert_eq!(first, keys_of(task("a")).await);
    assert_ne!(first[0], keys_of(task("a").step("b")).await[0]);
}

#[test]
fn a_retrier_refuses_settings_that_it_would_ignore() {
    let classifying = Policy::new("a").classifier(tower_steady::http::Classifier::new(|_| None));
    for (policy, setting) in
        [(classifying, "classifier"), (Policy::new("a").safety("/", Safety::Read), "route")]
    {
        assert_eq!(policy.retrier(|_| None).unwrap_err().setting(), setting);
    }
}
