/// How a dependency seems, from the attempts that this budget has seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Health {
    /// Retries go, within the allowance.
    Healthy,
    /// Too many attempts are throttled, time out or fail, so retries are held back.
    Shedding,
    /// The last eight attempts or more all failed. Retries wait for it to come back, unless it
    /// has been down for three seconds.
    Down,
}

impl Health {
    /// The name used in metrics and logs.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::Shedding => "shedding",
            Self::Down => "down",
        }
    }
}

/// A [`Budget`](crate::Budget)'s figures at one moment.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Snapshot {
    /// How the dependency seems.
    pub health: Health,
    /// Whether the breaker is refusing first attempts.
    pub breaker_open: bool,
    /// The limit on attempts in flight, while the dependency needs one.
    pub limit: Option<u32>,
    /// Whether a dial has switched retries off.
    pub switched_off: bool,
    /// The ratio in force: the setting, or a dial's lower limit.
    pub ratio: f64,
    /// Calls in the last ten seconds.
    pub calls: u64,
    /// Retries charged to the allowance in the last ten seconds.
    pub retries: u64,
    /// Further retries that the allowance has room for, after those now waiting.
    pub available: u64,
    /// Retries in their backoff, or held at the gate.
    pub waiting: u32,
    /// Retries under way.
    pub in_flight: u32,
}
