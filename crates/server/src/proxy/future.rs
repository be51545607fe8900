use std::{
    convert::Infallible,
    mem,
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::{
    Response, StatusCode, Version,
    header::{CONTENT_LENGTH, TRANSFER_ENCODING},
};
use pin_project_lite::pin_project;
use tower_steady_core::{BoxError, Error, Outcome, Report, Stop};
use tower_steady_http::{Buffered, OutcomeExt};
use tower_steady_wire::{
    grpc,
    headers::{self, REQUEST_OUTCOME},
};

use super::{
    Proxied, ProxyBody,
    failure::{self, CallerSafety},
    proxied::Call,
    upgrade::Upgrade,
};

pin_project! {
    /// The future of a [`ProxyService`](super::ProxyService).
    #[derive(Debug)]
    pub struct ProxyFuture<F> {
        #[pin]
        pub(super) inner: Option<F>,
        pub(super) unsent: Option<Error>,
        pub(super) upgrade: Option<Box<Upgrade>>,
        pub(super) grpc: bool,
        pub(super) caller: CallerSafety,
    }
}

impl<F, R, E> Future for ProxyFuture<F>
where
    F: Future<Output = Result<Response<R>, E>>,
    E: Into<BoxError>,
{
    type Output = Result<Response<ProxyBody<R>>, Infallible>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let result = match this.inner.as_pin_mut() {
            Some(inner) => ready!(inner.poll(cx)).map_err(Error::new),
            None => Err(this.unsent.take().expect("polled after completion")),
        };
        Poll::Ready(Ok(answer(result, this.upgrade.take(), *this.grpc, *this.caller)))
    }
}

fn answer<R>(
    result: Result<Response<R>, Error>,
    upgrade: Option<Box<Upgrade>>,
    grpc: bool,
    caller: CallerSafety,
) -> Response<ProxyBody<R>> {
    let mut report = result.report();
    let result = match result {
        Ok(response) if response.status() == StatusCode::SWITCHING_PROTOCOLS => {
            let (mut head, body) = response.into_parts();
            if let Some(held) = upgrade.and_then(|upgrade| upgrade.accept(&mut head)) {
                head.extensions.remove::<Report>();
                head.extensions.insert(Proxied(Call::Tunnel(report, held)));
                let body = ProxyBody { body: Buffered::new(body), open: None };
                return Response::from_parts(head, body);
            }
            Err(unusable(&mut report))
        }
        Ok(response) if super::has_other_coding(response.headers()) => Err(unusable(&mut report)),
        other => other,
    };
    let (mut head, body) = match result {
        Ok(response) => response.map(Buffered::new).into_parts(),
        Err(error) => {
            failure::error_response(&error, &report, grpc).map(Buffered::from_bytes).into_parts()
        }
    };
    head.version = Version::default();
    let is_open = grpc && grpc::is_open(head.status, &head.headers);
    // The length is dropped in two cases. Chunked encoding overrules it. And if a gRPC upstream
    // fails, trailers end the body before that length.
    let length_is_void = is_open || headers::has(&head.headers, &TRANSFER_ENCODING);
    super::strip(&mut head.headers, |name| {
        name == REQUEST_OUTCOME || length_is_void && name == CONTENT_LENGTH
    });
    let proxied = if is_open {
        Proxied(Call::Streaming(mem::take(&mut head.extensions)))
    } else {
        // An outer layer reads a report as a sign that a handler passed on a child's response.
        head.extensions.remove::<Report>();
        failure::annotate(&mut head.headers, &report, caller);
        Proxied(Call::Ended(report))
    };
    let open = is_open.then(|| Box::new((proxied.clone(), caller)));
    head.extensions.insert(proxied);
    Response::from_parts(head, ProxyBody { body, open })
}

/// For a response that cannot be passed on. The request arrived, so it may have applied.
#[cold]
fn unusable(report: &mut Report) -> Error {
    *report =
        Report::new(Outcome::Unknown { key: None }, report.attempts, Some(Stop::NotRetryable));
    Error::new("the response has a protocol or transfer coding that was not asked for")
}
