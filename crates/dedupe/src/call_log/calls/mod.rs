//! What one run has done with each call, and the events that this adds to the log. There is no I/O
//! here. `matching` decides which logged call each of the run's calls is.

mod matching;

use std::collections::{BTreeSet, HashMap, HashSet};

use tower_steady_core::IdempotencyKey;

use super::{
    format::{CallEnding, CallOutcome, Entry, Event, Kind, Request},
    history::History,
};

const MAX_NUMBERS_SHOWN: usize = 100;

/// A call that the run wants to make.
pub(super) struct Asked {
    /// Its key is the one that it came with.
    pub(super) entry: Entry,
    pub(super) is_resend: bool,
    /// If not, only its key can tell it from another call, or show that it is the same.
    pub(super) has_known_body: bool,
    /// How a log of the first format would describe it.
    pub(super) first_format: Vec<Request>,
}

pub(super) enum Decision {
    Send(Admitted),
    /// It is not made, and ends as it did before.
    GiveBack {
        number: usize,
        ending: CallEnding,
    },
    /// It is new, and the run has yet to make a logged write, which an earlier run `reached_after`
    /// so many milliseconds. Ask again when the run has made another call.
    WaitToBegin {
        reached_after: u64,
    },
    /// It failed, and the run has yet to make a write that followed. Ask again likewise.
    WaitToResend,
    /// It is not made, for this reason, and the run may go on.
    Refuse(String),
    /// The run must not go on, for this reason.
    Stop(String),
}

/// A call that may be made once the log is stored.
pub(super) struct Admitted {
    pub(super) number: usize,
    pub(super) key: Option<String>,
    /// Whether it may have applied already.
    pub(super) is_resend: bool,
    pub(super) repeat_until: u64,
}

/// What this run has done with one call.
#[derive(Clone, Default)]
struct Progress {
    is_made: bool,
    in_flight: usize,
    /// Whether a send that has ended, in any run, may have applied.
    may_have_applied: bool,
    last: Option<CallOutcome>,
}

#[derive(Default)]
pub(super) struct Calls {
    pub(super) history: History,
    /// The events that have yet to be stored.
    pub(super) unsaved: Vec<Event>,
    /// The failures that were given back though they might have passed.
    withheld: Vec<usize>,
    progress: Vec<Progress>,
    /// How many writes are under way.
    in_flight: usize,
    /// The logged writes that this run must make, and has not yet.
    pending: BTreeSet<usize>,
    /// The calls that an operator has resolved, and this run has not yet made. They may have changed.
    amended: BTreeSet<usize>,
    /// The logged calls that this run has not yet made.
    earlier: HashMap<Request, BTreeSet<usize>>,
    /// This run's last call of each request in each step, and of each name.
    by_request: HashMap<(Request, Option<String>), usize>,
    by_name: HashMap<String, usize>,
    /// The calls of any run that were sent under each key, and this run's that came with it.
    by_key: HashMap<String, Vec<usize>>,
    /// The keys that were derived in this run, and that no call has come with yet.
    fresh_keys: HashSet<String>,
    derived_keys: HashSet<String>,
    sent_keys: HashSet<String>,
    /// The old names of calls that this run made under other names and other credentials.
    displaced: HashSet<(Request, String)>,
    /// The request that this run first matched with each entry of the first format.
    upgraded: HashMap<Request, Request>,
}

impl Calls {
    pub(super) fn after(history: History) -> Self {
        let mut calls = Self::default();
        for (number, call) in history.calls.iter().enumerate() {
            let may_have_applied = call.may_have_applied();
            calls.progress.push(Progress { may_have_applied, ..Progress::default() });
            calls.sent_keys.extend(call.entry.key.clone());
            if call.is_void || call.is_allowed {
                calls.amended.insert(number);
            }
            calls.earlier.entry(call.entry.request).or_default().insert(number);
            call.entry.key.iter().for_each(|key| calls.index_key(key, number));
            if call.may_stand() && !call.entry.is_optional {
                calls.pending.insert(number);
            }
        }
        Self { history, ..calls }
    }

    pub(super) fn key_derived(&mut self, key: &IdempotencyKey) {
        // A step that is tried again derives the same keys, for the same calls.
        if self.derived_keys.insert(key.as_str().into()) {
            self.fresh_keys.insert(key.as_str().into());
        }
    }

    fn begin(&mut self, asked: &Asked, has_own_key: bool) -> Decision {
        let (number, mut entry) = (self.progress.len(), asked.entry.clone());
        // If its entry was taken for another account's, renamed, then its key is still its own.
        let is_displaced =
            entry.name.clone().is_some_and(|it| self.displaced.remove(&(entry.request, it)));
        entry.key = self.take_key(number, entry.key.as_deref(), has_own_key || is_displaced);
        self.progress.push(Progress::default());
        self.log(Event::Began(entry));
        self.mark_made(number, asked);
        self.send(number)
    }

    /// The key to send a call under. A derived one is replaced if it has been used, as when calls
    /// come in another order.
    fn take_key(&mut self, number: usize, key: Option<&str>, is_own: bool) -> Option<String> {
        let mut key = IdempotencyKey::new(key?).expect("it was a key");
        while !self.sent_keys.insert(key.as_str().into()) && !is_own {
            key = key.child("next");
        }
        self.index_key(key.as_str(), number);
        Some(key.as_str().into())
    }

    /// Makes a call that is in the log.
    fn make(&mut self, number: usize, asked: &Asked, has_own_key: bool) -> Decision {
        let call = &self.history.calls[number];
        if call.has_result() {
            let ending = call.ending.clone().expect("it has a result");
            return self.give_back(number, asked, ending);
        }
        let is_new_send = !call.may_have_applied() || call.is_allowed;
        let (mut key, is_void) = (call.entry.key.clone(), call.is_void);
        self.mark_made(number, asked);
        if is_void {
            key = self.take_key(number, asked.entry.key.as_deref(), has_own_key);
        }
        if is_new_send {
            let Entry { request, repeat_until, .. } = asked.entry;
            self.log(Event::Resent { call: number, request, key, repeat_until });
        }
        self.send(number)
    }

    fn send(&mut self, number: usize) -> Decision {
        let progress = &mut self.progress[number];
        (progress.in_flight, progress.last) = (progress.in_flight + 1, None);
        let Entry { kind, key, repeat_until, .. } = &self.history.calls[number].entry;
        self.in_flight += usize::from(*kind != Kind::Step);
        let (key, is_resend) = (key.clone(), progress.may_have_applied);
        Decision::Send(Admitted { number, key, is_resend, repeat_until: *repeat_until })
    }

    fn give_back(&mut self, number: usize, asked: &Asked, ending: CallEnding) -> Decision {
        self.mark_made(number, asked);
        self.progress[number].last = Some(ending.outcome);
        if asked.entry.kind == Kind::Step {
            let History { calls, .. } = &self.history;
            let is_inside =
                |it: usize| self.history.steps_around(&calls[it]).any(|it| it == number);
            let began_before_its_end = |&it: &usize| calls[it].began_at < calls[number].ended_at;
            let before = self.pending.iter().copied().take_while(began_before_its_end);
            let inside: Vec<_> = before.filter(|&it| is_inside(it)).collect();
            inside.into_iter().for_each(|it| self.take_from_earlier(it));
        }
        Decision::GiveBack { number, ending }
    }

    fn mark_made(&mut self, number: usize, Asked { entry, .. }: &Asked) {
        self.take_from_earlier(number);
        self.by_request.insert((entry.request, entry.step.clone()), number);
        self.by_name.extend(entry.name.clone().map(|name| (name, number)));
        if let Some(key) = &entry.key {
            self.fresh_keys.remove(key);
            self.index_key(key, number);
        }
        let logged = self.entry(number);
        if (&logged.name, &logged.step) != (&entry.name, &entry.step) {
            let old_name = logged.name.clone().filter(|_| logged.credentials != entry.credentials);
            self.displaced.extend(old_name.map(|name| (entry.request, name)));
            let (name, step) = (entry.name.clone(), entry.step.clone());
            self.log(Event::Renamed { call: number, name, step });
        }
    }

    fn take_from_earlier(&mut self, number: usize) {
        self.progress[number].is_made = true;
        self.pending.remove(&number);
        self.amended.remove(&number);
        if let Some(twins) = self.earlier.get_mut(&self.history.calls[number].entry.request) {
            twins.remove(&number);
        }
    }

    /// Takes in how one send of a call ended.
    pub(super) fn end(&mut self, number: usize, mut ending: CallEnding) {
        let (call, progress) = (&self.history.calls[number], &mut self.progress[number]);
        (progress.in_flight, progress.last) = (progress.in_flight - 1, Some(ending.outcome));
        self.in_flight -= usize::from(call.entry.kind != Kind::Step);
        // A call's resend fails only on a replayed refusal, and a step only by its own word. Both
        // speak for the earlier sends too.
        let is_disproved = ending.outcome == CallOutcome::Failed && progress.in_flight == 0;
        progress.may_have_applied =
            ending.may_have_applied() || progress.may_have_applied && !is_disproved;
        if call.has_succeeded() {
            progress.may_have_applied = true;
            return;
        } else if !ending.may_have_applied()
            && (progress.may_have_applied || progress.in_flight > 0)
        {
            ending.outcome = CallOutcome::Unknown;
        }
        let is_news =
            ending.outcome != CallOutcome::Unknown || ending.is_final || call.ending.is_some();
        if is_news {
            self.log(Event::Ended { call: number, ending });
        }
    }

    fn log(&mut self, event: Event) {
        self.history.apply(event.clone()).expect("it names a call");
        self.unsaved.push(event);
    }

    fn index_key(&mut self, key: &str, number: usize) {
        let calls = self.by_key.entry(key.into()).or_default();
        if !calls.contains(&number) {
            calls.push(number);
        }
    }

    fn entry(&self, number: usize) -> &Entry {
        &self.history.calls[number].entry
    }

    fn is_repeatable(&self, number: usize) -> bool {
        self.entry(number).repeat_until > 0
    }

    /// Names the failures that were given back though they might have passed, if there are any.
    pub(super) fn describe_withheld(&self) -> Option<String> {
        let (first, others) = self.withheld.split_first()?;
        let others = &others[..others.len().min(MAX_NUMBERS_SHOWN)];
        let likewise =
            if others.is_empty() { String::new() } else { format!(", as did calls {others:?},") };
        Some(format!(
            "call {first}, `{}`, failed{likewise} and is not made again, since a later write may \
             have been made in its place; name separate calls with `CallOptions::step`",
            self.entry(*first).title()
        ))
    }

    /// Whether a write is under way, so that the run may still make more.
    pub(super) fn is_busy(&self) -> bool {
        self.in_flight > 0
    }

    /// The writes of earlier runs that this one had to make, and has not.
    pub(super) fn skipped(&self) -> Vec<usize> {
        self.pending.iter().copied().collect()
    }
}
