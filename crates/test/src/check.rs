use std::{fmt, net::SocketAddr, time::Duration};

use bytes::Bytes;
use futures_util::future::try_join_all;
use http::{Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full};
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use tokio::time::{Instant, sleep, timeout};
use tower::BoxError;

use crate::proxy::{client, uri_at};

/// How many copies of one request are sent at once.
const COPIES: usize = 16;
/// At how many moments of a request's run the caller hangs up.
const HANG_UPS: u32 = 5;
/// How long an endpoint may take to answer, or keep saying "try later".
const PATIENCE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(50);

/// Checks that the HTTP endpoint at `address` applies each keyed request once, on every [`Point`].
///
/// `request` builds a valid write from a [`Probe`]; only the path and query of its URI are used.
/// `effects` counts the writes applied so far for all tenants, such as rows in a table. The check
/// makes about a dozen, and nothing else may write meanwhile. Races show best if the handler
/// takes some milliseconds.
///
/// ```
/// # use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
/// # use axum::{Router, routing::post};
/// # use http::Request;
/// # use tower_steady_test::{Point, Probe, check_idempotency, serve};
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// static CHARGES: AtomicU64 = AtomicU64::new(0);
/// let ignores_keys = async || CHARGES.fetch_add(1, Relaxed).to_string();
/// let server = serve(Router::new().route("/charges", post(ignores_keys)));
///
/// let charge = |probe: Probe| {
///     Request::post("/charges")
///         .header("idempotency-key", probe.key)
///         .header("authorization", ["Bearer alice", "Bearer bob"][probe.tenant])
///         .body(["amount=10", "amount=99"][probe.payload])
/// };
/// let result = check_idempotency(server.address(), charge, async || CHARGES.load(Relaxed)).await;
/// assert!(result.unwrap_err().points().contains(&Point::Replay));
/// # }
/// ```
///
/// # Errors
///
/// Each point that failed, with what was seen.
pub async fn check_idempotency<B: Into<Bytes>>(
    address: SocketAddr,
    request: impl Fn(Probe) -> http::Result<Request<B>>,
    effects: impl AsyncFn() -> u64,
) -> Result<(), Failures> {
    let request = |probe| request(probe).map(|request| request.map(|body| Full::new(body.into())));
    let endpoint = Endpoint { address, client: client(false), request, effects };
    let latency = match endpoint.setup().await {
        Ok(latency) => latency,
        Err(seen) => return Err(Failures(vec![(Point::Setup, seen.to_string())])),
    };
    let results = [
        (Point::Replay, endpoint.replay().await),
        (Point::ConcurrentDuplicates, endpoint.concurrent_duplicates().await),
        (Point::Mismatch, endpoint.mismatch().await),
        (Point::Tenants, endpoint.tenants().await),
        (Point::Disconnect, endpoint.disconnect(latency).await),
    ];
    let failed = |(point, result): (_, Checked)| Some((point, result.err()?.to_string()));
    let failures: Vec<_> = results.into_iter().filter_map(failed).collect();
    if failures.is_empty() { Ok(()) } else { Err(Failures(failures)) }
}

/// Which request [`check_idempotency`] wants built. Equal probes must give equal requests.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Probe {
    /// The idempotency key to send.
    pub key: String,
    /// Which of two tenants sends it: 0 or 1.
    pub tenant: usize,
    /// Which of two different, valid payloads it has: 0 or 1.
    pub payload: usize,
}

impl Probe {
    fn fresh() -> Self {
        let key = uuid::Builder::from_random_bytes(rand::random()).into_uuid().to_string();
        Self { key, tenant: 0, payload: 0 }
    }
}

/// One thing that an idempotent endpoint must get right.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Point {
    /// A request with a new key succeeds and has one effect. If not, nothing else is checked.
    Setup,
    /// A repeat has no effect, and gets the same status, body, `Content-Type` and `Location`.
    Replay,
    /// Copies sent at once have one effect. Each gets the same reply, or is told to try later.
    ConcurrentDuplicates,
    /// Another payload under a used key has no effect, and gets a 4xx.
    Mismatch,
    /// Two tenants that pick the same key each get their own effect.
    Tenants,
    /// A caller that hangs up midway and then retries succeeds, with one effect.
    Disconnect,
}

/// What [`check_idempotency`] found wrong. It displays as one line a point.
#[derive(Clone, PartialEq, Eq)]
pub struct Failures(Vec<(Point, String)>);

impl Failures {
    /// The points that failed.
    pub fn points(&self) -> Vec<Point> {
        self.0.iter().map(|(point, _)| *point).collect()
    }
}

impl fmt::Display for Failures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the endpoint failed its idempotency check")?;
        self.0.iter().try_for_each(|(point, seen)| write!(f, "\n  {point:?}: {seen}"))
    }
}

/// The same as `Display`, since tests meet it through `unwrap`.
impl fmt::Debug for Failures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Failures {}

type Checked<T = ()> = Result<T, BoxError>;

struct Endpoint<R, E> {
    address: SocketAddr,
    client: Client<HttpConnector, Full<Bytes>>,
    request: R,
    effects: E,
}

impl<R, E> Endpoint<R, E>
where
    R: Fn(Probe) -> http::Result<Request<Full<Bytes>>>,
    E: AsyncFn() -> u64,
{
    /// Gives the time that a request takes, once the endpoint is warm.
    async fn setup(&self) -> Checked<Duration> {
        let before = (self.effects)().await;
        self.succeed(&Probe { tenant: 1, payload: 1, ..Probe::fresh() }).await?;
        let start = Instant::now();
        self.succeed(&Probe::fresh()).await?;
        let latency = start.elapsed();
        self.expect_effects(before, 2, "two requests with different keys").await?;
        Ok(latency)
    }

    async fn replay(&self) -> Checked {
        let (probe, before) = (Probe::fresh(), (self.effects)().await);
        let first = self.succeed(&probe).await?;
        let second = self.settle(&probe).await?;
        self.expect_effects(before, 1, "a request and its repeat").await?;
        expect_same(&first, &second)
    }

    async fn concurrent_duplicates(&self) -> Checked {
        let (probe, before) = (Probe::fresh(), (self.effects)().await);
        let replies = try_join_all((0..COPIES).map(|_| self.send(&probe))).await?;
        let last = self.succeed(&probe).await?;
        self.expect_effects(before, 1, "copies sent at once").await?;
        let mut answered = replies.iter().filter(|reply| !says_try_later(reply.status()));
        answered.try_for_each(|reply| expect_same(&last, reply))
    }

    async fn mismatch(&self) -> Checked {
        let (probe, before) = (Probe::fresh(), (self.effects)().await);
        self.succeed(&probe).await?;
        let status = self.send(&Probe { payload: 1, ..probe }).await?.status();
        if !status.is_client_error() {
            return Err(format!("another payload under a used key got {status}, not a 4xx").into());
        }
        self.expect_effects(before, 1, "two payloads under one key").await
    }

    async fn tenants(&self) -> Checked {
        let (probe, before) = (Probe::fresh(), (self.effects)().await);
        self.succeed(&probe).await?;
        self.succeed(&Probe { tenant: 1, ..probe }).await?;
        self.expect_effects(before, 2, "two tenants with the same key").await
    }

    async fn disconnect(&self, latency: Duration) -> Checked {
        for moment in 1..=HANG_UPS {
            let (probe, before) = (Probe::fresh(), (self.effects)().await);
            // Dropping an HTTP/1.1 exchange closes its connection.
            _ = timeout(latency * moment / (HANG_UPS + 1), self.send(&probe)).await;
            // Lets the first run end, so that this is not a second test of concurrent duplicates.
            sleep(latency * 2 + POLL).await;
            self.succeed(&probe).await?;
            self.expect_effects(before, 1, "a hang-up and a retry").await?;
        }
        Ok(())
    }

    async fn expect_effects(&self, before: u64, expected: i128, what: &str) -> Checked {
        let effects = i128::from((self.effects)().await) - i128::from(before);
        if effects != expected {
            return Err(format!("effects of {what}: {effects}, not {expected}").into());
        }
        Ok(())
    }

    async fn succeed(&self, probe: &Probe) -> Checked<Response<Bytes>> {
        let reply = self.settle(probe).await?;
        if !reply.status().is_success() && !reply.status().is_redirection() {
            return Err(format!("a valid request got {}", reply.status()).into());
        }
        Ok(reply)
    }

    /// Repeats the request while the endpoint says to try later.
    async fn settle(&self, probe: &Probe) -> Checked<Response<Bytes>> {
        let start = Instant::now();
        loop {
            let reply = self.send(probe).await?;
            if !says_try_later(reply.status()) || start.elapsed() > PATIENCE {
                return Ok(reply);
            }
            sleep(POLL).await;
        }
    }

    async fn send(&self, probe: &Probe) -> Checked<Response<Bytes>> {
        let mut request = (self.request)(probe.clone())?;
        *request.uri_mut() = uri_at(self.address, request.uri())?;
        let exchange = async {
            let (head, body) = self.client.request(request).await?.into_parts();
            Checked::Ok(Response::from_parts(head, body.collect().await?.to_bytes()))
        };
        let result = timeout(PATIENCE, exchange).await;
        let result = result.map_err(|_| format!("no reply came within {PATIENCE:?}"))?;
        result.map_err(|error| format!("the exchange with {} broke: {error}", self.address).into())
    }
}

fn says_try_later(status: StatusCode) -> bool {
    matches!(status.as_u16(), 409 | 425 | 429 | 503)
}

fn expect_same(first: &Response<Bytes>, other: &Response<Bytes>) -> Checked {
    let differs = |name: &_| first.headers().get(name) != other.headers().get(name);
    let problem = if first.status() != other.status() {
        format!("{}, not {}", other.status(), first.status())
    } else if first.body() != other.body() {
        "a different body".to_owned()
    } else if let Some(name) = [header::CONTENT_TYPE, header::LOCATION].into_iter().find(differs) {
        format!("a different `{name}`")
    } else {
        return Ok(());
    };
    Err(format!("a duplicate got {problem}").into())
}
