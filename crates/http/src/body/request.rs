use std::{
    any::Any,
    fmt, mem,
    pin::Pin,
    sync::{Arc, Mutex, PoisonError},
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use http_body::{Body as HttpBody, Frame, SizeHint};
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use tower_steady_core::{BoxError, layer::lock};
use tower_steady_deadline::Activity;

use super::recording::{Quota, Reader, Recording};

/// The transport takes large frames in pieces of this size when their progress is watched.
const PIECE: usize = 256 << 10;

/// The request body that the stack gives to the transport. Any other body converts to it.
///
/// It is not `Default`, so that tower-http's `FollowRedirect` cannot go inside the stack: there, a
/// refused connection on a later hop would pass for proof that the write was never sent. Follow
/// redirects outside the stack.
///
/// ```compile_fail
/// let _ = tower_steady_http::Body::default();
/// ```
pub struct Body {
    kind: Kind,
    watched: Option<Box<Watched>>,
}

struct Watched {
    activity: Activity,
    /// What is left of the last frame.
    rest: Bytes,
}

impl Watched {
    fn new(activity: Activity) -> Box<Self> {
        Box::new(Self { activity, rest: Bytes::new() })
    }

    fn piece(&mut self) -> Bytes {
        self.rest.split_to(self.rest.len().min(PIECE))
    }
}

enum Kind {
    Memory(Bytes),
    // The lock only makes the body `Sync`.
    Stream(Box<Mutex<UnsyncBoxBody<Bytes, BoxError>>>),
    Recorded(Reader),
}

impl Kind {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        match self {
            Self::Memory(bytes) if bytes.is_empty() => Poll::Ready(None),
            Self::Memory(bytes) => Poll::Ready(Some(Ok(Frame::data(mem::take(bytes))))),
            Self::Stream(stream) => {
                Pin::new(stream.get_mut().unwrap_or_else(PoisonError::into_inner)).poll_frame(cx)
            }
            Self::Recorded(reader) => reader.poll_frame(cx),
        }
    }
}

impl Default for Kind {
    fn default() -> Self {
        Self::Memory(Bytes::new())
    }
}

impl Body {
    /// A body with nothing in it.
    #[inline]
    pub fn empty() -> Self {
        Bytes::new().into()
    }

    /// A share of the whole body, if it is in memory and its progress need not be watched.
    #[inline]
    pub fn to_bytes(&self) -> Option<Bytes> {
        match (&self.kind, &self.watched) {
            (Kind::Memory(bytes), None) => Some(bytes.clone()),
            _ => None,
        }
    }

    /// The whole body, on the terms of [`to_bytes`](Self::to_bytes).
    ///
    /// # Errors
    ///
    /// Otherwise, the body itself.
    #[inline]
    pub fn into_bytes(self) -> Result<Bytes, Self> {
        match self {
            Self { kind: Kind::Memory(bytes), watched: None } => Ok(bytes),
            other => Err(other),
        }
    }

    /// Wraps `body`, without reading from a stream.
    #[inline]
    pub fn new<B>(mut body: B) -> Self
    where
        B: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let any: &mut dyn Any = &mut body;
        if let Some(ours) = any.downcast_mut::<Self>()
            && ours.is_between_frames()
        {
            return mem::replace(ours, Self::empty());
        }
        if let Some(full) = any.downcast_mut::<Full<Bytes>>()
            && let Poll::Ready(Some(Ok(frame))) =
                Pin::new(full).poll_frame(&mut Context::from_waker(Waker::noop()))
        {
            return frame.into_data().unwrap_or_default().into();
        }
        if body.is_end_stream() {
            return Self::empty();
        }
        Self::stream(body.map_err(Into::into).boxed_unsync())
    }

    fn stream(stream: UnsyncBoxBody<Bytes, BoxError>) -> Self {
        Self { kind: Kind::Stream(Box::new(Mutex::new(stream))), watched: None }
    }

    /// Whether no frame has been left half given out.
    #[inline]
    fn is_between_frames(&self) -> bool {
        self.rest() == 0
    }

    #[inline]
    fn rest(&self) -> usize {
        self.watched.as_ref().map_or(0, |watched| watched.rest.len())
    }

    /// Reports progress to what `watch` gives, unless the body is too small to take any time.
    #[inline]
    pub(crate) fn watch(&mut self, watch: impl FnOnce() -> Option<Activity>) {
        if !matches!(&self.kind, Kind::Memory(bytes) if bytes.len() <= PIECE)
            && let Some(activity) = watch()
        {
            if self.watched.is_some() {
                // A stack further out is watching too.
                *self = Self::stream(mem::replace(self, Self::empty()).boxed_unsync());
            }
            self.watched = Some(Watched::new(activity));
        }
    }

    /// Starts keeping the body, within `quota`.
    #[inline]
    pub(crate) fn save(&mut self, quota: &Arc<Quota>) -> SavedBody {
        let kept = match &self.kind {
            Kind::Memory(bytes) => Kept::Memory(bytes.clone()),
            Kind::Stream(_) | Kind::Recorded(_) => {
                let source = Self { kind: mem::take(&mut self.kind), watched: None };
                let (recording, reader) = Recording::start(source, quota.clone());
                self.kind = Kind::Recorded(reader);
                Kept::Recorded(recording)
            }
        };
        SavedBody { kept, activity: self.watched.as_ref().map(|watched| watched.activity.clone()) }
    }
}

impl From<Bytes> for Body {
    #[inline]
    fn from(bytes: Bytes) -> Self {
        Self { kind: Kind::Memory(bytes), watched: None }
    }
}

impl From<String> for Body {
    fn from(text: String) -> Self {
        Bytes::from(text).into()
    }
}

impl From<&'static str> for Body {
    fn from(text: &'static str) -> Self {
        Bytes::from(text).into()
    }
}

impl From<Vec<u8>> for Body {
    fn from(bytes: Vec<u8>) -> Self {
        Bytes::from(bytes).into()
    }
}

impl HttpBody for Body {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self { kind, watched } = &mut *self;
        let Some(watched) = watched else { return kind.poll_frame(cx) };
        let next = if watched.rest.is_empty() {
            let mut cut = |data| {
                watched.rest = data;
                watched.piece()
            };
            ready!(kind.poll_frame(cx)).map(|next| next.map(|frame| frame.map_data(&mut cut)))
        } else {
            Some(Ok(Frame::data(watched.piece())))
        };
        watched.activity.touch();
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        self.rest() == 0
            && match &self.kind {
                Kind::Memory(bytes) => bytes.is_empty(),
                Kind::Stream(stream) => lock(stream).is_end_stream(),
                Kind::Recorded(reader) => reader.is_end_stream(),
            }
    }

    fn size_hint(&self) -> SizeHint {
        let unread = match &self.kind {
            Kind::Memory(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Kind::Stream(stream) => lock(stream).size_hint(),
            Kind::Recorded(reader) => reader.size_hint(),
        };
        unread + SizeHint::with_exact(self.rest() as u64)
    }
}

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Body").finish_non_exhaustive()
    }
}

/// What is kept of a [`Body`] for later attempts.
#[derive(Default)]
pub(crate) struct SavedBody {
    kept: Kept,
    activity: Option<Activity>,
}

enum Kept {
    Memory(Bytes),
    Recorded(Recording),
}

impl Default for Kept {
    fn default() -> Self {
        Self::Memory(Bytes::new())
    }
}

impl SavedBody {
    /// The same body from its start, unless it was not kept whole.
    pub(crate) fn replay(&self) -> Option<Body> {
        let kind = match &self.kept {
            Kept::Memory(bytes) => Kind::Memory(bytes.clone()),
            Kept::Recorded(recording) => Kind::Recorded(recording.replay()?),
        };
        Some(Body { kind, watched: self.activity.clone().map(Watched::new) })
    }

    fn recording(&self) -> Option<&Recording> {
        match &self.kept {
            Kept::Memory(_) => None,
            Kept::Recorded(recording) => Some(recording),
        }
    }

    pub(crate) fn is_replayable(&self) -> bool {
        self.recording().is_none_or(Recording::is_replayable)
    }

    /// Whether all of it is in memory, so that several attempts can send it at once.
    pub(crate) fn is_complete(&self) -> bool {
        self.recording().is_none_or(Recording::is_complete)
    }

    /// Whether the caller's own stream failed.
    pub(crate) fn has_failed(&self) -> bool {
        self.recording().is_some_and(Recording::has_failed)
    }
}
