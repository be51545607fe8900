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

use crate::{servers::Server, support::*, wire::*};

/// Answers one request that has no body, unless the connection has closed.
async fn answer(stream: &mut TcpStream, text: &str) -> bool {
    let reply = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{text}", text.len());
    !read_head(stream).await.is_empty() && stream.write_all(reply.as_bytes()).await.is_ok()
}

fn to(address: &str) -> String {
    table("api", "/", format!("http://{address}"), "pool_idle_timeout = '1h'")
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
    let (all_asked, mut opened) = (Arc::new(Barrier::new(DEAD)), 0);
    let address = listen(move |mut stream| {
        opened += 1;
        let all_asked = (opened <= DEAD).then(|| all_asked.clone());
        async move {
            let Some(all_asked) = all_asked else {
                while answer(&mut stream, "ok").await {}
                return;
            };
            // No connection is freed before each has a request, so none of them stays unused.
            read_head(&mut stream).await;
            all_asked.wait().await;
            stream.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.unwrap();
            read_head(&mut stream).await;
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

/// Whether a request after each of these pauses goes on the connection before it.
async fn reuses(server: &Server, settings: &str, pauses: &[u64]) -> Vec<bool> {
    let gateway = Gateway::start(&table("api", "/", server.url(), settings)).await;
    let mut ports = vec![gateway.call("POST", "/port").await.into_body()];
    for &pause in pauses {
        sleep(Duration::from_millis(pause)).await;
        ports.push(gateway.call("POST", "/port").await.into_body());
    }
    ports.windows(2).map(|pair| pair[0] == pair[1]).collect()
}

#[tokio::test]
#[ignore = "needs Node and gunicorn"]
async fn a_connection_is_retired_before_its_server_closes_it() {
    let (node, gunicorn) = tokio::join!(Server::node(5_000), Server::gunicorn());
    let reused = tokio::join!(
        // Node says that it allows 5 s. gunicorn allows 2 s, and says nothing.
        reuses(&node, "", &[1_100, 4_100]),
        reuses(&node, "pool_idle_timeout = '1h'", &[4_100]),
        reuses(&node, "pool_idle_timeout = '200ms'", &[300]),
        reuses(&gunicorn, "", &[1_100]),
    );
    assert_eq!(reused, (vec![true, false], vec![false], vec![false], vec![false]));
}

/// Logs a connection in as NTLM does: a challenge, and then an answer on the same connection.
async fn serve_logins(mut stream: TcpStream) {
    let (mut is_challenged, mut user) = (false, None);
    loop {
        let head = read_head(&mut stream).await;
        let login = head.lines().find_map(|line| line.strip_prefix("authorization: "));
        match login.and_then(|login| login.split_once(' ')) {
            Some(("NTLM", "hello")) => is_challenged = true,
            Some((scheme, name)) if is_challenged || scheme != "NTLM" => {
                user = Some(name.to_owned())
            }
            _ => {}
        }
        let (status, page) = user.as_ref().map_or((401, ""), |user| (200, user));
        let reply = format!("HTTP/1.1 {status} \r\ncontent-length: {}\r\n\r\n{page}", page.len());
        if head.is_empty() || stream.write_all(reply.as_bytes()).await.is_err() {
            return;
        }
    }
}

#[tokio::test]
async fn a_login_that_belongs_to_a_connection_works_and_is_never_shared() {
    let url = format!("http://{}", listen(serve_logins).await);
    let gateway = Gateway::start(&table("api", "/", url, "")).await;
    let mut caller = send_raw(&gateway.address, "").await;
    for (login, status) in
        [("NTLM hello", "401"), ("NTLM a", "200"), ("", "401"), ("negotiate a", "200"), ("", "401")]
    {
        let request = format!("GET / HTTP/1.1\r\nHost: a\r\nAuthorization: {login}\r\n\r\n");
        caller.write_all(request.as_bytes()).await.unwrap();
        assert!(read_head(&mut caller).await.contains(&format!("HTTP/1.1 {status}")), "{login}");
        assert_eq!(gateway.call("GET", "/").await.status(), 401, "after {login}");
    }
}
