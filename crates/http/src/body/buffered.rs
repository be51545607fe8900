use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Bytes, BytesMut};
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use tower_steady_core::BoxError;

/// Sees each frame, error or end that a body's reader gets.
pub(crate) trait FrameObserver: Send + Sync {
    fn see(&mut self, next: Option<&Result<Frame<Bytes>, BoxError>>);

    /// Called when the reader has to wait for the next frame.
    fn pending(&mut self) {}
}

pin_project! {
    /// A body whose start may have been read ahead. Its reader still gets all of it: data,
    /// trailers, and any error.
    pub struct Buffered<B> {
        // The body stays here, unboxed, until something reads ahead.
        #[pin]
        untouched: Option<B>,
        ahead: Option<Box<Ahead<B>>>,
        observer: Option<Box<dyn FrameObserver>>,
    }
}

struct Ahead<B> {
    data: BytesMut,
    rest: Option<Pin<Box<B>>>,
    /// The trailers or the error that ended the body, if either did.
    end: Option<Result<HeaderMap, BoxError>>,
    /// How far to read ahead, if the whole body is wanted.
    limit: Option<usize>,
}

impl<B> Ahead<B> {
    fn new(data: BytesMut, rest: Option<B>) -> Box<Self> {
        Box::new(Self { data, rest: rest.map(Box::pin), end: None, limit: None })
    }
}

impl<B> Buffered<B> {
    /// Wraps `body`, and reads nothing yet.
    #[inline]
    pub fn new(body: B) -> Self {
        Self { untouched: Some(body), ahead: None, observer: None }
    }

    /// A body made of `data` alone.
    pub fn from_bytes(data: Bytes) -> Self {
        Self { untouched: None, ahead: Some(Ahead::new(data.into(), None)), observer: None }
    }

    /// A body that fails with `error` when it is read.
    pub(crate) fn from_error(error: BoxError) -> Self {
        let mut this = Self::from_bytes(Bytes::new());
        this.ahead().end = Some(Err(error));
        this
    }

    /// A body that is read ahead to its end, unless it is longer than `limit`.
    pub(crate) fn collecting(body: B, limit: usize) -> Self {
        let mut this = Self::new(body);
        this.ahead().limit = Some(limit);
        this
    }

    #[inline]
    pub(crate) fn is_untouched(&self) -> bool {
        self.ahead.is_none()
    }

    #[inline]
    pub(crate) fn collection_limit(&self) -> Option<usize> {
        self.ahead.as_ref()?.limit
    }

    /// Shows `observer` all that the reader gets.
    pub(crate) fn observe(&mut self, observer: impl FrameObserver + 'static) {
        self.observer = Some(Box::new(observer));
    }

    fn ahead(&mut self) -> &mut Ahead<B> {
        self.ahead.get_or_insert_with(|| Ahead::new(BytesMut::new(), self.untouched.take()))
    }

    /// Ends a body made by [`from_bytes`](Self::from_bytes) with `trailers`.
    pub fn with_trailers(mut self, trailers: HeaderMap) -> Self {
        if let Some(ahead) = &mut self.ahead {
            ahead.end = Some(Ok(trailers));
        }
        self
    }

    /// What has been read ahead.
    pub(crate) fn data(&self) -> &[u8] {
        self.ahead.as_ref().map_or(&[], |ahead| &ahead.data)
    }

    /// The trailers or the error, if reading ahead got that far.
    pub(crate) fn end(&self) -> Option<&Result<HeaderMap, BoxError>> {
        self.ahead.as_ref()?.end.as_ref()
    }

    /// Whether reading ahead reached the end, or an error.
    pub fn is_drained(&self) -> bool {
        self.ahead.as_ref().is_some_and(|ahead| ahead.rest.is_none())
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> Buffered<B> {
    /// Reads ahead to the end, or to the first frame that takes it past its own limit, or `limit`.
    pub fn poll_fill(&mut self, limit: usize, cx: &mut Context<'_>) -> Poll<()> {
        let ahead = self.ahead();
        let limit = ahead.limit.unwrap_or(limit);
        while let Some(rest) = ahead.rest.as_mut().filter(|_| ahead.data.len() <= limit) {
            match ready!(rest.as_mut().poll_frame(cx)).map(|frame| frame.map(Frame::into_data)) {
                Some(Ok(Ok(data))) => ahead.data.extend_from_slice(&data),
                Some(Ok(Err(frame))) => {
                    (ahead.rest, ahead.end) = (None, frame.into_trailers().ok().map(Ok))
                }
                Some(Err(error)) => (ahead.rest, ahead.end) = (None, Some(Err(error.into()))),
                None => ahead.rest = None,
            }
        }
        Poll::Ready(())
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> Body for Buffered<B> {
    type Data = Bytes;
    type Error = BoxError;

    #[inline]
    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let this = self.project();
        let next = match (this.ahead.as_deref_mut(), this.untouched.as_pin_mut()) {
            (None, Some(body)) => body.poll_frame(cx).map_err(Into::into),
            (None, None) => Poll::Ready(None),
            (Some(Ahead { data, rest, end, .. }), _) => match rest {
                _ if !data.is_empty() => Poll::Ready(Some(Ok(Frame::data(data.split().freeze())))),
                Some(rest) => rest.as_mut().poll_frame(cx).map_err(Into::into),
                None => Poll::Ready(end.take().map(|end| end.map(Frame::trailers))),
            },
        };
        match (this.observer, &next) {
            (Some(observer), Poll::Ready(next)) => observer.see(next.as_ref()),
            (Some(observer), Poll::Pending) => observer.pending(),
            (None, _) => {}
        }
        next
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        match self.ahead.as_deref() {
            None => self.untouched.as_ref().is_none_or(B::is_end_stream),
            Some(Ahead { data, rest, end, .. }) => {
                data.is_empty() && end.is_none() && rest.as_deref().is_none_or(B::is_end_stream)
            }
        }
    }

    fn size_hint(&self) -> SizeHint {
        // No exact length is given with trailers or an error. It would make a broken body look
        // whole, or stop HTTP/1 from sending the trailers.
        if self.end().is_some() {
            return SizeHint::new();
        }
        let source = self.untouched.as_ref().or_else(|| self.ahead.as_ref()?.rest.as_deref());
        let rest = source.map_or(Some(0), |source| source.size_hint().exact());
        rest.map_or_else(SizeHint::new, |rest| {
            SizeHint::with_exact(rest.saturating_add(self.data().len() as u64))
        })
    }
}

impl<B> Default for Buffered<B> {
    fn default() -> Self {
        Self { untouched: None, ahead: None, observer: None }
    }
}

impl<B> fmt::Debug for Buffered<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffered").finish_non_exhaustive()
    }
}
