//! Reading a whole response inside its attempt, so that one cut short can be retried.

use tower_steady_core::Verdict;

use crate::body::Buffered;

/// The verdict on a response that broke off.
pub(super) const CUT: Verdict = Verdict::unknown().transient();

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
