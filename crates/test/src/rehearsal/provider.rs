//! The provider that a rehearsal plays, and its books.

use std::{collections::HashMap, future::pending, sync::Arc};

use http::{HeaderMap, Method, Request, Response, header::CONTENT_TYPE};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tower::BoxError;

use super::{
    Rehearsal, lock,
    scenario::{Mishap, Scenario},
};

/// A request to a rehearsal's provider.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Call {
    /// Its method.
    pub method: Method,
    /// Its path.
    pub path: String,
    /// Its query, or nothing.
    pub query: String,
    /// Its headers.
    pub headers: HeaderMap,
    /// Its body, as text.
    pub body: String,
    /// Which run of the scenario sent it, from 1. Use it to play a price that changes.
    pub run: usize,
}

/// A write that the provider applied.
#[derive(Clone)]
pub(super) struct Effect {
    /// Its method and path.
    pub(super) route: String,
    pub(super) path: String,
    /// Its account, route, query and body.
    pub(super) request: String,
    pub(super) key: Option<String>,
    account: String,
}

#[derive(Default)]
pub(super) struct Books {
    /// The route of each request, in the order that they came.
    pub(super) calls: Vec<String>,
    pub(super) effects: Vec<Effect>,
    /// The request that each key was first used for, and its reply.
    keys: HashMap<String, (String, u16, String)>,
    /// The request whose every try meets the fault, and its key.
    victim: Option<(String, Option<String>)>,
}

impl Books {
    /// The status and body, and whether they are a replay.
    fn answer(
        &mut self,
        rehearsal: &Rehearsal,
        call: &Call,
        effect: Effect,
    ) -> (u16, String, bool) {
        let is_keyless = rehearsal.keyless_paths.iter().any(|it| call.path.starts_with(it));
        let key = effect.key.clone().filter(|_| !is_keyless && !call.method.is_safe());
        let key = key.map(|key| format!("{} {key}", effect.account));
        match key.as_ref().and_then(|key| self.keys.get(key)) {
            Some((first, status, body)) if *first == effect.request => {
                return (*status, body.clone(), true);
            }
            Some(_) => {
                return (422, r#"{"error":"the key was used for another request"}"#.into(), false);
            }
            None => {}
        }
        // A PUT or a DELETE that is sent twice has one effect.
        let is_repeat = call.method.is_idempotent()
            && self.effects.iter().any(|earlier| earlier.request == effect.request);
        let usual = || (200, format!(r#"{{"id":"obj_{}"}}"#, self.effects.len() + 1));
        let (status, body) = match is_repeat && call.method == Method::DELETE {
            true => (404, r#"{"error":"it is gone"}"#.into()),
            false => (rehearsal.answer)(call).unwrap_or_else(usual),
        };
        let has_applied = (200..300).contains(&status);
        let is_refusal = (400..500).contains(&status) && ![401, 403, 408, 429].contains(&status);
        if has_applied || is_refusal && rehearsal.replays_refusals {
            self.keys.extend(key.map(|key| (key, (effect.request.clone(), status, body.clone()))));
        }
        if has_applied && !call.method.is_safe() && !is_repeat {
            self.effects.push(effect);
        }
        (status, body, false)
    }
}

/// An error breaks the connection.
pub(super) async fn serve(
    scenario: Arc<Scenario>,
    request: Request<Incoming>,
) -> Result<Response<String>, BoxError> {
    let (head, body) = request.into_parts();
    let body = String::from_utf8_lossy(&body.collect().await?.to_bytes()).into();
    let (path, query) = (head.uri.path().into(), head.uri.query().unwrap_or_default().into());
    let call =
        Call { method: head.method, path, query, headers: head.headers, body, run: scenario.run() };
    let key = call.headers.get("idempotency-key").and_then(|key| key.to_str().ok());
    let route = format!("{} {}", call.method, call.path);
    let account = scenario.rehearsal.account_header.as_ref().and_then(|it| call.headers.get(it));
    let account = format!("{account:?}");
    let effect = Effect {
        request: format!("{account} {route}?{} {}", call.query, call.body),
        route,
        account,
        path: call.path.clone(),
        key: key.map(|key| key.trim_matches('"').into()),
    };
    let identity = (effect.request.clone(), effect.key.clone());

    let (number, is_lost, reply) = {
        let books = &mut *lock(&scenario.books);
        let number = books.calls.len();
        books.calls.push(effect.route.clone());
        let lasting = [Mishap::LostReplies, Mishap::Throttled, Mishap::ThrottledAndCrash];
        if lasting.into_iter().any(|mishap| scenario.meets(mishap(number))) {
            books.victim = Some(identity.clone());
        }
        let is_victim = call.run == 1 && books.victim == Some(identity);
        if is_victim && scenario.mishap.throttles() {
            return Ok(Response::builder().status(429).body(r#"{"error":"slow down"}"#.into())?);
        }
        let arrives = !scenario.meets(Mishap::CrashBeforeCall(number));
        (number, is_victim, arrives.then(|| books.answer(&scenario.rehearsal, &call, effect)))
    };
    let Some((status, body, is_replay)) =
        reply.filter(|_| !scenario.meets(Mishap::CrashAfterCall(number)))
    else {
        scenario.crash.notify_one();
        return pending().await;
    };
    if is_lost || scenario.meets(Mishap::LostReply(number)) {
        return Err("the reply is lost".into());
    }
    let response = Response::builder().status(status).header(CONTENT_TYPE, "application/json");
    let response =
        if is_replay { response.header("idempotent-replayed", "true") } else { response };
    Ok(response.body(body)?)
}
