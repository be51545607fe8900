//! One call's settings, and how layers that are stacked by hand fill them in.

use std::{
    any::{Any, type_name},
    cell::RefCell,
    marker::PhantomData,
    mem,
    sync::Arc,
    time::Duration,
};

use super::{
    budget::{BudgetHandle, Permit},
    time::{Activity, Deadline, Timestamp},
};
use crate::{IdempotencyKey, Outcome, Report, Stop};

/// What the retry layer is told of a call. It has a careful default for each part that is missing.
#[derive(Debug, Default)]
pub struct CallSettings {
    /// From the deadline layer.
    pub timing: Option<Timing>,
    /// From the key layer.
    pub key: Option<AttachedKey>,
    /// From the budget layer, with the first attempt's permit if that has been taken.
    pub budget: Option<(BudgetHandle, Option<Permit>)>,
}

thread_local! {
    /// Generic requests have no extensions, so the settings travel beside them, for one `call`.
    static OFFERED: RefCell<CallSettings> =
        const { RefCell::new(CallSettings { timing: None, key: None, budget: None }) };
}

impl CallSettings {
    /// Takes what the layers outside have offered.
    #[inline]
    pub fn take() -> Self {
        OFFERED.try_with(RefCell::take).unwrap_or_default()
    }

    /// The timing on offer, left in place.
    #[inline]
    pub fn offered_timing() -> Option<Timing> {
        OFFERED.try_with(|offered| offered.borrow().timing.clone()).ok()?
    }
}

/// Fills one field of the [`CallSettings`] for the length of a layer's `call`.
///
/// The first retry layer that this `call` reaches takes the settings. A layer that defers its
/// inner `call`, as `Buffer` does, cuts them off.
#[derive(Debug)]
#[must_use]
pub struct Offer<T, F: Fn(&mut CallSettings) -> &mut Option<T>> {
    field: F,
    outer: Option<T>,
    not_send: PhantomData<*const ()>,
}

impl<T, F: Fn(&mut CallSettings) -> &mut Option<T>> Offer<T, F> {
    /// Puts `value` in `field`, in place of any outer layer's.
    #[inline]
    pub fn new(field: F, value: Option<T>) -> Self {
        Self { outer: replace(&field, value), field, not_send: PhantomData }
    }

    /// Ends the offer, and returns the value if no retry layer took it.
    #[inline]
    pub fn end(self) -> Option<T> {
        replace(&self.field, None)
    }
}

impl<T, F: Fn(&mut CallSettings) -> &mut Option<T>> Drop for Offer<T, F> {
    #[inline]
    fn drop(&mut self) {
        replace(&self.field, self.outer.take());
    }
}

#[inline]
fn replace<T>(field: impl Fn(&mut CallSettings) -> &mut Option<T>, value: Option<T>) -> Option<T> {
    OFFERED.try_with(|offered| mem::replace(field(&mut offered.borrow_mut()), value)).ok()?
}

/// When a call began and must end.
#[derive(Clone, Debug)]
pub struct Timing {
    /// When it was made.
    pub started: Timestamp,
    /// When it must be over.
    pub deadline: Deadline,
    /// Where its request's body reports progress, which moves an idle limit on.
    pub upload: Option<Activity>,
    /// Whether it repeats an earlier call, which may have applied.
    pub is_resend: bool,
}

impl Timing {
    /// Whether the call had no time left when it was made.
    #[inline]
    pub fn is_expired(&self) -> bool {
        self.started >= self.deadline.at
    }

    /// The report of a call with this timing that was stopped before its first attempt.
    pub fn unsent_report(timing: Option<&Self>, stop: Stop) -> Report {
        let is_resend = timing.is_some_and(|timing| timing.is_resend);
        let outcome = if is_resend { Outcome::Unknown { key: None } } else { Outcome::NotSent };
        Report::new(outcome, 0, Some(stop))
    }
}

/// Points to where a request keeps its key.
pub type KeyField<Req> = fn(&mut Req) -> &mut Option<IdempotencyKey>;

/// A key that was put on a request.
#[derive(Debug)]
pub struct AttachedKey {
    /// The key.
    pub key: IdempotencyKey,
    /// How long the dependency remembers it, if it is declared to.
    pub window: Option<Duration>,
    request_type: &'static str,
    field: Option<Arc<Arc<dyn Any + Send + Sync>>>,
}

impl AttachedKey {
    /// A key on a request of type `Req`. `field` holds its [`KeyField`], if that is known.
    #[inline]
    pub fn new<Req>(
        key: IdempotencyKey,
        window: Option<Duration>,
        field: Option<Arc<Arc<dyn Any + Send + Sync>>>,
    ) -> Self {
        Self { key, window, request_type: type_name::<Req>(), field }
    }

    /// Whether it was put on a request of this type, and not on one for some other dependency.
    #[inline]
    pub fn is_for<Req>(&self) -> bool {
        self.request_type == type_name::<Req>()
    }

    /// As [`is_for`](Self::is_for), and whether `request` still holds it, where that can be seen.
    #[inline]
    pub fn is_on<Req: 'static>(&self, request: &mut Req) -> bool {
        let Some(field) = &self.field else { return self.is_for::<Req>() };
        let field = field.downcast_ref::<KeyField<Req>>();
        field.is_some_and(|field| field(request).as_ref() == Some(&self.key))
    }
}
