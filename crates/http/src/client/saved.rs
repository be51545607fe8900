//! Saving an HTTP request, and making each attempt from it.

use std::{fmt, sync::Arc, thread::LocalKey};

use bytes::Bytes;
use http::{
    Extensions, HeaderMap, HeaderName, HeaderValue, Method, Request, Uri, Version,
    header::{IF_MATCH, IF_NONE_MATCH},
    uri::{Authority, PathAndQuery, Scheme},
};
use tower_steady_core::{
    BoxError, IdempotencyKey, Safety,
    layer::{Pool, Pooled, Reusable},
};
use tower_steady_deadline::Terms;
use tower_steady_retry::Attempt;

use super::{
    connection::RetryConnection,
    grpc::{Rpc, less_margin},
    options::CallOptions,
    request::{KeySource, RequestInfo},
    rules::Rules,
};
use crate::{
    body::{Body, SavedBody},
    headers::{self, GRPC_ATTEMPTS, REQUEST_TIMEOUT_MS, RETRY_ATTEMPT},
};

thread_local! {
    static POOL: Pool<SavedRequest> = const { Pool::new(Vec::new()) };
}

/// A request, kept for later attempts. Its box and buffers are reused by the thread's next call.
#[derive(Default)]
pub struct SavedRequest {
    /// The request for the next attempt. At first it is the caller's own.
    pub(super) next: Option<Request<Body>>,
    pub(super) head: SavedHead,
    pub(super) body: SavedBody,
    pub(super) info: RequestInfo,
    /// The key that the dependency may honour, until the call takes it.
    pub(crate) honoured_key: Option<IdempotencyKey>,
    pub(super) rpc: Option<Rpc>,
    pub(super) safety: Safety,
    pub(super) connection: RetryConnection,
    /// Shared with the latest attempt's body until that is read or dropped, and then reused.
    pub(super) unread: Arc<()>,
}

impl SavedRequest {
    /// Reads and copies the request's head.
    #[inline]
    pub(crate) fn new<B>(request: Request<B>, rules: &Rules) -> Pooled<SavedRequest>
    where
        B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let mut parts = Pooled::<Self>::default();
        let SavedRequest { next, head, info, .. } = &mut *parts;
        let request = next.insert(request.map(Body::new));
        head.start(request);
        *info = RequestInfo::read(request, rules, |name, value| head.push(name, value));
        parts
    }

    /// Does for a `Stack` what the deadline and key layers do to a request.
    pub(crate) fn set_terms_and_key(
        &mut self,
        rules: &Rules,
        terms: &mut Terms,
        source: KeySource,
    ) {
        let Self { next: Some(request), head, info, honoured_key, .. } = self else { return };
        info.set_terms(request, rules, terms);
        let save = |value: &_| head.push(rules.key_header.as_str(), value);
        *honoured_key = info.add_key(request, rules, source, &terms.scope, save);
    }

    /// Whether the header called `name` holds `key`, bare or quoted.
    pub(super) fn has_key(&self, name: &HeaderName, key: &IdempotencyKey) -> bool {
        self.head.get(name) == Some(key.as_bytes()) || self.key(name).as_ref() == Some(key)
    }

    /// The key in the header called `name`.
    pub(super) fn key(&self, name: &HeaderName) -> Option<IdempotencyKey> {
        headers::parse_key(self.head.get(name)?.trim_ascii()).ok()
    }

    /// Starts keeping the body, and says what a repeat would do.
    pub(crate) fn keep_body(&mut self, rules: &Rules) -> Safety {
        let Self { next: Some(request), info, .. } = self else { return Safety::Write };
        let options = request.extensions().get::<CallOptions>();
        self.rpc = info.grpc.then(|| Rpc::new(info, rules));
        let declared = || rules.declared(request, info.route?, |route| route.safety, Safety::Write);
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
        let probe = matches!(safety, Safety::Write) && !info.has_key;
        self.body = request.body_mut().save(&rules.quota, probe);
        self.safety = safety;
        safety
    }

    /// Writes the attempt's number and time into `next`, having rebuilt it if it has gone.
    pub(super) fn prepare_attempt(&mut self, rules: &Rules, attempt: Attempt) -> Option<()> {
        let request = match &mut self.next {
            Some(next) => next,
            gone => gone.insert(self.head.rebuild(self.body.replay()?)?),
        };
        if Arc::strong_count(&self.unread) > 1 {
            self.unread = Arc::default();
        }
        request.body_mut().unread = Some(self.unread.clone());
        if attempt.earlier > 0 {
            self.info.key_may_be_used = true;
            self.connection.watch(request, attempt.follows_timeout);
        }
        let headers = request.headers_mut();
        #[cfg(feature = "opentelemetry")]
        if tracing::level_filters::LevelFilter::current() > tracing::level_filters::LevelFilter::OFF
        {
            crate::trace_context::send(headers);
        }
        // A forwarded request holds its own caller's figures.
        if self.info.has_attempt_headers {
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
                if let Some(time) = attempt.time().map(less_margin) {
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

impl Reusable for SavedRequest {
    const POOL: &'static LocalKey<Pool<Self>> = &POOL;

    #[inline]
    fn clear(&mut self) {
        self.next = None;
        (self.honoured_key, self.body, self.connection) = Default::default();
        self.head.clear();
    }
}

impl fmt::Debug for SavedRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SavedRequest").finish_non_exhaustive()
    }
}

/// Whether a precondition stops the write from applying twice. `If-Match: *` does not, and
/// neither does a list of tags, since the first write could produce another of them.
fn applies_once(headers: &HeaderMap) -> bool {
    let mut tags = headers.get_all(IF_MATCH).iter().map(|value| value.as_bytes().trim_ascii());
    let one_tag = matches!((tags.next(), tags.next()), (Some([b'"', tag @ .., b'"']), None) if !tag.contains(&b'"'));
    one_tag || headers::text(headers, IF_NONE_MATCH) == Some("*")
}

/// A buffer that one huge head grew past this is not kept for the next.
const MOST_KEPT: usize = 8 << 10;

/// A request's head, kept for later attempts.
///
/// Nearly all are never used, so the URI and headers are copied flat into a reused buffer, which is
/// several times cheaper than cloning them.
#[derive(Default)]
pub(super) struct SavedHead {
    pub(super) method: Method,
    pub(super) extensions: Extensions,
    version: Version,
    scheme: Option<Scheme>,
    /// The rest of the URI, and then each header's name and value.
    text: Vec<u8>,
    uri_length: usize,
    fields: Vec<Field>,
}

struct Field {
    name_length: usize,
    value_length: usize,
    sensitive: bool,
}

impl SavedHead {
    /// Copies all but the headers, which follow one by one.
    #[inline]
    pub(super) fn start<B>(&mut self, request: &Request<B>) {
        let uri = request.uri();
        (self.method, self.version) = (request.method().clone(), request.version());
        (self.scheme, self.extensions) = (uri.scheme().cloned(), request.extensions().clone());
        self.text.extend_from_slice(uri.authority().map_or("", Authority::as_str).as_bytes());
        self.text
            .extend_from_slice(uri.path_and_query().map_or("", PathAndQuery::as_str).as_bytes());
        self.uri_length = self.text.len();
    }

    #[inline]
    pub(super) fn push(&mut self, name: &str, value: &HeaderValue) {
        let (name_length, value_length) = (name.len(), value.len());
        self.fields.push(Field { name_length, value_length, sensitive: value.is_sensitive() });
        self.text.extend_from_slice(name.as_bytes());
        self.text.extend_from_slice(value.as_bytes());
    }

    #[inline]
    pub(super) fn clear(&mut self) {
        self.extensions = Extensions::new();
        self.text.clear();
        self.fields.clear();
        if self.text.capacity() > MOST_KEPT {
            (self.text, self.fields) = Default::default();
        }
    }

    /// Each header's name, its value, and whether that is sensitive.
    #[inline]
    fn fields(&self) -> impl Iterator<Item = (&[u8], &[u8], bool)> {
        let mut text = &self.text[self.uri_length..];
        self.fields.iter().map(move |field| {
            let (name, rest) = text.split_at(field.name_length);
            let value;
            (value, text) = rest.split_at(field.value_length);
            (name, value, field.sensitive)
        })
    }

    #[inline]
    pub(super) fn get(&self, wanted: &HeaderName) -> Option<&[u8]> {
        let wanted = wanted.as_str().as_bytes();
        self.fields().find(|(name, ..)| *name == wanted).map(|(_, value, _)| value)
    }

    pub(super) fn uri(&self) -> Option<Uri> {
        let start = self
            .scheme
            .as_ref()
            .map_or([&[][..]; 2], |scheme| [scheme.as_str().as_bytes(), b"://"]);
        Uri::try_from([start[0], start[1], &self.text[..self.uri_length]].concat()).ok()
    }

    pub(super) fn headers(&self) -> Option<HeaderMap> {
        let mut headers = HeaderMap::try_with_capacity(self.fields.len() + 2).unwrap_or_default();
        for (name, value, sensitive) in self.fields() {
            let mut value = HeaderValue::from_bytes(value).ok()?;
            value.set_sensitive(sensitive);
            headers.try_append(HeaderName::from_lowercase(name).ok()?, value).ok()?;
        }
        Some(headers)
    }

    pub(super) fn rebuild<B>(&self, body: B) -> Option<Request<B>> {
        let mut request = Request::new(body);
        *request.method_mut() = self.method.clone();
        *request.uri_mut() = self.uri()?;
        *request.version_mut() = self.version;
        *request.headers_mut() = self.headers()?;
        *request.extensions_mut() = self.extensions.clone();
        Some(request)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_head_is_rebuilt_the_same() {
        for uri in [
            "https://u:p@[::1]:8443/a%20b?c=d",
            "http://host",
            "http://host?q",
            "host:443",
            "/é?x",
            "//twice",
            "*",
        ] {
            let mut secret = HeaderValue::from_bytes(b"\xff token").unwrap();
            secret.set_sensitive(true);
            let request = Request::put(uri).version(Version::HTTP_2).extension(7_u8);
            let request = request
                .header("link", "a")
                .header("x-key", secret)
                .header("link", "")
                .body(())
                .unwrap();
            let mut saved = SavedHead::default();
            saved.start(&request);
            request.headers().iter().for_each(|(name, value)| saved.push(name.as_str(), value));

            let rebuilt = saved.rebuild(()).unwrap();
            assert_eq!(format!("{rebuilt:?}"), format!("{request:?}"));
            assert_eq!((rebuilt.uri(), rebuilt.headers()), (request.uri(), request.headers()));
            assert_eq!(rebuilt.extensions().get(), Some(&7_u8));
        }
    }
}
