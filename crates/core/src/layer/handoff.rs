//! What the outer layers hand to the retry layer.
//!
//! An offer stands only during the offering layer's `call`, and the first retry layer that this
//! `call` reaches takes it. So one dependency's key or budget cannot reach a client nested inside
//! it, and a layer that defers its inner `call` cuts the offer off instead of misdirecting it.

use std::{cell::Cell, thread::LocalKey, time::Duration};

use super::{Moment, Pool, Pooled, Recycle, RetryBudget, Shared, lend};
use crate::IdempotencyKey;

thread_local! {
    static WATCH: Cell<Option<Watch>> = const { Cell::new(None) };
    static KEY: Cell<Option<Pooled<Keyed>>> = const { Cell::new(None) };
    static SPARE_KEYS: Pool<Keyed> = const { Pool::new(Vec::new()) };
    static BUDGET: Cell<Option<Shared<dyn RetryBudget>>> = const { Cell::new(None) };
}

/// A deadline layer's word that it is timing the call.
#[derive(Clone, Copy, Debug)]
pub struct Watch {
    /// The present, which saves reading the clock again.
    pub now: Moment,
    /// Whether the deadline is the dependency's own, and not a caller's shorter one.
    pub own_deadline: bool,
}

/// A key layer's word that the request carries a key.
#[derive(Debug, Default)]
pub struct Keyed {
    /// The key.
    pub key: Option<IdempotencyKey>,
    /// How long the dependency remembers it, if it is declared to.
    pub window: Option<Duration>,
}

impl Recycle for Keyed {
    const POOL: &'static LocalKey<Pool<Self>> = &SPARE_KEYS;

    #[inline]
    fn clear(&mut self) {
        self.key = None;
    }
}

/// Offers `watch` while `call` runs.
#[inline(always)]
pub fn offer_watch<R>(watch: Watch, call: impl FnOnce() -> R) -> R {
    lend(&WATCH, &mut Some(watch), call)
}

/// Offers `keyed`, and hides any outer offer, while `call` runs.
#[inline(always)]
pub fn offer_key<R>(mut keyed: Option<Pooled<Keyed>>, call: impl FnOnce() -> R) -> R {
    lend(&KEY, &mut keyed, call)
}

/// Offers `budget` while `call` runs. It is `None` afterwards if a retry layer took it.
#[inline(always)]
pub fn offer_budget<R>(
    budget: &mut Option<Shared<dyn RetryBudget>>,
    call: impl FnOnce() -> R,
) -> R {
    lend(&BUDGET, budget, call)
}

/// The standing watch, left in place.
#[inline(always)]
pub fn watch() -> Option<Watch> {
    WATCH.get()
}

/// Every standing offer.
#[derive(Debug)]
pub struct Offers {
    /// From a deadline layer.
    pub watch: Option<Watch>,
    /// From a key layer.
    pub keyed: Option<Pooled<Keyed>>,
    /// From a budget layer.
    pub budget: Option<Shared<dyn RetryBudget>>,
}

/// Takes every standing offer.
#[inline(always)]
pub fn take() -> Offers {
    Offers { watch: WATCH.take(), keyed: KEY.take(), budget: BUDGET.take() }
}
