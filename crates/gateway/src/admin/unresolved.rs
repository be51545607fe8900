//! What the gateway adds to the library's list of requests in doubt, and to resolving them.

use std::time::{Duration, SystemTime};

use axum::{
    Json,
    body::{Body, to_bytes},
    extract::Request,
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, stream};
use http::{StatusCode, request::Parts};
use serde_json::{Value, json};
use tower::ServiceExt;
use tower_steady::dedupe::RecordId;

use crate::routes::Routes;

/// Room for the 10,000 ids that one list can have.
const MAX_BODY: usize = 8 << 20;
/// How many records are read or resolved at once.
const AT_ONCE: usize = 8;

/// Sends a request to the library's admin service, whose answer is always JSON.
async fn ask(routes: &Routes, request: Request) -> (StatusCode, Value) {
    let Ok(response) = routes.admin.clone().oneshot(request).await;
    let status = response.status();
    let body = to_bytes(Body::new(response.into_body()), usize::MAX).await.unwrap_or_default();
    (status, serde_json::from_slice(&body).unwrap_or_default())
}

/// Gives each entry its `method`, `status` and `time`.
pub(super) async fn list(routes: &Routes, request: Request) -> Response {
    let (status, mut listing) = ask(routes, request).await;
    let entries = listing.get_mut("unresolved").and_then(Value::as_array_mut).into_iter().flatten();
    stream::iter(entries).for_each_concurrent(AT_ONCE, |entry| describe(routes, entry)).await;
    (status, Json(listing)).into_response()
}

async fn describe(routes: &Routes, entry: &mut Value) {
    let age = Duration::from_secs(entry["age_seconds"].as_u64().unwrap_or_default());
    entry["time"] = humantime::format_rfc3339_seconds(SystemTime::now() - age).to_string().into();
    let digits = entry["id"].as_str().and_then(|id| id.split('-').next()).unwrap_or_default();
    let Some(id) = hex::decode(digits).ok().and_then(|id| RecordId::from_bytes(&id)) else {
        return;
    };
    let Some(layer) = routes.named(id.namespace()).and_then(|it| it.dedupe_layer()) else { return };
    // The entry is of use without these, so a store's failure leaves them null.
    let (method, status) = layer.method_and_status(&id).await.unwrap_or_default();
    entry["method"] = json!(method.map(|method| method.to_string()));
    entry["status"] = json!(status.map(|status| status.as_u16()));
}

/// With `ids` in place of `id`, resolves each of them alike, and says which were left and why.
pub(super) async fn resolve(routes: &Routes, request: Request) -> Response {
    let refusal =
        |detail| (StatusCode::BAD_REQUEST, Json(json!({ "error": detail }))).into_response();
    let (head, body) = request.into_parts();
    let Ok(body) = to_bytes(body, MAX_BODY).await else {
        return refusal("the body is broken, or is over 8 MiB");
    };
    let mut finding: Value = serde_json::from_slice(&body).unwrap_or_default();
    let ids = match finding.as_object_mut().and_then(|fields| fields.remove("ids")) {
        Some(Value::Array(ids)) if finding.get("id").is_none() => ids,
        Some(_) => return refusal("`ids` must be a list, in place of `id`"),
        None => {
            let (status, answer) = ask(routes, Request::from_parts(head, body.into())).await;
            return (status, Json(answer)).into_response();
        }
    };
    let count = ids.len();
    let results =
        stream::iter(ids).map(|id| resolve_one(routes, head.clone(), finding.clone(), id));
    let left: Vec<_> = results.buffered(AT_ONCE).filter_map(std::future::ready).collect().await;
    let status = if left.is_empty() { StatusCode::OK } else { StatusCode::CONFLICT };
    (status, Json(json!({ "changed": count - left.len(), "unchanged": left }))).into_response()
}

/// Returns the id and the error, unless it was resolved.
async fn resolve_one(routes: &Routes, head: Parts, mut finding: Value, id: Value) -> Option<Value> {
    finding["id"] = id.clone();
    let (status, answer) = ask(routes, Request::from_parts(head, finding.to_string().into())).await;
    (!status.is_success()).then(|| json!({ "id": id, "error": answer["error"] }))
}
