use std::{
    convert::Infallible,
    mem,
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::{Response, Version, header::CONTENT_LENGTH};
use pin_project_lite::pin_project;
use tower_steady_core::{BoxError, Error, Report};
use tower_steady_http::{Buffered, OutcomeExt, grpc};

use super::{
    Proxied, ProxyBody,
    failure::{self, CallerSafety},
};

pin_project! {
    /// The future of a [`ProxyService`](super::ProxyService).
    #[derive(Debug)]
    pub struct ProxyFuture<F> {
        #[pin]
        pub(super) inner: Option<F>,
        pub(super) ready_error: Option<Error>,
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
            None => Err(this.ready_error.take().expect("polled after completion")),
        };
        Poll::Ready(Ok(answer(result, *this.grpc, *this.caller)))
    }
}

fn answer<R>(
    result: Result<Response<R>, Error>,
    grpc: bool,
    caller: CallerSafety,
) -> Response<ProxyBody<R>> {
    let report = result.report();
    let (mut head, body) = match result {
        Ok(response) => response.map(Buffered::new).into_parts(),
        Err(error) => {
            failure::error_response(&error, &report, grpc).map(Buffered::from_bytes).into_parts()
        }
    };
    head.version = Version::default();
    super::strip(&mut head.headers, |_| false);
    let is_open = grpc && grpc::is_open(head.status, &head.headers);
    let open = is_open.then(|| Box::new((mem::take(&mut head.extensions), caller)));
    if is_open {
        // If the upstream fails, trailers end the body before that length.
        head.headers.remove(CONTENT_LENGTH);
        head.extensions.insert(Proxied);
    } else {
        // An outer layer reads a report as a sign that a handler passed on a child's response.
        head.extensions.remove::<Report>();
        if report.stop.is_some() {
            head.extensions.insert(Proxied);
        }
        failure::annotate(&mut head.headers, &report, caller);
    }
    Response::from_parts(head, ProxyBody { body, open })
}
