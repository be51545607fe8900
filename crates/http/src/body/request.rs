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
use tower_steady_core::BoxError;
use tower_steady_internal::{Activity, lock};

use super::{
    probe::{End, Probe, Progress},
    recording::{Quota, Reader, Recording},
};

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
    kind: BodyKind,
    watched: Option<Box<WatchedUpload>>,
    probe: Option<Probe>,
    /// Dropped at the first read. The call keeps a clone, whose reference count then shows that the
    /// transport has begun to read.
    pub(crate) unread: Option<Arc<()>>,
}

struct WatchedUpload {
    activity: Activity,
    /// What is left of the last frame.
    rest: Bytes,
}

impl WatchedUpload {
    fn new(activity: Activity) -> Box<Self> {
        Box::new(Self { activity, rest: Bytes::new() })
    }

    fn piece(&mut self) -> Bytes {
        self.rest.split_to(self.rest.len().min(PIECE))
    }
}

enum BodyKind {
    Memory(Bytes),
    // The lock only makes the body `Sync`.
    Stream(Box<Mutex<UnsyncBoxBody<Bytes, BoxError>>>),
    Recorded(Reader),
}

impl BodyKind {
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

impl Default for BodyKind {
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

    #[inline]
    fn of(kind: BodyKind) -> Self {
        Self { kind, watched: None, probe: None, unread: None }
    }

    /// A cheap clone of the body's bytes. `None` if the body is a stream, or a frame of it has been
    /// partly read.
    #[inline]
    pub fn to_bytes(&self) -> Option<Bytes> {
        let BodyKind::Memory(bytes) = &self.kind else { return None };
        self.probe.iter().for_each(Probe::measured);
        self.is_between_frames().then(|| bytes.clone())
    }

    /// The whole body, if it is in memory.
    ///
    /// # Errors
    ///
    /// Otherwise, the body itself.
    #[inline]
    pub fn into_bytes(self) -> Result<Bytes, Self> {
        self.to_bytes().ok_or(self)
    }

    /// Where reading the body reports progress, to hold off the call's idle limit. A transport
    /// that takes [the bytes](Self::into_bytes) instead must report it itself.
    pub fn activity(&self) -> Option<Activity> {
        self.watched.as_ref().map(|watched| watched.activity.clone())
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
        if let Some(text) = any.downcast_mut::<String>() {
            return mem::take(text).into();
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
        Self::of(BodyKind::Stream(Box::new(Mutex::new(stream))))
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

    /// Reports the upload's progress to the `Activity` that `watch` returns, unless the body is too
    /// small to take any time.
    #[inline]
    pub(crate) fn watch(&mut self, watch: impl FnOnce() -> Option<Activity>) {
        if !matches!(&self.kind, BodyKind::Memory(bytes) if bytes.len() <= PIECE)
            && let Some(activity) = watch()
        {
            if self.watched.is_some() {
                // A stack further out is watching too.
                *self = Self::stream(mem::replace(self, Self::empty()).boxed_unsync());
            }
            self.watched = Some(WatchedUpload::new(activity));
        }
    }

    /// Starts keeping the body, within `quota`. With `probe`, the latest attempt's progress is kept
    /// too, until two attempts overlap.
    #[inline]
    pub(crate) fn save(&mut self, quota: &Arc<Quota>, probe: bool) -> SavedBody {
        self.probe = probe.then(Probe::default);
        let kept = match &self.kind {
            BodyKind::Memory(bytes) => Kept::Memory(bytes.clone()),
            BodyKind::Stream(_) | BodyKind::Recorded(_) => {
                let source = match mem::take(&mut self.kind) {
                    BodyKind::Stream(stream) => {
                        stream.into_inner().unwrap_or_else(PoisonError::into_inner)
                    }
                    recorded => Self::of(recorded).boxed_unsync(),
                };
                let (recording, reader) = Recording::start(source, quota.clone());
                self.kind = BodyKind::Recorded(reader);
                Kept::Recorded(recording)
            }
        };
        SavedBody { kept, activity: self.activity(), probe: self.probe.clone() }
    }
}

impl From<Bytes> for Body {
    #[inline]
    fn from(bytes: Bytes) -> Self {
        Self::of(BodyKind::Memory(bytes))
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
        self.unread = None;
        if let Some(probe) = &self.probe {
            probe.read(self.is_end_stream())?;
        }
        let Self { kind, watched, .. } = &mut *self;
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
        // A probed body never says that it has ended before it is read. hyper would then not read
        // an empty body, and only a read shows that the request has its stream.
        self.probe.as_ref().is_none_or(Probe::was_read)
            && self.rest() == 0
            && match &self.kind {
                BodyKind::Memory(bytes) => bytes.is_empty(),
                BodyKind::Stream(stream) => lock(stream).is_end_stream(),
                BodyKind::Recorded(reader) => reader.is_end_stream(),
            }
    }

    fn size_hint(&self) -> SizeHint {
        self.probe.iter().for_each(Probe::measured);
        let unread = match &self.kind {
            BodyKind::Memory(bytes) => SizeHint::with_exact(bytes.len() as u64),
            BodyKind::Stream(stream) => lock(stream).size_hint(),
            BodyKind::Recorded(reader) => reader.size_hint(),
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
    probe: Option<Probe>,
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

impl Drop for SavedBody {
    #[inline]
    fn drop(&mut self) {
        self.end_attempt(End::Abandoned);
    }
}

impl SavedBody {
    /// The same body from its start, unless it was not kept whole.
    pub(crate) fn replay(&mut self) -> Option<Body> {
        let kind = match &self.kept {
            Kept::Memory(bytes) => BodyKind::Memory(bytes.clone()),
            Kept::Recorded(recording) => BodyKind::Recorded(recording.replay()?),
        };
        // An earlier attempt that is still open must not be judged by this one's progress.
        self.probe = self.probe.take().filter(Probe::has_ended).map(|_| Probe::default());
        let watched = self.activity.clone().map(WatchedUpload::new);
        Some(Body { kind, watched, probe: self.probe.clone(), unread: None })
    }

    /// Notes how the latest attempt has ended.
    #[inline]
    pub(crate) fn end_attempt(&self, end: End) {
        self.probe.iter().for_each(|probe| probe.end(end));
    }

    /// How far the transport got with the latest attempt's body.
    pub(crate) fn progress(&self) -> Progress {
        self.probe.as_ref().map_or(Progress::Unknown, Probe::progress)
    }

    /// Whether `test` is true of all the data that may have been sent. False if some of that data
    /// was not kept.
    pub(crate) fn sent_data_is(&self, test: impl FnOnce(&[Bytes]) -> bool) -> bool {
        match &self.kept {
            Kept::Memory(bytes) => test(std::slice::from_ref(bytes)),
            Kept::Recorded(recording) => recording.data_is(test),
        }
    }

    /// The whole body, if it came in memory.
    pub(crate) fn in_memory(&self) -> Option<Bytes> {
        if let Kept::Memory(bytes) = &self.kept { Some(bytes.clone()) } else { None }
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

    /// Whether the whole body is in memory, so that several attempts can send it at once.
    pub(crate) fn is_complete(&self) -> bool {
        self.recording().is_none_or(Recording::is_complete)
    }

    /// Whether the transport is waiting for more of the caller's stream.
    pub(crate) fn awaits_source(&self) -> bool {
        self.recording().is_some_and(Recording::awaits_source)
    }

    /// Whether the caller's own stream failed.
    pub(crate) fn has_failed(&self) -> bool {
        self.recording().is_some_and(Recording::has_failed)
    }
}
