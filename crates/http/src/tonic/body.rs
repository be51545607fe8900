use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{HeaderMap, Response, StatusCode};
use http_body::{Body, Frame};
use pin_project_lite::pin_project;
use tonic::Status;
use tower_steady_core::{BoxError, Error, Report, Stop};
use tower_steady_wire::grpc;

use super::status;
use crate::{OutcomeExt, client::StreamReport};

pin_project! {
    /// A response's body, which ends in a status that carries the call's report.
    pub struct ResponseBody<B> {
        #[pin]
        body: Option<B>,
        // `None` once the status has been given.
        awaited: Option<Awaited>,
    }
}

enum Awaited {
    Open(StreamReport),
    Collected(Report),
}

impl Awaited {
    fn report(self) -> Report {
        match self {
            Self::Open(stream) => stream.report(),
            Self::Collected(report) => report,
        }
    }
}

pub(super) fn wrap<B>(mut response: Response<B>) -> Response<ResponseBody<B>> {
    let http_status = response.status();
    let awaited = if !grpc::is_open(http_status, response.headers()) {
        let report = response.report();
        status::complete(response.headers_mut(), http_status, || report);
        None
    } else {
        // tonic merges the head into a unary call's status.
        response.headers_mut().remove(status::REPORT);
        let stream = response.extensions().get::<StreamReport>().cloned();
        Some(stream.map_or_else(|| Awaited::Collected(response.report()), Awaited::Open))
    };
    response.map(|body| ResponseBody { body: Some(body), awaited })
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let this = self.project();
        let (Some(body), Some(_)) = (this.body.as_pin_mut(), &this.awaited) else {
            return Poll::Ready(None);
        };
        let end = match ready!(body.poll_frame(cx)) {
            Some(Ok(frame)) => match frame.into_trailers() {
                Ok(trailers) => Ok(trailers),
                Err(data) => return Poll::Ready(Some(Ok(data))),
            },
            Some(Err(error)) => Err(Error::new(error)),
            None => Ok(HeaderMap::new()),
        };
        Poll::Ready(this.awaited.take().map(|awaited| match end {
            Ok(mut trailers) => {
                status::complete(&mut trailers, StatusCode::OK, || awaited.report());
                Ok(Frame::trailers(trailers))
            }
            Err(error) => {
                let mut report = awaited.report();
                if error.is_timeout() {
                    report.stop = Some(Stop::Deadline);
                }
                Err(status::from_error(error.with_report(report)))
            }
        }))
    }

    fn is_end_stream(&self) -> bool {
        self.awaited.is_none()
    }
}

// A generated client's `with_interceptor` asks for it.
impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self { body: None, awaited: None }
    }
}

impl<B> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}
