//! Recorded steps, and harmless calls.

use std::sync::Mutex;

use serde_json::json;
use tower_steady::{
    BoxError, CallOptions, Policy,
    dedupe::{Dedupe, MemoryStore, Operation},
    once::{Failure, Resolution, RunOnce, Task},
};

use crate::{
    bank::*,
    service::{Service, behind_each_entry_point},
    support::*,
};

behind_each_entry_point! {
    a_read_that_changes_is_remembered,
    a_read_that_is_tried_twice_keeps_its_second_result,
    a_finished_step_is_not_run_again_even_if_its_write_had_no_key,
    a_renamed_step_does_not_repeat_its_effect,
    a_step_that_is_cut_short_waits_for_an_operator,
    a_repeatable_step_waits_for_an_operator_once_its_window_has_passed,
    a_result_that_cannot_be_read_or_kept_stops_the_run,
    steps_of_one_name_are_alternatives,
    steps_of_one_name_send_their_own_keys,
    a_step_whose_write_may_stand_runs_once_in_a_run,
    an_inner_steps_failure_does_not_speak_for_the_outer_step,
    steps_may_be_sixteen_deep,
    a_harmless_call_leaves_a_refusal_certain,
}

async fn a_read_that_changes_is_remembered<C: Send + 'static>(service: Service<C>) {
    let bank = Bank::new();
    for (price, commit) in [(5, false), (6, false), (7, true)] {
        let ended = service.run(commit, async |operation| {
            let price = operation.remember("price", async { Ok(price) }).await?;
            bank.post("/charges", &price.to_string()).await?;
            Ok(price)
        });
        assert_eq!(ended.await.ok(), commit.then_some(5));
    }
    assert_eq!((bank.applied(), service.listed().await.len()), (vec!["/charges 5".into()], 0));
}

async fn a_read_that_is_tried_twice_keeps_its_second_result<C: Send + 'static>(
    service: Service<C>,
) {
    for (prices, commit) in [([None, Some(5)], false), ([Some(6), Some(7)], true)] {
        let ended = service.run(commit, async |operation| {
            let read = |price: Option<u64>| {
                operation.remember("price", async move { Ok(price.ok_or("timed out")?) })
            };
            match read(prices[0]).await {
                Ok(price) => Ok(price),
                Err(_) => Ok(read(prices[1]).await?),
            }
        });
        assert_eq!(ended.await.ok(), commit.then_some(5));
    }
}

async fn a_finished_step_is_not_run_again_even_if_its_write_had_no_key<C: Send + 'static>(
    service: Service<C>,
) {
    let (mail, texts) = (Bank::with(Policy::new("mail")), Runs::default());
    for commit in [false, true] {
        let ended = service.run(commit, async |operation| {
            operation.remember("mail", async { Ok(mail.post("/mail", "hi").await?) }).await?;
            Ok(operation.step("text", async { Ok(texts.add() as u64) }).await?)
        });
        assert_eq!(ended.await.ok(), commit.then_some(1));
        let listed: Vec<_> =
            service.listed().await.into_iter().flat_map(|it| it.calls).map(|it| it.step).collect();
        assert_eq!(listed, if commit { &[][..] } else { &["mail / POST /mail", "text"] });
    }
    assert_eq!((mail.applied().len(), texts.count()), (1, 1));
}

async fn a_renamed_step_does_not_repeat_its_effect<C: Send + 'static>(service: Service<C>) {
    for is_unseen in [false, true] {
        let (mail, texts) = (Bank::with(Policy::new("mail")), Runs::default());
        service.next_operation();
        for (name, commit) in [("mail", false), ("welcome", true), ("mail", true)] {
            let ended = service.run(commit, async |operation| match is_unseen {
                true => Ok(operation.step(name, async { Ok(texts.add() as u64) }).await?),
                false => Ok(operation
                    .remember(name, async { Ok(mail.post("/mail", "hi").await?.into()) })
                    .await?),
            });
            assert_eq!(ended.await.is_ok(), commit && name == "mail");
            assert_eq!(mail.applied().len() + texts.count(), 1);
        }
    }
}

async fn a_step_that_is_cut_short_waits_for_an_operator<C: Send + 'static>(service: Service<C>) {
    let texts = Runs::default();
    let text = async |operation: &Operation<C>| {
        let send = async {
            match texts.add() {
                1 => Err(Failure::not_applied("busy").into()),
                _ => Err("timed out".into()),
            }
        };
        Ok(operation.step("text", send).await?)
    };
    for _ in 0..3 {
        assert!(service.run(true, text).await.is_err());
    }
    assert!(service.reason().await.contains("call 0, `text`, cannot be repeated"));
    service.resolve_call(0, Resolution::Finished(json!(9))).await;
    assert_eq!((service.run(true, text).await, texts.count()), (Ok(9), 2));
}

async fn a_repeatable_step_waits_for_an_operator_once_its_window_has_passed<C: Send + 'static>(
    service: Service<C>,
) {
    let refunds = Runs::default();
    let refund = async |operation: &Operation<C>| {
        let send = async { Err(format!("no reply to try {}", refunds.add()).into()) };
        Ok(operation.repeatable_step("refund", millis(100), send).await?)
    };
    assert!(service.run(true, refund).await.is_err());
    tokio::time::sleep(millis(150)).await;
    assert!(service.run(true, refund).await.is_err());
    assert!(refunds.count() == 1 && service.reason().await.contains("may have forgotten its key"));
}

async fn a_result_that_cannot_be_read_or_kept_stops_the_run<C: Send + 'static>(
    service: Service<C>,
) {
    let large = service.run(true, async |operation| {
        operation.remember("large", async { Ok("x".repeat(300_000)) }).await?;
        Ok(0)
    });
    assert!(large.await.unwrap_err().contains("at most 256 KiB"));

    service.next_operation();
    let text = async |it: &Operation<C>| {
        Ok(it.remember("price", async { Ok("5".to_owned()) }).await?.parse()?)
    };
    let number =
        async |it: &Operation<C>| Ok(it.remember("price", async { Ok(6) }).await.unwrap_or(0));
    assert!(service.run(false, text).await.is_err() && service.run(true, number).await.is_err());
    assert!(service.reason().await.contains("call 0, `price`, is done, but"));
    service.resolve_call(0, Resolution::Finished(json!(5))).await;
    assert_eq!(service.run(true, number).await, Ok(5));
}

/// Card 1 fails in the first run only. Card 2's reply is lost, or else the commit is.
async fn steps_of_one_name_are_alternatives<C: Send + 'static>(service: Service<C>) {
    for (is_final, is_lost) in itertools::iproduct!([true, false], [true, false]) {
        let charged = Mutex::new(Vec::new());
        service.next_operation();
        for run in 1..=2 {
            let sdk = async |card: u64| -> Result<(), BoxError> {
                match (card, run) {
                    (1, 1) if is_final => return Err(Failure::permanent("declined").into()),
                    (1, 1) => return Err(Failure::not_applied("busy").into()),
                    _ => charged.lock().unwrap().push(card),
                }
                if run == 1 && is_lost { Err("the reply was lost".into()) } else { Ok(()) }
            };
            let ended = service.run(run == 2, async |operation| {
                let charge = |card| operation.repeatable_step("charge", secs(3600), sdk(card));
                match charge(1).await {
                    Ok(()) => Ok(1),
                    Err(_) => Ok(charge(2).await.map(|()| 2)?),
                }
            });
            assert_eq!(ended.await.ok(), (run == 2).then_some(2));
        }
        assert!(charged.lock().unwrap().iter().all(|card| *card == 2));
    }
}

async fn steps_of_one_name_send_their_own_keys<C: Send + 'static>(service: Service<C>) {
    let keys = std::sync::Arc::new(Mutex::new(Vec::new()));
    let seen = keys.clone();
    let bank = provider(move |request| {
        seen.lock().unwrap().push(request.headers()["idempotency-key"].clone());
        (402, String::new())
    });
    let ended = service.run(true, async |operation| {
        for card in ["a", "b"] {
            let charge = async {
                Err::<(), _>(Failure::permanent(bank.post("/charges", card).await?).into())
            };
            assert!(operation.remember("charge", charge).await.unwrap_err().refusal().is_some());
        }
        Ok(0)
    });
    assert_eq!(ended.await, Ok(0));
    let keys = keys.lock().unwrap();
    assert_ne!(keys[0], keys[1]);
}

/// The second try may be an alternative. The next run settles a keyed write.
async fn a_step_whose_write_may_stand_runs_once_in_a_run<C: Send + 'static>(service: Service<C>) {
    for (bank, finishes) in [(Bank::new(), true), (Bank::with(Policy::new("mail")), false)] {
        let tries = Runs::default();
        service.next_operation();
        let welcome = async |operation: &Operation<C>| {
            let work = async || {
                bank.post("/mail", "hi").await?;
                if tries.add() == 1 { Err("a read timed out".into()) } else { Ok(1) }
            };
            match operation.remember("welcome", work()).await {
                Ok(done) => Ok(done),
                Err(_) => Ok(operation.remember("welcome", work()).await?),
            }
        };
        let stopped = service.run(true, welcome).await.unwrap_err();
        assert!(stopped.contains("return its error") || !finishes, "{stopped}");
        assert_eq!((service.run(true, welcome).await.is_ok(), bank.applied().len()), (finishes, 1));
    }
}

async fn an_inner_steps_failure_does_not_speak_for_the_outer_step<C: Send + 'static>(
    service: Service<C>,
) {
    let failures: [fn() -> Failure; 2] =
        [|| Failure::not_applied("busy"), || Failure::permanent("bad address")];
    for (earlier, failure) in failures.into_iter().enumerate() {
        let charges = Runs::default();
        service.next_operation();
        let checkout = async |operation: &Operation<C>| {
            let checkout = operation.step("checkout", async {
                charges.add();
                let receipt = operation.step("receipt", async { Err(failure().into()) }).await;
                Ok(receipt.map_err(anyhow::Error::new)?)
            });
            Ok(checkout.await.inspect_err(|error| assert_eq!(error.refusal(), None))?)
        };
        assert!(
            service.run(true, checkout).await.is_err()
                && service.run(true, checkout).await.is_err()
        );
        assert_eq!((charges.count(), service.listed().await.len()), (1, earlier + 1));
    }
}

async fn steps_may_be_sixteen_deep<C: Send + 'static>(service: Service<C>) {
    async fn nest<C>(operation: &Operation<C>, depth: u64) -> Result<u64, BoxError> {
        match depth {
            0 => Ok(1),
            _ => Ok(operation.remember("a / b", Box::pin(nest(operation, depth - 1))).await?),
        }
    }
    assert!(
        service.run(true, async |it| nest(it, 17).await).await.unwrap_err().contains("at most 16")
    );
    assert_eq!(service.run(true, async |it| nest(it, 16).await).await, Ok(1));
}

async fn a_harmless_call_leaves_a_refusal_certain<C: Send + 'static>(service: Service<C>) {
    for crm in [Bank::new(), Bank::with(Policy::new("crm"))] {
        let runs = Runs::default();
        service.next_operation();
        let sign_up = async |_: &Operation<C>| {
            runs.add();
            crm.post_with("/customers", "ada", CallOptions::new().harmless()).await?;
            Err(Failure::permanent("declined").into())
        };
        for _ in 0..2 {
            let refusal = service.run(true, sign_up).await.unwrap_err();
            assert!(!refusal.contains("unknown") && !refusal.contains("may have"), "{refusal}");
        }
        assert_eq!((runs.count(), service.listed().await.len()), (1, 0));
    }
}

#[tokio::test]
async fn a_harmless_call_leaves_a_leased_handlers_decline_certain() {
    let bank = Bank::new();
    bank.script([Turn::Serve, Turn::Refuse(402)]);
    let shop = Shop::new(Dedupe::leased(MemoryStore::new()), &bank, async |run| {
        run.bank.post_with("/customers", "ada", CallOptions::new().harmless()).await.unwrap();
        run.answer(run.bank.charge().await).await
    });
    assert_eq!((&*shop.order().await, &*shop.state().await), ("402", "refused"));
}

#[tokio::test]
async fn leased_work_is_told_that_it_has_no_steps() {
    let tasks = RunOnce::new(Dedupe::leased(MemoryStore::new()), "renewals", secs(60)).unwrap();
    let task = Task::new("acme", "2027-01".parse().unwrap()).step("sub 17");
    let ended = tasks.run(&task, async |it| Ok(it.remember("price", async { Ok(5) }).await?)).await;
    let error = ended.into_result().unwrap_err().to_string();
    assert!(error.contains("only `Dedupe::transactional` records steps"), "{error}");
    assert_eq!(tasks.unresolved().await.unwrap()[0].name(), "2027-01 / sub 17");
}
