//! A dependency's connections.

use std::{
    mem,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll},
    time::Duration,
};

use http::{
    Request, Response, Uri, Version,
    header::{EXPECT, HOST, UPGRADE},
    uri::Scheme,
};
use hyper::body::Incoming;
use hyper_rustls::HttpsConnector;
use hyper_util::{
    client::legacy,
    rt::{TokioExecutor, TokioTimer},
};
use tokio::time::Instant;
use tower::{Service, util::Either};
use tower_steady::{BoxError, Endpoint, PerEndpoint, await_continue, http::Body};
use tower_steady_internal::lock;

use crate::{
    connect::{ConnectLog, Connector},
    http1::Pool,
    server::{BUFFER, CONNECTION_WINDOW, STREAM_WINDOW},
    tls::{self, Roots},
};

/// How long an HTTP/2 connection may be silent, unless `keep_alive` is set.
const KEEP_ALIVE: Duration = Duration::from_secs(10);
/// By default, gRPC's own servers close a connection that pings more often than every 5 minutes.
const GRPC_PINGS: Duration = Duration::from_secs(310);

type Client = legacy::Client<HttpsConnector<Connector>, Body>;
type Sent = Result<Response<Incoming>, BoxError>;
type Sending = Pin<Box<dyn Future<Output = Sent> + Send>>;

/// One transport for a single address, or one for each endpoint.
pub(crate) type Transports = Either<Transport, PerEndpoint<Transport>>;

/// Connections outlive a reload that leaves these the same.
#[derive(Clone, PartialEq)]
pub(crate) struct TransportSettings {
    /// The dependency's one address, unless it has endpoints. A [`Pool`] takes any idle connection
    /// whatever a request's URL, so a new address must get a new one.
    pub(crate) url: Option<String>,
    pub(crate) roots: Roots,
    /// For requests other than gRPC. If unset, TLS negotiates it and plain text has HTTP/1.1.
    pub(crate) http2: Option<bool>,
    pub(crate) keep_alive: Option<Duration>,
}

impl TransportSettings {
    pub(crate) fn has_endpoints(&self) -> bool {
        self.url.is_none()
    }

    pub(crate) fn transports(&self, dependency: &str) -> Transports {
        let (settings, log) = (Arc::new(self.clone()), Arc::new(ConnectLog::new(dependency)));
        if !self.has_endpoints() {
            return Either::Left(Transport::new(settings, log, None));
        }
        Either::Right(PerEndpoint::new(move |endpoint| {
            Ok(Transport::new(settings.clone(), log.clone(), Some(endpoint.clone())))
        }))
    }

    fn connector(
        &self,
        endpoint: Option<&Endpoint>,
        protocols: &[&str],
    ) -> HttpsConnector<Connector> {
        let tcp = Connector::new(endpoint.map(Endpoint::address_uri));
        (tcp, tls::client(&self.roots, protocols)).into()
    }

    fn client(&self, endpoint: Option<&Endpoint>, protocols: &[&str], pings: Duration) -> Client {
        legacy::Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .pool_timer(TokioTimer::new())
            .http1_max_buf_size(BUFFER)
            .http2_only(protocols == ["h2"])
            .http2_initial_stream_window_size(STREAM_WINDOW)
            .http2_initial_connection_window_size(CONNECTION_WINDOW)
            .http2_keep_alive_interval(self.keep_alive.unwrap_or(pings))
            .http2_keep_alive_timeout(self.silence())
            .build(self.connector(endpoint, protocols))
    }

    fn grpc_client(&self, endpoint: Option<&Endpoint>) -> Client {
        self.client(endpoint, &["h2"], GRPC_PINGS)
    }

    fn silence(&self) -> Duration {
        self.keep_alive.unwrap_or(KEEP_ALIVE)
    }
}

#[derive(Clone)]
pub(crate) struct Transport(Arc<Clients>);

struct Clients {
    settings: Arc<TransportSettings>,
    log: Arc<ConnectLog>,
    endpoint: Option<Endpoint>,
    http1: Arc<Pool>,
    /// For requests that may go over HTTP/2.
    preferred: Client,
    grpc: Mutex<Grpc>,
}

/// gRPC's pings are too rare to find a silent connection. Instead, new calls get a new connection
/// once no call has been answered for a while. Calls under way keep the old one.
struct Grpc {
    client: Client,
    unanswered_since: Option<Instant>,
}

impl Transport {
    fn new(
        settings: Arc<TransportSettings>,
        log: Arc<ConnectLog>,
        endpoint: Option<Endpoint>,
    ) -> Self {
        let to = endpoint.as_ref();
        let preferred =
            if settings.http2 == Some(true) { &["h2"][..] } else { &["h2", "http/1.1"] };
        Self(Arc::new(Clients {
            http1: Pool::new(settings.connector(to, &["http/1.1"]), log.clone()),
            preferred: settings.client(to, preferred, KEEP_ALIVE),
            grpc: Mutex::new(Grpc { client: settings.grpc_client(to), unanswered_since: None }),
            settings,
            log,
            endpoint,
        }))
    }

    /// HTTP/2 takes the host from the URL, where the stack may have put an address. Some servers
    /// refuse a `Host` beside it, and for HTTP/1.1 the client writes one again.
    fn move_host_to_url(&self, request: &mut Request<Body>) {
        request.headers_mut().remove(HOST);
        if let Some(endpoint) = &self.0.endpoint {
            let mut parts = mem::take(request.uri_mut()).into_parts();
            parts.authority = endpoint.uri().authority().cloned();
            *request.uri_mut() = Uri::from_parts(parts).expect("only the authority has changed");
        }
    }

    fn send_grpc(&self, mut request: Request<Body>) -> Sending {
        self.move_host_to_url(&mut request);
        let Clients { settings, endpoint, grpc, .. } = &*self.0;
        let (mut grpc, now) = (lock(grpc), Instant::now());
        if now - *grpc.unanswered_since.get_or_insert(now) > settings.silence() {
            let client = settings.grpc_client(endpoint.as_ref());
            *grpc = Grpc { client, unanswered_since: Some(now) };
        }
        let (response, transport) = (self.send(&grpc.client, request), self.clone());
        Box::pin(async move {
            let result = response.await;
            lock(&transport.0.grpc).unanswered_since = None;
            result
        })
    }

    fn send(&self, client: &Client, request: Request<Body>) -> impl Future<Output = Sent> + use<> {
        let (response, log) = (client.request(request), self.0.log.clone());
        async move {
            let result = response.await;
            if let Err(error) = &result
                && error.is_connect()
            {
                log.failed(error);
            }
            Ok(result?)
        }
    }
}

impl Service<Request<Body>> for Transport {
    type Response = Response<Incoming>;
    type Error = BoxError;
    type Future = Sending;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<Body>) -> Sending {
        if request.version() == Version::HTTP_2 {
            return self.send_grpc(request);
        }
        let has = |name| request.headers().contains_key(name);
        // hyper passes on neither an upgrade nor "100 Continue" over HTTP/2.
        let may_be_http2 = match self.0.settings.http2 {
            Some(http2) => http2 && !has(UPGRADE),
            None => request.uri().scheme() == Some(&Scheme::HTTPS) && !has(UPGRADE) && !has(EXPECT),
        };
        if !may_be_http2 {
            return Box::pin(self.0.http1.clone().send(await_continue(request)));
        }
        self.move_host_to_url(&mut request);
        Box::pin(self.send(&self.0.preferred, request))
    }
}
