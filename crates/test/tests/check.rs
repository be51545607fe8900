//! The endpoint check passes a sound server, and names each flaw of a naive one.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{Router, extract::State, routing::post};
use http::{HeaderMap, Request, StatusCode};
use tokio::time::sleep;
use tower_steady_test::{Failures, Point, Probe, check_idempotency, serve};

const POINTS: [Point; 5] = [
    Point::Replay,
    Point::ConcurrentDuplicates,
    Point::Mismatch,
    Point::Tenants,
    Point::Disconnect,
];

type Answer = (StatusCode, String);
/// A tenant and a key.
type Name = (String, String);

/// Dedupes by hand, and gets the points in `flaws` wrong.
#[derive(Default)]
struct Shop {
    flaws: Vec<Point>,
    charges: AtomicU64,
    /// The payload, and the reply once there is one.
    records: Mutex<HashMap<Name, (String, Option<String>)>>,
}

impl Shop {
    fn has(&self, flaw: Point) -> bool {
        self.flaws.contains(&flaw)
    }

    fn claim(&self, name: &Name, payload: &str) -> Option<Answer> {
        let mut records = self.records.lock().unwrap();
        match records.get(name) {
            Some((first, _)) if first != payload && !self.has(Point::Mismatch) => {
                Some((StatusCode::UNPROCESSABLE_ENTITY, String::new()))
            }
            Some((_, Some(_))) if self.has(Point::Replay) => Some((StatusCode::OK, String::new())),
            Some((_, Some(reply))) => Some((StatusCode::CREATED, reply.clone())),
            Some((_, None)) if !self.has(Point::ConcurrentDuplicates) => {
                Some((StatusCode::CONFLICT, String::new()))
            }
            _ => {
                records.insert(name.clone(), (payload.to_owned(), None));
                None
            }
        }
    }
}

/// Frees an unfinished claim when its handler is dropped.
struct Claim(Arc<Shop>, Name);

impl Drop for Claim {
    fn drop(&mut self) {
        let mut records = self.0.records.lock().unwrap();
        records.retain(|name, (_, reply)| *name != self.1 || reply.is_some());
    }
}

async fn charge(State(shop): State<Arc<Shop>>, headers: HeaderMap, payload: String) -> Answer {
    let header = |name| headers[name].to_str().unwrap().to_owned();
    let tenant = if shop.has(Point::Tenants) { String::new() } else { header("authorization") };
    let name = (tenant, header("idempotency-key"));
    if let Some(answer) = shop.claim(&name, &payload) {
        return answer;
    }
    let dies_with_the_caller = shop.has(Point::Disconnect);
    let work = async move {
        let _claim = Claim(shop.clone(), name.clone());
        let id = shop.charges.fetch_add(1, Relaxed).to_string();
        sleep(Duration::from_millis(100)).await;
        shop.records.lock().unwrap().insert(name, (payload, Some(id.clone())));
        (StatusCode::CREATED, id)
    };
    if dies_with_the_caller { work.await } else { tokio::spawn(work).await.unwrap() }
}

async fn check(path: &str, flaws: &[Point]) -> Result<(), Failures> {
    let shop = Arc::new(Shop { flaws: flaws.to_vec(), ..Shop::default() });
    let server = serve(Router::new().route("/charges", post(charge)).with_state(shop.clone()));
    let request = |probe: Probe| {
        Request::post(path)
            .header("idempotency-key", probe.key)
            .header("authorization", probe.tenant)
            .body(probe.payload.to_string())
    };
    check_idempotency(server.address(), request, async || shop.charges.load(Relaxed)).await
}

#[tokio::test]
async fn a_sound_server_passes() {
    check("/charges", &[]).await.unwrap();
}

#[tokio::test]
async fn a_naive_server_fails_on_every_point() {
    let failures = check("/charges", &POINTS).await.unwrap_err();
    assert_eq!(failures.points(), POINTS);
    let text = failures.to_string();
    assert!(text.contains("Replay: a duplicate got 200 OK, not 201 Created"), "{text}");
    assert!(text.contains("Disconnect: effects of a hang-up and a retry: 2, not 1"), "{text}");
}

#[tokio::test]
async fn each_flaw_is_named_alone() {
    // A bad replay also spoils the replies to concurrent duplicates.
    let checks = POINTS[1..].iter().map(async |&flaw| {
        assert_eq!(check("/charges", &[flaw]).await.unwrap_err().points(), [flaw]);
    });
    futures_util::future::join_all(checks).await;
}

#[tokio::test]
async fn a_request_that_never_works_is_reported_as_such() {
    let failures = check("/missing", &[]).await.unwrap_err();
    assert_eq!(failures.points(), [Point::Setup]);
    assert!(failures.to_string().ends_with("a valid request got 404 Not Found"));
}
