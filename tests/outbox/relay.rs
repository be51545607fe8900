//! The relay's rules, on a paused clock.

use std::{
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use itertools::Itertools;
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::time::{Instant, sleep};
use tower_steady::{
    Effect::{self, *},
    outbox::{Outbox, SetAsideReason, store::OutboxStore},
};

use crate::{
    model::{Link, Model},
    support::*,
};

async fn filled(model: Model, window: Duration, entries: i64) -> (Outbox<()>, Inbox) {
    let outbox = Outbox::new(model, "mail", window).unwrap();
    for number in 0..entries {
        outbox.add(&mut (), &number).await.unwrap();
    }
    (outbox, Inbox::default())
}

#[tokio::test(start_paused = true)]
async fn an_entry_is_repeated_only_while_that_is_safe_and_of_use() {
    let (unknown, refused) = (Some(SetAsideReason::Unknown), Some(SetAsideReason::Refused));
    let cases: [(_, &[Effect], _); 7] = [
        (ms(0), &[NotSent, NotApplied, Succeeded], None),
        (ms(0), &[NotSent, Unknown], unknown),
        (DAY, &[Unknown, NotSent, Unknown, Succeeded], None),
        (DAY, &[NotApplied, Refused], refused),
        (DAY, &[Unknown, NotApplied, Refused], unknown),
        (DAY, &[Unknown, RefusalReplayed], refused),
        (ms(200), &[Unknown], unknown),
    ];
    for (window, script, reason) in cases {
        let (outbox, inbox) = filled(Model::default(), window, 1).await;
        let relay = inbox.answering(&outbox, move |_, before| async move { script[before] });
        sleep(100 * SECOND).await;
        relay.drain(DAY).await;
        assert_eq!(
            (inbox.numbers().len(), waiting(&outbox).await),
            (script.len(), 0),
            "{script:?}"
        );
        assert_eq!(set_aside(&outbox).await.pop().and_then(|it| it.reason), reason, "{script:?}");
        assert!(inbox.keys_of(0).iter().all_equal());
    }
}

#[tokio::test(start_paused = true)]
async fn a_panic_a_hang_and_an_unreadable_payload_are_set_aside_and_keep_their_keys() {
    let (outbox, inbox) = filled(Model::default(), ms(0), 3).await;
    outbox.add(&mut (), &"text").await.unwrap();
    let relay = inbox.answering(&outbox, async |number, _| match number {
        0 => panic!("a bug in the closure"),
        1 => pending().await,
        _ => Succeeded,
    });
    relay.drain(DAY).await;
    let entries = set_aside(&outbox).await;
    let reasons = entries.iter().map(|entry| entry.reason.unwrap().as_str());
    assert!(reasons.eq(["unknown", "unknown", "unreadable"]));
    outbox.backlog().redrive(&entries[0]).await.unwrap();
    inbox.relay(&outbox).drain(DAY).await;
    assert_eq!(inbox.keys_of(0), [entries[0].key.clone(), entries[0].key.clone()]);
}

#[tokio::test(start_paused = true)]
async fn a_slow_delivery_keeps_its_claim_and_holds_up_no_other() {
    let (outbox, inbox) = filled(Model::default(), DAY, 50).await;
    let outbox = outbox.concurrency(2).unwrap();
    let slow = async |number, _| {
        sleep(if number == 0 { 50 * SECOND } else { ms(1) }).await;
        Succeeded
    };
    let first = inbox.answering(&outbox, slow);
    sleep(SECOND).await;
    assert_eq!(waiting(&outbox).await, 1);
    let _second = inbox.relay(&outbox);
    first.drain(60 * SECOND).await;
    assert_eq!((inbox.sorted(), waiting(&outbox).await), (Vec::from_iter(0..50), 0));
}

#[tokio::test(start_paused = true)]
async fn a_drain_stops_claiming_after_half_its_grace_and_leaves_nothing_in_doubt() {
    let (outbox, inbox) = filled(Model::default(), ms(0), 100).await;
    let outbox = outbox.concurrency(10).unwrap();
    let slow = async |_, _| {
        sleep(SECOND).await;
        Succeeded
    };
    inbox.answering(&outbox, slow).drain(5 * SECOND).await;
    assert_eq!((inbox.numbers().len(), waiting(&outbox).await), (30, 70));
    inbox.relay(&outbox).drain(DAY).await;
    assert_eq!(inbox.sorted(), Vec::from_iter(0..100));
}

#[tokio::test(start_paused = true)]
async fn a_drain_keeps_its_time_and_stores_what_it_cancelled_as_in_doubt() {
    let ((outbox, inbox), start) = (filled(Model::default(), ms(0), 1).await, Instant::now());
    inbox.answering(&outbox, |_, _| pending()).drain(SECOND).await;
    assert!(start.elapsed() <= SECOND);
    assert_eq!(reasons(&outbox).await, [(0, SetAsideReason::Unknown)]);
}

#[tokio::test(start_paused = true)]
async fn an_entry_that_may_have_applied_is_not_called_expired() {
    let outbox = Outbox::new(Model::default(), "mail", DAY).unwrap().max_age(30 * SECOND).unwrap();
    for number in 0..2 {
        outbox.add(&mut (), &number).await.unwrap();
    }
    let answer = async |number, before| if (number, before) == (1, 0) { Unknown } else { NotSent };
    let _relay = Inbox::default().answering(&outbox, answer);
    sleep(36 * SECOND).await;
    assert_eq!(
        reasons(&outbox).await,
        [(0, SetAsideReason::Expired), (1, SetAsideReason::Unknown)]
    );
}

#[tokio::test(start_paused = true)]
async fn a_drain_ends_though_the_store_is_down() {
    let (outbox, inbox) = filled(Model::default().behind(|| Link::Down), DAY, 1).await;
    let start = Instant::now();
    inbox.relay(&outbox).drain(SECOND).await;
    assert!(start.elapsed() < 2 * SECOND && inbox.numbers().is_empty());
}

#[tokio::test(start_paused = true)]
async fn lost_replies_from_the_store_leave_nothing_in_doubt() {
    let rounds = AtomicUsize::new(0);
    let link =
        move || [Link::LostReply, Link::Down, Link::Up, Link::Up][rounds.fetch_add(1, SeqCst) % 4];
    let (outbox, inbox) = filled(Model::default().behind(link), ms(0), 200).await;
    let _relay = inbox.relay(&outbox);
    until(async || waiting(&outbox).await == 0).await;
    assert_eq!((inbox.sorted(), reasons(&outbox).await), (Vec::from_iter(0..200), vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_backlog_is_claimed_and_settled_in_batches() {
    let model = Model::default();
    let (outbox, inbox) = filled(model.clone(), DAY, 640).await;
    inbox.relay(&outbox).drain(DAY).await;
    assert!(inbox.numbers().len() == 640 && model.rounds() <= 24, "{} rounds", model.rounds());
}

#[tokio::test(start_paused = true)]
async fn a_backlog_does_not_storm_a_dependency_that_is_down_and_clears_once_it_is_back() {
    let ((outbox, inbox), up) =
        (filled(Model::default(), DAY, 1000).await, Arc::new(AtomicBool::new(false)));
    let is_up = up.clone();
    let _relay = inbox.answering(&outbox, move |_, _| {
        std::future::ready(if is_up.load(SeqCst) { Succeeded } else { Unknown })
    });
    sleep(60 * SECOND).await;
    let repeats = inbox.numbers().len() - 1000;
    assert!((500..=64 + 600).contains(&repeats), "{repeats}");
    up.store(true, SeqCst);
    sleep(2 * SECOND).await;
    assert_eq!(outbox.backlog().stats().await.unwrap(), Default::default());
}

#[tokio::test(start_paused = true)]
async fn gauges_show_the_backlog_its_lag_and_what_is_set_aside() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _local = metrics::set_default_local_recorder(&recorder);
    let (outbox, inbox) = filled(Model::default(), DAY, 4).await;
    let answer = async |number, _| [Succeeded, Refused, NotSent, NotSent][number as usize];
    let _relay = inbox.answering(&outbox, answer);
    sleep(21 * SECOND).await;
    let page = recorder.handle().render();
    for line in [
        "steady_outbox_backlog{#} 2",
        "steady_outbox_lag_seconds{#} 20",
        "steady_unresolved{#} 1",
        "steady_unresolved_age_seconds{#} 20",
        r#"steady_outbox_deliveries_total{#,result="delivered"} 1"#,
    ] {
        let line = line.replace('#', r#"dependency="self",layer="outbox/mail""#);
        assert!(page.contains(&line), "{line} is not in {page}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_relay_that_waited_long_for_its_turn_does_not_take_its_own_claim_for_abandoned() {
    let model = Model::default();
    let (outbox, inbox) = filled(model.clone(), DAY, 1).await;
    let _relay = inbox.answering(&outbox.lease(3 * SECOND).unwrap(), |_, _| pending());
    sleep(ms(100)).await;
    let turn = model.lock("mail").await.unwrap();
    sleep(4 * SECOND).await;
    drop(turn);
    sleep(SECOND).await;
    assert_eq!(inbox.numbers(), [0]);
}
