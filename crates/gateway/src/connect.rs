//! Opening a connection to a dependency.

use std::{
    error::Error,
    iter,
    sync::Mutex,
    task::{Context, Poll},
    time::Duration,
};

use http::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use tokio::time::Instant;
use tower::Service;
use tower_steady_internal::lock;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const LOG_EVERY: Duration = Duration::from_secs(10);

/// Connects to one endpoint's address, if it has one, whatever name the request has.
#[derive(Clone)]
pub(crate) struct Connector {
    tcp: HttpConnector,
    address: Option<Uri>,
}

impl Connector {
    pub(crate) fn new(address: Option<Uri>) -> Self {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        tcp.set_keepalive(Some(Duration::from_secs(60)));
        Self { tcp, address }
    }
}

impl Service<Uri> for Connector {
    type Response = <HttpConnector as Service<Uri>>::Response;
    type Error = <HttpConnector as Service<Uri>>::Error;
    type Future = <HttpConnector as Service<Uri>>::Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.tcp.poll_ready(cx)
    }

    fn call(&mut self, url: Uri) -> Self::Future {
        self.tcp.call(self.address.clone().unwrap_or(url))
    }
}

/// A caller's 502 does not say why, so this is where a bad certificate or address shows.
pub(crate) struct ConnectLog {
    dependency: String,
    last: Mutex<Option<Instant>>,
}

impl ConnectLog {
    pub(crate) fn new(dependency: &str) -> Self {
        Self { dependency: dependency.into(), last: Mutex::default() }
    }

    #[cold]
    pub(crate) fn failed(&self, error: &(dyn Error + 'static)) {
        let (mut last, now) = (lock(&self.last), Instant::now());
        if last.is_none_or(|last| now - last >= LOG_EVERY) {
            *last = Some(now);
            drop(last);
            let cause = iter::successors(Some(error), |&cause| cause.source()).last();
            let cause = cause.map(ToString::to_string);
            tracing::warn!(dependency = self.dependency, cause, "cannot connect");
        }
    }
}
