//! Recorded steps, harmless calls, and what an operator can do about one call.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures_util::TryStreamExt;
use serde_json::json;
use tower_steady::{
    BoxError, CallOptions, Policy,
    dedupe::{Dedupe, MemoryStore, Operation, Unresolved},
    once::{Failure, Reason, Resolution, RunOnce, Task},
};

use crate::{
    bank::*,
    databases::{Database, on_each_database},
    support::*,
};

on_each_database! {
    a_read_that_changes_is_remembered,
    a_finished_step_is_not_run_again_even_if_its_write_had_no_key,
    a_renamed_step_does_not_send_its_unkeyed_write_again,
    a_step_that_is_cut_short_waits_for_an_operator,
    a_result_that_cannot_be_read_or_kept_stops_the_run,
    a_harmless_call_leaves_a_decline_certain,
    a_harmless_call_with_no_key_leaves_a_tasks_refusal_certain,
    a_step_that_is_tried_again_in_one_run_resends_its_write,
    a_changed_call_goes_on_as_an_operator_says,
    a_failure_that_a_write_followed_is_sent_again_only_when_allowed,
    a_task_is_listed_by_name_and_resolved_in_a_transaction,
}

struct Billing<C> {
    tasks: RunOnce<C>,
    task: Task,
}

impl<C: Send + 'static> Billing<C> {
    fn new(dedupe: Dedupe<C>) -> Self {
        let tasks = RunOnce::new(dedupe, "renewals", secs(3600)).unwrap();
        Self { tasks, task: Task::new("acme", "2027-01".parse().unwrap()).step("sub 17") }
    }

    /// Runs `work`, and then fails unless the run is to `commit`.
    async fn run(
        &self,
        commit: bool,
        work: impl AsyncFnOnce(&Operation<C>) -> Result<u64, BoxError>,
    ) -> Result<u64, Reason> {
        let work = async |operation| {
            let value = work(&operation).await?;
            if commit { Ok(value) } else { Err("the database is down".into()) }
        };
        self.tasks.run(&self.task, work).await.into_result()
    }

    async fn listed(&self) -> Vec<Unresolved> {
        self.tasks.dedupe().unresolved("once/renewals").try_collect().await.unwrap()
    }

    async fn resolve_call(&self, number: usize, found: Resolution<serde_json::Value>) {
        let id = self.listed().await.remove(0).id;
        assert!(self.tasks.dedupe().resolve_call(&id, number, found).await.unwrap());
        assert!(self.tasks.resolve::<()>(&Task::of(&id), Resolution::Rerun).await.unwrap());
    }
}

async fn a_read_that_changes_is_remembered<D: Database>(database: D) {
    let (billing, bank) = (Billing::new(database.instance().await), Bank::new());
    for (price, commit) in [(5, false), (6, false), (7, true)] {
        let ended = billing.run(commit, async |operation| {
            let price = operation.remember("price", async { Ok(price) }).await?;
            bank.post("/charges", &price.to_string()).await?;
            Ok(price)
        });
        assert_eq!(ended.await.ok(), commit.then_some(5));
    }
    assert_eq!((bank.applied(), billing.listed().await.len()), (vec!["/charges 5".into()], 0));
}

async fn a_finished_step_is_not_run_again_even_if_its_write_had_no_key<D: Database>(database: D) {
    let (billing, mail) =
        (Billing::new(database.instance().await), Bank::with(Policy::new("mail")));
    let texts = AtomicUsize::new(0);
    for commit in [false, true] {
        let ended = billing.run(commit, async |operation| {
            operation.remember("mail", async { Ok(mail.post("/mail", "hi").await?) }).await?;
            Ok(operation.step("text", async { Ok(texts.fetch_add(1, SeqCst) as u64) }).await?)
        });
        assert_eq!(ended.await.ok(), commit.then_some(0));
        let listed: Vec<_> =
            billing.listed().await.into_iter().flat_map(|it| it.calls).map(|it| it.step).collect();
        assert_eq!(listed, if commit { &[][..] } else { &["mail / POST /mail", "text"] });
    }
    assert_eq!((mail.applied().len(), texts.into_inner()), (1, 1));
}

async fn a_renamed_step_does_not_send_its_unkeyed_write_again<D: Database>(database: D) {
    let (billing, mail) =
        (Billing::new(database.instance().await), Bank::with(Policy::new("mail")));
    for (name, commit) in [("mail", false), ("welcome", true), ("mail", true)] {
        let ended = billing.run(commit, async |operation| {
            Ok(operation
                .remember(name, async { Ok(mail.post("/mail", "hi").await?.into()) })
                .await?)
        });
        assert_eq!((ended.await.is_ok(), mail.applied().len()), (commit && name == "mail", 1));
    }
}

async fn a_step_that_is_cut_short_waits_for_an_operator<D: Database>(database: D) {
    let (billing, texts) = (Billing::new(database.instance().await), AtomicUsize::new(0));
    let text = async |operation: &Operation<_>| {
        let send = async {
            match texts.fetch_add(1, SeqCst) {
                0 => Err(Failure::not_applied("busy").into()),
                _ => Err("timed out".into()),
            }
        };
        Ok(operation.step("text", send).await?)
    };
    assert!(matches!(billing.run(true, text).await, Err(Reason::NotApplied(_))));
    for _ in 0..2 {
        assert!(matches!(billing.run(true, text).await, Err(Reason::Unknown(_))));
    }
    assert!(billing.listed().await[0].reason.contains("call 0, `text`, cannot be repeated"));
    billing.resolve_call(0, Resolution::Finished(json!(9))).await;
    assert_eq!((billing.run(true, text).await.unwrap(), texts.into_inner()), (9, 2));
}

async fn a_result_that_cannot_be_read_or_kept_stops_the_run<D: Database>(database: D) {
    let mut billing = Billing::new(database.instance().await);
    let large = billing.run(true, async |operation| {
        operation.remember("large", async { Ok("x".repeat(300_000)) }).await?;
        Ok(0)
    });
    assert!(large.await.unwrap_err().to_string().contains("at most 256 KiB"));

    billing.task = billing.task.step("changed type");
    let text = async |it: &Operation<_>| {
        Ok(it.remember("price", async { Ok("5".to_owned()) }).await?.parse()?)
    };
    let number =
        async |it: &Operation<_>| Ok(it.remember("price", async { Ok(6) }).await.unwrap_or(0));
    assert!(billing.run(false, text).await.is_err() && billing.run(true, number).await.is_err());
    let reason = &billing.listed().await[0].reason;
    assert!(reason.contains("call 0, `price`, is done, but"), "{reason}");
    billing.resolve_call(0, Resolution::Finished(json!(5))).await;
    assert_eq!(billing.run(true, number).await.unwrap(), 5);
}

#[tokio::test]
async fn leased_work_is_told_that_it_has_no_steps() {
    let billing = Billing::new(Dedupe::leased(MemoryStore::new()));
    let ended =
        billing.run(true, async |it| Ok(it.remember("price", async { Ok(5) }).await?)).await;
    assert!(ended.unwrap_err().to_string().contains("only `Dedupe::transactional` records steps"));
    assert_eq!(billing.listed().await[0].name.as_deref(), Some("2027-01 / sub 17"));
}

async fn a_harmless_call_leaves_a_decline_certain<D: Database>(database: D) {
    async fn check<C: Send + 'static>(dedupe: Dedupe<C>) {
        let bank = Bank::new();
        bank.script([Turn::Serve, Turn::Refuse(402)]);
        let shop = Shop::new(dedupe, &bank, async |run| {
            run.bank.post_with("/customers", "ada", CallOptions::new().harmless()).await.unwrap();
            run.answer(run.bank.charge().await).await
        });
        assert_eq!((&*shop.order().await, &*shop.state().await), ("402", "refused"));
        assert!(shop.unresolved().await.is_empty());
    }
    check(database.instance().await).await;
    check(Dedupe::leased(MemoryStore::new())).await;
}

async fn a_harmless_call_with_no_key_leaves_a_tasks_refusal_certain<D: Database>(database: D) {
    let (billing, crm) = (Billing::new(database.instance().await), Bank::with(Policy::new("crm")));
    let ended = billing.run(true, async |_| {
        crm.post_with("/customers", "ada", CallOptions::new().harmless()).await?;
        Err(Failure::permanent("declined").into())
    });
    assert!(matches!(ended.await, Err(Reason::Permanent(_))));
    assert!(billing.listed().await.is_empty());
}

async fn a_step_that_is_tried_again_in_one_run_resends_its_write<D: Database>(database: D) {
    let bank = Bank::with(Policy::new("bank").dedupe_window(secs(3600)).max_attempts(1));
    bank.script([Turn::LoseReply]);
    let billing = Billing::new(database.instance().await);
    let ended = billing.run(true, async |operation| {
        let pay = || operation.remember("pay", async { Ok(bank.post("/pay", "5").await?.into()) });
        assert!(pay().await.is_err());
        Ok(pay().await?)
    });
    assert_eq!((ended.await.unwrap(), bank.applied().len()), (201, 1));
}

async fn a_changed_call_goes_on_as_an_operator_says<D: Database>(database: D) {
    let findings = [
        (Resolution::Finished(json!({})), 200, &["/charges 5"][..]),
        (Resolution::Refused("no".into()), 410, &["/charges 5"]),
        (Resolution::NotApplied, 201, &["/charges 5", "/charges 5 eur"]),
        // It goes under the logged key, which the bank has seen with another body.
        (Resolution::Rerun, 422, &["/charges 5"]),
    ];
    for (number, (found, status, applied)) in findings.into_iter().enumerate() {
        let (mut billing, bank) = (Billing::new(database.instance().await), Bank::new());
        billing.task = billing.task.step(&number.to_string());
        let charge = async |body| Ok(bank.post("/charges", body).await?.into());
        assert!(billing.run(false, async |_| charge("5").await).await.is_err());
        let stopped = billing.run(true, async |_| charge("5 eur").await).await.unwrap_err();
        assert!(stopped.to_string().contains("diverged"), "{stopped}");
        billing.resolve_call(0, found).await;
        assert_eq!(billing.run(true, async |_| charge("5 eur").await).await.unwrap(), status);
        assert_eq!(bank.applied(), applied);
    }
}

async fn a_failure_that_a_write_followed_is_sent_again_only_when_allowed<D: Database>(database: D) {
    let bank = Bank::with(Policy::new("bank").dedupe_window(secs(3600)).max_attempts(1));
    let billing = Billing::new(database.instance().await);
    bank.script([Turn::Refuse(429)]);
    let pay = async |_: &Operation<_>| match [
        bank.post("/pay", "a").await?,
        bank.post("/pay", "b").await?,
    ] {
        [201, 201] => Ok(2),
        _ => Err("one is unpaid".into()),
    };
    assert!(billing.run(true, pay).await.is_err() && billing.run(true, pay).await.is_err());
    let reason = &billing.listed().await[0].reason;
    assert!(
        reason.contains("call 0, `POST /pay`, failed") && reason.contains("name separate"),
        "{reason}"
    );
    billing.resolve_call(0, Resolution::Rerun).await;
    assert_eq!((billing.run(true, pay).await.unwrap(), bank.applied().len()), (2, 2));
}

async fn a_task_is_listed_by_name_and_resolved_in_a_transaction<D: Database>(database: D) {
    let (billing, bank) = (Billing::new(database.instance().await), Bank::new());
    let pay = async |_: &Operation<_>| {
        Ok(bank.post_with("/pay", "5", CallOptions::new().step("pay ada")).await?.into())
    };
    assert!(billing.run(false, pay).await.is_err());
    let [task] = &billing.tasks.unresolved().await.unwrap()[..] else { panic!("one is listed") };
    assert_eq!(
        (task.name(), &*billing.listed().await[0].calls[0].step),
        ("2027-01 / sub 17", "pay ada")
    );

    let mut connection = database.connection().await;
    for (ending, rows) in [("ROLLBACK", 0), ("COMMIT", 1)] {
        D::try_on(&mut connection, "BEGIN").await.unwrap();
        assert!(
            billing.tasks.resolve_in(&mut connection, task, Resolution::Finished(7)).await.unwrap()
        );
        D::write(&mut connection, 7).await;
        D::try_on(&mut connection, ending).await.unwrap();
        assert_eq!((database.rows().await.len(), billing.listed().await.len()), (rows, 1 - rows));
    }
    assert_eq!(billing.run(true, pay).await.unwrap(), 7);
}
