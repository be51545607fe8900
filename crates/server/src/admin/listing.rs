//! `GET /unresolved`.

use std::sync::Arc;

use futures_util::TryStreamExt;
use serde_json::{Value, json};
use tower_steady_core::IdempotencyKey;
use tower_steady_dedupe::{RecordId, Unresolved};

use super::{Problem, Source};

const DEFAULT_LIMIT: usize = 100;
const MAX_LIMIT: usize = 10_000;

#[derive(Default)]
struct Filter {
    namespace: Option<String>,
    key: Option<String>,
    operation_id: Option<String>,
    limit: Option<usize>,
}

impl Filter {
    fn parse(query: &str) -> Result<Self, Problem> {
        let mut filter = Self::default();
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            match &*name {
                "namespace" => filter.namespace = Some(value.into()),
                "key" => filter.key = Some(value.into()),
                "operation_id" => filter.operation_id = Some(value.trim().to_ascii_lowercase()),
                "limit" => match value.parse() {
                    Ok(limit @ 1..=MAX_LIMIT) => filter.limit = Some(limit),
                    _ => return Err(Problem::bad_request("`limit` must be from 1 to 10000")),
                },
                _ => {
                    let detail =
                        "the parameters are `namespace`, `key`, `operation_id` and `limit`";
                    return Err(Problem::bad_request(detail));
                }
            }
        }
        Ok(filter)
    }

    /// A log may name the operation, or only the call whose outcome was unknown.
    fn matches(&self, operation: &Unresolved) -> bool {
        let is_wanted = |key: &IdempotencyKey| {
            self.key.as_ref().is_none_or(|wanted| wanted == key.as_str())
                && self.operation_id.as_ref().is_none_or(|id| *id == key.operation_id().to_string())
        };
        is_wanted(&operation.id.key())
            || operation.calls.iter().filter_map(|call| call.key.as_ref()).any(is_wanted)
    }
}

pub(super) async fn list(sources: &[Arc<dyn Source>], query: &str) -> Result<Value, Problem> {
    let filter = Filter::parse(query)?;
    let is_wanted = |source: &&Arc<dyn Source>| {
        filter.namespace.as_ref().is_none_or(|namespace| namespace == source.namespace())
    };
    let sources: Vec<_> = sources.iter().filter(is_wanted).collect();
    if sources.is_empty() && filter.namespace.is_some() {
        return Err(Problem::not_found("no source has that namespace"));
    }
    let (mut found, mut more) = (Vec::new(), false);
    for source in sources {
        let mut operations = source.unresolved();
        while !more && let Some(operation) = operations.try_next().await? {
            if filter.matches(&operation) {
                more = found.len() == filter.limit.unwrap_or(DEFAULT_LIMIT);
                found.extend((!more).then_some(operation));
            }
        }
    }
    found.sort_by_key(|operation| std::cmp::Reverse(operation.age));
    Ok(json!({ "unresolved": found.iter().map(describe).collect::<Value>(), "more": more }))
}

/// The id in hexadecimal, and then which writes were listed with it.
fn write_id(id: &RecordId) -> String {
    let listing = id.listing().map(|listing| format!("-{listing}"));
    hex::encode(id.as_bytes()) + &listing.unwrap_or_default()
}

pub(super) fn parse_id(text: &str) -> Option<RecordId> {
    let (id, listing) = match text.split_once('-') {
        Some((id, listing)) => (id, Some(listing.parse().ok()?)),
        None => (text, None),
    };
    Some(RecordId::from_bytes(&hex::decode(id).ok()?)?.with_listing(listing))
}

fn describe(operation: &Unresolved) -> Value {
    let (id, key) = (&operation.id, operation.id.key());
    let calls = operation.calls.iter().map(|call| {
        json!({
            "call": call.number,
            "dependency": call.dependency,
            "step": call.step,
            "outcome": call.outcome.as_str(),
            "key": call.key.as_ref().map(IdempotencyKey::as_str),
            "operation_id": call.key.as_ref().map(|key| key.operation_id().to_string()),
        })
    });
    json!({
        "id": write_id(id),
        "name": operation.name,
        "namespace": id.namespace(),
        "scope": id.scope().escape_ascii().to_string(),
        "key": key.as_str(),
        "operation_id": key.operation_id().to_string(),
        "age_seconds": operation.age.as_secs(),
        "reason": operation.reason,
        "calls": calls.collect::<Value>(),
    })
}
