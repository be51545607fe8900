//! A simulated dependency. Times are seconds from the end of the warm-up.

use rand::{RngExt, rngs::SmallRng};

/// How long a reply takes unless a scenario says otherwise.
const LATENCY: f64 = 0.01;

/// What the dependency says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Answer {
    Ok,
    /// A plain 503.
    Unavailable,
    /// A 429.
    Throttled,
    /// A 429 with `Retry-After: 1`.
    ComeBack,
    /// What the inbound layer answers when it sheds.
    Shed,
    /// The connection is refused.
    Refused,
    /// The SYN is dropped, and the transport gives up connecting.
    NoConnection,
    /// Nothing, ever.
    Hang,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Reply {
    pub(super) answer: Answer,
    pub(super) after: f64,
}

impl Reply {
    pub(super) const OK: Self = Self { answer: Answer::Ok, after: LATENCY };

    /// A success, unless `fails`.
    pub(super) fn unless(fails: bool, answer: Answer) -> Self {
        if fails { Self { answer, ..Self::OK } } else { Self::OK }
    }

    /// Makes a success take `after`, and leaves a failure quick.
    pub(super) fn slow(self, after: f64) -> Self {
        if self.answer == Answer::Ok { Self { after, ..self } } else { self }
    }
}

#[derive(Debug)]
pub(super) struct Server {
    pub(super) now: f64,
    pub(super) rng: SmallRng,
    /// Which of the scenario's endpoints the attempt went to.
    pub(super) endpoint: u16,
    /// When each endpoint will have done the work that it has accepted.
    busy_until: [f64; 3],
}

impl Server {
    pub(super) fn new(rng: SmallRng) -> Self {
        Self { now: 0.0, rng, endpoint: 0, busy_until: [f64::NEG_INFINITY; 3] }
    }

    pub(super) fn chance(&mut self, share: f64) -> bool {
        self.rng.random_bool(share)
    }

    /// A spread of reply times: 5 ms, and an exponential part with a mean of 10 ms.
    pub(super) fn latency(&mut self) -> f64 {
        0.005 - 0.01 * (1.0 - self.rng.random::<f64>()).ln()
    }

    /// Seconds since the last restart began. They come every 20 s, from 5 s on.
    pub(super) fn since_restart(&self) -> f64 {
        (self.now + 15.0) % 20.0
    }

    /// Whether this attempt is beyond `per_second`, with 20 ms of slack for bursts.
    pub(super) fn is_over(&mut self, per_second: f64) -> bool {
        let over = self.busy_until() > self.now + 0.02;
        if !over {
            self.enqueue(per_second);
        }
        over
    }

    /// Like [`is_over`](Self::is_over), for a limit that resets every `window` seconds.
    pub(super) fn is_over_in(&mut self, window: f64, per_second: f64) -> bool {
        let opened = (self.now / window).floor() * window;
        let over = self.busy_until() >= opened + window;
        if !over {
            self.busy_until[usize::from(self.endpoint)] =
                self.busy_until().max(opened) + per_second.recip();
        }
        over
    }

    /// Joins an unbounded queue at 85% load, which runs at a third of its speed for `slow_for`.
    pub(super) fn queue(&mut self, slow_for: f64) -> Reply {
        let slow = (0.0..slow_for).contains(&self.busy_until().max(self.now));
        self.queue_at(1_000.0 / 0.85 / if slow { 3.0 } else { 1.0 })
    }

    /// Joins an unbounded queue that serves `per_second`.
    pub(super) fn queue_at(&mut self, per_second: f64) -> Reply {
        self.enqueue(per_second);
        Reply::OK.slow(self.busy_until() - self.now + LATENCY)
    }

    fn busy_until(&self) -> f64 {
        self.busy_until[usize::from(self.endpoint)]
    }

    fn enqueue(&mut self, per_second: f64) {
        self.busy_until[usize::from(self.endpoint)] =
            self.busy_until().max(self.now) + per_second.recip();
    }
}
