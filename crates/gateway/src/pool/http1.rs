//! One HTTP/1.1 connection.
//!
//! It has no task. A request's own task drives it until the response's head, which for a small
//! response is the whole exchange.

use std::{
    future::poll_fn,
    mem,
    pin::{Pin, pin},
    task::{Context, Poll, Waker},
    time::Duration,
};

use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, header::HOST, uri::Scheme};
use hyper::{
    body::Incoming,
    client::conn::{
        TrySendError,
        http1::{Builder, SendRequest},
    },
};
use tokio::{task::coop::unconstrained, time::Instant};
use tower_steady::http::Body;
use tower_steady_wire::headers;

use super::connect::Socket;
use crate::buffers::BUFFER;

/// How long a connection is kept idle if its server names no time. gunicorn closes one after 2 s,
/// and uvicorn after 5 s, and neither says so.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// A connection is retired this long before its server's stated timeout, so that no request is on
/// its way when the server closes.
const MARGIN: Duration = Duration::from_secs(1);
/// The longest that a connection is kept idle, whatever its server states. Load balancers on the
/// way allow a minute.
const LONGEST_IDLE: Duration = Duration::from_secs(50);

pub(super) struct Connection {
    sender: SendRequest<Body>,
    /// Does the reading and writing. `None` once the connection is closed or upgraded.
    driver: Option<Pin<Box<dyn Future<Output = hyper::Result<()>> + Send>>>,
    /// When the connection opened, or its last response began. The server's idle time starts no
    /// sooner.
    pub(super) heard_at: Instant,
    pub(super) was_used: bool,
    /// The `pool_idle_timeout` setting.
    idle_setting: Option<Duration>,
    /// How long its server has said that it may be idle, less the margin.
    idle_allowed: Option<Duration>,
}

impl Connection {
    pub(super) async fn open(
        socket: Socket,
        idle_setting: Option<Duration>,
    ) -> hyper::Result<Self> {
        let (sender, driver) = Builder::new().max_buf_size(BUFFER).handshake(socket).await?;
        Ok(Self {
            sender,
            driver: Some(Box::pin(driver.with_upgrades())),
            heard_at: Instant::now(),
            was_used: false,
            idle_setting,
            idle_allowed: None,
        })
    }

    /// The error holds the request if none of it was written.
    pub(super) fn send(
        &mut self,
        request: Request<Body>,
    ) -> impl Future<Output = Result<Response<Incoming>, TrySendError<Request<Body>>>> {
        // This future completes only when the driver is polled, in the same task, so it needs no
        // waker. It is exempt from tokio's budget, since a forced yield would never be woken.
        let response = unconstrained(self.sender.try_send_request(request));
        async move {
            let mut response = pin!(response);
            let response = poll_fn(|cx| {
                self.drive(cx);
                response.as_mut().poll(&mut Context::from_waker(Waker::noop()))
            })
            .await?;
            (self.heard_at, self.was_used) = (Instant::now(), true);
            self.idle_allowed = idle_allowed(response.headers()).or(self.idle_allowed);
            Ok(response)
        }
    }

    fn drive(&mut self, cx: &mut Context<'_>) {
        self.driver.take_if(|driver| driver.as_mut().poll(cx).is_ready());
    }

    /// Whether the exchange is over, in both directions. This needs hyper 1.13.1: earlier releases
    /// can say "ready" in the middle of an exchange. After an early response, TLS may still hold
    /// the request's last bytes, which are sent with the next sweep or request.
    pub(super) fn is_done(&self) -> bool {
        self.sender.is_ready() || self.is_closed()
    }

    pub(super) fn is_closed(&self) -> bool {
        self.driver.is_none()
    }

    /// Drives the bodies that are still flowing to their ends.
    pub(super) async fn finish(&mut self) {
        poll_fn(|cx| {
            self.drive(cx);
            if self.is_done() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    /// Whether the connection can take a request: its server has not closed it, and is not about
    /// to.
    pub(super) fn is_usable(&mut self, now: Instant) -> bool {
        let limit = match (self.idle_setting, self.idle_allowed) {
            (Some(setting), allowed) => setting.min(allowed.unwrap_or(setting)),
            (None, allowed) => allowed.unwrap_or(IDLE_TIMEOUT).min(LONGEST_IDLE),
        };
        self.drive(&mut Context::from_waker(Waker::noop()));
        self.sender.is_ready() && now - self.heard_at < limit
    }
}

/// Reads `Keep-Alive: timeout=5, max=100`.
fn idle_allowed(response: &HeaderMap) -> Option<Duration> {
    let text = headers::text(response, const { HeaderName::from_static("keep-alive") })?;
    let mut parameters = text.split(',').filter_map(|parameter| parameter.split_once('='));
    let (_, seconds) = parameters.find(|(name, _)| name.trim().eq_ignore_ascii_case("timeout"))?;
    let timeout = headers::parse_decimal(seconds.trim().trim_matches('"'), Duration::from_secs(1))?;
    Some(timeout - MARGIN.min(timeout / 2))
}

/// Leaves only the path and query in the request's URL. The host goes into `Host`, unless there is one.
pub(super) fn use_origin_form(request: &mut Request<Body>) {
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
}
