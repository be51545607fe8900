//! A bank that honours keys, and a shop whose handler calls it.

use std::{
    collections::{HashMap, VecDeque},
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{Router, extract::State, response::IntoResponse};
use bytes::Bytes;
use futures_util::TryStreamExt;
use http::{Request, Response, StatusCode};
use tower::{Layer, service_fn, util::BoxCloneSyncService};
use tower_steady::{
    CallOptions, Error, Policy, Steady,
    dedupe::{Dedupe, Unresolved},
    http::Body,
    server::{DedupeLayer, Operation},
};

use crate::support::*;

pub(crate) type Transport = BoxCloneSyncService<Request<Body>, Response<Body>, io::Error>;

/// What the bank does with one request.
#[derive(Clone, Copy)]
pub(crate) enum Turn {
    Serve,
    /// Answers with this status, and applies nothing.
    Refuse(u16),
    LoseReply,
}

#[derive(Default)]
struct Books {
    script: VecDeque<Turn>,
    /// The request that each account's key was first used for.
    keys: HashMap<String, String>,
    /// The key, and the path and body, of each request that was applied.
    applied: Vec<(String, String)>,
}

#[derive(Clone)]
pub(crate) struct Bank {
    books: Arc<Mutex<Books>>,
    pub(crate) transport: Transport,
    pub(crate) client: Steady<Transport>,
}

impl Bank {
    pub(crate) fn new() -> Self {
        Self::with(Policy::new("bank").dedupe_window(secs(3600)))
    }

    pub(crate) fn with_one_attempt() -> Self {
        Self::with(one_attempt())
    }

    pub(crate) fn with(policy: Policy) -> Self {
        let books = Arc::<Mutex<Books>>::default();
        let shared = books.clone();
        let transport = Transport::new(service_fn(move |request| {
            std::future::ready(shared.lock().unwrap().serve(request))
        }));
        Self { books, client: policy.build().unwrap().layer(transport.clone()), transport }
    }

    pub(crate) fn script(&self, turns: impl IntoIterator<Item = Turn>) {
        self.books.lock().unwrap().script.extend(turns);
    }

    pub(crate) fn applied(&self) -> Vec<String> {
        self.books.lock().unwrap().applied.iter().map(|(_, what)| what.clone()).collect()
    }

    pub(crate) fn keys(&self) -> Vec<String> {
        self.books.lock().unwrap().applied.iter().map(|(key, _)| key.clone()).collect()
    }

    pub(crate) async fn post(&self, path: &str, body: &str) -> Result<u16, Error> {
        self.post_with(path, body, CallOptions::new()).await
    }

    pub(crate) async fn post_with(
        &self,
        path: &str,
        body: &str,
        options: CallOptions,
    ) -> Result<u16, Error> {
        let mut request = request(path, body);
        request.extensions_mut().insert(options);
        Ok(self.client.send(request).await?.status().as_u16())
    }

    /// Posts "5" with these headers.
    pub(crate) async fn post_as(
        &self,
        path: &str,
        headers: &[(&'static str, &str)],
        options: CallOptions,
    ) -> Result<u16, Error> {
        let mut request = request(path, "5");
        for (name, value) in headers {
            request.headers_mut().insert(*name, value.parse().unwrap());
        }
        request.extensions_mut().insert(options);
        Ok(self.client.send(request).await?.status().as_u16())
    }

    pub(crate) async fn charge(&self) -> u16 {
        self.post("/charges", "5").await.unwrap()
    }
}

fn one_attempt() -> Policy {
    Policy::new("bank").dedupe_window(secs(3600)).max_attempts(1)
}

/// A bank that keeps no books, and answers with the status and body that `serve` gives.
pub(crate) fn provider(
    serve: impl Fn(Request<Body>) -> (u16, String) + Clone + Send + Sync + 'static,
) -> Bank {
    let transport = Transport::new(service_fn(move |request| {
        let (status, body) = serve(request);
        std::future::ready(Ok(Response::builder().status(status).body(body.into()).unwrap()))
    }));
    let client = one_attempt().build().unwrap().layer(transport.clone());
    Bank { books: Arc::default(), transport, client }
}

pub(crate) fn step(name: Option<&'static str>) -> CallOptions {
    name.into_iter().fold(CallOptions::new(), CallOptions::step)
}

pub(crate) fn request(path: &str, body: &str) -> Request<Body> {
    Request::post(format!("http://bank.test{path}")).body(body.to_owned().into()).unwrap()
}

impl Books {
    fn serve(&mut self, request: Request<Body>) -> Result<Response<Body>, io::Error> {
        let reply = |status| Ok(Response::builder().status(status).body(Body::empty()).unwrap());
        let turn = self.script.pop_front().unwrap_or(Turn::Serve);
        if let Turn::Refuse(status) = turn {
            return Ok(Response::builder().status(status).body("refused".into()).unwrap());
        }
        let header = |name| request.headers().get(name).map(|it| it.to_str().unwrap());
        let key = header("idempotency-key").unwrap_or_default();
        let account = header("account").map(|it| format!(" for {it}")).unwrap_or_default();
        let body = request.body().to_bytes().unwrap_or_else(|| Bytes::from("a stream"));
        let asked = format!("{} {}{account}", request.uri().path(), String::from_utf8_lossy(&body));
        match self.keys.get(&format!("{key}{account}")).filter(|_| !key.is_empty()) {
            Some(first) if *first != asked => return reply(422),
            Some(_) => {}
            None => {
                self.keys.insert(format!("{key}{account}"), asked.clone());
                self.applied.push((key.into(), asked));
            }
        }
        match turn {
            Turn::LoseReply => Err(io::ErrorKind::ConnectionReset.into()),
            _ => reply(201),
        }
    }
}

/// One run of a shop's handler.
pub(crate) struct Run<C> {
    /// Counts from 1.
    pub(crate) number: usize,
    pub(crate) bank: Bank,
    pub(crate) operation: Operation<C>,
}

impl<C: Send + 'static> Run<C> {
    /// Takes the transaction, and answers 503 on the first run and 201 after it.
    pub(crate) async fn fail_once(&self) -> StatusCode {
        self.answer(if self.number == 1 { 503 } else { 201 }).await
    }

    pub(crate) async fn answer(&self, status: u16) -> StatusCode {
        _ = self.operation.transaction().await;
        StatusCode::from_u16(status).unwrap()
    }
}

pub(crate) struct Shop<C> {
    pub(crate) app: Router,
    pub(crate) layer: DedupeLayer<C>,
    pub(crate) runs: Runs,
}

impl<C: Send + 'static> Shop<C> {
    pub(crate) fn new<F: Future<Output: IntoResponse> + Send + 'static>(
        dedupe: Dedupe<C>,
        bank: &Bank,
        handler: impl Fn(Run<C>) -> F + Clone + Send + Sync + 'static,
    ) -> Self {
        let (layer, bank) = (layer(dedupe), bank.clone());
        let (app, runs) = app(layer.clone(), move |runs: State<Runs>, operation: Operation<C>| {
            handler(Run { number: runs.add(), bank, operation })
        });
        Self { app, layer, runs }
    }

    /// The reply's status, then its outcome if it gives one.
    pub(crate) async fn order(&self) -> String {
        self.order_with("k").await
    }

    pub(crate) async fn order_with(&self, key: &str) -> String {
        let reply = send(&self.app, post(key)).await;
        format!("{} {}", reply.status, reply.header("request-outcome")).trim().to_owned()
    }

    pub(crate) async fn state(&self) -> String {
        let reply = send(&self.layer.status_route(), post("k")).await;
        reply.json()["state"].as_str().unwrap().to_owned()
    }

    pub(crate) async fn unresolved(&self) -> Vec<Unresolved> {
        self.layer.unresolved().try_collect().await.unwrap()
    }
}

/// Sleeps until `holds`, for at most ten seconds.
pub(crate) async fn until(mut holds: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(secs(10), wait).await.unwrap();
}
