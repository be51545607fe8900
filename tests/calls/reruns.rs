//! What a rerun may send, and under which keys.

use std::sync::{Arc, Mutex};

use axum::{body::Body, response::IntoResponse};
use tower_steady::{CallOptions, IdempotencyKey, Outcome, OutcomeExt, Policy, server::Resolution};

use crate::{
    bank::*,
    databases::{Database, on_each_database},
    support::*,
};

on_each_database! {
    a_request_that_is_sent_again_after_a_401_keeps_its_key,
    a_rerun_that_needs_no_fresh_token_sends_the_same_key,
    a_rerun_with_a_serial_id_is_not_sent_and_is_told_the_cure,
    a_rerun_with_stable_ids_and_time_charges_once,
    stable_keys_differ_between_tenants,
    a_rerun_gets_its_keys_back_in_any_order,
    a_new_write_may_go_beside_a_logged_one_or_under_another_name,
    a_rerun_that_refuses_is_unknown,
    a_write_that_a_successful_rerun_skipped_stays_listed,
    a_refusal_of_a_resent_write_does_not_settle_it,
    a_write_whose_window_has_passed_is_not_rerun,
    a_second_unkeyed_write_to_one_path_has_its_own_outcome,
}

async fn charge_with_refresh(bank: &Bank, name: Option<&'static str>) {
    if bank.post_with("/charges", "5", step(name)).await.unwrap() == 401 {
        let again = if name.is_some() { step(name) } else { CallOptions::new().resend() };
        assert_eq!(bank.post_with("/charges", "5", again).await.unwrap(), 201);
    }
}

async fn a_request_that_is_sent_again_after_a_401_keeps_its_key<D: Database>(database: D) {
    for name in [None, Some("charge")] {
        let bank = Bank::new();
        bank.script([Turn::LoseReply, Turn::Refuse(401)]);
        let shop = Shop::new(database.instance().await, &bank, move |run| async move {
            charge_with_refresh(&run.bank, name).await;
            run.answer(201).await
        });
        assert_eq!(shop.order_with(name.unwrap_or("k")).await, "201");
        assert_eq!(bank.applied(), ["/charges 5"]);
    }
}

async fn a_rerun_that_needs_no_fresh_token_sends_the_same_key<D: Database>(database: D) {
    for name in [None, Some("charge")] {
        let (bank, key) = (Bank::new(), name.unwrap_or("k"));
        bank.script([Turn::Refuse(401)]);
        let shop = Shop::new(database.instance().await, &bank, move |run| async move {
            charge_with_refresh(&run.bank, name).await;
            // The same request after a success is another charge.
            charge_with_refresh(&run.bank, name.map(|_| "second charge")).await;
            run.fail_once().await
        });
        assert_eq!(
            [shop.order_with(key).await, shop.order_with(key).await],
            ["503 unknown", "201"]
        );
        assert_eq!(bank.applied(), ["/charges 5", "/charges 5"]);
        assert!(shop.unresolved().await.is_empty());
    }
}

async fn a_rerun_with_a_serial_id_is_not_sent_and_is_told_the_cure<D: Database>(database: D) {
    for place in ["path", "body", "key"] {
        let (bank, errors) = (Bank::new(), Arc::new(Mutex::new(Vec::new())));
        let seen = errors.clone();
        let shop = Shop::new(database.instance().await, &bank, move |run| {
            let (serial, seen) = (run.number.to_string(), seen.clone());
            async move {
                let key = CallOptions::new().idempotency_key(IdempotencyKey::derive("c", &serial));
                let charged = match place {
                    "path" => run.bank.post(&format!("/charges/{serial}"), "5").await,
                    "body" => run.bank.post("/charges", &serial).await,
                    _ => run.bank.post_with("/charges", "5", key).await,
                };
                seen.lock().unwrap().extend(charged.err());
                run.answer(503).await
            }
        });
        for _ in 0..2 {
            assert_eq!(shop.order_with(place).await, "503 unknown");
        }
        assert_eq!(bank.applied().len(), 1, "{place}");
        let error = errors.lock().unwrap().pop().expect(place);
        assert_eq!(error.outcome(), Outcome::NotSent);
        for words in ["POST /charges", "bank", "Operation::uuid"] {
            assert!(error.to_string().contains(words), "{error}");
        }
        assert!(shop.unresolved().await.iter().any(|it| it.id.key().as_str() == place));
    }
}

async fn a_rerun_with_stable_ids_and_time_charges_once<D: Database>(database: D) {
    let bank = Bank::new();
    let shop = Shop::new(database.instance().await, &bank, async |run| {
        let (order, at) = (run.operation.uuid("order"), run.operation.started_at());
        assert_eq!(
            run.bank.post(&format!("/charges/{order}"), &format!("{at:?}")).await.unwrap(),
            201
        );
        D::write(&mut run.operation.transaction().await.unwrap(), 7).await;
        run.fail_once().await
    });
    assert_eq!(shop.order().await, "503 unknown");
    tokio::time::sleep(millis(5)).await;
    assert_eq!(shop.order().await, "201");
    assert_eq!((bank.applied().len(), database.rows().await), (1, vec![7]));
}

async fn stable_keys_differ_between_tenants<D: Database>(database: D) {
    let bank = Bank::new();
    let shop = Shop::new(database.instance().await, &bank, async |run| {
        let options = CallOptions::new().idempotency_key(run.operation.key("charge"));
        run.bank.post_with("/charges", "5", options).await.unwrap();
        run.operation.uuid("order").to_string().into_response()
    });
    let mut orders = Vec::new();
    for tenant in ["acme", "globex"] {
        let mut request = head("k").body(Body::empty()).unwrap();
        request.headers_mut().insert("tenant", tenant.parse().unwrap());
        orders.push(send(&shop.app, request).await.body);
    }
    assert_eq!(bank.applied().len(), 2);
    assert_ne!(orders[0], orders[1]);
    // Both are stored data.
    assert_eq!(
        [&*bank.keys()[0], str::from_utf8(&orders[0]).unwrap()],
        ["10fdae48-bbe8-8ea5-986c-51143c728f2b", "0e49ed18-71d3-82d7-baa2-20bc091d50d2"]
    );
}

async fn a_rerun_gets_its_keys_back_in_any_order<D: Database>(database: D) {
    let bank = Bank::new();
    let shop = Shop::new(database.instance().await, &bank, async |run| {
        let amounts = if run.number == 1 { &["1", "2"][..] } else { &["2", "1", "3"] };
        for amount in amounts {
            assert_eq!(run.bank.post("/charges", amount).await.unwrap(), 201);
        }
        run.fail_once().await
    });
    assert_eq!([shop.order().await, shop.order().await], ["503 unknown", "201"]);
    assert_eq!(bank.applied(), ["/charges 1", "/charges 2", "/charges 3"]);
}

async fn a_new_write_may_go_beside_a_logged_one_or_under_another_name<D: Database>(database: D) {
    for key in ["concurrent", "named"] {
        let bank = Bank::new();
        let shop = Shop::new(database.instance().await, &bank, move |run| async move {
            let name = |name| step((key == "named").then_some(name));
            let logged = run.bank.post_with("/charges", "1", name("first"));
            let new = run.bank.post_with("/charges", "2", name("second"));
            let statuses = match (run.number, key) {
                (1, _) => (201, logged.await.unwrap()),
                (_, "named") => (new.await.unwrap(), logged.await.unwrap()),
                _ => tokio::try_join!(biased; new, logged).unwrap(),
            };
            assert_eq!(statuses, (201, 201));
            run.fail_once().await
        });
        assert_eq!(
            [shop.order_with(key).await, shop.order_with(key).await],
            ["503 unknown", "201"]
        );
        assert_eq!(bank.applied(), ["/charges 1", "/charges 2"]);
    }
}

async fn a_rerun_that_refuses_is_unknown<D: Database>(database: D) {
    let shop = Shop::new(database.instance().await, &Bank::new(), async |run| {
        if run.number == 1 {
            run.bank.charge().await;
        }
        run.answer(if run.number == 1 { 503 } else { 409 }).await
    });
    for answer in ["503 unknown", "409 unknown", "409 unknown"] {
        assert_eq!(shop.order().await, answer);
    }
    assert_eq!((&*shop.state().await, shop.runs.count()), ("unknown", 2));
    assert_eq!(shop.unresolved().await[0].calls.len(), 1);
}

async fn a_write_that_a_successful_rerun_skipped_stays_listed<D: Database>(database: D) {
    let shop = Shop::new(database.instance().await, &Bank::new(), async |run| {
        run.bank.charge().await;
        if run.number == 1 {
            run.bank.post("/holds", "1").await.unwrap();
        }
        run.fail_once().await
    });
    assert_eq!([shop.order().await, shop.order().await], ["503 unknown", "201"]);
    let [listed] = &shop.unresolved().await[..] else { panic!("one is listed") };
    let steps: Vec<_> = listed.calls.iter().map(|call| &*call.step).collect();
    assert_eq!(steps, ["POST /holds"]);

    // A job that undoes what is listed leaves the order standing.
    assert!(shop.layer.abandon(&listed.id).await.unwrap());
    assert!(shop.layer.resolve(&listed.id, Resolution::Refused("undone".into())).await.unwrap());
    assert_eq!((&*shop.order().await, shop.unresolved().await.len()), ("201", 0));
}

async fn a_refusal_of_a_resent_write_does_not_settle_it<D: Database>(database: D) {
    let bank = Bank::new();
    bank.script([Turn::Serve, Turn::Refuse(401)]);
    let shop = Shop::new(database.instance().await, &bank, async |run| {
        let status = run.bank.charge().await;
        run.answer(if status == 201 { 503 } else { 402 }).await
    });
    assert_eq!([shop.order().await, shop.order().await], ["503 unknown", "402 unknown"]);
    assert_eq!(shop.unresolved().await[0].calls.len(), 1);
}

async fn a_write_whose_window_has_passed_is_not_rerun<D: Database>(database: D) {
    let bank = Bank::with(Policy::new("bank").deadline(millis(300)).dedupe_window(millis(400)));
    let shop = Shop::new(database.instance().await, &bank, async |run| {
        // The time before the write is no part of its window.
        tokio::time::sleep(millis(1_000)).await;
        // A busy machine may take longer than the deadline to log the call.
        while run.bank.post("/charges", "5").await.is_err() {}
        run.fail_once().await
    });
    assert_eq!(shop.order().await, "503 unknown");
    tokio::time::sleep(millis(450)).await;
    assert_eq!((&*shop.order().await, shop.runs.count()), ("500 unknown", 1));
    assert_eq!(shop.unresolved().await.len(), 1);
}

async fn a_second_unkeyed_write_to_one_path_has_its_own_outcome<D: Database>(database: D) {
    let bank = Bank::with(Policy::new("bank"));
    bank.script([Turn::Serve, Turn::Refuse(402)]);
    let shop = Shop::new(database.instance().await, &bank, async |run| {
        run.bank.charge().await;
        let refused = run.bank.client.send(request("/charges", "6")).await.outcome();
        run.answer(if refused == Outcome::Failed { 201 } else { 500 }).await
    });
    assert_eq!(shop.order().await, "201");
}
