//! What goes wrong, and what the default budget must make of it.

use std::{fmt, time::Duration};

use rand::RngExt;

use self::Bound::{Failed, Load, Peak, TimeToFail};
use super::{
    Tally,
    server::{
        Answer::{ComeBack, Hang, Refused, Shed, Throttled, Unavailable},
        Reply, Server,
    },
};

/// Traffic, and a dependency's behaviour once a healthy warm-up is over.
#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    /// Its name in the table.
    pub name: &'static str,
    /// What the default budget must reach.
    pub bounds: &'static [Bound],
    /// How long calls are made and counted.
    pub seconds: f64,
    /// Poisson arrivals a second, over all clients.
    pub(super) rate: f64,
    /// Calls made together at each arrival. With a rate of 0, they are made once.
    pub(super) burst: u32,
    pub(super) clients: usize,
    pub(super) hedged: bool,
    pub(super) attempt_timeout: Option<Duration>,
    pub(super) deadline: Duration,
    pub(super) endpoints: u16,
    /// The percent of calls that would fail under the best rule there could be, where that is known.
    pub forced: Option<f64>,
    pub(super) server: fn(&mut Server) -> Reply,
}

/// An upper limit on one of a run's figures.
#[derive(Clone, Copy, Debug)]
pub enum Bound {
    /// Percent of calls failed.
    Failed(f64),
    /// Attempts for each call.
    Load(f64),
    /// Mean seconds that a failed call took.
    TimeToFail(f64),
    /// The most attempts in any 100 ms, as a rate a second.
    Peak(f64),
}

impl Bound {
    /// The figure that this limits.
    pub fn figure(self, tally: &Tally) -> f64 {
        match self {
            Failed(_) => tally.percent_failed(),
            Load(_) => tally.load(),
            TimeToFail(_) => tally.time_to_fail(),
            Peak(_) => tally.peak(),
        }
    }

    /// Whether `tally` is within the limit.
    pub fn is_met(self, tally: &Tally) -> bool {
        let (Failed(limit) | Load(limit) | TimeToFail(limit) | Peak(limit)) = self;
        self.figure(tally) <= limit
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Failed(limit) => write!(f, "≤ {limit}%"),
            Load(limit) => write!(f, "≤ {limit}"),
            TimeToFail(limit) => write!(f, "fails in ≤ {limit} s"),
            Peak(limit) => write!(f, "peak ≤ {limit}/s"),
        }
    }
}

impl Scenario {
    pub(super) fn new(
        name: &'static str,
        bounds: &'static [Bound],
        server: fn(&mut Server) -> Reply,
    ) -> Self {
        let (seconds, rate) = (60.0, 1_000.0);
        let (attempt_timeout, endpoints, forced) = (Some(Duration::from_secs(1)), 1, None);
        Self {
            name,
            bounds,
            seconds,
            rate,
            burst: 1,
            clients: 1,
            hedged: false,
            attempt_timeout,
            deadline: Duration::from_secs(5),
            endpoints,
            forced,
            server,
        }
    }

    /// Changes the traffic to `rate` arrivals a second, of `burst` calls each, for `seconds`.
    pub(super) fn traffic(self, rate: f64, burst: u32, seconds: f64) -> Self {
        Self { rate, burst, seconds, ..self }
    }

    pub(super) fn without_attempt_timeout(self) -> Self {
        Self { attempt_timeout: None, ..self }
    }

    pub(super) fn forcing(self, percent: f64) -> Self {
        Self { forced: Some(percent), ..self }
    }

    pub(super) fn three_endpoints(self) -> Self {
        Self { endpoints: 3, ..self.forcing(0.0) }
    }

    /// A queue that is offered twice what it can serve.
    pub fn sustained_overload() -> Self {
        let queue = Self::new("Queue, 2× overloaded †", &[Failed(56.0)], |s| s.queue_at(500.0));
        queue.traffic(1_000.0, 1, 120.0).without_attempt_timeout().forcing(48.0)
    }

    pub(super) fn fleet(self) -> Self {
        Self { clients: 500, ..self }
    }

    /// The same, with reads hedged at the 95th percentile.
    pub fn hedged(self) -> Self {
        Self { hedged: true, ..self }
    }

    /// Restarts that take a second and a half.
    pub fn restarts() -> Self {
        Self::new("1.5 s restarts", &[Failed(0.3)], restarting)
    }

    /// A queue that runs at a third of its speed for ten seconds.
    pub fn slowdown() -> Self {
        Self::new("Slowdown", &[Failed(7.0)], |s| s.queue(10.0))
            .traffic(1_000.0, 1, 120.0)
            .forcing(1.0)
    }

    /// Every attempt gets a 503.
    pub fn outage() -> Self {
        Self::new("Outage", &[Load(1.01), TimeToFail(0.3)], |_| Reply::unless(true, Unavailable))
    }

    /// No attempt is ever answered.
    pub fn hang() -> Self {
        Self::new("Outage, timeouts", &[Load(1.01)], |_| Reply::unless(true, Hang))
    }

    /// One reply in a hundred takes half a second.
    pub fn slow_tail() -> Self {
        Self::new("1% slow tail", &[], |s| {
            Reply::OK.slow(if s.chance(0.01) { 0.5 } else { s.latency() })
        })
    }
}

fn restarting(server: &mut Server) -> Reply {
    Reply::unless(server.since_restart() < 1.5, Unavailable)
}

fn twice_overloaded(server: &mut Server) -> Reply {
    Reply::unless(server.is_over(500.0), Unavailable)
}

/// The scenarios that the budget's rule was designed for.
pub fn core_scenarios() -> Vec<Scenario> {
    let new = Scenario::new;
    vec![
        new("5% faults", &[Failed(0.03)], |s| Reply::unless(s.chance(0.05), Unavailable)),
        new("15% faults", &[Failed(0.4)], |s| Reply::unless(s.chance(0.15), Unavailable)),
        new("30% faults", &[Failed(17.0), Load(1.21)], |s| {
            Reply::unless(s.chance(0.3), Unavailable)
        }),
        new("10% faults, a call per 5 s", &[Failed(0.15)], |s| {
            Reply::unless(s.chance(0.1), Unavailable)
        })
        .traffic(0.2, 1, 300_000.0),
        new("0.3 s restarts", &[Failed(0.05)], |s| {
            Reply::unless(s.since_restart() < 0.3, Unavailable)
        }),
        Scenario::restarts(),
        Scenario::outage(),
        Scenario {
            name: "Outage, 500 clients",
            bounds: &[Load(1.06)],
            ..Scenario::outage().fleet()
        },
        new("2× overload, 429", &[Load(1.01)], |s| Reply::unless(s.is_over(500.0), Throttled)),
        new("2× overload, 503", &[Load(1.02)], twice_overloaded),
        new("1.3× overload, 503", &[Load(1.21)], |s| {
            Reply::unless(s.is_over(1_000.0 / 1.3), Unavailable)
        }),
        new("1.3× overload, server sheds", &[Load(1.01)], |s| {
            Reply::unless(s.is_over(1_000.0 / 1.3), Shed)
        }),
        new("200 at once, refused for 1 s", &[Failed(0.0)], |s| {
            Reply::unless(s.now < 1.0, Refused)
        })
        .traffic(0.0, 200, 1.0),
    ]
}

/// Other shapes of trouble, which keep the rule from fitting only the first list.
pub fn further_scenarios() -> Vec<Scenario> {
    let new = Scenario::new;
    vec![
        new("0.1 s restarts", &[Failed(0.05)], |s| {
            Reply::unless(s.since_restart() < 0.1, Unavailable)
        }),
        new("2.8 s restarts, refused", &[Failed(0.05), Peak(2_500.0)], |s| {
            Reply::unless(s.since_restart() < 2.8, Refused)
        }),
        new("1.5 s restarts, 20 calls/s", &[Failed(0.5)], restarting).traffic(20.0, 1, 2_000.0),
        new("1.5 s restarts, 500 clients", &[Failed(6.0)], restarting).fleet(),
        new("1.5 s restarts, replies of up to 1 s", &[Failed(0.3)], |s| {
            restarting(s).slow(s.rng.random_range(0.0..0.95))
        }),
        new("1 s restarts, then 2 s warming up", &[Failed(1.0)], |s| {
            let since = s.since_restart();
            Reply::unless(since < 1.0 || (since < 3.0 && s.is_over(since * 500.0)), Unavailable)
        }),
        new("Flapping, down 0.3 s in 2", &[Failed(0.3)], |s| {
            Reply::unless(s.now % 2.0 < 0.3, Unavailable)
        }),
        new("Flapping, down 1 s in 2", &[Load(1.22)], |s| {
            Reply::unless(s.now % 2.0 < 1.0, Unavailable)
        }),
        new("60% faults for 2 s in 20", &[Failed(0.3)], |s| {
            Reply::unless(s.since_restart() < 2.0 && s.chance(0.6), Unavailable)
        }),
        new("A third of servers refuse", &[Failed(4.5)], |s| {
            Reply::unless(s.chance(1.0 / 3.0), Refused)
        }),
        new("5% timeouts", &[Failed(0.3)], |s| Reply::unless(s.chance(0.05), Hang)),
        new("15% throttled, with Retry-After", &[Failed(0.5)], |s| {
            Reply::unless(s.chance(0.15), ComeBack)
        }),
        new("10% faults, bursts of 100", &[Failed(0.3)], |s| {
            Reply::unless(s.chance(0.1), Unavailable)
        })
        .traffic(1.0, 100, 600.0),
        new("20 s outage, then 5% faults", &[Failed(34.0), Peak(1_500.0)], |s| {
            Reply::unless(s.now < 20.0 || s.chance(0.05), Unavailable)
        }),
        Scenario::hang(),
        Scenario { name: "Outage, a call per 5 s", bounds: &[Load(1.15)], ..Scenario::outage() }
            .traffic(0.2, 1, 30_000.0),
        new("2× overload, 500 clients", &[Load(1.35)], twice_overloaded).fleet(),
        new("2× overload, slow successes", &[Load(1.02)], |s| twice_overloaded(s).slow(0.5)),
        new("2× overload, limit resets every 0.1 s", &[Load(1.05)], |s| {
            Reply::unless(s.is_over_in(0.1, 500.0), Unavailable)
        }),
        new("20× overload", &[Load(1.01)], |s| Reply::unless(s.is_over(50.0), Unavailable)),
        new("Slowdown of 2 s", &[Failed(4.0)], |s| s.queue(2.0)),
        Scenario {
            name: "Slowdown, 500 clients",
            bounds: &[Failed(41.8)],
            forced: None,
            ..Scenario::slowdown().fleet()
        },
    ]
}
