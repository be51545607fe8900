//! Translating gRPC's service config into routes and a budget.

mod json;

use std::{collections::BTreeMap, str::FromStr, time::Duration};

use http::Method;
use tower_steady_budget::{Budget, BudgetBuilder};
use tower_steady_core::{ConfigError, Safety};
use tower_steady_http::Route;
use tower_steady_retry::{Backoff, Hedge, Jitter, RetryPolicy};

use self::json::{Attempts, Document, Entry, Name, Seconds, Throttling};
use super::Policy;
use crate::grpc_code::Code;

/// gRPC's ceiling, which also stands for a `maxAttempts` that is left out.
const MOST_ATTEMPTS: u32 = 5;

/// A gRPC service config: its timeouts, retry and hedging policies, and throttling.
///
/// | Field | Becomes |
/// |---|---|
/// | `name` | A route for gRPC calls, and for no plain HTTP request. The most specific entry applies; `{}` covers every method. |
/// | `timeout` | The route's deadline, unless the policy's is sooner. `0s` is none. |
/// | `retryPolicy` | The method is declared repeatable, with these attempts, codes and backoff. With no codes, nothing is declared. |
/// | `maxAttempts` | At most 5, and 5 if it is left out |
/// | `hedgingPolicy` | The method is declared repeatable. It is hedged if the policy also declares it a read or `keyed`. After a non-fatal code, copies under way run on; with none, the next follows a backoff. |
/// | `retryThrottling` | A budget whose ratio is `tokenRatio` and whose reserve is just under half of `maxTokens`, unless the policy has its own |
///
/// Retries always pass through the budget, and no wait exceeds `maxBackoff` unless the server asks
/// for it. Other fields, such as load balancing, are ignored. A bad value, an unknown field in a name
/// or policy, or a method in two entries is an error.
///
/// ```
/// use tower_steady::{Policy, ServiceConfig};
///
/// let config: ServiceConfig = r#"{ "methodConfig": [{
///     "name": [{ "service": "ledger.Ledger", "method": "Get" }],
///     "timeout": "10s",
///     "retryPolicy": { "initialBackoff": "0.5s", "retryableStatusCodes": ["UNAVAILABLE"] }
/// }] }"#.parse()?;
/// let stack = Policy::new("ledger").service_config(config).build()?;
/// # Ok::<(), tower::BoxError>(())
/// ```
#[derive(Clone, Debug)]
pub struct ServiceConfig {
    routes: BTreeMap<String, Route>,
    throttling: Option<Throttling>,
}

/// Why some text is not a [`ServiceConfig`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("bad gRPC service config: {0}")]
pub struct ServiceConfigError(String);

impl FromStr for ServiceConfig {
    type Err = ServiceConfigError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let document: Document = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| {
                let kind = if error.is_data() { "" } else { "not plain JSON, with no comments: " };
                ServiceConfigError(format!("{kind}{error}"))
            })?;
        let mut routes = BTreeMap::new();
        for (index, entry) in document.method_config.into_iter().flatten().enumerate() {
            let fail = |problem| ServiceConfigError(format!("methodConfig[{index}] {problem}"));
            let template = route(&entry).map_err(fail)?;
            for name in entry.name.into_iter().flatten() {
                let path = path(name).map_err(fail)?;
                let route = || at(&path, template.clone());
                let (first, _) = *routes.entry(path.clone()).or_insert_with(|| (index, route()));
                if first != index {
                    return Err(fail(format!("names {path:?}, as methodConfig[{first}] does")));
                }
            }
        }
        let routes = routes.into_iter().map(|(path, (_, route))| (path, route)).collect();
        Ok(Self { routes, throttling: document.retry_throttling })
    }
}

impl ServiceConfig {
    /// The budget that stands for `retryThrottling`.
    pub(crate) fn budget(&self) -> Option<BudgetBuilder> {
        let Throttling { max_tokens, token_ratio } = self.throttling?;
        // gRPC starts full, takes a token for each failure, and retries while over half remain.
        let reserve = ((max_tokens.0 / 2.0).ceil() as u32).saturating_sub(1);
        Some(Budget::builder().ratio(token_ratio.0).reserve(reserve))
    }
}

fn at(path: &str, mut route: Route) -> Route {
    path.clone_into(&mut route.path);
    route
}

fn path(Name { service, method }: Name) -> Result<String, String> {
    match (service.unwrap_or_default().trim(), method.unwrap_or_default().trim()) {
        ("", "") => Ok("/".into()),
        ("", method) => Err(format!("names the method {method:?} but no service")),
        (service, method) if service.contains('/') || method.contains('/') => {
            Err(format!("has a slash in the name {service:?}, {method:?}"))
        }
        (service, method) => Ok(format!("/{service}/{method}")),
    }
}

fn route(entry: &Entry) -> Result<Route, String> {
    let attempts =
        |most: Option<Attempts>| most.map_or(MOST_ATTEMPTS, |most| most.0.min(MOST_ATTEMPTS));
    let codes = |listed: &Option<Vec<Code>>| -> Vec<_> {
        listed.iter().flatten().map(|code| code.0).filter(|&code| code != 0).collect()
    };
    let limit = |time: Option<Seconds>| time.map(|time| time.0).filter(|time| !time.is_zero());
    let (mut route, mut retry) = (Route::default(), RetryPolicy::default());
    route.deadline = limit(entry.timeout);
    route.retryable_codes = Some(match (&entry.retry_policy, &entry.hedging_policy) {
        (Some(_), Some(_)) => return Err("has both a retryPolicy and a hedgingPolicy".into()),
        (Some(policy), None) if !codes(&policy.retryable_status_codes).is_empty() => {
            let cap = policy.max_backoff.map_or(retry.backoff.cap, |cap| cap.0);
            let base = policy.initial_backoff.map_or(retry.backoff.base, |base| base.0).min(cap);
            let multiplier =
                policy.backoff_multiplier.map_or(retry.backoff.multiplier, |by| by.0.max(1.0));
            if base.is_zero() {
                return Err("needs an initialBackoff and a maxBackoff above zero".into());
            }
            retry.backoff = Backoff { base, cap, multiplier, jitter: Jitter::Narrow };
            retry.max_attempts = attempts(policy.max_attempts);
            retry.attempt_timeout = limit(policy.per_attempt_recv_timeout);
            codes(&policy.retryable_status_codes)
        }
        (None, Some(policy)) => {
            let delay = policy.hedging_delay.map_or(Duration::ZERO, |delay| delay.0);
            retry.hedge = Some(Hedge::after(delay).including_repeatable_writes());
            retry.max_attempts = attempts(policy.max_attempts);
            codes(&policy.non_fatal_status_codes)
        }
        // A policy with no codes lists nothing for retry, so it promises nothing.
        _ => return Ok(route),
    });
    (route.safety, route.retry) = (Some(Safety::Repeatable), Some(retry));
    Ok(route)
}

impl Policy {
    /// Follows a service config in gRPC calls. A method that it lists for retry or hedging counts as
    /// [repeatable](Self::safety). Whatever else this policy declares for a method comes
    /// first, the sooner deadline wins, and a [`budget`](Self::budget) replaces `retryThrottling`.
    ///
    /// ```
    /// # use {http::Request, tower::Layer, tower_steady::{BoxError, Policy, http::Body}, tower_steady_test::*};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), BoxError> {
    /// let config = r#"{"methodConfig": [{"name": [{}], "timeout": "1s"}]}"#.parse()?;
    /// let server = Mock::new([]);
    /// let client = Policy::new("ledger").service_config(config).build()?.layer(server.clone());
    /// let rpc = Request::post("/ledger.Ledger/Get").header("content-type", "application/grpc");
    /// client.send(rpc.body(Body::empty())?).await?;
    /// assert!(server.seen()[0].header("grpc-timeout").is_some());
    /// # Ok(()) }
    /// ```
    pub fn service_config(self, config: ServiceConfig) -> Self {
        Self { service_config: Some(config), ..self }
    }

    /// Only one route applies to a request. So each of the policy's routes is merged with the
    /// config's route for its path, and the other way round. The policy's own routes stay as they
    /// are for plain HTTP.
    pub(super) fn apply_service_config(&mut self) -> Result<(), ConfigError> {
        let Some(config) = self.service_config.take() else { return Ok(()) };
        if self.budget.is_none() {
            self.budget = config.budget().map(BudgetBuilder::build).transpose()?;
        }
        let posts = |route: &&Route| route.method.as_ref().is_none_or(|it| it == Method::POST);
        let own = self.rules.routes.iter().filter(posts);
        let from_config = config.routes.values().map(|listed| {
            let declared = closest(own.clone(), &listed.path).cloned().unwrap_or_default();
            (at(&listed.path, declared), listed)
        });
        let declared = own.clone().filter_map(|route| {
            Some((route.clone(), closest(config.routes.values(), &route.path)?))
        });
        let merged = from_config.chain(declared).map(|(mut route, listed)| {
            // If a wider route is declared a write or unkeyed, the config does not overrule that.
            let mut wider = own.clone().filter(|wider| wider.covers(&route.path));
            let caution = wider.find_map(|wider| wider.safety.filter(|&it| it == Safety::Write));
            route.safety = route.safety.or(caution);
            self.merge(route, listed)
        });
        let merged: Vec<_> = merged.collect();
        self.rules.routes.extend(merged);
        Ok(())
    }

    fn merge(&self, mut route: Route, listed: &Route) -> Route {
        route.grpc_only = true;
        route.deadline = route.deadline.or(self.deadline).into_iter().chain(listed.deadline).min();
        route.safety = route.safety.or(listed.safety);
        route.retryable_codes = route.retryable_codes.or_else(|| listed.retryable_codes.clone());
        route.retry = route.retry.or_else(|| {
            let mut retry = listed.retry.clone()?;
            retry.attempt_timeout = retry.attempt_timeout.or(self.retry.attempt_timeout);
            Some(retry)
        });
        route
    }
}

/// The most specific of `routes` that covers `path`.
fn closest<'a>(routes: impl Iterator<Item = &'a Route>, path: &str) -> Option<&'a Route> {
    routes
        .filter(|route| route.covers(path))
        .max_by_key(|route| (route.path.len(), route.method.is_some()))
}
