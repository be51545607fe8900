//! Unkeyed POSTs to servers that keep shutting their HTTP/2 connections down gracefully.
//!
//! `SHUTDOWN_CALLS=200000` sets the number of calls through each client.

use std::{
    env, io,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use axum::{Router, extract::Request, middleware::map_request};
use futures_util::{StreamExt, stream};
use hyper::server::conn::http2;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    service::TowerToHyperService,
};
use tokio::{net::TcpStream, sync::Notify, task::JoinSet};
use tonic::{service::Routes, transport::Server};

use crate::{
    backend,
    callers::{Caller, Library, policy},
    effects::Effects,
};

/// Makes `calls` writes from `callers` tasks. Every other one has no body.
pub(crate) async fn load(call: &Caller, effects: &Effects, callers: usize, calls: usize) {
    let tasks = (0..callers).map(|first| {
        let (call, effects) = (call.clone(), effects.clone());
        async move {
            for (number, body) in (first..calls).step_by(callers).zip(["", "order"].iter().cycle())
            {
                let path = format!("/works.Shop/{body}{number}");
                effects.report(&path, call(path.clone(), body).await);
            }
        }
    });
    JoinSet::from_iter(tasks).join_all().await;
}

async fn hyper_connection(stream: TcpStream, routes: Router, stop: Arc<Notify>) {
    let builder = http2::Builder::new(TokioExecutor::new());
    let service = TowerToHyperService::new(routes);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        _ = &mut connection => return,
        () = stop.notified() => connection.as_mut().graceful_shutdown(),
    }
    _ = connection.await;
}

async fn tonic_server(stream: TcpStream, routes: Router, stop: Arc<Notify>) {
    let incoming = stream::iter([io::Result::Ok(stream)]).chain(stream::pending());
    let server = Server::builder().add_routes(Routes::from(routes));
    server.serve_with_incoming_shutdown(incoming, stop.notified()).await.unwrap();
}

/// Gives the share of calls that ended unknown.
async fn through_shutdowns(library: Library) -> f64 {
    let calls = env::var("SHUTDOWN_CALLS").map_or(8_000, |calls| calls.parse().unwrap());
    let (effects, shutdowns) = (Effects::default(), Arc::new(AtomicUsize::new(0)));
    let (applied, stops) = (effects.clone(), shutdowns.clone());
    let routes = match library {
        Library::Tonic => Router::new().fallback(async move |request| {
            backend::unary(request, |path| applied.apply(path)).await
        }),
        _ => backend::handler(&effects),
    };
    let connections = AtomicUsize::new(0);
    let address = backend::listen(move |stream| {
        let limit = 5 + connections.fetch_add(1, Relaxed) * 17 % 56;
        let (served, stop) = (Arc::new(AtomicUsize::new(0)), Arc::new(Notify::new()));
        let (signal, stops) = (stop.clone(), stops.clone());
        let routes = routes.clone().layer(map_request(move |request: Request| {
            if served.fetch_add(1, Relaxed) == limit {
                stops.fetch_add(1, Relaxed);
                signal.notify_one();
            }
            async { request }
        }));
        async move {
            match library {
                Library::Tonic => tonic_server(stream, routes, stop).await,
                _ => hyper_connection(stream, routes, stop).await,
            }
        }
    });
    load(&library.caller(policy(false), address.await, true), &effects, 24, calls).await;

    let (outcomes, shutdowns) = (effects.assert_truthful(), shutdowns.load(Relaxed));
    println!("{library:?}: {calls} calls, {shutdowns} shutdowns, {outcomes:?}");
    assert!(shutdowns >= calls / 100 && outcomes["succeeded"] >= calls * 8 / 10);
    outcomes.get("unknown").map_or(0.0, |&unknown| unknown as f64 / calls as f64)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn no_write_through_hyper_runs_twice_and_few_are_unknown() {
    assert!(through_shutdowns(Library::Hyper).await < 0.015);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn no_write_through_reqwest_runs_twice() {
    through_shutdowns(Library::Reqwest).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn no_write_through_tonic_runs_twice_and_few_are_unknown() {
    assert!(through_shutdowns(Library::Tonic).await < 0.015);
}
