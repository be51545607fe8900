//! Each dependency's proxy, found by the request's path.

use std::{
    cmp::Reverse, collections::HashMap, convert::Infallible, sync::LazyLock, time::Duration,
};

use axum::{
    extract::Request,
    response::{IntoResponse, Response},
};
use http::{StatusCode, Version};
use hyper_util::{
    client::legacy::{Client, ResponseFuture, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use tower::{
    Layer, Service, ServiceExt, service_fn,
    util::{BoxCloneSyncService, Oneshot},
};
use tower_steady::{BoxError, InboundLayer, Registry, http::headers::REQUEST_OUTCOME};

use crate::config::Settings;

const MAX_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_REQUESTS: usize = 4_096;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

type Proxy = BoxCloneSyncService<Request, Response, Infallible>;
type Outbound = tower_steady::http::Body;

#[derive(Default)]
pub(crate) struct Routes {
    /// Prefixes and their proxies, longest first.
    proxies: Vec<(String, Proxy)>,
    /// By the dependency's name and limits. Each counts its requests, so it outlives a reload.
    inbound: HashMap<(String, Duration, usize), InboundLayer>,
}

impl Routes {
    /// The routes that replace these.
    pub(crate) fn reloaded(
        &self,
        settings: &Settings,
        registry: &Registry,
        bare: bool,
    ) -> Result<Self, BoxError> {
        registry.load(&settings.dependencies)?;
        let mut routes = Self::default();
        for (name, upstream) in &settings.extras {
            let max_timeout = settings.app.max_timeout.unwrap_or(MAX_TIMEOUT);
            let max_requests = upstream.max_requests.map_or(MAX_REQUESTS, Into::into);
            let limits = (name.clone(), max_timeout, max_requests);
            // Shedding keeps one stalled dependency from taking every socket.
            let new = || InboundLayer::new(max_timeout).only_when_asked().shed_above(max_requests);
            let inbound = self.inbound.get(&limits).cloned().unwrap_or_else(new);
            routes.inbound.insert(limits, inbound.clone());
            let stack = registry.stack(name).expect("it was just loaded");
            let proxy = if bare {
                let send = |request: Request| send(request.map(Outbound::new));
                boxed(upstream.proxy()?.layer(service_fn(send)))
            } else {
                boxed((inbound, upstream.proxy()?, stack).layer(service_fn(send)))
            };
            routes.proxies.push((upstream.prefix().to_owned(), proxy));
        }
        routes.proxies.sort_by_key(|(prefix, _)| Reverse(prefix.len()));
        Ok(routes)
    }

    pub(crate) fn forward(&self, request: Request) -> Oneshot<Proxy, Request> {
        let path = request.uri().path();
        let found = self.proxies.iter().find(|(prefix, _)| {
            let below = path.strip_prefix(prefix).filter(|_| path.starts_with('/'));
            below.is_some_and(|below| below.is_empty() || below.starts_with('/'))
        });
        let not_found = || Proxy::new(service_fn(async |_| Ok(not_found())));
        found.map_or_else(not_found, |(_, proxy)| proxy.clone()).oneshot(request)
    }
}

fn boxed<S>(service: S) -> Proxy
where
    S: Service<Request, Response: IntoResponse, Error = Infallible, Future: Send>,
    S: Clone + Send + Sync + 'static,
{
    Proxy::new(service.map_response(IntoResponse::into_response))
}

fn not_found() -> Response {
    let text = "No dependency's prefix matches this path.\n";
    (StatusCode::NOT_FOUND, [(REQUEST_OUTCOME, "not-sent")], text).into_response()
}

/// Sends gRPC over HTTP/2, and the rest over HTTP/1.1. Connections outlive a reload.
fn send(request: Request<Outbound>) -> ResponseFuture {
    static CLIENTS: LazyLock<[Client<HttpConnector, Outbound>; 2]> = LazyLock::new(|| {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let mut builder = Client::builder(TokioExecutor::new());
        builder.pool_timer(TokioTimer::new());
        [false, true].map(|http2| builder.http2_only(http2).build(connector.clone()))
    });
    CLIENTS[usize::from(request.version() == Version::HTTP_2)].request(request)
}
