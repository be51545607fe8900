//! Odd but legal requests and responses, through the gateway, nginx and HAProxy.

use std::{convert::Infallible, fs, process::Stdio};

use axum::body::Body;
use futures_util::stream;
use http::Request;
use itertools::Itertools;
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream},
    process::{Child, Command},
    time::{sleep, timeout},
};
use tower_steady_tests::ms;

use crate::{support::*, wire::*};

/// Each case's name and request. One that starts with `h2` goes over HTTP/2, with what follows its
/// path as a body of unknown length. The others get `Host` and `Connection: close` at the `~`.
const CASES: &[(&str, &str)] = &[
    ("plain", "GET /?a=1 HTTP/1.1\r\n~"),
    ("unclean path", "GET //a/../%2f;b?q=%zz|&q HTTP/1.1\r\n~"),
    ("absolute form", "GET http://other:81/a HTTP/1.1\r\n~"),
    ("asterisk form", "OPTIONS * HTTP/1.1\r\n~"),
    ("HTTP/1.0 with no host", "GET / HTTP/1.0\r\n\r\n"),
    ("no host", "GET / HTTP/1.1\r\nConnection: close\r\n\r\n"),
    ("two hosts", "GET / HTTP/1.1\r\nHost: other\r\n~"),
    ("half-close", "GET /slow HTTP/1.1\r\n~"),
    ("empty line first", "\r\nGET / HTTP/1.1\r\n~"),
    ("unknown method", "PURGE / HTTP/1.1\r\n~"),
    ("repeated and empty fields", "GET / HTTP/1.1\r\nX-A: 1\r\nX-A:  2 \r\nX-B:\r\nX-C: é\r\n~"),
    ("underscore", "GET / HTTP/1.1\r\nX_A: 1\r\n~"),
    ("field named by Connection", "GET / HTTP/1.1\r\nConnection: x-a\r\nX-A: 1\r\n~"),
    ("GET with a length", "GET / HTTP/1.1\r\nContent-Length: 002\r\n~hi"),
    ("GET in chunks", "GET / HTTP/1.1\r\nTransfer-Encoding: Chunked\r\n~2;a=b\r\nhi\r\n0\r\n\r\n"),
    ("POST with no body", "POST / HTTP/1.1\r\n~"),
    ("PUT with no body", "PUT / HTTP/1.1\r\n~"),
    (
        "trailer",
        "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\nTrailer: x-t\r\n~2\r\nhi\r\n0\r\nx-t: 1\r\n\r\n",
    ),
    (
        "unannounced trailer",
        "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n~2\r\nhi\r\n0\r\nx-t: 1\r\n\r\n",
    ),
    ("reply with an unannounced trailer", "GET /trailer HTTP/1.1\r\nTE: trailers\r\n~"),
    ("gzip coding", "POST / HTTP/1.1\r\nTransfer-Encoding: gzip, chunked\r\n~2\r\nhi\r\n0\r\n\r\n"),
    ("HEAD", "HEAD /head HTTP/1.1\r\n~"),
    ("304 with a length", "GET /304 HTTP/1.1\r\n~"),
    ("reply ended by a close", "GET /close HTTP/1.1\r\n~"),
    ("reply in chunks to HTTP/1.0", "GET /chunks HTTP/1.0\r\n~"),
    ("reply in chunks and with a length", "GET /both HTTP/1.1\r\n~"),
    ("reply in gzip coding", "GET /gzip HTTP/1.1\r\n~"),
    ("early hints", "GET /103 HTTP/1.1\r\n~"),
    ("h2 GET", "h2 GET /"),
    ("h2 GET with a body", "h2 GET / hi"),
    ("h2 POST of unknown length", "h2 POST / hi"),
    ("h2 POST with no body", "h2 POST /"),
    ("h2 HEAD", "h2 HEAD /head"),
    ("h2 reply in chunks", "h2 GET /chunks"),
    ("h2 reply ended by a close", "h2 GET /close"),
];

/// Reads a body as `head` frames it, or else to the close if `to_close`. Trailers follow a `+`.
async fn read_body(stream: &mut TcpStream, head: &str, to_close: bool) -> String {
    let head = head.to_lowercase();
    let field = |name| head.lines().find_map(|line| line.strip_prefix(name));
    let mut body = Vec::new();
    if field("transfer-encoding: ").is_some() {
        while let Ok(size @ 1..) = u64::from_str_radix(read_until(stream, "\n").await.trim(), 16) {
            _ = stream.take(size).read_to_end(&mut body).await;
            read_until(stream, "\n").await;
        }
        let trailer = read_until(stream, "\n").await;
        body.extend(trailer.trim().lines().flat_map(|line| format!("+{line}").into_bytes()));
    } else {
        let length = field("content-length: ").map(|length| length.parse().unwrap());
        let length = length.unwrap_or(if to_close { u64::MAX } else { 0 });
        _ = stream.take(length).read_to_end(&mut body).await;
    }
    String::from_utf8(body).unwrap()
}

/// Gives a canned reply, or says what it was sent.
async fn backend(mut stream: TcpStream) {
    let head = read_head(&mut stream).await;
    let body = read_body(&mut stream, &head, false).await;
    let Some((line, fields)) = head.split_once(" HTTP/1.") else { return };
    let chunks = "chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n";
    let ok = "200 OK\r\nConnection: close\r\n";
    let reply = match line.split_once(' ').unwrap().1 {
        "/head" => format!("{ok}Content-Length: 5\r\n\r\n"),
        "/304" => "304 Same\r\nConnection: close\r\nContent-Length: 5\r\n\r\n".into(),
        "/close" => format!("{ok}\r\nhi"),
        "/chunks" => format!("{ok}Transfer-Encoding: {chunks}"),
        "/trailer" => {
            format!("{ok}Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\nx-t: 1\r\n\r\n")
        }
        "/slow" => {
            // A proxy that has given up on its caller closes this connection meanwhile.
            _ = timeout(ms(2_000), stream.read_u8()).await;
            format!("{ok}Content-Length: 2\r\n\r\nhi")
        }
        "/both" => format!("{ok}Content-Length: 1\r\nTransfer-Encoding: {chunks}"),
        "/gzip" => format!("{ok}Transfer-Encoding: gzip, {chunks}"),
        "/103" => {
            format!("103 Hints\r\nLink: </a>\r\n\r\nHTTP/1.1 {ok}Content-Length: 2\r\n\r\nhi")
        }
        _ => {
            let fields = fields.lines().map(str::to_lowercase).sorted();
            let shown = |field: &String| {
                ["x-", "x_", "content-l", "transfer"].iter().any(|it| field.starts_with(it))
            };
            let seen = fields.filter(shown).join("|").replace("x-forwarded-", "");
            let text = format!("{line} [{seen}] {body}");
            format!("{ok}Content-Length: {}\r\n\r\n{text}", text.len())
        }
    };
    _ = stream.write_all(format!("HTTP/1.1 {reply}").as_bytes()).await;
}

/// The status, and for a success the body or else the length that stands for it.
async fn send([http1, http2]: &[String; 2], request: &str) -> String {
    let (status, length, body): (String, _, _);
    if let ["h2", method, path, data @ ..] = &request.split(' ').collect_vec()[..] {
        let data = data.first().map(|data| Ok::<_, Infallible>(data.to_string()));
        let upload = data.map_or_else(Body::empty, |data| Body::from_stream(stream::iter([data])));
        let request = Request::builder().method(*method).uri(format!("http://{http2}{path}"));
        let response =
            collect(client(true).request(request.body(upload).unwrap()).await.unwrap()).await;
        (status, length) =
            (response.status().as_str().into(), header(&response, "content-length").to_owned());
        body = response.into_body().replace(http2, "shop");
    } else {
        let mut stream =
            send_raw(http1, &request.replace('~', "Host: shop\r\nConnection: close\r\n\r\n")).await;
        if request.contains("/slow") {
            sleep(ms(100)).await;
            stream.shutdown().await.unwrap();
        }
        let head = read_head(&mut stream).await.to_lowercase();
        status = head.get(9..12).unwrap_or("no reply").into();
        length = head
            .lines()
            .find_map(|line| line.strip_prefix("content-length: "))
            .unwrap_or("")
            .into();
        body = read_body(&mut stream, &head, true).await;
    }
    match &*status {
        "200" | "304" if body.is_empty() => format!("{status} length {length}").trim().into(),
        "200" => body.replace("for: 127.0.0.1|host: shop|proto: http", "…").trim().into(),
        _ => status,
    }
}

/// Starts a peer as its manual sets it up to forward, and gives its HTTP/1.1 and HTTP/2 addresses.
async fn start_peer(program: &str, folder: &str, backend: &str) -> (Child, [String; 2]) {
    let reserved = [(); 2].map(|()| TcpSocket::new_v4().unwrap());
    let addresses = reserved.each_ref().map(|socket| {
        socket.set_reuseaddr(true).unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        socket.local_addr().unwrap().to_string()
    });
    let [http1, http2] = &addresses;
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
    let temporary = temporary.map(|kind| format!("{kind}_temp_path {folder};")).join(" ");
    let nginx = format!(
        "daemon off; master_process off; pid {folder}/pid; error_log stderr emerg; events {{}}
        http {{ access_log off; {temporary} server {{ listen {http1}; listen {http2} http2; location / {{
            proxy_pass http://{backend}; proxy_http_version 1.1;
            proxy_set_header X-Forwarded-For $remote_addr;
            proxy_set_header X-Forwarded-Host $http_host;
            proxy_set_header X-Forwarded-Proto $scheme;
        }} }} }}"
    );
    let haproxy = format!(
        "global\n maxconn 200\nlisten front\n mode http\n bind {http1}\n bind {http2} proto h2
        timeout connect 20s\n timeout client 20s\n timeout server 20s\n option forwardfor
        http-request set-header X-Forwarded-Host %[req.hdr(host)]
        http-request set-header X-Forwarded-Proto http\n server one {backend}\n"
    );
    let (config, flags) = match program {
        "nginx" => (nginx, &["-e", "stderr", "-c"][..]),
        _ => (haproxy, &["-db", "-f"][..]),
    };
    let file = format!("{folder}/{program}");
    fs::write(&file, config).unwrap();
    let mut command = Command::new(format!("/usr/sbin/{program}"));
    let child = command.args(flags).arg(file).stdin(Stdio::null()).kill_on_drop(true).spawn();
    let listening = async {
        while TcpStream::connect(http2).await.is_err() {
            sleep(ms(10)).await;
        }
    };
    timeout(PATIENCE, listening).await.unwrap();
    (child.unwrap(), addresses)
}

/// `peers.txt` has what the gateway does in each case, and what a peer does if that differs.
#[tokio::test]
#[ignore = "needs nginx and HAProxy"]
async fn odd_requests_go_as_through_nginx_and_haproxy_but_for_the_listed_differences() {
    let (backend, folder) = (listen(backend).await, TempDir::new().unwrap());
    let folder = folder.path().to_str().unwrap();
    let gateway = Gateway::start(&table("api", "/", format!("http://{backend}"), "")).await;
    let mut peers = Vec::new();
    for program in ["nginx", "haproxy"] {
        peers.push((program, start_peer(program, folder, &backend).await));
    }
    let mut found = String::new();
    for (name, request) in CASES {
        let ours = send(&[(); 2].map(|()| gateway.address.clone()), request).await;
        found += &format!("{name}: {ours}\n");
        for (program, (_, addresses)) in &peers {
            let theirs = send(addresses, request).await;
            if theirs != ours {
                found += &format!("    {program}: {theirs}\n");
            }
        }
    }
    assert!(found == fs::read_to_string(script("peers.txt")).unwrap(), "{found}");
}
