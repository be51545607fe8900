//! The dedupe layer as an inbox for a provider's events.

use std::{fmt, sync::Arc, time::Duration};

use http::{HeaderName, request::Parts};
use serde_json::Value;
use tower_steady_core::IdempotencyKey;
use tower_steady_dedupe::{Dedupe, Ending};
use tower_steady_wire::{Problem, headers};

use super::{DedupeLayer, Scope, keyed::HandlerResult, keys::is_compressed, respond::Rejection};

/// Providers redeliver for days by themselves, and for up to 30 days when a person asks.
const RETENTION: Duration = Duration::from_secs(35 * 86_400);

type Find = dyn Fn(&Parts, &[u8]) -> Option<String> + Send + Sync;

/// Where a provider puts the id that is the same in each delivery of an event.
#[derive(Clone)]
pub struct EventId {
    find: Arc<Find>,
    /// Where the id should be, in words, for the 400 that answers an event with no id.
    place: Arc<str>,
}

impl EventId {
    /// In a header, such as `webhook-id` or `x-github-delivery`. The name's case does not matter.
    pub fn header(name: &str) -> Self {
        let header = HeaderName::try_from(name).ok();
        let find = move |head: &Parts, _: &[u8]| {
            Some(headers::text(&head.headers, header.clone()?)?.to_owned())
        };
        Self { find: Arc::new(find), place: format!("in the header `{name}`").into() }
    }

    /// In a JSON body, as a string or a whole number. `path` is a top-level member's name, such as
    /// `id`, or a JSON pointer, such as `/event/id`.
    pub fn json(path: &str) -> Self {
        let pointer = if path.starts_with('/') { path.to_owned() } else { format!("/{path}") };
        let place =
            format!("at `{pointer}` of a JSON body, as a string or a 64-bit integer").into();
        let find = move |_: &Parts, body: &[u8]| {
            let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
            match serde_json::from_slice::<Value>(body).ok()?.pointer_mut(&pointer)?.take() {
                Value::String(id) => Some(id),
                // A float may have lost the digits that tell two ids apart.
                Value::Number(id) if id.is_i64() || id.is_u64() => Some(id.to_string()),
                _ => None,
            }
        };
        Self { find: Arc::new(find), place }
    }

    /// Wherever `find` finds it, given the request's head and body.
    pub fn from_fn(find: impl Fn(&Parts, &[u8]) -> Option<String> + Send + Sync + 'static) -> Self {
        Self { find: Arc::new(find), place: "where this server looks for one".into() }
    }

    /// The id is the key, or is hashed into one if it has characters that a key cannot.
    pub(super) fn key(&self, head: &Parts, body: &[u8]) -> Result<IdempotencyKey, Rejection> {
        let Some(id) = (self.find)(head, body).filter(|id| !id.trim().is_empty()) else {
            let hint = if is_compressed(head) { ", and its body is compressed" } else { "" };
            let detail = format!("the event has no id {}{hint}", self.place);
            return Err(Rejection(Problem::MissingKey, detail));
        };
        Ok(id.parse().unwrap_or_else(|_| IdempotencyKey::derive("event", id)))
    }
}

impl fmt::Debug for EventId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "EventId({})", self.place)
    }
}

impl<C: Send + 'static> DedupeLayer<C> {
    /// A layer that handles each of a provider's events once. It differs from [`new`](Self::new) in
    /// four ways:
    ///
    /// - The key is the event's `id`. An event with none gets 400.
    /// - A redelivery may differ in its body, headers and query. Only its path must be the same, so
    ///   give each route that gets the same events an inbox of its own `name`.
    /// - Only a 2xx is recorded. After any other reply the transaction is rolled back, and a
    ///   redelivery runs the handler again.
    /// - Records are kept for 35 days, unless [`retention`](Self::retention) is set.
    ///
    /// Check the event's signature outside this layer, since a replay skips all that is inside.
    /// Use transactional mode where you can. In leased mode, nothing undoes what a failed handler
    /// had done before it is run again.
    ///
    /// ```
    /// # use tower_steady_dedupe::{Dedupe, MemoryStore};
    /// # use tower_steady_server::dedupe::{DedupeLayer, EventId, Scope};
    /// # let dedupe = Dedupe::leased(MemoryStore::new());
    /// let inbox = DedupeLayer::inbox(dedupe, "stripe", Scope::single_tenant(), EventId::json("id"));
    /// ```
    pub fn inbox(dedupe: Dedupe<C>, name: &str, scope: Scope, id: EventId) -> Self {
        Self::new(dedupe, name, scope).with(|shared| {
            (shared.settings.event_id, shared.settings.retention) = (Some(id), RETENTION);
        })
    }
}

/// Frees the event's id after any reply but a 2xx, since the provider will deliver the event again,
/// and one that came too early or met a bug can be handled then. The engine still holds the id if a
/// rerun would repeat a write.
pub(super) fn record_only_success<E>(finished: &mut HandlerResult<E>) {
    if let Ok(reply) = &mut finished.value {
        // Elsewhere a 303 is a success.
        if reply.status().is_redirection() && finished.ending == Ending::Success {
            finished.ending = Ending::Redirect;
        }
        if matches!(finished.ending, Ending::Failure | Ending::Redirect) {
            headers::admit_doubt(reply.headers_mut());
        }
    }
    if !matches!(finished.ending, Ending::Success | Ending::Unknown) {
        finished.ending = Ending::NotApplied;
    }
}
