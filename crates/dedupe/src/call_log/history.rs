//! What a log's events add up to: each call, and whether it may stand.

use std::{collections::HashMap, mem, time::Duration};

use tower_steady_core::{IdempotencyKey, Outcome};

use super::format::{self, CallEnding, CallOutcome, Entry, Event, Head, Kind, millis};
use crate::{Record, StoreError};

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

#[derive(Default)]
pub(crate) struct History {
    pub(super) calls: Vec<Call>,
    /// The number of each step, by its name.
    pub(super) steps: HashMap<String, usize>,
    events: usize,
    sends: u32,
}

pub(super) struct Call {
    pub(super) entry: Entry,
    /// `None` if it was under way when the log was last written.
    pub(super) ending: Option<CallEnding>,
    /// The places in the log of its first send, its last send and its last ending.
    pub(super) began_at: usize,
    pub(super) sent_at: usize,
    pub(super) ended_at: usize,
    /// Each name that it has had before, with that of its step.
    former_names: Vec<(Option<String>, Option<String>)>,
    /// How many sends the log had after its last.
    send: u32,
    pub(super) is_allowed: bool,
    /// Whether an operator found that it has no effect. Its key may get a replay of one that was undone.
    pub(super) is_void: bool,
}

impl Call {
    pub(super) fn may_have_applied(&self) -> bool {
        self.ending.as_ref().is_none_or(CallEnding::may_have_applied)
    }

    /// Whether it may have an effect that its operation must account for.
    pub(super) fn may_stand(&self) -> bool {
        self.may_have_applied() && !self.entry.is_harmless
    }

    pub(super) fn has_succeeded(&self) -> bool {
        self.ending.as_ref().is_some_and(|it| it.outcome == CallOutcome::Succeeded)
    }

    /// Whether the names say that the `later` call was not made in this one's place. If it has
    /// a name that this one had, a deploy may have changed both.
    pub(super) fn is_independent_of(&self, later: &Self) -> bool {
        let has_its_name =
            |(name, step): &(_, _)| (name, step) == (&later.entry.name, &later.entry.step);
        let is_yet_to_be_renamed = later.former_names.len() < self.former_names.len();
        !(is_yet_to_be_renamed && self.former_names.iter().any(has_its_name))
            && self.entry.is_independent_of(&later.entry)
    }

    /// Whether a rerun gets its result, and does not make it again.
    pub(super) fn has_result(&self) -> bool {
        let has_value = self.ending.as_ref().is_some_and(|it| it.result.is_some());
        has_value && (self.has_succeeded() || self.is_allowed)
    }
}

impl History {
    pub(super) fn of(events: impl IntoIterator<Item = Event>) -> Result<Self, StoreError> {
        let mut history = Self::default();
        let applied = events.into_iter().try_for_each(|event| history.apply(event));
        applied.map(|()| history).ok_or_else(format::damaged)
    }

    /// `None` if the event names no call.
    pub(super) fn apply(&mut self, event: Event) -> Option<()> {
        self.events += 1;
        self.sends += u32::from(event.is_send());
        let (at, send) = (self.events, self.sends);
        match event {
            Event::Began(entry) => {
                if entry.kind == Kind::Step {
                    self.steps.insert(entry.name.clone()?, self.calls.len());
                }
                self.calls.push(Call {
                    entry,
                    ending: None,
                    began_at: at,
                    sent_at: at,
                    ended_at: 0,
                    former_names: Vec::new(),
                    send,
                    is_allowed: false,
                    is_void: false,
                });
            }
            Event::Resent { call, request, key, repeat_until } => {
                let call = self.calls.get_mut(call)?;
                (call.ending, call.sent_at, call.send) = (None, at, send);
                (call.is_allowed, call.is_void) = (false, false);
                (call.entry.request, call.entry.key) = (request, key);
                call.entry.repeat_until = repeat_until;
            }
            Event::Ended { call, ending } => {
                let call = self.calls.get_mut(call)?;
                (call.ending, call.ended_at) = (Some(ending), at);
            }
            Event::Renamed { call, name, step } => {
                // If it has moved to a twin in another step, then the result of its old step is of
                // a write that is no longer that step's. So that step must make a write of its own.
                let is_left = |it: &usize| {
                    let old = self.calls[*it].entry.name.as_deref().unwrap_or_default();
                    !step
                        .as_deref()
                        .is_some_and(|new| new == old || new.starts_with(&format!("{old} / ")))
                };
                let left: Vec<_> =
                    self.steps_around(self.calls.get(call)?).filter(is_left).collect();
                left.into_iter().for_each(|it| self.calls[it].ending = None);
                let call = &mut self.calls[call];
                let Entry { name: old_name, step: old_step, .. } = &mut call.entry;
                call.former_names
                    .push((mem::replace(old_name, name), mem::replace(old_step, step)));
            }
            Event::Allowed { call, ending } => {
                let call = self.calls.get_mut(call)?;
                let unsettled = call.ending.take().map(|it| CallEnding::new(it.outcome));
                (call.ending, call.ended_at, call.is_allowed) = (ending.or(unsettled), at, true);
            }
            Event::Voided { call } => {
                let call = self.calls.get_mut(call)?;
                // Writes that followed a success were not made in its place. Any others may have been.
                call.ended_at =
                    if call.has_succeeded() { at } else { call.ended_at.max(call.sent_at) };
                let refusal = call.ending.take().filter(|ending| ending.is_final);
                let failure = refusal.unwrap_or(CallEnding::new(CallOutcome::Failed));
                call.ending = Some(CallEnding { outcome: CallOutcome::Failed, ..failure });
                (call.is_allowed, call.is_void) = (false, true);
            }
        }
        Some(())
    }

    pub(crate) fn len(&self) -> usize {
        self.calls.len()
    }

    /// Whether a call may have an effect that the operation must account for.
    pub(crate) fn may_stand(&self) -> bool {
        self.calls.iter().any(Call::may_stand)
    }

    /// Whether a call may have had any effect, a harmless one included.
    pub(crate) fn has_effects(&self) -> bool {
        let is_write = |call: &Call| call.entry.kind != Kind::Step && call.may_have_applied();
        self.may_stand() || self.calls.iter().any(is_write)
    }

    /// Whether a rerun would do the same with no log: every call simply failed.
    pub(super) fn has_only_failures(&self) -> bool {
        self.calls.iter().all(|call| !call.may_have_applied() && !call.is_allowed && !call.is_void)
    }

    /// The steps around `call`, from the innermost.
    pub(super) fn steps_around<'a>(&'a self, call: &'a Call) -> impl Iterator<Item = usize> + 'a {
        let around = |call: &Call| self.steps.get(call.entry.step.as_ref()?).copied();
        std::iter::successors(around(call), move |&step| around(&self.calls[step]))
    }

    /// Says why a rerun could apply a write twice, if it could, when the log is this old.
    pub(crate) fn why_no_rerun(&self, age: Duration) -> Option<String> {
        let is_repeated = |call: &Call| {
            !call.has_result() && !self.steps_around(call).any(|it| self.calls[it].has_result())
        };
        let (number, call) = self.calls.iter().enumerate().find(|(_, call)| {
            let is_safe = call.is_allowed || millis(age) < call.entry.repeat_until;
            call.may_have_applied() && !is_safe && is_repeated(call)
        })?;
        let cause = match (call.entry.kind, call.entry.repeat_until) {
            (Kind::Step, _) => "the step did not finish, and is not declared repeatable",
            (_, 0) => "it has no key that its dependency honours",
            _ => "its dependency may have forgotten its key",
        };
        Some(format!("call {number}, `{}`, cannot be repeated: {cause}", call.entry.title()))
    }

    /// The calls that may stand, less those that the operation's `record` accounts for.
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
            let (dependency, step) = (call.entry.dependency.clone(), call.entry.title());
            LoggedCall { number, dependency, step, key, outcome }
        };
        calls.map(describe).collect()
    }
}
