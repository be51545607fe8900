//! What the engine shows of its work.

use std::{collections::BTreeMap, fmt, sync::OnceLock};

use metrics::{Counter, counter};
use tower_steady_core::layer::Tally;
use tracing::{Span, field};

use crate::RecordId;

const RESULTS: [&str; 9] = [
    "ran",
    "replayed",
    "in-progress",
    "mismatch",
    "expired",
    "unknown",
    "aborted",
    "unavailable",
    "overloaded",
];

#[derive(Default)]
pub(super) struct Meter {
    totals: [Tally; RESULTS.len()],
    /// Registered at first use, so that the recorder may be installed after the engine is made.
    counters: OnceLock<[Counter; RESULTS.len()]>,
}

impl Meter {
    pub(super) fn count(&self, result: &str) {
        let register =
            |result| counter!("steady_dedupe_total", "dependency" => "self", "result" => result);
        if let Some(index) = RESULTS.iter().position(|&known| known == result) {
            self.totals[index].add();
            self.counters.get_or_init(|| RESULTS.map(register))[index].increment(1);
        }
    }

    pub(super) fn totals(&self) -> BTreeMap<&'static str, u64> {
        RESULTS.into_iter().zip(self.totals.iter().map(Tally::sum)).collect()
    }
}

pub(super) fn span(id: &RecordId) -> Span {
    // Hashed only if shown: with tracing's `log` feature, even a disabled span evaluates its fields.
    let operation_id = fmt::from_fn(|f| write!(f, "{}", id.key().operation_id()));
    tracing::info_span!("steady.dedupe", %operation_id, dedupe.result = field::Empty)
}
