//! The limits of the dedupe layer, its engine and the memory store.

use std::{env, future::pending, iter, time::Duration};

use http::{Request, Response};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};
use tower::{Layer, ServiceExt, service_fn};
use tower_steady::{
    Effect, IdempotencyKey,
    dedupe::{
        Answer, Dedupe, Fingerprint, Finished, Intent, MemoryStore, Record, RecordId, State, Store,
    },
    journal::{Journal, JournalError},
    once::{RunOnce, Task},
    server::{DedupeLayer, Scope},
};

use super::{DAY, MIB, capped, length, streamed};

fn id(number: usize) -> RecordId {
    RecordId::new("limits", "", &number.to_string().parse().unwrap())
}

fn layer() -> DedupeLayer {
    DedupeLayer::new(Dedupe::leased(MemoryStore::new()), "requests", Scope::single_tenant())
}

#[test]
fn a_server_takes_and_keeps_two_mib() {
    for (sent, status, replied, kept) in [
        (2 * MIB, 200, 2 * MIB, true),
        (usize::MAX, 413, 0, false),
        (0, 200, 2 * MIB + 1, false),
        (0, 200, 512 * MIB, false),
    ] {
        let handler = move |_| async move { Response::builder().body(streamed(replied)) };
        capped(16 * MIB, async {
            let layer = layer();
            let ask = async || {
                let request =
                    Request::post("/").header("idempotency-key", "k").body(streamed(sent));
                layer.layer(service_fn(handler)).oneshot(request.unwrap()).await.unwrap()
            };
            let first = ask().await;
            assert_eq!(first.status(), status);
            if status == 200 {
                assert_eq!(length(first.into_body()).await, replied);
                assert_eq!(length(ask().await.into_body()).await == replied, kept);
            }
        });
    }
}

/// Starts work that never ends for each key, and counts the calls that are still held a moment later.
async fn held(keys: impl Iterator<Item = usize>, refusal: fn(&Answer<()>) -> bool) -> usize {
    let (dedupe, mut calls) = (Dedupe::leased(MemoryStore::new()), JoinSet::new());
    for (index, key) in keys.enumerate() {
        let (dedupe, intent) = (dedupe.clone(), Intent::new(id(key), Fingerprint::default(), DAY));
        calls.spawn(async move { dedupe.run(intent, |_| pending::<Finished<()>>()).await });
        if index % 1000 == 999 {
            sleep(Duration::from_millis(1)).await;
            iter::from_fn(|| calls.try_join_next()).for_each(|it| assert!(refusal(&it.unwrap())));
        }
    }
    calls.len()
}

#[test]
fn ten_thousand_operations_run_at_once() {
    for offered in [10_000, 50_000] {
        capped(64 * MIB, async {
            assert_eq!(
                held(0..offered, |answer| matches!(answer, Answer::Overloaded)).await,
                10_000
            );
        });
    }
}

#[test]
fn duplicates_wait_1024_to_a_key_and_4096_in_all() {
    for (keys, offered, waiting) in [(1, 1000, 999), (1, 20_000, 1024), (10, 20_000, 4096)] {
        capped(32 * MIB, async {
            let turned_away = |answer: &Answer<()>| matches!(answer, Answer::InProgress);
            assert_eq!(held((0..keys).cycle().take(offered), turned_away).await, keys + waiting);
        });
    }
}

/// Filling it with a million small records takes a while, so that needs `FULL_MEMORY_STORE=1`.
#[test]
fn the_memory_store_takes_a_gib_or_a_million_records() {
    let small = env::var_os("FULL_MEMORY_STORE").map(|_| (0, 1_000_000));
    for (size, fit) in iter::once((MIB, 1024)).chain(small) {
        capped(2 * MIB + (size + 512) * fit, async {
            let (store, data) = (MemoryStore::new(), vec![0; size].into());
            let record = Record::new(State::Succeeded, Fingerprint::default(), data, DAY);
            for number in 0..fit + 10_000 {
                assert_eq!(store.claim(&id(number), &record).await.is_ok(), number < fit);
            }
        });
    }
}

#[test]
fn a_result_of_two_mib_is_replayed_and_a_larger_one_is_still_not_rerun() {
    for (size, kept) in [(2 * MIB, true), (2 * MIB + 1, false), (16 * MIB, false)] {
        capped(6 * size, async {
            let once = RunOnce::new(Dedupe::leased(MemoryStore::new()), "jobs", DAY).unwrap();
            let (task, quotes) = (Task::new("", IdempotencyKey::random()), 2);
            let first = once.run(&task, async |_| Ok("x".repeat(size - quotes))).await;
            assert_eq!(
                first.into_result().ok().map(|text| text.len() + quotes),
                kept.then_some(size)
            );
            let again = once.run::<String, _>(&task, async |_| Ok("rerun".into())).await;
            assert_eq!(
                again.into_result().ok().map(|text| text.len() + quotes),
                kept.then_some(size)
            );
        });
    }
}

#[test]
fn work_may_run_for_a_minute_and_a_duplicate_waits_five_seconds() {
    let secs = Duration::from_secs;
    for (work, statuses, ended) in
        [(secs(4), [200, 200], [4, 4]), (secs(59), [200, 409], [59, 5]), (DAY, [500, 409], [60, 5])]
    {
        let handler = move |_| async move {
            sleep(work).await;
            Response::builder().body(String::new())
        };
        capped(MIB, async {
            let (start, layer) = (Instant::now(), layer());
            let ask = async || {
                let request = Request::post("/").header("idempotency-key", "k").body(streamed(0));
                let reply = layer.layer(service_fn(handler)).oneshot(request.unwrap()).await;
                (reply.unwrap().status().as_u16(), start.elapsed().as_secs())
            };
            let (first, second) = tokio::join!(biased; ask(), ask());
            assert_eq!(([first.0, second.0], [first.1, second.1]), (statuses, ended));
        });
    }
}

#[test]
fn a_journal_takes_a_payload_of_two_mib_and_sends_no_larger_one() {
    for (size, fits) in [(2 * MIB, true), (2 * MIB + 1, false), (16 * MIB, false)] {
        let (payload, key) = ("x".repeat(size - "\"\"".len()), IdempotencyKey::random());
        capped(6 * size, async {
            let journal = Journal::new(MemoryStore::new(), "payments", DAY).unwrap();
            match journal.send(&key, &payload, async || (Effect::Succeeded, assert!(fits))).await {
                Ok(sent) => assert!(fits && sent.response.is_some()),
                Err(error) => assert!(!fits && matches!(error, JournalError::Payload(_))),
            }
        });
    }
}

#[test]
fn json_is_compared_by_its_meaning_to_128_levels() {
    for (depth, by_meaning) in [(128, true), (129, false), (1_000_000, false)] {
        for (open, close) in [("[", "]"), (r#"{"a":"#, "}")] {
            let of = |core| [open.repeat(depth), close.repeat(depth)].join(core);
            capped(32 * MIB, async {
                let [tight, loose] =
                    ["1", " 1"].map(|it| Fingerprint::builder().json(of(it)).finish());
                assert_eq!(tight == loose, by_meaning, "{depth} of {open}");
            });
        }
    }
}
