//! Logs that version 0.2 wrote: one record, with an entry for each write that may have applied.
//!
//! Such a log is read as one of today's, and the next run writes it back in today's format. Its
//! entries hashed no host or header, so a rerun's calls are compared with them on what they did hash.

use serde::Deserialize;
use tower_steady_core::internal::OutboundWrite;

use super::format::{self, CallEntry, CallKind, Event, Head, Repeat, RequestHashes};
use crate::{Fingerprint, StoreError};

pub(super) const VERSION: u8 = 1;

#[derive(Deserialize)]
struct Log {
    started_at: u64,
    entries: Vec<OldEntry>,
}

#[derive(Deserialize)]
struct OldEntry {
    dependency: String,
    label: String,
    is_optional: bool,
    key: Option<String>,
    /// A hash of the call's target, if the call has no derived key.
    step: u128,
    /// A hash of the call's target, parameters and body, if its key was derived and its body was
    /// known.
    request: Option<u128>,
    repeat_until: u64,
}

/// Converts a log to the current format. `token` is that of the log's record. If an operation's
/// record settled the log, the two tokens have the same high bits.
pub(super) fn upgrade(token: u64, json: &[u8]) -> Result<Head, StoreError> {
    let Log { started_at, entries } =
        serde_json::from_slice(json).map_err(|_| format::damaged())?;
    let sends = entries.len() as u32;
    let nonce = token << 32 | u64::from(format::version_in(token).wrapping_sub(sends));
    let events = entries.into_iter().map(|old| Event::Began(old.upgrade())).collect();
    Ok(Head { nonce, started_at, sends, events, ..Head::default() })
}

impl OldEntry {
    fn upgrade(self) -> CallEntry {
        let request = match (self.request, &self.key) {
            (Some(whole), _) => identity(&self.dependency, &whole.to_be_bytes()),
            (None, Some(key)) => identity(&self.dependency, key.as_bytes()),
            (None, None) => identity(&self.dependency, &self.step.to_be_bytes()),
        };
        CallEntry {
            kind: CallKind::FirstFormat,
            dependency: self.dependency,
            label: self.label,
            request,
            key: self.key,
            repeat: match self.repeat_until {
                0 => Repeat::Never,
                u64::MAX => Repeat::Always,
                end => Repeat::Until(end),
            },
            is_optional: self.is_optional,
            ..CallEntry::default()
        }
    }
}

/// Each hash under which the first format could have stored `write`.
pub(super) fn identities(write: &OutboundWrite, dependency: &str) -> Vec<RequestHashes> {
    let (request, mut hash) = (&write.request, Fingerprint::builder());
    let target = hash.bytes(&request.target).finish();
    let whole = request.body.as_ref().map(|it| hash.bytes(&request.parameters).json(it).finish());
    let key_or_target = write.key.as_ref().map_or(&target.0[..], |key| key.as_bytes());
    let ways = whole.iter().map(|whole| &whole.0[..]).chain([key_or_target]);
    ways.map(|known_by| identity(dependency, known_by)).collect()
}

fn identity(dependency: &str, known_by: &[u8]) -> RequestHashes {
    let hash = Fingerprint::builder().bytes(dependency).bytes(known_by).finish();
    let hash = u128::from_be_bytes(hash.0);
    RequestHashes { url: (hash >> 64) as u64, headers: 0, body: hash as u64 }
}
