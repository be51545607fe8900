//! A dependency, its traffic and its trouble, drawn from a seed. Times are in deadlines, from the
//! moment that the trouble begins.

use std::{f64::consts::TAU, ops::Range, time::Duration};

use rand::{RngExt, SeedableRng, rngs::SmallRng};

/// The limit on silence that stands in when no deadline is set.
pub(super) const IDLE_LIMIT: Duration = Duration::from_secs(30);

/// The kinds of trouble that are generated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// None at all.
    None,
    /// A pause, an outage, a slowdown or an overload, which ends.
    Incident,
    /// A server with no limit on capacity takes 60% to 120% of the deadline from now on.
    SlowForGood,
    /// From now on, 20% to 95% of calls go to a route that never answers.
    HungRoute,
    /// A fixed number of workers is offered more than it can serve, from now on.
    Overload,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fault {
    None,
    /// Work stands still, and then goes on.
    Pause,
    /// Requests are lost.
    Outage,
    /// This share of requests is never answered.
    HungRoute(f64),
    /// Work takes this many times as long.
    Slowdown(f64),
    /// This many times as many calls are made.
    MoreCalls(f64),
    /// Only this many workers are left.
    FewerWorkers(usize),
}

/// The ranges that dependencies are drawn from.
#[derive(Clone, Debug)]
pub(super) struct Ranges {
    deadline_seconds: Range<f64>,
    /// The most calls in a healthy deadline, and the fewest that one client makes in a second.
    most_calls: f64,
    quietest_client: f64,
    work: Range<f64>,
    most_quick: f64,
    most_hung: f64,
    longest_warm_up: f64,
    longest_incident: f64,
    overload: Range<f64>,
}

impl Ranges {
    /// The limit's constants were chosen on these.
    pub(super) const USUAL: Self = Self {
        deadline_seconds: 1.0..30.0,
        most_calls: 30_000.0,
        quietest_client: 2.0,
        work: 0.01..0.6,
        most_quick: 0.5,
        most_hung: 0.3,
        longest_warm_up: 8.0,
        longest_incident: 12.0,
        overload: 1.2..4.0,
    };
    /// The same, with little enough traffic for CI.
    pub(super) const QUICK: Self = Self { most_calls: 100.0, ..Self::USUAL };
    /// These check that the constants hold beyond the ranges that they were chosen on.
    pub(super) const WIDE: Self = Self {
        deadline_seconds: 0.2..120.0,
        most_calls: 5_000.0,
        quietest_client: 0.2,
        work: 0.002..0.75,
        most_quick: 0.9,
        most_hung: 0.6,
        longest_warm_up: 40.0,
        longest_incident: 30.0,
        overload: 1.1..6.0,
    };
}

/// One generated case.
#[derive(Clone, Debug)]
pub struct Dependency {
    pub(super) seed: u64,
    pub(super) deadline: Option<Duration>,
    /// Calls in a deadline, over all clients.
    pub(super) rate: f64,
    pub(super) clients: usize,
    /// Calls that a client makes at once.
    pub(super) burst: usize,
    /// `None` for no limit on capacity.
    pub(super) workers: Option<usize>,
    /// Whether a worker skips a request whose caller has given up.
    pub(super) skips_abandoned: bool,
    /// The mean time that a request takes, and the deviation of that time's logarithm.
    pub(super) work: f64,
    pub(super) spread: f64,
    /// The share of requests that take no work, and whether those skip the queue.
    pub(super) quick: f64,
    pub(super) quick_bypass: bool,
    /// The share of requests that go to a slow route, and the time that those take.
    pub(super) slow_route: (f64, f64),
    /// The share of requests that go to a route which never answers.
    pub(super) hung: f64,
    pub(super) network: f64,
    pub(super) warm_up: f64,
    pub(super) fault: Fault,
    pub(super) fault_lasts: f64,
    /// When the calls that are counted are made.
    pub(super) counted: Range<f64>,
}

impl Dependency {
    /// Draws one that has this `trouble`.
    pub(super) fn generate(seed: u64, trouble: Trouble, ranges: &Ranges) -> Self {
        let rng = &mut SmallRng::seed_from_u64(seed * 8 + trouble as u64);
        let deadline = Duration::from_secs_f64(log(rng, ranges.deadline_seconds.clone()));
        let deadline = rng.random_bool(0.9).then_some(deadline);
        let seconds = deadline.unwrap_or(IDLE_LIMIT).as_secs_f64();
        let per_second = log(rng, 2.0..(ranges.most_calls / seconds).min(1_000.0));
        let most_clients = (per_second / ranges.quietest_client).min(500.0);
        let clients = maybe(rng, 0.5, |rng| log(rng, 1.0..most_clients)).max(1.0).round();
        // A burst is at most a second's calls.
        let burst = maybe(rng, 0.3, |rng| log(rng, 1.0..per_second / clients)).max(1.0);
        let work = ranges.work.clone();
        let work = if rng.random() { log(rng, work) } else { rng.random_range(work) };
        // Capacity means little unless nearly all the work fits the deadline.
        let deviations_that_fit = if trouble == Trouble::Overload { 3.0 } else { 1.5 };
        let widest = (-work.ln() / deviations_that_fit).min(1.0);
        let mut it = Self {
            seed,
            deadline,
            rate: per_second * seconds,
            clients: clients as usize,
            burst: burst as usize,
            workers: None,
            skips_abandoned: rng.random_bool(0.3),
            work,
            spread: maybe(rng, 0.8, |rng| rng.random_range(0.0..widest)),
            quick: maybe(rng, 0.5, |rng| rng.random_range(0.0..ranges.most_quick)),
            quick_bypass: rng.random(),
            slow_route: (0.0, 0.0),
            hung: maybe(rng, 0.25, |rng| rng.random_range(0.0..ranges.most_hung)),
            network: rng.random_range(0.001..0.02) / seconds,
            warm_up: maybe(rng, 0.9, |rng| rng.random_range(1.0..ranges.longest_warm_up)),
            fault: Fault::None,
            fault_lasts: f64::INFINITY,
            counted: 10.0..30.0,
        };
        let (busy, overload) =
            (rng.random_range(0.3..0.9), rng.random_range(ranges.overload.clone()));
        if trouble == Trouble::Overload || trouble != Trouble::SlowForGood && rng.random() {
            it.give_workers(busy);
        } else if trouble != Trouble::SlowForGood && rng.random_bool(0.3) {
            it.slow_route = (log(rng, 0.003..0.3), rng.random_range(0.5..0.95));
        }
        match trouble {
            Trouble::None => it.counted = -it.warm_up..30.0,
            Trouble::Incident => {
                let slowdown = Fault::Slowdown(log(rng, 1.5..10.0));
                let faults = [Fault::Pause, Fault::Outage, slowdown, it.overloaded(overload)];
                it.fault = faults[rng.random_range(..faults.len())];
                it.fault_lasts = log(rng, 0.5..ranges.longest_incident);
                it.counted = it.fault_lasts + 3.0..it.fault_lasts + 15.0;
            }
            Trouble::SlowForGood => it.fault = Fault::Slowdown(rng.random_range(0.6..1.2) / work),
            Trouble::HungRoute => {
                (it.fault, it.counted) = (Fault::HungRoute(rng.random_range(0.2..0.95)), 3.0..20.0);
            }
            Trouble::Overload => {
                let left = (it.rate * it.work_per_call() / overload).round() as usize;
                let loses_workers = left >= 1 && overload > 1.7 && rng.random();
                it.fault =
                    if loses_workers { Fault::FewerWorkers(left) } else { it.overloaded(overload) };
            }
        }
        it
    }

    /// Gives it enough workers to be at most `busy`, and to clear a few bursts that chance brings
    /// together within the deadline. With fewer, it would be overloaded now and then with no fault.
    fn give_workers(&mut self, busy: f64) {
        let needed = self.rate * self.work_per_call();
        let for_bursts = 5.0 * self.burst as f64 * self.work / (1.0 - self.work);
        self.workers = Some((needed / busy).max(needed + for_bursts).ceil() as usize);
    }

    /// The rise in calls that offers the workers `factor` times what they can serve.
    fn overloaded(&self, factor: f64) -> Fault {
        let needed = self.rate * self.work_per_call();
        Fault::MoreCalls(factor * self.workers.map_or(1.0, |workers| workers as f64 / needed))
    }

    fn work_per_call(&self) -> f64 {
        (1.0 - self.hung) * (1.0 - self.quick) * self.work
    }

    /// The requests that the workers can serve in a deadline, once the trouble has begun.
    pub(super) fn capacity(&self) -> f64 {
        let workers = match self.fault {
            Fault::FewerWorkers(left) => left,
            _ => self.workers.expect("only workers have a capacity"),
        };
        workers as f64 / self.work
    }

    /// The share of the requests made at `time` that are never answered.
    pub(super) fn hung_at(&self, time: f64) -> f64 {
        match self.fault {
            Fault::HungRoute(share) if time >= 0.0 => share.max(self.hung),
            _ => self.hung,
        }
    }

    /// The time that one request takes a worker. But for the slow route, it is log-normal.
    pub(super) fn draw_work(&self, rng: &mut SmallRng) -> f64 {
        if rng.random_bool(self.slow_route.0) {
            return self.slow_route.1;
        }
        let radius = (-2.0 * (1.0 - rng.random::<f64>()).ln()).sqrt();
        let normal = radius * (TAU * rng.random::<f64>()).cos();
        self.work * (self.spread * normal - self.spread.powi(2) / 2.0).exp()
    }
}

/// Draws so that each doubling within `range` is as likely as any other.
fn log(rng: &mut SmallRng, range: Range<f64>) -> f64 {
    range.start * (range.end / range.start).powf(rng.random())
}

/// Zero, but for this `share` of the time.
fn maybe(rng: &mut SmallRng, share: f64, draw: impl FnOnce(&mut SmallRng) -> f64) -> f64 {
    if rng.random_bool(share) { draw(rng) } else { 0.0 }
}
