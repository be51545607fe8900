//! Who holds a key while its work waits, and what a run that loses it gets.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::{
    sync::{Barrier, Notify},
    time::sleep,
};
use tower_steady::{
    dedupe::{Dedupe, Operation, Record, Store, store::Fence},
    once::{RunOnce, Task},
};

use crate::{
    bank::*,
    databases::{Database, Postgres, on_each_database},
    service::Service,
    support::*,
};

on_each_database! {
    more_work_calls_out_at_once_than_there_are_connections,
    work_that_lost_its_lease_gets_the_recorded_result,
}

fn task() -> Task {
    Task::new("acme", "k".parse().unwrap())
}

/// There are four connections, so five runs meet only if none holds one.
async fn more_work_calls_out_at_once_than_there_are_connections<D: Database>(database: D) {
    let (services, bank, all) =
        (Service::each(database.instance().await), Bank::new(), Barrier::new(5));
    let sign_up = async |operation: &Operation<_>| {
        bank.charge().await;
        all.wait().await;
        D::write(&mut *operation.transaction().await?, 1).await;
        Ok(1)
    };
    let ended = join_all(services.iter().map(|service| service.run(true, sign_up))).await;
    assert_eq!((ended, database.rows().await.len()), (vec![Ok(1); 5], 5));
}

async fn work_that_lost_its_lease_gets_the_recorded_result<D: Database>(database: D) {
    let worker = async || Dedupe::leased(database.store().await.unwrap()).rerun_abandoned();
    let store = database.store().await.unwrap();
    let (frozen, rivals) = (Service::each(worker().await), Service::each(worker().await));
    for (frozen, rival) in frozen.iter().zip(rivals) {
        let ended = frozen.run(true, async |operation| {
            let lease = store.get(operation.id()).await?.unwrap();
            let fence = Fence { token: lease.token, lapsed: false };
            store.swap(operation.id(), fence, Some(&Record { ttl: secs(0), ..lease })).await?;
            assert_eq!(rival.run(true, async |_| Ok(2)).await, Ok(2));
            Ok(1)
        });
        assert_eq!(ended.await, Ok(2));
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn work_that_blocks_its_task_keeps_its_lease() {
    let (database, runs, begun) = (Postgres::new().await, Runs::default(), Arc::new(Notify::new()));
    let mut replicas = Vec::new();
    for is_first in [true, false] {
        let tasks = RunOnce::new(database.instance().await, "renewals", secs(3600)).unwrap();
        let (runs, has_begun) = (runs.clone(), begun.clone());
        let work = move |_| async move {
            has_begun.notify_one();
            sleep(millis(300)).await;
            // Longer than the lease.
            tokio::task::block_in_place(|| std::thread::sleep(millis(4_000)));
            Ok(runs.add())
        };
        replicas.push(tokio::spawn(async move { tasks.run(&task(), work).await }));
        if is_first {
            begun.notified().await;
        }
    }
    join_all(replicas).await;
    assert_eq!(runs.count(), 1);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_run_whose_first_lease_is_refused_claims_one_at_once() {
    let database = Postgres::new().await;
    let replica = async || RunOnce::new(database.instance().await, "renewals", secs(3600)).unwrap();
    let (first, second, task) = (replica().await, replica().await, task());
    let fail_once = "CREATE SEQUENCE faults; CREATE FUNCTION fail_once() RETURNS trigger \
        LANGUAGE plpgsql AS $$ BEGIN IF NEW.namespace LIKE 'steady-calls/%' THEN \
        IF nextval('faults') = 1 THEN RAISE 'one fault'; END IF; END IF; RETURN NEW; END $$; \
        CREATE TRIGGER fail_once BEFORE INSERT ON steady_records \
        FOR EACH ROW EXECUTE FUNCTION fail_once()";
    database.execute(fail_once).await;
    // The read starts once the log has tried to put a lease in the hold's place.
    let work = async |operation: Operation<_>| {
        let read = async { Ok(format!("{:?}", second.dedupe().status(operation.id()).await?)) };
        Ok(operation.remember("what a rival sees", read).await?)
    };
    assert_eq!(first.run(&task, work).await.into_result().unwrap(), "Running");
}

/// Behind a pooler, the renewal could be waiting for the very connection that the commit holds.
#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_commit_does_not_wait_for_a_renewal_of_its_lease() {
    let (database, bank, task) = (Postgres::new().await, Bank::new(), task());
    let dedupe = database.instance().await.lease(secs(6)).unwrap();
    let tasks = RunOnce::new(dedupe, "renewals", secs(3600)).unwrap();
    let blocker = tokio::sync::Mutex::new(database.connection().await);
    let work = async |operation: Operation<_>| {
        bank.charge().await;
        let hold_up_renewals = "BEGIN; SELECT FROM steady_records FOR UPDATE";
        Postgres::try_on(&mut *blocker.lock().await, hold_up_renewals).await.unwrap();
        sleep(millis(2_500)).await;
        Postgres::write(&mut *operation.transaction().await?, 1).await;
        Ok(())
    };
    let watch = async {
        until(async || database.rows().await.len() == 1).await;
        Postgres::try_on(&mut *blocker.lock().await, "ROLLBACK").await.unwrap();
    };
    tokio::join!(tasks.run(&task, work), watch).0.into_result().unwrap();
}
