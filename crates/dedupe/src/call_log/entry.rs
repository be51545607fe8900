//! Describing a write or a step for the log. What is hashed here is stored data.

use std::time::Duration;

use tower_steady_core::{Safety, internal::OutboundWrite};
use tower_steady_internal::usable_window;

use super::format::{CallEntry, CallKind, Repeat, RequestHashes, millis};
use crate::{Fingerprint, Fingerprinter};

/// Labels and names are cut to this many characters.
const MAX_TEXT: usize = 100;

/// Where and when a run makes a call.
pub(super) struct CallSite {
    /// The number of the step around the call.
    pub(super) step: Option<usize>,
    pub(super) log_age: Duration,
    pub(super) run_age: Duration,
}

/// The effect that a step has outside any stack.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum StepEffect {
    None,
    /// An effect that is safe to repeat for this long.
    Repeatable(Duration),
    Unrepeatable,
}

impl CallSite {
    fn repeat_within(&self, window: Duration) -> Repeat {
        Repeat::Until(millis(self.log_age.saturating_add(usable_window(window))))
    }
}

impl CallEntry {
    pub(super) fn of_write(write: &OutboundWrite, place: &CallSite) -> Self {
        let OutboundWrite { request, safety, key, window, .. } = write;
        let origin = if request.origin.is_empty() { &request.dependency } else { &request.origin };
        let body = request.body.as_deref().unwrap_or_default();
        let is_repeatable = *safety == Safety::Repeatable;
        let header_hashes = request.headers.iter().map(|(name, value)| (cut(name), digest(value)));
        Self {
            kind: CallKind::Call,
            dependency: cut(&request.dependency),
            label: cut(&request.label),
            request: RequestHashes {
                url: hash(|it| it.bytes(origin).bytes(&request.target).bytes(&request.parameters)),
                headers: hash(|it| {
                    request.headers.iter().fold(it, |it, (name, value)| it.bytes(name).bytes(value))
                }),
                body: hash(|it| it.json(body)),
            },
            name: request.name.as_deref().map(short_name),
            step: place.step,
            key: key.as_ref().map(|key| key.as_str().into()),
            credentials: digest(&request.credentials),
            header_hashes: header_hashes.collect(),
            repeat: match *window {
                _ if is_repeatable => Repeat::Always,
                Some(window) => place.repeat_within(window),
                None => Repeat::Never,
            },
            reached_after: millis(place.run_age),
            is_harmless: request.is_harmless,
            is_optional: request.is_harmless
                || is_repeatable && key.is_none() && !request.is_idempotent,
        }
    }

    /// A step's entry. A step has no request, so a hash of its name and of the step around it
    /// stands for one.
    pub(super) fn of_step(name: &str, effect: StepEffect, place: &CallSite) -> Self {
        let around = place.step.map_or(u64::MAX, |number| number as u64);
        Self {
            kind: CallKind::Step,
            dependency: String::new(),
            label: String::new(),
            request: RequestHashes {
                url: hash(|it| it.bytes("step").bytes(name)),
                headers: around,
                body: 0,
            },
            name: Some(short_name(name)),
            step: place.step,
            key: None,
            credentials: 0,
            header_hashes: Vec::new(),
            repeat: match effect {
                StepEffect::None => Repeat::Always,
                StepEffect::Repeatable(window) => place.repeat_within(window),
                StepEffect::Unrepeatable => Repeat::Never,
            },
            reached_after: millis(place.run_age),
            is_harmless: effect == StepEffect::None,
            is_optional: effect == StepEffect::None,
        }
    }

    /// Whether it is a step with no effect of its own.
    pub(super) fn is_read(&self) -> bool {
        self.kind == CallKind::Step && self.is_harmless
    }

    pub(super) fn has_place_of(&self, other: &Self) -> bool {
        (self.step, &self.name) == (other.step, &other.name)
    }
}

/// Cuts a long name, and ends it with a hash of the whole name, so that two long names stay
/// different.
fn short_name(name: &str) -> String {
    let short = cut(name);
    if short.len() == name.len() {
        return short;
    }
    format!("{short}… {:016x}", hash(|it| it.bytes(name)))
}

pub(super) fn cut(text: &str) -> String {
    text.chars().take(MAX_TEXT).collect()
}

/// Enough of a hash to tell two values apart, and too little to give a secret away.
fn digest(value: &[u8]) -> u16 {
    hash(|it| it.bytes(value)) as u16
}

fn hash(parts: impl FnOnce(&mut Fingerprinter) -> &mut Fingerprinter) -> u64 {
    let Fingerprint(hash) = parts(&mut Fingerprint::builder()).finish();
    u128::from_be_bytes(hash) as u64
}
