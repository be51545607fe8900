//! What the engine shows of its work.

use std::{collections::BTreeMap, fmt, sync::OnceLock};

use metrics::{Counter, counter};
use tower_steady_core::layer::ShardedCounter;
use tracing::{Span, field};

use crate::{Answer, RecordId, answer::ANSWERS};

#[derive(Default)]
pub(super) struct Meter {
    totals: [ShardedCounter; ANSWERS.len()],
    /// Registered at first use, so that the recorder may be installed after the engine is made.
    counters: OnceLock<[Counter; ANSWERS.len()]>,
}

impl Meter {
    pub(super) fn count<T>(&self, answer: &Answer<T>) {
        let register =
            |result| counter!("steady_dedupe_total", "dependency" => "self", "result" => result);
        self.totals[answer.index()].add();
        self.counters.get_or_init(|| ANSWERS.map(register))[answer.index()].increment(1);
    }

    pub(super) fn totals(&self) -> BTreeMap<&'static str, u64> {
        ANSWERS.into_iter().zip(self.totals.iter().map(ShardedCounter::sum)).collect()
    }
}

pub(super) fn span(id: &RecordId) -> Span {
    // Hashed only if shown: with tracing's `log` feature, even a disabled span evaluates its fields.
    let operation_id = fmt::from_fn(|f| write!(f, "{}", id.key().operation_id()));
    let span = tracing::info_span!("steady.dedupe", %operation_id, dedupe.result = field::Empty);
    // That feature also makes a disabled span cost something each time that it is entered.
    if span.is_disabled() { Span::none() } else { span }
}
