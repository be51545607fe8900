//! [`Endpoints`] as the retry layer's balancer.

use std::{
    any::Any,
    task::{Context, Poll},
    time::Duration,
};

use tower_steady_core::{BoxError, Effect, budget::Signal};
use tower_steady_internal::Timestamp;
use tower_steady_retry::{Balancer, NextEndpoint};

use crate::{
    endpoint::Endpoint,
    endpoints::{Endpoints, Lease},
};

impl Balancer for Endpoints {
    fn poll_ready(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.poll_names(cx)
    }

    fn choose(
        &self,
        tried: &[&dyn Any],
        can_retry: bool,
        now: Timestamp,
    ) -> Result<Box<dyn tower_steady_retry::Lease>, BoxError> {
        Ok(Box::new(self.lease(&endpoints_in(tried), can_retry, now)?))
    }

    fn next_after(&self, tried: &[&dyn Any]) -> NextEndpoint {
        self.next_endpoint(&endpoints_in(tried))
    }
}

fn endpoints_in(tried: &[&dyn Any]) -> Vec<Endpoint> {
    tried.iter().filter_map(|endpoint| endpoint.downcast_ref().cloned()).collect()
}

impl tower_steady_retry::Lease for Lease {
    fn endpoint(&self) -> &dyn Any {
        &self.endpoint
    }

    fn probe_timeout(&self) -> Option<Duration> {
        self.probe_timeout
    }

    fn overdue(&mut self) -> bool {
        self.record_silence(Signal::TimedOut, false)
    }

    fn head_arrived(&mut self) {
        self.note_head();
    }

    fn end(&mut self, signal: Signal, effect: Effect, latency: Duration) -> bool {
        self.record(signal, effect, latency, true)
    }
}
