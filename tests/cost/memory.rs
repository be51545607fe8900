//! How the heap grows with ten times the work. `--nocapture` prints the figures.

use std::{convert::Infallible, thread, time::Duration};

use bytes::Bytes;
use futures_util::stream;
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::{task::JoinSet, time::sleep};
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_steady::{
    IdempotencyKey, Policy, Scope,
    dedupe::{Dedupe, MemoryStore},
    http::Body,
    server::DedupeLayer,
};

const HOUR: Duration = Duration::from_secs(3600);

/// Checks that each of `sizes` takes about as much for each unit as the one before. Half as much
/// again leaves room for a table that has just doubled.
fn grows_in_step<F: Future>(what: &str, sizes: &[u64], work: impl Fn(u64) -> F + Sync) {
    let peak = |size| {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().unwrap();
        allocation_counter::measure(|| drop(runtime.block_on(work(size)))).bytes_max / size
    };
    // A new thread has empty pools.
    let each = |&size| thread::scope(|scope| scope.spawn(|| peak(size)).join().unwrap());
    let bytes: Vec<_> = sizes.iter().map(each).collect();
    println!("{what}: {bytes:?} bytes each, at {sizes:?}");
    assert!(bytes.windows(2).all(|pair| pair[1] <= pair[0] + pair[0] / 2), "{what}: {bytes:?}");
}

async fn slow_server(mut request: Request<Body>) -> Result<Response<String>, BoxError> {
    while request.body_mut().frame().await.transpose()?.is_some() {}
    sleep(Duration::from_millis(1)).await;
    Ok(Response::default())
}

fn policy() -> Policy {
    Policy::new("bank").deadline(HOUR).attempt_timeout(HOUR / 4).dedupe_window(HOUR)
}

#[test]
fn with_calls_in_flight() {
    grows_in_step("calls and their tasks", &[1_000, 10_000, 100_000], async |calls| {
        let client = policy().build().unwrap().layer(service_fn(slow_server));
        let post = |_| client.send(Request::post("/charges").body(Body::from("5")).unwrap());
        let results = JoinSet::from_iter((0..calls).map(post)).join_all().await;
        assert!(results.iter().all(Result::is_ok));
    });
}

#[test]
fn with_a_streamed_body() {
    grows_in_step("streamed KiB", &[96, 960, 9_600], async |kib| {
        let frame = |_| Ok::<_, Infallible>(Frame::data(Bytes::from(vec![7; 16 << 10])));
        let upload =
            Request::post("/").body(StreamBody::new(stream::iter((0..kib / 16).map(frame))));
        let client = policy().build().unwrap().layer(service_fn(slow_server));
        client.send(upload.unwrap()).await.unwrap();
    });
}

#[test]
fn with_records() {
    grows_in_step("records", &[3_000, 30_000], async |records| {
        let dedupe = Dedupe::leased(MemoryStore::new());
        let charge = service_fn(async |_| Ok::<_, Infallible>(Response::new(String::from("ch_1"))));
        let server = DedupeLayer::new(dedupe, "charges", Scope::single_tenant()).layer(charge);
        for _ in 0..records {
            let post =
                Request::post("/").header("idempotency-key", IdempotencyKey::random().as_str());
            let response = server.clone().oneshot(post.body(Body::from("5")).unwrap()).await;
            assert_eq!(response.unwrap().status(), 200);
        }
    });
}
