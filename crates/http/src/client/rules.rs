use std::{fmt, sync::Arc, time::Duration};

use http::{HeaderMap, HeaderName, Method, Request, StatusCode};
use tower_steady_core::{ConfigError, Error, Safety, Verdict};
use tower_steady_deadline::IdleLimit;
use tower_steady_retry::RetryPolicy;
use tower_steady_wire::headers::IDEMPOTENCY_KEY;

use super::preset::Preset;
use crate::body::Quota;

/// What is known of one HTTP dependency. By default it is trusted with nothing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Rules {
    /// Its name, which goes into child keys.
    pub name: String,
    /// It is yours: it is told the call's time and each attempt's number, and its `request-outcome` is believed.
    pub internal: bool,
    /// It dedupes by key, so its `request-outcome` is believed.
    pub dedupes: bool,
    /// It honours `If-Match` and `If-None-Match: *`, which makes such writes safe to repeat.
    pub honours_preconditions: bool,
    /// It answers 429 and 503 only before doing any work, so any request may then be repeated.
    pub refuses_before_work: bool,
    /// It, and any proxy in front of it, sends HTTP/2's `REFUSED_STREAM` only before doing any work.
    pub honours_refused_stream: bool,
    /// The header that carries the key.
    pub key_header: HeaderName,
    /// The header whose value splits the rate limit, if any does.
    pub rate_limit_header: Option<HeaderName>,
    /// Keys are sent in quotes, as the IETF draft asks.
    pub quote_keys: bool,
    /// The most bytes of one streamed request body kept for replay: 1 MiB.
    pub replay_per_request: usize,
    /// The most kept for all calls at once: 64 MiB.
    pub replay_total: usize,
    /// Reads responses of up to this many bytes inside the attempt, so that one that is cut short,
    /// or whose gRPC status comes in trailers, can be retried. None by default.
    pub collect_up_to: Option<usize>,
    /// The silence allowed, in place of the deadline layer's.
    pub idle: Option<IdleLimit>,
    /// The vendor whose failures add to the built-in rules.
    pub preset: Option<Preset>,
    /// Asked in order, before the built-in rules.
    pub classifiers: Vec<Classifier>,
    /// Exceptions for some requests. The most specific one that matches applies.
    pub routes: Vec<Route>,
    pub(super) quota: Arc<Quota>,
}

impl Default for Rules {
    fn default() -> Self {
        Self {
            name: String::new(),
            internal: false,
            dedupes: false,
            honours_preconditions: false,
            refuses_before_work: false,
            honours_refused_stream: false,
            key_header: IDEMPOTENCY_KEY,
            rate_limit_header: None,
            quote_keys: false,
            replay_per_request: 1 << 20,
            replay_total: 64 << 20,
            collect_up_to: None,
            idle: None,
            preset: None,
            classifiers: Vec::new(),
            routes: Vec::new(),
            quota: Arc::new(Quota::new(0, 0)),
        }
    }
}

impl Rules {
    /// Checks the routes, and starts the quota for streamed bodies.
    pub(super) fn checked(mut self) -> Result<Self, ConfigError> {
        self.routes.iter().try_for_each(Route::check)?;
        self.quota = Arc::new(Quota::new(self.replay_per_request, self.replay_total));
        Ok(self)
    }

    /// The verdict of the first of the dependency's classifiers that has one.
    pub(super) fn classify(&self, reply: Result<Reply<'_>, &Error>) -> Option<Verdict> {
        self.classifiers.iter().find_map(|classifier| (classifier.classify)(reply))
    }

    /// The index of the request's route: the longest path, and then one that names the method.
    #[inline]
    pub(super) fn route_index<B>(&self, request: &Request<B>) -> Option<usize> {
        let matching = self.routes.iter().enumerate().filter(|(_, route)| route.matches(request));
        matching
            .max_by_key(|(_, route)| (route.path.len(), route.method.is_some(), route.grpc_only))
            .map(|(index, _)| index)
    }

    /// What the request's `route` declares in `field`. If the route declares nothing, it inherits a
    /// wider route's value only if that is the careful one, `caution`. Giving one path a deadline
    /// must not make its writes safe to repeat.
    pub(super) fn declared<B, T: Copy + PartialEq>(
        &self,
        request: &Request<B>,
        route: usize,
        field: impl Fn(&Route) -> Option<T>,
        caution: T,
    ) -> Option<T> {
        let warns = |wider: &Route| field(wider) == Some(caution) && wider.matches(request);
        field(&self.routes[route]).or_else(|| self.routes.iter().any(warns).then_some(caution))
    }
}

/// Settings for the requests to one path, in place of the dependency's. Of a wider route's, only
/// [`Safety::Write`] and `keyed: Some(false)` carry over.
///
/// ```
/// # use {std::time::Duration, tower_steady_http::Route};
/// let exports = Route { deadline: Some(Duration::from_secs(60)), ..Route::new("/v1/exports/") };
/// ```
#[derive(Clone, Debug, Default)]
pub struct Route {
    /// Matches this path exactly or, if it ends in `/`, everything under it.
    pub path: String,
    /// Matches only this method.
    pub method: Option<Method>,
    /// Matches only gRPC calls.
    pub grpc_only: bool,
    /// What a repeat would do, whatever the method.
    pub safety: Option<Safety>,
    /// Whether the dependency dedupes these requests. By default, those of any method that is
    /// not idempotent, and no gRPC calls.
    pub keyed: Option<bool>,
    /// The deadline.
    pub deadline: Option<Duration>,
    /// The silence allowed, with or without a deadline.
    pub idle_timeout: Option<Duration>,
    /// Its responses stay open, as with [`endless_response`](crate::CallOptions::endless_response).
    pub streaming: bool,
    /// Attempts, backoff, attempt timeout and hedging.
    pub retry: Option<RetryPolicy>,
    /// How much of a response is read inside the attempt. Zero turns that off, as for a stream.
    pub collect_up_to: Option<usize>,
    /// The numbers of the gRPC status codes that are transient: 14 (`UNAVAILABLE`) unless set.
    pub retryable_codes: Option<Vec<u8>>,
}

impl Route {
    /// A route for `path` that changes nothing yet.
    pub fn new(path: impl Into<String>) -> Self {
        Self { path: path.into(), ..Self::default() }
    }

    /// Whether `path` is this route's, or under it. A final slash makes no difference, since many
    /// servers send `/charges/` to the handler of `/charges`.
    pub fn covers(&self, path: &str) -> bool {
        let below = path.strip_prefix(&self.path);
        below.is_some_and(|below| matches!(below, "" | "/") || self.path.ends_with('/'))
    }

    fn matches<B>(&self, request: &Request<B>) -> bool {
        self.covers(request.uri().path())
            && self.method.as_ref().is_none_or(|method| method == request.method())
            && (!self.grpc_only || tower_steady_wire::headers::is_grpc(request.headers()))
    }

    /// Checks its settings.
    ///
    /// # Errors
    ///
    /// Names one that makes no sense.
    pub fn check(&self) -> Result<(), ConfigError> {
        let problem = format_args!("must start with a slash, unlike {:?}", self.path);
        ConfigError::check(self.path.starts_with('/'), "path", problem)?;
        for (setting, value) in [("deadline", self.deadline), ("idle_timeout", self.idle_timeout)] {
            ConfigError::check(value != Some(Duration::ZERO), setting, "must be above zero")?;
        }
        let known = self.retryable_codes.iter().flatten().all(|code| (1..=16).contains(code));
        ConfigError::check(known, "retryable_codes", "must each be from 1 to 16")?;
        self.retry.as_ref().map_or(Ok(()), RetryPolicy::check)
    }
}

/// A response, as a [`Classifier`] sees it.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Reply<'a> {
    /// Its status.
    pub status: StatusCode,
    /// Its headers; for gRPC, the headers or trailers that hold its status.
    pub headers: &'a HeaderMap,
    /// As much of its body as was read; see [`Classifier::reading_body`].
    pub body: &'a [u8],
}

impl fmt::Debug for Reply<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").field("status", &self.status).finish_non_exhaustive()
    }
}

type Classify = dyn Fn(Result<Reply<'_>, &Error>) -> Option<Verdict> + Send + Sync;

/// Judges attempts by a dependency's own conventions, or returns `None` to pass. The server's
/// `Retry-After`, its "do not retry" and its "outcome unknown" apply on top of any verdict.
///
/// ```
/// # use tower_steady_core::Verdict;
/// # use tower_steady_http::Classifier;
/// let out_of_quota = Classifier::reading_body(|result| {
///     let reply = result.ok().filter(|reply| reply.status == 429)?;
///     let body = String::from_utf8_lossy(reply.body);
///     body.contains("insufficient_quota").then_some(Verdict::refused())
/// });
/// ```
#[derive(Clone)]
pub struct Classifier {
    classify: Arc<Classify>,
    pub(super) reads_body: bool,
}

impl Classifier {
    /// Judges by the error, or by the status and headers.
    pub fn new(
        classify: impl Fn(Result<Reply<'_>, &Error>) -> Option<Verdict> + Send + Sync + 'static,
    ) -> Self {
        Self { classify: Arc::new(classify), reads_body: false }
    }

    /// Also sees the first 64 KiB of a 2xx, 4xx or 5xx body, with gzip or deflate decoded. The
    /// caller still gets the whole body, as it was sent.
    ///
    /// - A 2xx body of a stated length is waited for until the deadline, and any other for a second.
    /// - If the body is late, or has another encoding, a write that the classifier passes over is
    ///   `Unknown`.
    /// - An event stream and an [endless response](crate::CallOptions::endless_response) are not
    ///   read.
    pub fn reading_body(
        classify: impl Fn(Result<Reply<'_>, &Error>) -> Option<Verdict> + Send + Sync + 'static,
    ) -> Self {
        Self { reads_body: true, ..Self::new(classify) }
    }
}

impl fmt::Debug for Classifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Classifier").field("reads_body", &self.reads_body).finish_non_exhaustive()
    }
}
