//! What really happened, seen from outside the product, and the promises checked against it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use tower_steady::{Outcome, dedupe::RecordId};

use crate::store::Disk;

pub(crate) const RATIO: f64 = 0.2;
const WINDOW: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Ledger {
    pub(crate) operations: Vec<Operation>,
    /// Each stack's reserve of retries. A restarted gateway has new stacks.
    pub(crate) reserves: Vec<u32>,
    pub(crate) calls: Vec<Call>,
    pub(crate) attempts: Vec<Attempt>,
    pub(crate) panics: usize,
    pub(crate) story: Vec<String>,
    pub(crate) tally: BTreeMap<&'static str, usize>,
}

#[derive(Default)]
pub(crate) struct Operation {
    pub(crate) effects: u32,
    pub(crate) outcome: Option<Outcome>,
    /// Its record, if its handler had to charge the bank.
    pub(crate) id: Option<RecordId>,
    /// The keys that the bank has charged it under.
    pub(crate) charges: BTreeSet<String>,
    /// Whether it ended with a charge that has no effect beside it and is in no call log.
    is_untraced: bool,
}

/// One trip through one stack, a client's or the gateway's.
pub(crate) struct Call {
    pub(crate) stack: usize,
    pub(crate) started: Duration,
    pub(crate) due: Duration,
    pub(crate) last_was_refused: bool,
    /// Attempts that have neither ended nor been dropped.
    pub(crate) in_flight: Arc<()>,
}

pub(crate) struct Attempt {
    pub(crate) call: usize,
    pub(crate) sent: Duration,
    pub(crate) arrived: bool,
}

#[derive(Debug)]
#[expect(dead_code, reason = "the fields are for the failure's message")]
pub(crate) enum Broken {
    AppliedTwice { operation: usize },
    DeniedEffect { operation: usize },
    MissingEffect { operation: usize },
    ChargedTwice { operation: usize },
    MissingCharge { operation: usize },
    UntracedCharge { operation: usize },
    NoOutcome { operation: usize },
    LateAttempt { call: usize },
    OverAllowance { call: usize },
    Panicked,
}

impl Ledger {
    pub(crate) fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    /// Looks in the call logs for each charge whose operation did not take effect.
    pub(crate) fn check_charges(&mut self, disk: &Disk) {
        for operation in self.operations.iter_mut().filter(|it| it.effects == 0) {
            for (id, key) in operation.id.iter().zip(&operation.charges) {
                operation.is_untraced = !disk.has_logged(id, key);
                *self.tally.entry("unresolved charge").or_default() += 1;
            }
        }
    }

    pub(crate) fn broken(&self) -> Vec<Broken> {
        let untrue = self.operations.iter().enumerate().filter_map(|(operation, seen)| {
            Some(match (&seen.outcome, seen.effects) {
                (_, 2..) => Broken::AppliedTwice { operation },
                (Some(Outcome::NotSent | Outcome::Failed), 1) => Broken::DeniedEffect { operation },
                (Some(Outcome::Succeeded), 0) => Broken::MissingEffect { operation },
                _ if seen.charges.len() > 1 => Broken::ChargedTwice { operation },
                _ if seen.is_untraced => Broken::UntracedCharge { operation },
                (Some(Outcome::NotSent | Outcome::Failed), _) if !seen.charges.is_empty() => {
                    Broken::DeniedEffect { operation }
                }
                (_, 1) if seen.id.is_some() && seen.charges.is_empty() => {
                    Broken::MissingCharge { operation }
                }
                (None, _) => Broken::NoOutcome { operation },
                _ => return None,
            })
        });
        let late = self.attempts.iter().filter(|it| it.sent >= self.calls[it.call].due);
        untrue
            .chain(late.map(|attempt| Broken::LateAttempt { call: attempt.call }))
            .chain(self.over_allowance())
            .chain((self.panics > 0).then_some(Broken::Panicked))
            .collect()
    }

    /// Attempts that arrived although an earlier one of their call did too.
    pub(crate) fn repeats(&self) -> Vec<&Attempt> {
        let mut arrived = vec![false; self.calls.len()];
        let arrivals = self.attempts.iter().filter(|attempt| attempt.arrived);
        arrivals.filter(|attempt| std::mem::replace(&mut arrived[attempt.call], true)).collect()
    }

    fn over_allowance(&self) -> Option<Broken> {
        let repeats = self.repeats();
        let over = repeats.iter().find(|last| {
            let stack = self.calls[last.call].stack;
            let counts = |call: &Call, from, to| {
                call.stack == stack && from <= last.sent && last.sent < to + WINDOW
            };
            // A call earns its share when its first attempt ends, at the latest when it is due.
            let calls = self.calls.iter().filter(|it| counts(it, it.started, it.due)).count();
            let sent = repeats.iter().filter(|it| counts(&self.calls[it.call], it.sent, it.sent));
            let sent = sent.count();
            sent as f64 > calls as f64 * RATIO + f64::from(self.reserves[stack]) + 1e-9
        });
        over.map(|attempt| Broken::OverAllowance { call: attempt.call })
    }
}
