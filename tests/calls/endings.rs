//! What a run's failure, its commit and its resolution leave behind.

use std::sync::Arc;

use http::Response;
use tokio::sync::Notify;
use tower::Layer;
use tower_steady::{
    Policy,
    dedupe::{Dedupe, MemoryStore, Store, store::Fence},
    http::Body,
    once::{Handled, Reason, RunOnce, Task},
    server::Resolution,
};

use crate::{
    bank::*,
    databases::{Database, Sqlite, on_each_database},
    support::*,
    unresolved::in_a_process_that_ends,
};

on_each_database! {
    a_write_made_since_the_listing_is_not_erased,
    a_task_whose_call_was_not_sent_is_redelivered,
    a_finished_operation_is_not_listed_once_its_record_expires,
}

fn task() -> Task {
    Task::new("acme", "k".parse().unwrap())
}

async fn a_write_made_since_the_listing_is_not_erased<D: Database>(database: D) {
    let shop = Shop::new(database.instance().await, &Bank::new(), async |run| {
        for amount in 0..run.number {
            run.bank.post("/charges", &amount.to_string()).await.unwrap();
        }
        run.answer(503).await
    });
    shop.order().await;
    let stale = shop.unresolved().await.remove(0);
    shop.order().await;
    let refunded =
        || Resolution::Finished(Response::builder().status(410).body("".into()).unwrap());
    assert!(!shop.layer.abandon(&stale.id).await.unwrap());
    assert!(!shop.layer.resolve(&stale.id, refunded()).await.unwrap());

    let fresh = shop.unresolved().await.remove(0);
    assert_eq!(fresh.calls.len(), 2);
    assert!(shop.layer.abandon(&fresh.id).await.unwrap());
    assert!(shop.layer.resolve(&fresh.id, refunded()).await.unwrap());
    assert_eq!((&*shop.order().await, shop.unresolved().await.len()), ("410", 0));
}

async fn a_task_whose_call_was_not_sent_is_redelivered<D: Database>(database: D) {
    let tasks = RunOnce::new(database.instance().await, "renewals", secs(3600)).unwrap();
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let client = hyper_util::client::legacy::Client::builder(hyper_util::rt::TokioExecutor::new());
    let bank = Policy::new("bank").max_attempts(1).build().unwrap().layer(client.build_http());
    for method in ["GET", "POST"] {
        let request = http::Request::builder().method(method);
        let request = request.uri(format!("http://{}/", closed.local_addr().unwrap()));
        let work = async |_| Ok(bank.send(request.body(Body::empty())?).await.map(drop)?);
        let handled = tasks.run(&task(), work).await;
        assert!(
            matches!(handled, Handled::Redeliver { reason: Reason::NotApplied(_), .. }),
            "{handled:?}"
        );
    }
    assert_eq!(tasks.unresolved().await.unwrap(), []);

    // Work that made no call which we saw may have made one that we did not.
    let unseen =
        tasks.run::<(), _>(&task().step("unseen"), async |_| Err("the SDK failed".into())).await;
    assert!(matches!(unseen, Handled::SetAside(Reason::Unknown(_))));
}

async fn a_finished_operation_is_not_listed_once_its_record_expires<D: Database>(database: D) {
    let bank = Bank::new();
    in_a_process_that_ends(async || {
        let shop = Shop::new(database.instance().await, &bank, async |run| {
            run.bank.charge().await;
            run.answer(201).await
        });
        assert_eq!(shop.order().await, "201");
    });
    let a_week_passes = "UPDATE steady_records SET expires_at = expires_at - 604800000";
    database.execute(a_week_passes).await;
    let shop = Shop::new(database.instance().await, &bank, async |run| run.answer(500).await);
    tokio::time::sleep(millis(3_100)).await;
    assert_eq!(shop.unresolved().await.len(), 0);

    // The record now has its retention, and then the key is free.
    database.execute(a_week_passes).await;
    assert_eq!(shop.state().await, "absent");
}

#[tokio::test(start_paused = true)]
async fn work_that_lost_its_lease_gets_the_recorded_result() {
    let store = MemoryStore::new();
    let worker = || {
        RunOnce::new(Dedupe::leased(store.clone()).rerun_abandoned(), "ship", secs(3600)).unwrap()
    };
    let (frozen, rival, task) = (worker(), worker(), task());
    let work = async |operation: tower_steady::dedupe::Operation| {
        let lease = store.get(operation.id()).await?.unwrap();
        let fence = Fence { token: lease.token, lapsed: false };
        let lapsed = tower_steady::dedupe::Record { ttl: secs(0), ..lease };
        store.swap(operation.id(), fence, Some(&lapsed)).await?;
        rival.run(&task, async |_| Ok("second label".to_owned())).await.into_result()?;
        Ok("first label".to_owned())
    };
    assert_eq!(frozen.run(&task, work).await.into_result().unwrap(), "second label");
}

#[tokio::test]
async fn a_handler_that_charged_and_then_met_the_write_lock_is_not_told_that_it_did_not_start() {
    let (database, locked) = (Sqlite::new().await, Arc::new(Notify::new()));
    let dedupe = database.instance().await;
    let holder = RunOnce::new(dedupe.clone(), "holder", secs(60)).unwrap();
    let shop = Shop::new(dedupe.work_limit(secs(2)).unwrap(), &Bank::new(), async |run| {
        run.bank.charge().await;
        run.answer(201).await
    });
    let (task, hold) = (task(), async |operation: tower_steady::dedupe::Operation<_>| {
        let _tx = operation.transaction().await?;
        locked.notify_one();
        std::future::pending::<Result<(), tower::BoxError>>().await
    });
    let order = async {
        locked.notified().await;
        send(&shop.app, post("k")).await
    };
    let reply =
        tokio::select! { _ = holder.run(&task, hold) => unreachable!(), reply = order => reply };
    let text = String::from_utf8_lossy(&reply.body);
    assert!(text.contains("may have taken effect"), "{text}");
    assert_eq!(shop.unresolved().await.len(), 1);
}
