//! Carrying out a decision: what the run has done with each call, and the events that this logs.

use std::collections::BTreeSet;

use tower_steady_core::IdempotencyKey;

use super::{Admitted, CallMatcher, Candidate, Decision, EarlierRuns};
use crate::call_log::{
    format::{CallEnding, CallEntry, CallKind, CallOutcome, Event, Repeat, RequestHashes},
    history::History,
};

/// What this run has done with one call.
#[derive(Clone, Default)]
pub(super) struct CallProgress {
    pub(super) is_made: bool,
    /// The request as this run last made it. The log may hold an older form of it.
    pub(super) request: RequestHashes,
    /// How many calls of the same name this run made before this one.
    occurrence: u32,
    pub(super) in_flight: usize,
    /// Whether a send that has ended, in any run, may have applied.
    may_have_applied: bool,
    pub(super) last: Option<CallOutcome>,
}

impl CallMatcher {
    pub(in crate::call_log) fn after(history: History) -> Self {
        let progress = history.calls.iter().map(|call| CallProgress {
            may_have_applied: call.may_have_applied(),
            ..CallProgress::default()
        });
        Self {
            progress: progress.collect(),
            earlier: EarlierRuns::of(&history),
            sent_keys: history.calls.iter().filter_map(|call| call.entry.key.clone()).collect(),
            history,
            ..Self::default()
        }
    }

    pub(in crate::call_log) fn key_derived(&mut self, key: &IdempotencyKey) {
        self.derived_keys.insert(key.as_str().into());
    }

    /// Makes a call that is not in the log.
    pub(super) fn begin(&mut self, call: &Candidate<'_>) -> Decision {
        let (number, key) = (self.progress.len(), self.unused_key(call));
        self.progress.push(CallProgress::default());
        self.log(Event::Began(CallEntry { key, ..call.entry.clone() }));
        self.claim(number, call);
        self.send(number, call)
    }

    /// Makes a call that is in the log. If it may have applied, its entry is not rewritten, so its
    /// window still counts from the first send.
    pub(super) fn resend(&mut self, number: usize, call: &Candidate<'_>) -> Decision {
        self.claim(number, call);
        let logged = &self.history.calls[number];
        if !logged.may_have_applied() || logged.is_allowed {
            let key = if logged.is_void { self.unused_key(call) } else { logged.entry.key.clone() };
            self.log(Event::Resent {
                call: number,
                entry: CallEntry { key, ..call.entry.clone() },
            });
        }
        self.send(number, call)
    }

    /// Gives the run a call's logged ending. A step's ending accounts for the calls in it.
    pub(super) fn give_back(&mut self, number: usize, call: &Candidate<'_>) -> Decision {
        self.claim(number, call);
        for inner in self.history.inside(number) {
            self.earlier.remove(inner, &self.history.calls[inner]);
        }
        let ending = self.history.calls[number].ending.clone().expect("the call has ended");
        self.set_last(number, Some(ending.outcome));
        Decision::GiveBack { number, ending }
    }

    /// Logs how one send of a call ended.
    pub(in crate::call_log) fn end(&mut self, number: usize, mut ending: CallEnding) {
        let entry = self.entry(number);
        // A `remember` that failed after a write is logged as unknown, so that a rerun runs it
        // again and settles that write.
        if entry.is_read() && ending.result.is_none() && self.history.may_stand_inside(number) {
            ending.outcome = CallOutcome::Unknown;
        }
        self.writes_in_flight -= usize::from(entry.kind != CallKind::Step);
        self.set_last(number, Some(ending.outcome));
        let progress = &mut self.progress[number];
        progress.in_flight -= 1;
        if self.history.calls[number].has_succeeded() {
            return;
        }
        // `Failed` also rules out the earlier sends. A resent call ends as `Failed` only on a
        // replayed refusal, and a step only if its own code returns `Failure::permanent`.
        let is_disproved = ending.outcome == CallOutcome::Failed && progress.in_flight == 0;
        progress.may_have_applied =
            ending.may_have_applied() || progress.may_have_applied && !is_disproved;
        if !ending.may_have_applied() && (progress.may_have_applied || progress.in_flight > 0) {
            ending.outcome = CallOutcome::Unknown;
        }
        self.log(Event::Ended { call: number, ending });
    }

    /// Matches `call` with the logged call of this number, and logs its new name if it has one.
    fn claim(&mut self, number: usize, call: &Candidate<'_>) {
        self.set_last(number, None);
        self.earlier.remove(number, &self.history.calls[number]);
        call.entry.key.iter().for_each(|key| _ = self.derived_keys.remove(key));
        let namesake = self.this_run.add(number, call);
        let occurrence = namesake.map_or(0, |it| self.progress[it].occurrence + 1);
        let progress = &mut self.progress[number];
        progress.request = call.entry.request;
        if !std::mem::replace(&mut progress.is_made, true) {
            progress.occurrence = occurrence;
            if !self.entry(number).has_place_of(call.entry) {
                let CallEntry { name, step, credentials, .. } = call.entry.clone();
                self.log(Event::Renamed { call: number, name, step, credentials });
            }
        }
    }

    fn send(&mut self, number: usize, call: &Candidate<'_>) -> Decision {
        let (CallEntry { kind, key, repeat, is_optional, .. }, progress) =
            (&self.history.calls[number].entry, &mut self.progress[number]);
        progress.in_flight += 1;
        self.writes_in_flight += usize::from(*kind != CallKind::Step);
        // The user may resend an unknown call under the key that its outcome shows.
        key.iter().for_each(|key| self.this_run.add_key(key, number));
        let (is_resend, window) = (progress.may_have_applied, repeat.left_at(call.asked.log_age));
        let keeps_reply = *repeat == Repeat::Always && !is_optional;
        Decision::Send(Admitted { number, key: key.clone(), is_resend, window, keeps_reply })
    }

    fn set_last(&mut self, number: usize, last: Option<CallOutcome>) {
        let progress = &mut self.progress[number];
        progress.last = last;
        self.this_run.set_unknown(number, progress.request, last == Some(CallOutcome::Unknown));
    }

    /// The key to send a call under. A derived one is replaced if it has been used, as when calls
    /// come in another order.
    fn unused_key(&mut self, call: &Candidate<'_>) -> Option<String> {
        let mut key = IdempotencyKey::new(call.entry.key.as_ref()?).expect("it was a key");
        while !self.sent_keys.insert(key.as_str().into()) && call.fixed_key.is_none() {
            key = key.child("next");
        }
        Some(key.as_str().into())
    }

    pub(super) fn log(&mut self, event: Event) {
        self.history.apply(event.clone()).expect("the event names a call");
        self.unsaved.push(event);
    }

    /// The bytes from which the keys of a step's calls are derived. Keys are stored data, so these
    /// bytes must never change.
    pub(in crate::call_log) fn key_scope(&self, step: usize) -> Vec<u8> {
        let mut scope = Vec::new();
        for step in self.history.steps_from(Some(step)) {
            scope.extend(self.entry(step).request.url.to_le_bytes());
            scope.extend(self.progress[step].occurrence.to_le_bytes());
        }
        scope
    }

    pub(in crate::call_log) fn has_first_format(&self) -> bool {
        self.earlier.has_first_format
    }

    /// Whether a write is under way, so that the run may still make more.
    pub(in crate::call_log) fn is_busy(&self) -> bool {
        self.writes_in_flight > 0
    }

    /// The writes that earlier runs made and may have left standing, and that this run has not
    /// made.
    pub(in crate::call_log) fn skipped(&self) -> Vec<usize> {
        let skipped = self.earlier.pending().filter(|&number| !self.entry(number).is_optional);
        skipped.collect::<BTreeSet<_>>().into_iter().collect()
    }
}
