//! Saving an HTTP request, and making each attempt from it.

use std::{any::Any, fmt, thread::LocalKey, time::Duration};

use bytes::Bytes;
use http::{
    HeaderMap, Request,
    header::{IF_MATCH, IF_NONE_MATCH},
};
use tower_steady_core::{
    BoxError, IdempotencyKey, Safety,
    layer::{Pool, Pooled, Recycle},
};
use tower_steady_retry::{Attempt, Replay, RetryPolicy};
use tracing::Span;

use super::{CallOptions, Http, grpc::Rpc, head::SavedHead};
use crate::{
    Body,
    body::SavedBody,
    headers::{self, REQUEST_TIMEOUT_MS, RETRY_ATTEMPT},
};

/// A request, kept for later attempts.
#[derive(Default)]
pub struct Saved {
    pub(super) head: SavedHead,
    pub(super) body: SavedBody,
    pub(super) route: Option<usize>,
    pub(super) rpc: Option<Rpc>,
}

thread_local! {
    static SPARE: Pool<Saved> = const { Pool::new(Vec::new()) };
}

impl Recycle for Saved {
    const POOL: &'static LocalKey<Pool<Self>> = &SPARE;

    #[inline]
    fn clear(&mut self) {
        self.head.clear();
        self.body = SavedBody::default();
    }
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
    type Saved = Pooled<Saved>;

    #[inline(always)]
    fn convert(&self, request: Request<B>) -> Request<Body> {
        // Inside a deadline layer it is ours already, and mapping it would copy the head twice.
        let mut request = Some(request);
        let ours = <dyn Any>::downcast_mut::<Option<Request<Body>>>(&mut request);
        match ours.and_then(|ours| ours.take_if(|request| request.body().is_between_frames())) {
            Some(ours) => ours,
            None => request.expect("it was not taken").map(Body::new),
        }
    }

    #[inline]
    fn save(&self, request: &mut Request<Body>) -> (Self::Saved, Safety) {
        let route = self.rules.route_index(request);
        let per_call = request.extensions().get::<CallOptions>().and_then(|options| options.safety);
        let declared = || {
            self.rules.declared(
                request,
                &self.rules.routes[route?],
                |route| route.safety,
                Safety::Write,
            )
        };
        let safety = per_call.or_else(declared).unwrap_or_else(|| {
            let conditional = self.rules.honours_preconditions && applies_once(request.headers());
            match request.method() {
                method if method.is_safe() => Safety::Read,
                method if method.is_idempotent() || conditional => Safety::Repeatable,
                _ => Safety::Write,
            }
        });
        let mut saved = Pooled::<Saved>::default();
        saved.head.copy(request);
        saved.body = request.body_mut().save(&self.rules.quota);
        (saved.route, saved.rpc) = (route, Rpc::of(request, &self.rules, route));
        (saved, safety)
    }

    fn rebuild(&self, saved: &mut Self::Saved) -> Option<Request<Body>> {
        saved.head.rebuild(saved.body.replay()?)
    }

    fn can_rebuild(&self, saved: &Self::Saved) -> bool {
        saved.body.is_replayable()
    }

    fn can_hedge(&self, saved: &Self::Saved) -> bool {
        saved.body.is_complete()
    }

    #[inline]
    fn carries(&self, saved: &Self::Saved, key: &IdempotencyKey) -> bool {
        let name = &self.rules.key_header;
        let quoted = || headers::read_key(&saved.head.headers()?, name).ok()?;
        saved.head.get(name) == Some(key.as_bytes()) || quoted().as_ref() == Some(key)
    }

    #[inline]
    fn policy(&self, saved: &Self::Saved) -> Option<&RetryPolicy> {
        self.rules.routes[saved.route?].retry.as_ref()
    }

    fn span(&self, saved: &Self::Saved, earlier: u32) -> Span {
        super::trace::attempt(&saved.head, saved.rpc.is_some(), earlier)
    }

    #[inline]
    fn stamp(&self, saved: &mut Self::Saved, request: &mut Request<Body>, attempt: Attempt) {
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
        } else if saved
            .head
            .fields()
            .any(|(name, ..)| matches!(name, b"request-timeout-ms" | b"retry-attempt"))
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
