//! Other projects' rules, each behind the trait that the real retry layer asks.

use std::sync::{Arc, Mutex};

use tokio::time::sleep_until;
use tower::retry::budget::{Budget, TpsBudget};
use tower_steady_core::{
    Stop,
    layer::{Admission, Ask, Moment, Permit, RetryBudget, Signal, lock},
};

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
    /// This project's budget, with its defaults.
    Steady,
}

impl Rule {
    /// In the table's order.
    pub const ALL: [Self; 6] =
        [Self::NoBudget, Self::Tower, Self::Aws, Self::Grpc, Self::Envoy, Self::Steady];

    /// Its name in tables and plots.
    pub fn name(self) -> &'static str {
        match self {
            Self::NoBudget => "No budget",
            Self::Tower => "tower",
            Self::Aws => "AWS (model)",
            Self::Grpc => "gRPC (model)",
            Self::Envoy => "Envoy (model)",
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

    fn attempt_ended(&self, signal: Signal, refund: f64) {
        let state = &mut *lock(&self.state);
        state.latest = signal;
        state.tokens = match (self.rule, signal) {
            (Rule::Aws, Signal::Healthy) => (state.tokens + refund).min(AWS_TOKENS),
            (Rule::Grpc, Signal::Healthy) => (state.tokens + 0.1).min(GRPC_TOKENS),
            (Rule::Grpc, _) => (state.tokens - 1.0).max(0.0),
            _ => state.tokens,
        };
    }

    fn withdraw(self: Arc<Self>) -> Option<Retry> {
        let mut state = lock(&self.state);
        let cost = match (self.rule, state.latest) {
            (Rule::Aws, Signal::Throttled) => 5.0,
            (Rule::Aws, _) => 14.0,
            _ => 0.0,
        };

        let active = Arc::strong_count(&self.attempts) - 1;
        let granted = match self.rule {
            Rule::Tower => self.tower.withdraw(),
            Rule::Aws => state.tokens >= cost,
            Rule::Grpc => state.tokens > GRPC_TOKENS / 2.0,
            Rule::Envoy => state.retries < (active / 5).max(3),
            Rule::NoBudget | Rule::Steady => true,
        };
        granted.then(|| {
            state.tokens -= cost;
            state.retries += 1;
            Retry { peer: self.clone(), cost }
        })
    }
}

impl RetryBudget for Peer {
    fn record_call(&self, _: Moment, signal: Signal) {
        self.tower.deposit();
        self.attempt_ended(signal, 1.0);
    }

    fn admit(self: Arc<Self>, ask: Ask) -> Admission {
        let retry = self.withdraw();
        Box::pin(async move {
            let retry = retry.ok_or(Stop::Budget)?;
            sleep_until(ask.not_before).await;
            Ok(Box::new(retry) as Box<dyn Permit>)
        })
    }
}

struct Retry {
    peer: Arc<Peer>,
    cost: f64,
}

impl Permit for Retry {
    fn finish(self: Box<Self>, signal: Signal) {
        self.peer.attempt_ended(signal, self.cost);
    }
}

impl Drop for Retry {
    fn drop(&mut self) {
        lock(&self.peer.state).retries -= 1;
    }
}
