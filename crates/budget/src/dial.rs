use std::{
    fmt,
    sync::{Arc, Mutex, Weak},
};

use tower_steady_core::{ConfigError, layer::lock};

use crate::{Budget, budget::Inner, builder::check_ratio};

/// Turns retries down or off at run time, for one dependency or for many.
///
/// Each budget has a [dial of its own](Budget::dial), and can be attached to others. It obeys the
/// strictest. A change acts at once, on retries that are already waiting too, and outlasts
/// [`Budget::reconfigure`]. Clones are handles to the same dial.
///
/// ```
/// # use tower_steady_budget::{Budget, Dial};
/// let (payments, search) = (Budget::default(), Budget::default());
/// let all = Dial::new();
/// all.attach(&payments);
/// all.attach(&search);
///
/// payments.dial().limit_ratio(0.05)?;
/// all.switch_off();
/// assert!(search.snapshot().switched_off);
///
/// all.reset();
/// assert_eq!((payments.snapshot().ratio, search.snapshot().ratio), (0.05, 0.2));
/// # Ok::<_, tower_steady_core::ConfigError>(())
/// ```
#[derive(Clone, Default)]
pub struct Dial(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    limits: Limits,
    budgets: Vec<Weak<Inner>>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) ratio: f64,
    pub(crate) off: bool,
}

impl Default for Limits {
    fn default() -> Self {
        Self { ratio: f64::INFINITY, off: false }
    }
}

impl Limits {
    pub(crate) fn strictest(dials: &[Dial]) -> Self {
        dials
            .iter()
            .map(|dial| lock(&dial.0).limits)
            .fold(Self::default(), |a, b| Self { ratio: a.ratio.min(b.ratio), off: a.off || b.off })
    }
}

impl Dial {
    /// A dial that limits nothing, and has no budgets yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Puts `budget` under this dial, as it is now set, for as long as the budget lives.
    pub fn attach(&self, budget: &Budget) {
        budget.inner.enforce(|gate| {
            if gate.dials.iter().any(|dial| Arc::ptr_eq(&dial.0, &self.0)) {
                return;
            }
            gate.dials.push(self.clone());
            let budgets = &mut lock(&self.0).budgets;
            // Pruning only when full keeps it cheap for those who make a budget for each host.
            if budgets.len() == budgets.capacity() {
                budgets.retain(|budget| budget.strong_count() > 0);
                budgets.reserve(budgets.len());
            }
            budgets.push(Arc::downgrade(&budget.inner));
        });
    }

    /// Holds each budget's ratio to at most `ratio`. Its reserve is left as it is.
    ///
    /// # Errors
    ///
    /// If `ratio` is not from 0 to 1,000. Nothing is changed.
    pub fn limit_ratio(&self, ratio: f64) -> Result<(), ConfigError> {
        check_ratio(ratio)?;
        self.turn(|limits| limits.ratio = ratio);
        Ok(())
    }

    /// Refuses every retry and hedge. First attempts still go.
    pub fn switch_off(&self) {
        self.turn(|limits| limits.off = true);
    }

    /// Switches retries back on, within any limit on the ratio.
    pub fn switch_on(&self) {
        self.turn(|limits| limits.off = false);
    }

    /// Switches retries back on, and lifts the limit on the ratio.
    pub fn reset(&self) {
        self.turn(|limits| *limits = Limits::default());
    }

    fn turn(&self, change: impl FnOnce(&mut Limits)) {
        // Budgets read their dials under their own lock, so this one is let go first.
        let budgets: Vec<_> = {
            let mut state = lock(&self.0);
            change(&mut state.limits);
            state.budgets.iter().filter_map(Weak::upgrade).collect()
        };
        budgets.iter().for_each(|budget| budget.enforce(|_| ()));
    }
}

impl fmt::Debug for Dial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Limits { ratio, off } = lock(&self.0).limits;
        f.debug_struct("Dial").field("ratio", &ratio).field("switched_off", &off).finish()
    }
}
