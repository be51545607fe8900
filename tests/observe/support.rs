//! A real Prometheus recorder, a real OpenTelemetry exporter, and a scripted dependency.

use std::{
    collections::{BTreeMap, VecDeque},
    future::pending,
    io,
    sync::{Arc, LazyLock, Mutex},
    time::Duration,
};

use http::{Request, Response};
use http_body_util::BodyExt;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider, SpanData};
use tower::{service_fn, util::BoxCloneSyncService};
use tower_steady::{Backoff, Error, Policy, http::Body};
use tower_steady_test::Fault;
pub(crate) use tower_steady_tests::ms;
use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt::format::FmtSpan, prelude::*};

/// A dependency that dedupes, with waits short enough for a real clock.
pub(crate) fn keyed_policy(name: &str) -> Policy {
    let backoff = Backoff { base: ms(1), ..Backoff::default() };
    Policy::new(name).internal().dedupe_window(Duration::from_secs(3600)).backoff(backoff)
}

pub(crate) const HANG: Fault = Fault::Stall(Duration::MAX);

pub(crate) type Transport = BoxCloneSyncService<Request<Body>, Response<String>, Error>;

/// Reads each request, and then answers by the script, hangs, or at its end answers 200.
pub(crate) fn scripted(script: impl IntoIterator<Item = Fault>) -> Transport {
    let script = Arc::new(Mutex::new(VecDeque::from_iter(script)));
    Transport::new(service_fn(move |request: Request<Body>| {
        let step = script.lock().unwrap().pop_front();
        async {
            request.into_body().collect().await.map_err(Error::new)?;
            match step {
                None => Ok(Response::default()),
                Some(Fault::Answer(reply)) => Ok(Response::from(reply).map(|_| String::new())),
                Some(_) => pending().await,
            }
        }
    }))
}

pub(crate) fn recorder() -> PrometheusRecorder {
    PrometheusBuilder::new().build_recorder()
}

/// Each counter and gauge of a scrape, with its labels.
pub(crate) fn scrape(recorder: &PrometheusRecorder) -> BTreeMap<String, u64> {
    let page = recorder.handle().render();
    let samples = page.lines().filter(|line| !line.starts_with('#'));
    let samples = samples.filter_map(|line| line.rsplit_once(' '));
    let samples = samples.filter(|(series, _)| !series.contains("_duration_"));
    samples.map(|(series, value)| (series.to_owned(), value.parse().unwrap())).collect()
}

/// All that our crates trace in this process, at every level.
pub(crate) struct Tracing {
    spans: InMemorySpanExporter,
    log: Lines,
}

#[derive(Clone, Default)]
struct Lines(Arc<Mutex<String>>);

impl io::Write for Lines {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().push_str(&String::from_utf8_lossy(line));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Tracing {
    /// A subscriber for one thread would race with other tests over tracing's cache.
    pub(crate) fn start() -> &'static Self {
        static TRACING: LazyLock<Tracing> = LazyLock::new(|| {
            let spans = InMemorySpanExporter::default();
            let log = Lines::default();
            let writer = log.clone();
            let provider = SdkTracerProvider::builder().with_simple_exporter(spans.clone()).build();
            let lines = tracing_subscriber::fmt::layer()
                .with_ansi(false)
                .with_span_events(FmtSpan::NEW | FmtSpan::CLOSE)
                .with_writer(move || writer.clone());
            tracing_subscriber::registry()
                .with(tracing_opentelemetry::layer().with_tracer(provider.tracer("tests")))
                .with(lines)
                .with(Targets::new().with_target("tower_steady", Level::TRACE))
                .init();
            Tracing { spans, log }
        });
        &TRACING
    }

    /// The spans that have ended, in the order of their start.
    pub(crate) fn spans(&self) -> Vec<SpanData> {
        let mut spans = self.spans.get_finished_spans().unwrap();
        spans.sort_by_key(|span| span.start_time);
        spans
    }

    pub(crate) fn log(&self) -> String {
        self.log.0.lock().unwrap().clone()
    }
}
