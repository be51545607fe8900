//! What a log's events add up to: each call, and whether it may stand.

use std::{iter, mem, ops::Range};

use super::{
    format::{self, CallEnding, CallOutcome, CallResult, Entry, Event, Kind},
    names::Path,
};
use crate::StoreError;

#[derive(Default)]
pub(crate) struct History {
    pub(super) calls: Vec<Call>,
    /// The positions between a failure that may pass and its call's later, lasting ending. A call
    /// that began there went ahead of the work that follows that ending.
    pub(super) ahead_of_a_retry: Range<usize>,
    /// The reads that failed and have since got a result, on which no write can depend yet.
    pub(super) retried_reads: Vec<usize>,
    /// The position of the last [`Event::WorkFailed`], or 0.
    pub(super) work_failed_at: usize,
    events: usize,
    sends: u32,
}

/// A write or a step. Each field that ends in `_at` is the position of an event in the log.
#[derive(Default)]
pub(super) struct Call {
    pub(super) entry: Entry,
    pub(super) path: Path,
    pub(super) former_paths: Vec<Path>,
    /// The calls that have been made directly in this step, some of which may have left it.
    pub(super) children: Vec<usize>,
    /// `None` if the call was under way when the log was last written.
    pub(super) ending: Option<CallEnding>,
    pub(super) began_at: usize,
    pub(super) sent_at: usize,
    pub(super) ended_at: usize,
    /// Its first failure that may pass.
    pub(super) failed_at: Option<usize>,
    /// The number of its last send among all the log's sends, from 1.
    pub(super) send: u32,
    /// Whether an operator has let reruns go on past it.
    pub(super) is_allowed: bool,
    /// Whether an operator found that it has no effect. Its key may replay one that was undone.
    pub(super) is_void: bool,
}

impl Call {
    pub(super) fn title(&self) -> String {
        self.path.title(&self.entry.label)
    }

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

    /// What a rerun gets in place of making it again.
    pub(super) fn result(&self) -> Option<&CallResult> {
        self.ending.as_ref()?.result.as_ref().filter(|_| self.has_succeeded() || self.is_allowed)
    }

    pub(super) fn has_result(&self) -> bool {
        self.result().is_some()
    }

    /// Whether an operator has said what became of it, and no run has sent it since.
    pub(super) fn is_amended(&self) -> bool {
        self.is_allowed || self.is_void
    }

    /// Whether the names allow that `later` was made because this call failed. A named write's
    /// stand-ins have its name. Any other call's are all that are not named differently.
    pub(super) fn may_be_replaced_by(&self, later: &Self) -> bool {
        // A deploy may have renamed both, and the rerun been cut short between them.
        let is_half_renamed = later.former_paths.len() < self.former_paths.len()
            && self.former_paths.contains(&later.path);
        let is_named_write = self.entry.kind != Kind::Step && self.entry.name.is_some();
        is_half_renamed
            || match is_named_write {
                true => self.path.is_alternative_of(&later.path),
                false => !self.path.differs_from(&later.path),
            }
    }
}

impl History {
    pub(super) fn of(events: impl IntoIterator<Item = Event>) -> Result<Self, StoreError> {
        let mut history = Self::default();
        let applied = events.into_iter().try_for_each(|event| history.apply(event));
        applied.map(|()| history).ok_or_else(format::damaged)
    }

    /// `None` if the event names a call or a step that the log lacks.
    pub(super) fn apply(&mut self, event: Event) -> Option<()> {
        self.events += 1;
        let at = self.events;
        match event {
            Event::Began(entry) => {
                let (number, path) = (self.calls.len(), self.path_of(entry.step, &entry.name)?);
                entry.step.into_iter().for_each(|step| self.calls[step].children.push(number));
                self.calls.push(Call { path, began_at: at, ..Call::default() });
                self.send(number, entry);
            }
            Event::Resent { call, entry } => {
                self.rename(call, entry.step, entry.name.clone())?;
                self.send(call, entry);
            }
            Event::Ended { call, ending } => self.end(call, ending)?,
            Event::Renamed { call, name, step, credentials } => {
                self.rename(call, step, name)?;
                self.calls[call].entry.credentials = credentials;
            }
            Event::Reverted { call } => {
                self.retried_reads.retain(|&read| read != call);
                let call = self.calls.get_mut(call)?;
                let failure = CallEnding { is_final: true, ..CallEnding::new(CallOutcome::Failed) };
                (call.ending, call.ended_at) = (Some(failure), call.failed_at?);
            }
            Event::WorkFailed => self.work_failed_at = at,
            Event::Allowed { call: number, ending } => {
                let call = self.calls.get_mut(number)?;
                call.ending = call.ending.take().map(|it| CallEnding::new(it.outcome));
                call.is_allowed = true;
                if !ending.as_ref().is_some_and(CallEnding::may_have_applied) {
                    self.reopen_steps_around(number, None);
                }
                ending.map_or(Some(()), |ending| self.end(number, ending))?;
                // A read keeps the result that an operator gave it.
                self.retried_reads.retain(|&read| read != number);
            }
            Event::Voided { call: number } => {
                let call = self.calls.get_mut(number)?;
                // Writes that followed a success were not made in its place. Any others may have been.
                call.ended_at =
                    if call.has_succeeded() { at } else { call.ended_at.max(call.sent_at) };
                let refusal = call.ending.take().filter(|ending| ending.is_final);
                let failure = refusal.unwrap_or(CallEnding::new(CallOutcome::Failed));
                call.ending = Some(CallEnding { outcome: CallOutcome::Failed, ..failure });
                (call.is_allowed, call.is_void) = (false, true);
                self.reopen_steps_around(number, None);
            }
        }
        Some(())
    }

    fn send(&mut self, number: usize, entry: Entry) {
        if !entry.is_read() {
            self.retried_reads.clear();
        }
        self.sends += 1;
        let call = &mut self.calls[number];
        (call.entry, call.ending, call.sent_at, call.send) = (entry, None, self.events, self.sends);
        (call.is_allowed, call.is_void) = (false, false);
    }

    fn end(&mut self, number: usize, ending: CallEnding) -> Option<()> {
        let (at, call) = (self.events, self.calls.get_mut(number)?);
        let is_lasting = ending.is_final || ending.outcome == CallOutcome::Succeeded;
        (call.ending, call.ended_at) = (Some(ending), at);
        match call.failed_at {
            None => call.failed_at = (!is_lasting).then_some(at),
            Some(failed_at) if is_lasting => {
                let ahead = &mut self.ahead_of_a_retry;
                *ahead = if ahead.end == 0 { failed_at } else { ahead.start.min(failed_at) }..at;
                if call.entry.is_read() && call.children.is_empty() {
                    self.retried_reads.push(number);
                }
            }
            Some(_) => {}
        }
        Some(())
    }

    fn rename(&mut self, number: usize, step: Option<usize>, name: Option<String>) -> Option<()> {
        let (path, old) = (self.path_of(step, &name)?, &self.calls.get(number)?.entry);
        if old.step != step {
            // Only writes move, so no step can come to be inside itself.
            (old.kind != Kind::Step).then_some(())?;
            self.reopen_steps_around(number, step);
            step.into_iter().for_each(|step| self.calls[step].children.push(number));
        }
        let call = &mut self.calls[number];
        (call.entry.step, call.entry.name) = (step, name);
        if call.path != path {
            call.former_paths.push(mem::replace(&mut call.path, path));
        }
        Some(())
    }

    /// Forgets the results of the steps around a call that has been undone or has moved, since
    /// they rest on it. The step `kept` and those around it still hold the call.
    fn reopen_steps_around(&mut self, number: usize, kept: Option<usize>) {
        let is_reopened = |&step: &usize| {
            self.calls[step].has_succeeded() && self.steps_from(kept).all(|it| it != step)
        };
        let steps: Vec<_> = self.steps_around(number).filter(is_reopened).collect();
        steps.into_iter().for_each(|step| self.calls[step].ending = None);
    }

    /// `None` if `step` is not one of the log's steps.
    pub(super) fn path_of(&self, step: Option<usize>, name: &Option<String>) -> Option<Path> {
        let Some(step) = step else { return Some(Path::default().join(name.as_ref())) };
        let step = self.calls.get(step).filter(|it| it.entry.kind == Kind::Step)?;
        Some(step.path.join(name.as_ref()))
    }

    /// The steps around a call, from the innermost.
    pub(super) fn steps_around(&self, number: usize) -> impl Iterator<Item = usize> {
        self.steps_from(self.calls[number].entry.step)
    }

    /// `step`, and then the steps around it.
    pub(super) fn steps_from(&self, step: Option<usize>) -> impl Iterator<Item = usize> {
        iter::successors(step, |&step| self.calls[step].entry.step)
    }

    /// The calls in a step, at any depth.
    pub(super) fn inside(&self, step: usize) -> Vec<usize> {
        let children = self.calls[step].children.iter().copied();
        let children = children.filter(|&child| self.calls[child].entry.step == Some(step));
        children.flat_map(|child| iter::once(child).chain(self.inside(child))).collect()
    }

    /// Whether a write or a step in this step may stand.
    pub(super) fn may_stand_inside(&self, step: usize) -> bool {
        self.inside(step).into_iter().any(|call| self.calls[call].may_stand())
    }
}
