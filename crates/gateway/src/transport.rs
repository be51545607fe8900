//! A dependency's connections.

use std::{
    error::Error,
    iter,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
    time::Duration,
};

use http::{
    Request, Response, Version,
    header::{EXPECT, HOST, UPGRADE},
    uri::Scheme,
};
use hyper::body::Incoming;
use hyper_rustls::HttpsConnector;
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use tokio::time::Instant;
use tower::Service;
use tower_steady::{await_continue, http::Body};
use tower_steady_core::layer::lock;

use crate::{
    server::{BUFFER, CONNECTION_WINDOW, STREAM_WINDOW},
    tls::{self, Roots},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long an HTTP/2 connection may be silent, unless `keep_alive` is set.
const KEEP_ALIVE: Duration = Duration::from_secs(10);
/// By default, gRPC's own servers close a connection that pings more often than every 5 minutes.
const GRPC_PINGS: Duration = Duration::from_secs(310);

const LOG_EVERY: Duration = Duration::from_secs(10);

type Client = legacy::Client<HttpsConnector<HttpConnector>, Body>;

/// Connections outlive a reload that leaves these the same.
#[derive(Clone, PartialEq)]
pub(crate) struct TransportSettings {
    pub(crate) roots: Roots,
    /// For requests other than gRPC. If unset, TLS negotiates it and plain text has HTTP/1.1.
    pub(crate) http2: Option<bool>,
    pub(crate) keep_alive: Option<Duration>,
}

impl TransportSettings {
    fn client(&self, protocols: &[&str], pings: Duration) -> Client {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        tcp.set_keepalive(Some(Duration::from_secs(60)));
        legacy::Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .pool_timer(TokioTimer::new())
            .http1_max_buf_size(BUFFER)
            .http2_only(protocols == ["h2"])
            .http2_initial_stream_window_size(STREAM_WINDOW)
            .http2_initial_connection_window_size(CONNECTION_WINDOW)
            .http2_keep_alive_interval(self.keep_alive.unwrap_or(pings))
            .http2_keep_alive_timeout(self.silence())
            .build((tcp, tls::client(&self.roots, protocols)).into())
    }

    fn grpc_client(&self) -> Client {
        self.client(&["h2"], GRPC_PINGS)
    }

    fn silence(&self) -> Duration {
        self.keep_alive.unwrap_or(KEEP_ALIVE)
    }
}

#[derive(Clone)]
pub(crate) struct Transport(Arc<Clients>);

struct Clients {
    name: String,
    settings: TransportSettings,
    http1: Client,
    /// For requests that may go over HTTP/2.
    preferred: Client,
    grpc: Mutex<Grpc>,
    /// When a failure to connect was last logged.
    logged: Mutex<Option<Instant>>,
}

/// gRPC's pings are too rare to find a silent connection. Instead, new calls get a new connection
/// once no call has been answered for a while. Calls under way keep the old one.
struct Grpc {
    client: Client,
    unanswered_since: Option<Instant>,
}

impl Transport {
    pub(crate) fn new(name: &str, settings: &TransportSettings) -> Self {
        let preferred =
            if settings.http2 == Some(true) { &["h2"][..] } else { &["h2", "http/1.1"] };
        Self(Arc::new(Clients {
            name: name.into(),
            logged: Mutex::default(),
            settings: settings.clone(),
            http1: settings.client(&["http/1.1"], KEEP_ALIVE),
            preferred: settings.client(preferred, KEEP_ALIVE),
            grpc: Mutex::new(Grpc { client: settings.grpc_client(), unanswered_since: None }),
        }))
    }

    pub(crate) fn settings(&self) -> &TransportSettings {
        &self.0.settings
    }

    /// A caller's 502 does not say why, so this is where a bad certificate or address shows.
    #[cold]
    fn log_connect_error(&self, error: &legacy::Error) {
        let (mut logged, now) = (lock(&self.0.logged), Instant::now());
        if logged.is_none_or(|logged| now - logged >= LOG_EVERY) {
            *logged = Some(now);
            drop(logged);
            let cause = iter::successors(error.source(), |&cause| cause.source()).last();
            tracing::warn!(dependency = self.0.name, cause = cause.map(display), "cannot connect");
        }
    }

    fn send_grpc(&self, request: Request<Body>) -> Sending {
        let (mut grpc, now) = (lock(&self.0.grpc), Instant::now());
        if now - *grpc.unanswered_since.get_or_insert(now) > self.settings().silence() {
            *grpc = Grpc { client: self.settings().grpc_client(), unanswered_since: Some(now) };
        }
        Sending { response: grpc.client.request(request), transport: self.clone(), grpc: true }
    }
}

impl Service<Request<Body>> for Transport {
    type Response = Response<Incoming>;
    type Error = legacy::Error;
    type Future = Sending;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), legacy::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<Body>) -> Sending {
        if request.version() == Version::HTTP_2 {
            return self.send_grpc(request);
        }
        let has = |name| request.headers().contains_key(name);
        // hyper passes on neither an upgrade nor "100 Continue" over HTTP/2.
        let may_be_http2 = match self.settings().http2 {
            Some(http2) => http2 && !has(UPGRADE),
            None => request.uri().scheme() == Some(&Scheme::HTTPS) && !has(UPGRADE) && !has(EXPECT),
        };
        let client = if may_be_http2 {
            // Some HTTP/2 servers refuse it. For HTTP/1.1, the client writes it again.
            request.headers_mut().remove(HOST);
            &self.0.preferred
        } else {
            request = await_continue(request);
            &self.0.http1
        };
        Sending { response: client.request(request), transport: self.clone(), grpc: false }
    }
}

pub(crate) struct Sending {
    response: legacy::ResponseFuture,
    transport: Transport,
    grpc: bool,
}

impl Future for Sending {
    type Output = Result<Response<Incoming>, legacy::Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let result = ready!(Pin::new(&mut self.response).poll(cx));
        if self.grpc {
            lock(&self.transport.0.grpc).unanswered_since = None;
        }
        if let Err(error) = &result
            && error.is_connect()
        {
            self.transport.log_connect_error(error);
        }
        Poll::Ready(result)
    }
}
