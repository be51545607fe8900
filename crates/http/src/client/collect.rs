//! Reading a whole response inside its attempt, so that one cut short can be retried.

use tower_steady_core::Verdict;

use super::{CallOptions, Rules, replay::Saved};
use crate::Buffered;

/// The verdict on a response that broke off.
pub(super) const CUT: Verdict = Verdict::unknown().transient();

/// How much of this call's response to collect.
#[inline]
pub(super) fn limit(rules: &Rules, saved: &Saved) -> Option<usize> {
    let limit = saved.facts.route.and_then(|route| rules.routes[route].collect_up_to);
    let limit = limit.or(rules.collect_up_to)?;
    // The rest of an open request may be waiting on this response.
    let endless = saved.head.extensions.get::<CallOptions>().is_some_and(|call| call.endless);
    (limit > 0 && !endless && saved.body.is_complete()).then_some(limit)
}

/// The verdict on a response whose collection failed or ran out of time.
#[inline]
pub(super) fn shortfall<B>(body: &Buffered<B>) -> Option<Verdict> {
    let limit = body.collection_limit()?;
    match body.end() {
        Some(Err(_)) => Some(CUT),
        None if !body.is_drained() && body.data().len() <= limit => Some(CUT.throttled()),
        _ => None,
    }
}
