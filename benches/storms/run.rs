//! Runs one scenario and counts what happened.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tokio::{
    runtime,
    sync::mpsc,
    time::{Instant, sleep_until},
};
use tower_steady_internal::lock;

use super::{
    Rule, Scenario,
    client::Client,
    peers::LIMITERS,
    server::{Reply, Server},
};

const WARM_UP: f64 = 10.0;
/// The timeline stops here, so that a quiet client's days of calls need none.
const TIMELINE_STEPS: usize = 1_300;

/// What became of the calls made after the warm-up.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    calls: u64,
    attempts: u64,
    failed: u64,
    seconds_failing: f64,
    latencies: Vec<f32>,
    /// The first run's rates, for each [`Step::SECONDS`] from the end of the warm-up.
    pub timeline: Vec<Step>,
}

/// Rates a second, over a moment of a run.
#[derive(Clone, Copy, Debug, Default)]
pub struct Step {
    /// Attempts sent.
    pub load: f64,
    /// Calls that succeeded.
    pub goodput: f64,
}

impl Step {
    /// How long a step is.
    pub const SECONDS: f64 = 0.1;
}

impl Tally {
    /// Calls that failed, in percent.
    pub fn percent_failed(&self) -> f64 {
        100.0 * self.failed as f64 / self.calls as f64
    }

    /// Attempts for each call.
    pub fn load(&self) -> f64 {
        self.attempts as f64 / self.calls as f64
    }

    /// The mean seconds that a failed call took.
    pub fn time_to_fail(&self) -> f64 {
        self.seconds_failing / self.failed.max(1) as f64
    }

    /// The highest load in the timeline.
    pub fn peak(&self) -> f64 {
        self.timeline.iter().map(|step| step.load).fold(0.0, f64::max)
    }

    /// The seconds within which `share` of the successful calls ended.
    pub fn latency(&mut self, share: f64) -> f64 {
        let rank = (self.latencies.len() as f64 * share) as usize;
        f64::from(*self.latencies.select_nth_unstable_by(rank, f32::total_cmp).1)
    }

    fn mark(&mut self, at: f64, rate: fn(&mut Step) -> &mut f64) {
        if let Some(step) =
            self.timeline.get_mut((at / Step::SECONDS) as usize).filter(|_| at >= 0.0)
        {
            *rate(step) += Step::SECONDS.recip();
        }
    }
}

/// The dependency, and the counts.
#[derive(Debug)]
pub(super) struct World {
    start: Instant,
    behaviour: fn(&mut Server) -> Reply,
    server: Server,
    tally: Tally,
}

impl World {
    /// Takes one attempt of a call, which is `counted` if it began after the warm-up.
    pub(super) fn attempt(&mut self, counted: bool, endpoint: u16) -> Reply {
        (self.server.now, self.server.endpoint) = (self.now(), endpoint);
        self.tally.attempts += u64::from(counted);
        self.tally.mark(self.server.now, |step| &mut step.load);
        if self.server.now >= 0.0 {
            (self.behaviour)(&mut self.server)
        } else {
            Reply::OK.slow(self.server.latency())
        }
    }

    fn call_ended(&mut self, began: f64, succeeded: bool) {
        let (now, tally) = (self.now(), &mut self.tally);
        if succeeded {
            tally.mark(now, |step| &mut step.goodput);
        }
        if began < 0.0 {
            return;
        }
        tally.calls += 1;
        if succeeded {
            tally.latencies.push((now - began) as f32);
        } else {
            tally.failed += 1;
            tally.seconds_failing += now - began;
        }
    }

    fn now(&self) -> f64 {
        self.start.elapsed().as_secs_f64() - WARM_UP
    }
}

/// Runs `scenario` once for each of `seeds` seeds, and adds up the counts. tower-resilience gets
/// whichever of its limiters does best in this scenario.
pub fn run(scenario: &Scenario, mut rule: Rule, seeds: u64) -> Tally {
    if matches!(rule, Rule::Resilience(_)) {
        // With several endpoints it may also go without a limiter.
        let choices = LIMITERS + usize::from(scenario.endpoints > 1);
        let failed = |&rule: &Rule| run_once(scenario, rule, 0, Tally::default()).failed;
        rule = (0..choices).map(Rule::Resilience).min_by_key(failed).unwrap_or(rule);
    }
    let timeline = vec![Step::default(); TIMELINE_STEPS];
    let first = run_once(scenario, rule, 0, Tally { timeline, ..Tally::default() });
    let rest = Tally { timeline: Vec::new(), ..first };
    let all = (1..seeds).fold(rest, |tally, seed| run_once(scenario, rule, seed, tally));
    Tally { timeline: first.timeline, ..all }
}

fn run_once(scenario: &Scenario, rule: Rule, seed: u64, tally: Tally) -> Tally {
    let mut builder = runtime::Builder::new_current_thread();
    let runtime =
        builder.enable_time().start_paused(true).build().expect("a runtime needs only memory");
    runtime.block_on(async {
        let (start, mut rng) = (Instant::now(), SmallRng::seed_from_u64(seed));
        let server = Server::new(SmallRng::from_rng(&mut rng));
        let world =
            Arc::new(Mutex::new(World { start, behaviour: scenario.server, server, tally }));
        let clients: Vec<_> = (0..scenario.clients)
            .map(|_| Client::new(scenario, rule, &world, rng.random()))
            .collect();

        // The channel closes when the last call has ended.
        let (running, mut ended) = mpsc::channel::<()>(1);
        let mut at = if scenario.rate > 0.0 { 0.0 } else { WARM_UP };
        while at < WARM_UP + scenario.seconds {
            sleep_until(start + Duration::from_secs_f64(at)).await;
            let began = lock(&world).now();
            for _ in 0..scenario.burst {
                let client = clients[rng.random_range(..clients.len())].clone();
                let (world, running) = (world.clone(), running.clone());
                tokio::spawn(async move {
                    let succeeded = client.call(began >= 0.0).await;
                    lock(&world).call_ended(began, succeeded);
                    drop(running);
                });
            }
            at -= (1.0 - rng.random::<f64>()).ln() / scenario.rate;
            if scenario.rate == 0.0 {
                break;
            }
        }
        drop(running);
        ended.recv().await;
        std::mem::take(&mut lock(&world).tally)
    })
}
