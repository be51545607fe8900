//! A call's result, as the proxy's caller gets it.

use std::{
    convert::Infallible,
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::{HeaderMap, HeaderValue, Response, Version};
use pin_project_lite::pin_project;
use tower_steady_core::{BoxError, Error, Outcome, Report, Stop};

use crate::{
    Buffered, OutcomeExt, Problem,
    headers::{self, IDEMPOTENCY_KEY, REQUEST_OUTCOME},
};

pin_project! {
    /// The future of a [`ProxyService`](super::ProxyService).
    #[derive(Debug)]
    pub struct ProxyFuture<F> {
        #[pin]
        pub(super) inner: Option<F>,
        pub(super) unready: Option<Error>,
        pub(super) grpc: bool,
    }
}

impl<F, R, E> Future for ProxyFuture<F>
where
    F: Future<Output = Result<Response<R>, E>>,
    E: Into<BoxError>,
{
    type Output = Result<Response<Buffered<R>>, Infallible>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let result = match this.inner.as_pin_mut() {
            Some(inner) => ready!(inner.poll(cx)).map_err(Error::new),
            None => Err(this.unready.take().expect("polled after completion")),
        };
        let report = result.report();
        let mut response = result.map_or_else(|error| stand_in(&error, *this.grpc), pass_on);
        if report.outcome != Outcome::Succeeded {
            describe(response.headers_mut(), &report);
        }
        Poll::Ready(Ok(response))
    }
}

fn pass_on<R>(mut response: Response<R>) -> Response<Buffered<R>> {
    // An inbound layer would take a response with a report for a child's, and doubt its outcome.
    response.extensions_mut().remove::<Report>();
    super::strip(response.headers_mut(), |_| false);
    *response.version_mut() = Version::default();
    response.map(Buffered::new)
}

/// The error's own text stays out of the answer, since it may hold an address or a secret.
#[cold]
fn stand_in<R>(error: &Error, grpc: bool) -> Response<Buffered<R>> {
    let timed_out = error.is_timeout()
        || error.find::<tower::timeout::error::Elapsed>().is_some()
        || error.find::<io::Error>().is_some_and(|io| io.kind() == io::ErrorKind::TimedOut);
    let (problem, what) = if timed_out {
        (Problem::DeadlineExceeded, "did not answer in time")
    } else {
        (Problem::BadGateway, "gave no response")
    };
    let detail = format!("The dependency {what} ({}).", error.report());
    problem.response(grpc, &detail).map(Buffered::from_bytes)
}

#[cold]
fn describe(fields: &mut HeaderMap, report: &Report) {
    headers::set(fields, REQUEST_OUTCOME, Some(HeaderValue::from_static(report.outcome.as_str())));
    // A caller has no other way to learn a key that the stack made, and to reconcile by it.
    if let Outcome::Unknown { key: Some(key) } = &report.outcome {
        headers::set(fields, IDEMPOTENCY_KEY, Some(headers::key_value(key)));
    }
    // What this stack dared not repeat, the caller must not repeat either.
    let could_apply_twice =
        report.outcome.is_unknown() && report.stop == Some(Stop::UnsafeToRepeat);
    if report.retries_spent() || could_apply_twice {
        headers::forbid_retry(fields);
    }
}
