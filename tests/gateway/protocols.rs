//! Upgrades, `Expect`, and HTTP/2 connections that fall silent.

use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use tokio::{
    io::AsyncWriteExt,
    net::TcpStream,
    time::{Instant, sleep, timeout},
};

use crate::{support::*, wire::*};

const UPLOAD: &str =
    "POST / HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: 4\r\n\r\n";

async fn in_front_of(address: String, more: &str) -> Gateway {
    Gateway::start(&table("api", "/", format!("http://{address}"), more)).await
}

#[tokio::test]
async fn a_websocket_outlives_deadlines_and_reloads_and_counts_until_it_closes() {
    let url = format!("http://{}", echo_server(None).await);
    let tables = table("api", "/", url, "deadline = '1s'\nmax_requests = 1");
    let file = format!("{ADDRESSES}caller_timeout = '1s'\n{tables}");
    let mut gateway = Gateway::from_file(&file).await;
    let mut socket = open_websocket(TcpStream::connect(&gateway.address).await.unwrap()).await;
    assert!(gateway.reload(&file).await.contains("reloaded"));
    sleep(Duration::from_secs(2)).await;
    socket.send("late".into()).await.unwrap();
    assert_eq!(socket.next().await.unwrap().unwrap(), "late".into());
    assert_eq!(gateway.call("GET", "/").await.status(), 503);
    assert_eq!(gateway.logged().await["status"], 503);

    drop(socket);
    assert_eq!(gateway.logged().await["status"], 101);
    timeout(PATIENCE, async { while gateway.call("GET", "/").await.status() != 200 {} })
        .await
        .unwrap();
}

#[tokio::test]
async fn a_tunnel_is_closed_by_silence_and_not_by_age() {
    let gateway = in_front_of(echo_server(None).await, "tunnel_timeout = '2s'").await;
    let mut socket = open_websocket(TcpStream::connect(&gateway.address).await.unwrap()).await;
    for _ in 0..15 {
        sleep(Duration::from_millis(200)).await;
        socket.send("beat".into()).await.unwrap();
        socket.next().await.unwrap().unwrap();
    }
    assert!(!matches!(timeout(PATIENCE, socket.next()).await.unwrap(), Some(Ok(_))));
}

#[tokio::test]
async fn an_offer_of_h2c_is_declined_and_a_switch_that_nobody_offered_is_a_502() {
    let switching = listen(async |mut stream| {
        assert!(!read_head(&mut stream).await.contains("upgrade"));
        let reply = "HTTP/1.1 101 \r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n";
        stream.write_all(reply.as_bytes()).await
    });
    let mut gateway = in_front_of(switching.await, "").await;
    let offer = "GET / HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n";
    let head = read_head(&mut send_raw(&gateway.address, offer).await).await;
    assert!(head.starts_with("HTTP/1.1 502"), "{head}");
    assert_eq!(gateway.logged().await["attempts"], 1);
}

#[tokio::test]
async fn the_dependency_decides_whether_an_upload_continues() {
    let ok = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";
    // It refuses, it invites the body, or it knows nothing of `Expect`.
    for (first, status) in [
        ("HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n", "413"),
        ("HTTP/1.1 100 Continue\r\n\r\n", "100"),
        ("", "100"),
    ] {
        let dependency = listen(move |mut stream| async move {
            assert!(read_head(&mut stream).await.contains("expect: 100-continue"));
            sleep(Duration::from_millis(100)).await;
            stream.write_all(first.as_bytes()).await.unwrap();
            if read_until(&mut stream, "data").await == "data" {
                stream.write_all(ok.as_bytes()).await.unwrap();
            }
        });
        let gateway = in_front_of(dependency.await, "").await;
        let mut stream = send_raw(&gateway.address, UPLOAD).await;
        assert_eq!(&read_head(&mut stream).await[9..12], status);
        if status == "100" {
            stream.write_all(b"data").await.unwrap();
            assert_eq!(&read_head(&mut stream).await[9..12], "200");
        }
    }
}

/// Its first connection opens as HTTP/2 and then never answers, as one behind a lost route does.
async fn silent_at_first() -> String {
    let mut first = true;
    listen(move |mut stream| {
        let silent = std::mem::take(&mut first);
        async move {
            if silent {
                const SETTINGS: [u8; 9] = [0, 0, 0, 4, 0, 0, 0, 0, 0];
                _ = stream.write_all(&SETTINGS).await;
                _ = tokio::io::copy(&mut stream, &mut tokio::io::sink()).await;
            }
            serve_echoes(stream, None).await
        }
    })
    .await
}

#[tokio::test]
async fn a_silent_http2_connection_is_found_by_a_ping_and_replaced() {
    let more = "http2 = true\nkeep_alive = '500ms'\ndeadline = '50s'";
    let mut gateway = in_front_of(silent_at_first().await, more).await;
    assert_eq!(gateway.call("GET", "/").await.body(), "HTTP/2.0 \"http\" host: false");
    assert!(gateway.logged().await["attempts"].as_u64() > Some(1));
}

#[tokio::test]
async fn a_silent_grpc_connection_is_replaced_under_default_settings() {
    let mut gateway = in_front_of(silent_at_first().await, "").await;
    gateway.client = client(true);
    let started = Instant::now();
    loop {
        let head = gateway.request("POST", "/echo.Echo/Chat").header("grpc-timeout", "1S");
        let response = gateway.send(head.header("content-type", "application/grpc"), "hi").await;
        if response.body() == "hi" {
            break;
        }
        assert!(started.elapsed() < PATIENCE);
    }
}
