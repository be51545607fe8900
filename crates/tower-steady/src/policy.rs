#[cfg(feature = "http")]
mod http;
mod retrier;
#[cfg(feature = "service-config")]
mod service_config;

use std::time::Duration;

use tower_steady_budget::Budget;
use tower_steady_core::ConfigError;
use tower_steady_retry::{Backoff, Hedge, RateLimit, RetryLayer, RetryPolicy};

pub use self::retrier::Retrier;
#[cfg(feature = "service-config")]
pub use self::service_config::{ServiceConfig, ServiceConfigError};

/// What you know of one dependency. See the [crate's example](crate).
///
/// With nothing declared, a write that may have arrived is never sent again.
#[derive(Clone, Debug)]
#[must_use]
pub struct Policy {
    name: String,
    #[cfg(feature = "http")]
    rules: tower_steady_http::Rules,
    retry: RetryPolicy,
    deadline: Option<Duration>,
    idle_timeout: Option<Duration>,
    dedupe_window: Option<Duration>,
    budget: Option<Budget>,
    rate_limit: Option<RateLimit>,
    #[cfg(feature = "http")]
    endpoints: Option<tower_steady_endpoints::Endpoints>,
    seed: Option<u64>,
    #[cfg(feature = "service-config")]
    service_config: Option<ServiceConfig>,
}

impl Policy {
    /// The defaults, for the dependency called `name`. The name labels its metrics and goes into
    /// child keys, so keep it the same across releases.
    ///
    /// ```
    /// # use {http::Request, tower::Layer, tower_steady::{BoxError, OutcomeExt, Policy, http::Body}, tower_steady_test::*};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), BoxError> {
    /// let policy = Policy::new("api");
    /// let client = policy.build()?.layer(Mock::new([Fault::status(503)]));
    /// let result = client.send(Request::get("/").body(Body::empty())?).await;
    /// assert_eq!(result.report().attempts, 2);
    /// # Ok(()) }
    /// ```
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            #[cfg(feature = "http")]
            rules: Default::default(),
            retry: RetryPolicy::default(),
            deadline: None,
            idle_timeout: None,
            dedupe_window: None,
            budget: None,
            rate_limit: None,
            #[cfg(feature = "http")]
            endpoints: None,
            seed: None,
            #[cfg(feature = "service-config")]
            service_config: None,
        }
    }

    /// The most that a call may take in all: readiness, attempts, waits and the response's body.
    /// Unless set, a call may be silent for 30 seconds.
    ///
    /// A retry goes only if its wait and a useful attempt fit. A useful attempt is as long as the
    /// last answer took, and at least a twentieth of the deadline (up to 100 ms).
    ///
    /// Under a deadline that the caller set, a failure that leaves less time than its attempt took
    /// does not count against the dependency's health. So one impatient caller cannot stop all
    /// retries.
    ///
    /// ```
    /// # use {std::time::Duration, http::Request, tower::Layer, tower_steady::{BoxError, OutcomeExt, Policy, Stop, http::Body}, tower_steady_test::*};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), BoxError> {
    /// let policy = Policy::new("api").deadline(Duration::from_secs(2));
    /// let client = policy.build()?.layer(Mock::new([Fault::Stall(Duration::from_secs(60))]));
    /// let result = client.send(Request::get("/").body(Body::empty())?).await;
    /// assert_eq!(result.report().stop, Some(Stop::Deadline));
    /// # Ok(()) }
    /// ```
    pub fn deadline(self, limit: Duration) -> Self {
        Self { deadline: Some(limit), ..self }
    }

    /// How long the dependency may be silent: before its response's head, and between pieces of
    /// either body. With no deadline it replaces the 30 seconds. Beside one, each attempt has it afresh.
    ///
    /// Beside a deadline, a silent attempt is given up, and retried if that is safe. The limit is
    /// never announced to the dependency.
    ///
    /// reqwest does not show the progress of a body in memory. So with no deadline, one of over
    /// 256 KiB gets 20 s for each 256 KiB before this limit starts.
    ///
    /// ```
    /// # use {std::time::Duration, http::Request, tower::Layer, tower_steady::{BoxError, Policy, http::Body}, tower_steady_test::*};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), BoxError> {
    /// let policy = Policy::new("api").idle_timeout(Duration::from_secs(90));
    /// let client = policy.build()?.layer(Mock::new([Fault::Stall(Duration::from_secs(60))]));
    /// let result = client.send(Request::get("/").body(Body::empty())?).await;
    /// assert!(result.is_ok());
    /// # Ok(()) }
    /// ```
    pub fn idle_timeout(self, limit: Duration) -> Self {
        Self { idle_timeout: Some(limit), ..self }
    }

    /// How long an attempt may take to its response's head before another is asked for. The first
    /// is still waited for, until the deadline.
    ///
    /// An unkeyed write, such as a PUT, only waits: its first copy could arrive after a second
    /// had ended the call, and overwrite a later write.
    ///
    /// An attempt is given up early only if its retry needs its streamed body or its place in the transport,
    /// or if the call has neither a deadline nor an idle limit. The dependency is told this timeout
    /// only if it is the call's only limit.
    ///
    /// ```
    /// # use {std::time::Duration, http::Request, tower::Layer, tower_steady::{BoxError, OutcomeExt, Policy, http::Body}, tower_steady_test::*};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), BoxError> {
    /// let policy = Policy::new("api").attempt_timeout(Duration::from_secs(1));
    /// let client = policy.build()?.layer(Mock::new([Fault::Stall(Duration::from_secs(60))]));
    /// let result = client.send(Request::get("/").body(Body::empty())?).await;
    /// assert_eq!(result.report().attempts, 2);
    /// # Ok(()) }
    /// ```
    pub fn attempt_timeout(mut self, limit: Duration) -> Self {
        self.retry.attempt_timeout = Some(limit);
        self
    }

    /// The most attempts in a call, the first included: 3 unless set.
    ///
    /// ```
    /// # use {http::Request, tower::Layer, tower_steady::{BoxError, OutcomeExt, Policy, http::Body}, tower_steady_test::*};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), BoxError> {
    /// let policy = Policy::new("api").max_attempts(5);
    /// let client = policy.build()?.layer(Mock::new(vec![Fault::Reset; 4]));
    /// let result = client.send(Request::get("/").body(Body::empty())?).await;
    /// assert_eq!(result.report().attempts, 5);
    /// # Ok(()) }
    /// ```
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.retry.max_attempts = attempts;
        self
    }

    /// The waits between attempts.
    ///
    /// A server's hint is a minimum: the wait is the longer of hint and backoff, plus up to a tenth
    /// of the hint. One that does not fit the deadline or the idle limit ends the call at once. A
    /// retry layer with no deadline layer outside it waits at most 60 s for one.
    ///
    /// - The hint is the first of `grpc-retry-pushback-ms`, `retry-after-ms`, `x-amz-retry-after`
    ///   and `Retry-After` (seconds or a date).
    /// - With none of those, it is the reset of a spent rate limit, from the IETF's `RateLimit`,
    ///   `RateLimit-Reset` or `x-ratelimit-reset`, as seconds or an epoch time. A limit is spent if
    ///   it has none remaining, or if a 429 does not say.
    /// - A negative or malformed `grpc-retry-pushback-ms` forbids a retry, as `should-retry: false`
    ///   does. `stripe-should-retry` and `x-should-retry` count as `should-retry`.
    ///
    /// ```
    /// # use {std::time::Duration, http::Request, tower::Layer, tower_steady::{Backoff, BoxError, Policy, http::Body}, tower_steady_test::*};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), BoxError> {
    /// let backoff = Backoff { base: Duration::from_millis(5), ..Backoff::default() };
    /// let policy = Policy::new("api").backoff(backoff);
    /// let server = Mock::new([Fault::Reset]);
    /// let client = policy.build()?.layer(server.clone());
    /// client.send(Request::get("/").body(Body::empty())?).await?;
    /// assert!(server.seen()[1].at - server.seen()[0].at <= Duration::from_millis(5));
    /// # Ok(()) }
    /// ```
    pub fn backoff(mut self, backoff: Backoff) -> Self {
        self.retry.backoff = backoff;
        self
    }

    /// Sends another copy of a slow read.
    ///
    /// ```
    /// # use {std::time::Duration, http::Request, tower::Layer, tower_steady::{BoxError, Hedge, OutcomeExt, Policy, http::Body}, tower_steady_test::*};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), BoxError> {
    /// let policy = Policy::new("api").hedge(Hedge::after(Duration::from_millis(50)));
    /// let client = policy.build()?.layer(Mock::new([Fault::Stall(Duration::from_secs(60))]));
    /// let result = client.send(Request::get("/").body(Body::empty())?).await;
    /// assert_eq!(result.report().attempts, 2);
    /// # Ok(()) }
    /// ```
    pub fn hedge(mut self, hedge: Hedge) -> Self {
        self.retry.hedge = Some(hedge);
        self
    }

    /// A budget with settings of your own, or one that other stacks to this dependency share.
    ///
    /// ```
    /// # use {http::Request, tower::Layer, tower_steady::{BoxError, Budget, OutcomeExt, Policy, Stop, http::Body}, tower_steady_test::*};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), BoxError> {
    /// let policy = Policy::new("api").budget(Budget::builder().ratio(0.0).reserve(0).build()?);
    /// let client = policy.build()?.layer(Mock::new([Fault::status(503)]));
    /// let result = client.send(Request::get("/").body(Body::empty())?).await;
    /// assert_eq!(result.report().stop, Some(Stop::Budget));
    /// # Ok(()) }
    /// ```
    pub fn budget(self, budget: Budget) -> Self {
        Self { budget: Some(budget), ..self }
    }

    /// Paces attempts to the rate that the dependency allows, and pauses them all when it says to
    /// wait. With none declared, nothing is paced or paused.
    ///
    /// ```
    /// # use tower_steady::{Policy, RateLimit};
    /// let search = Policy::new("search").rate_limit(RateLimit::per_second(50)?);
    /// # Ok::<_, tower_steady::ConfigError>(())
    /// ```
    pub fn rate_limit(self, limit: RateLimit) -> Self {
        Self { rate_limit: Some(limit), ..self }
    }

    /// Declares that the dependency applies each key once, and remembers it for `window`. Writes
    /// are then given keys, and are safe to repeat.
    ///
    /// ```
    /// # use {std::time::Duration, http::Request, tower::Layer, tower_steady::{BoxError, Policy, http::Body}, tower_steady_test::*};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), BoxError> {
    /// let policy = Policy::new("api").dedupe_window(Duration::from_secs(24 * 3600));
    /// let server = Mock::new([Fault::DropReply]);
    /// let client = policy.build()?.layer(server.clone());
    /// client.send(Request::post("/").body(Body::empty())?).await?;
    /// let seen = server.seen();
    /// assert_eq!(seen[1].header("idempotency-key"), seen[0].header("idempotency-key"));
    /// # Ok(()) }
    /// ```
    pub fn dedupe_window(self, window: Duration) -> Self {
        Self { dedupe_window: Some(window), ..self }
    }

    /// Makes the jitter repeatable, for tests and simulations.
    ///
    /// ```
    /// # use {http::Request, tower::Layer, tower_steady::{BoxError, Policy, http::Body}, tower_steady_test::*};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), BoxError> {
    /// let wait = async || {
    ///     let server = Mock::new([Fault::Reset]);
    ///     let client = Policy::new("api").seeded(7).build()?.layer(server.clone());
    ///     client.send(Request::get("/").body(Body::empty())?).await?;
    ///     Ok::<_, BoxError>(server.seen()[1].at - server.seen()[0].at)
    /// };
    /// assert_eq!(wait().await?, wait().await?);
    /// # Ok(()) }
    /// ```
    pub fn seeded(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// The retry layer for `adapter`, and the dependency's budget.
    fn retries<P>(&self, adapter: P) -> Result<(RetryLayer<P>, Budget), ConfigError> {
        let retry = RetryLayer::with_policy(adapter, self.retry.clone())?;
        let retry = self.rate_limit.clone().into_iter().fold(retry, RetryLayer::rate_limit);
        let budget = self.budget.clone().unwrap_or_default().or_named(&self.name);
        Ok((self.seed.into_iter().fold(retry, RetryLayer::seeded), budget))
    }

    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        ConfigError::check(!self.name.is_empty(), "name", "must not be empty")?;
        for (setting, value) in [
            ("deadline", self.deadline),
            ("idle_timeout", self.idle_timeout),
            ("dedupe_window", self.dedupe_window),
        ] {
            ConfigError::check(value != Some(Duration::ZERO), setting, "must be above zero")?;
        }
        #[cfg(feature = "http")]
        self.check_routes()?;
        #[cfg(feature = "http")]
        if self.rules.rate_limit_header.is_some() {
            let is_declared = self.rate_limit.is_some();
            ConfigError::check(is_declared, "rate_limit_header", "needs a `rate_limit`")?;
        }
        self.check_within_window(self.deadline)
    }

    /// The dedupe window that was declared, or else the preset's.
    fn window(&self) -> Option<Duration> {
        #[cfg(feature = "http")]
        if let (None, Some(preset)) = (self.dedupe_window, self.rules.preset) {
            return preset.dedupe_window();
        }
        self.dedupe_window
    }

    fn check_within_window(&self, deadline: Option<Duration>) -> Result<(), ConfigError> {
        let (Some(deadline), Some(window)) = (deadline, self.window()) else { return Ok(()) };
        let problem = format_args!("({deadline:?}) is longer than `dedupe_window` ({window:?})");
        // `Duration::MAX` stands for no deadline; the window still stops the retries.
        ConfigError::check(deadline <= window || deadline == Duration::MAX, "deadline", problem)
    }
}
