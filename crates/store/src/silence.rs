//! Noticing a connection that has gone silent, as after a failover or a dropped NAT entry.

use std::time::Duration;

use scopeguard::{ScopeGuard, guard};
use tokio::time::Instant;

/// A call that is dropped after waiting this long suggests a silent connection. One that is dropped
/// sooner was cancelled for its caller's own reasons.
const SUSPECT_AFTER: Duration = Duration::from_millis(100);

/// A server that refuses writes gets new connections at most this often, in case its address now
/// leads to another.
pub(crate) const RECONNECT_EVERY: Duration = Duration::from_millis(500);

/// Awaits `call`, and runs `on_silence` if it is dropped after waiting in vain for an answer.
pub(crate) async fn watch<F: Future>(call: F, on_silence: impl FnOnce()) -> F::Output {
    let unanswered = guard(Instant::now(), |start| {
        if start.elapsed() >= SUSPECT_AFTER {
            on_silence();
        }
    });
    let output = call.await;
    ScopeGuard::into_inner(unanswered);
    output
}
