use std::{
    fmt,
    sync::{Arc, Mutex, Weak},
};

use tower_steady_core::ConfigError;
use tower_steady_internal::lock;

use crate::{
    settings::{DialSetting, check_ratio},
    state::BudgetState,
};

/// Turns retries down or off at run time, for one dependency or for many.
///
/// Each budget has a [dial of its own](crate::Budget::dial), and can be attached to others. It obeys the
/// strictest. A change acts at once, on retries that are already waiting too, and outlasts
/// [`Budget::reconfigure`](crate::Budget::reconfigure). Clones are handles to the same dial.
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
pub struct Dial {
    setting: Arc<Mutex<DialSetting>>,
    budgets: Arc<Mutex<Vec<Weak<BudgetState>>>>,
}

impl Dial {
    /// A dial that limits nothing, and has no budgets yet.
    pub fn new() -> Self {
        Self::default()
    }

    pub(crate) fn attach_state(&self, budget: &Arc<BudgetState>) {
        budget.enforce(|gate| {
            if gate.dials.iter().any(|dial| Arc::ptr_eq(dial, &self.setting)) {
                return;
            }
            gate.dials.push(self.setting.clone());
            let budgets = &mut *lock(&self.budgets);
            // Dropped budgets are removed only when the list is full, which keeps this cheap for a
            // program with a budget for each host.
            if budgets.len() == budgets.capacity() {
                budgets.retain(|budget| budget.strong_count() > 0);
                budgets.reserve(budgets.len());
            }
            budgets.push(Arc::downgrade(budget));
        });
    }

    /// Holds each budget's ratio to at most `ratio`. Its reserve is left as it is.
    ///
    /// # Errors
    ///
    /// If `ratio` is not from 0 to 1,000. Nothing is changed.
    pub fn limit_ratio(&self, ratio: f64) -> Result<(), ConfigError> {
        check_ratio(ratio)?;
        self.turn(|setting| setting.ratio = ratio);
        Ok(())
    }

    /// Refuses every retry and hedge. First attempts still go.
    pub fn switch_off(&self) {
        self.turn(|setting| setting.off = true);
    }

    /// Switches retries back on, within any limit on the ratio.
    pub fn switch_on(&self) {
        self.turn(|setting| setting.off = false);
    }

    /// Switches retries back on, and lifts the limit on the ratio.
    pub fn reset(&self) {
        self.turn(|setting| *setting = DialSetting::default());
    }

    fn turn(&self, change: impl FnOnce(&mut DialSetting)) {
        change(&mut lock(&self.setting));
        // Budgets lock their dials while holding their own lock, so none is held here.
        let budgets: Vec<_> = lock(&self.budgets).iter().filter_map(Weak::upgrade).collect();
        budgets.iter().for_each(|budget| budget.enforce(|_| ()));
    }
}

impl fmt::Debug for Dial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let DialSetting { ratio, off } = *lock(&self.setting);
        f.debug_struct("Dial").field("ratio", &ratio).field("switched_off", &off).finish()
    }
}
