//! Finding which of this run's own calls a call repeats.

use std::collections::{BTreeSet, HashMap};

use super::{CallMatcher, Candidate, Refusal, reasons};
use crate::call_log::format::{CallKind, CallOutcome, Repeat, RequestHashes};

/// The calls that this run has made, by name and by request. Names and requests are counted
/// separately within each step.
#[derive(Default)]
pub(super) struct ThisRun {
    last_by_request: HashMap<(Option<usize>, RequestHashes), usize>,
    last_by_name: HashMap<(Option<usize>, String), usize>,
    by_key: HashMap<String, Vec<usize>>,
    /// The URL, body and number of each call that has ended as unknown, and is not being resent.
    unknown: BTreeSet<(u64, u64, usize)>,
}

impl ThisRun {
    /// Returns the call that last had this one's name, if any did.
    pub(super) fn add(&mut self, number: usize, call: &Candidate<'_>) -> Option<usize> {
        let entry = call.entry;
        self.last_by_request.insert((entry.step, entry.request), number);
        entry.key.iter().for_each(|key| self.add_key(key, number));
        self.last_by_name.insert((entry.step, entry.name.clone()?), number)
    }

    pub(super) fn add_key(&mut self, key: &str, number: usize) {
        let calls = self.by_key.entry(key.into()).or_default();
        if !calls.contains(&number) {
            calls.push(number);
        }
    }

    pub(super) fn set_unknown(&mut self, number: usize, request: RequestHashes, is_unknown: bool) {
        let call = (request.url, request.body, number);
        _ = if is_unknown { self.unknown.insert(call) } else { self.unknown.remove(&call) };
    }

    /// The unknown calls to `url`, with this body or with any.
    fn unknown_to(&self, url: u64, body: Option<u64>) -> impl Iterator<Item = usize> {
        let (least, most) = (body.unwrap_or(0), body.unwrap_or(u64::MAX));
        self.unknown.range((url, least, 0)..=(url, most, usize::MAX)).map(|call| call.2)
    }

    fn named_as(&self, call: &Candidate<'_>) -> Option<usize> {
        self.last_by_name.get(&(call.entry.step, call.entry.name.clone()?)).copied()
    }

    /// The last call with the same request. `None` if the body cannot be hashed, since the two
    /// bodies may then differ.
    fn twin_of(&self, call: &Candidate<'_>) -> Option<usize> {
        let twin = self.last_by_request.get(&(call.entry.step, call.entry.request));
        twin.copied().filter(|_| !call.asked.has_unknown_body)
    }
}

impl CallMatcher {
    /// Finds the call of this run that `call` is a resend of, if there is one.
    pub(super) fn find_in_this_run(&self, call: &Candidate<'_>) -> Result<Option<usize>, Refusal> {
        let has_own_key = call.entry.key.is_some() && !call.has_derived_key;
        let mut found = self.find_by_own_key(call);
        if found.is_none() && call.asked.is_resend && !has_own_key {
            found = self.find_resent(call)?;
        }
        if found.is_some() {
            return Ok(found);
        } else if let Some(namesake) = self.this_run.named_as(call) {
            return self.check_alternative(namesake, call);
        } else if call.entry.repeat == Repeat::Always {
            return Ok(self.this_run.twin_of(call).filter(|_| call.entry.key.is_none()));
        }
        match self.find_possible_original(call).filter(|_| !has_own_key) {
            Some(original) => Err(reasons::may_be_resend(&self.history, original, call)),
            None => Ok(None),
        }
    }

    /// Finds an earlier call under the same user's key. The dependency takes the two for one call
    /// whatever their bodies, so a different body makes a new call only if the earlier one had no
    /// effect.
    fn find_by_own_key(&self, call: &Candidate<'_>) -> Option<usize> {
        let asked = call.entry.request;
        let calls = self.this_run.by_key.get(call.fixed_key?)?.iter().copied().filter(|&number| {
            let made = self.progress[number].request;
            (made.url, made.headers) == (asked.url, asked.headers)
                && (made == asked || self.is_open(number))
        });
        calls.max_by_key(|&number| (self.progress[number].request == asked, self.is_open(number)))
    }

    /// Finds the call that a marked resend repeats. Headers are ignored if need be, since one such
    /// as a date may have changed. If unknown calls to this URL exist and none clearly matches, the
    /// resend is refused, since a new key could apply it twice.
    fn find_resent(&self, call: &Candidate<'_>) -> Result<Option<usize>, Refusal> {
        let RequestHashes { url, body, .. } = call.entry.request;
        let is_unsettled_twin = |&number: &usize| {
            let progress = &self.progress[number];
            progress.request == call.entry.request && progress.last != Some(CallOutcome::Succeeded)
        };
        let twin = self.this_run.named_as(call).or(self.this_run.twin_of(call));
        if let Some(twin) = twin.filter(is_unsettled_twin) {
            return Ok(Some(twin));
        }
        let mut same_body = self.this_run.unknown_to(url, Some(body));
        match (same_body.next(), same_body.next(), self.this_run.unknown_to(url, None).next()) {
            (Some(only), None, _) => Ok(Some(only)),
            (_, _, Some(_)) => Err(reasons::unmatched_resend(call)),
            (_, _, None) => Ok(None),
        }
    }

    /// Applies rule 2 to a call that has the name of an earlier one. With the same request, it is a
    /// resend. Otherwise it is an alternative, and is allowed only if the earlier one had no
    /// effect. A step is always an alternative, since it has no request to compare.
    fn check_alternative(
        &self,
        namesake: usize,
        call: &Candidate<'_>,
    ) -> Result<Option<usize>, Refusal> {
        let progress = &self.progress[namesake];
        let is_resend = call.entry.kind != CallKind::Step
            && call.fixed_key.is_none()
            && progress.request == call.entry.request
            && progress.in_flight == 0
            && progress.last != Some(CallOutcome::Succeeded);
        let is_open = self.is_open(namesake) || self.history.may_stand_inside(namesake);
        if is_resend && (!is_open || self.entry(namesake).repeat != Repeat::Never) {
            return Ok(Some(namesake));
        }
        if is_open { Err(reasons::name_is_taken(&self.history, namesake)) } else { Ok(None) }
    }

    /// Applies rule 1: finds an unknown call of which `call` may be an unmarked resend. For a keyed
    /// call, different headers do not rule that out, since a header may be a nonce whose name we do
    /// not know.
    fn find_possible_original(&self, call: &Candidate<'_>) -> Option<usize> {
        let RequestHashes { url, headers, body } = call.entry.request;
        self.this_run.unknown_to(url, Some(body)).filter(|_| call.asked.has_url).find(|&number| {
            (call.entry.key.is_some() || self.progress[number].request.headers == headers)
                && !self.history.calls[number].path.differs_from(&call.path)
        })
    }

    fn is_open(&self, number: usize) -> bool {
        self.history.calls[number].may_have_applied() || self.progress[number].in_flight > 0
    }
}
