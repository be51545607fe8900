//! The connections to one address of a dependency, over HTTP/1.1 and HTTP/2.
//!
//! A request is given only to a connection that can send it at once, so one that is cancelled
//! while it waits never leaves. If no connection has room, another is opened. A connection leaves
//! the pool in one way: its `is_usable` says no, to a request or to the sweep.

mod connect;
mod http1;
mod http2;
mod idle;
mod login;
mod stream;

use std::{
    io,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use h2::client::SendRequest;
use http::{
    Request, Response, StatusCode, Uri, Version,
    header::{EXPECT, UPGRADE},
    uri::Scheme,
};
use http_body_util::Either::{self, Left, Right};
use hyper::body::Incoming;
use hyper_util::client::legacy::connect::Connection as _;
use tokio::{
    task::coop::unconstrained,
    time::{Instant, sleep},
};
use tower_steady::{BoxError, await_continue, http::Body};
use tower_steady_internal::lock;

pub(crate) use self::{connect::Connector, login::Login};
use self::{
    connect::{AlpnOffer, ConnectError, not_sent},
    idle::Idle,
};
use crate::tls;

/// How long a handshake or an HTTP/2 connection may be silent, unless `keep_alive` is set.
const KEEP_ALIVE: Duration = Duration::from_secs(10);
/// How soon a connection is closed once it is of no more use.
const SWEEP_EVERY: Duration = Duration::from_secs(1);

pub(crate) type PooledBody = Either<Incoming, stream::Download>;
type Reserved = (SendRequest<Bytes>, http2::StreamSlot);

#[derive(Clone, PartialEq)]
pub(crate) struct PoolSettings {
    pub(crate) tls: tls::Client,
    /// For requests other than gRPC. If unset, TLS negotiates it and plain text has HTTP/1.1.
    pub(crate) http2: Option<bool>,
    pub(crate) keep_alive: Option<Duration>,
    pub(crate) idle_timeout: Option<Duration>,
}

pub(crate) struct Pool {
    /// The scheme, host and port that the settings name.
    pub(crate) origin: Uri,
    /// The same, with the address that the host was found at.
    pub(crate) address: Uri,
    connector: Arc<Connector>,
    settings: Arc<PoolSettings>,
    http1: Idle,
    http2: Mutex<Vec<http2::Connection>>,
    /// Held while an HTTP/2 connection opens, so that many requests share the one connection. It
    /// holds the last failure to connect.
    opening: Arc<tokio::sync::Mutex<Option<(Instant, ConnectError)>>>,
    /// Whether TLS offered both versions, and the server chose HTTP/1.1.
    chose_http1: AtomicBool,
}

impl Pool {
    pub(crate) fn new(
        origin: Uri,
        address: Uri,
        connector: Arc<Connector>,
        settings: Arc<PoolSettings>,
    ) -> Arc<Self> {
        let (http2, opening, chose_http1) = Default::default();
        let http1 = Idle::new();
        let pool = Arc::new(Self {
            origin,
            address,
            connector,
            settings,
            http1,
            http2,
            opening,
            chose_http1,
        });
        tokio::spawn(sweep(Arc::downgrade(&pool)));
        pool
    }

    /// An error says "not sent" only if the request was never written, or a GOAWAY left it out.
    pub(crate) async fn send(
        self: &Arc<Self>,
        request: Request<Body>,
    ) -> Result<Response<PooledBody>, BoxError> {
        let offer = self.offer(&request);
        if offer != AlpnOffer::Http1 {
            let limits = self.http2_limits(request.version() == Version::HTTP_2);
            if let Some(reserved) = Box::pin(self.reserve(offer, limits)).await.map_err(not_sent)? {
                return Ok(Box::pin(stream::send(reserved, &self.origin, request))
                    .await?
                    .map(Right));
            }
        }
        Ok(self.send_http1(await_continue(request)).await?.map(Left))
    }

    /// Only a gRPC request comes as HTTP/2. An upgrade, a "100 Continue" and a login need HTTP/1.1.
    fn offer(&self, request: &Request<Body>) -> AlpnOffer {
        let has = |name| request.headers().contains_key(name);
        let may_negotiate = || {
            self.origin.scheme() == Some(&Scheme::HTTPS)
                && !self.chose_http1.load(Relaxed)
                && !(has(UPGRADE) || has(EXPECT) || Login::is_in(request.headers()))
        };
        match self.settings.http2 {
            _ if request.version() == Version::HTTP_2 => AlpnOffer::Http2,
            Some(true) if !has(UPGRADE) => AlpnOffer::Http2,
            None if may_negotiate() => AlpnOffer::Both,
            _ => AlpnOffer::Http1,
        }
    }

    fn http2_limits(&self, is_grpc: bool) -> http2::Limits {
        let PoolSettings { keep_alive, idle_timeout, .. } = *self.settings;
        http2::Limits {
            ping_after: keep_alive.unwrap_or(if is_grpc { http2::GRPC_PINGS } else { KEEP_ALIVE }),
            silence: keep_alive.unwrap_or(KEEP_ALIVE),
            idle: idle_timeout.unwrap_or(http2::IDLE_TIMEOUT),
        }
    }

    /// Finds a free HTTP/2 stream, or opens a connection. `None` if the server chooses HTTP/1.1.
    async fn reserve(
        self: &Arc<Self>,
        offer: AlpnOffer,
        limits: http2::Limits,
    ) -> Result<Option<Reserved>, BoxError> {
        let asked_at = Instant::now();
        if let Some(reserved) = self.reserve_open(limits) {
            return Ok(Some(reserved));
        }
        let mut last_failure = self.opening.clone().lock_owned().await;
        if let Some(reserved) = self.reserve_open(limits) {
            return Ok(Some(reserved));
        } else if offer == AlpnOffer::Both && self.chose_http1.load(Relaxed) {
            return Ok(None);
        } else if let Some((_, error)) = last_failure.as_ref().filter(|(at, _)| *at > asked_at) {
            return Err(error.clone().into());
        }
        // In a task, since others wait for the connection even if this request is cancelled.
        let pool = self.clone();
        let opened = tokio::spawn(async move {
            let opened = pool.connector.limit(limits.silence, pool.open_http2(offer, limits)).await;
            *last_failure = opened.as_ref().err().map(|error| (Instant::now(), error.clone()));
            opened.map(|is_http2| (is_http2, last_failure))
        });
        // The lock is kept until this request has its stream, so that the requests waiting for the
        // lock cannot take them all.
        let (is_http2, _lock) = opened.await??;
        let closed =
            || io::Error::new(io::ErrorKind::ConnectionAborted, "a new connection took no request");
        Ok(is_http2.then(|| self.reserve_open(limits).ok_or_else(closed)).transpose()?)
    }

    fn reserve_open(&self, limits: http2::Limits) -> Option<Reserved> {
        let (mut connections, now) = (lock(&self.http2), Instant::now());
        connections.retain_mut(|connection| connection.is_usable(now));
        connections
            .iter()
            .find(|it| it.limits == limits && it.has_room())
            .map(http2::Connection::reserve)
    }

    /// Adds a connection to the pool, and returns whether it is HTTP/2.
    async fn open_http2(&self, offer: AlpnOffer, limits: http2::Limits) -> Result<bool, BoxError> {
        let socket =
            self.connector.connect(self.origin.clone(), self.address.clone(), offer).await?;
        if offer == AlpnOffer::Both && !socket.connected().is_negotiated_h2() {
            self.chose_http1.store(true, Relaxed);
            self.http1.put(http1::Connection::open(socket, self.settings.idle_timeout).await?);
            return Ok(false);
        }
        let connection = http2::Connection::open(socket, limits).await?;
        lock(&self.http2).push(connection);
        Ok(true)
    }

    async fn send_http1(
        self: &Arc<Self>,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, BoxError> {
        http1::use_origin_form(&mut request);
        let login = Login::is_in(request.headers())
            .then(|| request.extensions_mut().remove().unwrap_or_default());
        loop {
            let mut found = login.as_ref().and_then(|login: &Login| login.take(&self.address));
            if found.is_none() {
                found = self.http1.take_in_turn().await;
            }
            let mut connection = match found {
                Some(connection) => connection,
                None => Box::pin(self.open_http1_or_take_freed()).await.map_err(not_sent)?,
            };
            let mut error = match connection.send(request).await {
                Ok(response) => {
                    self.release(connection, login, response.status());
                    return Ok(response);
                }
                Err(error) => error,
            };
            match error.take_message() {
                Some(unsent) if connection.was_used => request = unsent,
                Some(_) => return Err(not_sent(error.into_error())),
                None => {
                    // If this connection died in the pool, those that have been silent for longer
                    // may be dead too. If the cause was another, retiring them costs only new
                    // connections.
                    if connection.was_used && !error.error().is_user() {
                        self.http1.retain(|other| other.heard_at > connection.heard_at);
                    }
                    return Err(error.into_error().into());
                }
            }
        }
    }

    /// Opens a connection, or takes one that becomes idle first, since a dependency may be slow to
    /// accept and quick to answer.
    async fn open_http1_or_take_freed(self: &Arc<Self>) -> Result<http1::Connection, ConnectError> {
        let pool = self.clone();
        let mut opening = Box::pin(async move {
            let open = async {
                let socket = pool.connector.connect(
                    pool.origin.clone(),
                    pool.address.clone(),
                    AlpnOffer::Http1,
                );
                Ok(http1::Connection::open(socket.await?, pool.settings.idle_timeout).await?)
            };
            pool.connector.limit(KEEP_ALIVE, open).await
        });
        let freed = tokio::select! {
            biased;
            opened = &mut opening => return opened,
            freed = self.http1.take_freed() => freed,
        };
        // The new connection is still finished and pooled. Otherwise a pool whose connections are
        // slow to open would never grow.
        let pool = self.clone();
        tokio::spawn(async move { opening.await.map(|spare| pool.http1.put(spare)) });
        Ok(freed)
    }

    /// Keeps the connection for another request. A task finishes any body that is still flowing.
    fn release(
        self: &Arc<Self>,
        mut connection: http1::Connection,
        login: Option<Login>,
        status: StatusCode,
    ) {
        let keep = move |pool: &Self, connection| match login {
            None => pool.http1.put(connection),
            Some(login) if status == StatusCode::UNAUTHORIZED => {
                login.keep(pool.address.clone(), connection)
            }
            Some(_) => {}
        };
        if connection.is_done() {
            return keep(self, connection);
        }
        let pool = Arc::downgrade(self);
        tokio::spawn(async move {
            connection.finish().await;
            if let Some(pool) = pool.upgrade() {
                keep(&pool, connection);
            }
        });
    }
}

async fn sweep(pool: Weak<Pool>) {
    loop {
        sleep(SWEEP_EVERY).await;
        let (Some(pool), now) = (pool.upgrade(), Instant::now()) else { return };
        // Exempt from tokio's cooperative budget, under which only the first hundred or so
        // connections would be checked.
        unconstrained(async { pool.http1.retain(|connection| connection.is_usable(now)) }).await;
        lock(&pool.http2).retain_mut(|connection| connection.is_usable(now));
    }
}
