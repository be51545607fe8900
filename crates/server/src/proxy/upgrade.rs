//! Upgrades such as WebSocket: after a 101, bytes are copied between the two connections.

use std::{
    any::Any,
    future::poll_fn,
    pin::pin,
    sync::{Arc, Mutex, Weak},
    task::Poll,
    time::Duration,
};

use http::{
    HeaderMap, HeaderValue, Request, Version,
    header::{CONNECTION, UPGRADE},
    response::Parts,
};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::{
    io::copy_bidirectional,
    time::{Instant, sleep},
};
use tower_steady_internal::later;
use tower_steady_wire::headers;

/// Values that are dropped when a tunnel closes. Only the tunnel owns them, since one may hold
/// this handle in turn.
pub(super) type TunnelGuards = Weak<Mutex<Vec<Box<dyn Any + Send>>>>;

/// A caller's offer to switch protocols.
#[derive(Debug)]
pub(super) struct Upgrade {
    caller: OnUpgrade,
    protocols: HeaderValue,
    idle_timeout: Duration,
}

impl Upgrade {
    /// Takes the request's offer. One of `h2c` is declined, since the requests that followed it
    /// would bypass every layer.
    pub(super) fn take<B>(request: &mut Request<B>, idle_timeout: Duration) -> Option<Box<Self>> {
        let fields = request.headers();
        let protocols = fields.get(UPGRADE)?.clone();
        let offered = request.version() == Version::HTTP_11
            && headers::says(fields, CONNECTION, "upgrade")
            && !headers::says(fields, UPGRADE, "h2c");
        let caller = request.extensions_mut().remove().filter(|_| offered)?;
        Some(Box::new(Self { caller, protocols, idle_timeout }))
    }

    /// Repeats the offer in a request whose hop-by-hop headers have been removed.
    pub(super) fn offer(&self, fields: &mut HeaderMap) {
        announce(fields, self.protocols.clone());
    }

    /// Starts the tunnel that a 101 agrees to, and leaves `head` fit for the caller.
    pub(super) fn accept(self, head: &mut Parts) -> Option<TunnelGuards> {
        let protocol = head.headers.get(UPGRADE)?.clone();
        let upstream: OnUpgrade = head.extensions.remove()?;
        super::strip(&mut head.headers, |_| false);
        announce(&mut head.headers, protocol);
        let until_closed = Arc::default();
        let held = Arc::downgrade(&until_closed);
        tokio::spawn(async move {
            self.tunnel(upstream).await;
            drop(until_closed);
        });
        Some(held)
    }

    async fn tunnel(self, upstream: OnUpgrade) {
        let (Ok(caller), Ok(upstream)) = (self.caller.await, upstream.await) else { return };
        let (mut caller, mut upstream) = (TokioIo::new(caller), TokioIo::new(upstream));
        let mut copy = pin!(copy_bidirectional(&mut caller, &mut upstream));
        let mut silence = pin!(sleep(self.idle_timeout));
        // Only traffic and the timer wake this task, so any other wake-up restarts the timer.
        poll_fn(|cx| {
            if copy.as_mut().poll(cx).is_ready() || silence.is_elapsed() {
                return Poll::Ready(());
            }
            silence.as_mut().reset(later(Instant::now(), self.idle_timeout));
            silence.as_mut().poll(cx)
        })
        .await;
    }
}

fn announce(fields: &mut HeaderMap, protocols: HeaderValue) {
    headers::set(fields, CONNECTION, Some(HeaderValue::from_static("upgrade")));
    headers::set(fields, UPGRADE, Some(protocols));
}
