//! A pool of HTTP/1.1 connections to one address.
//!
//! Unlike hyper-util's client, it has no task for each connection. A request's own task drives its
//! connection until the response's head, which for a small response is the whole exchange.

use std::{
    future::poll_fn,
    mem,
    pin::{Pin, pin},
    sync::{Arc, Mutex, Weak},
    task::{Context, Poll, Waker},
    time::Duration,
};

use http::{
    HeaderValue, Request, Response, Uri,
    header::HOST,
    uri::{Parts, Scheme},
};
use hyper::{
    body::Incoming,
    client::conn::http1::{Builder, SendRequest},
};
use hyper_rustls::HttpsConnector;
use tokio::{
    sync::{Notify, Semaphore},
    task::{coop::unconstrained, yield_now},
    time::{Instant, sleep, timeout},
};
use tower::ServiceExt;
use tower_steady::{BoxError, Error, Outcome, Report, http::Body};
use tower_steady_internal::lock;
use tower_steady_wire::headers;

use crate::{
    connect::{ConnectLog, Connector},
    server::BUFFER,
};

const IDLE_TIMEOUT: Duration = Duration::from_secs(90);
/// How soon an idle connection is closed after the dependency has closed its end.
const SWEEP_EVERY: Duration = Duration::from_secs(1);
/// How many waiting requests go on between two looks at the dependency's responses.
const TURNS: usize = 64;

pub(crate) struct Pool {
    connector: HttpsConnector<Connector>,
    log: Arc<ConnectLog>,
    /// Longest idle first.
    idle: Mutex<Vec<(Instant, Connection)>>,
    turns: Semaphore,
    /// Tells one request that is connecting of each connection that becomes idle.
    freed: Notify,
}

struct Connection {
    sender: SendRequest<Body>,
    /// Does the reading and writing. `None` once the connection is closed or upgraded.
    driver: Option<Pin<Box<dyn Future<Output = hyper::Result<()>> + Send>>>,
}

impl Pool {
    pub(crate) fn new(connector: HttpsConnector<Connector>, log: Arc<ConnectLog>) -> Arc<Self> {
        let pool = Arc::new(Self {
            connector,
            log,
            idle: Mutex::default(),
            turns: Semaphore::new(TURNS),
            freed: Notify::new(),
        });
        tokio::spawn(sweep(Arc::downgrade(&pool)));
        pool
    }

    /// An error says "not sent" only if no connection was made, or hyper handed the request back.
    pub(crate) async fn send(
        self: Arc<Self>,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, BoxError> {
        let url = use_origin_form(&mut request);
        loop {
            let (idle_since, mut connection) = match self.take_idle_in_turn().await {
                Some((since, connection)) => (Some(since), connection),
                None => Box::pin(self.connect_or_take_freed(&url)).await.map_err(not_sent)?,
            };
            // Only the driver completes this, so it needs no waker. It must then never yield.
            let mut response = pin!(unconstrained(connection.sender.try_send_request(request)));
            let result = poll_fn(|cx| {
                connection.drive(cx);
                response.as_mut().poll(&mut Context::from_waker(Waker::noop()))
            });
            let mut error = match result.await {
                Ok(response) => {
                    self.release(connection);
                    return Ok(response);
                }
                Err(error) => error,
            };
            match (error.take_message(), idle_since) {
                (Some(unsent), Some(_)) => request = unsent,
                (Some(_), None) => return Err(not_sent(error.into_error().into())),
                (None, _) => {
                    // If it died in the pool, so may those that have been there longer. The stack
                    // excuses a retry that meets such a connection only on hyper-util's client, so
                    // they are closed. If the cause was another, that costs only new connections.
                    if !error.error().is_user() {
                        lock(&self.idle).retain(|(since, _)| Some(*since) > idle_since);
                    }
                    return Err(error.into_error().into());
                }
            }
        }
    }

    /// A busy gateway has responses waiting, each of which frees a connection. So a request that
    /// finds none lets those be read first, and the pool grows only if the dependency is the slow
    /// one. Nothing here waits for the network.
    async fn take_idle_in_turn(&self) -> Option<(Instant, Connection)> {
        if self.turns.available_permits() > 0
            && let Some(idle) = self.take_idle()
        {
            return Some(idle);
        }
        let _turn = self.turns.acquire().await;
        yield_now().await;
        self.take_idle()
    }

    fn take_idle(&self) -> Option<(Instant, Connection)> {
        loop {
            let (since, mut connection) = lock(&self.idle).pop()?;
            if connection.is_open() {
                return Some((since, connection));
            }
        }
    }

    /// Returns whichever comes first, since a dependency may be slow to accept and quick to answer.
    async fn connect_or_take_freed(
        self: &Arc<Self>,
        url: &Parts,
    ) -> Result<(Option<Instant>, Connection), BoxError> {
        let mut origin = Parts::default();
        (origin.scheme, origin.authority) = (url.scheme.clone(), url.authority.clone());
        origin.path_and_query = Uri::default().into_parts().path_and_query;
        let mut connecting = Box::pin(self.clone().connect(Uri::from_parts(origin)?));
        let (since, connection) = tokio::select! {
            biased;
            made = &mut connecting => return Ok((None, made?)),
            freed = self.take_freed() => freed,
        };
        // Otherwise a pool whose connections are slow to open would never grow.
        let pool = self.clone();
        tokio::spawn(async move {
            if let Ok(Ok(spare)) = timeout(IDLE_TIMEOUT, connecting).await {
                pool.keep(spare);
            }
        });
        Ok((Some(since), connection))
    }

    async fn take_freed(&self) -> (Instant, Connection) {
        loop {
            let mut freed = pin!(self.freed.notified());
            freed.as_mut().enable();
            if let Some(idle) = self.take_idle() {
                return idle;
            }
            freed.await;
        }
    }

    async fn connect(self: Arc<Self>, origin: Uri) -> Result<Connection, BoxError> {
        let stream = self.connector.clone().oneshot(origin).await;
        let stream = stream.inspect_err(|error| self.log.failed(&**error))?;
        let (sender, driver) = Builder::new().max_buf_size(BUFFER).handshake(stream).await?;
        Ok(Connection { sender, driver: Some(Box::pin(driver.with_upgrades())) })
    }

    /// Keeps the connection for another request. A task finishes any body that is still flowing.
    fn release(self: Arc<Self>, mut connection: Connection) {
        if connection.is_done() {
            return self.keep(connection);
        }
        let pool = Arc::downgrade(&self);
        tokio::spawn(async move {
            poll_fn(|cx| {
                connection.drive(cx);
                if connection.is_done() { Poll::Ready(()) } else { Poll::Pending }
            })
            .await;
            if let Some(pool) = pool.upgrade() {
                pool.keep(connection);
            }
        });
    }

    fn keep(&self, connection: Connection) {
        if connection.driver.is_some() {
            let idle = (Instant::now(), connection);
            lock(&self.idle).push(idle);
            self.freed.notify_one();
        }
    }
}

impl Connection {
    fn drive(&mut self, cx: &mut Context<'_>) {
        self.driver.take_if(|driver| driver.as_mut().poll(cx).is_ready());
    }

    /// Whether its exchange is over, both ways. This needs hyper 1.13.1: earlier releases can say
    /// "ready" in the middle of one. After an early response, TLS may still hold the request's last
    /// bytes, which go with the next sweep or request.
    fn is_done(&self) -> bool {
        self.sender.is_ready() || self.driver.is_none()
    }

    /// Notices whether the dependency closed it while it was idle.
    fn is_open(&mut self) -> bool {
        self.drive(&mut Context::from_waker(Waker::noop()));
        self.sender.is_ready()
    }
}

async fn sweep(pool: Weak<Pool>) {
    loop {
        sleep(SWEEP_EVERY).await;
        let (Some(pool), now) = (pool.upgrade(), Instant::now()) else { return };
        let is_kept =
            |(since, it): &mut (_, Connection)| now - *since < IDLE_TIMEOUT && it.is_open();
        // Under tokio's budget, only the first hundred or so would be read.
        unconstrained(async { lock(&pool.idle).retain_mut(is_kept) }).await;
    }
}

#[cold]
fn not_sent(cause: BoxError) -> BoxError {
    Error::new(cause).with_report(Report::new(Outcome::NotSent, 0, None)).into()
}

/// Leaves only the path and query in the request's URL, and returns the rest. The host goes into
/// `Host`, unless there is one.
fn use_origin_form(request: &mut Request<Body>) -> Parts {
    let mut url = mem::take(request.uri_mut()).into_parts();
    if let Some(path) = url.path_and_query.take() {
        *request.uri_mut() = path.into();
    }
    if !headers::has(request.headers(), &HOST) {
        let usual_port = if url.scheme == Some(Scheme::HTTPS) { ":443" } else { ":80" };
        let host = url.authority.as_ref().map_or("", |authority| authority.as_str());
        let host = HeaderValue::from_str(host.strip_suffix(usual_port).unwrap_or(host));
        headers::set(request.headers_mut(), HOST, host.ok());
    }
    url
}
