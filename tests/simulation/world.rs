//! One seed's hosts, and the misfortunes that befall them.

use std::{
    cell::Cell,
    fmt, mem,
    ops::Range,
    panic,
    sync::{Arc, Mutex, MutexGuard, Once},
    time::Duration,
};

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use turmoil::Sim;

use crate::{client, ledger::Ledger, server, store::Disk};

pub(crate) const GATEWAY: &str = "gateway";
pub(crate) const SERVERS: [&str; 2] = ["server-0", "server-1"];
const CLIENTS: [&str; 2] = ["client-0", "client-1"];
const TICK: Duration = Duration::from_millis(25);
/// After the last call, long enough for held requests to arrive and take effect.
const SETTLE: Duration = Duration::from_millis(1200);

/// A fault put in from outside the product, to show that the checks can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Plant {
    NewKeyPerAttempt,
    RecordAfterCommit,
    UnloggedCharge,
    LastErrorWins,
    LooseBudget,
    LooseDeadline,
}

/// What all hosts share. It outlives their crashes.
pub(crate) struct World {
    pub(crate) plant: Option<Plant>,
    pub(crate) transactional: bool,
    pub(crate) http2: bool,
    pub(crate) grpc: bool,
    /// The odds that a handler, or a call to the store, goes wrong.
    pub(crate) trouble: f64,
    pub(crate) calls_per_client: usize,
    pub(crate) disk: Mutex<Disk>,
    ledger: Mutex<Ledger>,
    dice: Mutex<Xoshiro256PlusPlus>,
}

impl World {
    fn new(seed: u64, plant: Option<Plant>) -> Self {
        let mut dice = Xoshiro256PlusPlus::seed_from_u64(seed);
        let grpc = dice.random_ratio(1, 4);
        Self {
            plant,
            transactional: dice.random(),
            http2: grpc || dice.random_ratio(1, 4),
            grpc,
            trouble: dice.random_range(0.0..0.5),
            // A few runs outlast the allowance's ten seconds.
            calls_per_client: if dice.random_ratio(1, 50) { 100 } else { 8 },
            disk: Mutex::default(),
            ledger: Mutex::default(),
            dice: Mutex::new(dice),
        }
    }

    pub(crate) fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap()
    }

    pub(crate) fn roll(&self, range: Range<u64>) -> u64 {
        self.dice.lock().unwrap().random_range(range)
    }

    pub(crate) fn chance(&self, odds: f64) -> bool {
        self.dice.lock().unwrap().random_bool(odds)
    }

    pub(crate) fn millis(&self, range: Range<u64>) -> Duration {
        Duration::from_millis(self.roll(range))
    }

    pub(crate) fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.roll(0..choices.len() as u64) as usize]
    }

    pub(crate) fn tell(&self, event: fmt::Arguments<'_>) {
        self.ledger().story.push(format!("{:?} {event}", now()));
    }

    pub(crate) fn apply(&self, operation: usize) {
        self.tell(format_args!("operation {operation} takes effect"));
        self.ledger().operations[operation].effects += 1;
    }
}

/// The one clock that all hosts share.
pub(crate) fn now() -> Duration {
    turmoil::sim_elapsed().expect("on a host")
}

#[derive(Clone, Copy, Debug)]
enum Misfortune {
    Crash(&'static str),
    Partition(&'static str, &'static str),
    OneWay(&'static str, &'static str),
    Delay(&'static str, &'static str),
}

impl Misfortune {
    fn draw(world: &World) -> Self {
        let (client, server) = (world.pick(&CLIENTS), world.pick(&SERVERS));
        let (near, far) = world.pick(&[(client, GATEWAY), (client, server), (GATEWAY, server)]);
        world.pick(&[
            Self::Crash(far),
            Self::Crash(server),
            Self::Partition(near, far),
            Self::OneWay(far, near),
            Self::Delay(near, far),
        ])
    }

    fn begin(self, sim: &mut Sim<'_>) {
        match self {
            Self::Crash(host) => sim.crash(host),
            Self::Partition(a, b) => sim.partition(a, b),
            Self::OneWay(from, to) => sim.partition_oneway(from, to),
            Self::Delay(a, b) => sim.hold(a, b),
        }
    }

    fn end(self, sim: &mut Sim<'_>) {
        match self {
            Self::Crash(host) => sim.bounce(host),
            Self::Partition(a, b) | Self::OneWay(a, b) => sim.repair(a, b),
            Self::Delay(a, b) => sim.release(a, b),
        }
    }
}

pub(crate) fn run(seed: u64, plant: Option<Plant>) -> Ledger {
    let (world, panics_before) = (Arc::new(World::new(seed, plant)), panics());
    let mut sim = turmoil::Builder::new()
        .rng_seed(seed)
        .enable_random_order()
        .tick_duration(TICK)
        .max_message_latency(world.millis(10..100))
        .tcp_capacity(4096)
        .simulation_duration(Duration::from_secs(60))
        .build();
    for name in SERVERS {
        sim.host(name, || server::serve(world.clone()));
    }
    sim.host(GATEWAY, || client::gateway(world.clone()));
    for name in CLIENTS {
        sim.client(name, client::make_calls(world.clone()));
    }

    let (odds, mut current) = (world.roll(1..10) as f64 / 100.0, Vec::new());
    let step = |sim: &mut Sim<'_>| sim.step().unwrap_or_else(|why| panic!("seed {seed}: {why}"));
    while !step(&mut sim) {
        let now = sim.elapsed();
        if world.chance(odds) {
            let (misfortune, until) = (Misfortune::draw(&world), now + world.millis(0..900));
            misfortune.begin(&mut sim);
            current.push((misfortune, until));
            let mut ledger = world.ledger();
            ledger.story.push(format!("{now:?} {misfortune:?} until {until:?}"));
            ledger.count(if let Misfortune::Crash(_) = misfortune { "crash" } else { "bad link" });
        }
        current.extract_if(.., |(_, until)| *until <= now).for_each(|(it, _)| it.end(&mut sim));
    }
    current.into_iter().for_each(|(misfortune, _)| misfortune.end(&mut sim));
    let end = sim.elapsed() + SETTLE;
    while sim.elapsed() < end {
        step(&mut sim);
    }
    drop(sim);

    let mut ledger = mem::take(&mut *world.ledger());
    ledger.check_charges(&world.disk.lock().unwrap());
    ledger.panics = panics() - panics_before;
    (0..ledger.repeats().len()).for_each(|_| ledger.count("repeat"));
    ledger
}

/// The panics on this thread so far. tokio would swallow those of spawned tasks.
fn panics() -> usize {
    thread_local!(static PANICS: Cell<usize> = const { Cell::new(0) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            PANICS.set(PANICS.get() + 1);
            report(info);
        }));
    });
    PANICS.get()
}
