//! One line of JSON for each request, on standard output. No header, query or body is in it.

use std::{
    fmt::Display,
    io::{self, Write},
    mem,
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex},
    thread,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use http::{HeaderMap, Method, Request, Response, StatusCode};
use http_body::{Body, Frame};
use ipnet::IpNet;
use serde::{Serialize, Serializer};
use tokio::{
    sync::oneshot,
    time::{Instant, timeout},
};
use tower_steady::{BoxError, Caller, OperationId, Outcome, Proxied};
use tower_steady_internal::lock;
use tower_steady_wire::{
    Problem, grpc,
    headers::{self, IDEMPOTENCY_KEY, IDEMPOTENT_REPLAYED, REQUEST_OUTCOME},
    status::Meaning,
};

use crate::{config::Config, routes::Route};

const FLUSH_EVERY: Duration = Duration::from_millis(50);
/// Past this many unwritten bytes, lines are dropped, so that a slow reader of the log holds up no
/// request.
const MAX_UNWRITTEN: usize = 8 << 20;

#[derive(Default)]
pub(crate) struct AccessLog(Mutex<Unwritten>);

#[derive(Default)]
struct Unwritten {
    lines: Vec<u8>,
    dropped: u64,
    written: Option<oneshot::Sender<()>>,
}

impl AccessLog {
    pub(crate) fn start() -> Arc<Self> {
        let log = Arc::new(Self::default());
        let shared = log.clone();
        thread::spawn(move || {
            loop {
                thread::sleep(FLUSH_EVERY);
                let Unwritten { lines, dropped, written } = mem::take(&mut *lock(&shared.0));
                _ = io::stdout().write_all(&lines);
                if dropped > 0 {
                    tracing::warn!(dropped, "lines of the access log were not read in time");
                }
                drop(written);
            }
        });
        log
    }

    /// Waits a moment for the last lines to be written.
    pub(crate) async fn finish(&self) {
        let (sender, written) = oneshot::channel();
        lock(&self.0).written = Some(sender);
        _ = timeout(Duration::from_secs(1), written).await;
    }

    fn write(&self, line: &Line) {
        let mut text = Vec::with_capacity(320);
        serde_json::to_writer(&mut text, line).expect("a line is plain data");
        text.push(b'\n');
        let mut unwritten = lock(&self.0);
        if unwritten.lines.len() < MAX_UNWRITTEN {
            unwritten.lines.extend_from_slice(&text);
        } else {
            unwritten.dropped += 1;
        }
    }
}

#[derive(Serialize)]
struct Line<'a> {
    time: AsText<humantime::Rfc3339Timestamp>,
    caller: IpAddr,
    dependency: Option<&'a str>,
    method: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    path: Option<&'a str>,
    status: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    grpc_status: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    problem: Option<&'a str>,
    outcome: &'a str,
    attempts: Option<u32>,
    operation_id: Option<AsText<OperationId>>,
    replayed: bool,
    bytes: u64,
    complete: bool,
    duration_ms: f64,
}

struct AsText<T>(T);

impl<T: Display> Serialize for AsText<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

/// What is known of a request so far. It is logged when dropped, however the request ends.
pub(crate) struct LogEntry {
    log: Arc<AccessLog>,
    started: Instant,
    caller: IpAddr,
    dependency: Option<Arc<str>>,
    /// Whether a reply that breaks is recorded as a failure.
    is_deduped: bool,
    method: Method,
    path: Option<String>,
    operation_id: Option<OperationId>,
    answer: LoggedResponse,
}

#[derive(Default)]
struct LoggedResponse {
    status: Option<StatusCode>,
    is_grpc: bool,
    grpc_status: Option<u8>,
    problem: Option<Problem>,
    /// The `request-outcome` that the caller was given.
    told: Option<&'static str>,
    proxied: Option<Proxied>,
    replayed: bool,
    bytes: u64,
    complete: bool,
}

impl LogEntry {
    pub(crate) fn begin<B>(
        log: &Arc<AccessLog>,
        config: &Config,
        caller: &Caller,
        route: Option<&Route>,
        request: &Request<B>,
    ) -> Option<Self> {
        let top = &config.settings.app;
        let key = || headers::read_key(request.headers(), &IDEMPOTENCY_KEY).ok().flatten();
        (top.access_log != Some(false)).then(|| Self {
            log: log.clone(),
            started: Instant::now(),
            caller: original_caller(caller.address(), request.headers(), &config.trusted_proxies),
            dependency: route.map(|route| route.name.clone()),
            is_deduped: route.is_some_and(|route| route.dedupe_layer().is_some())
                && !request.method().is_safe()
                && headers::has(request.headers(), &IDEMPOTENCY_KEY),
            method: request.method().clone(),
            path: (top.log_paths == Some(true)).then(|| request.uri().path().into()),
            operation_id: key().map(|key| key.operation_id()),
            answer: LoggedResponse::default(),
        })
    }

    pub(crate) fn answered(&mut self, response: &Response<impl Body>) {
        let (answer, head) = (&mut self.answer, response.headers());
        answer.status = Some(response.status());
        answer.is_grpc = headers::is_grpc(head);
        answer.proxied = response.extensions().get().cloned();
        answer.replayed = headers::has(head, &IDEMPOTENT_REPLAYED);
        answer.complete = response.body().is_end_stream() || self.method == Method::HEAD;
        answer.read(head);
    }

    pub(crate) fn sent(&mut self, next: &Option<Result<Frame<Bytes>, BoxError>>, ended: bool) {
        let answer = &mut self.answer;
        if self.is_deduped && matches!(next, Some(Err(_))) {
            answer.told = Some("unknown");
        }
        let Some(Ok(frame)) = next else { return answer.complete = next.is_none() };
        answer.bytes += frame.data_ref().map_or(0, Bytes::len) as u64;
        answer.complete = ended || frame.is_trailers();
        if let Some(trailers) = frame.trailers_ref() {
            answer.read(trailers);
        }
    }
}

/// The last address in `X-Forwarded-For` that trusted proxies vouch for, or else the `peer`.
fn original_caller(peer: IpAddr, request: &HeaderMap, trusted: &[IpNet]) -> IpAddr {
    let is_trusted = |address: &IpAddr| trusted.iter().any(|range| range.contains(address));
    if !is_trusted(&peer) {
        return peer;
    }
    let lines = request.get_all("x-forwarded-for").iter().rev();
    let hops = lines.flat_map(|line| line.to_str().unwrap_or_default().rsplit(',')).map(str::trim);
    // Some load balancers add the port.
    let parse = |hop: &str| hop.parse().or_else(|_| hop.parse().map(|it: SocketAddr| it.ip())).ok();
    let mut caller = peer;
    for address in hops.map_while(parse) {
        caller = address.to_canonical();
        if !is_trusted(&caller) {
            break;
        }
    }
    caller
}

impl LoggedResponse {
    fn read(&mut self, fields: &HeaderMap) {
        let said = headers::text(fields, REQUEST_OUTCOME);
        let told = ["not-sent", "failed", "unknown"].into_iter().find(|&word| said == Some(word));
        self.told = told.or(self.told);
        self.problem = Problem::of(fields).or(self.problem);
        if self.is_grpc {
            self.grpc_status = grpc::code(fields);
        }
    }

    /// The outcome of an answer that the gateway gave without a call, such as a replay.
    fn outcome_by_status(&self) -> &'static str {
        let meaning = if self.is_grpc {
            self.grpc_status.map(Meaning::of_grpc_code)
        } else {
            self.status.map(Meaning::of_status)
        };
        match meaning {
            Some(Meaning::Done) => "succeeded",
            Some(Meaning::Refused | Meaning::Deferred) => "failed",
            _ => "unknown",
        }
    }
}

impl Drop for LogEntry {
    fn drop(&mut self) {
        let answer = &self.answer;
        let report = answer.proxied.as_ref().map(Proxied::report);
        let outcome = answer.told.or(report.as_ref().map(|report| report.outcome.as_str()));
        let outcome = outcome.unwrap_or_else(|| answer.outcome_by_status());
        // A call that was cut short leaves no report, so its attempts are not known.
        let cut_short = answer.status.is_none()
            || outcome == "unknown"
                && !answer.replayed
                && matches!(
                    answer.problem,
                    Some(Problem::DeadlineExceeded | Problem::HandlerFailed)
                );
        let made_id = report.as_ref().and_then(|report| match &report.outcome {
            Outcome::Unknown { key } => key.as_ref().map(|key| key.operation_id()),
            _ => None,
        });
        self.log.write(&Line {
            time: AsText(humantime::format_rfc3339_millis(SystemTime::now())),
            caller: self.caller,
            dependency: self.dependency.as_deref(),
            method: self.method.as_str(),
            path: self.path.as_deref(),
            status: answer.status.map(Into::into),
            grpc_status: answer.grpc_status,
            problem: answer.problem.map(Problem::name),
            outcome,
            attempts: report.map(|report| report.attempts).or((!cut_short).then_some(0)),
            operation_id: self.operation_id.or(made_id).map(AsText),
            replayed: answer.replayed,
            bytes: answer.bytes,
            complete: answer.complete,
            duration_ms: self.started.elapsed().as_micros() as f64 / 1e3,
        });
    }
}
