//! The HTTP/1.1 connections that the gateway keeps to a dependency.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::future::join_all;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream},
    sync::{Barrier, mpsc},
    time::{sleep, timeout},
};

use crate::{support::*, wire::*};

/// Answers one request that has no body, unless the connection has closed.
async fn answer(stream: &mut TcpStream, text: &str) -> bool {
    let reply = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{text}", text.len());
    !read_head(stream).await.is_empty() && stream.write_all(reply.as_bytes()).await.is_ok()
}

fn to(address: &str) -> String {
    table("api", "/", format!("http://{address}"), "")
}

#[tokio::test]
async fn a_connection_is_used_again_after_a_small_response_or_a_large_one() {
    for size in [2, 1 << 20] {
        let opened = Arc::new(AtomicUsize::new(0));
        let count = opened.clone();
        let address = listen(move |mut stream| {
            count.fetch_add(1, SeqCst);
            async move { while answer(&mut stream, &"x".repeat(size)).await {} }
        });
        let gateway = Gateway::start(&to(&address.await)).await;
        for _ in 0..20 {
            assert_eq!(gateway.call("GET", "/").await.body().len(), size);
        }
        // A caller can have the last byte just before the connection is back in the pool.
        assert!(opened.load(SeqCst) < 10, "{size}: {opened:?}");
    }
}

#[tokio::test]
async fn a_connection_that_the_dependency_closed_is_closed_in_turn_and_fails_no_write() {
    let (report, mut closed) = mpsc::unbounded_channel();
    let address = listen(move |mut stream| {
        let report = report.clone();
        async move {
            answer(&mut stream, "ok").await;
            stream.shutdown().await.unwrap();
            report.send(stream.read(&mut [0]).await.unwrap())
        }
    });
    let gateway = Gateway::start(&to(&address.await)).await;
    for _ in 0..2 {
        assert_eq!(verdict(&gateway.call("POST", "/").await), (200, "", ""));
        assert_eq!(timeout(PATIENCE, closed.recv()).await.unwrap(), Some(0));
    }
}

#[tokio::test]
async fn a_write_on_a_dead_connection_is_unknown_and_the_older_connections_are_not_tried() {
    const DEAD: usize = 5;
    let (all_open, mut opened) = (Arc::new(Barrier::new(DEAD)), 0);
    let address = listen(move |mut stream| {
        opened += 1;
        let all_open = (opened <= DEAD).then(|| all_open.clone());
        async move {
            if let Some(all_open) = &all_open {
                all_open.wait().await;
            }
            while answer(&mut stream, "ok").await && all_open.is_none() {}
            read_head(&mut stream).await
        }
    });
    let gateway = Gateway::start(&to(&address.await)).await;
    join_all((0..DEAD).map(|_| gateway.call("GET", "/"))).await;
    assert_eq!(verdict(&gateway.call("POST", "/").await), (502, "unknown", "false"));
    assert_eq!(verdict(&gateway.call("POST", "/").await), (200, "", ""));
}

#[tokio::test]
async fn a_reload_that_changes_the_address_leaves_the_old_connections() {
    let serve =
        |text| listen(move |mut stream| async move { while answer(&mut stream, text).await {} });
    let mut gateway = Gateway::start(&to(&serve("old").await)).await;
    assert_eq!(gateway.call("GET", "/").await.body(), "old");
    gateway.reload(&format!("{ADDRESSES}{}", to(&serve("new").await))).await;
    assert_eq!(gateway.call("GET", "/").await.body(), "new");
}

#[tokio::test]
async fn requests_that_cannot_connect_take_turns_on_the_connection_that_is_open() {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let listener = socket.listen(1).unwrap();
    let address = listener.local_addr().unwrap();
    let gateway = Gateway::start(&(to(&address.to_string()) + "deadline = '4s'")).await;
    let serve_one = async {
        let mut stream = listener.accept().await.unwrap().0;
        while answer(&mut stream, "ok").await {
            sleep(Duration::from_millis(50)).await;
        }
    };
    let call = async {
        gateway.call("GET", "/").await;
        // Once its backlog is full, the listener ignores new connections.
        let mut backlog = Vec::new();
        while let Ok(stream) =
            timeout(Duration::from_millis(500), TcpStream::connect(address)).await
        {
            backlog.push(stream.unwrap());
        }
        join_all((0..4).map(|_| gateway.call("POST", "/"))).await
    };
    let responses = tokio::select! { responses = call => responses, () = serve_one => Vec::new() };
    assert_eq!(Vec::from_iter(responses.iter().map(verdict)), [(200, "", ""); 4]);
}
