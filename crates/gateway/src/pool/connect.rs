//! Opening a connection to one address of a dependency.

use std::{
    error::Error as StdError,
    fmt, io, iter,
    sync::{Arc, Mutex},
    time::Duration,
};

use http::Uri;
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::{client::legacy::connect::HttpConnector, rt::TokioIo};
use rustls::ClientConfig;
use tokio::{
    net::TcpStream,
    time::{Instant, timeout},
};
use tower::ServiceExt;
use tower_steady::{BoxError, Error, Outcome, Report};
use tower_steady_internal::lock;

use crate::tls;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const LOG_EVERY: Duration = Duration::from_secs(10);

pub(super) type Socket = MaybeHttpsStream<TokioIo<TcpStream>>;

/// The versions of HTTP that TLS offers.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum AlpnOffer {
    Http1,
    Http2,
    Both,
}

/// What all the pools of one dependency connect with.
pub(crate) struct Connector {
    dependency: String,
    /// In the order of [`AlpnOffer`].
    tls: [Arc<ClientConfig>; 3],
    last_logged: Mutex<Option<Instant>>,
}

impl Connector {
    pub(crate) fn new(dependency: &str, tls: &tls::Client) -> Self {
        let offers = [&["http/1.1"][..], &["h2"], &["h2", "http/1.1"]];
        let tls = offers.map(|protocols| Arc::new(tls.config(protocols)));
        Self { dependency: dependency.into(), tls, last_logged: Mutex::default() }
    }

    /// Connects to `address`, and has TLS check the host of `origin`.
    pub(super) async fn connect(
        &self,
        origin: Uri,
        address: Uri,
        offer: AlpnOffer,
    ) -> Result<Socket, BoxError> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        tcp.set_keepalive(Some(Duration::from_secs(60)));
        let tcp = tcp.map_request(move |_: Uri| address.clone());
        HttpsConnector::from((tcp, self.tls[offer as usize].clone())).oneshot(origin).await
    }

    /// Gives the connection and its handshakes `limit`, and logs a failure. A caller's 502 does not
    /// say why, so this is where a bad certificate or address shows.
    pub(super) async fn limit<T>(
        &self,
        limit: Duration,
        opening: impl Future<Output = Result<T, BoxError>>,
    ) -> Result<T, ConnectError> {
        let late =
            |_| Err(io::Error::new(io::ErrorKind::TimedOut, "the handshake got no answer").into());
        let opened = timeout(limit, opening).await.unwrap_or_else(late);
        opened.inspect_err(|error| self.log(&**error)).map_err(|error| ConnectError(error.into()))
    }

    #[cold]
    fn log(&self, error: &(dyn StdError + 'static)) {
        let (mut last, now) = (lock(&self.last_logged), Instant::now());
        if last.is_none_or(|last| now - last >= LOG_EVERY) {
            *last = Some(now);
            drop(last);
            let cause = iter::successors(Some(error), |&cause| cause.source()).last();
            let cause = cause.map(ToString::to_string);
            tracing::warn!(dependency = self.dependency, cause, "cannot connect");
        }
    }
}

/// Why no connection was made. Every request that waited for it gets a clone.
#[derive(Clone, Debug)]
pub(super) struct ConnectError(Arc<dyn StdError + Send + Sync>);

impl fmt::Display for ConnectError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("cannot connect")
    }
}

impl StdError for ConnectError {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&*self.0)
    }
}

/// Marks an error as proof that the dependency will never act on the request.
#[cold]
pub(super) fn not_sent(cause: impl Into<BoxError>) -> BoxError {
    Error::new(cause).with_report(Report::new(Outcome::NotSent, 0, None)).into()
}
