//! What the outer layers hand to the retry layer: a [`Watch`], a [`Keyed`] and a budget.
//!
//! An offer stands only during the offering layer's `call`, and the first retry layer that this
//! `call` reaches takes it. So one dependency's key or budget cannot reach a client nested inside
//! it, and a layer that defers its inner `call` cuts the offer off instead of misdirecting it.

use std::{
    mem::{self, ManuallyDrop},
    sync::Arc,
    thread::LocalKey,
    time::Duration,
};

use super::{
    Moment, Pool, Pooled, Recycle, RetryBudget,
    slot::{Slot, slot},
};
use crate::IdempotencyKey;

slot!(Option<Watch> = None);
slot!(Option<Pooled<Keyed>> = None);
slot!(Handle = None);
slot!(Standing = Standing(false));

/// A deadline layer's word that it is timing the call. It is offered as a [`Loan`](super::Loan).
#[derive(Clone, Copy, Debug)]
pub struct Watch {
    /// The present, which saves reading the clock again.
    pub now: Moment,
}

impl Watch {
    /// The standing offer, left in place.
    #[inline(always)]
    pub fn peek() -> Option<Self> {
        Option::<Self>::with(|watch| *watch)
    }

    /// Takes the standing offer.
    #[inline(always)]
    pub fn take() -> Option<Self> {
        None.exchange()
    }
}

/// A key layer's word that the request carries a key. It is offered as a [`Loan`](super::Loan).
#[derive(Debug)]
pub struct Keyed {
    /// The key.
    pub key: IdempotencyKey,
    /// How long the dependency remembers it, if it is declared to.
    pub window: Option<Duration>,
}

impl Keyed {
    /// An offer of `key`.
    #[inline(always)]
    pub fn new(key: IdempotencyKey, window: Option<Duration>) -> Pooled<Self> {
        let mut keyed = Pooled::default();
        *keyed = Self { key, window };
        keyed
    }

    /// Takes the standing offer.
    #[inline(always)]
    pub fn take() -> Option<Pooled<Self>> {
        None.exchange()
    }
}

impl Default for Keyed {
    fn default() -> Self {
        Self { key: IdempotencyKey::random(), window: None }
    }
}

thread_local! {
    static SPARE: Pool<Keyed> = const { Pool::new(Vec::new()) };
}

impl Recycle for Keyed {
    const POOL: &'static LocalKey<Pool<Self>> = &SPARE;

    #[inline]
    fn clear(&mut self) {}
}

type Handle = Option<Arc<dyn RetryBudget>>;

/// Whether the budget in the slot has yet to be taken.
#[derive(Debug, Default)]
struct Standing(bool);

/// Offers a budget until it is ended, or dropped by a panic.
///
/// The handle itself moves into the offer and back, since a clone would have every thread write
/// to one count on every call.
#[derive(Debug)]
pub struct BudgetOffer<'a> {
    home: &'a mut Handle,
    outer: Handle,
    outer_standing: Standing,
}

impl<'a> BudgetOffer<'a> {
    /// Offers the budget in `home`.
    #[inline(always)]
    pub fn new(home: &'a mut Handle) -> Self {
        Self { outer: home.take().exchange(), outer_standing: Standing(true).exchange(), home }
    }

    /// Takes the standing offer, if there is one, and shows it to `look`, which must not panic.
    #[inline(always)]
    pub fn take<R>(look: impl FnOnce(&Arc<dyn RetryBudget>) -> R) -> Option<R> {
        Standing(false).exchange().0.then(|| Handle::with(|budget| budget.as_ref().map(look)))?
    }

    /// Ends the offer, and says whether it was taken.
    #[inline(always)]
    pub fn end(self) -> bool {
        ManuallyDrop::new(self).withdraw()
    }

    #[inline(always)]
    fn withdraw(&mut self) -> bool {
        *self.home = self.outer.take().exchange();
        !mem::take(&mut self.outer_standing).exchange().0
    }
}

impl Drop for BudgetOffer<'_> {
    fn drop(&mut self) {
        self.withdraw();
    }
}
