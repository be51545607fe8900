//! Finding and resolving what is in doubt.

use axum::{http::Response, response::IntoResponse};
use futures_util::TryStreamExt;
use tower_steady::{
    Policy,
    dedupe::{Dedupe, Listing, MemoryStore},
    server::Resolution,
};

use crate::{
    bank::*,
    databases::{Database, on_each_database},
    support::*,
};

on_each_database! {
    a_run_that_fails_after_a_write_is_listed_with_its_key,
    a_crash_after_an_unkeyed_write_is_not_rerun,
    a_write_that_had_no_effect_leaves_nothing,
    a_handler_can_vouch_for_its_refusal,
    a_refusal_after_a_write_can_be_resolved,
    recorded_failures_are_listed,
}

fn refusal() -> Resolution {
    Resolution::Finished(Response::builder().status(402).body("refunded".into()).unwrap())
}

async fn a_run_that_fails_after_a_write_is_listed_with_its_key<D: Database>(database: D) {
    let bank = Bank::new();
    let shop = Shop::new(database.instance().await, &bank, async |run| {
        run.bank.charge().await;
        let status = run.answer(if run.number == 1 { 500 } else { 201 }).await;
        assert_ne!(run.number, 2, "the second run panics");
        status
    });
    for _ in 0..2 {
        assert_eq!((&*shop.order().await, &*shop.state().await), ("500 unknown", "unknown"));
        let [operation] = &shop.unresolved().await[..] else { panic!("one is listed") };
        let [call] = &operation.calls[..] else { panic!("with one call") };
        assert_eq!((operation.id.scope(), operation.id.key().as_str()), (&b"acme"[..], "k"));
        assert_eq!((&*call.dependency, &*call.step), ("bank", "POST /charges"));
        assert_eq!(bank.keys(), [call.key.as_ref().unwrap().as_str()]);
    }
    assert_eq!((&*shop.order().await, &*shop.state().await), ("201", "succeeded"));
    assert!(shop.unresolved().await.is_empty());
}

/// Runs `life` in a runtime of its own, and ends that as a crash would.
pub(crate) fn in_a_process_that_ends(life: impl AsyncFnOnce() + Send) {
    std::thread::scope(|threads| {
        threads.spawn(|| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.unwrap().block_on(life());
        });
    });
}

fn crash_after_charge<D: Database>(database: &D, bank: &Bank) {
    in_a_process_that_ends(async || {
        let shop = Shop::new(database.instance().await, bank, async |run| {
            run.bank.charge().await;
            std::future::pending::<()>().await;
        });
        tokio::spawn(send(&shop.app, post("k")));
        until(async || !bank.applied().is_empty()).await;
        assert!(shop.unresolved().await.is_empty(), "what is running is not listed");
    });
}

async fn a_crash_after_an_unkeyed_write_is_not_rerun<D: Database>(database: D) {
    let bank = Bank::with(Policy::new("mail"));
    crash_after_charge(&database, &bank);
    let shop = Shop::new(database.instance().await, &bank, async |run| {
        run.bank.charge().await;
        run.answer(201).await
    });
    assert_eq!((&*shop.order().await, bank.applied().len()), ("500 unknown", 1));
    let [operation] = &shop.unresolved().await[..] else { panic!("one is listed") };
    assert_eq!(operation.calls[0].key, None);

    assert!(shop.layer.resolve(&operation.id, Resolution::NotApplied).await.unwrap());
    assert_eq!(shop.order().await, "201");
}

async fn a_write_that_had_no_effect_leaves_nothing<D: Database>(database: D) {
    let bank = Bank::new();
    bank.script([Turn::Refuse(402), Turn::Refuse(402)]);
    let shop = Shop::new(database.instance().await, &bank, async |run| {
        run.bank.charge().await;
        run.answer(if run.number == 1 { 503 } else { 409 }).await
    });
    assert_eq!((&*shop.order().await, &*shop.state().await), ("503 unknown", "absent"));
    assert_eq!((&*shop.order().await, &*shop.state().await), ("409 failed", "refused"));
    assert!(shop.unresolved().await.is_empty());
}

async fn reserve_and_release<C: Send + 'static>(run: Run<C>) -> impl IntoResponse {
    run.bank.post("/holds", "1").await.unwrap();
    run.bank.post("/releases", "1").await.unwrap();
    run.operation.mark_compensated();
    if run.operation.id().key().as_str() == "writes again" {
        run.bank.charge().await;
    }
    run.answer(if run.operation.id().key().as_str() == "fails" { 503 } else { 409 }).await
}

async fn a_handler_can_vouch_for_its_refusal<D: Database>(database: D) {
    async fn check<C: Send + 'static>(dedupe: Dedupe<C>, bank: &Bank) {
        let shop = Shop::new(dedupe, bank, reserve_and_release);
        assert_eq!((&*shop.order().await, &*shop.state().await), ("409 failed", "refused"));
        assert!(shop.unresolved().await.is_empty());
        assert_eq!(shop.order_with("writes again").await, "409 unknown");
        // A rerun would get a replay of the hold that has been released.
        for _ in 0..2 {
            assert_eq!(shop.order_with("fails").await, "503 unknown");
        }
        assert_eq!(shop.runs.count(), 3);
    }
    check(database.instance().await, &Bank::new()).await;
    check(Dedupe::leased(MemoryStore::new()), &Bank::new()).await;
}

async fn a_refusal_after_a_write_can_be_resolved<D: Database>(database: D) {
    let shop = Shop::new(database.instance().await, &Bank::new(), async |run| {
        run.bank.charge().await;
        run.answer(402).await
    });
    assert_eq!(shop.order().await, "402 unknown");
    let id = shop.layer.record_id("acme", &"k".parse().unwrap());
    assert!(shop.layer.resolve(&id, refusal()).await.unwrap());
    assert_eq!((&*shop.order().await, &*shop.state().await), ("402", "refused"));
    assert!(shop.unresolved().await.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_reconciling_callback_may_refund_before_it_refuses() {
    let (bank, dedupe) = (Bank::new(), Dedupe::leased(MemoryStore::new()));
    let client = bank.clone();
    let layer = layer(dedupe).reconcile(move |_, _| {
        let bank = client.clone();
        async move { bank.post("/refunds", "5").await.map_or(Resolution::Unknown, |_| refusal()) }
    });
    let (app, _) = app(layer.clone(), std::future::pending::<()>);
    assert_eq!([ask(&app, "k").await, ask(&app, "k").await], ["500 outcome-unknown", "402"]);
    assert_eq!(send(&layer.status_route(), post("k")).await.json()["state"], "refused");
    assert_eq!(bank.applied(), ["/refunds 5"]);
}

async fn recorded_failures_are_listed<D: Database>(database: D) {
    let dedupe = Dedupe::leased(database.store().await.unwrap());
    let shop = Shop::new(dedupe, &Bank::new(), async |run| {
        assert_ne!(run.number, 1, "the first run panics");
        run.answer([502, 201, 404][run.number - 2]).await
    });
    for key in ["panics", "fails", "succeeds", "is refused"] {
        shop.order_with(key).await;
    }
    let listed = shop.layer.list(Listing::Unresolved).map_ok(|(id, _)| id.key().as_str().into());
    let mut listed: Vec<String> = listed.try_collect().await.unwrap();
    listed.sort();
    assert_eq!(listed, ["fails", "panics"]);
    assert_eq!(shop.unresolved().await.len(), 2);
}
