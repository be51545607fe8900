use std::{
    task::{Context, Poll, ready},
    time::Duration,
};

use tower_steady_core::{
    TimedOut,
    layer::{Activity, Deadline, Timer, Timestamp, Timing},
};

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
    /// The deadline of a call with this timing.
    #[inline]
    pub fn new(timing: &Timing) -> Self {
        let (deadline, upload) = (timing.deadline, timing.upload.clone());
        Self { deadline, upload, timer: Timer::default(), waiting: false }
    }

    /// Polls for the next piece of a response, within the deadline or the idle limit.
    #[inline]
    pub fn poll_next<T>(
        &mut self,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<Result<T, TimedOut>> {
        // A body that is always ready would never look at the timer.
        if !self.deadline.is_idle() && Timestamp::now() >= self.deadline.at {
            return Poll::Ready(Err(self.deadline.timed_out()));
        }
        if let Poll::Ready(piece) = poll(cx) {
            self.waiting = false;
            return Poll::Ready(Ok(piece));
        }
        if self.deadline.is_idle() && !self.waiting {
            self.waiting = true;
            self.deadline.at = Timestamp::now() + self.deadline.limit();
        }
        self.poll_passed(Duration::ZERO, cx).map(|()| Err(self.deadline.timed_out()))
    }

    /// Ready once the deadline has passed by `grace`.
    #[inline]
    pub(crate) fn poll_passed(&mut self, grace: Duration, cx: &mut Context<'_>) -> Poll<()> {
        loop {
            let at = self.deadline.at;
            ready!(self.timer.poll_until(at + grace, cx));
            self.deadline.follow(self.upload.as_ref());
            if self.deadline.at == at {
                return Poll::Ready(());
            }
        }
    }
}
