//! An HTTP and gRPC backend that fails in the way that a request's path names.

use std::{convert::Infallible, future::pending, net::SocketAddr, sync::Arc, time::Duration};

use axum::{
    Router,
    body::Body,
    extract::Request,
    response::{IntoResponse, Redirect, Response},
};
use http::{Method, StatusCode};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Notify,
    time::sleep,
};
use tonic_prost::ProstCodec;
use tower::{ServiceExt, service_fn};
use tower_steady::{
    InboundLayer, Scope,
    dedupe::{Dedupe, MemoryStore},
    server::{DedupeLayer, KeyRule},
};
use tower_steady_wire::headers::is_grpc;

use crate::effects::Effects;

/// Longer than any timeout that a test sets for `/slow`.
pub(crate) const SLOW: Duration = Duration::from_secs(3);

/// Applies each POST without reading its body, and only then goes wrong.
pub(crate) fn handler(effects: &Effects) -> Router {
    let effects = effects.clone();
    Router::new().fallback(async move |request: Request| {
        let path = request.uri().path();
        if request.method() != Method::POST {
            return "a page".into_response();
        }
        let failure = path.split(['/', '.']).nth(1).unwrap();
        match failure {
            "moved" => return (StatusCode::FOUND, [("location", "/page")]).into_response(),
            "refuses" => return StatusCode::FORBIDDEN.into_response(),
            _ => effects.apply(path),
        }
        match failure {
            "slow" => sleep(SLOW).await,
            "panics" => std::panic::resume_unwind(Box::new(())),
            "unavailable" => return StatusCode::SERVICE_UNAVAILABLE.into_response(),
            "see-other" => return Redirect::to("/page").into_response(),
            _ => {}
        }
        if is_grpc(request.headers()) {
            return unary(request, |_| ()).await;
        }
        "a reply that is long enough to be worth compressing".into_response()
    })
}

/// Answers as a generated tonic service does, calling `work` once the message has arrived.
pub(crate) async fn unary(request: Request, work: impl Fn(&str)) -> Response {
    let path = request.uri().path().to_owned();
    let method = service_fn(|_: tonic::Request<String>| {
        work(&path);
        std::future::ready(Ok(tonic::Response::new(String::from("done"))))
    });
    tonic::server::Grpc::new(ProstCodec::default()).unary(method, request).await.map(Body::new)
}

/// Our two server layers, which run each key once and let unkeyed requests through.
pub(crate) fn with_our_layers(routes: Router) -> Router {
    let dedupe =
        DedupeLayer::new(Dedupe::leased(MemoryStore::new()), "writes", Scope::single_tenant());
    routes
        .layer(dedupe.keys(|_| KeyRule::Optional))
        .layer(InboundLayer::new(Duration::from_secs(60)))
}

/// Gives each connection to a new loopback port to `serve`.
pub(crate) async fn listen<F: Future<Output = ()> + Send + 'static>(
    serve: impl Fn(TcpStream) -> F + Send + 'static,
) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        loop {
            let (stream, _) = listener.accept().await.unwrap();
            stream.set_nodelay(true).unwrap();
            tokio::spawn(serve(stream));
        }
    });
    address
}

/// Serves HTTP/1.1 and HTTP/2. The run that applies a write to `/dies` loses its connection.
pub(crate) async fn serve(routes: Router, effects: &Effects) -> SocketAddr {
    let effects = effects.clone();
    listen(move |stream| {
        let (routes, effects, died) = (routes.clone(), effects.clone(), Arc::new(Notify::new()));
        let die = died.clone();
        let service = hyper::service::service_fn(move |request: http::Request<_>| {
            let (routes, effects, die) = (routes.clone(), effects.clone(), die.clone());
            async move {
                let path = request.uri().path();
                let dies = path.starts_with("/dies") && effects.count(path) == 0;
                let response = routes.oneshot(request).await?;
                if dies {
                    die.notify_one();
                    pending::<()>().await;
                }
                Ok::<_, Infallible>(response)
            }
        });
        async move {
            let builder = auto::Builder::new(TokioExecutor::new());
            tokio::select! {
                _ = builder.serve_connection(TokioIo::new(stream), service) => {}
                () = died.notified() => {}
            }
        }
    })
    .await
}
