//! Whole clients made of other projects' real layers, each tuned by hand for these scenarios.

use std::{
    hash::{BuildHasherDefault, DefaultHasher},
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
    time::Duration,
};

use futures_util::{FutureExt, TryFutureExt};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tokio::time::{Instant, Sleep, sleep};
use tower::{
    BoxError, Layer, Service, ServiceBuilder, ServiceExt,
    balance::p2c::Balance,
    buffer::Buffer,
    discover::ServiceList,
    load::{CompleteOnResponse, PendingRequests},
    load_shed::{LoadShed, error::Overloaded},
    retry::Policy,
    service_fn,
    util::{BoxCloneService, rng::HasherRng},
};
use tower_resilience_adaptive::{AdaptiveService, Aimd, ConcurrencyAlgorithm, Gradient2, Vegas};
use tower_resilience_outlier::{OutlierDetectionLayer, OutlierDetector};
use tower_steady_internal::lock;

use super::{Scenario, client::Request, server::Answer};

pub(super) type Boxed = BoxCloneService<Request, Answer, BoxError>;

/// How many ways there are to set up tower-resilience's limiter. A row shows the best of them.
pub(super) const LIMITERS: usize = 5;
const FAILURES_TO_EJECT: usize = 5;
const EJECTION: Duration = Duration::from_secs(5);

/// Three tries, over `Balance` if there are several endpoints. With a `limiter`, tower-resilience
/// adds its outlier detection to those, and its adaptive limit unless `limiter` is [`LIMITERS`].
pub(super) fn client(scenario: &Scenario, limiter: Option<usize>, send: Boxed, seed: u64) -> Boxed {
    let send = send.map_result(|result| match result? {
        Answer::Ok => Ok(Answer::Ok),
        _ => Err(BoxError::from("it answered with a failure")),
    });
    let timeout = scenario.attempt_timeout.unwrap_or(scenario.deadline);
    let send = ServiceBuilder::new().boxed_clone().timeout(timeout).service(send);
    let mut attempt = send;
    if scenario.endpoints > 1 {
        attempt = balanced(scenario.endpoints, limiter.is_some(), &attempt);
    }
    if let Some(limiter) = limiter.filter(|&limiter| limiter < LIMITERS) {
        attempt = limited(limiter, timeout, attempt);
    }
    let jitter = Arc::new(Mutex::new(SmallRng::seed_from_u64(seed)));
    let layers = ServiceBuilder::new().boxed_clone().timeout(scenario.deadline);
    layers.retry(ThreeTries { retries: 0, jitter }).service(attempt)
}

/// Retries any failure but a shed attempt, with this project's default backoff.
#[derive(Clone)]
struct ThreeTries {
    retries: u32,
    jitter: Arc<Mutex<SmallRng>>,
}

impl Policy<Request, Answer, BoxError> for ThreeTries {
    type Future = Sleep;

    fn retry(&mut self, _: &mut Request, result: &mut Result<Answer, BoxError>) -> Option<Sleep> {
        result.as_ref().err().filter(|error| !error.is::<Overloaded>() && self.retries < 2)?;
        self.retries += 1;
        Some(sleep(Duration::from_millis(lock(&self.jitter).random_range(0..50 << self.retries))))
    }

    fn clone_request(&mut self, request: &Request) -> Option<Request> {
        Some(*request)
    }
}

fn balanced(endpoints: u16, ejects: bool, send: &Boxed) -> Boxed {
    let detector = OutlierDetector::new().base_ejection_duration(Duration::from_secs(3_600));
    let detector = detector.max_ejection_percent(67);
    let each = (0..endpoints).map(|endpoint| {
        let send = send.clone().map_request(move |request| Request { endpoint, ..request });
        let (name, detector) = (endpoint.to_string(), detector.clone());
        detector.register(&name, if ejects { FAILURES_TO_EJECT } else { usize::MAX });
        let layer = OutlierDetectionLayer::builder().detector(detector.clone());
        let layer = layer.instance_name(&name).error_on_ejection().build().expect("it is whole");
        let inner = layer.layer(send).map_err(|error| error.into_inner().unwrap_or("out".into()));
        let service = Ejectable { inner, name, detector, ejection: None };
        PendingRequests::new(service, CompleteOnResponse::default())
    });
    let rng = HasherRng::with_hasher(BuildHasherDefault::<DefaultHasher>::default());
    let balance = Balance::from_rng(ServiceList::new(each.collect::<Vec<_>>()), rng);
    Buffer::new(balance, 1_024).boxed_clone()
}

/// Not ready while it is ejected. The detector reads the wall clock, so its ejections are ended here.
struct Ejectable<S> {
    inner: S,
    name: String,
    detector: OutlierDetector,
    ejection: Option<Pin<Box<Sleep>>>,
}

impl<S: Service<Request>> Service<Request> for Ejectable<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        if self.detector.is_ejected(&self.name) {
            ready!(self.ejection.get_or_insert_with(|| Box::pin(sleep(EJECTION))).poll_unpin(cx));
            self.ejection = None;
            self.detector.register(&self.name, FAILURES_TO_EJECT);
        }
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request) -> S::Future {
        self.inner.call(request)
    }
}

/// The limit starts above the healthy traffic's needs. What is over it is shed, or else waits.
fn limited(limiter: usize, timeout: Duration, send: Boxed) -> Boxed {
    macro_rules! wide {
        ($builder:expr, $most:expr) => {{
            let builder = $builder.initial_limit(100).min_limit(20).max_limit($most);
            Box::new(builder.build().expect("the limits are in order"))
        }};
    }
    let aimd = Aimd::builder().latency_threshold(timeout / 2).decrease_factor(0.9);
    let algorithm: Box<dyn ConcurrencyAlgorithm> = match limiter {
        0 | 1 => wide!(aimd, 10_000),
        2 => wide!(aimd, 100),
        3 => wide!(Vegas::builder(), 10_000),
        _ => wide!(Gradient2::builder(), 10_000),
    };
    let algorithm = Arc::new(OnPausedClock { algorithm, latency: Mutex::default() });
    let timed = algorithm.clone();
    let send = send.map_future(move |reply: <Boxed as Service<Request>>::Future| {
        let (timed, sent_at) = (timed.clone(), Instant::now());
        reply.inspect_ok(move |_| *lock(&timed.latency) = sent_at.elapsed())
    });
    let limited = AdaptiveService::new(send, algorithm);
    if limiter > 0 {
        return LoadShed::new(limited).boxed_clone();
    }
    // Waiting inside the call puts the wait under the deadline.
    service_fn(move |request| limited.clone().oneshot(request).err_into()).boxed_clone()
}

/// Gives the real algorithm each reply's simulated latency, in place of the wall clock's.
struct OnPausedClock {
    algorithm: Box<dyn ConcurrencyAlgorithm>,
    latency: Mutex<Duration>,
}

impl ConcurrencyAlgorithm for OnPausedClock {
    fn record_success(&self, _: Duration) {
        self.algorithm.record_success(*lock(&self.latency));
    }

    fn record_success_with_load(&self, _: Duration, in_flight: usize) {
        self.algorithm.record_success_with_load(*lock(&self.latency), in_flight);
    }

    fn record_failure(&self) {
        self.algorithm.record_failure();
    }

    fn record_dropped(&self) {
        self.algorithm.record_dropped();
    }

    fn limit(&self) -> usize {
        self.algorithm.limit()
    }

    fn min_limit(&self) -> usize {
        self.algorithm.min_limit()
    }

    fn max_limit(&self) -> usize {
        self.algorithm.max_limit()
    }
}
