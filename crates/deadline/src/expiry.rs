use std::{
    mem,
    task::{Context, Poll, ready},
    time::Duration,
};

use tower_steady_core::{
    TimedOut,
    layer::{Activity, Deadline, Timer, Timestamp, Timing},
};

/// A running deadline, and any idle limit beside it.
#[derive(Debug)]
pub struct Expiry {
    pub(crate) deadline: Deadline,
    pub(crate) silence: Option<Deadline>,
    upload: Option<Activity>,
    timer: Timer,
    /// Whether the idle limit is counting. A reader's own slowness is not the dependency's silence.
    waiting: bool,
}

impl Expiry {
    /// The limits of a call with this timing.
    #[inline]
    pub fn new(timing: &Timing) -> Self {
        let (deadline, silence, upload) = (timing.deadline, timing.silence, timing.upload.clone());
        Self { deadline, silence, upload, timer: Timer::default(), waiting: false }
    }

    /// Polls for the next piece of a response, within the deadline and the idle limit.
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
        let idle = self.silence.as_mut().unwrap_or(&mut self.deadline);
        if idle.is_idle() && !mem::replace(&mut self.waiting, true) {
            idle.restart(Timestamp::now());
        }
        self.poll_passed(Duration::ZERO, cx).map(Err)
    }

    /// Ready once either limit has passed by `grace`.
    #[inline]
    pub(crate) fn poll_passed(&mut self, grace: Duration, cx: &mut Context<'_>) -> Poll<TimedOut> {
        loop {
            let silence = self.silence.as_mut().filter(|silence| silence.at < self.deadline.at);
            let soonest = silence.unwrap_or(&mut self.deadline);
            ready!(self.timer.poll_until(soonest.at + grace, cx));
            if let Some(timed_out) = soonest.passed(soonest.at, self.upload.as_ref()) {
                return Poll::Ready(timed_out);
            }
        }
    }
}
