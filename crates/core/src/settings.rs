//! One call's settings, and how layers that are stacked by hand pass them to the retry layer.

use std::{any::Any, cell::RefCell, fmt, mem, sync::Arc, time::Duration};

use tower_steady_internal::{Activity, Deadline, Timestamp};

use crate::{
    IdempotencyKey, Outcome, Report, Stop,
    budget::{Permit, RetryBudget},
};

/// What the retry layer is told of a call. It has a careful default for each part that is missing.
///
/// A `Stack` or a `Retrier` passes these as an argument. Layers that are stacked by hand cannot,
/// since a generic request has no extensions, so each [provides](Self::provide) its own part.
#[derive(Debug, Default)]
pub struct CallSettings {
    /// From the deadline layer.
    pub timing: Option<Timing>,
    /// From the key layer.
    pub key: Option<CallKey>,
    /// From the budget layer, with the first attempt's permit if that has been taken.
    pub budget: Option<(Arc<dyn RetryBudget>, Option<Permit>)>,
}

thread_local! {
    static PROVIDED: RefCell<CallSettings> =
        const { RefCell::new(CallSettings { timing: None, key: None, budget: None }) };
}

/// Points to one part of the settings.
type Part<T> = fn(&mut CallSettings) -> &mut Option<T>;

impl CallSettings {
    /// Sets one `part` of this thread's settings while `call` runs. Returns `call`'s result, and
    /// the value if no retry layer [took](Self::take_provided) it.
    ///
    /// A layer that defers its inner `call`, as `Buffer` does, hides the value from those inside it.
    #[inline]
    pub fn provide<T, R>(
        part: Part<T>,
        value: Option<T>,
        call: impl FnOnce() -> R,
    ) -> (R, Option<T>) {
        let mut guard = SwapOnDrop { part, value };
        guard.swap();
        let result = call();
        // The guard puts back an outer layer's value, also if `call` panics.
        (result, PROVIDED.with_borrow_mut(|settings| part(settings).take()))
    }

    /// Takes all that the layers outside have provided.
    #[inline]
    pub fn take_provided() -> Self {
        PROVIDED.take()
    }

    /// The timing that a deadline layer outside has provided, left in place.
    pub fn provided_timing() -> Option<Timing> {
        PROVIDED.with_borrow(|settings| settings.timing.clone())
    }
}

struct SwapOnDrop<T> {
    part: Part<T>,
    value: Option<T>,
}

impl<T> SwapOnDrop<T> {
    #[inline]
    fn swap(&mut self) {
        PROVIDED.with_borrow_mut(|settings| mem::swap((self.part)(settings), &mut self.value));
    }
}

impl<T> Drop for SwapOnDrop<T> {
    #[inline]
    fn drop(&mut self) {
        self.swap();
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
    /// Whether it is awaited as soon as it is made, so that its first attempt need not read the
    /// clock again.
    pub is_awaited: bool,
}

impl Timing {
    /// The report of a call with this timing that was stopped before its first attempt.
    pub fn unsent_report(timing: Option<&Self>, stop: Stop) -> Report {
        let is_resend = timing.is_some_and(|timing| timing.is_resend);
        let outcome = if is_resend { Outcome::Unknown { key: None } } else { Outcome::NotSent };
        Report::new(outcome, 0, Some(stop))
    }
}

/// The key that a call's request was given.
#[derive(Debug)]
pub struct CallKey {
    /// The key.
    pub key: IdempotencyKey,
    /// How long the dependency remembers it, if it is declared to.
    pub window: Option<Duration>,
    /// Lets a retry layer check that its own request still holds the key.
    pub reader: Option<Arc<dyn ReadKey>>,
}

/// Reads the key from a request whose type is known only to the key layer.
pub trait ReadKey: Send + Sync {
    /// The key that `request` holds. `None` if it has none, or is of another type.
    fn read_key(&self, request: &mut dyn Any) -> Option<IdempotencyKey>;
}

impl fmt::Debug for dyn ReadKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ReadKey")
    }
}
