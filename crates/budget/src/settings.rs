//! A budget's settings and dial positions, as plain values.

use std::sync::{Arc, Mutex};

use tower_steady_core::ConfigError;
use tower_steady_internal::{Allowance, lock};

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) name: Option<Arc<str>>,
    pub(crate) ratio: f64,
    pub(crate) reserve: u32,
    pub(crate) max_in_flight: u32,
    pub(crate) max_waiting: u32,
    pub(crate) breaker: bool,
    pub(crate) adaptive_limit: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            name: None,
            ratio: Allowance::RATIO,
            reserve: Allowance::RESERVE,
            max_in_flight: 1_000,
            max_waiting: 10_000,
            breaker: false,
            adaptive_limit: true,
        }
    }
}

impl Settings {
    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        check_ratio(self.ratio)?;
        ConfigError::check(self.max_in_flight > 0, "max_in_flight", "must be at least 1")?;
        ConfigError::check(self.max_waiting > 0, "max_waiting", "must be at least 1")
    }
}

pub(crate) fn check_ratio(ratio: f64) -> Result<(), ConfigError> {
    let problem = format_args!("must be from 0 to 1000, not {ratio}");
    ConfigError::check((0.0..=1_000.0).contains(&ratio), "ratio", problem)
}

/// Where a dial stands.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DialSetting {
    pub(crate) ratio: f64,
    pub(crate) off: bool,
}

impl Default for DialSetting {
    fn default() -> Self {
        Self { ratio: f64::INFINITY, off: false }
    }
}

impl DialSetting {
    pub(crate) fn strictest(dials: &[Arc<Mutex<Self>>]) -> Self {
        let stricter = |a: Self, b: Self| Self { ratio: a.ratio.min(b.ratio), off: a.off || b.off };
        dials.iter().map(|dial| *lock(dial)).fold(Self::default(), stricter)
    }
}
