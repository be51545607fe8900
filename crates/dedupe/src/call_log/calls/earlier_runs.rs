//! Finding which call of an earlier run a call is.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{CallMatcher, Candidate, Refusal, reasons};
use crate::call_log::{
    format::{CallKind, RequestHashes},
    history::{Call, History},
    names::NamePath,
};

/// The logged calls that this run has yet to make.
#[derive(Default)]
pub(super) struct EarlierRuns {
    by_request: HashMap<RequestHashes, BTreeSet<usize>>,
    by_key: HashMap<String, BTreeSet<usize>>,
    /// The calls that may have left an effect, by the position of their last send in the log.
    pending: BTreeMap<usize, usize>,
    /// The calls in `pending`, by their names.
    pending_by_names: BTreeMap<Vec<String>, BTreeSet<usize>>,
    /// The calls that an operator has resolved.
    amended: BTreeSet<usize>,
    /// The first log format hashed only part of a request. This maps each such hash to the whole
    /// request that this run matched with it, so that a different request cannot match it too.
    upgraded: HashMap<RequestHashes, RequestHashes>,
    pub(super) has_first_format: bool,
}

impl EarlierRuns {
    pub(super) fn of(history: &History) -> Self {
        let mut earlier = Self::default();
        for (number, call) in history.calls.iter().enumerate() {
            earlier.by_request.entry(call.entry.request).or_default().insert(number);
            if let Some(key) = &call.entry.key {
                earlier.by_key.entry(key.clone()).or_default().insert(number);
            }
            if call.may_stand() {
                earlier.pending.insert(call.sent_at, number);
                earlier
                    .pending_by_names
                    .entry(call.path.names().into())
                    .or_default()
                    .insert(number);
            }
            earlier.amended.extend(call.is_amended().then_some(number));
            earlier.has_first_format |= call.entry.kind == CallKind::FirstFormat;
        }
        earlier
    }

    /// Notes that the run has made the call, or has been given the result of a step around it.
    pub(super) fn remove(&mut self, number: usize, call: &Call) {
        let same_key = call.entry.key.as_ref().and_then(|key| self.by_key.get_mut(key));
        let same_request = self.by_request.get_mut(&call.entry.request);
        let same_names = self.pending_by_names.get_mut(call.path.names());
        let sets = [same_key, same_request, same_names, Some(&mut self.amended)];
        sets.into_iter().flatten().for_each(|set| _ = set.remove(&number));
        self.pending.remove(&call.sent_at);
    }

    /// The calls that may have left an effect and that this run has yet to make, in the order that
    /// they were sent.
    pub(super) fn pending(&self) -> impl DoubleEndedIterator<Item = usize> {
        self.pending.values().copied()
    }

    /// The pending calls whose names do not differ from those of `path`.
    pub(super) fn pending_like<'a>(&'a self, path: &'a NamePath) -> impl Iterator<Item = usize> {
        let (names, all) = (path.names(), &self.pending_by_names);
        let inside = all.range(names.to_vec()..).take_while(|(its, _)| its.starts_with(names));
        let around = (0..names.len()).filter_map(|depth| all.get(&names[..depth]));
        inside.map(|(_, calls)| calls).chain(around).flat_map(|calls| calls.iter().rev()).copied()
    }

    pub(super) fn with_request(&self, request: RequestHashes) -> impl Iterator<Item = usize> {
        self.by_request.get(&request).into_iter().flatten().copied()
    }

    fn with_key(&self, key: Option<&String>) -> impl Iterator<Item = usize> {
        key.and_then(|key| self.by_key.get(key)).into_iter().flatten().copied()
    }
}

impl CallMatcher {
    /// Finds the logged call that `call` repeats, if there is one.
    pub(super) fn find_in_earlier_runs(
        &mut self,
        call: &Candidate<'_>,
    ) -> Result<Option<usize>, Refusal> {
        let found = match call.fixed_key {
            Some(_) => self.find_by_key(call),
            None => self.find_by_request(call.entry.request, call),
        };
        if found.is_some() {
            return Ok(found);
        }
        Ok(self.find_in_first_format(call)?.or_else(|| self.find_by_place(call)))
    }

    /// Finds the logged call with the same key, URL and headers. The dependency dedupes by that key
    /// whatever the body, so the body only chooses among several matches.
    fn find_by_key(&self, call: &Candidate<'_>) -> Option<usize> {
        let RequestHashes { url, headers, body } = call.entry.request;
        let calls = self.earlier.with_key(call.fixed_key).filter(|&number| {
            let logged = self.entry(number).request;
            (logged.url, logged.headers) == (url, headers)
        });
        let is_open = |number: usize| self.history.calls[number].may_have_applied();
        calls.max_by_key(|&number| (self.entry(number).request.body == body, is_open(number)))
    }

    /// Finds the logged call with this request, preferring one with the same name and credentials.
    /// Either may change between runs. If both differ, the logged call may be another account's, so
    /// it does not match.
    fn find_by_request(&self, request: RequestHashes, call: &Candidate<'_>) -> Option<usize> {
        let mut best = None;
        for number in self.earlier.with_request(request) {
            let logged = &self.history.calls[number];
            let is_same_account = logged.entry.credentials == call.entry.credentials;
            let is_same_key =
                logged.entry.kind != CallKind::FirstFormat || logged.entry.key == call.entry.key;
            let likeness = [logged.entry.has_place_of(call.entry), is_same_account, is_same_key];
            if likeness == [true; 3] {
                return Some(number);
            }
            let may_be_it = is_same_account || !logged.path.differs_from(&call.path);
            if may_be_it && best.is_none_or(|(_, most)| likeness > most) {
                best = Some((number, likeness));
            }
        }
        best.map(|(number, _)| number)
    }

    fn find_in_first_format(&mut self, call: &Candidate<'_>) -> Result<Option<usize>, Refusal> {
        for &identity in &call.asked.first_format {
            let has_its_key = |&it: &usize| self.entry(it).key == call.entry.key;
            let found = self.find_by_request(identity, call);
            if let Some(found) = found.filter(|it| call.fixed_key.is_none() || has_its_key(it)) {
                self.earlier.upgraded.entry(identity).or_insert(call.entry.request);
                return Ok(Some(found));
            }
            if self.earlier.upgraded.get(&identity).is_some_and(|it| *it != call.entry.request) {
                return Err(reasons::first_format_cannot_tell(call));
            }
        }
        Ok(None)
    }

    /// Finds a logged call whose request has changed, by its name or by its derived key, which
    /// stands for its position in the run. Such a match is safe in only two cases: the call will
    /// get its logged failure and not be sent, or an operator has resolved it.
    fn find_by_place(&self, call: &Candidate<'_>) -> Option<usize> {
        let has_its_name =
            |it| call.entry.name.is_some() && self.entry(it).has_place_of(call.entry);
        let same_key = || self.earlier.with_key(call.entry.key.as_ref());
        let amended = || self.earlier.amended.iter().copied();
        let is_unnamed = |it| call.entry.name.is_none() || self.entry(it).name.is_none();
        let is_rerun =
            |it: usize| self.history.calls[it].is_allowed && !self.history.calls[it].has_result();
        same_key()
            .find(|&it| has_its_name(it) && self.find_stand_in(it).is_some())
            .or_else(|| amended().find(|&it| has_its_name(it)))
            .or_else(|| same_key().find(|&it| is_unnamed(it) && self.earlier.amended.contains(&it)))
            .or_else(|| self.look_alikes(call).find(|&it| is_rerun(it)))
    }

    /// Finds a logged call with the same request and another name, when nothing shows whether
    /// `call` is that call renamed. That is so if their credentials differ too, or their bodies
    /// cannot be compared.
    pub(super) fn find_look_alike(&self, call: &Candidate<'_>) -> Option<usize> {
        self.look_alikes(call).next()
    }

    fn look_alikes(&self, call: &Candidate<'_>) -> impl Iterator<Item = usize> {
        let has_own_key = call.entry.key.is_some() && !call.has_derived_key;
        self.earlier.with_request(call.entry.request).filter(move |&number| {
            let is_renamed = !self.entry(number).has_place_of(call.entry);
            is_renamed && !self.is_known_apart(call, number) && !has_own_key
        })
    }

    /// Whether `call` is in a step that was logged before the other call, under a different name.
    /// The two names were then in one run, so neither is the other's new name.
    pub(super) fn is_known_apart(&self, call: &Candidate<'_>, other: usize) -> bool {
        let path = |number: usize| &self.history.calls[number].path;
        let mut steps = self.history.steps_from(call.entry.step);
        steps.any(|step| step < other && path(step).differs_from(path(other)))
    }
}
