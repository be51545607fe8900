use std::fmt;

use http::Extensions;
use tower_steady_core::Report;
use tower_steady_http::internal::reported;
use tower_steady_internal::lock;

use super::upgrade::TunnelGuards;

/// An extension on each response of a [`ProxyLayer`](super::ProxyLayer), for the layers outside it.
/// Such a response's `request-outcome` describes the whole request, and not a child's.
///
/// ```
/// # use tower_steady_server::Proxied;
/// # let response = http::Response::new(());
/// let attempts = response.extensions().get().map(|proxied: &Proxied| proxied.report().attempts);
/// ```
#[derive(Clone)]
pub struct Proxied(pub(super) Call);

#[derive(Clone)]
pub(super) enum Call {
    Ended(Report),
    /// A gRPC status is still to come. The report will be in these extensions.
    Streaming(Extensions),
    Tunnel(Report, TunnelGuards),
}

impl Proxied {
    /// What became of the call. A gRPC call is `Unknown` until its status has been read.
    pub fn report(&self) -> Report {
        match &self.0 {
            Call::Ended(report) | Call::Tunnel(report, _) => report.clone(),
            Call::Streaming(extensions) => reported(extensions).unwrap_or(Report::UNJUDGED),
        }
    }

    /// If the response is a 101, keeps what `guard` makes until the tunnel closes. A server drops
    /// that response's body at once, so the body cannot hold a permit or a log entry.
    pub fn hold_during_tunnel<T: Send + 'static>(&self, guard: impl FnOnce() -> T) {
        if let Call::Tunnel(_, held) = &self.0
            && let Some(held) = held.upgrade()
        {
            lock(&held).push(Box::new(guard()));
        }
    }
}

impl fmt::Debug for Proxied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Proxied").field(&self.report()).finish()
    }
}
