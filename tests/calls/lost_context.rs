//! Writes that a handler makes from another task.

use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::{runtime::Handle, task::JoinSet};
use tower::{ServiceExt, buffer::Buffer};
use tower_steady::{CallOptions, Context, IdempotencyKey, Policy};

use crate::{
    bank::*,
    databases::{Database, Sqlite, on_each_database},
    support::*,
};

on_each_database! {
    a_failure_after_a_write_that_lost_its_context_is_not_rerun,
    a_refusal_after_a_write_that_lost_its_context_is_unknown,
    a_write_that_carries_its_context_is_rerun_under_its_key,
    background_writes_that_say_so_leave_a_failure_free_to_rerun,
}

async fn a_failure_after_a_write_that_lost_its_context_is_not_rerun<D: Database>(database: D) {
    for way in ["spawn", "JoinSet", "spawn_blocking", "Buffer"] {
        let bank = Bank::new();
        let buffer = Buffer::new(bank.client.clone(), 8);
        let shop = Shop::new(database.instance().await, &bank, move |run| {
            let (bank, buffer) = (run.bank.clone(), buffer.clone());
            async move {
                let charge = async move { bank.charge().await };
                match way {
                    "spawn" => _ = tokio::spawn(charge).await,
                    "JoinSet" => _ = JoinSet::from_iter([charge]).join_all().await,
                    "Buffer" => _ = buffer.oneshot(request("/charges", "5")).await,
                    _ => {
                        _ = tokio::task::spawn_blocking(|| Handle::current().block_on(charge)).await
                    }
                }
                run.answer(503).await
            }
        });
        for _ in 0..3 {
            assert_eq!(shop.order_with(way).await, "503 unknown", "{way}");
        }
        assert_eq!(bank.applied().len(), 1, "{way}");
        assert!(shop.unresolved().await.iter().any(|it| it.id.key().as_str() == way));
    }
}

async fn a_refusal_after_a_write_that_lost_its_context_is_unknown<D: Database>(database: D) {
    let shop = Shop::new(database.instance().await, &Bank::new(), async |run| {
        let bank = run.bank.clone();
        tokio::spawn(async move { bank.charge().await }).await.unwrap();
        run.answer(409).await
    });
    assert_eq!(shop.order().await, "409 unknown");
    assert_eq!(shop.unresolved().await.len(), 1);
}

async fn a_write_that_carries_its_context_is_rerun_under_its_key<D: Database>(database: D) {
    for way in ["send", "spawn", "spawn_blocking"] {
        let bank = Bank::new();
        let shop = Shop::new(database.instance().await, &bank, move |run| async move {
            let bank = run.bank.clone();
            let charge = async move { bank.charge().await };
            match way {
                "send" => _ = tokio::spawn(run.bank.client.send(request("/charges", "5"))).await,
                "spawn" => _ = tower_steady::spawn(charge).await,
                _ => _ = tower_steady::spawn_blocking(|| Handle::current().block_on(charge)).await,
            }
            run.fail_once().await
        });
        assert_eq!(
            [shop.order_with(way).await, shop.order_with(way).await],
            ["503 unknown", "201"]
        );
        assert_eq!(bank.applied().len(), 1, "{way}");
    }
}

async fn background_writes_that_say_so_leave_a_failure_free_to_rerun<D: Database>(database: D) {
    let shop = Shop::new(database.instance().await, &Bank::new(), async |run| {
        let bank = run.bank.clone();
        let background = async move {
            Context::detached().scope(bank.charge()).await;
            let own_key = CallOptions::new().idempotency_key(IdempotencyKey::random());
            bank.post_with("/charges", "5", own_key).await.unwrap();
        };
        tokio::spawn(background).await.unwrap();
        run.fail_once().await
    });
    assert_eq!([shop.order().await, shop.order().await], ["503 unknown", "201"]);
}

#[tokio::test]
async fn a_handler_can_take_its_context_as_an_extractor() {
    let bank = Bank::new();
    let client = bank.clone();
    let (app, _) = app(in_memory(), async move |context: Context| {
        let options = CallOptions::new().context(context.clone());
        tokio::spawn(async move { client.post_with("/charges", "5", options).await }).await.ok();
        (context.may_have_applied() && context.deadline().is_some()).to_string()
    });
    assert_eq!(send(&app, post("k")).await.body, "true");
}

#[tokio::test]
async fn the_warning_names_the_dependency_and_the_line_and_a_metric_counts_the_operations() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let log = tempfile::NamedTempFile::new().unwrap();
    let subscriber =
        tracing_subscriber::fmt().with_ansi(false).with_writer(log.reopen().unwrap()).finish();
    let _logging = tracing::subscriber::set_default(subscriber);
    let (database, bank) = (Sqlite::new().await, Bank::with(Policy::new("audit")));
    let shop = Shop::new(database.instance().await, &bank, async |run| {
        let client = run.bank.client.clone();
        _ = tokio::spawn(async move { client.send(request("/events", "")).await }).await;
        run.answer(503).await
    });
    for key in ["a", "b"] {
        shop.order_with(key).await;
    }
    let log = std::fs::read_to_string(log.path()).unwrap();
    assert_eq!(
        log.matches(r#"dependency="audit" sent_from=tests/calls/lost_context.rs:"#).count(),
        1,
        "{log}"
    );
    let line = "steady_dedupe_lost_context_total{dependency=\"self\"} 2";
    assert!(recorder.handle().render().contains(line));
}
