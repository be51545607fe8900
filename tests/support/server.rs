//! Requests, replies and a store that can be made to fail.

use std::{
    convert::Infallible,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, SystemTime},
};

use axum::{Router, body::Body, handler::Handler, routing::any};
use bytes::Bytes;
use http::{HeaderMap, Request, Response, request::Builder};
use http_body_util::BodyExt;
use tower::{Service, ServiceExt};
use tower_steady_dedupe::{
    Dedupe, Listing, MemoryStore, Record, RecordId, Store, StoreError,
    store::{Fence, Records, async_trait},
};
use tower_steady_server::dedupe::{DedupeLayer, Scope};

pub const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Counts the runs of a handler.
#[derive(Clone, Default)]
pub struct Runs(Arc<AtomicUsize>);

impl Runs {
    /// Counts one, and returns its number from 1.
    pub fn add(&self) -> usize {
        self.0.fetch_add(1, Ordering::SeqCst) + 1
    }

    pub fn count(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }

    pub async fn reach(&self, count: usize) {
        while self.count() < count {
            tokio::time::sleep(millis(1)).await;
        }
    }
}

/// A write to a dependency that ignores keys.
pub async fn send_mail(mails: &Runs) {
    let mail = tower_steady::Policy::new("mail").retrier(|_| None).unwrap();
    mail.run(async |_| Ok::<_, Infallible>(mails.add())).await.unwrap();
}

/// The tenant is the `tenant` header.
pub fn layer<C: Send + 'static>(dedupe: Dedupe<C>) -> DedupeLayer<C> {
    named(dedupe, "requests")
}

pub fn named<C: Send + 'static>(dedupe: Dedupe<C>, name: &str) -> DedupeLayer<C> {
    DedupeLayer::new(dedupe, name, Scope::from_fn(|head| head.headers.get("tenant").cloned()))
}

pub fn in_memory() -> DedupeLayer {
    layer(Dedupe::leased(MemoryStore::new()))
}

/// Serves every path and method with `handler`.
pub fn app<C: Send + 'static, T: 'static>(
    layer: DedupeLayer<C>,
    handler: impl Handler<T, Runs>,
) -> (Router, Runs) {
    let runs = Runs::default();
    (Router::new().route("/{*path}", any(handler)).layer(layer).with_state(runs.clone()), runs)
}

/// Counts its run, takes `work`, and answers 201 with the run's number.
pub fn charging<C: Send + 'static>(layer: DedupeLayer<C>, work: Duration) -> (Router, Runs) {
    app(layer, async move |runs: axum::extract::State<Runs>| {
        let number = runs.add();
        tokio::time::sleep(work).await;
        (http::StatusCode::CREATED, number.to_string())
    })
}

pub fn head(key: &str) -> Builder {
    Request::post("/charges").header("tenant", "acme").header("idempotency-key", key)
}

pub fn post(key: &str) -> Request<Body> {
    head(key).body(Body::empty()).unwrap()
}

pub fn typed(key: &str, content_type: &str, body: impl Into<Body>) -> Request<Body> {
    head(key).header("content-type", content_type).body(body.into()).unwrap()
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub trailers: Option<HeaderMap>,
}

impl Reply {
    pub async fn read<B: http_body::Body<Error: std::fmt::Debug>>(response: Response<B>) -> Self {
        let (head, body) = response.into_parts();
        let body = body.collect().await.unwrap();
        let (status, trailers) = (head.status.as_u16(), body.trailers().cloned());
        Self { status, headers: head.headers, body: body.to_bytes(), trailers }
    }

    /// Empty if it is absent.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    /// The status, then `replayed` and the problem's name where they apply.
    pub fn summary(&self) -> String {
        let replayed = if self.header("idempotent-replayed") == "true" { "replayed" } else { "" };
        let words = [&self.status.to_string(), replayed, self.header("steady-problem")];
        words.into_iter().filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap()
    }
}

pub fn send<S, B>(service: &S, request: Request<Body>) -> impl Future<Output = Reply> + use<S, B>
where
    S: Service<Request<Body>, Response = Response<B>, Error = Infallible> + Clone,
    B: http_body::Body<Error: std::fmt::Debug>,
{
    let call = service.clone().oneshot(request);
    async { Reply::read(call.await.unwrap()).await }
}

/// The summary of the reply to an empty POST.
pub async fn ask(app: &Router, key: &str) -> String {
    send(app, post(key)).await.summary()
}

/// Starts an empty POST, and lets it run for `time`.
pub async fn start(app: &Router, key: &str, time: Duration) -> tokio::task::JoinHandle<Reply> {
    let running = tokio::spawn(send(app, post(key)));
    tokio::time::sleep(time).await;
    running
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Link {
    #[default]
    Up,
    Down,
    /// Calls take effect, and then fail.
    LosesReplies,
    /// Swaps take this long to arrive.
    SlowSwaps(Duration),
    /// A claim takes effect, and its reply takes this long.
    SlowClaims(Duration),
    Hangs,
}

/// One instance's way to a shared store.
#[derive(Clone, Debug)]
pub struct Flaky {
    store: MemoryStore,
    link: Arc<Mutex<Link>>,
}

impl Flaky {
    pub fn to(store: &MemoryStore) -> Self {
        Self { store: store.clone(), link: Arc::default() }
    }

    pub fn set(&self, link: Link) {
        *self.link.lock().unwrap() = link;
    }

    fn link(&self) -> Link {
        *self.link.lock().unwrap()
    }

    async fn pass<T>(
        &self,
        call: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        match self.link() {
            Link::Up | Link::SlowSwaps(_) | Link::SlowClaims(_) => call.await,
            Link::Down => Err(StoreError::unwritten("down")),
            Link::LosesReplies => call.await.and(Err(StoreError::new("reply lost"))),
            Link::Hangs => std::future::pending().await,
        }
    }
}

#[async_trait]
impl Store for Flaky {
    async fn claim(&self, id: &RecordId, record: &Record) -> Result<Option<Record>, StoreError> {
        let found = self.pass(self.store.claim(id, record)).await;
        if let Link::SlowClaims(delay) = self.link() {
            tokio::time::sleep(delay).await;
        }
        found
    }

    async fn swap(
        &self,
        id: &RecordId,
        fence: Fence,
        next: Option<&Record>,
    ) -> Result<bool, StoreError> {
        if let Link::SlowSwaps(delay) = self.link() {
            tokio::time::sleep(delay).await;
        }
        self.pass(self.store.swap(id, fence, next)).await
    }

    async fn get(&self, id: &RecordId) -> Result<Option<Record>, StoreError> {
        self.pass(self.store.get(id)).await
    }

    fn list<'a>(&'a self, namespace: &'a str, listing: Listing) -> Records<'a> {
        self.store.list(namespace, listing)
    }

    async fn sweep(&self, limit: usize) -> Result<usize, StoreError> {
        self.pass(self.store.sweep(limit)).await
    }

    async fn now(&self) -> Result<SystemTime, StoreError> {
        self.pass(self.store.now()).await
    }
}
