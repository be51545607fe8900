use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Output, Stdio},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{Router, body::Body};
use http::{Request, Response, request::Builder};
use hyper::body::Incoming;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use serde_json::Value;
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    process::{Child, ChildStderr, ChildStdout, Command},
    time::timeout,
};
use tower_steady_test::{Fault, Proxy};

const PROGRAM: &str = env!("CARGO_BIN_EXE_gateway-under-test");
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);
pub(crate) const ADDRESSES: &str = "listen = \"127.0.0.1:0\"\nadmin = \"127.0.0.1:0\"\n";

/// The gateway's process, on free loopback ports.
pub(crate) struct Gateway {
    pub(crate) process: Child,
    pub(crate) address: String,
    pub(crate) admin: String,
    pub(crate) client: Client<HttpConnector, Body>,
    pub(crate) folder: TempDir,
    log: Lines<BufReader<ChildStderr>>,
    access_log: Lines<BufReader<ChildStdout>>,
    file: PathBuf,
}

impl Gateway {
    pub(crate) async fn start(tables: &str) -> Self {
        Self::from_file(&format!("{ADDRESSES}{tables}")).await
    }

    pub(crate) async fn from_file(text: &str) -> Self {
        let (mut command, file, folder) = command(text);
        let mut process = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(process.stdout.take().unwrap()).lines();
        let mut log = BufReader::new(process.stderr.take().unwrap()).lines();
        let mut bound = async |label| match output.next_line().await.unwrap() {
            Some(line) => line.strip_prefix(label).unwrap().to_owned(),
            None => panic!("the gateway did not start: {:?}", log.next_line().await),
        };
        let address = bound("listening on ").await;
        let admin = if text.contains("admin =") { bound("admin on ").await } else { String::new() };
        Self {
            process,
            address,
            admin,
            client: client(false),
            folder,
            log,
            access_log: output,
            file,
        }
    }

    pub(crate) fn request(&self, method: &str, path: &str) -> Builder {
        Request::builder().method(method).uri(format!("http://{}{path}", self.address))
    }

    pub(crate) async fn send(&self, head: Builder, body: impl Into<Body>) -> Response<String> {
        collect(self.client.request(head.body(body.into()).unwrap()).await.unwrap()).await
    }

    pub(crate) async fn call(&self, method: &str, path: &str) -> Response<String> {
        self.send(self.request(method, path), ()).await
    }

    /// POSTs the same body under `key`, with further `headers`.
    pub(crate) async fn post(
        &self,
        path: &str,
        key: &str,
        headers: &[(&str, &str)],
    ) -> Response<String> {
        let head = self.request("POST", path).header("idempotency-key", key);
        self.send(
            headers.iter().fold(head, |head, &(name, value)| head.header(name, value)),
            "amount=5",
        )
        .await
    }

    pub(crate) async fn unresolved(&self) -> Vec<Value> {
        let listing = self.ask_admin("GET", "/unresolved?limit=10000", "").await;
        json(&listing)["unresolved"].as_array().unwrap().clone()
    }

    pub(crate) async fn resolve(&self, finding: Value) -> Response<String> {
        let head = Request::post(format!("http://{}/resolve", self.admin));
        self.send(head.header("content-type", "application/json"), finding.to_string()).await
    }

    pub(crate) async fn ask_admin(&self, method: &str, path: &str, body: &str) -> Response<String> {
        let head = self.request(method, "").uri(format!("http://{}{path}", self.admin));
        self.send(head, body.to_owned()).await
    }

    /// The value of one series, written as `/metrics` writes it.
    pub(crate) async fn metric(&self, series: &str) -> u64 {
        let page = self.ask_admin("GET", "/metrics", "").await.into_body();
        let value = page.lines().find_map(|line| line.strip_prefix(series));
        value.unwrap_or_else(|| panic!("no {series} in {page}")).trim().parse().unwrap()
    }

    /// The most bytes that the process has had in memory. It needs Linux.
    pub(crate) fn peak_memory(&self) -> usize {
        let status = format!("/proc/{}/status", self.process.id().unwrap());
        let status = fs::read_to_string(status).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
        peak.unwrap().trim().parse::<usize>().unwrap() << 10
    }

    pub(crate) async fn signal(&self, name: &str) {
        assert!(signal(&self.process, name));
    }

    /// The access log's next line.
    pub(crate) async fn logged(&mut self) -> Value {
        let line = timeout(PATIENCE, self.access_log.next_line()).await.unwrap().unwrap();
        serde_json::from_str(&line.unwrap()).unwrap()
    }

    /// Sends SIGINT, which drains with no delay, and returns the rest of both logs.
    pub(crate) async fn stop(&mut self) -> String {
        self.signal("INT").await;
        let mut rest = String::new();
        while let Some(line) = self.access_log.next_line().await.unwrap() {
            rest += &line;
        }
        while let Some(line) = self.log.next_line().await.unwrap() {
            rest += &line;
        }
        assert!(self.process.wait().await.unwrap().success());
        rest
    }

    /// Rewrites the file, sends SIGHUP, and returns what the gateway said to that.
    pub(crate) async fn reload(&mut self, text: &str) -> String {
        fs::write(&self.file, text).unwrap();
        self.signal("HUP").await;
        loop {
            let line = timeout(PATIENCE, self.log.next_line()).await.unwrap().unwrap().unwrap();
            if line.contains("gateway.toml") {
                return line;
            }
        }
    }
}

/// Returns whether the process was there to be signalled.
pub(crate) fn signal(process: &Child, name: &str) -> bool {
    let kill =
        |id| std::process::Command::new("sh").args(["-c", &format!("kill -{name} {id}")]).status();
    process.id().is_some_and(|id| kill(id).unwrap().success())
}

fn command(text: &str) -> (Command, PathBuf, TempDir) {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("gateway.toml");
    fs::write(&file, text).unwrap();
    // `STEADY_GATEWAY` points the tests at an installed program.
    let mut command = Command::new(env::var_os("STEADY_GATEWAY").unwrap_or(PROGRAM.into()));
    command.arg(&file).env("TEST_SECRET", "hunter2\n").kill_on_drop(true);
    (command, file, folder)
}

/// Runs `--check`, which binds nothing, and returns the parsed settings or the complaint.
pub(crate) async fn check(text: &str) -> Result<String, String> {
    run(text, &["--check"]).await
}

/// Runs the gateway until it exits by itself.
pub(crate) async fn run(text: &str, flags: &[&str]) -> Result<String, String> {
    let (mut command, _, _folder) = command(text);
    let output = timeout(PATIENCE, command.args(flags).output()).await.unwrap();
    let Output { status, stdout, stderr } = output.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if status.success() { Ok(text(stdout)) } else { Err(text(stderr)) }
}

/// 2 s, or with `STEADY_LONG_WAITS` set, longer than the limits of 30 s that must not apply.
pub(crate) fn long_wait() -> Duration {
    Duration::from_secs(if env::var_os("STEADY_LONG_WAITS").is_some() { 35 } else { 2 })
}

pub(crate) fn client(http2: bool) -> Client<HttpConnector, Body> {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    Client::builder(TokioExecutor::new()).http2_only(http2).build(connector)
}

pub(crate) async fn collect(response: Response<Incoming>) -> Response<String> {
    let (head, body) = response.into_parts();
    let bytes = axum::body::to_bytes(Body::new(body), usize::MAX).await.unwrap();
    Response::from_parts(head, String::from_utf8(bytes.into()).unwrap())
}

/// A dependency that answers with `text`, after `faults`.
pub(crate) fn answering(
    text: &'static str,
    faults: impl IntoIterator<Item = Fault, IntoIter: Send + 'static>,
) -> Proxy {
    Proxy::to_service(Router::new().fallback(async move |_: bytes::Bytes| text), faults)
}

/// A dependency that answers each request with its number.
pub(crate) fn counting() -> Proxy {
    let count = Arc::new(AtomicU32::new(1));
    let number = async move |_: bytes::Bytes| count.fetch_add(1, Relaxed).to_string();
    Proxy::to_service(Router::new().fallback(number), [])
}

pub(crate) fn table(name: &str, prefix: &str, url: String, more: &str) -> String {
    format!("[dependency.{name}]\nurl = \"{url}\"\nprefix = \"{prefix}\"\n{more}\n")
}

/// A gateway with one dependency, called `api`.
pub(crate) async fn fronting(dependency: &Proxy, settings: &str) -> Gateway {
    Gateway::start(&table("api", "/", dependency.url(""), settings)).await
}

/// Dedupe as the manual's opening file has it.
pub(crate) const DEDUPE: &str = "dedupe.store = 'sqlite://r.db'\n";

/// Dedupe with a space of keys for each `Authorization`.
pub(crate) fn dedupe(store: &str) -> String {
    format!("dedupe.store = '{store}'\ndedupe.tenant_header = 'authorization'\n")
}

pub(crate) fn script(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("gateway").join(name)
}

pub(crate) fn header<'a, B>(response: &'a Response<B>, name: &str) -> &'a str {
    response.headers().get(name).map_or("", |value| value.to_str().unwrap())
}

/// The status, `request-outcome` and `should-retry`.
pub(crate) fn verdict<B>(response: &Response<B>) -> (u16, &str, &str) {
    let status = response.status().as_u16();
    (status, header(response, "request-outcome"), header(response, "should-retry"))
}

pub(crate) fn json(response: &Response<String>) -> Value {
    serde_json::from_str(response.body()).unwrap()
}
