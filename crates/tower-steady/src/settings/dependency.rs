use std::{
    collections::{BTreeMap, HashSet},
    path::{Path, PathBuf},
    time::Duration,
};

use bytesize::ByteSize;
use http::{HeaderName, Method};
use serde::{Deserialize, Serialize};
use tower_steady_budget::{Budget, BudgetBuilder};
use tower_steady_core::ConfigError;
use tower_steady_endpoints::Endpoints;
use tower_steady_http::{Route, Rules};
use tower_steady_retry::{RateLimit, RetryPolicy};

use super::{
    SettingsError,
    source::Source,
    values::{
        BackoffTable, BudgetTable, DurationSetting, HedgeTable, OptionalDuration, RateLimitTable,
        ReplayTable, SafetyName, bytes,
    },
};
use crate::{Policy, ServiceConfig, grpc_code::Code};

/// One dependency's settings, in any serde format. Each is optional, and is named for the
/// [`Policy`] method that it calls.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "a table of a dependency's settings")]
pub struct Dependency {
    deadline: Option<OptionalDuration>,
    idle_timeout: Option<OptionalDuration>,
    attempt_timeout: Option<OptionalDuration>,
    max_attempts: Option<u32>,
    backoff: Option<BackoffTable>,
    hedge: Option<HedgeTable>,
    budget: Option<BudgetTable>,
    rate_limit: Option<RateLimitTable>,
    urls: Option<Vec<String>>,
    backup_urls: Option<Vec<String>>,
    preset: Option<String>,
    dedupe_window: Option<DurationSetting>,
    key_header: Option<String>,
    quote_keys: Option<bool>,
    internal: Option<bool>,
    honours_preconditions: Option<bool>,
    refuses_before_work: Option<bool>,
    honours_refused_stream: Option<bool>,
    replay: Option<ReplayTable>,
    collect_up_to: Option<ByteSize>,
    service_config: Option<PathBuf>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    route: BTreeMap<String, Overrides>,
}

/// What a route may set in place of its dependency.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "a table such as `[dependency.NAME.route.\"GET /path\"]`")]
struct Overrides {
    deadline: Option<OptionalDuration>,
    idle_timeout: Option<OptionalDuration>,
    streaming: Option<bool>,
    attempt_timeout: Option<OptionalDuration>,
    max_attempts: Option<u32>,
    backoff: Option<BackoffTable>,
    hedge: Option<HedgeTable>,
    safety: Option<SafetyName>,
    keyed: Option<bool>,
    collect_up_to: Option<ByteSize>,
    retryable_codes: Option<Vec<Code>>,
}

impl Dependency {
    /// The policy for a dependency called `name`, with a new budget. Add to it what no file can
    /// hold, such as a classifier.
    ///
    /// # Errors
    ///
    /// Names a setting that makes no sense, or that contradicts another.
    pub fn policy(&self, name: &str) -> Result<Policy, SettingsError> {
        let (policy, budget) = self.check(name)?;
        Ok(policy.budget(budget.build()?))
    }

    /// Its `urls`, each of which stands for all the addresses of its host.
    pub fn urls(&self) -> Option<&[String]> {
        self.urls.as_deref()
    }

    /// Its `backup_urls`, which are used only while its `urls` are out.
    pub fn backup_urls(&self) -> &[String] {
        self.backup_urls.as_deref().unwrap_or_default()
    }

    /// A new limit with its `rate_limit`, once it has been checked.
    pub(crate) fn rate_limit(&self) -> Option<RateLimit> {
        self.rate_limit.as_ref()?.limit().ok()
    }

    /// Sets its `urls`, for an application that keeps them in a field of its own.
    pub fn set_urls(&mut self, urls: Vec<String>) {
        self.urls = Some(urls);
    }

    /// Takes its paths to start from the folder of `file`.
    pub(super) fn written_in(mut self, file: &Path) -> Self {
        let folder = file.parent().unwrap_or(file);
        self.service_config = self.service_config.map(|path| folder.join(path));
        self
    }

    /// Whether these settings are certainly the same as `earlier`. Settings that name a file never
    /// are, since the file may have changed.
    pub(crate) fn repeats(&self, earlier: &Self) -> bool {
        self == earlier && self.service_config.is_none()
    }

    /// Checks every setting, and gives the policy and its budget apart.
    pub(crate) fn check(&self, name: &str) -> Result<(Policy, BudgetBuilder), SettingsError> {
        self.checked(name).map_err(|error| error.under(&["dependency", name]))
    }

    fn checked(&self, name: &str) -> Result<(Policy, BudgetBuilder), SettingsError> {
        let config = self.service_config.as_deref().map(read_service_config).transpose()?;
        let budget =
            config.as_ref().and_then(ServiceConfig::budget).unwrap_or_else(Budget::builder);
        let budget = self.budget.into_iter().fold(budget, |base, own| own.over(base)).name(name);
        budget.clone().build().map_err(|error| SettingsError::from(error).under(&["budget"]))?;
        Ok((config.into_iter().fold(self.routed_policy(name)?, Policy::service_config), budget))
    }

    fn routed_policy(&self, name: &str) -> Result<Policy, SettingsError> {
        let Self { deadline, attempt_timeout, max_attempts, backoff, hedge, .. } = *self;
        let own = Overrides {
            deadline,
            attempt_timeout,
            max_attempts,
            backoff,
            hedge,
            ..Overrides::default()
        };
        let retry = own.retry(&RetryPolicy::default())?;
        let plain = self.declare(own.policy(name, &retry))?;
        plain.check()?;

        let (mut policy, mut taken) = (plain.clone(), HashSet::new());
        for (pattern, overrides) in &self.route {
            // Each route is checked alone, so that an error can say which one it is about.
            let route = overrides.route(pattern, &retry).and_then(|route| {
                if !taken.insert((route.method.clone(), route.path.clone())) {
                    return Err(SettingsError::new(&[], "this route is written twice"));
                }
                plain.clone().route(route.clone()).check()?;
                Ok(route)
            });
            policy = policy.route(route.map_err(|error| error.under(&["route", pattern]))?);
        }
        Ok(policy)
    }

    /// Adds what is known of the dependency itself.
    fn declare(&self, mut policy: Policy) -> Result<Policy, SettingsError> {
        for (declared, declare) in [
            (self.internal, Policy::internal as fn(_) -> _),
            (self.honours_preconditions, Policy::honours_preconditions),
            (self.refuses_before_work, Policy::refuses_before_work),
            (self.honours_refused_stream, Policy::honours_refused_stream),
            (self.quote_keys, Policy::quote_keys),
        ] {
            if declared == Some(true) {
                policy = declare(policy);
            }
        }
        if let Some(urls) = &self.urls {
            check_schemes("urls", urls)?;
            check_schemes("backup_urls", self.backup_urls())?;
            let endpoints = Endpoints::new(urls)?.resolving();
            endpoints.set_backups(self.backup_urls())?;
            policy = policy.endpoints(endpoints);
        } else {
            ConfigError::check(self.backup_urls.is_none(), "backup_urls", "needs `urls`")?;
        }
        if let Some(table) = &self.rate_limit {
            let limit = table.limit().map_err(|e| SettingsError::from(e).under(&["rate_limit"]))?;
            policy = policy.rate_limit(limit);
            if let Some(name) = &table.header {
                let name = HeaderName::try_from(name.trim());
                let name = name.map_err(|e| SettingsError::new(&["rate_limit", "header"], e))?;
                policy = policy.rate_limit_header(name);
            }
        }
        if let Some(name) = &self.preset {
            policy = policy.preset(name.parse()?);
        }
        policy = self
            .idle_timeout
            .map(OptionalDuration::or_forever)
            .into_iter()
            .fold(policy, Policy::idle_timeout);
        if let Some(DurationSetting(window)) = self.dedupe_window {
            policy = policy.dedupe_window(window);
        }
        if let Some(name) = &self.key_header {
            let name = HeaderName::try_from(name.trim());
            policy = policy.key_header(name.map_err(|e| SettingsError::new(&["key_header"], e))?);
        }
        if let Some(ReplayTable { per_request, total }) = self.replay {
            let defaults = Rules::default();
            policy = policy.replay_limits(
                per_request.map_or(defaults.replay_per_request, bytes),
                total.map_or(defaults.replay_total, bytes),
            );
        }
        Ok(self.collect_up_to.map(bytes).into_iter().fold(policy, Policy::collect_up_to))
    }
}

fn check_schemes(setting: &'static str, urls: &[String]) -> Result<(), ConfigError> {
    let position = urls.iter().position(|url| !is_http_url(url)).map(|index| index + 1);
    let problem = format!("entry {} must start with http:// or https://", position.unwrap_or(0));
    ConfigError::check(position.is_none(), setting, problem)
}

fn is_http_url(text: &str) -> bool {
    let scheme = text.trim().split_once("://").map_or("", |(scheme, _)| scheme);
    scheme.eq_ignore_ascii_case("http") || scheme.eq_ignore_ascii_case("https")
}

fn read_service_config(path: &Path) -> Result<ServiceConfig, SettingsError> {
    let config = Source::load(path).and_then(|source| {
        source.text.parse().map_err(|error: crate::ServiceConfigError| source.error_at(None, error))
    });
    config.map_err(|error| SettingsError::new(&["service_config"], error))
}

impl Overrides {
    fn deadline(&self) -> Option<Duration> {
        self.deadline.map(OptionalDuration::or_forever)
    }

    fn retry(&self, inherited: &RetryPolicy) -> Result<RetryPolicy, ConfigError> {
        let retry = RetryPolicy {
            max_attempts: self.max_attempts.unwrap_or(inherited.max_attempts),
            backoff: self.backoff.map_or(inherited.backoff, |own| own.over(inherited.backoff)),
            attempt_timeout: self.attempt_timeout.map_or(inherited.attempt_timeout, |own| own.0),
            hedge: self.hedge.map_or(Ok(inherited.hedge.clone()), HedgeTable::hedge)?,
        };
        retry.check()?;
        // An attempt timeout that could never fire is an error only if this table sets it. An
        // inherited one may go unused.
        if let (Some(OptionalDuration(Some(timeout))), Some(deadline)) =
            (self.attempt_timeout, self.deadline())
        {
            let problem = format_args!("({timeout:?}) is longer than `deadline` ({deadline:?})");
            let fits = timeout <= deadline || deadline.is_zero();
            ConfigError::check(fits, "attempt_timeout", problem)?;
        }
        let can_hedge = self.hedge.is_none() || retry.hedge.is_none() || retry.max_attempts > 1;
        ConfigError::check(can_hedge, "hedge", "needs `max_attempts` of at least 2")?;
        Ok(retry)
    }

    fn policy(&self, name: &str, retry: &RetryPolicy) -> Policy {
        let policy = Policy::new(name).max_attempts(retry.max_attempts).backoff(retry.backoff);
        let policy = retry.attempt_timeout.into_iter().fold(policy, Policy::attempt_timeout);
        let policy = retry.hedge.clone().into_iter().fold(policy, Policy::hedge);
        self.deadline().into_iter().fold(policy, Policy::deadline)
    }

    /// `pattern` is a path, or a method and a path.
    fn route(&self, pattern: &str, inherited: &RetryPolicy) -> Result<Route, SettingsError> {
        let (method, path) = match pattern.split_whitespace().collect::<Vec<_>>()[..] {
            [method, path] => (Some(Method::try_from(&*method.to_uppercase()).ok()), path),
            [path] => (None, path),
            _ => (None, ""),
        };
        // A wildcard or a query would be taken literally, and silently match nothing.
        if method == Some(None) || !path.starts_with('/') || pattern.contains(['*', '{', '?']) {
            let problem = "a route is \"/path\" or \"METHOD /path\", with no wildcard or query; \
                           end the path in a slash to match all below it";
            return Err(SettingsError::new(&[], problem));
        }
        let mut route = Route::new(path);
        (route.method, route.deadline) = (method.flatten(), self.deadline());
        (route.safety, route.keyed) = (self.safety.map(Into::into), self.keyed);
        route.idle_timeout = self.idle_timeout.map(OptionalDuration::or_forever);
        route.streaming = self.streaming == Some(true);
        route.collect_up_to = self.collect_up_to.map(bytes);
        if let Some(codes) = &self.retryable_codes {
            ConfigError::check(!codes.contains(&Code(0)), "retryable_codes", "must not list OK")?;
            route.retryable_codes = Some(codes.iter().map(|code| code.0).collect());
        }
        // A route that is silent on retries leaves them to a service config.
        let Self { attempt_timeout, max_attempts, backoff, hedge, .. } = *self;
        if (attempt_timeout, max_attempts, backoff, hedge) != (None, None, None, None) {
            route.retry = Some(self.retry(inherited)?);
        }
        Ok(route)
    }
}
