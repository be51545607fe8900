//! One run's calls, matched with the log's. There is no I/O here.
//!
//! A call is known by its whole request, and by how many such requests the run has made. The rules:
//!
//! 1. A call that is in the log keeps its key, whatever it is now called.
//! 2. A failure is given back unsent if a later write may have been made in its place.
//! 3. A new write waits until the run has made the logged ones, since it may be one of them, changed.
//! 4. A request that may be either a resend or a second write is refused.
//! 5. Of the calls that share a name, at most one may apply.

use std::collections::{BTreeSet, HashMap, HashSet};

use tower_steady_core::IdempotencyKey;

use super::{
    format::{CallEnding, CallOutcome, Entry, Event, Kind, Request},
    history::History,
};

/// The most writes and steps of one operation.
const MAX_CALLS: usize = 10_000;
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
        self.fresh_keys.insert(key.as_str().into());
    }

    /// Decides what to do with a call. Only if the run `may_wait` can the answer be to wait.
    pub(super) fn admit(&mut self, asked: &Asked, may_wait: bool) -> Decision {
        self.try_admit(asked, may_wait).unwrap_or_else(Decision::Stop)
    }

    fn try_admit(&mut self, asked: &Asked, may_wait: bool) -> Result<Decision, String> {
        let entry = &asked.entry;
        let own_key = entry
            .key
            .as_ref()
            .filter(|key| !asked.has_known_body || !self.fresh_keys.contains(*key));
        let known = match self.repeated(asked, own_key)? {
            Some(number) => Some(number),
            None => self.logged(asked, own_key)?,
        };
        if let Some(number) = known {
            return Ok(match self.made_in_place_of(number) {
                Some(later) => self.withhold(number, later, asked, may_wait),
                None => self.make(number, asked, own_key.is_some()),
            });
        }
        if let Some(logged) = self.may_have_become(entry) {
            let logged_entry = self.entry(logged);
            if may_wait {
                return Ok(Decision::WaitToBegin { reached_after: logged_entry.reached_after });
            }
            return Err(diverged(logged, logged_entry, entry));
        } else if self.progress.len() >= MAX_CALLS {
            return Err(format!(
                "an operation may make at most {MAX_CALLS} writes and steps; split it into tasks"
            ));
        }
        Ok(self.begin(asked, own_key.is_some()))
    }

    /// The call of this run that `asked` sends again, if any. Applies rules 4 and 5.
    fn repeated(&self, asked: &Asked, own_key: Option<&String>) -> Result<Option<usize>, String> {
        let (entry, title) = (&asked.entry, || asked.entry.title());
        let is_open = |number: usize| {
            self.history.calls[number].may_have_applied() || self.progress[number].in_flight > 0
        };
        let is_same = |number: usize| self.entry(number).request == entry.request;
        if let Some(number) = self.under_key(own_key, entry, true)
            && (is_open(number) || is_same(number))
        {
            return Ok(Some(number));
        }
        if let Some(&number) = entry.name.as_ref().and_then(|name| self.by_name.get(name)) {
            let Progress { last, in_flight, .. } = self.progress[number];
            let is_retry = in_flight == 0 && last != Some(CallOutcome::Succeeded);
            let is_same = is_same(number) && own_key.is_none();
            return match (is_same && is_retry, is_open(number)) {
                (true, is_open) if !is_open || self.is_repeatable(number) => Ok(Some(number)),
                (_, false) => Ok(None),
                _ => Err(format!(
                    "call {number}, `{}`, may have applied, so another of that name was not made; \
                     calls of one name are alternatives, so give separate calls separate names",
                    title()
                )),
            };
        }
        let twin = self.by_request.get(&(entry.request, entry.step.clone())).copied();
        let Some(number) = twin.filter(|_| own_key.is_none() && asked.has_known_body) else {
            return Ok(None);
        };
        let last = self.progress[number].last;
        if entry.key.is_none() && entry.repeat_until == u64::MAX
            || asked.is_resend && last != Some(CallOutcome::Succeeded)
        {
            return Ok(Some(number));
        } else if last != Some(CallOutcome::Unknown) || entry.is_independent_of(self.entry(number))
        {
            return Ok(None);
        }
        Err(format!(
            "`{}` was not sent: the same request has just ended as unknown, so this may be its \
             resend or a second write; mark a resend with `CallOptions::resend`, or name separate \
             calls with `CallOptions::step`",
            title()
        ))
    }

    /// The call of an earlier run that `asked` is, if any.
    fn logged(&mut self, asked: &Asked, own_key: Option<&String>) -> Result<Option<usize>, String> {
        let entry = &asked.entry;
        let found = match own_key {
            Some(_) => self.under_key(own_key, entry, false),
            None => self.best_of(entry.request, entry),
        };
        if found.is_some() {
            return Ok(found);
        }
        for &known_as in &asked.first_format {
            let found = self.best_of(known_as, entry);
            let found = found.filter(|&it| own_key.is_none() || self.entry(it).key == entry.key);
            if found.is_some() {
                self.upgraded.entry(known_as).or_insert(entry.request);
                return Ok(found);
            } else if self.upgraded.get(&known_as).is_some_and(|first| *first != entry.request) {
                return Err(format!(
                    "`{}` was not sent: a log of version 0.2 cannot tell it from a call that \
                     differs only in a header or host, so it may have been sent under that \
                     call's key",
                    entry.title()
                ));
            }
        }
        // A failed alternative that has changed is still the one that its name and place make it.
        let same_key =
            entry.key.as_ref().and_then(|key| self.by_key.get(key)).into_iter().flatten();
        let failed = same_key.copied().filter(|_| entry.name.is_some()).find(|&number| {
            !self.progress[number].is_made
                && self.entry(number).name == entry.name
                && self.made_in_place_of(number).is_some()
        });
        let is_in_its_place = |&number: &usize| match (self.entry(number), &entry.name) {
            (Entry { name: Some(logged), .. }, Some(name)) => logged == name,
            (logged, _) => logged.key.is_some() && logged.key == entry.key,
        };
        Ok(failed.or_else(|| self.amended.iter().copied().find(is_in_its_place)))
    }

    /// The logged call with this request that is most like `entry`, of those not yet made.
    fn best_of(&self, request: Request, entry: &Entry) -> Option<usize> {
        let mut best: Option<(usize, [bool; 3])> = None;
        for &number in self.earlier.get(&request)? {
            let logged = self.entry(number);
            let is_same_account = logged.credentials == entry.credentials;
            let is_same_name = (&logged.name, &logged.step) == (&entry.name, &entry.step);
            let is_same_key = logged.kind != Kind::FirstFormat || logged.key == entry.key;
            let likeness = [is_same_name, is_same_account, is_same_key];
            if likeness == [true; 3] {
                return Some(number);
            }
            if best.is_none_or(|(_, most)| likeness > most) {
                best = Some((number, likeness));
            }
        }
        best.map(|(number, _)| number)
    }

    /// The call with the caller's own key, URL and headers. The dependency dedupes it by that key,
    /// so its body matters only in choosing among several.
    fn under_key(&self, key: Option<&String>, entry: &Entry, is_made: bool) -> Option<usize> {
        let Request { url, headers, body } = entry.request;
        let calls = self.by_key.get(key?)?.iter().copied().filter(|&number| {
            let logged = self.entry(number).request;
            self.progress[number].is_made == is_made
                && (logged.url, logged.headers) == (url, headers)
        });
        let is_open = |number: usize| self.history.calls[number].may_have_applied();
        calls.max_by_key(|&number| (self.entry(number).request.body == body, is_open(number)))
    }

    /// If the call failed, a write that followed the failure and that this run has yet to make.
    fn made_in_place_of(&self, number: usize) -> Option<usize> {
        let call = &self.history.calls[number];
        let ending = call.ending.as_ref().filter(|it| it.is_final || !it.may_have_applied())?;
        let pending = self.pending.iter().copied().filter(|&it| it != number && !call.is_allowed);
        pending.rev().find(|&later| {
            let later = &self.history.calls[later];
            later.sent_at > call.ended_at && (ending.is_final || !call.is_independent_of(later))
        })
    }

    /// Applies rule 2. If the run makes the `later` write while this call waits, then that write
    /// does not depend on the failure, which may then be tried again.
    fn withhold(&mut self, number: usize, later: usize, asked: &Asked, may_wait: bool) -> Decision {
        let ending = self.history.calls[number].ending.clone().expect("it failed");
        let later_entry = self.entry(later);
        let is_alternative =
            later_entry.name.is_some() && self.entry(number).name == later_entry.name;
        if !ending.is_final && !is_alternative {
            // Once a wait has been in vain, the run is making its calls in turn.
            if may_wait && self.withheld.is_empty() {
                return Decision::WaitToResend;
            }
            self.withheld.push(number);
        }
        self.give_back(number, asked, ending)
    }

    /// A pending write of which the new `entry` may be a changed form. Calls with different names
    /// may come in any order.
    fn may_have_become(&self, entry: &Entry) -> Option<usize> {
        let mut pending = self.pending.iter().copied().filter(|_| !entry.is_optional);
        pending.find(|&number| {
            let (call, logged) = (&self.history.calls[number], self.entry(number));
            let is_other_call = (logged.kind, entry.kind) == (Kind::Call, Kind::Call)
                && logged.name.is_some()
                && entry.name.is_some()
                && logged.name != entry.name;
            !call.is_allowed && !is_other_call
        })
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

fn diverged(number: usize, logged: &Entry, asked: &Entry) -> String {
    let to = if logged.dependency.is_empty() { "" } else { " to " };
    format!(
        "this run has diverged from an earlier one, whose call {number} was `{}`{to}{}; `{}` came \
         in its place{}, so it was not made; take ids and the time from `Operation::uuid` and \
         `started_at`, read what may change with `Operation::remember`, and name calls whose \
         order varies with `CallOptions::step`",
        logged.title(),
        logged.dependency,
        asked.title(),
        asked.difference(logged),
    )
}
