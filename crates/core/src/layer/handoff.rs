//! What the outer layers hand to the retry layer.
//!
//! An offer is a [`Loan`](super::Loan) of an optional [`Watch`], [`Keyed`] or budget. It stands only during the offering layer's `call`, and the first retry layer that this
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
