//! The gateway's own metrics, and their exporter.
//!
//! Every counter that an alert reads starts at zero, since Prometheus cannot see the first rise of
//! one that does not.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use http::{Response, StatusCode};
use metrics::{Counter, counter, describe_counter, describe_gauge, gauge};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::time::sleep;
use tower_steady::{BoxError, Proxied, Stop};
use tower_steady_wire::{
    Problem,
    headers::{self, IDEMPOTENT_REPLAYED},
};

const RESPONSES: &str = "steady_gateway_responses_total";
const REFUSALS: &str = "steady_gateway_refusals_total";
const REPLICA_ATTEMPTS: &str = "steady_gateway_replica_attempts_total";
const RELOADS: &str = "steady_gateway_reloads_total";
const LAST_RELOAD_FAILED: &str = "steady_gateway_last_reload_failed";

/// In seconds, as OpenTelemetry's conventions give them for HTTP.
const BUCKETS: [f64; 14] =
    [0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0];

#[derive(Clone)]
pub(crate) struct Exporter(PrometheusHandle);

impl Exporter {
    pub(crate) fn install() -> Result<Self, BoxError> {
        let handle = PrometheusBuilder::new().set_buckets(&BUCKETS)?.install_recorder()?;
        // A histogram's samples would otherwise pile up until the next scrape.
        let kept = handle.clone();
        tokio::spawn(async move {
            loop {
                sleep(Duration::from_secs(1)).await;
                kept.run_upkeep();
            }
        });
        describe_counter!(RESPONSES, "Responses to callers, by status.");
        describe_counter!(
            REFUSALS,
            "Requests that the gateway answered with a problem of its own."
        );
        describe_counter!(
            REPLICA_ATTEMPTS,
            "Attempts at each address, by the class of their status."
        );
        describe_counter!(RELOADS, "Reloads of the file, by result.");
        describe_gauge!(
            LAST_RELOAD_FAILED,
            "1 while the settings in use are not those in the file."
        );
        for result in ["succeeded", "failed"] {
            counter!(RELOADS, "result" => result).increment(0);
        }
        gauge!(LAST_RELOAD_FAILED).set(0);
        Ok(Self(handle))
    }

    /// The library labels a dedupe layer's series `self`. Here each layer is a dependency's.
    pub(crate) fn render(&self, dependencies: &[String]) -> String {
        dependencies.iter().fold(self.0.render(), |page, name| {
            let labels = |dependency| format!("dependency=\"{dependency}\",layer=\"{name}\"");
            page.replace(&labels("self"), &labels(name))
        })
    }
}

pub(crate) fn count_reload(succeeded: bool) {
    counter!(RELOADS, "result" => if succeeded { "succeeded" } else { "failed" }).increment(1);
    gauge!(LAST_RELOAD_FAILED).set(u8::from(!succeeded));
}

/// What one dependency's callers are answered.
pub(crate) struct RouteMetrics {
    dependency: Arc<str>,
    /// By status, from 100 to 599.
    responses: Box<[OnceLock<Counter>]>,
}

impl RouteMetrics {
    pub(crate) fn new(dependency: &str, is_deduped: bool) -> Self {
        let responses = (100..600).map(|_| OnceLock::new()).collect();
        let metrics = Self { dependency: dependency.into(), responses };
        for status in [200, 500, 502, 503, 504] {
            metrics.responses(status).increment(0);
        }
        metrics.refusals(Problem::Overloaded).increment(0);
        metrics.start_library_series(is_deduped);
        metrics
    }

    /// The library makes these at a dependency's first call, which may be the one that fails.
    fn start_library_series(&self, is_deduped: bool) {
        let start = |name: &'static str, label: &'static str, value: &'static str| {
            counter!(name, "dependency" => self.dependency.clone(), label => value).increment(0);
        };
        for outcome in ["succeeded", "not-sent", "failed", "unknown"] {
            start("steady_calls_total", "outcome", outcome);
        }
        Stop::ALL.iter().for_each(|stop| start("steady_stops_total", "reason", stop.as_str()));
        for name in
            ["steady_attempts_total", "steady_retries_total", "steady_retry_successes_total"]
        {
            counter!(name, "dependency" => self.dependency.clone()).increment(0);
        }
        let results =
            ["ran", "replayed", "in-progress", "mismatch", "unknown", "unavailable", "overloaded"];
        for result in results.into_iter().filter(|_| is_deduped) {
            let layer = self.dependency.clone();
            counter!("steady_dedupe_total", "dependency" => "self", "layer" => layer, "result" => result).increment(0);
        }
    }

    pub(crate) fn count<B>(&self, response: &Response<B>) {
        self.responses(response.status().as_u16().clamp(100, 599)).increment(1);
        if let Some(problem) = Problem::of(response.headers())
            && response.extensions().get::<Proxied>().is_none()
            && !headers::has(response.headers(), &IDEMPOTENT_REPLAYED)
        {
            self.refusals(problem).increment(1);
        }
    }

    fn responses(&self, status: u16) -> &Counter {
        self.responses[usize::from(status) - 100]
            .get_or_init(|| counter!(RESPONSES, "dependency" => self.dependency.clone(), "status" => status.to_string()))
    }

    fn refusals(&self, problem: Problem) -> Counter {
        counter!(REFUSALS, "dependency" => self.dependency.clone(), "problem" => problem.name())
    }
}

/// What one address of a dependency answers: nothing, or a status from 1xx to 5xx.
pub(crate) struct ReplicaMetrics([Counter; 6]);

impl ReplicaMetrics {
    pub(crate) fn new(dependency: &str, replica: &str) -> Self {
        Self(["none", "1xx", "2xx", "3xx", "4xx", "5xx"].map(|status| {
            let (dependency, replica) = (dependency.to_owned(), replica.to_owned());
            counter!(REPLICA_ATTEMPTS, "dependency" => dependency, "replica" => replica, "status" => status)
        }))
    }

    /// Counts an attempt when the guard is dropped, so that one that timed out is counted too.
    pub(crate) fn attempt(&self) -> AttemptCounter<'_> {
        AttemptCounter { metrics: self, status: None }
    }
}

pub(crate) struct AttemptCounter<'a> {
    metrics: &'a ReplicaMetrics,
    status: Option<StatusCode>,
}

impl AttemptCounter<'_> {
    pub(crate) fn answered(mut self, status: StatusCode) {
        self.status = Some(status);
    }
}

impl Drop for AttemptCounter<'_> {
    fn drop(&mut self) {
        let class = self.status.map_or(0, |status| usize::from(status.as_u16() / 100));
        self.metrics.0[class.min(5)].increment(1);
    }
}
