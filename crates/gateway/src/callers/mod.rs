//! Callers' connections.

mod exchange;

use std::{
    convert::Infallible,
    net::SocketAddr,
    pin::pin,
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use http::{HeaderValue, Request, Response, StatusCode, Version, header::CONNECTION};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto::Builder,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore, watch},
    task::{JoinHandle, coop::unconstrained},
    time::{sleep, timeout},
};
use tower_steady::{Caller, Proxied};
use tower_steady_internal::lock;

use self::exchange::{CHECKS, Exchange, Exchanges};
use crate::{
    access_log::LogEntry,
    buffers::{BUFFER, CONNECTION_WINDOW, STREAM_WINDOW},
    gateway::Gateway,
    pool::Login,
    routes::CallerBody,
};

pub(crate) fn bind(address: SocketAddr) -> Result<TcpListener, String> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(4_096)
    };
    listen().map_err(|error| format!("cannot listen on {address}: {error}"))
}

pub(crate) struct Server {
    accepting: JoinHandle<()>,
    /// Each connection holds a receiver.
    stop: watch::Sender<bool>,
}

impl Server {
    pub(crate) fn start(
        listener: TcpListener,
        max_connections: u32,
        gateway: Arc<Gateway>,
    ) -> Self {
        let (stop, stopped) = watch::channel(false);
        let slots = Arc::new(Semaphore::new(max_connections as usize));
        // Accepting is exempt from tokio's cooperative budget. Otherwise a crowd of new callers
        // would be let in a few at a time, with every busy connection served in between.
        let accepting = tokio::spawn(unconstrained(async move {
            // At the limit, callers wait in the listener's backlog.
            while let Ok(slot) = slots.clone().acquire_owned().await {
                match listener.accept().await {
                    Ok((stream, peer)) => {
                        tokio::spawn(serve(stream, peer, slot, gateway.clone(), stopped.clone()));
                    }
                    Err(error) => {
                        tracing::warn!("cannot accept a connection: {error}");
                        sleep(Duration::from_millis(100)).await;
                    }
                }
            }
        }));
        Self { accepting, stop }
    }

    /// Stops accepting, and waits for the requests and tunnels under way.
    pub(crate) async fn stop(self) {
        self.accepting.abort();
        self.stop.send_replace(true);
        self.stop.closed().await;
    }
}

/// One caller's connection. It lives until its socket closes, even after an upgrade.
struct CallerConnection {
    gateway: Arc<Gateway>,
    caller: Caller,
    exchanges: Mutex<Exchanges>,
    login: OnceLock<Login>,
    stopped: watch::Receiver<bool>,
    _slot: OwnedSemaphorePermit,
}

async fn serve(
    stream: TcpStream,
    peer: SocketAddr,
    _slot: OwnedSemaphorePermit,
    gateway: Arc<Gateway>,
    stopped: watch::Receiver<bool>,
) {
    _ = stream.set_nodelay(true);
    let routes = gateway.routes();
    let (tls, limit) = (routes.config.tls.clone(), routes.config.settings.app.caller_timeout());
    drop(routes);
    let caller = if tls.is_some() { Caller::https(peer.ip()) } else { Caller::http(peer.ip()) };
    let (exchanges, login) = Default::default();
    let connection =
        Arc::new(CallerConnection { gateway, caller, exchanges, login, stopped, _slot });
    let Some(tls) = tls else { return connection.serve(stream, limit).await };
    // Boxed, so that a plain connection's task does not have room for it.
    Box::pin(async {
        if let Ok(Ok(stream)) = timeout(limit, tls.accept(stream)).await {
            connection.serve(Box::new(stream), limit).await;
        }
    })
    .await;
}

impl CallerConnection {
    async fn serve(
        self: Arc<Self>,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        caller_timeout: Duration,
    ) {
        let mut builder = Builder::new(TokioExecutor::new());
        builder.http1().max_buf_size(BUFFER);
        builder
            .http2()
            .timer(TokioTimer::new())
            .keep_alive_interval(caller_timeout)
            .max_header_list_size(BUFFER as u32)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW);
        let service = service_fn(|request| self.clone().handle(request));
        let mut http = pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));

        // One timer covers a late head, an idle connection and a response that nobody reads.
        let mut stopped = self.stopped.clone();
        let mut stop = pin!(stopped.wait_for(|&stopped| stopped));
        let mut stopping = false;
        loop {
            tokio::select! {
                biased;
                _ = http.as_mut() => return,
                () = async { _ = stop.as_mut().await }, if !stopping => stopping = true,
                () = sleep(caller_timeout / CHECKS) => match lock(&self.exchanges).check() {
                    idle if idle <= CHECKS => continue,
                    // An idle HTTP/2 connection is sent GOAWAY before it is closed, so that a
                    // request on its way is not lost.
                    idle if idle == CHECKS + 1 => {}
                    _ => return,
                },
            }
            http.as_mut().graceful_shutdown();
        }
    }

    async fn handle(
        self: Arc<Self>,
        mut request: Request<Incoming>,
    ) -> Result<Response<Exchange>, Infallible> {
        let (route, exchange, caller_timeout) = {
            let routes = self.gateway.read_routes();
            let (route, config) = (routes.find(&request).cloned(), &routes.config);
            let entry = LogEntry::begin(
                &self.gateway.log,
                config,
                &self.caller,
                route.as_deref().ok(),
                &request,
            );
            (route, lock(&self.exchanges).begin(entry), config.settings.app.caller_timeout())
        };
        let is_http1 = request.version() < Version::HTTP_2;
        request.extensions_mut().insert(self.caller.clone());
        if Login::is_in(request.headers()) {
            request.extensions_mut().insert(self.login.get_or_init(Login::default).clone());
        }
        let mut response = match route {
            Ok(route) => {
                let response = route.forward(CallerBody::limit(request, caller_timeout)).await;
                route.metrics.count(&response);
                response
            }
            Err(unrouted) => unrouted.response(),
        };
        // While draining, tell an HTTP/1.1 caller to close after this response. Otherwise its idle
        // connection could be closed under its next request.
        if is_http1
            && self.gateway.is_stopping()
            && response.status() != StatusCode::SWITCHING_PROTOCOLS
        {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        if let Some(proxied) = response.extensions().get::<Proxied>() {
            proxied.hold_during_tunnel(|| (exchange.clone(), self));
        }
        Ok(exchange.respond(response))
    }
}
