//! Dependencies and callers that the test kit lacks: TLS, WebSocket and raw bytes.

use axum::{Router, body::Body, extract::Request, routing::any};
use futures_util::{SinkExt, StreamExt};
use http::{HeaderMap, Response};
use http_body_util::BodyExt;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto::Builder,
    service::TowerToHyperService,
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    time::timeout,
};
use tokio_rustls::TlsAcceptor;
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{Message, handshake::derive_accept_key, protocol::Role},
};

use crate::support::PATIENCE;

pub(crate) trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

/// Gives each connection to `serve`, and returns the address.
pub(crate) async fn listen<F: Future<Output: Send> + Send + 'static>(
    mut serve: impl FnMut(TcpStream) -> F + Send + 'static,
) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(async move {
        loop {
            tokio::spawn(serve(listener.accept().await.unwrap().0));
        }
    });
    address
}

/// Echoes WebSocket messages at `/ws` and gRPC ones at `/echo.Echo/Chat`. Any other path says how
/// the request came.
pub(crate) async fn echo_server(tls: Option<TlsAcceptor>) -> String {
    listen(move |stream| serve_echoes(stream, tls.clone())).await
}

pub(crate) async fn serve_echoes(stream: TcpStream, tls: Option<TlsAcceptor>) -> Option<()> {
    let stream: Box<dyn Stream> = match tls {
        Some(tls) => Box::new(tls.accept(stream).await.ok()?),
        None => Box::new(stream),
    };
    let describe = async |request: Request| {
        let has_host = request.headers().contains_key("host");
        format!(
            "{:?} {:?} host: {has_host}",
            request.version(),
            request.headers()["x-forwarded-proto"]
        )
    };
    let routes = Router::new().route("/ws", any(websocket)).route("/echo.Echo/Chat", any(grpc));
    let service = TowerToHyperService::new(routes.fallback(describe));
    let builder = Builder::new(TokioExecutor::new());
    builder.serve_connection_with_upgrades(TokioIo::new(stream), service).await.ok()
}

async fn websocket(request: Request) -> Response<Body> {
    let accept = derive_accept_key(request.headers()["sec-websocket-key"].as_bytes());
    assert_eq!(request.headers()["upgrade"], "websocket");
    tokio::spawn(async move {
        let stream = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
        let (sink, source) =
            WebSocketStream::from_raw_socket(stream, Role::Server, None).await.split();
        _ = source.forward(sink).await;
    });
    let head = Response::builder().status(101).header("sec-websocket-accept", accept);
    head.header("connection", "upgrade").header("upgrade", "websocket").body(().into()).unwrap()
}

async fn grpc(request: Request) -> Response<Body> {
    let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
    let body = request.into_body().with_trailers(async { Some(Ok(trailers)) });
    Response::builder().header("content-type", "application/grpc").body(Body::new(body)).unwrap()
}

/// Opens a WebSocket over `stream`, and checks that a small and a large message come back.
pub(crate) async fn open_websocket<S: Stream>(stream: S) -> WebSocketStream<S> {
    let (mut socket, _) = tokio_tungstenite::client_async("ws://shop/ws", stream).await.unwrap();
    for message in [Message::text("one"), Message::binary(vec![7; 100_000])] {
        socket.send(message.clone()).await.unwrap();
        assert_eq!(socket.next().await.unwrap().unwrap(), message);
    }
    socket
}

pub(crate) async fn send_raw(address: &str, text: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address).await.unwrap();
    stream.write_all(text.as_bytes()).await.unwrap();
    stream
}

/// Reads up to and including `end`, or until the connection closes.
pub(crate) async fn read_until(stream: &mut (impl AsyncRead + Unpin), end: &str) -> String {
    let mut bytes = Vec::new();
    while !bytes.ends_with(end.as_bytes())
        && let Ok(byte) = timeout(PATIENCE, stream.read_u8()).await.unwrap()
    {
        bytes.push(byte);
    }
    String::from_utf8_lossy(&bytes).into()
}

pub(crate) async fn read_head(stream: &mut (impl AsyncRead + Unpin)) -> String {
    read_until(stream, "\r\n\r\n").await
}
