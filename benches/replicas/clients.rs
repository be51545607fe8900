//! hyper's client: alone, through a proxy that is tuned by hand, or inside a stack.

use std::{fs, net::SocketAddr, process::Stdio, time::Duration};

use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use http::{Method, Request, StatusCode};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::TokioExecutor,
};
use tempfile::TempDir;
use tokio::{
    net::TcpStream,
    process::{Child, Command},
    time::{sleep, timeout},
};
use tower::{BoxError, Layer};
use tower_steady::{Endpoints, Policy, Route, http::Body};

use crate::backend::reserve;

pub(crate) const READ: &str = "/read";
pub(crate) const KEYED: &str = "/keyed";
pub(crate) const UNKEYED: &str = "/unkeyed";

const OVERLOAD_DEADLINE: Duration = Duration::from_secs(2);
/// With replicas, every client has these three limits, and makes up to three attempts.
const DEADLINE: Duration = Duration::from_secs(5);
const ATTEMPT_MS: u64 = 1_000;
const CONNECT_MS: u64 = 500;

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Plain,
    Nginx,
    HaProxy,
    Steady,
}

impl Kind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Plain => "hyper alone",
            Self::Nginx => "nginx, `max_conns` tuned by hand",
            Self::HaProxy => "HAProxy, `maxconn` tuned by hand",
            Self::Steady => "tower-steady, defaults",
        }
    }
}

type Status = BoxFuture<'static, Result<StatusCode, BoxError>>;

pub(crate) struct Client {
    address: SocketAddr,
    send: Box<dyn Fn(Request<Body>) -> Status>,
    /// It is killed when dropped.
    _proxy: Option<(Child, TempDir)>,
}

impl Client {
    /// The proxies are told how many `connections` keep the backend busy.
    pub(crate) async fn for_overload(kind: Kind, backend: SocketAddr, connections: u32) -> Self {
        match kind {
            Kind::Plain => Self::plain(backend, OVERLOAD_DEADLINE, None),
            Kind::Steady => Self::steady(backend, Policy::new("work").deadline(OVERLOAD_DEADLINE)),
            Kind::Nginx => {
                let server = format!("server {backend} max_conns={connections} max_fails=0;");
                Self::proxy(kind, &server, OVERLOAD_DEADLINE).await
            }
            Kind::HaProxy => {
                let server =
                    format!("timeout queue 100ms\nserver s {backend} maxconn {connections}");
                Self::proxy(kind, &server, OVERLOAD_DEADLINE).await
            }
        }
    }

    pub(crate) async fn for_replicas(kind: Kind, replicas: [SocketAddr; 3]) -> Self {
        let line = |address: SocketAddr| match kind {
            Kind::Nginx => format!("server {address} fail_timeout=2s;\n"),
            _ => format!(
                "server s{} {address} check inter 500 observe layer7 error-limit 1 on-error mark-down\n",
                address.port()
            ),
        };
        match kind {
            Kind::Plain => Self::plain(replicas[0], DEADLINE, None),
            Kind::Nginx => Self::proxy(kind, &replicas.map(line).concat(), DEADLINE).await,
            Kind::HaProxy => {
                let servers = format!("option httpchk GET {READ}\n{}", replicas.map(line).concat());
                Self::proxy(kind, &servers, DEADLINE).await
            }
            Kind::Steady => {
                let endpoints = Endpoints::new(replicas.map(|address| address.to_string()));
                let mut unkeyed = Route::new(UNKEYED);
                unkeyed.keyed = Some(false);
                let policy = Policy::new("orders")
                    .endpoints(endpoints.expect("they are addresses"))
                    .deadline(DEADLINE)
                    .attempt_timeout(Duration::from_millis(ATTEMPT_MS))
                    .dedupe_window(Duration::from_secs(3_600))
                    .route(unkeyed);
                Self::steady(replicas[0], policy)
            }
        }
    }

    /// Makes one call, and says whether it succeeded.
    pub(crate) fn call(&self, method: Method, path: &str, id: u32) -> BoxFuture<'static, bool> {
        let uri = format!("http://{}{path}?id={id}", self.address);
        let request = Request::builder().method(method).uri(uri).body(Body::empty());
        let status = (self.send)(request.expect("its parts are valid"));
        status.map(|status| status.is_ok_and(|status| status.is_success())).boxed()
    }

    fn plain(address: SocketAddr, deadline: Duration, proxy: Option<(Child, TempDir)>) -> Self {
        let client = transport();
        let send = move |request| {
            let response = timeout(deadline, client.request(request));
            async { Ok(response.await??.status()) }.boxed()
        };
        Self { address, send: Box::new(send), _proxy: proxy }
    }

    fn steady(address: SocketAddr, policy: Policy) -> Self {
        let client = policy.build().expect("the policy is valid").layer(transport());
        let send = move |request| client.send(request).map_ok(|it| it.status()).err_into().boxed();
        Self { address, send: Box::new(send), _proxy: None }
    }

    async fn proxy(kind: Kind, servers: &str, deadline: Duration) -> Self {
        let (folder, port) = (TempDir::new().expect("there is a temporary folder"), reserve(0));
        let (address, path) = (port.local_addr().expect("it is bound"), folder.path().join("conf"));
        let (program, flags, config) = match kind {
            Kind::Nginx => ("nginx", &["-e", "stderr", "-c"][..], nginx(address, servers, &folder)),
            _ => ("haproxy", &["-q", "-db", "-f"][..], haproxy(address, servers)),
        };
        fs::write(&path, config).expect("the folder is writable");
        let mut command = Command::new(format!("/usr/sbin/{program}"));
        command.args(flags).arg(path).stdin(Stdio::null()).kill_on_drop(true);
        let mut child = command.spawn().expect("nginx and HAProxy are installed");
        while TcpStream::connect(address).await.is_err() {
            assert!(matches!(child.try_wait(), Ok(None)), "{program} did not start");
            sleep(Duration::from_millis(10)).await;
        }
        Self::plain(address, deadline, Some((child, folder)))
    }
}

pub(crate) fn transport() -> legacy::Client<HttpConnector, Body> {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    connector.set_connect_timeout(Some(Duration::from_millis(CONNECT_MS)));
    legacy::Client::builder(TokioExecutor::new()).build(connector)
}

fn nginx(listen: SocketAddr, servers: &str, folder: &TempDir) -> String {
    let folder = folder.path().display();
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
    let temporary = temporary.map(|kind| format!("{kind}_temp_path {folder};")).concat();
    format!(
        r#"daemon off; master_process off; pid {folder}/pid; error_log stderr emerg;
        events {{}}
        http {{
            access_log off; keepalive_requests 100000; {temporary}
            upstream backend {{ least_conn; {servers} keepalive 32; }}
            proxy_http_version 1.1; proxy_set_header Connection "";
            proxy_connect_timeout {CONNECT_MS}ms; proxy_read_timeout {ATTEMPT_MS}ms;
            proxy_next_upstream error timeout http_503;
            server {{
                listen {listen};
                location / {{ proxy_pass http://backend; }}
                location {UNKEYED} {{ proxy_pass http://backend; proxy_read_timeout 5s; }}
                location {KEYED} {{
                    proxy_pass http://backend;
                    proxy_next_upstream error timeout http_503 non_idempotent;
                }}
            }}
        }}"#
    )
}

fn haproxy(listen: SocketAddr, servers: &str) -> String {
    format!(
        "global
            maxconn 400
            nbthread 1
        listen proxy
            mode http
            bind {listen}
            balance leastconn
            timeout client 20s
            timeout connect {CONNECT_MS}ms
            timeout server {ATTEMPT_MS}ms
            retries 2
            option redispatch 1
            retry-on all-retryable-errors
            http-request disable-l7-retry if {{ path {UNKEYED} }}
            {servers}\n"
    )
}
