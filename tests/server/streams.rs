//! A reply that is produced over time.

use std::time::Duration;

use axum::{Router, body::Body, extract::State};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::HeaderMap;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use sqlx::SqliteConnection;
use tokio::time::{Instant, sleep};
use tower::ServiceExt;
use tower_steady_dedupe::{Dedupe, MemoryStore};
use tower_steady_server::dedupe::{DedupeLayer, Tx};

use crate::{
    databases::{Database, Sqlite},
    support::*,
};

const EVENTS: &str = "text/event-stream";
const GRPC: &str = "application/grpc";

/// Sends a byte of `script` after each `pause`. `!` is an error, and a digit is a gRPC status.
fn events(script: &'static str, pause: Duration) -> Body {
    Body::new(StreamBody::new(stream::iter(script.bytes()).then(move |byte| async move {
        sleep(pause).await;
        match byte {
            b'!' => Err("lost"),
            b'0'..=b'9' => {
                let status = ("grpc-status".parse().unwrap(), u16::from(byte - b'0').into());
                Ok(Frame::trailers(HeaderMap::from_iter([status])))
            }
            _ => Ok(Frame::data(Bytes::from(vec![byte]))),
        }
    })))
}

fn streaming(layer: DedupeLayer, media: &'static str, script: &'static str) -> (Router, Runs) {
    app(layer, async move |runs: State<Runs>| {
        runs.add();
        ([("content-type", media)], events(script, secs(1)))
    })
}

/// The second at which each frame arrives, and what it holds.
async fn arrivals(app: &Router, media: &str) -> String {
    let started = Instant::now();
    let mut body = app.clone().oneshot(typed("k", media, "")).await.unwrap().into_body();
    let mut seen = Vec::new();
    while let Some(frame) = body.frame().await {
        let what = match frame.map(Frame::into_data) {
            Ok(Ok(data)) => String::from_utf8(data.into()).unwrap(),
            Ok(Err(frame)) => {
                let trailers = frame.into_trailers().unwrap();
                let text = |name| trailers.get(name).map_or("", |value| value.to_str().unwrap());
                format!("[{}{}]", text("grpc-status"), text("request-outcome"))
            }
            Err(_) => "!".into(),
        };
        seen.push(format!("{}:{what}", started.elapsed().as_secs()));
    }
    seen.join(" ")
}

#[tokio::test(start_paused = true)]
async fn a_leased_stream_reaches_its_first_caller_while_it_is_recorded() {
    for (media, script, first, replay) in [
        (EVENTS, "abc", "1:a 2:b 3:c", "0:abc"),
        ("application/x-ndjson", "ab", "1:a 2:b", "0:ab"),
        (GRPC, "ab0", "1:a 2:b 3:[0]", "0:ab 0:[0]"),
        (GRPC, "a2", "1:a 2:[2unknown]", "0:a 0:[2unknown]"),
    ] {
        let (app, runs) = streaming(in_memory(), media, script);
        assert_eq!([arrivals(&app, media).await, arrivals(&app, media).await], [first, replay]);
        assert_eq!(runs.count(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_is_recorded_whole_though_its_caller_stalls_or_leaves() {
    for leaves in [false, true] {
        let (app, runs) = streaming(in_memory(), EVENTS, "abc");
        let started = Instant::now();
        let first = app.clone().oneshot(post("k")).await.unwrap();
        assert_eq!(started.elapsed(), secs(0));
        let _stalled = (!leaves).then_some(first);
        assert_eq!((send(&app, post("k")).await.body, runs.count()), ("abc".into(), 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_breaks_or_runs_out_of_time_never_ends_as_if_whole() {
    let limited = || layer(Dedupe::leased(MemoryStore::new()).work_limit(millis(2500)).unwrap());
    for (media, script, first, duplicate) in [
        (EVENTS, "a!", "1:a 2:!", "500 replayed handler-failed"),
        (EVENTS, "abcd", "1:a 2:b 2:!", "500 outcome-unknown"),
        (GRPC, "a!", "1:a 2:[13unknown]", "200 replayed handler-failed"),
        (GRPC, "abc0", "1:a 2:b 2:[2unknown]", "200 outcome-unknown"),
    ] {
        let (app, runs) = streaming(limited(), media, script);
        assert_eq!(arrivals(&app, media).await, first);
        assert_eq!(send(&app, typed("k", media, "")).await.summary(), duplicate);
        assert_eq!(runs.count(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_too_long_to_keep_still_reaches_its_first_caller() {
    let (app, _) = streaming(in_memory().max_reply(2), EVENTS, "abcde");
    assert_eq!(arrivals(&app, EVENTS).await, "1:a 2:b 3:c 4:d 5:e");
    assert_eq!(send(&app, typed("k", EVENTS, "")).await.summary(), "200 replayed body-not-kept");
}

#[tokio::test]
async fn a_transactional_stream_waits_for_its_commit() {
    let database = Sqlite::new().await;
    let (app, _) = app(layer(database.instance().await), async |mut tx: Tx<SqliteConnection>| {
        Sqlite::write(&mut tx, 1).await;
        ([("content-type", EVENTS)], events("ab", millis(50)))
    });
    let _head = app.oneshot(post("k")).await.unwrap();
    assert_eq!(database.rows().await, [1]);
}
