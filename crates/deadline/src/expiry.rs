use std::{
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use tower_steady_core::{
    TimedOut,
    layer::{Deadline, Moment, Timer, lock},
};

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
pub struct Expiry {
    pub(crate) deadline: Deadline,
    upload: Option<Activity>,
    timer: Timer,
    /// Whether the idle limit is counting. A reader's own slowness is not the dependency's silence.
    waiting: bool,
}

impl Expiry {
    #[inline]
    pub(crate) fn new(deadline: Deadline, upload: Option<Activity>) -> Self {
        Self { deadline, upload, timer: Timer::default(), waiting: false }
    }

    /// Polls for the next piece of a response, within the deadline or the idle limit.
    pub fn poll_next<T>(
        &mut self,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<Result<T, TimedOut>> {
        if !self.deadline.is_idle() && Moment::now() >= self.deadline.at {
            return Poll::Ready(Err(self.deadline.timed_out()));
        }
        if let Poll::Ready(piece) = poll(cx) {
            self.waiting = false;
            return Poll::Ready(Ok(piece));
        }
        if self.deadline.is_idle() && !self.waiting {
            self.waiting = true;
            self.deadline.at = Moment::now() + self.deadline.limit();
        }
        self.poll_expired(cx).map(Err)
    }

    #[inline]
    pub(crate) fn has_passed(&mut self) -> bool {
        self.timer.has_come(self.deadline.at)
    }

    /// Moves an idle limit on past the upload's last progress, and says whether it moved.
    #[inline]
    pub(crate) fn follow_upload(&mut self) -> bool {
        let touched = self.upload.as_ref().and_then(|upload| *lock(&upload.0));
        let moved = touched.map(|at| at + self.deadline.limit());
        moved.filter(|&at| at > self.deadline.at).map(|at| self.deadline.at = at).is_some()
    }

    #[inline]
    pub(crate) fn poll_expired(&mut self, cx: &mut Context<'_>) -> Poll<TimedOut> {
        loop {
            ready!(self.timer.poll_until(self.deadline.at, cx));
            if !self.follow_upload() {
                return Poll::Ready(self.deadline.timed_out());
            }
        }
    }
}
