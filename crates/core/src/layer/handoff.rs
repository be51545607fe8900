//! What the outer layers hand to the retry layer.
//!
//! An offer stands only during the offering layer's `call`, and the first retry layer that this
//! `call` reaches takes it. So one dependency's key or budget cannot reach a client nested inside
//! it, and a layer that defers its inner `call` cuts the offer off instead of misdirecting it.

use std::time::Duration;

use super::{
    Moment, RetryBudget, Shared,
    slot::{Slot, peek, slot},
};
use crate::IdempotencyKey;

slot!(Option<Watch> = None);
slot!(Option<Keyed> = None);
slot!(Option<Shared<dyn RetryBudget>> = None);

/// A deadline layer's word that it is timing the call.
#[derive(Clone, Copy, Debug)]
pub struct Watch {
    /// The present, which saves reading the clock again.
    pub now: Moment,
    /// Whether the deadline is the dependency's own, and not a caller's shorter one.
    pub own_deadline: bool,
}

/// A key layer's word that the request carries a key.
#[derive(Debug)]
pub struct Keyed {
    /// The key.
    pub key: IdempotencyKey,
    /// How long the dependency remembers it, if it is declared to.
    pub window: Option<Duration>,
}

/// Offers `watch` while `call` runs.
#[inline(always)]
pub fn offer_watch<R>(watch: Watch, call: impl FnOnce() -> R) -> R {
    Some(watch).lend(call)
}

/// Offers `keyed`, and hides any outer offer, while `call` runs.
#[inline(always)]
pub fn offer_key<R>(mut keyed: Option<Keyed>, call: impl FnOnce() -> R) -> R {
    keyed.lend(call)
}

/// Offers `budget` while `call` runs. It is `None` afterwards if a retry layer took it.
#[inline(always)]
pub fn offer_budget<R>(
    budget: &mut Option<Shared<dyn RetryBudget>>,
    call: impl FnOnce() -> R,
) -> R {
    budget.lend(call)
}

/// The standing watch, left in place.
#[inline(always)]
pub fn watch() -> Option<Watch> {
    peek()
}

/// Every standing offer.
#[derive(Debug)]
pub struct Offers {
    /// From a deadline layer.
    pub watch: Option<Watch>,
    /// From a key layer.
    pub keyed: Option<Keyed>,
    /// From a budget layer.
    pub budget: Option<Shared<dyn RetryBudget>>,
}

/// Takes every standing offer.
#[inline(always)]
pub fn take() -> Offers {
    Offers { watch: None.exchange(), keyed: None.exchange(), budget: None.exchange() }
}
