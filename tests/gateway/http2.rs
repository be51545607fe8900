//! The HTTP/2 connections that the gateway keeps to a dependency.

use std::collections::HashSet;

use futures_util::{StreamExt, future::join_all, stream};
use itertools::Itertools;
use tokio::{io::AsyncWriteExt, net::TcpStream, sync::watch};

use crate::{servers::Server, streams::events, support::*, wire::*};

#[tokio::test]
#[ignore = "needs nginx"]
async fn a_write_goes_at_once_while_more_streams_are_open_than_nginx_allows() {
    let source = events(PATIENCE * 10);
    let nginx = Server::nginx_http2("", &source.url("")).await;
    let gateway = Gateway::start(&table("api", "/", nginx.url(), "http2 = true")).await;
    let mut open = Vec::new();
    // nginx allows 128 on a connection.
    for more in [128, 150] {
        let get =
            |_| gateway.client.request(gateway.request("GET", "/events").body(().into()).unwrap());
        open.extend(join_all((0..more).map(get)).await);
        assert!(open.iter().all(|response| response.as_ref().unwrap().status() == 200));
        let head = gateway.request("POST", "/").header("request-timeout-ms", 10_000);
        assert_eq!(gateway.send(head, "x").await.status(), 201);
    }
}

#[tokio::test]
async fn a_write_whose_time_runs_out_before_it_has_a_stream_never_leaves() {
    let (dependency, (resume, resumed)) = (answering("ok", []), watch::channel(false));
    let onward = dependency.address();
    let paused = listen(move |mut stream| {
        let mut resumed = resumed.clone();
        async move {
            _ = resumed.wait_for(|&resumed| resumed).await;
            let mut onward = TcpStream::connect(onward).await.unwrap();
            _ = tokio::io::copy_bidirectional(&mut stream, &mut onward).await;
            stream.shutdown().await
        }
    });
    let url = format!("http://{}", paused.await);
    let gateway = Gateway::start(&table("api", "/", url, "http2 = true\nkeep_alive = '1m'")).await;
    let head = gateway.request("POST", "/late").header("request-timeout-ms", 300);
    assert_eq!(gateway.send(head, "x").await.status(), 504);
    resume.send_replace(true);
    assert_eq!(gateway.call("POST", "/next").await.body(), "ok");
    let paths =
        Vec::from_iter(dependency.seen().iter().map(|it| it.request.uri().path().to_owned()));
    assert_eq!((paths, dependency.connections()), (vec!["/next".to_owned()], 1));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs nginx"]
async fn no_keyed_write_fails_while_nginx_retires_busy_connections() {
    let count = if std::env::var_os("STEADY_LONG_WAITS").is_some() { 6_000 } else { 1_200 };
    // The gateway retires a connection ahead of nginx's default, but not of a lower limit.
    for settings in ["", "keepalive_requests 200;"] {
        let nginx = Server::nginx_http2(settings, "http://127.0.0.1:1").await;
        let more = dedupe("sqlite://r.db") + "http2 = true";
        let gateway = &Gateway::start(&format!(
            "access_log = false\n{}",
            table("api", "/", nginx.url(), &more)
        ))
        .await;
        let post = async |order: usize| {
            let order = order.to_string();
            gateway.post("/", &order, &[("authorization", "a"), ("order", &order)]).await
        };
        let responses: Vec<_> =
            stream::iter(0..count).map(post).buffer_unordered(32).collect().await;
        assert_eq!(
            responses.iter().map(verdict).counts(),
            [((201, "", ""), count)].into(),
            "{settings}"
        );
        assert!(HashSet::<_>::from_iter(responses.iter().map(|it| it.body())).len() > 1);
        assert!(nginx.effects().iter().map(|(order, _)| order).all_unique());
    }
}
