//! Telling a rerun's calls apart, and finishing after some of them failed.

use std::sync::{Arc, Mutex};

use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use tower_steady::{CallOptions, Outcome, OutcomeExt, Policy};

use crate::{
    bank::*,
    databases::{Database, on_each_database},
    support::*,
};

on_each_database! {
    calls_that_differ_in_a_header_keep_their_own_keys,
    an_identical_call_after_an_unknown_is_not_taken_for_its_resend,
    an_unkeyed_call_that_is_refused_as_a_possible_resend_does_not_stop_the_run,
    naming_a_logged_call_keeps_its_key,
    naming_a_changed_call_does_not_send_it,
    a_rerun_is_given_the_decline_that_it_fell_back_from,
    a_batch_with_a_refused_or_throttled_call_finishes,
    a_second_call_of_one_name_is_not_sent_after_the_first_applied,
}

fn one_attempt() -> Bank {
    Bank::with(Policy::new("bank").dedupe_window(secs(3600)).max_attempts(1))
}

fn step(name: Option<&'static str>) -> CallOptions {
    name.into_iter().fold(CallOptions::new(), CallOptions::step)
}

async fn calls_that_differ_in_a_header_keep_their_own_keys<D: Database>(database: D) {
    let bank = one_attempt();
    bank.script([Turn::LoseReply]);
    let shop = Shop::new(database.instance().await, &bank, async |run| {
        for account in ["a", "b"] {
            let mut request = request("/payouts", "5");
            request.headers_mut().insert("account", account.parse().unwrap());
            _ = run.bank.client.send(request).await;
        }
        run.fail_once().await
    });
    assert_eq!([shop.order().await, shop.order().await], ["503 unknown", "201"]);
    assert_eq!(bank.applied(), ["/payouts 5 for a", "/payouts 5 for b"]);
}

async fn an_identical_call_after_an_unknown_is_not_taken_for_its_resend<D: Database>(database: D) {
    let bank = one_attempt();
    bank.script([Turn::LoseReply]);
    let shop = Shop::new(database.instance().await, &bank, async |run| {
        _ = run.bank.post("/payouts", "5").await;
        let second = run.bank.post("/payouts", "5").await;
        let is_told_the_cure = |error: &tower_steady::Error| error.to_string().contains("resend");
        assert!(second.as_ref().err().is_none_or(is_told_the_cure));
        run.answer(if second.is_ok() { 201 } else { 503 }).await
    });
    assert_eq!((&*shop.order().await, bank.applied().len()), ("503 unknown", 1));
    assert_eq!((&*shop.order().await, bank.applied().len()), ("201", 2));
}

/// No rerun could settle the first, so stopping would leave the operation to an operator.
async fn an_unkeyed_call_that_is_refused_as_a_possible_resend_does_not_stop_the_run<D: Database>(
    database: D,
) {
    let events = Bank::with(Policy::new("events"));
    events.script([Turn::LoseReply]);
    let shop = Shop::new(database.instance().await, &events, async |run| {
        for outcome in ["unknown", "not-sent"] {
            assert_eq!(
                run.bank.post("/events", "seen").await.unwrap_err().outcome().as_str(),
                outcome
            );
        }
        run.answer(201).await
    });
    assert_eq!((&*shop.order().await, events.applied().len()), ("201", 1));
}

async fn naming_a_logged_call_keeps_its_key<D: Database>(database: D) {
    let bank = Bank::new();
    let shop = Shop::new(database.instance().await, &bank, async |run| {
        let name = [None, Some("charge"), Some("first charge")][run.number - 1];
        run.bank.post_with("/charges", "5", step(name)).await.unwrap();
        run.answer(if run.number < 3 { 503 } else { 201 }).await
    });
    for answer in ["503 unknown", "503 unknown", "201"] {
        assert_eq!((&*shop.order().await, bank.applied().len()), (answer, 1));
    }
}

async fn naming_a_changed_call_does_not_send_it<D: Database>(database: D) {
    let bank = Bank::new();
    let shop = Shop::new(database.instance().await, &bank, async |run| {
        let (name, amount) = if run.number == 2 { (Some("charge"), "6") } else { (None, "5") };
        // The handler takes no notice of the error, and still must not commit.
        _ = run.bank.post_with("/charges", amount, step(name)).await;
        run.fail_once().await
    });
    assert_eq!([shop.order().await, shop.order().await], ["503 unknown", "500 unknown"]);
    let reason = &shop.unresolved().await[0].reason;
    assert!(reason.contains("differs in its body"), "{reason}");
    // The deploy is rolled back.
    assert_eq!((&*shop.order().await, bank.applied()), ("201", vec!["/charges 5".to_owned()]));
}

async fn a_rerun_is_given_the_decline_that_it_fell_back_from<D: Database>(database: D) {
    for (key, names) in [("a", [None; 2]), ("b", [Some("pay"); 2]), ("c", [Some("a"), Some("b")])] {
        let (bank, seen) = (Bank::new(), Arc::new(Mutex::new(Vec::new())));
        bank.script([Turn::Refuse(402)]);
        let declines = seen.clone();
        let shop = Shop::new(database.instance().await, &bank, move |run| {
            let declines = declines.clone();
            async move {
                let mut first = request("/charges", "card a");
                first.extensions_mut().insert(step(names[0]));
                let reply = run.bank.client.send(first).await.unwrap();
                if reply.status() == 402 {
                    let (outcome, body) =
                        (reply.outcome(), reply.into_body().collect().await.unwrap());
                    declines.lock().unwrap().push((outcome, body.to_bytes()));
                    run.bank.post_with("/charges", "card b", step(names[1])).await.unwrap();
                }
                run.fail_once().await
            }
        });
        assert_eq!(
            [shop.order_with(key).await, shop.order_with(key).await],
            ["503 unknown", "201"]
        );
        assert_eq!(bank.applied(), ["/charges card b"]);
        assert_eq!(*seen.lock().unwrap(), [(); 2].map(|()| (Outcome::Failed, "refused".into())));
    }
}

async fn a_batch_with_a_refused_or_throttled_call_finishes<D: Database>(database: D) {
    for (status, paid) in [(404, 299), (429, 300)] {
        let (bank, key) = (one_attempt(), &status.to_string());
        bank.script((0..100).map(|_| Turn::Serve).chain([Turn::Refuse(status)]));
        let shop = Shop::new(database.instance().await, &bank, async |run| {
            let lines = stream::iter(0..if run.number == 1 { 250 } else { 300 });
            let pay = |line: usize| {
                let bank = run.bank.clone();
                async move { bank.post("/transfers", &line.to_string()).await }
            };
            let replies: Vec<_> = lines.map(pay).buffer_unordered(8).collect().await;
            let is_done = replies.iter().all(|reply| matches!(reply, Ok(201 | 404)));
            run.answer(if is_done && run.number > 1 { 201 } else { 503 }).await
        });
        assert_eq!(
            [shop.order_with(key).await, shop.order_with(key).await],
            ["503 unknown", "201"]
        );
        assert_eq!(bank.applied().len(), paid);
    }
}

async fn a_second_call_of_one_name_is_not_sent_after_the_first_applied<D: Database>(database: D) {
    let bank = Bank::new();
    let shop = Shop::new(database.instance().await, &bank, async |run| {
        run.bank.post_with("/charges", "5", step(Some("pay"))).await.unwrap();
        let second = run.bank.post_with("/charges", "6", step(Some("pay"))).await.unwrap_err();
        assert!(second.to_string().contains("separate names"), "{second}");
        run.answer(503).await
    });
    assert_eq!((&*shop.order().await, bank.applied().len()), ("503 unknown", 1));
}
