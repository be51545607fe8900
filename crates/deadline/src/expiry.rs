use std::{
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
    thread::LocalKey,
    time::Duration,
};

use tower_steady_core::{
    TimedOut,
    layer::{Deadline, Moment, Pool, Pooled, Recycle, Timer, lock},
};

/// Well above one step of any system's coarse clock.
pub(crate) const COARSE_STEP: Duration = Duration::from_millis(50);

/// When a request's body last moved.
#[derive(Clone, Debug, Default)]
pub struct Activity(Arc<Mutex<Option<Moment>>>);

impl Activity {
    /// Notes that it just did.
    pub fn touch(&self) {
        *lock(&self.0) = Some(Moment::now());
    }
}

/// A running deadline.
#[derive(Debug)]
pub struct Expiry(pub(crate) Pooled<Clock>);

/// In a reused box, which keeps its timer for the next call.
#[derive(Debug)]
pub(crate) struct Clock {
    pub(crate) deadline: Deadline,
    pub(crate) upload: Option<Activity>,
    pub(crate) timer: Timer,
    pub(crate) head_only: bool,
    pub(crate) polled: bool,
    /// Whether the inner future may be polled once time is up: it has started, or has a retry
    /// layer that will only report.
    pub(crate) has_last_word: bool,
    /// Whether the idle limit is counting. A reader's own slowness is not the dependency's silence.
    waiting: bool,
    pieces: u8,
    /// The coarse clock at the last call's first poll, unless this call has little time.
    pub(crate) tick: Option<coarsetime::Instant>,
}

thread_local! {
    static SPARE: Pool<Clock> = const { Pool::new(Vec::new()) };
}

impl Default for Clock {
    fn default() -> Self {
        Self {
            deadline: Deadline::total(Moment::default(), Duration::ZERO),
            upload: None,
            timer: Timer::default(),
            head_only: false,
            polled: false,
            has_last_word: false,
            waiting: false,
            pieces: 0,
            tick: None,
        }
    }
}

impl Recycle for Clock {
    const POOL: &'static LocalKey<Pool<Self>> = &SPARE;

    #[inline]
    fn clear(&mut self) {
        (self.upload, self.polled, self.waiting, self.pieces) = (None, false, false, 0);
    }
}

impl Expiry {
    /// Polls for the next piece of a response, within the deadline or the idle limit.
    #[inline]
    pub fn poll_next<T>(
        &mut self,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<Result<T, TimedOut>> {
        let clock = &mut *self.0;
        if clock.is_over() {
            return Poll::Ready(Err(clock.deadline.timed_out()));
        }
        if let Poll::Ready(piece) = poll(cx) {
            clock.waiting = false;
            return Poll::Ready(Ok(piece));
        }
        if clock.deadline.is_idle() && !clock.waiting {
            clock.waiting = true;
            clock.deadline.at = Moment::now() + clock.deadline.limit();
        }
        clock.poll_expired(cx).map(|()| Err(clock.deadline.timed_out()))
    }
}

impl Clock {
    /// Whether the deadline has passed by the call's first poll.
    ///
    /// A blocked thread keeps the timer from firing, so alone it proves nothing. It does if the
    /// coarse clock, which costs a quarter of the exact one, has stood still since before the call.
    #[inline]
    pub(crate) fn is_late(&mut self) -> bool {
        let tick = coarsetime::Instant::now_without_cache_update();
        let at = self.deadline.at;
        if self.tick.replace(tick) == Some(tick) {
            self.timer.has_come(at)
        } else {
            Moment::now() >= at
        }
    }

    /// A short body goes by the timer. A long one that is always ready could keep that from firing.
    fn is_over(&mut self) -> bool {
        self.pieces = self.pieces.saturating_add(1);
        let at = self.deadline.at;
        !self.deadline.is_idle()
            && if self.pieces <= 3 { self.timer.has_come(at) } else { Moment::now() >= at }
    }

    /// Moves an idle limit on past the upload's last progress, and says whether it moved.
    #[inline]
    pub(crate) fn follow_upload(&mut self) -> bool {
        let touched = self.upload.as_ref().and_then(|upload| *lock(&upload.0));
        let moved = touched.map(|at| at + self.deadline.limit());
        moved.filter(|&at| at > self.deadline.at).map(|at| self.deadline.at = at).is_some()
    }

    #[inline]
    pub(crate) fn poll_expired(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        loop {
            ready!(self.timer.poll_until(self.deadline.at, cx));
            if !self.follow_upload() {
                return Poll::Ready(());
            }
        }
    }
}
