//! One HTTP/2 connection, and the count of its streams.
//!
//! It uses `h2` directly. hyper's client queues a request while the server's streams are all taken,
//! and sends it even if it was cancelled meanwhile. It also hides whose error a GOAWAY is.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use bytes::Bytes;
use h2::{
    Ping, PingPong,
    client::{Builder, SendRequest},
};
use hyper_util::rt::TokioIo;
use tokio::time::{Instant, sleep, timeout};
use tower_steady::BoxError;
use tower_steady_internal::lock;

use super::connect::Socket;
use crate::buffers::{BUFFER, CONNECTION_WINDOW, STREAM_WINDOW};

/// nginx turns away the requests after a connection's thousandth.
const MAX_REQUESTS: u32 = 990;
/// By default, gRPC's own servers close a connection that pings more often than every 5 minutes.
pub(super) const GRPC_PINGS: Duration = Duration::from_secs(310);
/// How long an unused connection is kept. Load balancers allow a minute. A server that allows less
/// sends GOAWAY first, which loses no request.
pub(super) const IDLE_TIMEOUT: Duration = Duration::from_secs(50);

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Limits {
    /// The silence after which a busy connection is pinged.
    pub(super) ping_after: Duration,
    /// How long the server may leave everything unanswered.
    pub(super) silence: Duration,
    pub(super) idle: Duration,
}

/// An HTTP/2 connection. Dropping it closes the connection once its streams have ended.
pub(super) struct Connection {
    sender: SendRequest<Bytes>,
    pub(super) limits: Limits,
    state: Arc<Mutex<ConnectionState>>,
}

struct ConnectionState {
    open: usize,
    started: u32,
    /// When a stream last ended.
    idle_since: Instant,
    heard_at: Instant,
    /// When the first request was sent since the server was last heard from.
    unanswered_since: Option<Instant>,
    /// Whether a request was given up with nothing heard from the server since it was sent.
    looks_dead: bool,
}

impl ConnectionState {
    fn hear(&mut self) {
        (self.heard_at, self.unanswered_since) = (Instant::now(), None);
    }
}

impl Connection {
    /// Returns once the server has said how many streams it allows.
    pub(super) async fn open(socket: Socket, limits: Limits) -> Result<Self, BoxError> {
        let mut builder = Builder::new();
        builder
            .initial_max_send_streams(0)
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_header_list_size(BUFFER as u32)
            .enable_push(false);
        let (sender, mut driver) = builder.handshake(TokioIo::new(socket)).await?;
        poll_fn(|cx| match Pin::new(&mut driver).poll(cx) {
            Poll::Pending if sender.current_max_send_streams() > 0 => Poll::Ready(Ok(())),
            polled => Poll::Ready(ready!(polled).and(Err(h2::Reason::REFUSED_STREAM.into()))),
        })
        .await?;

        let now = Instant::now();
        let state = ConnectionState {
            open: 0,
            started: 0,
            idle_since: now,
            heard_at: now,
            unanswered_since: None,
            looks_dead: false,
        };
        let state = Arc::new(Mutex::new(state));
        let pings = ping_until_lost(driver.ping_pong().expect("taken once"), state.clone(), limits);
        tokio::spawn(async {
            tokio::select! { _ = driver => {}, () = pings => {} }
        });
        Ok(Self { sender, limits, state })
    }

    /// Whether it can take further requests: its server has not closed it, is not about to, and
    /// has not fallen silent.
    pub(super) fn is_usable(&mut self, now: Instant) -> bool {
        let readiness = self.sender.poll_ready(&mut Context::from_waker(Waker::noop()));
        let state = lock(&self.state);
        matches!(readiness, Poll::Ready(Ok(())))
            && state.started < MAX_REQUESTS
            && (state.open > 0 || now - state.idle_since < self.limits.idle)
            && !state.looks_dead
            && state.unanswered_since.is_none_or(|since| now - since < self.limits.silence)
    }

    pub(super) fn has_room(&self) -> bool {
        let allowed = self.sender.current_max_send_streams();
        lock(&self.state).open < allowed
    }

    /// Takes one of its streams.
    pub(super) fn reserve(&self) -> (SendRequest<Bytes>, StreamSlot) {
        let (mut state, now) = (lock(&self.state), Instant::now());
        state.open += 1;
        state.started += 1;
        state.unanswered_since.get_or_insert(now);
        drop(state);
        (self.sender.clone(), StreamSlot { state: self.state.clone(), taken_at: now })
    }
}

/// Counts as one open stream until it is dropped.
pub(super) struct StreamSlot {
    state: Arc<Mutex<ConnectionState>>,
    taken_at: Instant,
}

impl StreamSlot {
    /// Notes that something came from the server.
    pub(super) fn hear(&self) {
        lock(&self.state).hear();
    }
}

impl Drop for StreamSlot {
    fn drop(&mut self) {
        let mut state = lock(&self.state);
        state.open -= 1;
        state.idle_since = Instant::now();
        state.looks_dead |= state.heard_at < self.taken_at;
    }
}

/// Returns when a ping goes unanswered, or when the pool and every stream have long dropped the
/// connection.
async fn ping_until_lost(mut pings: PingPong, state: Arc<Mutex<ConnectionState>>, limits: Limits) {
    loop {
        let is_unused = Arc::strong_count(&state) == 1;
        let wait = limits.ping_after.saturating_sub(lock(&state).heard_at.elapsed());
        sleep(if is_unused || wait.is_zero() { limits.silence } else { wait }).await;
        let is_due = |state: &ConnectionState| {
            state.open > 0 && state.heard_at.elapsed() >= limits.ping_after
        };
        if is_unused {
            return;
        } else if is_due(&lock(&state)) {
            let Ok(Ok(_)) = timeout(limits.silence, pings.ping(Ping::opaque())).await else {
                return;
            };
            lock(&state).hear();
        }
    }
}
