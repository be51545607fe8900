use std::{
    fmt, mem,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Frame, SizeHint};
use http_body_util::{BodyExt, combinators::UnsyncBoxBody};
use tower_steady_core::BoxError;

/// The body of requests and responses that have been through the dedupe layer.
#[derive(Default)]
pub struct Body {
    pub(super) data: Bytes,
    pub(super) trailers: Option<HeaderMap>,
    /// What was not read ahead.
    pub(super) rest: Option<UnsyncBoxBody<Bytes, BoxError>>,
}

/// Any body that the layer can take.
pub trait AnyBody: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static {}
impl<B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static> AnyBody for B {}

impl Body {
    pub(super) fn new(body: impl AnyBody) -> Self {
        Self { rest: Some(body.map_err(Into::into).boxed_unsync()), ..Self::default() }
    }

    /// Reads to the end, or until more than `limit` bytes are known to come.
    pub(super) async fn read(body: impl AnyBody, limit: usize) -> Result<Self, BoxError> {
        let (mut body, mut read, mut joined) = (Box::pin(body), Self::default(), Vec::new());
        loop {
            let length = (read.data.len() + joined.len()) as u64;
            if length.saturating_add(body.size_hint().lower()) > limit as u64 {
                read.rest = Self::new(body).rest;
                break;
            }
            let Some(frame) = body.frame().await else { break };
            match frame.map_err(Into::into)?.into_data() {
                Ok(data) if length == 0 => read.data = data,
                Ok(data) => {
                    joined.extend_from_slice(&mem::take(&mut read.data));
                    joined.extend_from_slice(&data);
                }
                Err(frame) => read.trailers = frame.into_trailers().ok(),
            }
        }
        if !joined.is_empty() {
            read.data = joined.into();
        }
        Ok(read)
    }
}

impl From<Bytes> for Body {
    fn from(data: Bytes) -> Self {
        Self { data, ..Self::default() }
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if !self.data.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(mem::take(&mut self.data)))));
        }
        match &mut self.rest {
            Some(rest) => Pin::new(rest).poll_frame(cx),
            None => Poll::Ready(self.trailers.take().map(Frame::trailers).map(Ok)),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.data.is_empty()
            && self.trailers.is_none()
            && self.rest.as_ref().is_none_or(UnsyncBoxBody::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let rest = match (&self.rest, &self.trailers) {
            (Some(rest), _) => rest.size_hint(),
            (None, Some(_)) => SizeHint::new(),
            (None, None) => SizeHint::with_exact(0),
        };
        rest + SizeHint::with_exact(self.data.len() as u64)
    }
}

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Body").finish_non_exhaustive()
    }
}
