//! Following a successful response's body on behalf of its endpoint.

use std::time::Duration;

use tower_steady_core::{Effect, budget::Signal};
use tower_steady_internal::{Deadline, Timestamp};

use crate::balancer::Lease;

#[derive(Debug)]
pub(super) struct BodyWatch {
    lease: Box<dyn Lease>,
    /// The time spent waiting for the endpoint, which leaves out the time that the reader takes.
    latency: Duration,
    waiting_since: Option<Timestamp>,
    /// The call's deadline and its limit on silence.
    limits: [Option<Deadline>; 2],
}

impl BodyWatch {
    /// For a response whose head has just arrived.
    pub(super) fn new(
        mut lease: Box<dyn Lease>,
        sent_at: Timestamp,
        limits: [Option<Deadline>; 2],
    ) -> Self {
        lease.head_arrived();
        Self { lease, latency: Timestamp::now() - sent_at, waiting_since: None, limits }
    }

    pub(super) fn waiting(&mut self) {
        self.waiting_since.get_or_insert_with(Timestamp::now);
    }

    pub(super) fn arrived(&mut self) {
        if let Some(since) = self.waiting_since.take() {
            self.latency += Timestamp::now() - since;
        }
    }

    /// Ends an exchange whose body `is_whole`, or else was cut off.
    pub(super) fn end(self, is_whole: bool) {
        self.tell_endpoint(if is_whole { Signal::Healthy } else { Signal::Failed });
    }

    /// Ends an exchange whose body was dropped. Only a reader that was waiting until the call's
    /// time ran out shows a fault of the endpoint.
    pub(super) fn abandon(self) {
        let Some(since) = self.waiting_since else { return self.tell_endpoint(Signal::Healthy) };
        let now = Timestamp::now();
        // A limit on silence runs from the last frame, which may have come before the wait began.
        let has_passed =
            |it: &Deadline| if it.is_idle() { now - since >= it.limit() / 2 } else { now >= it.at };
        let is_out_of_time = self.limits.iter().flatten().any(has_passed);
        self.tell_endpoint(if is_out_of_time { Signal::TimedOut } else { Signal::Neutral });
    }

    fn tell_endpoint(mut self, signal: Signal) {
        self.arrived();
        let effect = if signal == Signal::Healthy { Effect::Succeeded } else { Effect::Unknown };
        self.lease.end(signal, effect, self.latency);
    }
}
