//! A rerun takes the branch that an earlier run took, and finishes what that left.

use std::sync::{Arc, Mutex};

use futures_util::{FutureExt, StreamExt, stream};
use http_body_util::BodyExt;
use tokio::time::{sleep, timeout};
use tower::{Layer, service_fn};
use tower_steady::{
    BoxError, CallOptions, Outcome, OutcomeExt, Policy, Safety,
    dedupe::Operation,
    once::{Failure, Resolution},
};

use crate::{
    bank::*,
    databases::{Database, Sqlite},
    service::{Service, behind_each_entry_point},
    support::*,
};

behind_each_entry_point! {
    a_rerun_is_given_the_decline_that_it_fell_back_from,
    a_decline_is_given_back_with_its_body_or_with_an_error_in_its_place,
    a_decline_whose_fallback_is_repeatable_is_given_back,
    a_saga_that_has_refunded_does_not_then_ship,
    a_write_that_cleared_is_not_sent_again_after_one_that_added,
    a_batch_with_a_refused_or_throttled_call_finishes,
    a_batch_of_steps_finishes_after_one_item_failed,
    a_default_for_a_failed_read_is_chosen_again,
    a_failure_that_a_write_followed_is_named_and_sent_again_only_when_allowed,
}

async fn a_rerun_is_given_the_decline_that_it_fell_back_from<C: Send + 'static>(
    service: Service<C>,
) {
    for names in [[None; 2], [Some("pay"); 2], [Some("a"), Some("b")]] {
        let bank = Bank::new();
        bank.script([Turn::Refuse(402)]);
        service.next_operation();
        let pay = async |_: &Operation<C>| {
            let mut first = request("/charges", "card a");
            first.extensions_mut().insert(step(names[0]));
            let reply = bank.client.send(first).await?;
            assert_eq!((reply.status().as_u16(), reply.outcome()), (402, Outcome::Failed));
            assert_eq!(reply.into_body().collect().await?.to_bytes(), "refused");
            Ok(bank.post_with("/charges", "card b", step(names[1])).await?.into())
        };
        assert!(service.run(false, pay).await.is_err());
        assert_eq!(service.run(true, pay).await, Ok(201));
        assert_eq!(bank.applied(), ["/charges card b"]);
    }
}

async fn a_decline_is_given_back_with_its_body_or_with_an_error_in_its_place<C: Send + 'static>(
    service: Service<C>,
) {
    for (status, length, is_kept) in [(402, 17_000, true), (402, 70_000, false), (403, 10, false)] {
        let bank = provider(move |request| match request.body().to_bytes().unwrap() == "a" {
            true => (status, "x".repeat(length)),
            false => (201, String::new()),
        });
        service.next_operation();
        let pay = async |_: &Operation<C>| {
            let mut first = request("/charges", "a");
            first.extensions_mut().insert(step(Some("charge")));
            let decline = bank.client.send(first).await?.into_body().collect().await?.to_bytes();
            bank.post_with("/charges", "b", step(Some("charge"))).await?;
            Ok(decline.len() as u64)
        };
        assert!(service.run(false, pay).await.is_err());
        match service.run(true, pay).await {
            Ok(read) => assert!(is_kept && read == length as u64),
            Err(error) => assert!(!is_kept && error.contains("was not recorded"), "{error}"),
        }
    }
}

async fn a_decline_whose_fallback_is_repeatable_is_given_back<C: Send + 'static>(
    service: Service<C>,
) {
    let (bank, ledger) = (Bank::new(), Bank::with(Policy::new("ledger")));
    bank.script([Turn::Refuse(402)]);
    let pay = async |_: &Operation<C>| {
        if bank.post("/charges", "5").await? == 402 {
            let repeatable = CallOptions::new().safety(Safety::Repeatable);
            ledger.post_with("/invoices/17/issue", "", repeatable).await?;
        }
        Ok(1)
    };
    assert!(service.run(false, pay).await.is_err());
    assert_eq!((service.run(true, pay).await, bank.applied().len()), (Ok(1), 0));
}

async fn a_saga_that_has_refunded_does_not_then_ship<C: Send + 'static>(service: Service<C>) {
    for refund in ["ship", "refund"] {
        let bank = Bank::with_one_attempt();
        bank.script([Turn::Serve, Turn::Refuse(429), Turn::LoseReply]);
        service.next_operation();
        let order = async |operation: &Operation<C>| {
            bank.post_with("/charges", "5", step(Some("charge"))).await?;
            if bank.post_with("/ship", "x", step(Some("ship"))).await? == 201 {
                return Ok(1);
            }
            bank.post_with("/refunds", "5", step(Some(refund))).await?;
            operation.mark_compensated();
            Err(Failure::permanent("cannot ship").into())
        };
        assert!(service.run(true, order).await.is_err() && service.run(true, order).await.is_err());
        assert_eq!(bank.applied(), ["/charges 5", "/refunds 5"]);
        assert!(service.listed().await.is_empty());
    }
}

/// The add is keyed, so a rerun only gets its replay. Clearing again would lose the item.
async fn a_write_that_cleared_is_not_sent_again_after_one_that_added<C: Send + 'static>(
    service: Service<C>,
) {
    let issued = r#"{"secret":"a-new-credential"}"#;
    for (method, reply) in [("DELETE", ""), ("PUT", r#"{"items":0}"#), ("PUT", issued)] {
        let methods = Arc::new(Mutex::new(Vec::new()));
        let seen = methods.clone();
        let shop = provider(move |request| {
            seen.lock().unwrap().push(request.method().to_string());
            (200, reply.into())
        });
        service.next_operation();
        let replace = async |_: &Operation<C>| {
            let mut clear = request("/cart", "");
            *clear.method_mut() = method.parse()?;
            let cleared = shop.client.send(clear).await?;
            assert_eq!((cleared.status().as_u16(), cleared.outcome()), (200, Outcome::Succeeded));
            let body = cleared.into_body().collect().await;
            shop.post("/cart/items", "book").await?;
            Ok(body.is_ok_and(|body| body.to_bytes() == reply).into())
        };
        assert!(service.run(false, replace).await.is_err());
        assert_eq!(service.run(true, replace).await, Ok((reply != issued).into()));
        assert_eq!(*methods.lock().unwrap(), [method, "POST", "POST"]);
    }
}

async fn a_batch_with_a_refused_or_throttled_call_finishes<C: Send + 'static>(service: Service<C>) {
    for (status, paid) in [(404, 299), (429, 300)] {
        let bank = Bank::with_one_attempt();
        bank.script((0..100).map(|_| Turn::Serve).chain([Turn::Refuse(status)]));
        service.next_operation();
        let pay = async |lines: usize| {
            let pay = async |line: usize| bank.post("/transfers", &line.to_string()).await;
            let replies: Vec<_> =
                stream::iter(0..lines).map(pay).buffer_unordered(8).collect().await;
            Ok(replies.iter().filter(|reply| matches!(reply, Ok(201))).count() as u64)
        };
        assert!(service.run(false, async |_| pay(250).await).await.is_err());
        assert_eq!(service.run(true, async |_| pay(300).await).await, Ok(paid));
        assert_eq!(bank.applied().len() as u64, paid);
    }
}

/// Item a fails at each of its parts in turn, and the loop goes on to item b. The second run is
/// given that failure, unless it is in doubt.
async fn a_batch_of_steps_finishes_after_one_item_failed<C: Send + 'static>(service: Service<C>) {
    for failing in ["account", "pay", "lookup"] {
        let (bank, texts) = (Bank::new(), Runs::default());
        service.next_operation();
        let last = if failing == "pay" { 2 } else { 3 };
        for run in 1..=last {
            let item = async |operation: &Operation<C>, seller: &str| {
                let part = async |name| match (name, seller, run) == (failing, "a", 1) {
                    true => Err::<(), BoxError>("timed out".into()),
                    false => Ok(()),
                };
                operation.remember(&format!("account {seller}"), part("account")).await?;
                operation
                    .repeatable_step(&format!("pay {seller}"), secs(3600), part("pay"))
                    .await?;
                let receipt = async {
                    part("lookup").await?;
                    Ok(bank.post("/receipts", seller).await?)
                };
                operation.remember(&format!("receipt {seller}"), receipt).await?;
                operation.step(&format!("text {seller}"), async { Ok(texts.add()) }).await
            };
            let ended = service.run(true, async |operation| {
                let (a, b) = (item(operation, "a").await, item(operation, "b").await);
                Ok(a.and(b).map(|_| 2)?)
            });
            assert_eq!(ended.await.ok(), (run == last).then_some(2), "{failing}");
        }
        assert_eq!((bank.applied().len(), texts.count()), (2, 2));
    }
}

/// If a rerun fails too, a read before a named charge is tried again. Its failure is restored when
/// that diverges.
async fn a_default_for_a_failed_read_is_chosen_again<C: Send + 'static>(service: Service<C>) {
    for (name, is_cancelled) in [(None, false), (None, true), (Some("charge"), false)] {
        let (bank, mut ended) = (Bank::new(), Ok(0));
        service.next_operation();
        for run in 1..=2 + 2 * usize::from(name.is_some()) {
            let read = async {
                match (run, is_cancelled) {
                    (1, true) => std::future::pending().await,
                    (1, false) => Err("timed out".into()),
                    _ => Ok(1),
                }
            };
            let limit = if run == 1 && is_cancelled { millis(500) } else { secs(30) };
            let charge = async |operation: &Operation<C>| {
                let discount = timeout(limit, operation.remember("discount", read)).await;
                let price: u64 = 5 - discount.ok().and_then(Result::ok).unwrap_or(0);
                bank.post_with("/charges", &price.to_string(), step(name)).await?;
                Ok(price)
            };
            ended = service.run(run > 1 + usize::from(name.is_some()), charge).await;
        }
        assert_eq!((ended, bank.applied()), (Ok(5), vec!["/charges 5".into()]));
    }
}

async fn a_failure_that_a_write_followed_is_named_and_sent_again_only_when_allowed<
    C: Send + 'static,
>(
    service: Service<C>,
) {
    for (status, names) in [(429, [None; 2]), (400, [Some("pay a"), Some("pay b")])] {
        let bank = Bank::with_one_attempt();
        bank.script([Turn::Refuse(status)]);
        service.next_operation();
        let pay = async |_: &Operation<C>| {
            let a = bank.post_with("/pay", "a", step(names[0])).await?;
            let b = bank.post_with("/pay", "b", step(names[1])).await?;
            if [a, b] == [201; 2] { Ok(2) } else { Err("one is unpaid".into()) }
        };
        assert!(service.run(true, pay).await.is_err() && service.run(true, pay).await.is_err());
        let (reason, title) = (service.reason().await, names[0].unwrap_or("POST /pay"));
        assert!(reason.contains(&format!("call 0, `{title}`, failed")), "{reason}");
        service.resolve_call(0, Resolution::Rerun).await;
        assert_eq!((service.run(true, pay).await, bank.applied().len()), (Ok(2), 2));
    }
}

#[tokio::test]
async fn a_decline_whose_body_comes_after_its_head_is_given_back_whole() {
    let transport = service_fn(async |_| {
        let late = stream::once(sleep(millis(20)).map(|()| Ok::<_, BoxError>("no funds")));
        http::Response::builder().status(402).body(axum::body::Body::from_stream(late))
    });
    let first = Policy::new("first").dedupe_window(secs(3600)).build().unwrap().layer(transport);
    let (database, second) = (Sqlite::new().await, Bank::new());
    let [service, ..] = Service::each(database.instance().await);
    let pay = async |_: &Operation<_>| {
        let decline = first.send(request("/charges", "5")).await?.into_body().collect().await?;
        assert_eq!(decline.to_bytes(), "no funds");
        Ok(second.charge().await.into())
    };
    assert!(service.run(false, pay).await.is_err());
    assert_eq!(service.run(true, pay).await, Ok(201));
}
