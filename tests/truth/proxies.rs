//! Debian's nginx and HAProxy, in front of a backend that fails in each way.

use std::{fs, net::SocketAddr, process::Stdio};

use futures_util::future::join_all;
use itertools::iproduct;
use tempfile::TempDir;
use tokio::{
    net::{TcpSocket, TcpStream},
    process::{Child, Command},
    time::sleep,
};
use tower::Layer;
use tower_steady::{Outcome, OutcomeExt};
use tower_steady_tests::ms;

use crate::{
    backend,
    callers::{Library, hyper, policy},
    effects::Effects,
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Front {
    Http1,
    Http2,
    Grpc,
}

struct Ports {
    front: SocketAddr,
    backend: SocketAddr,
    closed: SocketAddr,
}

fn nginx(folder: &str, front: Front, Ports { front: listen, backend, closed }: Ports) -> Command {
    let http2 = if front == Front::Http1 { "" } else { "http2" };
    let (module, scheme) = if front == Front::Grpc { ("grpc", "grpc") } else { ("proxy", "http") };
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
    let temporary = temporary.map(|kind| format!("{kind}_temp_path {folder};")).join(" ");
    let config = format!(
        r#"daemon off; master_process off; pid {folder}/pid; error_log stderr emerg;
        events {{}}
        http {{
            access_log off; {temporary}
            proxy_http_version 1.1; proxy_set_header Connection "";
            upstream backend {{ server {backend} max_fails=0; keepalive 8; }}
            server {{
                listen {listen} {http2};
                keepalive_requests 20;
                location / {{ {module}_pass {scheme}://backend; }}
                location /slow {{ {module}_pass {scheme}://backend; {module}_read_timeout 300ms; }}
                location /down {{ {module}_pass {scheme}://{closed}; }}
                location /redirected {{ return 301 /page; }}
            }}
        }}"#
    );
    fs::write(format!("{folder}/config"), config).unwrap();
    let mut command = Command::new("/usr/sbin/nginx");
    command.args(["-e", "stderr", "-c", &format!("{folder}/config")]);
    command
}

fn haproxy(folder: &str, front: Front, Ports { front: listen, backend, closed }: Ports) -> Command {
    let near = if front == Front::Http1 { "" } else { "proto h2" };
    let far = if front == Front::Grpc { "proto h2" } else { "" };
    let config = format!(
        "global
            maxconn 200
        defaults
            mode http
            retries 0
            timeout connect 20s
            timeout client 20s
            timeout server 20s
        frontend front
            bind {listen} {near}
            http-request redirect location /page if {{ path_beg /redirected }}
            use_backend slow if {{ path_beg /slow }}
            use_backend down if {{ path_beg /down }}
            default_backend usual
        backend usual
            server one {backend} {far}
        backend slow
            timeout server 300ms
            server one {backend} {far}
        backend down
            server one {closed} {far}\n"
    );
    fs::write(format!("{folder}/config"), config).unwrap();
    let mut command = Command::new("/usr/sbin/haproxy");
    command.args(["-db", "-f", &format!("{folder}/config")]);
    command
}

type Program = fn(&str, Front, Ports) -> Command;

/// A running proxy, which is killed when dropped.
struct Proxy {
    address: SocketAddr,
    _held: (Child, TempDir, [TcpSocket; 2]),
}

/// A port that refuses connections, and that only a program which is told of it can take.
pub(crate) fn reserve_port() -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    socket
}

async fn start(program: Program, front: Front, backend: SocketAddr) -> Proxy {
    let (folder, sockets) = (TempDir::new().unwrap(), [reserve_port(), reserve_port()]);
    let [address, closed] = sockets.each_ref().map(|socket| socket.local_addr().unwrap());
    let ports = Ports { front: address, backend, closed };
    let mut command = program(folder.path().to_str().unwrap(), front, ports);
    let mut child = command.stdin(Stdio::null()).kill_on_drop(true).spawn().unwrap();
    while TcpStream::connect(address).await.is_err() {
        assert_eq!(child.try_wait().unwrap(), None, "the proxy did not start");
        sleep(ms(10)).await;
    }
    Proxy { address, _held: (child, folder, sockets) }
}

async fn each_failure_is_reported_truly(program: Program, front: Front) {
    let effects = Effects::default();
    let libraries: &[_] = match front {
        Front::Grpc => &[Library::Tonic],
        _ => &[Library::Hyper, Library::Reqwest, Library::Middleware],
    };
    let rows = iproduct!(libraries, [false, true]).map(async |(library, keyed)| {
        let routes = backend::handler(&effects);
        let routes = if keyed { backend::with_our_layers(routes) } else { routes };
        let proxy = start(program, front, backend::serve(routes, &effects).await).await;
        for (failure, applies) in [
            ("dies", true),
            ("unavailable", true),
            ("see-other", true),
            ("down", false),
            ("refuses", false),
            ("moved", false),
            ("redirected", false),
            ("slow", true),
        ] {
            let call = library.caller(policy(keyed), proxy.address, front != Front::Http1);
            let cell = format!("{library:?}.keyed-{keyed}/{failure}");
            // A proxy treats a backend connection that it has used before differently.
            for path in [format!("/works.{cell}1"), format!("/works.{cell}2")] {
                let outcome = call(path.clone(), "order").await;
                assert_eq!(outcome, Outcome::Succeeded, "{path}");
                effects.report(&path, outcome);
            }
            let path = format!("/{failure}.{cell}");
            let outcome = call(path.clone(), "order").await;
            if keyed && failure == "dies" {
                assert_eq!(outcome, Outcome::Succeeded, "{path}");
            }
            effects.report(&path, outcome);
            if failure != "slow" {
                assert_eq!(effects.count(&path) > 0, applies, "{path}");
            }
        }
    });
    join_all(rows).await;
    effects.assert_truthful();
}

macro_rules! behind {
    ($($name:ident: $program:ident, $front:ident;)+) => {$(
        #[tokio::test(flavor = "multi_thread", worker_threads = 4)]
        #[ignore = "needs nginx and HAProxy"]
        async fn $name() {
            each_failure_is_reported_truly($program, Front::$front).await;
        }
    )+};
}

behind! {
    outcomes_are_true_behind_nginx_over_http1: nginx, Http1;
    outcomes_are_true_behind_nginx_over_http2: nginx, Http2;
    outcomes_are_true_behind_nginx_over_grpc: nginx, Grpc;
    outcomes_are_true_behind_haproxy_over_http1: haproxy, Http1;
    outcomes_are_true_behind_haproxy_over_http2: haproxy, Http2;
    outcomes_are_true_behind_haproxy_over_grpc: haproxy, Grpc;
}

/// A key alone does not make a write safe to repeat, so it needs the same proof as one with none.
#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
#[ignore = "needs nginx and HAProxy"]
async fn a_keyed_write_that_nginx_turns_away_is_not_sent() {
    let effects = Effects::default();
    let backend = backend::serve(backend::handler(&effects), &effects).await;
    let proxy = start(nginx, Front::Http2, backend).await;
    let client = policy(false).max_attempts(1).build().unwrap().layer(hyper(true));
    // nginx takes 20 requests from a connection, and these are all on their way before it says so.
    let post = async |number: u32| {
        let path = format!("/works/{number}");
        let head = http::Request::post(format!("http://{}{path}", proxy.address));
        let request = head.header("idempotency-key", number).body(String::from("order"));
        effects.report(&path, client.send(request.unwrap()).await.outcome());
    };
    for round in 0..10 {
        join_all((0..40).map(|number| post(round * 40 + number))).await;
    }
    let outcomes = effects.assert_truthful();
    let count = |outcome| outcomes.get(outcome).copied().unwrap_or_default();
    println!("{outcomes:?}");
    assert!(count("not-sent") > 4 * count("unknown"), "{outcomes:?}");
}

/// nginx sends one GOAWAY after a number of requests, and drops those that are on their way.
#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
#[ignore = "needs nginx and HAProxy"]
async fn outcomes_are_true_while_nginx_retires_busy_connections() {
    for (library, front) in [
        (Library::Hyper, Front::Http2),
        (Library::Reqwest, Front::Http2),
        (Library::Tonic, Front::Grpc),
    ] {
        let effects = Effects::default();
        let backend = backend::serve(backend::handler(&effects), &effects).await;
        let proxy = start(nginx, front, backend).await;
        let call = library.caller(policy(false), proxy.address, true);
        crate::shutdowns::load(&call, &effects, 3, 600).await;
        let outcomes = effects.assert_truthful();
        println!("{library:?} through nginx: {outcomes:?}");
        assert!(outcomes["succeeded"] > 300, "{library:?}: {outcomes:?}");
    }
}
