//! What an operator sees of an operation, and can do about it or one of its calls.

use bytes::Bytes;
use serde_json::json;
use tower_steady::{
    dedupe::{Ending, Operation},
    once::{Resolution, RunOnce, Task},
};

use crate::{
    bank::*,
    databases::{Database, on_each_database},
    service::{Service, behind_each_entry_point},
    support::*,
};

behind_each_entry_point! {
    an_operation_and_its_calls_are_listed_by_name,
    a_write_made_since_the_listing_is_not_erased,
    a_changed_call_goes_on_as_an_operator_says,
    a_refunded_call_in_a_finished_step_is_made_again,
}

on_each_database! {
    a_task_is_listed_by_name_and_resolved_in_a_transaction,
    a_finding_outlasts_the_retention,
}

async fn an_operation_and_its_calls_are_listed_by_name<C: Send + 'static>(service: Service<C>) {
    let bank = Bank::new();
    let pay = async |operation: &Operation<C>| {
        operation.set_name("payouts of May");
        Ok(bank.post_with("/pay", "5", step(Some("pay ada"))).await?.into())
    };
    assert!(service.run(false, pay).await.is_err());
    let listed = service.listed().await.remove(0);
    assert_eq!(
        (listed.name.as_deref(), &*listed.calls[0].step),
        (Some("payouts of May"), "pay ada")
    );

    assert!(service.dedupe.abandon(&listed.id).await.unwrap());
    assert!(service.run(true, pay).await.is_err());
    assert!(service.dedupe.rerun(&listed.id).await.unwrap());
    assert_eq!((service.run(true, pay).await, bank.applied().len()), (Ok(201), 1));
}

async fn a_write_made_since_the_listing_is_not_erased<C: Send + 'static>(service: Service<C>) {
    let (bank, mut listings) = (Bank::new(), Vec::new());
    for charges in 1..=2 {
        let ended = service.run(false, async |_| {
            for amount in 0..charges {
                bank.post("/charges", &amount.to_string()).await?;
            }
            Ok(0)
        });
        assert!(ended.await.is_err());
        listings.extend(service.listed().await);
    }
    for listed in &listings {
        let (dedupe, is_fresh) = (&service.dedupe, listed.calls.len() == 2);
        assert_eq!(dedupe.abandon(&listed.id).await.unwrap(), is_fresh);
        let refunded = dedupe.resolve(&listed.id, Ending::Refusal, Bytes::new(), secs(60));
        assert_eq!(refunded.await.unwrap(), is_fresh);
    }
    assert_eq!((listings.len(), service.listed().await.len()), (2, 0));
}

async fn a_changed_call_goes_on_as_an_operator_says<C: Send + 'static>(service: Service<C>) {
    let findings = [
        (Resolution::Finished(json!({})), 200, &["/charges 5"][..]),
        (Resolution::Refused("no".into()), 410, &["/charges 5"]),
        (Resolution::NotApplied, 201, &["/charges 5", "/charges 5 eur"]),
        // It goes under the logged key, which the bank has seen with another body.
        (Resolution::Rerun, 422, &["/charges 5"]),
    ];
    for (found, status, applied) in findings {
        let bank = Bank::new();
        service.next_operation();
        let charge = async |body| Ok(bank.post("/charges", body).await?.into());
        assert!(service.run(false, async |_| charge("5").await).await.is_err());
        let stopped = service.run(true, async |_| charge("5 eur").await).await.unwrap_err();
        assert!(stopped.contains("diverged"), "{stopped}");
        service.resolve_call(0, found).await;
        assert_eq!(service.run(true, async |_| charge("5 eur").await).await, Ok(status));
        assert_eq!(bank.applied(), applied);
    }
}

async fn a_refunded_call_in_a_finished_step_is_made_again<C: Send + 'static>(service: Service<C>) {
    let bank = Bank::new();
    let pay = async |it: &Operation<C>| {
        Ok(it.remember("pay", async { Ok(bank.post("/charges", "5").await?.into()) }).await?)
    };
    assert!(service.run(false, pay).await.is_err());
    service.resolve_call(service.listed().await[0].calls[0].number, Resolution::NotApplied).await;
    assert_eq!((service.run(true, pay).await, bank.applied().len()), (Ok(201), 2));
}

/// Without the log, the rerun would get a replay of the charge that was refunded.
async fn a_finding_outlasts_the_retention<D: Database>(database: D) {
    let (bank, task) = (Bank::new(), Task::new("acme", "k".parse().unwrap()));
    let tasks = RunOnce::new(database.instance().await, "renewals", millis(50)).unwrap();
    let charge = async |commit: bool| {
        let work =
            async |_| Ok(commit.then_some(bank.post("/charges", "5").await?).ok_or("down")?);
        tasks.run(&task, work).await.into_result()
    };
    assert!(charge(false).await.is_err());
    tokio::time::sleep(millis(100)).await;
    let listed =
        futures_util::TryStreamExt::try_next(&mut tasks.dedupe().unresolved(tasks.namespace()))
            .await;
    let id = listed.unwrap().unwrap().id;
    assert!(tasks.dedupe().resolve_call(&id, 0, Resolution::<()>::NotApplied).await.unwrap());
    assert_eq!(tasks.unresolved().await.unwrap().len(), 1);
    assert_eq!((charge(true).await.unwrap(), bank.applied().len()), (201, 2));
}

async fn a_task_is_listed_by_name_and_resolved_in_a_transaction<D: Database>(database: D) {
    let tasks = RunOnce::new(database.instance().await, "renewals", secs(3600)).unwrap();
    let (bank, task) = (Bank::new(), Task::new("acme", "2027-01".parse().unwrap()).step("sub 17"));
    let fail = async |_| Err::<u16, _>(format!("down after a {}", bank.charge().await).into());
    assert!(tasks.run(&task, fail).await.into_result().is_err());
    let [listed] = &tasks.unresolved().await.unwrap()[..] else { panic!("one is listed") };
    assert_eq!(listed.name(), "2027-01 / sub 17");

    let mut connection = database.connection().await;
    for (ending, rows) in [("ROLLBACK", 0), ("COMMIT", 1)] {
        D::try_on(&mut connection, "BEGIN").await.unwrap();
        assert!(tasks.resolve_in(&mut connection, listed, Resolution::Finished(7)).await.unwrap());
        D::write(&mut connection, 7).await;
        D::try_on(&mut connection, ending).await.unwrap();
        let still_listed = tasks.unresolved().await.unwrap().len();
        assert_eq!((database.rows().await.len(), still_listed), (rows, 1 - rows));
    }
    assert_eq!(tasks.run(&task, fail).await.into_result().unwrap(), 7);
}
