//! Matching one run's writes against the log, and choosing their keys. There is no I/O here.

use std::collections::HashMap;

use tower_steady_core::{IdempotencyKey, Outcome};

use super::entry::Entry;

/// The most writes of one operation that may have applied.
const MAX_ENTRIES: usize = 1000;

/// The writes of this run and of earlier ones.
#[derive(Default)]
pub(super) struct Calls {
    calls: Vec<Call>,
    /// The keys derived in this run.
    derived: HashMap<IdempotencyKey, Derived>,
}

struct Derived {
    step: [u8; 16],
    /// The call that was made for it. Each attempt of an enclosing retry makes that call again.
    call: Option<usize>,
}

struct Call {
    entry: Entry,
    /// Whether an earlier run logged it, and this one has yet to make it.
    is_unmatched: bool,
    may_have_applied: bool,
    in_flight: usize,
    /// Whether it last ended without a success, so that the same request is a resend.
    has_failed: bool,
    is_stored: bool,
}

/// Why a write is not sent.
#[derive(Debug, thiserror::Error)]
pub(super) enum Refusal {
    #[error(
        "this run has diverged from an earlier one, which sent `{logged}` to {dependency}, so \
         `{asked}` was not sent; a rerun must send the same paths, bodies and keys, so take ids, keys and the \
         time from `Operation::uuid`, `key` and `started_at`, or name calls whose order varies \
         with `CallOptions::step`"
    )]
    Diverged { dependency: String, logged: String, asked: String },
    #[error("an operation may make at most {MAX_ENTRIES} writes; split its work into steps")]
    Full,
}

/// A write that may be sent once the log is stored.
pub(super) struct Admitted {
    pub(super) index: usize,
    pub(super) key: Option<IdempotencyKey>,
    pub(super) is_resend: bool,
    pub(super) repeat_until: u64,
}

impl Call {
    fn new(entry: Entry, is_earlier: bool) -> Self {
        Self {
            entry,
            is_unmatched: is_earlier,
            may_have_applied: is_earlier,
            in_flight: 0,
            has_failed: false,
            is_stored: is_earlier,
        }
    }

    fn needs_entry(&self) -> bool {
        self.may_have_applied || self.in_flight > 0
    }
}

impl Calls {
    pub(super) fn after(earlier: Vec<Entry>) -> Self {
        let calls = earlier.into_iter().map(|entry| Call::new(entry, true)).collect();
        Self { calls, ..Self::default() }
    }

    pub(super) fn key_derived(&mut self, key: &IdempotencyKey, step: [u8; 16]) {
        self.derived.insert(key.clone(), Derived { step, call: None });
    }

    /// The step that `key` was derived for, unless it is the caller's own.
    pub(super) fn step_of(&self, key: &IdempotencyKey) -> Option<[u8; 16]> {
        Some(self.derived.get(key)?.step)
    }

    /// Starts a call of `entry`, which came with `key`.
    pub(super) fn admit(
        &mut self,
        entry: &Entry,
        key: Option<&IdempotencyKey>,
    ) -> Result<Admitted, Refusal> {
        let derived = key.and_then(|key| self.derived.get(key));
        let same = |wanted: fn(&Call) -> bool| {
            self.calls.iter().position(|call| wanted(call) && call.entry.is_same_request(entry))
        };
        let known = match derived {
            Some(Derived { call: Some(index), .. }) => Some(*index),
            Some(_) => same(|call| call.has_failed).or_else(|| same(|call| call.is_unmatched)),
            None => same(|_| true),
        };
        if known.is_none_or(|index| !self.calls[index].needs_entry()) {
            self.check_new(entry)?;
        }
        let index = known.unwrap_or_else(|| {
            let mut entry = entry.clone();
            if let Some(key) = key.filter(|key| self.derived.contains_key(key)) {
                entry.key = Some(self.unused_key(key).as_str().into());
            }
            self.calls.push(Call::new(entry, false));
            self.calls.len() - 1
        });
        if let Some(derived) = key.and_then(|key| self.derived.get_mut(key)) {
            derived.call = Some(index);
        }
        let call = &mut self.calls[index];
        // Unkeyed writes to one target share an entry, and within a run each is a new one.
        let is_resend = call.may_have_applied && (key.is_some() || call.is_unmatched);
        (call.is_unmatched, call.has_failed) = (false, false);
        call.in_flight += 1;
        let logged_key = call.entry.key.as_ref().and_then(|key| key.parse().ok());
        Ok(Admitted {
            index,
            key: logged_key.filter(|logged| Some(logged) != key),
            is_resend,
            repeat_until: call.entry.repeat_until,
        })
    }

    fn check_new(&self, new: &Entry) -> Result<(), Refusal> {
        if let Some(logged) = self.unmatched().find(|logged| logged.may_have_become(new)) {
            let (logged, asked) = (logged.label.clone(), new.label.clone());
            return Err(Refusal::Diverged { dependency: new.dependency.clone(), logged, asked });
        }
        let entries = self.calls.iter().filter(|call| call.needs_entry()).count();
        if entries < MAX_ENTRIES { Ok(()) } else { Err(Refusal::Full) }
    }

    /// If calls come in another order, a logged one may have the key derived for a new one.
    fn unused_key(&self, derived: &IdempotencyKey) -> IdempotencyKey {
        let mut key = derived.clone();
        while self.calls.iter().any(|call| call.entry.key.as_deref() == Some(key.as_str())) {
            key = key.child("next");
        }
        key
    }

    pub(super) fn end(&mut self, index: usize, is_resend: bool, outcome: &Outcome) {
        let call = &mut self.calls[index];
        call.in_flight -= 1;
        match outcome {
            Outcome::Succeeded | Outcome::Unknown { .. } => call.may_have_applied = true,
            // A resend fails only on a replayed refusal, which speaks for the earlier sends too.
            Outcome::Failed if is_resend => call.may_have_applied = false,
            Outcome::Failed | Outcome::NotSent => {}
        }
        call.has_failed = *outcome != Outcome::Succeeded;
    }

    pub(super) fn may_have_applied(&self) -> bool {
        self.calls.iter().any(Call::needs_entry)
    }

    /// The writes of earlier runs that this one has not made.
    pub(super) fn unmatched(&self) -> impl Iterator<Item = &Entry> {
        self.calls.iter().filter(|call| call.is_unmatched).map(|call| &call.entry)
    }

    /// The entries to store, unless they are stored already. From now on they count as stored.
    pub(super) fn take_changes(&mut self) -> Option<Vec<Entry>> {
        if self.calls.iter().all(|call| call.is_stored == call.needs_entry()) {
            return None;
        }
        self.calls.iter_mut().for_each(|call| call.is_stored = call.needs_entry());
        Some(self.calls.iter().filter(|it| it.is_stored).map(|it| it.entry.clone()).collect())
    }
}
