//! Each default limit, met exactly and then passed by far, in bounded memory.

use std::{
    convert::Infallible,
    env,
    future::pending,
    iter,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::stream;
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::{runtime::Builder, task::JoinSet, time::sleep};
use tower::{Layer, ServiceExt, service_fn};
use tower_steady::{
    IdempotencyKey, OutcomeExt, Policy,
    dedupe::{
        Answer, Dedupe, Fingerprint, Finished, Intent, MemoryStore, Record, RecordId, State, Store,
    },
    http::{Body, Classifier},
    once::{RunOnce, Task},
    server::{DedupeLayer, Scope},
    settings::Settings,
};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const DAY: Duration = Duration::from_secs(86_400);

/// Runs `test` on a paused clock, and fails if the heap ever grows by more than `cap`.
fn within_memory(cap: usize, test: impl Future<Output = ()>) {
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let heap = allocation_counter::measure(|| runtime.block_on(test));
    assert!(heap.bytes_max <= cap as u64, "{heap:?}");
}

/// A body of unknown length, whose frames are allocated as they are read.
fn streamed(size: usize) -> Body {
    let sizes = iter::repeat_n(32 * KIB, size / (32 * KIB)).chain([size % (32 * KIB)]);
    let frames = sizes.map(|size| Ok::<_, Infallible>(Frame::data(Bytes::from(vec![0; size]))));
    Body::new(StreamBody::new(stream::iter(frames)))
}

async fn length(body: impl http_body::Body<Data = Bytes, Error: std::fmt::Debug>) -> usize {
    let (mut body, mut length) = (Box::pin(body), 0);
    while let Some(frame) = body.frame().await {
        length += frame.unwrap().data_ref().map_or(0, Bytes::len);
    }
    length
}

fn id(number: usize) -> RecordId {
    RecordId::new("limits", "", &number.to_string().parse().unwrap())
}

#[test]
fn one_mib_of_a_streamed_request_is_kept_for_replay() {
    for (size, attempts) in [(MIB, 3), (MIB + 1, 1), (512 * MIB, 1)] {
        let transport = service_fn(async |request: Request<Body>| {
            assert_eq!(length(request.into_body()).await, size);
            Response::builder().status(503).body(String::new())
        });
        within_memory(2 * MIB, async {
            let client = Policy::new("uploads").build().unwrap().layer(transport);
            let result = client.oneshot(Request::put("/").body(streamed(size)).unwrap()).await;
            assert_eq!(result.report().attempts, attempts);
        });
    }
}

#[test]
fn sixty_four_mib_of_streamed_requests_are_kept_in_all() {
    for (calls, kept) in [(63, 63), (640, 63)] {
        let transport = service_fn(async |request: Request<Body>| {
            length(request.into_body()).await;
            sleep(Duration::from_secs(1)).await;
            Response::builder().status(503).body(String::new())
        });
        within_memory(70 * MIB, async {
            let client = Policy::new("uploads").build().unwrap().layer(transport);
            let call = |_| client.clone().oneshot(Request::put("/").body(streamed(MIB)).unwrap());
            let results = futures_util::future::join_all((0..calls).map(call)).await;
            let lost = Some(tower_steady::Stop::BodyNotReplayable);
            assert_eq!(results.iter().filter(|result| result.report().stop != lost).count(), kept);
        });
    }
}

#[test]
fn a_classifier_sees_64_kib_of_a_failure_and_the_caller_all_of_it() {
    for size in [64 * KIB, 512 * MIB] {
        let seen = Arc::new(AtomicUsize::new(0));
        let note = seen.clone();
        let classifier = Classifier::reading_body(move |reply| {
            note.store(reply.ok()?.body.len(), Relaxed);
            None
        });
        let transport = service_fn(async |_| Response::builder().status(500).body(streamed(size)));
        within_memory(MIB, async {
            let stack = Policy::new("reports").classifier(classifier).build();
            let response = stack.unwrap().layer(transport).oneshot(Request::new(Body::empty()));
            assert_eq!(length(response.await.unwrap().into_body()).await, size);
        });
        // The frame that passes the limit is not split.
        assert!((64 * KIB..=96 * KIB).contains(&seen.load(Relaxed)));
    }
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
        within_memory(16 * MIB, async {
            let layer = DedupeLayer::new(
                Dedupe::leased(MemoryStore::new()),
                "requests",
                Scope::single_tenant(),
            );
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
        within_memory(64 * MIB, async {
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
        within_memory(32 * MIB, async {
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
        within_memory(2 * MIB + 512 * fit, async {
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
        within_memory(6 * size, async {
            let once = RunOnce::new(Dedupe::leased(MemoryStore::new()), "jobs", DAY).unwrap();
            let (task, quotes) = (Task::new("", IdempotencyKey::random()), 2);
            let first = once.run(&task, async |_| Ok("x".repeat(size - quotes))).await;
            assert_eq!(first.into_result().unwrap().len(), size - quotes);
            let again = once.run::<String, _>(&task, async |_| Ok("rerun".into())).await;
            assert_eq!(
                again.into_result().ok().map(|text| text.len() + quotes),
                kept.then_some(size)
            );
        });
    }
}

#[test]
fn json_is_compared_by_its_meaning_to_128_levels() {
    for (depth, by_meaning) in [(128, true), (129, false), (1_000_000, false)] {
        for (open, close) in [("[", "]"), (r#"{"a":"#, "}")] {
            let of = |core| [open.repeat(depth), close.repeat(depth)].join(core);
            let [tight, loose] = ["1", " 1"].map(|it| Fingerprint::builder().json(of(it)).finish());
            assert_eq!(tight == loose, by_meaning, "{depth} of {open}");
        }
    }
}

#[test]
fn a_settings_file_may_have_four_mib() {
    let tables: String =
        (0..2000).map(|n| format!("[dependency.d{n}]\ndeadline = '5s'\n")).collect();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, tables.clone() + &"#".repeat(4 * MIB - tables.len())).unwrap();
    within_memory(128 * MIB, async {
        assert_eq!(<Settings>::load(&file).unwrap().dependencies.len(), 2000);
    });
    file.as_file().set_len(1 << 30).unwrap();
    within_memory(16 * MIB, async {
        assert!(<Settings>::load(&file).unwrap_err().to_string().contains("larger than 4 MiB"));
    });
}
