use std::{
    fmt, io,
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use futures_util::future::BoxFuture;
use http::{Request, Response};
use http_body::Body;
use hyper::body::Incoming;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
    service::TowerToHyperService,
};
use tokio::{
    net::{TcpSocket, TcpStream},
    task::JoinSet,
};
use tower::{BoxError, Service};

/// Serves `service` over HTTP/1.1 and HTTP/2 on a free loopback port, until the [`Server`] is
/// dropped. An error from the service breaks the exchange.
///
/// ```
/// # use axum::{Router, routing::get};
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let server = tower_steady_test::serve(Router::new().route("/health", get("ok")));
/// assert_eq!(server.url("/health"), format!("http://{}/health", server.address()));
/// assert!(tokio::net::TcpStream::connect(server.address()).await.is_ok());
/// # }
/// ```
///
/// # Panics
///
/// Outside a tokio runtime, or if no loopback port can be bound.
pub fn serve<S, B>(service: S) -> Server
where
    S: Service<Request<Incoming>, Response = Response<B>> + Clone + Send + 'static,
    S::Error: Into<BoxError>,
    S::Future: Send,
    B: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
{
    // Spares the service a `Sync` bound.
    let service = Mutex::new(TowerToHyperService::new(service));
    let handle = move |stream: TcpStream| -> BoxFuture<'static, ()> {
        let service = service.lock().unwrap_or_else(PoisonError::into_inner).clone();
        Box::pin(async move {
            _ = stream.set_nodelay(true);
            let builder = auto::Builder::new(TokioExecutor::new());
            _ = builder.serve_connection(TokioIo::new(stream), service).await;
        })
    };
    let socket = bind((Ipv4Addr::LOCALHOST, 0).into()).expect("no loopback port can be bound");
    let mut server = Server {
        address: socket.local_addr().expect("a bound socket has an address"),
        handle: Arc::new(handle),
        connections: Arc::default(),
        acceptor: JoinSet::new(),
        _reserved: socket,
    };
    server.come_up();
    server
}

/// A service on a loopback port, made by [`serve`]. Dropping it closes every connection.
#[must_use = "the server stops when this is dropped"]
pub struct Server {
    address: SocketAddr,
    handle: Arc<dyn Fn(TcpStream) -> BoxFuture<'static, ()> + Send + Sync>,
    connections: Arc<AtomicUsize>,
    acceptor: JoinSet<()>,
    /// Never listens; it keeps others off the port while the server is down.
    _reserved: TcpSocket,
}

impl Server {
    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The URL of `path`, which is empty or starts with `/`.
    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    /// How many connections it has accepted.
    pub fn connections(&self) -> usize {
        self.connections.load(Relaxed)
    }

    /// Closes every connection, and refuses new ones until [`come_up`](Self::come_up).
    pub async fn go_down(&mut self) {
        self.acceptor.shutdown().await;
    }

    /// Accepts connections again, on the same port.
    ///
    /// # Panics
    ///
    /// If the port cannot be listened on.
    pub fn come_up(&mut self) {
        if !self.acceptor.is_empty() {
            return;
        }
        let listener = bind(self.address).and_then(|socket| socket.listen(4096));
        let listener = listener.expect("the server's port cannot be listened on");
        let (handle, connections) = (self.handle.clone(), self.connections.clone());
        self.acceptor.spawn(async move {
            let mut open = JoinSet::new();
            loop {
                if let Ok((stream, _)) = listener.accept().await {
                    connections.fetch_add(1, Relaxed);
                    open.spawn(handle(stream));
                }
                while open.try_join_next().is_some() {}
            }
        });
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("address", &self.address).finish_non_exhaustive()
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    // The BSDs want this too before two sockets may share an address.
    #[cfg(any(target_vendor = "apple", target_os = "freebsd"))]
    socket.set_reuseport(true)?;
    socket.bind(address)?;
    Ok(socket)
}
