//! A call log as it is stored: one record for each operation, in a namespace beside its own.
//!
//! The record is always running, so that it never expires. Its data is a typed value, and its
//! fingerprint is the operation's. All of this is stored data.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tower_steady_core::{IdempotencyKey, Safety, internal::OutboundWrite};

use crate::{Fingerprint, Record, StoreError, typed};

/// Labels and names are cut to this many characters, so that a full log fits in a record.
const MAX_TEXT: usize = 100;

#[derive(Serialize, Deserialize)]
pub(crate) struct StoredLog {
    /// When the first run started, in milliseconds since 1970.
    pub(super) started_at: u64,
    pub(super) entries: Vec<Entry>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Entry {
    pub(super) dependency: String,
    pub(super) label: String,
    pub(super) is_named: bool,
    /// Whether a rerun may succeed without it.
    pub(super) is_optional: bool,
    pub(super) key: Option<String>,
    /// A hash of the step that its key was derived for, or else of its target.
    pub(super) step: u128,
    /// A hash of the request, if its key was derived and its body is known.
    pub(super) request: Option<u128>,
    /// The log's age, in milliseconds, from which it must not be sent again.
    pub(super) repeat_until: u64,
}

/// A write that an operation sent, and that may have taken effect.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoggedCall {
    /// The dependency's name.
    pub dependency: String,
    /// The step's name, or its method and path. Path segments long enough to be secrets are masked.
    pub step: String,
    /// The key that it was sent under, if it had one.
    pub key: Option<IdempotencyKey>,
}

impl StoredLog {
    /// A log that cannot be read is an error, never an absence: its writes were sent.
    pub(crate) fn read(record: &Record) -> Result<Self, StoreError> {
        typed::decode(&record.data).map_err(|problem| {
            StoreError::unwritten(format!("a call log is unreadable: {problem}"))
        })
    }

    pub(crate) fn calls(self) -> Vec<LoggedCall> {
        let call = |Entry { dependency, label, key, .. }| {
            let key = key.and_then(|key: String| key.parse().ok());
            LoggedCall { dependency, step: label, key }
        };
        self.entries.into_iter().map(call).collect()
    }

    /// Whether each write is still safe to send again, now that the log is this old.
    pub(crate) fn allows_rerun(&self, age: Duration) -> bool {
        self.entries.iter().all(|entry| millis(age) < entry.repeat_until)
    }
}

impl Entry {
    /// The entry of `write`, in a log of this `age`. `step` is what its key was derived for, if it
    /// was derived.
    pub(super) fn new(write: OutboundWrite, step: Option<[u8; 16]>, age: Duration) -> Self {
        let OutboundWrite { request, safety, key, window } = write;
        let mut hash = Fingerprint::builder();
        let target = hash.bytes(&request.target).finish();
        let body = request.body.filter(|_| step.is_some());
        let whole = body.map(|body| hash.bytes(&request.parameters).json(body).finish());
        let repeat_until = match window {
            _ if safety == Safety::Repeatable => u64::MAX,
            // The dependency must still remember the key when the request arrives.
            Some(window) => millis(age.saturating_add(window - window / 20)),
            None => 0,
        };
        let cut = |text: String| text.chars().take(MAX_TEXT).collect();
        Self {
            dependency: cut(request.dependency),
            label: cut(request.label),
            is_named: request.is_named,
            is_optional: safety == Safety::Repeatable && key.is_none() && !request.is_idempotent,
            key: key.map(|key| key.as_str().into()),
            step: u128::from_be_bytes(step.unwrap_or(target.0)),
            request: whole.map(|Fingerprint(hash)| u128::from_be_bytes(hash)),
            repeat_until,
        }
    }

    /// Whether both are the same request. Where the request is not known, the key must tell.
    pub(super) fn is_same_request(&self, other: &Self) -> bool {
        let is_known = self.request.is_some();
        (&self.dependency, self.step, self.request)
            == (&other.dependency, other.step, other.request)
            && (is_known || self.key == other.key)
    }

    /// Whether `new` could be this same write, changed by something that differs between runs.
    pub(super) fn may_have_become(&self, new: &Self) -> bool {
        let is_other_step = (self.is_named || new.is_named) && self.label != new.label;
        self.dependency == new.dependency && !is_other_step && !self.is_optional && !new.is_optional
    }
}

pub(super) fn millis(span: Duration) -> u64 {
    span.as_millis().try_into().unwrap_or(u64::MAX)
}
