//! The engine's metrics and its span.
//!
//! No handle is cached: an exporter may drop an idle series, and its old handle then counts nothing.

use std::{
    collections::BTreeMap,
    sync::{LazyLock, Mutex, PoisonError, RwLock},
};

use foldhash::{HashMap, HashSet};
use metrics::{Counter, Key, Level, Metadata, counter, gauge, with_recorder};
use tower_steady_core::internal::LostWrite;
use tower_steady_internal::{ShardedCounter, lock};
use tracing::{Span, field};

use crate::{Answer, RecordId, answer::ANSWERS};

pub(super) static PENDING_WRITES: Gauge = Gauge::new("steady_dedupe_pending_writes");
pub(super) static WAITING_FOR_CONNECTION: Gauge =
    Gauge::new("steady_dedupe_waiting_for_connection");

/// Namespaces beyond this many share the label `other`.
pub(super) const MAX_NAMESPACES: usize = 1000;

type SeriesKeys = [Key; ANSWERS.len()];

/// How many intents got each answer.
#[derive(Default)]
pub(super) struct AnswerCounts {
    all: [ShardedCounter; ANSWERS.len()],
    /// The names of each namespace's series, so that counting allocates nothing.
    keys: RwLock<HashMap<String, SeriesKeys>>,
}

impl AnswerCounts {
    pub(super) fn count<T>(&self, namespace: &str, answer: &Answer<T>) {
        self.all[answer.index()].add();
        let known = self.keys.read().unwrap_or_else(PoisonError::into_inner);
        if let Some(keys) = known.get(namespace) {
            return counter(&keys[answer.index()]).increment(1);
        }
        drop(known);
        let mut known = self.keys.write().unwrap_or_else(PoisonError::into_inner);
        let layer = if known.len() < MAX_NAMESPACES { namespace } else { "other" };
        let keys = known.entry(layer.into()).or_insert_with(|| keys(layer));
        register(keys);
        counter(&keys[answer.index()]).increment(1);
    }

    pub(super) fn by_name(&self) -> BTreeMap<&'static str, u64> {
        ANSWERS.into_iter().zip(self.all.iter().map(ShardedCounter::sum)).collect()
    }

    /// Brings back the counters, and the gauges above zero, if the exporter dropped them as idle.
    pub(super) fn refresh(&self) {
        self.keys.read().unwrap_or_else(PoisonError::into_inner).values().for_each(register);
        for gauge in [&PENDING_WRITES, &WAITING_FOR_CONNECTION] {
            if *lock(&gauge.value) > 0 {
                gauge.change(0);
            }
        }
    }
}

fn keys(layer: &str) -> SeriesKeys {
    ANSWERS.map(|result| {
        let labels = [("dependency", "self"), ("layer", layer), ("result", result)];
        Key::from_parts(
            "steady_dedupe_total",
            &labels.map(|(name, value)| (name, value.to_owned())),
        )
    })
}

fn counter(key: &Key) -> Counter {
    static METADATA: Metadata<'_> = Metadata::new(module_path!(), Level::INFO, None);
    with_recorder(|recorder| recorder.register_counter(key, &METADATA))
}

/// Registers every counter at zero, since Prometheus cannot see the first rise of a counter that
/// was absent.
fn register(keys: &SeriesKeys) {
    keys.iter().for_each(|key| counter(key).increment(0));
}

/// A count over all the engines of the process.
pub(super) struct Gauge {
    name: &'static str,
    value: Mutex<i32>,
}

/// Counts as one in its gauge until it is dropped.
pub(super) struct GaugeGuard(&'static Gauge);

impl Gauge {
    const fn new(name: &'static str) -> Self {
        Self { name, value: Mutex::new(0) }
    }

    pub(super) fn add(&'static self) -> GaugeGuard {
        self.change(1);
        GaugeGuard(self)
    }

    fn change(&self, by: i32) {
        let mut value = lock(&self.value);
        *value += by;
        gauge!(self.name, "dependency" => "self").set(*value);
    }
}

impl Drop for GaugeGuard {
    fn drop(&mut self) {
        self.0.change(-1);
    }
}

pub(super) fn span(id: &RecordId) -> Span {
    // With tracing's `log` feature, a disabled span still evaluates its fields, and costs something
    // each time that it is entered.
    if !tracing::span_enabled!(tracing::Level::INFO) {
        return Span::none();
    }
    let operation_id = id.key().operation_id();
    tracing::info_span!("steady.dedupe", %operation_id, dedupe.result = field::Empty)
}

/// Counts an operation that a write with no context has put in doubt, and warns once of each source.
pub(super) fn report_lost_write(write: LostWrite) {
    static EXPLAINED: LazyLock<Mutex<HashSet<LostWrite>>> = LazyLock::new(Mutex::default);
    counter!("steady_dedupe_lost_context_total", "dependency" => "self").increment(1);
    let mut explained = lock(&EXPLAINED);
    if explained.len() < MAX_NAMESPACES && explained.insert(write.clone()) {
        tracing::warn!(
            dependency = write.dependency,
            sent_from = write.sent_from.map(field::display),
            "an operation failed while a write with no context and no key of its own was made, so \
             it is recorded as unknown; start a handler's tasks with `tower_steady::spawn`, give a \
             `Buffer` its `CallOptions::context`, and run background work in \
             `Context::detached().scope(..)`"
        );
    }
}
