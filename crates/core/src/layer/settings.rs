//! One call's settings, and how layers that are stacked by hand fill them in.

use std::{
    any::{Any, type_name},
    cell::RefCell,
    marker::PhantomData,
    mem, ptr,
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
    /// Whether the call is polled as soon as it is made, so that its deadline cannot pass between.
    pub is_awaited: bool,
}

/// What the layers stacked by hand tell each other, for the length of one `call`.
struct Offered {
    settings: CallSettings,
    /// The name of the type of future that is known to end the call at its deadline.
    enforcer: Option<&'static str>,
}

thread_local! {
    /// Generic requests have no extensions, so the settings travel beside them.
    static OFFERED: RefCell<Offered> = const {
        let settings = CallSettings { timing: None, key: None, budget: None, is_awaited: false };
        RefCell::new(Offered { settings, enforcer: None })
    };
}

#[inline]
fn offered<R>(with: impl FnOnce(&mut Offered) -> R) -> R {
    OFFERED.try_with(|offered| with(&mut offered.borrow_mut())).expect("the thread is not ending")
}

impl CallSettings {
    /// Shows `take` what the layers outside have offered, for it to take what it uses. It must
    /// not call a service.
    #[inline]
    pub fn with_offered<R>(take: impl FnOnce(&mut Self) -> R) -> R {
        offered(|offered| take(&mut offered.settings))
    }

    /// The timing on offer, left in place.
    #[inline]
    pub fn offered_timing() -> Option<Timing> {
        Self::with_offered(|offered| offered.timing.clone())
    }

    /// Says whether the future of type `F`, which this `call` returns, enforces the timing that
    /// was on offer. A deadline layer that gets that very type needs no timer of its own.
    #[inline]
    pub fn set_enforcer<F>(enforces: bool) {
        offered(|offered| offered.enforcer = enforces.then_some(type_name::<F>()));
    }

    /// Whether the `call` that has just returned an `F` said that it enforces the timing. That
    /// word is then forgotten.
    #[inline]
    pub fn take_enforcer<F>() -> bool {
        offered(|offered| offered.enforcer.take()).is_some_and(is_name_of::<F>)
    }
}

/// Futures and requests need not be `'static`, so they have no `TypeId`.
#[inline]
fn is_name_of<T>(name: &'static str) -> bool {
    ptr::eq(name, type_name::<T>()) || name == type_name::<T>()
}

/// Fills one field of the [`CallSettings`] for the length of a layer's `call`.
///
/// The first retry layer that this `call` reaches takes the settings. A layer that defers its
/// inner `call`, as `Buffer` does, cuts them off.
#[derive(Debug)]
#[must_use]
pub struct Offer<T, F: Fn(&mut CallSettings) -> &mut Option<T>> {
    field: F,
    /// What a layer of the same kind, further out, had put there.
    outer: Option<Box<T>>,
    has_ended: bool,
    not_send: PhantomData<*const ()>,
}

impl<T, F: Fn(&mut CallSettings) -> &mut Option<T>> Offer<T, F> {
    /// Puts what `value` makes in `field`.
    #[inline]
    pub fn new(field: F, value: impl FnOnce() -> Option<T>) -> Self {
        let outer = CallSettings::with_offered(|offered| {
            let outer = if field(offered).is_some() { box_value(field(offered)) } else { None };
            *field(offered) = value();
            outer
        });
        Self { field, outer, has_ended: false, not_send: PhantomData }
    }

    /// Ends the offer, and returns the value if no retry layer took it.
    #[inline]
    pub fn end(mut self) -> Option<T> {
        self.has_ended = true;
        let was_taken = CallSettings::with_offered(|offered| (self.field)(offered).is_none());
        if was_taken && self.outer.is_none() { None } else { self.restore_outer() }
    }

    #[cold]
    fn restore_outer(&mut self) -> Option<T> {
        let outer = self.outer.take().map(|outer| *outer);
        CallSettings::with_offered(|offered| mem::replace((self.field)(offered), outer))
    }
}

#[cold]
fn box_value<T>(field: &mut Option<T>) -> Option<Box<T>> {
    field.take().map(Box::new)
}

/// Ends an offer that was not ended, as when its `call` panics.
impl<T, F: Fn(&mut CallSettings) -> &mut Option<T>> Drop for Offer<T, F> {
    #[inline]
    fn drop(&mut self) {
        if !self.has_ended {
            self.restore_outer();
        }
    }
}

/// When a call began and must end.
#[derive(Clone, Debug)]
pub struct Timing {
    /// When it was made.
    pub started: Timestamp,
    /// When it must be over.
    pub deadline: Deadline,
    /// The silence allowed to each attempt, if a limit is set beside a fixed `deadline`.
    pub silence: Option<Deadline>,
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
        is_name_of::<Req>(self.request_type)
    }

    /// As [`is_for`](Self::is_for), and whether `request` still holds it, where that can be seen.
    #[inline]
    pub fn is_on<Req: 'static>(&self, request: &mut Req) -> bool {
        let Some(field) = &self.field else { return self.is_for::<Req>() };
        let field = field.downcast_ref::<KeyField<Req>>();
        field.is_some_and(|field| field(request).as_ref() == Some(&self.key))
    }
}
