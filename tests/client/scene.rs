//! A client, a faulty hop and a server that counts its effects, on real sockets.

use std::sync::{Arc, Mutex};

use axum::{Router, routing::any};
use bytes::Bytes;
use http::{Request, Response, StatusCode, request::Builder};
use tower::{ServiceExt, service_fn};
use tower_steady::{
    Error, Policy, Scope,
    dedupe::{Dedupe, MemoryStore},
    http::Body,
    server::DedupeLayer,
};
use tower_steady_test::{Fault, Proxy};

use crate::{
    adapters::{Client, Via},
    support::{ended, usual_body},
};

pub(crate) struct Scene {
    pub(crate) proxy: Proxy,
    /// Where requests go: the proxy, unless a test puts something in front of it.
    pub(crate) origin: String,
    client: Client,
    applied: Arc<Mutex<Vec<Bytes>>>,
}

impl Via {
    /// The server applies each request that has no key, and each key once.
    pub(crate) fn scene(
        self,
        policy: Policy,
        faults: impl IntoIterator<Item = Fault, IntoIter: Send + 'static>,
    ) -> Scene {
        let applied = Arc::<Mutex<Vec<_>>>::default();
        let ledger = applied.clone();
        let unkeyed = Router::new().fallback(any(async move |body: axum::body::Body| {
            let Ok(body) = axum::body::to_bytes(body, usize::MAX).await else {
                return (StatusCode::BAD_REQUEST, "cut");
            };
            ledger.lock().unwrap().push(body);
            (StatusCode::CREATED, "done")
        }));
        let dedupe = Dedupe::leased(MemoryStore::new());
        let keyed = unkeyed.clone().layer(DedupeLayer::new(
            dedupe,
            "requests",
            Scope::from_fn(|_| Some("one")),
        ));
        let server = service_fn(move |request: Request<_>| {
            let has_key = request.headers().contains_key("idempotency-key");
            if has_key { &keyed } else { &unkeyed }.clone().oneshot(request)
        });
        let proxy = Proxy::to_service(server, faults);
        Scene { origin: proxy.url(""), proxy, client: self.client(policy), applied }
    }

    /// [`Scene::story`] of one call in a new scene.
    pub(crate) async fn story(
        self,
        policy: Policy,
        head: Builder,
        faults: impl IntoIterator<Item = Fault, IntoIter: Send + 'static>,
    ) -> String {
        self.scene(policy, faults).story(head).await
    }
}

impl Scene {
    pub(crate) async fn send(&self, head: Builder, body: Body) -> Result<Response<Body>, Error> {
        let url = format!("{}{}", self.origin, head.uri_ref().unwrap());
        self.client.clone().oneshot(head.uri(url).body(body).unwrap()).await
    }

    pub(crate) async fn call(&self, head: Builder) -> Result<Response<Body>, Error> {
        let body = usual_body(&head);
        self.send(head, body).await
    }

    /// Makes a call, and tells how it [`ended`] and how many effects the server has counted.
    pub(crate) async fn story(&self, head: Builder) -> String {
        self.tell(&self.call(head).await)
    }

    pub(crate) fn tell(&self, result: &Result<Response<Body>, Error>) -> String {
        format!("{}, applied {}", ended(result), self.applied().len())
    }

    /// The body of each request that took effect.
    pub(crate) fn applied(&self) -> Vec<Bytes> {
        self.applied.lock().unwrap().clone()
    }

    /// The body of each request that reached the hop.
    pub(crate) fn bodies(&self) -> Vec<Bytes> {
        self.proxy.seen().into_iter().map(|seen| seen.request.into_body()).collect()
    }

    /// For each request that reached the hop, its lines of one header, joined by `|`.
    pub(crate) fn sent(&self, name: &str) -> Vec<String> {
        let lines = |request: Request<_>| {
            let lines = request.headers().get_all(name).iter();
            lines.map(|line| String::from_utf8_lossy(line.as_bytes())).collect::<Vec<_>>().join("|")
        };
        self.proxy.seen().into_iter().map(|seen| lines(seen.request)).collect()
    }
}
