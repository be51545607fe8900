//! Each kind of client logs its writes, under messages and steps as under handlers.

use std::{io, sync::Mutex};

use futures_util::TryStreamExt;
use tower::{Layer, ServiceBuilder, ServiceExt, limit::ConcurrencyLimit, service_fn};
use tower_steady::{
    BoxError, Budget, BudgetLayer, CallOptions, DeadlineLayer, IdempotencyKey, IdempotencyKeyLayer,
    Policy, RetryLayer, Safety,
    dedupe::{Dedupe, MemoryStore},
    http::Http,
    once::{Failure, Reason, RunOnce, Task},
};

use crate::{
    bank::*,
    databases::{Database, on_each_database},
    support::*,
};

on_each_database! {
    layers_stacked_by_hand_get_their_logged_keys,
    a_retrier_and_a_typed_service_are_logged,
    a_logged_write_keeps_the_capacity_that_it_reserved,
    a_message_that_is_refused_after_a_write_is_set_aside_as_unknown,
    a_rerun_may_leave_out_a_finished_step_or_a_harmless_call,
    a_write_past_the_limit_is_refused_and_the_rest_stay_listed,
}

async fn tasks<D: Database>(database: &D) -> (RunOnce<D::Connection>, Task) {
    let tasks = RunOnce::new(database.instance().await, "orders", secs(3600)).unwrap();
    (tasks, Task::new("acme", "k".parse().unwrap()))
}

/// Fails the first run in a way that has it run again.
fn fail_if(is_first: bool) -> Result<(), BoxError> {
    if is_first { Err(Failure::not_applied("try again").into()) } else { Ok(()) }
}

async fn layers_stacked_by_hand_get_their_logged_keys<D: Database>(database: D) {
    let ((tasks, task), bank, http) = (tasks(&database).await, Bank::new(), Http::default());
    let client = ServiceBuilder::new()
        .layer(DeadlineLayer::new(secs(10)).covering(http.clone()))
        .layer(IdempotencyKeyLayer::new(http.clone()).dedupe_window(secs(3600)))
        .layer(BudgetLayer::new(Budget::default()))
        .layer(RetryLayer::new(http))
        .service(bank.transport.clone());
    for amounts in [["1", "2"], ["2", "1"]] {
        // The retry must carry the logged key too.
        bank.script([Turn::LoseReply]);
        let handled = tasks.run(&task, async |_| {
            for amount in amounts {
                assert_eq!(
                    client.clone().oneshot(request("/charges", amount)).await?.status(),
                    201
                );
            }
            fail_if(amounts[0] == "1")
        });
        assert_eq!(handled.await.into_result().is_ok(), amounts[0] == "2");
    }
    assert_eq!(bank.applied(), ["/charges 1", "/charges 2"]);
}

async fn a_retrier_and_a_typed_service_are_logged<D: Database>(database: D) {
    let ((tasks, task), sent) = (tasks(&database).await, Mutex::new(Vec::new()));
    let note = |key: Option<IdempotencyKey>| {
        sent.lock().unwrap().push(key);
        std::future::ready(Ok::<_, io::Error>(()))
    };
    let retrier = Policy::new("ledger").dedupe_window(secs(3600)).retrier(|_| None).unwrap();
    let typed = ServiceBuilder::new()
        .layer(IdempotencyKeyLayer::field("stock", |key| key).dedupe_window(secs(3600)))
        .layer(RetryLayer::default())
        .service(service_fn(note));
    for is_first in [true, false] {
        let handled = tasks.run(&task, async |_| {
            retrier.run(|key| note(Some(key))).await?;
            typed.clone().oneshot(None).await?;
            fail_if(is_first)
        });
        assert_eq!(handled.await.into_result().is_ok(), !is_first);
        let listed: Vec<_> = tasks.dedupe().unresolved("once/orders").try_collect().await.unwrap();
        let logged: Vec<_> =
            listed.iter().flat_map(|it| &it.calls).map(|it| it.key.clone()).collect();
        assert_eq!(logged, if is_first { sent.lock().unwrap().clone() } else { Vec::new() });
    }
    let sent = sent.lock().unwrap();
    assert_eq!(sent[..2], sent[2..]);
}

async fn a_logged_write_keeps_the_capacity_that_it_reserved<D: Database>(database: D) {
    let ((tasks, task), bank) = (tasks(&database).await, Bank::new());
    let stack = Policy::new("bank").deadline(secs(10)).dedupe_window(secs(3600)).build().unwrap();
    let client = stack.layer(ConcurrencyLimit::new(bank.transport.clone(), 1));
    let work = async |_| Ok(client.send(request("/charges", "5")).await?.status().as_u16());
    assert_eq!(tasks.run(&task, work).await.into_result().unwrap(), 201);
}

async fn a_message_that_is_refused_after_a_write_is_set_aside_as_unknown<D: Database>(database: D) {
    let ((tasks, task), bank) = (tasks(&database).await, Bank::new());
    let run = async |task: &Task, charges: bool, ending: fn() -> Failure| {
        let work = async |operation: tower_steady::dedupe::Operation<_>| {
            if charges {
                bank.charge().await;
            }
            if task.key().as_str() != "k" {
                operation.mark_compensated();
            }
            Err::<(), _>(ending().into())
        };
        tasks.run(task, work).await.into_result().unwrap_err()
    };
    let sold_out = || Failure::permanent("sold out");
    assert!(matches!(
        run(&task, true, || Failure::not_applied("busy")).await,
        Reason::Incomplete(_)
    ));
    for _ in 0..2 {
        assert!(matches!(run(&task, false, sold_out).await, Reason::Unknown(_)));
    }
    assert!(matches!(run(&task.step("undone"), true, sold_out).await, Reason::Permanent(_)));
    assert_eq!(tasks.unresolved().await.unwrap(), std::slice::from_ref(&task));
    assert!(tasks.resolve(&task, Ok(())).await.unwrap());
    assert_eq!(tasks.unresolved().await.unwrap(), []);
}

async fn a_rerun_may_leave_out_a_finished_step_or_a_harmless_call<D: Database>(database: D) {
    let ((tasks, task), bank) = (tasks(&database).await, Bank::new());
    let steps = RunOnce::new(Dedupe::leased(MemoryStore::new()), "steps", secs(60)).unwrap();
    let auth = Bank::with(Policy::new("auth"));
    for is_first in [true, false] {
        let handled = tasks.run(&task, async |_| {
            steps.run(&task, async |_| Ok(bank.charge().await)).await.into_result()?;
            if is_first {
                auth.post_with("/token", "", CallOptions::new().safety(Safety::Repeatable)).await?;
            }
            fail_if(is_first)
        });
        assert_eq!(handled.await.into_result().is_ok(), !is_first);
    }
    assert_eq!((bank.applied().len(), tasks.unresolved().await.unwrap()), (1, Vec::new()));
}

async fn a_write_past_the_limit_is_refused_and_the_rest_stay_listed<D: Database>(database: D) {
    let (bank, errors) = (Bank::new(), std::sync::Arc::new(Mutex::new(Vec::new())));
    let seen = errors.clone();
    let shop = Shop::new(database.instance().await, &bank, move |run| {
        let seen = seen.clone();
        async move {
            let mut results = Vec::new();
            for together in [500; 20].into_iter().chain([1]) {
                let posts = (0..together).map(|_| run.bank.post("/charges", "5"));
                results.extend(futures_util::future::join_all(posts).await);
            }
            seen.lock().unwrap().extend(results.into_iter().filter_map(Result::err));
            run.answer(503).await
        }
    });
    assert_eq!(shop.order().await, "503 unknown");
    assert_eq!((bank.applied().len(), shop.unresolved().await[0].calls.len()), (10_000, 10_000));
    let [error] = &errors.lock().unwrap()[..] else { panic!("one is refused") };
    assert!(error.to_string().contains("at most 10000 writes"), "{error}");
}
