//! The engine's metrics and its span.
//!
//! No handle is cached: an exporter may drop an idle series, and its old handle then counts nothing.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{LazyLock, Mutex},
};

use metrics::{Counter, Key, Level, Metadata, gauge, with_recorder};
use tower_steady_core::layer::{ShardedCounter, lock};
use tracing::{Span, field};

use crate::{Answer, RecordId, answer::ANSWERS};

pub(super) static PENDING_WRITES: Gauge = Gauge::new("steady_dedupe_pending_writes");
pub(super) static WAITING_FOR_CONNECTION: Gauge =
    Gauge::new("steady_dedupe_waiting_for_connection");

/// How many intents got each answer.
#[derive(Default)]
pub(super) struct Totals([ShardedCounter; ANSWERS.len()]);

impl Totals {
    pub(super) fn count<T>(&self, answer: &Answer<T>) {
        self.0[answer.index()].add();
        counter(answer.index()).increment(1);
    }

    pub(super) fn by_name(&self) -> BTreeMap<&'static str, u64> {
        ANSWERS.into_iter().zip(self.0.iter().map(ShardedCounter::sum)).collect()
    }
}

fn counter(answer: usize) -> Counter {
    static METADATA: Metadata<'_> = Metadata::new(module_path!(), Level::INFO, None);
    static KEYS: LazyLock<[Key; ANSWERS.len()]> = LazyLock::new(|| {
        ANSWERS.map(|result| {
            Key::from_parts("steady_dedupe_total", &[("dependency", "self"), ("result", result)])
        })
    });
    with_recorder(|recorder| recorder.register_counter(&KEYS[answer], &METADATA))
}

/// Makes every counter exist, so that an alert sees its first rise. Also keeps a gauge from being
/// dropped as idle while it stands above zero.
pub(super) fn register() {
    (0..ANSWERS.len()).for_each(|answer| counter(answer).increment(0));
    for gauge in [&PENDING_WRITES, &WAITING_FOR_CONNECTION] {
        if *lock(&gauge.value) > 0 {
            gauge.change(0);
        }
    }
}

/// A count over all the engines of the process.
pub(super) struct Gauge {
    name: &'static str,
    value: Mutex<i32>,
}

/// Counts as one in its gauge until it is dropped.
pub(super) struct Counted(&'static Gauge);

impl Gauge {
    const fn new(name: &'static str) -> Self {
        Self { name, value: Mutex::new(0) }
    }

    pub(super) fn add(&'static self) -> Counted {
        self.change(1);
        Counted(self)
    }

    fn change(&self, by: i32) {
        let mut value = lock(&self.value);
        *value += by;
        gauge!(self.name, "dependency" => "self").set(*value);
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.change(-1);
    }
}

pub(super) fn span(id: &RecordId) -> Span {
    // Hashed only if shown: with tracing's `log` feature, even a disabled span evaluates its fields.
    let operation_id = fmt::from_fn(|f| write!(f, "{}", id.key().operation_id()));
    let span = tracing::info_span!("steady.dedupe", %operation_id, dedupe.result = field::Empty);
    // That feature also makes a disabled span cost something each time that it is entered.
    if span.is_disabled() { Span::none() } else { span }
}
