//! What a policy says of an HTTP or gRPC dependency, and the stack that it builds.

use http::HeaderName;
use tower_steady_core::{ConfigError, Safety};
use tower_steady_deadline::IdleLimit;
use tower_steady_endpoints::Endpoints;
use tower_steady_http::{Classifier, Http, Preset, Route, Stack};

use super::Policy;

impl Policy {
    /// The dependency's replicas. Each attempt goes to one of them, in place of the request's own
    /// scheme, host and port.
    pub fn endpoints(self, endpoints: Endpoints) -> Self {
        Self { endpoints: Some(endpoints), ..self }
    }

    /// Follows what a vendor documents of its API: its failures, its keys and how long it may be
    /// silent. Your own settings and classifiers come first.
    ///
    /// ```
    /// # use tower_steady::{Policy, Preset};
    /// let github = Policy::new("github").preset(Preset::GitHub).build()?;
    /// # Ok::<(), tower::BoxError>(())
    /// ```
    pub fn preset(mut self, preset: Preset) -> Self {
        self.rules.preset = Some(preset);
        self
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

    /// Builds the stack.
    ///
    /// # Errors
    ///
    /// Names a setting that makes no sense, or that contradicts another.
    pub fn build(mut self) -> Result<Stack, ConfigError> {
        self.check()?;
        #[cfg(feature = "service-config")]
        self.apply_service_config()?;
        (self.rules.name, self.rules.dedupes) = (self.name.clone(), self.window().is_some());
        let vendors =
            self.rules.preset.map(|preset| IdleLimit::WithoutDeadline(preset.idle_limit()));
        self.rules.idle = self.idle_timeout.map(IdleLimit::Always).or(vendors);
        let (retry, budget) = self.retries(Http::new(self.rules.clone())?)?;
        Ok(Stack::new(retry, budget, self.deadline, self.window()))
    }

    pub(super) fn check_routes(&self) -> Result<(), ConfigError> {
        self.rules.routes.iter().try_for_each(|route| {
            route.check()?;
            let lacks_window = route.keyed == Some(true) && self.window().is_none();
            ConfigError::check(!lacks_window, "keyed", "needs a `dedupe_window`")?;
            self.check_within_window(route.deadline)
        })
    }
}

#[cfg(test)]
mod tests {
    use http::{Request, Response};
    use tower::{BoxError, Layer, Service, service_fn};
    use tower_steady_http::Body;

    use super::*;

    #[tokio::test]
    async fn a_stack_over_boxed_errors_can_be_used_in_a_spawned_task() {
        let transport = service_fn(async |_| Ok::<_, BoxError>(Response::new(String::new())));
        let mut client = Policy::new("any").build().unwrap().layer(transport);
        let ready = client.ready().await.unwrap().call(Request::new(String::new())).await;
        let spawned = tokio::spawn(async move { client.send(Request::new(Body::empty())).await });

        assert!(ready.is_ok() && spawned.await.unwrap().is_ok());
    }
}
