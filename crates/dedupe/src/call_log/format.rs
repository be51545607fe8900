//! A call log as it is stored. All of this is stored data.
//!
//! A log is a list of [`Event`]s. The newest are in its [`Head`], a record beside the operation's
//! own. The head is always running, so it never expires, and its `ttl` is the lease of the run
//! that is writing it. Older events are in pages: records that never change.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tower_steady_core::internal::RecordedReply;

use super::first_format;
use crate::{Record, StoreError};

/// The first byte of a head or a page. JSON follows.
const VERSION: u8 = 2;

/// An operation's record keeps a log's [`Head::version`] in these high bits of its token.
const VERSION_SHIFT: u32 = 32;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Head {
    /// Tells this log from any other that the same key has had.
    pub(super) nonce: u64,
    /// When the first run started, in milliseconds since 1970.
    pub(super) started_at: u64,
    /// How many milliseconds the operation's record is to be kept.
    pub(super) retention: u64,
    /// How many times a write has been logged as sent.
    pub(super) sends: u32,
    pub(super) pages: u32,
    pub(super) events: Vec<Event>,
    /// The operation's name, for people.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) name: Option<String>,
    /// What kept the last run from going on, for people.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) obstacle: Option<String>,
    /// The calls that may have left an effect, and that the run which is about to commit did not
    /// make.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) skipped: Vec<usize>,
    /// Whether the operation is resolved, so that this head remains only to say which pages to
    /// delete.
    #[serde(default, skip_serializing_if = "is_false")]
    pub(crate) is_settled: bool,
}

/// Calls are numbered from 0, in the order that they began.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Event {
    Began(CallEntry),
    /// A call that had no effect, or that an operator allowed, is sent again.
    Resent {
        call: usize,
        entry: CallEntry,
    },
    Ended {
        call: usize,
        ending: CallEnding,
    },
    Renamed {
        call: usize,
        name: Option<String>,
        step: Option<usize>,
        credentials: u16,
    },
    /// Restores a read's first failure, because its later success made a run diverge.
    Reverted {
        call: usize,
    },
    /// A rerun that was given logged failures has failed too, and has nothing else to try. The next
    /// run may send those calls again.
    WorkFailed,
    /// An operator lets reruns go on past the call, and perhaps supplies its result.
    Allowed {
        call: usize,
        ending: Option<CallEnding>,
    },
    /// An operator found that the call has no effect.
    Voided {
        call: usize,
    },
}

/// What the log keeps of one call: either a write that the work sent through a client stack, or a
/// step.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct CallEntry {
    pub(super) kind: CallKind,
    pub(super) dependency: String,
    pub(super) label: String,
    pub(super) request: RequestHashes,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) name: Option<String>,
    /// The number of the step around it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) step: Option<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) key: Option<String>,
    /// A hash of the credentials, long enough to tell two accounts apart and too short to give a
    /// credential away.
    pub(super) credentials: u16,
    /// The name and a short hash of each header that is part of the request's identity, so that an
    /// error can say which header changed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) header_hashes: Vec<(String, u16)>,
    pub(super) repeat: Repeat,
    /// How many milliseconds the run took to reach this call.
    pub(super) reached_after: u64,
    /// Whether the call's effect may be left standing if the operation never finishes.
    #[serde(default, skip_serializing_if = "is_false")]
    pub(super) is_harmless: bool,
    /// Whether a rerun may leave the call out.
    #[serde(default, skip_serializing_if = "is_false")]
    pub(super) is_optional: bool,
}

/// When a call that may have applied is safe to make again.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Repeat {
    #[default]
    Never,
    /// Until the log is this many milliseconds old.
    Until(u64),
    Always,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum CallKind {
    #[default]
    Call,
    /// A call from a log of the first format, which hashed only part of the request.
    FirstFormat,
    Step,
}

/// Hashes of a request's parts.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct RequestHashes {
    pub(super) url: u64,
    pub(super) headers: u64,
    pub(super) body: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct CallEnding {
    pub(super) outcome: CallOutcome,
    /// Whether the call was refused, and would be again. If an earlier send's reply was lost, the
    /// outcome is still unknown.
    #[serde(default, skip_serializing_if = "is_false")]
    pub(super) is_final: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) result: Option<CallResult>,
}

/// An [`Outcome`](tower_steady_core::Outcome), less its key.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum CallOutcome {
    Succeeded,
    NotSent,
    Failed,
    Unknown,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum CallResult {
    /// A step's value, as JSON.
    Value(String),
    /// Why a step was refused.
    Reason(String),
    /// The body, if it was kept, is in hexadecimal.
    Reply { status: u16, headers: Vec<(String, String)>, body: Option<String> },
}

impl Head {
    /// A log that cannot be read is an error, never an absence: its writes were sent.
    pub(crate) fn read(record: &Record) -> Result<Self, StoreError> {
        match record.data.split_first() {
            Some((&first_format::VERSION, json)) => first_format::upgrade(record.token, json),
            _ => decode(&record.data),
        }
    }

    /// Changes whenever another write may have been sent.
    pub(crate) fn version(&self) -> u32 {
        (self.nonce as u32).wrapping_add(self.sends)
    }

    pub(crate) fn retention(&self) -> Duration {
        Duration::from_millis(self.retention)
    }

    /// Marks the operation's `record` as covering the log's writes up to `version`. The record then
    /// has no expiry until the log is deleted, since a log that outlived it would read as
    /// unfinished work.
    pub(crate) fn settle(record: &mut Record, version: u32) {
        record.token = u64::from(version) << VERSION_SHIFT | record.token >> VERSION_SHIFT;
        record.ttl = Record::MAX_TTL;
    }

    /// How many of the log's sends the operation's `record` accounts for.
    pub(super) fn sends_known_to(&self, record: &Record) -> Option<u32> {
        let sends = version_in(record.token).wrapping_sub(self.nonce as u32);
        (record.state.is_resolved() && sends <= self.sends).then_some(sends)
    }

    /// Whether `record` is still kept for ever, as [`settle`](Self::settle) left it.
    pub(crate) fn is_keeping(record: &Record) -> bool {
        record.ttl > Record::MAX_TTL / 2
    }

    pub(crate) fn is_settled_by(&self, record: &Record) -> bool {
        self.sends_known_to(record) == Some(self.sends) && self.skipped.is_empty()
    }
}

pub(super) fn version_in(token: u64) -> u32 {
    (token >> VERSION_SHIFT) as u32
}

impl Event {
    pub(super) fn is_send(&self) -> bool {
        matches!(self, Self::Began(_) | Self::Resent { .. })
    }
}

impl Repeat {
    /// How much longer a repeat is safe, when the log is this old.
    pub(super) fn left_at(self, age: Duration) -> Duration {
        match self {
            Self::Never => Duration::ZERO,
            Self::Until(end) => Duration::from_millis(end).saturating_sub(age),
            Self::Always => Duration::MAX,
        }
    }

    pub(super) fn is_safe_at(self, age: Duration) -> bool {
        !self.left_at(age).is_zero()
    }
}

impl CallEnding {
    pub(super) fn new(outcome: CallOutcome) -> Self {
        Self { outcome, is_final: false, result: None }
    }

    pub(super) fn may_have_applied(&self) -> bool {
        matches!(self.outcome, CallOutcome::Succeeded | CallOutcome::Unknown)
    }
}

impl CallResult {
    pub(super) fn of_reply(RecordedReply { status, headers, body, .. }: RecordedReply) -> Self {
        Self::Reply { status, headers, body: body.map(hex::encode) }
    }

    /// The reply that a rerun is given for this result. A recorded reply is restored as it was. An
    /// operator's value becomes a 200, and an operator's refusal a 410.
    pub(super) fn into_reply(self) -> Option<RecordedReply> {
        let reply = |status, media: &str, body: String| {
            let headers = vec![("content-type".into(), media.into())];
            RecordedReply { status, headers, body: Some(body.into()), is_deferral: false }
        };
        Some(match self {
            Self::Value(json) => reply(200, "application/json", json),
            Self::Reason(text) => reply(410, "text/plain; charset=utf-8", text),
            Self::Reply { status, headers, body } => {
                let body = body.and_then(|body| hex::decode(body).ok()).map(Bytes::from);
                RecordedReply { status, headers, body, is_deferral: false }
            }
        })
    }
}

pub(super) fn encode(value: &impl Serialize) -> Bytes {
    let mut data = vec![VERSION];
    serde_json::to_writer(&mut data, value).expect("a log is plain JSON");
    data.into()
}

pub(super) fn decode<T: DeserializeOwned>(data: &[u8]) -> Result<T, StoreError> {
    match data.split_first() {
        Some((&version, _)) if version > VERSION => Err(StoreError::unwritten(format!(
            "a call log has version {version}, but this release reads only up to version {VERSION}"
        ))),
        Some((&VERSION, json)) => serde_json::from_slice(json).map_err(|_| damaged()),
        _ => Err(damaged()),
    }
}

pub(super) fn damaged() -> StoreError {
    StoreError::unwritten("a call log is damaged")
}

pub(super) fn millis(span: Duration) -> u64 {
    span.as_millis().try_into().unwrap_or(u64::MAX)
}

fn is_false(flag: &bool) -> bool {
    !flag
}
