//! Other projects' rules, each behind the trait that the real retry layer asks.

use std::{
    sync::{Arc, Mutex},
    task::Waker,
};

use tower::retry::budget::{Budget, TpsBudget};
use tower_steady_core::{
    Stop,
    budget::{Admission, AttemptEnd, PendingRetry, Permit, RetryBudget, Signal, Timestamp},
};
use tower_steady_internal::lock;

/// What decides whether a retry goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// Every retry goes.
    NoBudget,
    /// tower's own `TpsBudget`, with its defaults.
    Tower,
    /// A model of the AWS SDKs' bucket: 500 tokens, 14 a retry or 5 after throttling, refunded if
    /// it succeeds, and one for each first attempt that does.
    Aws,
    /// A model of gRPC's throttle, at its example's 10 tokens and a ratio of 0.1.
    Grpc,
    /// A model of Envoy's budget: retries under way are at most 20% of active requests, or 3.
    Envoy,
    /// tower's own `Retry` with three tries and no budget, over its `Balance`.
    Balance,
    /// The same with tower-resilience's outlier detection, and this one of its adaptive limiters.
    Resilience(usize),
    /// This project's budget, with its defaults.
    Steady,
}

impl Rule {
    /// Whole clients, which are compared on queues and replicas.
    pub const CLIENTS: [Self; 3] = [Self::Balance, Self::Resilience(0), Self::Steady];

    /// Retry budgets, in the table's order.
    pub const BUDGETS: [Self; 6] =
        [Self::NoBudget, Self::Tower, Self::Aws, Self::Grpc, Self::Envoy, Self::Steady];

    /// Its name in tables and plots.
    pub fn name(self) -> &'static str {
        match self {
            Self::NoBudget => "No budget",
            Self::Tower => "tower",
            Self::Aws => "AWS (model)",
            Self::Grpc => "gRPC (model)",
            Self::Envoy => "Envoy (model)",
            Self::Balance => "tower Retry, Balance",
            Self::Resilience(_) => "tower-resilience",
            Self::Steady => "tower-steady",
        }
    }
}

const AWS_TOKENS: f64 = 500.0;
const GRPC_TOKENS: f64 = 10.0;

/// One client's budget under any rule but this project's.
#[derive(Debug)]
pub(super) struct Peer {
    rule: Rule,
    tower: TpsBudget,
    /// Each attempt under way holds a clone.
    attempts: Arc<()>,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    tokens: f64,
    retries: usize,
    /// How the latest attempt ended, which is the one that a retry is asked for.
    latest: Signal,
}

impl Peer {
    pub(super) fn new(rule: Rule, attempts: Arc<()>) -> Self {
        let tokens = if rule == Rule::Aws { AWS_TOKENS } else { GRPC_TOKENS };
        let state = Mutex::new(State { tokens, retries: 0, latest: Signal::Healthy });
        Self { rule, tower: TpsBudget::default(), attempts, state }
    }

    fn record(&self, signal: Signal, refund: f64) {
        let state = &mut *lock(&self.state);
        state.latest = signal;
        state.tokens = match (self.rule, signal) {
            (Rule::Aws, Signal::Healthy) => (state.tokens + refund).min(AWS_TOKENS),
            (Rule::Grpc, Signal::Healthy) => (state.tokens + 0.1).min(GRPC_TOKENS),
            (Rule::Grpc, _) => (state.tokens - 1.0).max(0.0),
            _ => state.tokens,
        };
    }

    /// The tokens that a retry costs, if it may go.
    fn withdraw(&self) -> Option<u64> {
        let mut state = lock(&self.state);
        let cost = match (self.rule, state.latest) {
            (Rule::Aws, Signal::Throttled | Signal::TimedOut) => 5.0,
            (Rule::Aws, _) => 14.0,
            _ => 0.0,
        };

        let active = Arc::strong_count(&self.attempts) - 1;
        let granted = match self.rule {
            Rule::Tower => self.tower.withdraw(),
            Rule::Aws => state.tokens >= cost,
            Rule::Grpc => state.tokens > GRPC_TOKENS / 2.0,
            Rule::Envoy => state.retries < (active / 5).max(3),
            _ => true,
        };
        granted.then(|| {
            state.tokens -= cost;
            state.retries += 1;
            cost as u64
        })
    }
}

impl RetryBudget for Peer {
    /// A retry's ticket, and then its permit, holds what it cost.
    fn admit_retry(&self, retry: &mut PendingRetry, _: &Waker) -> Admission {
        retry.ticket = retry.ticket.or_else(|| self.withdraw());
        match retry.ticket {
            None => Admission::Refused(Stop::Budget),
            Some(_) if Timestamp::now() < retry.not_before => Admission::Wait(retry.not_before),
            Some(cost) => Admission::Granted(Permit::retry(cost as u32)),
        }
    }

    fn attempt_overdue(&self, _: Timestamp) {
        self.record(Signal::TimedOut, 0.0);
    }

    fn abandon_retry(&self, _: &mut PendingRetry) {
        lock(&self.state).retries -= 1;
    }

    fn attempt_ended(&self, permit: Permit, end: &AttemptEnd) {
        if permit.is_retry {
            lock(&self.state).retries -= 1;
        } else {
            self.tower.deposit();
        }
        if end.signal != Signal::Neutral {
            self.record(end.signal, if permit.is_retry { permit.note.into() } else { 1.0 });
        }
    }
}
