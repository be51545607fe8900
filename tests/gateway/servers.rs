//! Real servers, each on a loopback port of its own.

use std::{fs, net::SocketAddr, process::Stdio};

use tempfile::TempDir;
use tokio::{
    net::{TcpSocket, TcpStream},
    process::{Child, Command},
    time::{sleep, timeout},
};
use tower_steady_tests::{ms, services};

use crate::support::{PATIENCE, script, signal};

pub(crate) struct Server {
    process: Child,
    /// Keeps other tests off the port while the server restarts.
    port: TcpSocket,
    folder: TempDir,
}

impl Server {
    async fn start(command: impl FnOnce(SocketAddr, &str) -> Command) -> Self {
        let (port, folder) = (TcpSocket::new_v4().unwrap(), TempDir::new().unwrap());
        port.set_reuseaddr(true).unwrap();
        port.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let address = port.local_addr().unwrap();
        let mut command = command(address, folder.path().to_str().unwrap());
        command.env("EFFECTS", folder.path().join("effects")).stdin(Stdio::null());
        let mut server = Self { process: command.spawn().unwrap(), port, folder };
        let listening = async {
            while TcpStream::connect(address).await.is_err() {
                assert_eq!(server.process.try_wait().unwrap(), None, "the server did not start");
                sleep(ms(20)).await;
            }
        };
        timeout(PATIENCE, listening).await.unwrap();
        server
    }

    /// `http` gives what goes in the block of that name. Each request's `Order` header is an effect.
    pub(crate) async fn nginx(http: impl FnOnce(SocketAddr) -> String) -> Self {
        Self::start(|address, folder| {
            let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
            let temporary = temporary.map(|kind| format!("{kind}_temp_path {folder};")).join(" ");
            let config = format!(
                "daemon off; pid {folder}/pid; error_log stderr emerg; worker_shutdown_timeout 5s;
                events {{ worker_connections 1000; }}
                http {{ log_format effect '$http_order $msec'; access_log {folder}/effects effect if=$http_order;
                    {temporary} {} }}",
                http(address)
            );
            fs::write(format!("{folder}/config"), config).unwrap();
            let mut command = Command::new("/usr/sbin/nginx");
            command.args(["-e", "stderr", "-c", &format!("{folder}/config")]);
            command
        })
        .await
    }

    /// nginx over HTTP/2, whose `/events` go on to `streams`.
    pub(crate) async fn nginx_http2(settings: &str, streams: &str) -> Self {
        Self::nginx(|address| {
            format!(
                "server {{ listen {address} http2; {settings} location / {{ return 201 $connection; }}
                    location /events {{ proxy_pass {streams}; proxy_buffering off; }} }}"
            )
        })
        .await
    }

    pub(crate) async fn node(keep_alive_ms: u32) -> Self {
        Self::start(|address, _| {
            let mut command = Command::new("node");
            command
                .arg(script("node_backend.js"))
                .args([address.port().to_string(), keep_alive_ms.to_string()]);
            command
        })
        .await
    }

    /// Flask, on workers that keep connections alive.
    pub(crate) async fn gunicorn() -> Self {
        let flags = "-m gunicorn --threads 8 --graceful-timeout 5 --no-control-socket --log-level error flask_backend:app";
        Self::start(|address, _| python(&format!("{flags} --bind {address}"))).await
    }

    /// FastAPI.
    pub(crate) async fn uvicorn() -> Self {
        let flags = "-m uvicorn --log-level error fastapi_backend:app --host 127.0.0.1";
        Self::start(|address, _| python(&format!("{flags} --port {}", address.port()))).await
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.port.local_addr().unwrap()
    }

    pub(crate) fn url(&self) -> String {
        format!("http://{}", self.address())
    }

    /// Restarts it gracefully.
    pub(crate) fn restart(&self) {
        assert!(signal(&self.process, "HUP"));
    }

    /// Each order that it has applied, and when, in seconds since 1970.
    pub(crate) fn effects(&self) -> Vec<(String, f64)> {
        let text = fs::read_to_string(self.folder.path().join("effects")).unwrap_or_default();
        let lines = text.lines().map(|line| line.split_once(' ').unwrap());
        lines.map(|(order, time)| (order.into(), time.parse().unwrap())).collect()
    }
}

/// SIGKILL would leave its workers running.
impl Drop for Server {
    fn drop(&mut self) {
        signal(&self.process, "INT");
    }
}

/// Python, in the folder of these tests' scripts.
pub(crate) fn python(arguments: &str) -> Command {
    let mut command = Command::new(services::variable("STEADY_PYTHON"));
    command.arg("-B").args(arguments.split(' ')).current_dir(script(""));
    command
}
