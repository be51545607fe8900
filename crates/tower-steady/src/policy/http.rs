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
    ///
    /// ```
    /// # use {http::Request, tower::Layer, tower_steady::{BoxError, Endpoints, Policy, http::Body}, tower_steady_test::*};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), BoxError> {
    /// let replicas = Endpoints::new(["http://10.0.0.1:7001", "http://10.0.0.2:7001"])?;
    /// let policy = Policy::new("api").endpoints(replicas);
    /// let server = Mock::new([Fault::Reset]);
    /// let client = policy.build()?.layer(server.clone());
    /// client.send(Request::get("/").body(Body::empty())?).await?;
    /// assert_ne!(server.seen()[1].request.uri(), server.seen()[0].request.uri());
    /// # Ok(()) }
    /// ```
    pub fn endpoints(self, endpoints: Endpoints) -> Self {
        Self { endpoints: Some(endpoints), ..self }
    }

    /// Splits the [`rate_limit`](Self::rate_limit) by this request header, such as a tenant's name
    /// or `authorization`. Requests without it share one part. A header that a layer inside the
    /// stack adds is not seen.
    pub fn rate_limit_header(mut self, name: HeaderName) -> Self {
        self.rules.rate_limit_header = Some(name);
        self
    }

    /// Follows what a vendor documents of its API: its failures, its keys and how long it may be
    /// silent. Your own settings and classifiers come first.
    ///
    /// | Preset | Any request is sent again after | Also transient | Final | Idle limit |
    /// |---|---|---|---|--:|
    /// | `stripe` | Any transient failure: writes get keys, for 24 hours | 409, 5xx | A replayed 500 | 80 s |
    /// | `github` | 429; a 403 that is a rate limit. A secondary limit with no hint waits a minute. | 5xx | Any other 403 | 2 min |
    /// | `openai` | 429; a 5xx from a completion, response, embedding or moderation | 409, 5xx | A spent quota | 10 min |
    /// | `anthropic` | 429; a 5xx, such as 529, from `/v1/messages` | 409, 5xx | A spend limit | 10 min |
    /// | `aws` | A 4xx for the rate of requests, such as `ThrottlingException` | 500, `SlowDown`, `LimitExceededException`, `RequestTimeout`, a 200 whose body is an `<Error>` | A service quota | 1 min |
    /// | `google` | Nothing: a rate limit can follow the work | 5xx, `rateLimitExceeded`, `userRateLimitExceeded`, `RESOURCE_EXHAUSTED`, after any `retryDelay` | A daily limit | 1 min |
    /// | `cloudflare` | 521, 523; its own rate limit | 520, 522, 524; its own 500 | 525, 526 | 6 min |
    ///
    /// The idle limit applies only to calls with no deadline. A rate limit that names no time is
    /// waited out for half a second. A generation that is repeated after a 5xx is `Unknown` unless
    /// it then succeeds. A request that you declare `Safety::Write` is never repeated in doubt.
    ///
    /// ```
    /// # use {http::Request, tower::Layer, tower_steady::{BoxError, OutcomeExt, Policy, Preset, http::Body}, tower_steady_test::*};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), BoxError> {
    /// let policy = Policy::new("stripe").preset(Preset::Stripe);
    /// let client = policy.build()?.layer(Mock::new([Fault::DropReply]));
    /// let result = client.send(Request::post("/").body(Body::empty())?).await;
    /// assert_eq!(result.report().attempts, 2);
    /// # Ok(()) }
    /// ```
    pub fn preset(mut self, preset: Preset) -> Self {
        self.rules.preset = Some(preset);
        self
    }

    /// The header that carries the key: `idempotency-key` unless set.
    ///
    /// ```
    /// # use {std::time::Duration, http::Request, tower::Layer, tower_steady::{BoxError, Policy, http::Body}, tower_steady_test::*};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), BoxError> {
    /// let policy = Policy::new("api").dedupe_window(Duration::from_secs(3600));
    /// let policy = policy.key_header("x-request-id".parse()?);
    /// let server = Mock::new([]);
    /// let client = policy.build()?.layer(server.clone());
    /// client.send(Request::post("/").body(Body::empty())?).await?;
    /// assert!(server.seen()[0].header("x-request-id").is_some());
    /// # Ok(()) }
    /// ```
    pub fn key_header(mut self, name: HeaderName) -> Self {
        self.rules.key_header = name;
        self
    }

    /// Sends keys in quotes, as the IETF draft asks. Most servers expect them bare. A key header
    /// that the caller set goes as it was written.
    ///
    /// ```
    /// # use {std::time::Duration, http::Request, tower::Layer, tower_steady::{BoxError, Policy, http::Body}, tower_steady_test::*};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), BoxError> {
    /// let policy = Policy::new("api").dedupe_window(Duration::from_secs(3600)).quote_keys();
    /// let server = Mock::new([]);
    /// let client = policy.build()?.layer(server.clone());
    /// client.send(Request::post("/").body(Body::empty())?).await?;
    /// assert!(server.seen()[0].header("idempotency-key").unwrap().starts_with('"'));
    /// # Ok(()) }
    /// ```
    pub fn quote_keys(mut self) -> Self {
        self.rules.quote_keys = true;
        self
    }

    /// Declares that the dependency is yours. It is told the call's time and each attempt's number, and is
    /// believed when it says that a request was not sent or failed.
    ///
    /// ```
    /// # use {std::time::Duration, http::Request, tower::Layer, tower_steady::{BoxError, Policy, http::Body}, tower_steady_test::*};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), BoxError> {
    /// let policy = Policy::new("api").internal().deadline(Duration::from_secs(2));
    /// let server = Mock::new([]);
    /// let client = policy.build()?.layer(server.clone());
    /// client.send(Request::get("/").body(Body::empty())?).await?;
    /// assert_eq!(server.seen()[0].header("request-timeout-ms"), Some("1950"));
    /// # Ok(()) }
    /// ```
    pub fn internal(mut self) -> Self {
        self.rules.internal = true;
        self
    }

    /// Declares that the dependency honours `If-Match` and `If-None-Match: *`, which makes such
    /// writes safe to repeat.
    ///
    /// ```
    /// # use {http::Request, tower::Layer, tower_steady::{BoxError, OutcomeExt, Policy, http::Body}, tower_steady_test::*};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), BoxError> {
    /// let policy = Policy::new("api").honours_preconditions();
    /// let create = Request::post("/").header("if-none-match", "*");
    /// let client = policy.build()?.layer(Mock::new([Fault::DropReply]));
    /// let result = client.send(create.body(Body::empty())?).await;
    /// assert_eq!(result.report().attempts, 2);
    /// # Ok(()) }
    /// ```
    pub fn honours_preconditions(mut self) -> Self {
        self.rules.honours_preconditions = true;
        self
    }

    /// Declares that the dependency answers 429 and 503 only before doing any work, which makes
    /// any request safe to repeat after them.
    ///
    /// ```
    /// # use {http::Request, tower::Layer, tower_steady::{BoxError, OutcomeExt, Policy, http::Body}, tower_steady_test::*};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), BoxError> {
    /// let policy = Policy::new("api").refuses_before_work();
    /// let client = policy.build()?.layer(Mock::new([Fault::status(503)]));
    /// let result = client.send(Request::post("/").body(Body::empty())?).await;
    /// assert_eq!(result.report().attempts, 2);
    /// # Ok(()) }
    /// ```
    pub fn refuses_before_work(mut self) -> Self {
        self.rules.refuses_before_work = true;
        self
    }

    /// Declares that the dependency, and any proxy in front of it, sends HTTP/2's `REFUSED_STREAM`
    /// only before doing any work, which makes any request safe to repeat after it. HAProxy also
    /// sends it when a backend applies a request and then closes its connection.
    ///
    /// ```
    /// # use {http::Request, tower::Layer, hyper_util::{client::legacy::Client, rt::TokioExecutor}, tower_steady::{BoxError, OutcomeExt, Policy, http::Body}, tower_steady_test::*};
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), BoxError> {
    /// let ok = tower::service_fn(async |_| Ok::<_, BoxError>(http::Response::new(String::new())));
    /// let server = Proxy::to_service(ok, [Fault::Refuse]);
    /// let http2 = Client::builder(TokioExecutor::new()).http2_only(true).build_http();
    /// let client = Policy::new("api").honours_refused_stream().build()?.layer(http2);
    /// let result = client.send(Request::post(server.url("/")).body(Body::empty())?).await;
    /// assert_eq!(result.report().attempts, 2);
    /// # Ok(()) }
    /// ```
    pub fn honours_refused_stream(mut self) -> Self {
        self.rules.honours_refused_stream = true;
        self
    }

    /// How many bytes of streamed request bodies are kept for replay: 1 MiB a request and 64 MiB
    /// in all, unless set. A body past either is sent once, whole.
    ///
    /// ```
    /// # use {http::Request, tower::Layer, futures_util::stream, http_body::Frame, http_body_util::StreamBody, tower_steady::{BoxError, OutcomeExt, Policy, Stop, http::Body}, tower_steady_test::*};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), BoxError> {
    /// let policy = Policy::new("api").replay_limits(4, 1 << 20);
    /// let stream = StreamBody::new(stream::iter([Ok::<_, BoxError>(Frame::data("12345".into()))]));
    /// let client = policy.build()?.layer(Mock::new([Fault::Reset]));
    /// let result = client.send(Request::put("/").body(stream)?).await;
    /// assert_eq!(result.report().stop, Some(Stop::BodyNotReplayable));
    /// # Ok(()) }
    /// ```
    pub fn replay_limits(mut self, per_request: usize, total: usize) -> Self {
        (self.rules.replay_per_request, self.rules.replay_total) = (per_request, total);
        self
    }

    /// Adds a classifier, which is asked after earlier ones and before the built-in rules.
    ///
    /// ```
    /// # use {http::Request, tower::Layer, tower_steady::{BoxError, Classifier, OutcomeExt, Policy, Verdict, http::Body}, tower_steady_test::*};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), BoxError> {
    /// let policy = Policy::new("api").classifier(Classifier::new(|result| {
    ///     (result.ok()?.status == 500).then_some(Verdict::unknown().transient())
    /// }));
    /// let client = policy.build()?.layer(Mock::new([Fault::status(500)]));
    /// let result = client.send(Request::get("/").body(Body::empty())?).await;
    /// assert_eq!(result.report().attempts, 2);
    /// # Ok(()) }
    /// ```
    pub fn classifier(mut self, classifier: Classifier) -> Self {
        self.rules.classifiers.push(classifier);
        self
    }

    /// Adds settings for one path or gRPC method.
    ///
    /// ```
    /// # use {std::time::Duration, http::Request, tower::Layer, tower_steady::{BoxError, Policy, Route, http::Body}, tower_steady_test::*};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), BoxError> {
    /// let mut reports = Route::new("/reports/");
    /// reports.deadline = Some(Duration::from_secs(120));
    /// let policy = Policy::new("api").deadline(Duration::from_secs(2)).route(reports);
    /// let client = policy.build()?.layer(Mock::new([Fault::Stall(Duration::from_secs(60))]));
    /// let result = client.send(Request::get("/reports/7").body(Body::empty())?).await;
    /// assert!(result.is_ok());
    /// # Ok(()) }
    /// ```
    pub fn route(mut self, route: Route) -> Self {
        self.rules.routes.push(route);
        self
    }

    /// Declares what repeating the gRPC method or HTTP path would do. A path that ends in `/`
    /// covers a whole service.
    ///
    /// ```
    /// # use {http::Request, tower::Layer, tower_steady::{BoxError, OutcomeExt, Policy, Safety, http::Body}, tower_steady_test::*};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), BoxError> {
    /// let policy = Policy::new("api").safety("/search", Safety::Read);
    /// let client = policy.build()?.layer(Mock::new([Fault::DropReply]));
    /// let result = client.send(Request::post("/search").body(Body::empty())?).await;
    /// assert_eq!(result.report().attempts, 2);
    /// # Ok(()) }
    /// ```
    pub fn safety(self, path: impl Into<String>, safety: Safety) -> Self {
        self.amend(path.into(), |route| route.safety = Some(safety))
    }

    /// Declares that the gRPC method or HTTP path dedupes by key, within the
    /// [`dedupe_window`](Self::dedupe_window). No other gRPC method is given a key.
    ///
    /// ```
    /// # use {std::time::Duration, http::Request, tower::Layer, tower_steady::{BoxError, Policy, http::Body}, tower_steady_test::*};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), BoxError> {
    /// let policy = Policy::new("ledger").dedupe_window(Duration::from_secs(3600));
    /// let policy = policy.keyed("/ledger.Ledger/Post");
    /// let rpc = Request::post("/ledger.Ledger/Post").header("content-type", "application/grpc");
    /// let server = Mock::new([]);
    /// let client = policy.build()?.layer(server.clone());
    /// client.send(rpc.body(Body::empty())?).await?;
    /// assert!(server.seen()[0].header("idempotency-key").is_some());
    /// # Ok(()) }
    /// ```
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
    ///
    /// - A response is not collected while its request is still streaming.
    /// - A stream's first messages wait for its end or the limit, so mark its [`Route`] `streaming`.
    /// - A gRPC server puts its status in trailers once it has sent any metadata.
    /// - An HTTP write whose last attempt got a 2xx head is `Succeeded`, even if its body is lost.
    ///
    /// ```
    /// # use {http::Request, tower::Layer, hyper_util::{client::legacy::Client, rt::TokioExecutor}, tower_steady::{BoxError, OutcomeExt, Policy, http::Body}, tower_steady_test::*};
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), BoxError> {
    /// let ok = tower::service_fn(async |_| Ok::<_, BoxError>(http::Response::new("whole".to_owned())));
    /// let server = Proxy::to_service(ok, [Fault::CutBody]);
    /// let http = Client::builder(TokioExecutor::new()).build_http();
    /// let client = Policy::new("api").collect_up_to(1 << 20).build()?.layer(http);
    /// let result = client.send(Request::get(server.url("/")).body(Body::empty())?).await;
    /// assert_eq!(result.report().attempts, 2);
    /// # Ok(()) }
    /// ```
    pub fn collect_up_to(mut self, bytes: usize) -> Self {
        self.rules.collect_up_to = Some(bytes);
        self
    }

    /// Builds the stack.
    ///
    /// ```
    /// # use tower_steady::Policy;
    /// let error = Policy::new("api").max_attempts(0).build().unwrap_err();
    /// assert_eq!(error.to_string(), "`max_attempts` must be at least 1");
    /// ```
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
        Ok(Stack::new(retry, self.endpoints.clone(), budget, self.deadline, self.window()))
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
