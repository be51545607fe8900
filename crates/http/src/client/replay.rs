//! Saving an HTTP request, and making each attempt from it.

use std::{fmt, time::Duration};

use bytes::Bytes;
use http::{
    HeaderMap, Request,
    header::{IF_MATCH, IF_NONE_MATCH},
    request::Parts,
};
use tower_steady_core::{BoxError, IdempotencyKey, Safety};
use tower_steady_retry::{Attempt, Replay, RetryPolicy};
use tracing::Span;

use super::{CallOptions, Http, grpc::Rpc};
use crate::{
    Body,
    body::SavedBody,
    headers::{self, REQUEST_TIMEOUT_MS, RETRY_ATTEMPT},
};

/// A request, kept for later attempts.
pub struct Saved {
    pub(super) head: Parts,
    pub(super) body: SavedBody,
    pub(super) route: Option<usize>,
    pub(super) rpc: Option<Box<Rpc>>,
}

impl fmt::Debug for Saved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Saved").finish_non_exhaustive()
    }
}

impl<B> Replay<Request<B>> for Http
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Request = Request<Body>;
    type Saved = Saved;

    #[inline]
    fn save(&self, request: Request<B>) -> (Request<Body>, Saved, Safety) {
        let route = self.rules.route_index(&request);
        let (head, mut body) = request.map(Body::new).into_parts();
        let per_call = head.extensions.get::<CallOptions>().and_then(|options| options.safety);
        let safety = per_call.or_else(|| self.rules.routes[route?].safety).unwrap_or_else(|| {
            let conditional = self.rules.honours_preconditions && applies_once(&head.headers);
            match &head.method {
                method if method.is_safe() => Safety::Read,
                method if method.is_idempotent() || conditional => Safety::Repeatable,
                _ => Safety::Write,
            }
        });
        let rpc = Rpc::of(&head, &self.rules, route);
        let saved = Saved { head: head.clone(), body: body.save(&self.quota), route, rpc };
        (Request::from_parts(head, body), saved, safety)
    }

    fn rebuild(&self, saved: &mut Saved) -> Option<Request<Body>> {
        Some(Request::from_parts(saved.head.clone(), saved.body.replay()?))
    }

    fn can_rebuild(&self, saved: &Saved) -> bool {
        saved.body.is_replayable()
    }

    fn can_hedge(&self, saved: &Saved) -> bool {
        saved.body.is_complete()
    }

    #[inline]
    fn carries(&self, request: &Request<Body>, key: &IdempotencyKey) -> bool {
        let (headers, name) = (request.headers(), &self.rules.key_header);
        headers.get(name).is_some_and(|value| value == key.as_bytes())
            || headers::read_key(headers, name).is_ok_and(|carried| carried.as_ref() == Some(key))
    }

    #[inline]
    fn policy(&self, saved: &Saved) -> Option<&RetryPolicy> {
        self.rules.routes[saved.route?].retry.as_ref()
    }

    fn span(&self, saved: &Saved, earlier: u32) -> Span {
        super::trace::attempt(&saved.head, earlier)
    }

    #[inline]
    fn stamp(&self, saved: &mut Saved, request: &mut Request<Body>, attempt: Attempt) {
        if let Some(rpc) = &mut saved.rpc {
            rpc.stamp(request.headers_mut(), attempt);
        }
        if self.rules.internal && saved.rpc.is_none() {
            let millis = time_to_announce(attempt)
                .map(|time| u64::try_from(time.as_millis()).unwrap_or(u64::MAX).max(1));
            headers::set(request.headers_mut(), REQUEST_TIMEOUT_MS, millis);
            headers::set(
                request.headers_mut(),
                RETRY_ATTEMPT,
                Some(attempt.earlier).filter(|&earlier| earlier > 0),
            );
        } else if request
            .headers()
            .keys()
            .any(|name| name == REQUEST_TIMEOUT_MS || name == RETRY_ATTEMPT)
        {
            // A forwarded request holds its own caller's figures. The scan is cheaper than hashing.
            request.headers_mut().remove(REQUEST_TIMEOUT_MS);
            request.headers_mut().remove(RETRY_ATTEMPT);
        }
    }
}

pub(super) fn time_to_announce(attempt: Attempt) -> Option<Duration> {
    Some(less_margin(attempt.until? - attempt.sent_at))
}

/// Leaves a margin in which the server's answer can travel back.
pub(super) fn less_margin(time: Duration) -> Duration {
    time - (time / 20).min(Duration::from_millis(50))
}

/// Whether a precondition stops the write from applying twice. `If-Match: *` does not, and
/// neither does a list of tags, since the first write could produce another of them.
fn applies_once(headers: &HeaderMap) -> bool {
    let mut tags = headers.get_all(IF_MATCH).iter().map(|value| value.as_bytes().trim_ascii());
    let one_tag = matches!((tags.next(), tags.next()), (Some([b'"', tag @ .., b'"']), None) if !tag.contains(&b'"'));
    one_tag || headers::text(headers, IF_NONE_MATCH) == Some("*")
}
