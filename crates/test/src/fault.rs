use std::{iter, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, header::RETRY_AFTER};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

/// What happens to one request on its way to a service and back.
///
/// Where a [`Proxy`](crate::Proxy) breaks the exchange, it closes an HTTP/1.1 connection and
/// resets an HTTP/2 stream. A [`FaultLayer`](crate::FaultLayer) returns [`Injected`] instead.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// Nothing goes wrong.
    Pass,
    /// The service does all its work, and then the exchange breaks.
    DropReply,
    /// The service gets the request twice in a row, and the caller gets the second reply.
    DeliverTwice,
    /// The exchange breaks before delivery, which the caller cannot tell from `DropReply`.
    Reset,
    /// The request is turned away unread, with `REFUSED_STREAM` over HTTP/2. HTTP/1.1 can
    /// refuse only connections ([`Proxy::go_down`](crate::Proxy::go_down)), so there it breaks
    /// like `Reset`.
    Refuse,
    /// The request is held this long, then delivered if the caller is still waiting.
    Stall(Duration),
    /// The request is delivered, and the reply is held this long.
    StallReply(Duration),
    /// The service does all its work; the caller gets the head and half of the body, and then the
    /// exchange breaks.
    CutBody,
    /// The request is not delivered, and the caller gets this reply.
    Answer(Reply),
    /// The service does all its work, but the caller gets this reply: a 502 after a write.
    ReplaceReply(Reply),
}

impl Fault {
    /// Answers with `status` and delivers nothing.
    ///
    /// # Panics
    ///
    /// If `status` does not have three digits.
    pub fn status(status: u16) -> Self {
        Self::Answer(Reply::new(status))
    }

    /// Like [`status`](Self::status), with a `Retry-After` header of `wait`.
    pub fn retry_after(status: u16, wait: Duration) -> Self {
        let seconds = wait.as_secs_f64().to_string();
        Self::Answer(Reply::new(status).with_header(RETRY_AFTER.as_str(), seconds))
    }
}

/// A made-up response.
///
/// ```
/// # use tower_steady_test::{Fault, Reply};
/// let unavailable = Reply::new(200)
///     .with_header("content-type", "application/grpc")
///     .with_header("grpc-status", "14");
/// assert_eq!(unavailable.headers()["grpc-status"], "14");
/// let script = [Fault::Answer(unavailable), Fault::ReplaceReply(Reply::new(502))];
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply {
    status: StatusCode,
    headers: HeaderMap,
    body: Bytes,
}

impl Reply {
    /// An empty response.
    ///
    /// # Panics
    ///
    /// If `status` does not have three digits.
    pub fn new(status: u16) -> Self {
        let status = StatusCode::from_u16(status).expect("a status has three digits");
        Self { status, headers: HeaderMap::new(), body: Bytes::new() }
    }

    /// Adds a header line.
    ///
    /// # Panics
    ///
    /// If HTTP cannot carry the name or the value.
    pub fn with_header(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        let name = HeaderName::try_from(name).expect("a header name is a token");
        let value = HeaderValue::from_bytes(value.as_ref());
        self.headers.append(name, value.expect("a header value has no control characters"));
        self
    }

    /// Sets the body.
    pub fn with_body(self, body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), ..self }
    }

    /// The status.
    pub fn status(&self) -> StatusCode {
        self.status
    }

    /// The headers.
    pub fn headers(&self) -> &HeaderMap {
        &self.headers
    }
}

impl From<Reply> for Response<Bytes> {
    fn from(reply: Reply) -> Self {
        let mut response = Self::new(reply.body);
        *response.status_mut() = reply.status;
        *response.headers_mut() = reply.headers;
        response
    }
}

/// The error that stands for a [`Fault`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("injected fault: {0:?}")]
pub struct Injected(pub Fault);

/// An endless script that picks each fault with its probability, and otherwise passes. One seed
/// always gives one script.
///
/// ```
/// # use tower_steady_test::{Fault, seeded};
/// let script = seeded(7, [(0.1, Fault::DropReply), (0.05, Fault::status(503))]);
/// let dropped = script.take(1000).filter(|fault| *fault == Fault::DropReply);
/// assert!((70..130).contains(&dropped.count()));
/// ```
///
/// # Panics
///
/// If a probability is negative or NaN, or they add up to more than 1.
pub fn seeded<I>(seed: u64, odds: I) -> impl Iterator<Item = Fault> + Send + use<I>
where
    I: IntoIterator<Item = (f64, Fault)>,
{
    let mut total = 0.0;
    let mut thresholds = Vec::new();
    for (probability, fault) in odds {
        total += probability;
        assert!(
            probability >= 0.0 && total <= 1.0 + 1e-9,
            "probabilities must be at least 0 and add up to at most 1"
        );
        thresholds.push((total, fault));
    }
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    iter::repeat_with(move || {
        let draw: f64 = random.random();
        let picked = thresholds.iter().find(|(threshold, _)| draw < *threshold);
        picked.map_or(Fault::Pass, |(_, fault)| fault.clone())
    })
}
