//! The clients, proxy and server under load, and their faults.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{future::join_all, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Incoming;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tokio::time::{Instant, sleep, timeout};
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_steady::{
    InboundLayer, OutcomeExt, Policy, ProxyLayer, Stack,
    budget::Snapshot,
    dedupe::{Dedupe, MemoryStore, Store},
    http::Body,
    server::{DedupeLayer, Scope},
};
use tower_steady_test::{Fault, Injected, Server, seeded, serve};

const CALLERS: u64 = 16;
/// With it, no caller makes more than 20 calls a second.
const PAUSE: Duration = Duration::from_millis(50);
const DEADLINE: Duration = Duration::from_millis(400);
const RETENTION: Duration = Duration::from_millis(500);
/// What the callers can add between two of the engine's sweeps, which are 10 s apart, and as much
/// again.
const MOST_RECORDS: usize = CALLERS as usize * 20 * 20;

type Transport = Client<HttpConnector, Body>;

pub(crate) struct System {
    server: Server,
    gateway: Server,
    store: MemoryStore,
    dedupe: Dedupe,
    /// The client's and the gateway's.
    stacks: [Stack; 2],
    transports: [Transport; 2],
    dice: Mutex<SmallRng>,
    outcomes: Mutex<BTreeMap<&'static str, u64>>,
}

impl System {
    pub(crate) fn start() -> Self {
        let store = MemoryStore::new();
        let dedupe = Dedupe::leased(store.clone());
        let server = faulty_server(dedupe.clone());
        let stacks = [1, 3].map(|share| {
            let policy = Policy::new("soak").internal().dedupe_window(RETENTION);
            policy.deadline(DEADLINE).attempt_timeout(DEADLINE / share).build().unwrap()
        });
        let inbound = InboundLayer::new(DEADLINE).only_when_asked();
        let proxy = ProxyLayer::to(&server.url("").parse().unwrap()).unwrap();
        let gateway = serve((inbound, proxy, &stacks[1]).layer(transport(false)));
        let (dice, outcomes) = (Mutex::new(SmallRng::seed_from_u64(1)), Mutex::default());
        let transports = [false, true].map(transport);
        Self { server, gateway, store, dedupe, stacks, transports, dice, outcomes }
    }

    /// Makes calls, and restarts the server every five seconds.
    pub(crate) async fn run_for(&mut self, length: Duration) {
        let (end, url) = (Instant::now() + length, self.gateway.url("/orders"));
        let Self { server, store, stacks, transports, .. } = self;
        let (dice, outcomes) = (&self.dice, &self.outcomes);
        let caller = async |index: u64| {
            let client = stacks[0].layer(transports[index as usize % 2].clone());
            while Instant::now() < end {
                let (size, impatient) = {
                    let mut dice = dice.lock().unwrap();
                    (dice.random_range(0..8192), dice.random_ratio(1, 10))
                };
                let call = async {
                    let request = Request::post(&url).body(streamed(size)).unwrap();
                    let result = client.clone().oneshot(request).await;
                    let outcome = result.outcome().as_str();
                    if let Ok(response) = result {
                        _ = response.into_body().collect().await;
                    }
                    outcome
                };
                let patience = if impatient { Duration::from_millis(2) } else { Duration::MAX };
                let outcome = timeout(patience, call).await.unwrap_or("cancelled");
                *outcomes.lock().unwrap().entry(outcome).or_default() += 1;
                assert!(store.len() < MOST_RECORDS, "expired records are not swept");
                sleep(PAUSE).await;
            }
        };
        let restarts = async {
            while Instant::now() < end {
                sleep(Duration::from_secs(5).min((end - Instant::now()).max(length / 2))).await;
                server.go_down().await;
                sleep(Duration::from_millis(100)).await;
                server.come_up();
            }
        };
        tokio::join!(join_all((0..CALLERS).map(caller)), restarts);
    }

    /// Leaves the store empty, so that rounds compare.
    pub(crate) async fn expire_records(&self) {
        let sweep = async {
            self.dedupe.drain().await;
            while !self.store.is_empty() {
                sleep(PAUSE).await;
                self.store.sweep(usize::MAX).await.unwrap();
            }
        };
        timeout(Duration::from_secs(30), sweep).await.expect("a record never expires");
    }

    pub(crate) fn budgets(&self) -> [Snapshot; 2] {
        self.stacks.each_ref().map(|stack| stack.budget().snapshot())
    }

    /// The callers' outcomes and the server's answers.
    pub(crate) fn totals(&self) -> BTreeMap<&'static str, u64> {
        let mut totals = self.dedupe.totals();
        totals.retain(|_, count| *count > 0);
        totals.extend(self.outcomes.lock().unwrap().iter());
        totals
    }
}

fn transport(http2: bool) -> Transport {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    let mut builder = Client::builder(TokioExecutor::new());
    builder.pool_timer(TokioTimer::new()).pool_idle_timeout(2 * PAUSE);
    builder.http2_only(http2).build(connector)
}

fn streamed(size: usize) -> Body {
    let frames = [size / 2; 2].map(|size| Ok::<_, Infallible>(Frame::data(vec![7; size].into())));
    Body::new(StreamBody::new(stream::iter::<[Result<Frame<Bytes>, _>; 2]>(frames)))
}

/// The test kit's proxy and layer would do this, but they keep every request that they see.
fn faulty_server(dedupe: Dedupe) -> Server {
    let echo = service_fn(async |request: Request<Body>| {
        sleep(Duration::from_millis(5)).await;
        Ok::<_, Infallible>(Response::new(request.into_body()))
    });
    let layer =
        DedupeLayer::new(dedupe, "requests", Scope::single_tenant()).retention(RETENTION).unwrap();
    let service = (InboundLayer::new(DEADLINE), layer).layer(echo);
    let odds = [
        (0.06, Fault::DropReply),
        (0.02, Fault::Reset),
        (0.02, Fault::status(503)),
        (0.01, Fault::status(429)),
        (0.02, Fault::StallReply(DEADLINE)),
    ];
    let faults = Arc::new(Mutex::new(seeded(1, odds)));
    serve(service_fn(move |request: Request<Incoming>| {
        let (service, fault) = (service.clone(), faults.lock().unwrap().next().unwrap());
        async move {
            match fault {
                Fault::Reset => return Err(BoxError::from(Injected(fault))),
                Fault::Answer(reply) => return Ok(Response::<Bytes>::from(reply).map(Body::from)),
                _ => {}
            }
            let response = service.oneshot(request).await?;
            match fault {
                Fault::DropReply => return Err(Injected(fault).into()),
                Fault::StallReply(time) => sleep(time).await,
                _ => {}
            }
            Ok(response.map(Body::new))
        }
    }))
}
