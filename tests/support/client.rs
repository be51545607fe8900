//! Short words for requests, bodies, policies and results.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::{Method, Request, Response, request::Builder};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tower_steady::{Backoff, BoxError, Error, Jitter, OutcomeExt, Policy, http::Body};
use tower_steady_test::{Fault, Reply};

pub const DAY: Duration = secs(24 * 3600);
/// A dependency that never answers.
pub const HANG: Fault = Fault::Stall(DAY);

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub const fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// A dependency of which nothing is declared, with waits too short to slow a test.
pub fn plain() -> Policy {
    Policy::new("shop").backoff(Backoff { base: millis(1), ..Backoff::default() })
}

pub fn deduping() -> Policy {
    plain().dedupe_window(DAY)
}

/// Every wait is from 80% to 100% of `wait`.
pub fn waits_of(wait: Duration) -> Backoff {
    Backoff { base: wait, cap: wait, jitter: Jitter::Narrow, ..Backoff::default() }
}

pub fn method(name: &str) -> Builder {
    Request::builder().method(name).uri("/things")
}

pub fn get() -> Builder {
    method("GET")
}

pub fn post() -> Builder {
    method("POST")
}

pub fn put() -> Builder {
    method("PUT")
}

/// Nothing for a read, and `hello` for a write.
pub fn usual_body(head: &Builder) -> Body {
    if head.method_ref().is_some_and(Method::is_safe) { "" } else { "hello" }.into()
}

/// A body of unknown length.
pub fn streamed<T: Into<Bytes>>(chunks: impl Stream<Item = T> + Send + 'static) -> Body {
    framed(chunks.map(|chunk| Ok(Frame::data(chunk.into()))))
}

pub fn framed(frames: impl Stream<Item = Result<Frame<Bytes>, BoxError>> + Send + 'static) -> Body {
    Body::new(StreamBody::new(frames))
}

/// `count` single bytes, each after a `gap`.
pub fn drip(count: usize, gap: Duration) -> impl Stream<Item = &'static str> {
    stream::repeat("x").take(count).then(move |byte| async move {
        tokio::time::sleep(gap).await;
        byte
    })
}

pub fn reply(status: u16, headers: &[(&str, &str)]) -> Reply {
    headers.iter().fold(Reply::new(status), |reply, (name, value)| reply.with_header(name, value))
}

pub fn answer(status: u16, headers: &[(&str, &str)]) -> Fault {
    Fault::Answer(reply(status, headers))
}

/// What our own server says of a duplicate of running work.
pub fn in_progress() -> Fault {
    answer(409, &[("steady-problem", "in-progress")])
}

/// A call's result in a line: `502 unknown, sent 3, stop attempts`.
pub fn ended<B>(result: &Result<Response<B>, Error>) -> String {
    let report = result.report();
    let last = match result {
        Ok(response) => response.status().as_str().to_owned(),
        Err(error) if error.is_timeout() => "timeout".to_owned(),
        Err(_) => "error".to_owned(),
    };
    let stop = report.stop.map(|stop| format!(", stop {}", stop.as_str())).unwrap_or_default();
    format!("{last} {}, sent {}{stop}", report.outcome.as_str(), report.attempts)
}

pub async fn read(response: Response<Body>) -> Bytes {
    response.collect().await.unwrap().to_bytes()
}
