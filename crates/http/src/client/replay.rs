//! Saving an HTTP request, and making each attempt from it.

use std::{fmt, thread::LocalKey, time::Duration};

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

use super::{
    CallOptions, Http, Prepared, Rules,
    facts::Facts,
    grpc::Rpc,
    head::SavedHead,
    prepare::{self, Keys},
};
use crate::{
    Body,
    body::SavedBody,
    headers::{self, GRPC_ATTEMPTS, REQUEST_TIMEOUT_MS, RETRY_ATTEMPT},
};

/// A request, kept for later attempts.
#[derive(Default)]
pub struct Saved {
    /// The caller's own, until it goes as the first attempt.
    pub(super) first: Option<Request<Body>>,
    pub(super) head: SavedHead,
    pub(super) body: SavedBody,
    pub(super) facts: Facts,
    pub(super) rpc: Option<Rpc>,
    pub(super) safety: Safety,
    /// Whether the dependency may have seen its key before the latest attempt.
    pub(super) key_may_be_used: bool,
    /// Whether it was keyed here, so that no layer can have changed the key since.
    stamped: bool,
    /// That key, until the key layer takes it.
    pub(super) key: Option<IdempotencyKey>,
}

impl Saved {
    #[inline(always)]
    pub(super) fn holding<B>(request: Request<B>) -> Pooled<Self>
    where
        B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let mut saved = Pooled::<Self>::default();
        saved.first.get_or_insert_with(|| request.map(Body::new));
        saved
    }

    /// Reads and copies the head, and gives the request its key, unless a layer did that.
    pub(super) fn read(&mut self, rules: &Rules, keys: Option<Keys>) {
        let Self { first: Some(request), head, facts, .. } = self else { return };
        head.start(request);
        facts.read(request, rules, |name, value| head.push(name, value));
        self.stamped = keys.is_some();
        let options = request.extensions().get::<CallOptions>();
        self.key_may_be_used = facts.has_key
            || facts.has_standard_key
            || options.is_some_and(|options| options.resend || options.key.is_some());
        if let Some(keys) = keys {
            let mut added = false;
            self.key = prepare::stamp(rules, facts, request, keys, |value| {
                head.push(rules.key_header.as_str(), value);
                added = true;
            });
            facts.has_key |= added;
        }
    }

    /// Starts keeping the body, and says what a repeat would do.
    fn finish(&mut self, rules: &Rules) -> Safety {
        let Self { first: Some(request), facts, .. } = self else { return Safety::Write };
        let options = request.extensions().get::<CallOptions>();
        self.rpc = facts.grpc.then(|| Rpc::new(facts, rules, options));
        let declared =
            || rules.declared(request, facts.route?, |route| route.safety, Safety::Write);
        let safety = options.and_then(|options| options.safety).or_else(declared);
        let safety = safety.unwrap_or_else(|| match request.method() {
            method if method.is_safe() => Safety::Read,
            method if method.is_idempotent() => Safety::Repeatable,
            _ if rules.honours_preconditions && applies_once(request.headers()) => {
                Safety::Repeatable
            }
            _ => Safety::Write,
        });
        // Only a write that is never hedged or repeated in doubt needs proof that it was not sent.
        let probe = safety == Safety::Write && !facts.has_key;
        self.body = request.body_mut().save(&rules.quota, probe);
        safety
    }

    /// Writes the attempt's number and time into `first`, having rebuilt it if it has gone.
    fn make_ready(&mut self, rules: &Rules, attempt: Attempt) -> Option<()> {
        let request = match &mut self.first {
            Some(first) => first,
            gone => gone.insert(self.head.rebuild(self.body.replay()?)?),
        };
        self.key_may_be_used |= attempt.earlier > 0;
        let headers = request.headers_mut();
        // A forwarded request holds its own caller's figures.
        if self.facts.has_attempt_headers {
            headers.remove(REQUEST_TIMEOUT_MS);
            headers.remove(RETRY_ATTEMPT);
            self.rpc.inspect(|_| drop(headers.remove(GRPC_ATTEMPTS)));
        }
        let counter = match &mut self.rpc {
            Some(rpc) => {
                rpc.announce_time(headers, attempt);
                GRPC_ATTEMPTS
            }
            None if rules.internal => {
                if let Some(time) = time_to_announce(attempt) {
                    let millis = u64::try_from(time.as_millis()).unwrap_or(u64::MAX).max(1);
                    headers::set(headers, REQUEST_TIMEOUT_MS, Some(millis));
                }
                RETRY_ATTEMPT
            }
            None => return Some(()),
        };
        if attempt.earlier > 0 {
            headers::set(headers, counter, Some(attempt.earlier));
        }
        Some(())
    }
}

thread_local! {
    static SPARE: Pool<Saved> = const { Pool::new(Vec::new()) };
}

impl Recycle for Saved {
    const POOL: &'static LocalKey<Pool<Self>> = &SPARE;

    #[inline]
    fn clear(&mut self) {
        (self.first, self.key) = (None, None);
        self.head.clear();
        self.body = SavedBody::default();
    }
}

impl fmt::Debug for Saved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Saved").finish_non_exhaustive()
    }
}

/// A request that [`Http`] can retry: any `http::Request`, or one that it has prepared.
pub trait Savable {
    fn prepared(self, rules: &Rules) -> Prepared;
}

impl Savable for Prepared {
    #[inline(always)]
    fn prepared(self, _: &Rules) -> Self {
        self
    }
}

impl<B> Savable for Request<B>
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    #[inline]
    fn prepared(self, rules: &Rules) -> Prepared {
        let mut saved = Saved::holding(self);
        saved.read(rules, None);
        Prepared(saved)
    }
}

impl<Req: Savable> Replay<Req> for Http {
    type Request = Request<Body>;
    type Saved = Pooled<Saved>;

    #[inline]
    fn save(&self, request: Req) -> (Self::Saved, Safety) {
        let Prepared(mut saved) = request.prepared(&self.rules);
        let safety = saved.finish(&self.rules);
        saved.safety = safety;
        (saved, safety)
    }

    #[inline(always)]
    fn build(&self, saved: &mut Self::Saved, attempt: Attempt) -> Option<Request<Body>> {
        saved.make_ready(&self.rules, attempt)?;
        saved.first.take()
    }

    fn can_rebuild(&self, saved: &Self::Saved) -> bool {
        saved.body.is_replayable()
    }

    fn is_resend(&self, saved: &Self::Saved) -> bool {
        saved.head.extensions.get::<CallOptions>().is_some_and(|options| options.resend)
    }

    fn can_hedge(&self, saved: &Self::Saved) -> bool {
        saved.body.is_complete()
    }

    #[inline]
    fn carries(&self, saved: &Self::Saved, key: &IdempotencyKey) -> bool {
        let name = &self.rules.key_header;
        let quoted = || headers::read_key(&saved.head.headers()?, name).ok()?;
        saved.stamped
            || saved.head.get(name) == Some(key.as_bytes())
            || quoted().as_ref() == Some(key)
    }

    #[inline]
    fn policy(&self, saved: &Self::Saved) -> Option<&RetryPolicy> {
        self.rules.routes[saved.facts.route?].retry.as_ref()
    }

    fn span(&self, saved: &Self::Saved, earlier: u32) -> Span {
        super::trace::attempt(&saved.head, saved.rpc.is_some(), earlier)
    }
}

pub(super) fn time_to_announce(attempt: Attempt) -> Option<Duration> {
    attempt.time().map(less_margin)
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
