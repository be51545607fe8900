//! Describing a write or a step for the log. What is hashed here is stored data.

use std::time::Duration;

use tower_steady_core::{Safety, internal::OutboundWrite};
use tower_steady_internal::usable_window;

use super::format::{Entry, Kind, Request, millis};
use crate::{Fingerprint, Fingerprinter};

/// Labels and names are cut to this many characters.
const MAX_TEXT: usize = 100;

/// Where and when a run makes a call.
pub(super) struct Place<'a> {
    /// The name of the step around it.
    pub(super) step: Option<&'a str>,
    pub(super) log_age: Duration,
    pub(super) run_age: Duration,
}

impl Entry {
    pub(super) fn of_write(write: &OutboundWrite, place: &Place<'_>) -> Self {
        let OutboundWrite { request, safety, key, window, .. } = write;
        let origin = if request.origin.is_empty() { &request.dependency } else { &request.origin };
        let (headers, body) = (&request.headers, request.body.as_deref().unwrap_or_default());
        let is_repeatable = *safety == Safety::Repeatable;
        Self {
            kind: Kind::Call,
            dependency: cut(&request.dependency),
            label: cut(&request.label),
            request: Request {
                url: hash(|it| it.bytes(origin).bytes(&request.target).bytes(&request.parameters)),
                headers: hash(|it| it.bytes(headers)),
                body: hash(|it| it.json(body)),
            },
            name: request.name.as_deref().map(|name| full_name(place.step, name)),
            step: place.step.map(Into::into),
            key: key.as_ref().map(|key| key.as_str().into()),
            credentials: hash(|it| it.bytes(&request.credentials)) as u16,
            repeat_until: match window {
                _ if is_repeatable => u64::MAX,
                Some(window) => millis(place.log_age.saturating_add(usable_window(*window))),
                None => 0,
            },
            reached_after: millis(place.run_age),
            is_harmless: request.is_harmless,
            is_optional: request.is_harmless
                || is_repeatable && key.is_none() && !request.is_idempotent,
        }
    }

    /// `safety` is that of the step's own effect, which no stack sees.
    pub(super) fn of_step(name: &str, safety: Safety, place: &Place<'_>) -> Self {
        let name = full_name(place.step, name);
        Self {
            kind: Kind::Step,
            dependency: String::new(),
            label: String::new(),
            request: Request {
                url: hash(|it| it.bytes("step").bytes(&name)),
                ..Request::default()
            },
            name: Some(name),
            step: place.step.map(Into::into),
            key: None,
            credentials: 0,
            repeat_until: if safety == Safety::Write { 0 } else { u64::MAX },
            reached_after: millis(place.run_age),
            is_harmless: safety == Safety::Read,
            is_optional: safety == Safety::Read,
        }
    }

    /// Its name, or else its label after the name of the step around it.
    pub(super) fn title(&self) -> String {
        match (&self.name, &self.step) {
            (Some(name), _) => name.clone(),
            (None, Some(step)) => format!("{step} / {}", self.label),
            (None, None) => self.label.clone(),
        }
    }

    /// Whether the names say that `other` is not made in this one's place.
    pub(super) fn is_independent_of(&self, other: &Self) -> bool {
        let differ = |a: Option<&String>, b: Option<&String>| a.zip(b).is_some_and(|(a, b)| a != b);
        if self.kind != Kind::Step && self.name.is_some() {
            return self.name != other.name;
        } else if self.step == other.step {
            return differ(self.name.as_ref(), other.name.as_ref());
        }
        let [own, others] = [self, other].map(|it| it.name.as_ref().or(it.step.as_ref()));
        differ(own, others)
    }

    /// The parts in which another request differs, in words.
    pub(super) fn difference(&self, other: &Self) -> String {
        if (self.kind, other.kind) != (Kind::Call, Kind::Call) {
            return String::new();
        }
        let parts = [
            (self.request.url != other.request.url, "method or URL"),
            (self.request.headers != other.request.headers, "headers"),
            (self.request.body != other.request.body, "body"),
        ];
        let parts: Vec<_> = parts.iter().filter(|part| part.0).map(|part| part.1).collect();
        let parts =
            if parts.is_empty() { "key or credentials".into() } else { parts.join(" and ") };
        format!(", and differs in its {parts}")
    }
}

/// Two long names stay different, since each ends in a hash of its whole.
pub(super) fn full_name(step: Option<&str>, name: &str) -> String {
    let mut own = cut(name);
    if own.len() < name.len() {
        own += &format!("… {:016x}", hash(|it| it.bytes(name)));
    }
    match step {
        Some(step) => format!("{step} / {own}"),
        None => own,
    }
}

pub(super) fn cut(text: &str) -> String {
    text.chars().take(MAX_TEXT).collect()
}

fn hash(parts: impl FnOnce(&mut Fingerprinter) -> &mut Fingerprinter) -> u64 {
    let Fingerprint(hash) = parts(&mut Fingerprint::builder()).finish();
    u128::from_be_bytes(hash) as u64
}
