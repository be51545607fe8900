//! Servers to test, and requests to send them.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use axum::{Router, body::Body, extract::State, handler::Handler, routing::post};
use http::{HeaderMap, Request, StatusCode, request::Builder};
use http_body_util::BodyExt;
use sqlx::{AssertSqlSafe, Executor, PgConnection, PgPool};
use tokio::{runtime::Runtime, time::sleep};
use tower::ServiceExt;
use tower_steady_dedupe::Dedupe;
use tower_steady_server::dedupe::{DedupeLayer, Scope, Tx};
use tower_steady_store::PgStore;
pub(crate) use tower_steady_tests::ms;
use tower_steady_tests::{libraries::Library, services::postgres_schema};

pub(crate) const EFFECTS: &str = "CREATE TABLE effects (key TEXT NOT NULL)";

pub(crate) const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub(crate) fn one_thread() -> Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

#[derive(Clone, Default)]
pub(crate) struct Count(Arc<AtomicUsize>);

impl Count {
    /// Adds one, and returns the new count.
    pub(crate) fn add(&self) -> usize {
        self.0.fetch_add(1, SeqCst) + 1
    }

    pub(crate) fn get(&self) -> usize {
        self.0.load(SeqCst)
    }
}

pub(crate) async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let polling = async {
        while !holds().await {
            sleep(ms(20)).await;
        }
    };
    tokio::time::timeout(secs(20), polling).await.unwrap_or_else(|_| panic!("never so: {what}"));
}

pub(crate) fn layer<C: Send + 'static>(dedupe: Dedupe<C>) -> DedupeLayer<C> {
    DedupeLayer::new(dedupe, "requests", Scope::single_tenant())
}

/// The handler's state counts its runs.
pub(crate) fn app<C: Send + 'static, T: 'static>(
    dedupe: Dedupe<C>,
    handler: impl Handler<T, Count>,
) -> (Router, Count) {
    let runs = Count::default();
    (Router::new().route("/", post(handler)).layer(layer(dedupe)).with_state(runs.clone()), runs)
}

pub(crate) fn key_of(headers: &HeaderMap) -> &str {
    headers["idempotency-key"].to_str().unwrap()
}

/// Runs `sql` in the transaction, and stores the key as an effect first.
pub(crate) fn writing<C: Library>(dedupe: Dedupe<C>, sql: &str) -> (Router, Count) {
    let sql: Arc<str> = sql.into();
    app(dedupe, move |runs: State<Count>, headers: HeaderMap, mut tx: Tx<C>| async move {
        runs.add();
        let insert = format!("INSERT INTO effects VALUES ($key${}$key$)", key_of(&headers));
        let failed =
            tx.run(&insert).await.is_err() || !sql.is_empty() && tx.run(&sql).await.is_err();
        if failed { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::CREATED }
    })
}

pub(crate) fn head(key: impl ToString) -> Builder {
    Request::post("/").header("idempotency-key", key.to_string())
}

#[derive(Debug)]
pub(crate) struct Reply {
    /// The status, then `replayed` and the problem's name where they apply.
    pub(crate) summary: String,
    pub(crate) headers: HeaderMap,
    pub(crate) body: String,
}

pub(crate) fn send(app: &Router, request: Request<Body>) -> impl Future<Output = Reply> + use<> {
    let call = app.clone().oneshot(request);
    async {
        let (head, body) = call.await.unwrap().into_parts();
        let replayed = head.headers.get("idempotent-replayed").map(|_| "replayed");
        let problem = head.headers.get("steady-problem").map(|name| name.to_str().unwrap());
        let words: Vec<_> =
            [Some(head.status.as_str()), replayed, problem].into_iter().flatten().collect();
        let body = String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap();
        Reply { summary: words.join(" "), headers: head.headers, body }
    }
}

pub(crate) fn reply(app: &Router, key: &str) -> impl Future<Output = Reply> + use<> {
    send(app, head(key).body(Body::empty()).unwrap())
}

pub(crate) fn ask(app: &Router, key: &str) -> impl Future<Output = String> + use<> {
    let reply = reply(app, key);
    async { reply.await.summary }
}

/// A schema with a table of effects.
pub(crate) struct Postgres {
    pub(crate) url: String,
    pub(crate) pool: PgPool,
}

impl Postgres {
    pub(crate) async fn new() -> Self {
        Self::at(postgres_schema().await).await
    }

    pub(crate) async fn at(url: String) -> Self {
        let pool = PgPool::connect(&url).await.unwrap();
        pool.execute(EFFECTS).await.unwrap();
        Self { url, pool }
    }

    /// A store with connections of its own, as another process would have.
    pub(crate) async fn store(&self, connections: u32) -> PgStore {
        store_at(&self.url, connections).await
    }

    pub(crate) async fn store_on<C: Library>(&self, connections: u32) -> PgStore<C> {
        C::store(&self.url, connections).await.unwrap()
    }

    pub(crate) async fn execute(&self, sql: &str) {
        self.pool.execute(AssertSqlSafe(sql)).await.unwrap();
    }

    pub(crate) async fn number(&self, sql: &str) -> i64 {
        sqlx::query_scalar(AssertSqlSafe(sql)).fetch_one(&self.pool).await.unwrap()
    }

    pub(crate) async fn effects(&self) -> i64 {
        self.number("SELECT count(*) FROM effects").await
    }

    pub(crate) fn schema(&self) -> &str {
        self.url.rsplit_once("%3D").unwrap().1
    }
}

pub(crate) async fn store_at(url: &str, connections: u32) -> PgStore {
    PgConnection::store(url, connections).await.unwrap()
}
