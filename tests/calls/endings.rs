//! What a run's failure and its commit leave behind.

use futures_util::future::join_all;
use tower::Layer;
use tower_steady::{Policy, dedupe::Operation, http::Body};

use crate::{
    bank::*,
    databases::{Database, Sqlite, on_each_database},
    service::{Service, behind_each_entry_point},
    support::*,
    unresolved::in_a_process_that_ends,
};

behind_each_entry_point! {
    work_whose_call_was_not_sent_runs_again,
    work_that_may_have_used_an_unseen_client_does_not_run_again,
}

on_each_database! {
    a_finished_operation_is_not_listed_once_its_record_expires,
}

async fn work_whose_call_was_not_sent_runs_again<C: Send + 'static>(service: Service<C>) {
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let client = hyper_util::client::legacy::Client::builder(hyper_util::rt::TokioExecutor::new());
    let bank = Policy::new("bank").max_attempts(1).build().unwrap().layer(client.build_http());
    for method in ["GET", "POST"] {
        let request = http::Request::builder().method(method);
        let request = request.uri(format!("http://{}/", closed.local_addr().unwrap()));
        let ended = service
            .run(true, async |_| Ok(bank.send(request.body(Body::empty())?).await.map(|_| 1)?));
        assert!(ended.await.is_err() && service.listed().await.is_empty());
    }
    assert_eq!(service.run(true, async |_| Ok(1)).await, Ok(1));
}

/// Neither a read's 404 nor a step says that a later failure had no effect.
async fn work_that_may_have_used_an_unseen_client_does_not_run_again<C: Send + 'static>(
    service: Service<C>,
) {
    let crm = provider(|_| (404, String::new()));
    for (earlier, before) in ["nothing", "a read", "a step, and says so"].into_iter().enumerate() {
        let charges = Runs::default();
        service.next_operation();
        let charge = async |operation: &Operation<C>| {
            if before == "a read" {
                crm.client.send(http::Request::get("/coupon").body(Body::empty())?).await?;
            } else if before != "nothing" {
                operation.remember("price", async { Ok(5) }).await?;
                operation.mark_applied();
            }
            Ok(charges.add() as u64)
        };
        assert!(
            service.run(false, charge).await.is_err() && service.run(true, charge).await.is_err()
        );
        assert_eq!((charges.count(), service.listed().await.len()), (1, earlier + 1), "{before}");
    }
}

async fn a_finished_operation_is_not_listed_once_its_record_expires<D: Database>(database: D) {
    let bank = Bank::new();
    in_a_process_that_ends(async || {
        for service in Service::each(database.instance().await) {
            assert_eq!(service.run(true, async |_| Ok(bank.charge().await.into())).await, Ok(201));
        }
    });
    let a_week_passes = "UPDATE steady_records SET expires_at = expires_at - 604800000";
    database.execute(a_week_passes).await;
    tokio::time::sleep(millis(3_100)).await;
    let services = Service::each(database.instance().await);
    for service in &services {
        assert_eq!(service.listed().await.len(), 0);
    }

    // Each record now has its retention, and then its key is free.
    database.execute(a_week_passes).await;
    for service in &services {
        assert_eq!(service.run(true, async |_| Ok(2)).await, Ok(2));
    }
}

/// Work that never takes its transaction is not acknowledged either, since its charge is listed.
#[tokio::test]
async fn work_that_charged_and_then_met_the_write_lock_is_told_that_it_may_have_applied() {
    let database = Sqlite::new().await;
    let dedupe = database.instance().await.work_limit(secs(4)).unwrap().store_timeout(secs(2));
    let (services, mut holder) = (Service::each(dedupe.unwrap()), database.connection().await);
    let check = async |service: &Service<_>, takes_transaction: bool| {
        let bank = Bank::new();
        let ended = service.run(true, async |operation| {
            bank.charge().await;
            if takes_transaction {
                operation.transaction().await?;
            }
            Ok(1)
        });
        let error = ended.await.unwrap_err();
        assert!(error.contains("may have taken effect") || error.contains("unknown"), "{error}");
        assert!(!error.contains("did not start") && !error.contains("overloaded"), "{error}");
    };
    Sqlite::try_on(&mut holder, "BEGIN IMMEDIATE").await.unwrap();
    for (earlier, takes_transaction) in [true, false].into_iter().enumerate() {
        join_all(services.iter().map(|service| check(service, takes_transaction))).await;
        for service in &services {
            assert_eq!(service.listed().await.len(), earlier + 1);
            service.next_operation();
        }
    }
}
