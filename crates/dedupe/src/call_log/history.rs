//! What a log's events add up to: each call, and whether it may stand.

use std::{iter, mem, ops::Range};

use super::{
    format::{self, CallEnding, CallEntry, CallKind, CallOutcome, CallResult, Event},
    names::NamePath,
};
use crate::StoreError;

#[derive(Default)]
pub(crate) struct History {
    pub(super) calls: Vec<Call>,
    /// The span of the log from a call's temporary failure until that call later succeeded or was
    /// refused. Calls that began in this span were made before the work that follows that result,
    /// so a rerun may make new calls ahead of them.
    pub(super) ahead_of_a_retry: Range<usize>,
    /// The reads that failed and have since got a result, with no write after that result yet.
    pub(super) retried_reads: Vec<usize>,
    /// The position of the last [`Event::WorkFailed`], or 0.
    pub(super) work_failed_at: usize,
    events: usize,
    sends: u32,
}

/// A write or a step. Each field that ends in `_at` is the position of an event in the log.
#[derive(Default)]
pub(super) struct Call {
    pub(super) entry: CallEntry,
    pub(super) path: NamePath,
    pub(super) former_paths: Vec<NamePath>,
    /// The calls that have been made directly in this step. A deploy may since have moved some to
    /// another step.
    pub(super) children: Vec<usize>,
    /// `None` if the call was under way when the log was last written.
    pub(super) ending: Option<CallEnding>,
    pub(super) began_at: usize,
    pub(super) sent_at: usize,
    pub(super) ended_at: usize,
    /// The call's first temporary failure.
    pub(super) failed_at: Option<usize>,
    /// The number of its last send among all the log's sends, from 1.
    pub(super) send: u32,
    /// Whether an operator has allowed reruns to go on past the call.
    pub(super) is_allowed: bool,
    /// Whether an operator found that the call has no effect. It then needs a new key, since the
    /// old key could replay a write that was undone.
    pub(super) is_void: bool,
}

impl Call {
    pub(super) fn title(&self) -> String {
        self.path.title(&self.entry.label)
    }

    pub(super) fn may_have_applied(&self) -> bool {
        self.ending.as_ref().is_none_or(CallEnding::may_have_applied)
    }

    /// Whether the call may have left an effect that must be listed if the operation never commits.
    pub(super) fn may_stand(&self) -> bool {
        self.may_have_applied() && !self.entry.is_harmless
    }

    pub(super) fn has_succeeded(&self) -> bool {
        self.ending.as_ref().is_some_and(|it| it.outcome == CallOutcome::Succeeded)
    }

    /// The result that a rerun gets in place of making the call again.
    pub(super) fn result(&self) -> Option<&CallResult> {
        self.ending.as_ref()?.result.as_ref().filter(|_| self.has_succeeded() || self.is_allowed)
    }

    pub(super) fn has_result(&self) -> bool {
        self.result().is_some()
    }

    /// Whether an operator has said what became of the call, and no run has sent it since.
    pub(super) fn is_amended(&self) -> bool {
        self.is_allowed || self.is_void
    }

    /// Whether the names allow that `later` is this call's fallback. A named write's fallback must
    /// have the same name. For any other call, every call counts unless the two have different
    /// names.
    pub(super) fn may_be_replaced_by(&self, later: &Self) -> bool {
        // A deploy may have renamed both calls, and a rerun crashed after logging only this one's
        // new name.
        let is_half_renamed = later.former_paths.len() < self.former_paths.len()
            && self.former_paths.contains(&later.path);
        let is_named_write = self.entry.kind != CallKind::Step && self.entry.name.is_some();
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
                // Writes that followed a success were not its fallbacks, so the call counts as
                // ending now. Writes that followed any other ending may have been.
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

    fn send(&mut self, number: usize, entry: CallEntry) {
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
            // Only a write can move to another step, so no step can end up inside itself.
            (old.kind != CallKind::Step).then_some(())?;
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
    /// those results depend on the call. The step `kept` and those around it still contain the
    /// call, so they keep theirs.
    fn reopen_steps_around(&mut self, number: usize, kept: Option<usize>) {
        let is_reopened = |&step: &usize| {
            self.calls[step].has_succeeded() && self.steps_from(kept).all(|it| it != step)
        };
        let steps: Vec<_> = self.steps_around(number).filter(is_reopened).collect();
        steps.into_iter().for_each(|step| self.calls[step].ending = None);
    }

    /// `None` if `step` is not one of the log's steps.
    pub(super) fn path_of(&self, step: Option<usize>, name: &Option<String>) -> Option<NamePath> {
        let Some(step) = step else { return Some(NamePath::default().join(name.as_ref())) };
        let step = self.calls.get(step).filter(|it| it.entry.kind == CallKind::Step)?;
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

    /// Whether a write or a step inside this step may have left an effect.
    pub(super) fn may_stand_inside(&self, step: usize) -> bool {
        self.inside(step).into_iter().any(|call| self.calls[call].may_stand())
    }
}
