//! `/resolve`, `/abandon` and `/redrive`, which act on one operation.

use std::sync::Arc;

use http::{HeaderValue, StatusCode, header, request::Parts};
use serde_json::{Value, json};
use tower_steady_core::Outcome;
use tower_steady_dedupe::{RecordId, Resolution};

use super::{Problem, Source, listing};

pub(super) async fn act(
    sources: &[Arc<dyn Source>],
    head: &Parts,
    path: &str,
    body: &[u8],
) -> Result<Value, Problem> {
    let asked = parse(head, path, body)?;
    let id = asked["id"].as_str().and_then(listing::parse_id);
    let id = id.ok_or_else(|| Problem::bad_request("`id` must be one from /unresolved"))?;
    let found = match path {
        "/abandon" => None,
        "/redrive" => Some(Resolution::Rerun),
        _ => Some(resolution(&asked)?),
    };
    let number = |call: &Value| {
        let number = call.as_u64().and_then(|number| number.try_into().ok());
        number.ok_or_else(|| Problem::bad_request("`call` must be the number of a call"))
    };
    let call = Some(&asked["call"]).filter(|call| !call.is_null()).map(number).transpose()?;
    let source = sources.iter().find(|source| source.namespace() == id.namespace());
    let source = source.ok_or_else(|| Problem::not_found("no source has that namespace"))?;
    // Only a call that is resolved by itself gets a new key. A whole operation would run again under
    // its old keys, and take the replay of a refunded charge for a payment.
    let is_undone = asked["undone"] == true && call.is_some();
    if found == Some(Resolution::NotApplied) && !is_undone {
        check_not_succeeded(&**source, &id, call).await?;
    }
    let has_changed = match (found, call) {
        (None, _) => source.abandon(&id).await?,
        (Some(found), None) => source.resolve(&id, found).await?,
        (Some(found), Some(call)) => source.resolve_call(&id, call, found).await?,
    };
    if !has_changed {
        let detail = "nothing was changed: it is running, is settled, has made another write since \
            it was listed, or does not allow this";
        return Err(Problem(StatusCode::CONFLICT, detail.into()));
    }
    tracing::warn!(?id, route = path, "an operator acted on an operation");
    // Resolving a call may leave the operation waiting for more.
    let still_listed = if call.is_some() { source.find(&id).await.ok().flatten() } else { None };
    Ok(match still_listed {
        Some(listed) => json!({ "changed": true, "reason": listed.reason }),
        None => json!({ "changed": true }),
    })
}

fn parse(head: &Parts, path: &str, body: &[u8]) -> Result<Value, Problem> {
    // Requiring JSON stops cross-site requests: a form on another site can send a browser's cookie,
    // but cannot send this type.
    let media = head.headers.get(header::CONTENT_TYPE).map(HeaderValue::as_bytes);
    if !media.is_some_and(|media| media.to_ascii_lowercase().starts_with(b"application/json")) {
        let detail = "the content type must be application/json";
        return Err(Problem(StatusCode::UNSUPPORTED_MEDIA_TYPE, detail.into()));
    }
    let asked: Value = serde_json::from_slice(body)
        .map_err(|error| Problem::bad_request(format!("the body is not JSON: {error}")))?;
    // Unknown fields are refused. With a misspelt `call`, the request would resolve the whole
    // operation.
    let known = ["id", "outcome", "result", "call", "undone"];
    let mut fields = asked.as_object().into_iter().flat_map(|object| object.keys());
    match fields.find(|field| path == "/resolve" && !known.contains(&field.as_str())) {
        Some(field) => Err(Problem::bad_request(format!("`{field}` is none of {known:?}"))),
        None => Ok(asked),
    }
}

fn resolution(asked: &Value) -> Result<Resolution<Value>, Problem> {
    Ok(match (asked["outcome"].as_str(), &asked["result"]) {
        (Some("succeeded"), result) => Resolution::Finished(result.clone()),
        (Some("refused"), Value::Null) => Resolution::Refused("an operator refused it".into()),
        (Some("refused"), Value::String(reason)) => Resolution::Refused(reason.clone()),
        (Some("refused"), document) => Resolution::Refused(document.to_string()),
        (Some("not-applied"), _) => Resolution::NotApplied,
        (Some("rerun"), _) => Resolution::Rerun,
        _ => {
            let detail = "`outcome` must be `succeeded`, `refused`, `not-applied` or `rerun`";
            return Err(Problem::bad_request(detail));
        }
    })
}

/// Refuses `not-applied` for a `call`, or for a whole operation, that the log knows to have applied.
async fn check_not_succeeded(
    source: &dyn Source,
    id: &RecordId,
    call: Option<usize>,
) -> Result<(), Problem> {
    let mut calls = source.find(id).await?.into_iter().flat_map(|listed| listed.calls);
    let succeeded = calls
        .find(|it| it.outcome == Outcome::Succeeded && call.is_none_or(|call| call == it.number));
    let Some(succeeded) = succeeded else { return Ok(()) };
    let detail = format!(
        "call {number}, `{step}`, succeeded, so it cannot count as not applied; once you have undone \
         it, resolve the operation as `refused`, or resolve that call alone with `\"call\": {number}, \
         \"undone\": true` to have it made again under a new key",
        number = succeeded.number,
        step = succeeded.step
    );
    Err(Problem(StatusCode::CONFLICT, detail))
}
