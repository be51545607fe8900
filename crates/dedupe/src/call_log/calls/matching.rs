//! Matching a run's calls with the log's.
//!
//! A call is known by its whole request, and by how many such requests the run has made. The rules:
//!
//! 1. A call that is in the log keeps its key, whatever it is now called.
//! 2. A failure is given back unsent if a later write may have been made in its place.
//! 3. A new write waits until the run has made the logged ones, since it may be one of them, changed.
//! 4. A request that may be either a resend or a second write is refused.
//! 5. Of the calls that share a name, at most one may apply.

use super::{Asked, Calls, Decision, Progress};
use crate::call_log::format::{CallOutcome, Entry, Kind, Request};

/// The most writes and steps of one operation.
const MAX_CALLS: usize = 10_000;

impl Calls {
    /// Decides what to do with a call. Only if the run `may_wait` can the answer be to wait.
    pub(in crate::call_log) fn admit(&mut self, asked: &Asked, may_wait: bool) -> Decision {
        self.try_admit(asked, may_wait).unwrap_or_else(|refusal| refusal)
    }

    fn try_admit(&mut self, asked: &Asked, may_wait: bool) -> Result<Decision, Decision> {
        let entry = &asked.entry;
        let own_key = entry
            .key
            .as_ref()
            .filter(|key| !asked.has_known_body || !self.fresh_keys.contains(*key));
        let known = match self.repeated(asked, own_key)? {
            Some(number) => Some(number),
            None => self.logged(asked, own_key).map_err(Decision::Stop)?,
        };
        if let Some(number) = known {
            self.check_repeat(number).map_err(Decision::Stop)?;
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
            return Err(Decision::Stop(diverged(logged, logged_entry, entry)));
        } else if self.progress.len() >= MAX_CALLS {
            return Err(Decision::Stop(format!(
                "an operation may make at most {MAX_CALLS} writes and steps; split it into tasks"
            )));
        }
        Ok(self.begin(asked, own_key.is_some()))
    }

    /// The call of this run that `asked` sends again, if any. Applies rules 4 and 5.
    fn repeated(&self, asked: &Asked, own_key: Option<&String>) -> Result<Option<usize>, Decision> {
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
                _ => Err(Decision::Stop(format!(
                    "call {number}, `{}`, may have applied, so another of that name was not made; \
                     calls of one name are alternatives, so give separate calls separate names",
                    title()
                ))),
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
        // A rerun settles the first, and so shows which this is. If none can, the run goes on.
        let refuse = if self.is_repeatable(number) { Decision::Stop } else { Decision::Refuse };
        Err(refuse(format!(
            "`{}` was not sent: the same request has just ended as unknown, so this may be its \
             resend or a second write; mark a resend with `CallOptions::resend`, or name separate \
             calls with `CallOptions::step`",
            title()
        )))
    }

    /// A run starts only if what cannot be repeated is in finished steps, but a step may be renamed.
    fn check_repeat(&self, number: usize) -> Result<(), String> {
        let call = &self.history.calls[number];
        let is_repeat =
            call.may_have_applied() && !call.has_result() && !self.progress[number].is_made;
        if is_repeat && !call.is_allowed && !self.is_repeatable(number) {
            return Err(format!(
                "call {number}, `{}`, may have applied, and is not safe to repeat; it was made in \
                 a step that this run does not have, or that must run again",
                call.entry.title()
            ));
        }
        Ok(())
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
        // A failed alternative whose request has changed is known by its name and derived key.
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
            let (call, logged) = (&self.history.calls[number], self.entry(number));
            let was_given_back =
                |step: usize| self.progress[step].is_made && self.history.calls[step].has_result();
            if self.history.steps_around(call).any(was_given_back) {
                continue;
            }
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
