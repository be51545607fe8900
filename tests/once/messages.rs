//! What a consumer is told to do with each delivery.

use std::{cell::Cell, collections::HashMap, future::pending};

use tokio::time::{sleep, timeout};
use tower::{Layer, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_steady::{
    BoxError, Context, Policy,
    dedupe::{Dedupe, MemoryStore, Operation},
    once::{Failure, Handled, RunOnce, RunOnceLayer, Task},
};

use crate::{
    databases::{Database, on_each_database},
    support::*,
};

on_each_database! {
    a_failure_is_rolled_back_and_redelivered,
    a_permanent_failure_is_undone_and_stays_set_aside,
    a_message_whose_commit_fails_is_not_acknowledged,
    only_keyed_calls_are_made_again_after_a_rollback,
    a_failure_outside_the_transaction_is_unknown,
}

async fn a_failure_is_rolled_back_and_redelivered<D: Database>(database: D) {
    let (once, task) = (once(database.instance().await), task("m"));
    let fail = async |operation| write::<D>(operation, 1).await.and(Err::<i64, _>("oops".into()));
    assert_eq!(summary(once.run(&task, fail).await), "redeliver NotApplied");
    let panic = async |operation| write::<D>(operation, 2).await.map::<i64, _>(|_| panic!("oops"));
    assert_eq!(summary(once.run(&task, panic).await), "redeliver NotApplied");
    assert_eq!(summary(once.run(&task, |operation| write::<D>(operation, 3)).await), "done 3");
    assert_eq!(database.rows().await, [3]);

    // The acknowledgement was lost, and another process gets the message.
    let other = self::once(database.instance().await);
    assert_eq!(summary(other.run(&task, never).await), "replayed 3");
}

async fn a_permanent_failure_is_undone_and_stays_set_aside<D: Database>(database: D) {
    let (once, task) = (once(database.instance().await), task("m"));
    let refuse = async |operation| {
        write::<D>(operation, 1).await.and(Err::<i64, _>(Failure::permanent("no such sku").into()))
    };
    assert_eq!(summary(once.run(&task, refuse).await), "aside Permanent");
    let again = once.run(&task, never).await.into_result().unwrap_err();
    assert_eq!(again.to_string(), "the task failed for good: no such sku");
    assert!(database.rows().await.is_empty());
}

async fn a_message_whose_commit_fails_is_not_acknowledged<D: Database>(database: D) {
    database.execute("CREATE TABLE parents (id BIGINT PRIMARY KEY)").await;
    let children =
        "CREATE TABLE children (id BIGINT REFERENCES parents DEFERRABLE INITIALLY DEFERRED)";
    database.execute(children).await;
    let orphan = async |operation: Operation<D::Connection>| {
        D::try_on(&mut *operation.transaction().await?, "INSERT INTO children VALUES (1)").await?;
        write::<D>(operation, 1).await
    };
    let handled = once(database.instance().await).run(&task("m"), orphan).await;
    assert_eq!(summary(handled), "aside Permanent");
    assert!(database.rows().await.is_empty());
}

async fn only_keyed_calls_are_made_again_after_a_rollback<D: Database>(database: D) {
    let once = once(database.instance().await);
    for (name, policy, expected) in [
        ("keyed", Policy::new("mail").dedupe_window(DAY), "redeliver Incomplete"),
        ("unkeyed", Policy::new("mail"), "aside Unknown"),
    ] {
        let mail = policy.retrier(|_| None).unwrap();
        let work = async |operation| {
            write::<D>(operation, 1).await?;
            mail.run(async |_| Ok::<_, BoxError>(())).await?;
            Err::<(), _>("oops".into())
        };
        assert_eq!(summary(once.run(&task(name), work).await), expected);
    }
    assert_eq!(summary(once.run(&task("unkeyed"), never).await), "aside Unknown");
    // The keyed one is in doubt too, until it is redelivered.
    let unresolved = once.unresolved().await.unwrap();
    assert!(
        unresolved.len() == 2
            && ["keyed", "unkeyed"].iter().all(|it| unresolved.contains(&task(it)))
    );
    assert_eq!(database.rows().await, [0; 0]);
}

async fn a_failure_outside_the_transaction_is_unknown<D: Database>(database: D) {
    let (once, task) = (once(database.instance().await), task("m"));
    let fail = async |_| Err::<i64, _>("oops".into());
    assert_eq!(summary(once.run(&task, fail).await), "aside Unknown");
    assert_eq!(summary(once.run(&task, never).await), "aside Unknown");
}

#[tokio::test(start_paused = true)]
async fn a_leased_failure_with_nothing_applied_runs_again() {
    let (once, task) = (leased().redeliver_after(2 * SECOND), task("m"));
    let fail = async |_| Err::<i64, _>(Failure::not_applied("refused to connect").into());
    let Handled::Redeliver { after, .. } = once.run(&task, fail).await else { panic!() };
    assert!((2 * SECOND..=3 * SECOND).contains(&after));
    assert_eq!(summary(once.run(&task, async |_| Ok(2)).await), "done 2");
    assert_eq!(summary(once.run(&task, never).await), "replayed 2");
}

#[tokio::test(start_paused = true)]
async fn a_duplicate_of_running_work_is_deferred() {
    let (once, task) = (leased(), task("m"));
    let slow = async |_| {
        sleep(20 * SECOND).await;
        Err::<i64, _>(Failure::not_applied("oops").into())
    };
    let (first, duplicate) = tokio::join!(biased; once.run(&task, slow), once.run(&task, never));
    assert_eq!(summary(duplicate), "redeliver InProgress");
    assert_eq!(summary(first), "redeliver NotApplied");
}

#[tokio::test(start_paused = true)]
async fn an_error_a_panic_and_a_crash_stay_unknown_until_resolved() {
    let once = leased();
    let _ = once.run::<i64, _>(&task("error"), async |_| Err("oops".into())).await;
    let _ = once.run::<i64, _>(&task("panic"), async |_| panic!("oops")).await;
    let _ = timeout(SECOND, once.run::<i64, _>(&task("crash"), |_| pending())).await;
    assert_eq!(once.unresolved().await.unwrap().len(), 2, "a live lease is not in doubt");
    sleep(8 * DAY).await;

    let mut unresolved = once.unresolved().await.unwrap();
    unresolved.sort_by_key(|task| task.key().as_str().to_owned());
    assert_eq!(unresolved, [task("crash"), task("error"), task("panic")]);
    for (task, (found, expected)) in unresolved.iter().zip([
        (Ok(7), "replayed 7"),
        (Err(Failure::permanent("declined")), "aside Permanent"),
        (Err(Failure::not_applied("no trace")), "done 8"),
    ]) {
        assert_eq!(summary(once.run(task, never).await), "aside Unknown");
        assert!(once.resolve(task, found).await.unwrap());
        assert_eq!(summary(once.run(task, async |_| Ok(8)).await), expected);
        assert!(!once.resolve(task, Ok(9)).await.unwrap());
    }
}

#[tokio::test(start_paused = true)]
async fn not_applied_is_not_believed_after_an_unkeyed_write() {
    let (once, mail) = (leased(), Policy::new("mail").retrier(|_| None).unwrap());
    let work = async |_| {
        mail.run(async |_| Err::<i64, _>("timed out"))
            .await
            .map_err(|no| Failure::not_applied(no).into())
    };
    assert_eq!(summary(once.run(&task("m"), work).await), "aside Unknown");
    assert_eq!(summary(once.run(&task("m"), never).await), "aside Unknown");
}

#[tokio::test(start_paused = true)]
async fn payloads_scopes_and_consumers_are_kept_apart() {
    let dedupe = Dedupe::leased(MemoryStore::new());
    let (once, order) = (once(dedupe.clone()), |payload| task("m").payload(payload));
    assert_eq!(summary(once.run(&order(r#"{"a":1,"b":2}"#), async |_| Ok(1)).await), "done 1");
    assert_eq!(summary(once.run(&order(r#"{"b": 2, "a": 1}"#), never).await), "replayed 1");
    assert_eq!(summary(once.run(&order(r#"{"a":1,"b":3}"#), never).await), "aside Mismatch");

    let theirs = Task::new("globex", "m".parse().unwrap());
    assert_eq!(summary(once.run(&theirs, async |_| Ok(2)).await), "done 2");
    let audit = RunOnce::new(dedupe, "audit", DAY).unwrap();
    assert_eq!(summary(audit.run(&task("m"), async |_| Ok(3)).await), "done 3");
}

#[tokio::test(start_paused = true)]
async fn a_result_that_cannot_be_replayed_is_still_acknowledged() {
    let once = leased();
    let _ = once.run(&task("retyped"), async |_| Ok("a secret".to_owned())).await;
    let retyped = summary(once.run(&task("retyped"), never).await);
    assert_eq!(retyped, "replayed, but the stored value cannot be read as a `i64`");

    let large = once.run(&task("large"), async |_| Ok("x".repeat(3 << 20))).await;
    assert!(summary(large).starts_with("done, but the value takes 3145730 bytes"));
    let odd = once.run(&task("odd"), async |_| Ok(HashMap::from([((1, 2), 3)]))).await;
    assert_eq!(summary(odd), "done, but the value cannot be written as JSON");
    for key in ["large", "odd"] {
        let replay = summary(once.run(&task(key), never).await);
        assert!(replay.starts_with("replayed, but the value was not kept"), "{replay}");
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_starts_when_the_store_is_full_or_the_deadline_has_passed() {
    let full = once(Dedupe::leased(MemoryStore::with_capacity(0, 0)));
    assert_eq!(summary(full.run(&task("m"), never).await), "redeliver Store");

    let (once, late) = (leased(), Context::current().with_deadline(SECOND));
    sleep(SECOND).await;
    assert_eq!(summary(late.scope(once.run(&task("m"), never)).await), "redeliver NotApplied");
    assert_eq!(summary(once.run(&task("m"), async |_| Ok(1)).await), "done 1");
}

#[tokio::test(start_paused = true)]
async fn work_may_borrow_on_a_spawned_task() {
    async fn handle(once: &RunOnce, text: &str, seen: &mut Vec<usize>) -> String {
        let work = async |_| {
            sleep(SECOND).await;
            seen.push(text.len());
            Ok(seen.len())
        };
        summary(once.run(&task("m"), work).await)
    }
    let handled = tokio::spawn(async { handle(&leased(), "text", &mut Vec::new()).await });
    assert_eq!(handled.await.unwrap(), "done 1");
}

fn layer() -> RunOnceLayer<&'static str> {
    RunOnceLayer::new(leased(), |id: &&str| Ok(Task::new("acme", id.parse()?)))
}

#[tokio::test(start_paused = true)]
async fn the_layer_finishes_a_dropped_call_and_sets_aside_a_nameless_message() {
    thread_local!(static RUNS: Cell<u32> = const { Cell::new(0) });
    let service = layer().layer(service_fn(async |_| {
        sleep(2 * SECOND).await;
        RUNS.set(RUNS.get() + 1);
        Ok::<_, Failure>(RUNS.get())
    }));
    assert!(timeout(SECOND, service.clone().oneshot("m")).await.is_err());
    assert_eq!(summary(service.clone().oneshot("m").await.unwrap()), "replayed 1");
    assert_eq!(summary(service.oneshot("").await.unwrap()), "aside Unidentified");
}

#[tokio::test(start_paused = true)]
async fn the_layer_keeps_backpressure_and_hears_failures_through_other_layers() {
    let mut service = ServiceBuilder::new()
        .layer(layer())
        .concurrency_limit(1)
        .timeout(SECOND)
        .service_fn(async |_| Err::<(), _>(Failure::permanent("no")));
    let call = service.ready().await.unwrap().call("m");
    assert!(timeout(SECOND, service.ready()).await.is_err());
    assert_eq!(summary(call.await.unwrap()), "aside Permanent");
    service.ready().await.unwrap();
}
