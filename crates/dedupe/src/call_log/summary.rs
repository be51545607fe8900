//! What the engine and operators are told of a whole log.

use std::time::Duration;

use tower_steady_core::{IdempotencyKey, Outcome};

use super::{
    format::{CallKind, Head, Repeat},
    history::{Call, History},
};
use crate::Record;

/// A write or a step of an operation, which may have taken effect.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoggedCall {
    /// Its place in the log, by which it can be [resolved](crate::Dedupe::resolve_call).
    pub number: usize,
    /// The dependency's name. It is empty for a [step](crate::Operation::step).
    pub dependency: String,
    /// Its name, or its method and path. Path segments long enough to be secrets are masked.
    pub step: String,
    /// The key that it was sent under, if it had one.
    pub key: Option<IdempotencyKey>,
    /// `Succeeded` if a run logged that, and otherwise `Unknown`.
    pub outcome: Outcome,
}

impl History {
    pub(crate) fn len(&self) -> usize {
        self.calls.len()
    }

    /// Whether a call may have an effect that the operation must account for.
    pub(crate) fn may_stand(&self) -> bool {
        self.calls.iter().any(Call::may_stand)
    }

    /// Whether a call may have had any effect, a harmless one included.
    pub(crate) fn has_effects(&self) -> bool {
        self.calls.iter().any(|call| call.may_have_applied() && !call.entry.is_read())
    }

    /// Whether the log holds an operator's resolution of a call, which the next run needs.
    pub(crate) fn is_amended(&self) -> bool {
        self.calls.iter().any(Call::is_amended)
    }

    /// Whether a rerun would do the same with no log: every call simply failed.
    pub(super) fn has_only_failures(&self) -> bool {
        !self.is_amended() && !self.calls.iter().any(Call::may_have_applied)
    }

    /// Says why a rerun could apply a write twice, if it could, when the log is this old.
    pub(crate) fn why_no_rerun(&self, age: Duration) -> Option<String> {
        let is_run = |number| self.steps_around(number).all(|step| !self.calls[step].has_result());
        (0..self.len())
            .find_map(|number| self.why_no_repeat(number, age).filter(|_| is_run(number)))
    }

    /// Says why making this call again could apply it twice, if it could, when the log is this old.
    pub(super) fn why_no_repeat(&self, number: usize, age: Duration) -> Option<String> {
        let call = &self.calls[number];
        let is_safe = call.has_result() || call.is_allowed || call.entry.repeat.is_safe_at(age);
        if is_safe || !call.may_have_applied() {
            return None;
        }
        let cause = match (call.entry.kind, call.entry.repeat) {
            (CallKind::Step, Repeat::Never) => {
                "the step has no result, and is no `repeatable_step`"
            }
            (_, Repeat::Never) => "it has no key, or its dependency has no `dedupe_window`",
            _ => "its dependency may have forgotten its key",
        };
        Some(format!("call {number}, `{}`, cannot be repeated: {cause}", call.title()))
    }

    /// The calls that may have left an effect, less those that the operation's `record` covers.
    pub(crate) fn unaccounted(&self, head: &Head, record: Option<&Record>) -> Vec<LoggedCall> {
        let known = record.and_then(|record| head.sends_known_to(record)).unwrap_or(0);
        let calls = self.calls.iter().enumerate().filter(|(number, call)| {
            call.may_stand() && (call.send > known || head.skipped.binary_search(number).is_ok())
        });
        let describe = |(number, call): (usize, &Call)| {
            let key = call.entry.key.as_ref().and_then(|key| key.parse().ok());
            let outcome = match call.has_succeeded() {
                true => Outcome::Succeeded,
                false => Outcome::Unknown { key: key.clone() },
            };
            let (dependency, step) = (call.entry.dependency.clone(), call.title());
            LoggedCall { number, dependency, step, key, outcome }
        };
        calls.map(describe).collect()
    }
}
