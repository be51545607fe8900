//! Carrying out a decision: what the run has done with each call, and the events that this logs.

use std::collections::BTreeSet;

use tower_steady_core::IdempotencyKey;

use super::{Admitted, Calls, Candidate, Decision, EarlierRuns};
use crate::call_log::{
    format::{CallEnding, CallOutcome, Entry, Event, Kind, Repeat, Request},
    history::History,
};

/// What this run has done with one call.
#[derive(Clone, Default)]
pub(super) struct Progress {
    pub(super) is_made: bool,
    /// What the run last asked. The log may know the call by an older request.
    pub(super) request: Request,
    /// How many alternatives of its name came before it.
    occurrence: u32,
    pub(super) in_flight: usize,
    /// Whether a send that has ended, in any run, may have applied.
    may_have_applied: bool,
    pub(super) last: Option<CallOutcome>,
}

impl Calls {
    pub(in crate::call_log) fn after(history: History) -> Self {
        let progress = history.calls.iter().map(|call| Progress {
            may_have_applied: call.may_have_applied(),
            ..Progress::default()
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
        self.progress.push(Progress::default());
        self.log(Event::Began(Entry { key, ..call.entry.clone() }));
        self.claim(number, call);
        self.send(number, call)
    }

    /// Makes a call that is in the log. One that may have applied keeps its entry, and so its window.
    pub(super) fn resend(&mut self, number: usize, call: &Candidate<'_>) -> Decision {
        self.claim(number, call);
        let logged = &self.history.calls[number];
        if !logged.may_have_applied() || logged.is_allowed {
            let key = if logged.is_void { self.unused_key(call) } else { logged.entry.key.clone() };
            self.log(Event::Resent { call: number, entry: Entry { key, ..call.entry.clone() } });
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

    /// Takes in how one send of a call ended.
    pub(in crate::call_log) fn end(&mut self, number: usize, mut ending: CallEnding) {
        let entry = self.entry(number);
        // A read must run again to settle the writes that were made in it.
        if entry.is_read() && ending.result.is_none() && self.history.may_stand_inside(number) {
            ending.outcome = CallOutcome::Unknown;
        }
        self.writes_in_flight -= usize::from(entry.kind != Kind::Step);
        self.set_last(number, Some(ending.outcome));
        let progress = &mut self.progress[number];
        progress.in_flight -= 1;
        if self.history.calls[number].has_succeeded() {
            return;
        }
        // A call's resend fails only on a replayed refusal, and a step only by its own word. Both
        // speak for the earlier sends too.
        let is_disproved = ending.outcome == CallOutcome::Failed && progress.in_flight == 0;
        progress.may_have_applied =
            ending.may_have_applied() || progress.may_have_applied && !is_disproved;
        if !ending.may_have_applied() && (progress.may_have_applied || progress.in_flight > 0) {
            ending.outcome = CallOutcome::Unknown;
        }
        self.log(Event::Ended { call: number, ending });
    }

    /// Notes that `call` is the log's call with this number.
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
                let Entry { name, step, credentials, .. } = call.entry.clone();
                self.log(Event::Renamed { call: number, name, step, credentials });
            }
        }
    }

    fn send(&mut self, number: usize, call: &Candidate<'_>) -> Decision {
        let (Entry { kind, key, repeat, is_optional, .. }, progress) =
            (&self.history.calls[number].entry, &mut self.progress[number]);
        progress.in_flight += 1;
        self.writes_in_flight += usize::from(*kind != Kind::Step);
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

    /// What the keys of the calls in a step are derived from. This is stored data.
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

    /// The writes of earlier runs that this one had to make, and has not.
    pub(in crate::call_log) fn skipped(&self) -> Vec<usize> {
        let skipped = self.earlier.pending().filter(|&number| !self.entry(number).is_optional);
        skipped.collect::<BTreeSet<_>>().into_iter().collect()
    }
}
