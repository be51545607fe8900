mod retrier;
#[cfg(feature = "service-config")]
mod service_config;

use std::time::Duration;

use http::HeaderName;
use tower_steady_budget::{Budget, BudgetLayer};
use tower_steady_core::{ConfigError, Safety};
use tower_steady_deadline::DeadlineLayer;
use tower_steady_http::{Classifier, Http, Route, Rules, Unpack};
use tower_steady_idempotency::IdempotencyKeyLayer;
use tower_steady_retry::{Backoff, Hedge, RetryLayer, RetryPolicy};

pub use self::retrier::Retrier;
#[cfg(feature = "service-config")]
pub use self::service_config::{ServiceConfig, ServiceConfigError};
use crate::{Stack, stack::Layers};

/// What you know of one HTTP or gRPC dependency. See the [crate's example](crate).
///
/// With nothing declared, a write that may have arrived is never sent again.
#[derive(Clone, Debug)]
#[must_use]
pub struct Policy {
    rules: Rules,
    retry: RetryPolicy,
    deadline: Option<Duration>,
    dedupe_window: Option<Duration>,
    budget: Option<Budget>,
    seed: Option<u64>,
    #[cfg(feature = "service-config")]
    service_config: Option<ServiceConfig>,
}

impl Policy {
    /// The defaults, for the dependency called `name`. The name labels its metrics and goes into
    /// child keys, so keep it the same across releases.
    pub fn new(name: impl Into<String>) -> Self {
        let mut rules = Rules::default();
        rules.name = name.into();
        Self {
            rules,
            retry: RetryPolicy::default(),
            deadline: None,
            dedupe_window: None,
            budget: None,
            seed: None,
            #[cfg(feature = "service-config")]
            service_config: None,
        }
    }

    /// The most that a call may take in all: readiness, attempts, waits and the response's body.
    /// Unless set, a call may be silent for 30 seconds.
    pub fn deadline(self, limit: Duration) -> Self {
        Self { deadline: Some(limit), ..self }
    }

    /// How long an attempt may take to its response's head before another is tried.
    pub fn attempt_timeout(mut self, limit: Duration) -> Self {
        self.retry.attempt_timeout = Some(limit);
        self
    }

    /// The most attempts in a call, the first included: 3 unless set.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.retry.max_attempts = attempts;
        self
    }

    /// The waits between attempts.
    pub fn backoff(mut self, backoff: Backoff) -> Self {
        self.retry.backoff = backoff;
        self
    }

    /// Sends another copy of a slow read.
    pub fn hedge(mut self, hedge: Hedge) -> Self {
        self.retry.hedge = Some(hedge);
        self
    }

    /// A budget with settings of your own, or one that other stacks to this dependency share.
    pub fn budget(self, budget: Budget) -> Self {
        Self { budget: Some(budget), ..self }
    }

    /// Declares that the dependency applies each key once, and remembers it for `window`. Writes
    /// are then given keys, and are safe to repeat.
    pub fn dedupe_window(self, window: Duration) -> Self {
        Self { dedupe_window: Some(window), ..self }
    }

    /// The header that carries the key: `idempotency-key` unless set.
    pub fn key_header(mut self, name: HeaderName) -> Self {
        self.rules.key_header = name;
        self
    }

    /// Sends keys in quotes, as the IETF draft asks. Most servers expect them bare. A key header
    /// that the caller set goes as it was written.
    pub fn quote_keys(mut self) -> Self {
        self.rules.quote_keys = true;
        self
    }

    /// Declares that the dependency is yours. It is told each attempt's time and number, and is
    /// believed when it says that a request was not sent or failed.
    pub fn internal(mut self) -> Self {
        self.rules.internal = true;
        self
    }

    /// Declares that the dependency honours `If-Match` and `If-None-Match: *`, which makes such
    /// writes safe to repeat.
    pub fn honours_preconditions(mut self) -> Self {
        self.rules.honours_preconditions = true;
        self
    }

    /// Declares that the dependency answers 429 and 503 only before doing any work, which makes
    /// any request safe to repeat after them.
    pub fn refuses_before_work(mut self) -> Self {
        self.rules.refuses_before_work = true;
        self
    }

    /// Declares that the dependency, and any proxy in front of it, sends HTTP/2's `REFUSED_STREAM`
    /// only before doing any work, which makes any request safe to repeat after it. HAProxy also
    /// sends it when a backend applies a request and then closes its connection.
    pub fn honours_refused_stream(mut self) -> Self {
        self.rules.honours_refused_stream = true;
        self
    }

    /// How many bytes of streamed request bodies are kept for replay: 1 MiB a request and 64 MiB
    /// in all, unless set. A body past either is sent once, whole.
    pub fn replay_limits(mut self, per_request: usize, total: usize) -> Self {
        (self.rules.replay_per_request, self.rules.replay_total) = (per_request, total);
        self
    }

    /// Adds a classifier, which is asked after earlier ones and before the built-in rules.
    pub fn classifier(mut self, classifier: Classifier) -> Self {
        self.rules.classifiers.push(classifier);
        self
    }

    /// Adds settings for one path or gRPC method.
    pub fn route(mut self, route: Route) -> Self {
        self.rules.routes.push(route);
        self
    }

    /// Declares what repeating the gRPC method or HTTP path would do. A path that ends in `/`
    /// covers a whole service.
    pub fn safety(self, path: impl Into<String>, safety: Safety) -> Self {
        self.amend(path.into(), |route| route.safety = Some(safety))
    }

    /// Declares that the gRPC method or HTTP path dedupes by key, within the
    /// [`dedupe_window`](Self::dedupe_window). No other gRPC method is given a key.
    pub fn keyed(self, path: impl Into<String>) -> Self {
        self.amend(path.into(), |route| route.keyed = Some(true))
    }

    fn amend(mut self, path: String, change: impl FnOnce(&mut Route)) -> Self {
        let routes = &mut self.rules.routes;
        let known = routes.iter().rposition(|route| route.path == path && route.method.is_none());
        let index = known.unwrap_or_else(|| {
            routes.push(Route::new(path));
            routes.len() - 1
        });
        change(&mut routes[index]);
        self
    }

    /// Reads each response of up to `bytes` inside its attempt, so that one that is cut short, or
    /// whose gRPC status comes in trailers, is retried too. A longer one is handed over as it
    /// comes. The attempt timeout then covers the body.
    pub fn collect_up_to(mut self, bytes: usize) -> Self {
        self.rules.collect_up_to = Some(bytes);
        self
    }

    /// Makes the jitter repeatable, for tests and simulations.
    pub fn seeded(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Builds the stack.
    ///
    /// # Errors
    ///
    /// Names a setting that makes no sense, or that contradicts another.
    pub fn build(mut self) -> Result<Stack, ConfigError> {
        self.check()?;
        #[cfg(feature = "service-config")]
        self.apply_service_config()?;
        self.rules.dedupes = self.dedupe_window.is_some();
        let layers = self.layers(Unpack, Unpack, Http::new(self.rules.clone())?)?;
        Ok(Stack { layers, by_host: false })
    }

    /// The four layers, with these adapters.
    fn layers<C, K, P>(
        &self,
        cover: C,
        stamp: K,
        protocol: P,
    ) -> Result<Layers<C, K, P>, ConfigError> {
        let deadline = self.deadline.map_or_else(DeadlineLayer::default, DeadlineLayer::new);
        let key = IdempotencyKeyLayer::new(stamp);
        let retry = RetryLayer::with_policy(protocol, self.retry.clone())?;
        Ok((
            deadline.covering(cover),
            self.dedupe_window.into_iter().fold(key, IdempotencyKeyLayer::dedupe_window),
            BudgetLayer::new(self.budget.clone().unwrap_or_default().or_named(&self.rules.name)),
            self.seed.into_iter().fold(retry, RetryLayer::seeded),
        ))
    }

    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        ConfigError::check(!self.rules.name.is_empty(), "name", "must not be empty")?;
        for (setting, value) in [("deadline", self.deadline), ("dedupe_window", self.dedupe_window)]
        {
            ConfigError::check(value != Some(Duration::ZERO), setting, "must be above zero")?;
        }
        let routes = &self.rules.routes;
        let Some(window) = self.dedupe_window else {
            let keyed = routes.iter().any(|route| route.keyed == Some(true));
            return ConfigError::check(!keyed, "keyed", "needs a `dedupe_window`");
        };
        // `Duration::MAX` stands for no deadline; the window still stops the retries.
        let deadlines = routes.iter().map(|route| route.deadline).chain([self.deadline]).flatten();
        let longest =
            deadlines.filter(|&deadline| deadline != Duration::MAX).max().unwrap_or_default();
        let problem = format_args!("({longest:?}) is longer than `dedupe_window` ({window:?})");
        ConfigError::check(longest <= window, "deadline", problem)
    }
}
