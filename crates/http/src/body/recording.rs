//! A streamed body that is recorded as it is sent, so that a later attempt can replay what went
//! and then read on. Nothing is read ahead: a bidirectional stream would hang.

use std::{
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::combinators::UnsyncBoxBody;
use tower_steady_core::BoxError;
use tower_steady_internal::lock;

/// How much of one dependency's streamed bodies may be kept.
#[derive(Debug)]
pub(crate) struct Quota {
    per_request: usize,
    free: AtomicUsize,
}

impl Quota {
    pub(crate) fn new(per_request: usize, total: usize) -> Self {
        Self { per_request, free: AtomicUsize::new(total) }
    }
}

/// What a frame is charged beyond its bytes, so that a flood of tiny ones is bounded too.
const FRAME_OVERHEAD: usize = 64;

#[derive(Debug, thiserror::Error)]
#[error("the request body has passed to a later attempt, or has already failed")]
struct Unavailable;

struct SharedRecording {
    source: UnsyncBoxBody<Bytes, BoxError>,
    state: SourceState,
    hint: SizeHint,
    frames: Vec<Bytes>,
    trailers: Option<HeaderMap>,
    bytes: usize,
    charged: usize,
    quota: Arc<Quota>,
    /// Whether `frames` holds everything that the source has given.
    whole: bool,
    /// Whether another attempt could still need the recording.
    wanted: bool,
    /// The one reader that may read from the source, and its waker while it waits there.
    newest: u32,
    waker: Option<Waker>,
}

#[derive(Clone, Copy, PartialEq)]
enum SourceState {
    Open,
    Ended,
    Failed,
}

impl SharedRecording {
    fn keep(&mut self, data: &Bytes) {
        if !self.whole || data.is_empty() {
            return;
        }
        // A body that arrives in one piece was in memory already, and sharing it costs nothing.
        let shared = self.frames.is_empty() && self.state == SourceState::Ended;
        let cost = if shared { 0 } else { data.len() + FRAME_OVERHEAD };
        self.bytes += data.len();
        if self.wanted
            && (shared || self.bytes <= self.quota.per_request)
            && self.quota.free.fetch_update(Relaxed, Relaxed, |free| free.checked_sub(cost)).is_ok()
        {
            self.charged += cost;
            self.frames.push(data.clone());
        } else {
            self.discard();
        }
    }

    fn discard(&mut self) {
        (self.whole, self.frames) = (false, Vec::new());
        self.quota.free.fetch_add(std::mem::take(&mut self.charged), Relaxed);
    }

    fn is_complete(&self) -> bool {
        self.whole && self.state == SourceState::Ended
    }
}

impl Drop for SharedRecording {
    fn drop(&mut self) {
        self.discard();
    }
}

/// The call's hold on a recording. Dropping it stops the recording, not the body.
pub(super) struct Recording(Arc<Mutex<SharedRecording>>);

impl Recording {
    pub(super) fn start(
        source: UnsyncBoxBody<Bytes, BoxError>,
        quota: Arc<Quota>,
    ) -> (Self, Reader) {
        let shared = Arc::new(Mutex::new(SharedRecording {
            hint: source.size_hint(),
            source,
            state: SourceState::Open,
            frames: Vec::new(),
            trailers: None,
            bytes: 0,
            charged: 0,
            quota,
            whole: true,
            wanted: true,
            newest: 0,
            waker: None,
        }));
        (Self(shared.clone()), Reader::new(shared, 0))
    }

    /// Makes a reader that starts at the beginning. Earlier readers can no longer read from the
    /// source.
    pub(super) fn replay(&self) -> Option<Reader> {
        let mut shared = lock(&self.0);
        if !shared.whole {
            return None;
        }
        shared.newest += 1;
        let (reader, superseded) =
            (Reader::new(self.0.clone(), shared.newest), shared.waker.take());
        drop(shared);
        superseded.into_iter().for_each(Waker::wake);
        Some(reader)
    }

    pub(super) fn is_replayable(&self) -> bool {
        lock(&self.0).whole
    }

    pub(super) fn is_complete(&self) -> bool {
        lock(&self.0).is_complete()
    }

    pub(super) fn data_is(&self, test: impl FnOnce(&[Bytes]) -> bool) -> bool {
        let shared = lock(&self.0);
        shared.whole && test(&shared.frames)
    }

    pub(super) fn awaits_source(&self) -> bool {
        lock(&self.0).waker.is_some()
    }

    pub(super) fn has_failed(&self) -> bool {
        lock(&self.0).state == SourceState::Failed
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        lock(&self.0).wanted = false;
    }
}

/// One attempt's place in a recording.
pub(super) struct Reader {
    shared: Arc<Mutex<SharedRecording>>,
    id: u32,
    next_frame: u32,
    sent_bytes: u64,
    sent_trailers: bool,
}

impl Reader {
    fn new(shared: Arc<Mutex<SharedRecording>>, id: u32) -> Self {
        Self { shared, id, next_frame: 0, sent_bytes: 0, sent_trailers: false }
    }

    /// A reader that has been replaced must fail. If it ended cleanly, the server would take part
    /// of the body for the whole.
    fn may_read(&self, shared: &SharedRecording) -> bool {
        shared.is_complete() || (self.id == shared.newest && shared.state != SourceState::Failed)
    }

    pub(super) fn poll_frame(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let mut shared = lock(&self.shared);
        if !self.may_read(&shared) {
            return Poll::Ready(Some(Err(Unavailable.into())));
        }
        let frame = if let Some(data) = shared.frames.get(self.next_frame as usize) {
            self.next_frame += 1;
            Frame::data(data.clone())
        } else if shared.state == SourceState::Ended {
            let Some(trailers) = shared.trailers.clone().filter(|_| !self.sent_trailers) else {
                return Poll::Ready(None);
            };
            Frame::trailers(trailers)
        } else {
            let Poll::Ready(next) = Pin::new(&mut shared.source).poll_frame(cx) else {
                shared.waker = Some(cx.waker().clone());
                return Poll::Pending;
            };
            shared.waker = None;
            match next {
                Some(Ok(frame)) => {
                    if frame.is_trailers() || shared.source.is_end_stream() {
                        (shared.state, shared.trailers) =
                            (SourceState::Ended, frame.trailers_ref().cloned());
                    }
                    frame.data_ref().into_iter().for_each(|data| shared.keep(data));
                    self.next_frame = shared.frames.len() as u32;
                    frame
                }
                Some(Err(error)) => {
                    shared.state = SourceState::Failed;
                    shared.discard();
                    return Poll::Ready(Some(Err(error)));
                }
                None => {
                    shared.state = SourceState::Ended;
                    return Poll::Ready(None);
                }
            }
        };
        self.sent_bytes += frame.data_ref().map_or(0, |data| data.len() as u64);
        self.sent_trailers |= frame.is_trailers();
        Poll::Ready(Some(Ok(frame)))
    }

    pub(super) fn is_end_stream(&self) -> bool {
        let shared = lock(&self.shared);
        self.may_read(&shared)
            && shared.state == SourceState::Ended
            && self.next_frame as usize >= shared.frames.len()
            && (self.sent_trailers || shared.trailers.is_none())
    }

    pub(super) fn size_hint(&self) -> SizeHint {
        let exact = lock(&self.shared).hint.exact();
        exact.map_or_else(SizeHint::new, |length| {
            SizeHint::with_exact(length.saturating_sub(self.sent_bytes))
        })
    }
}
