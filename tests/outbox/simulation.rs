//! Three relays that crash, on a store and a dependency that lose and delay messages.
//!
//! `SIMULATION_SEEDS=0..10000` picks the seeds, and `SIMULATION_SEEDS=17..18` replays one.

use std::{
    collections::{BTreeMap, HashMap},
    future::pending,
    ops::Range,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use tokio::time::{Instant, sleep};
use tower_steady::{
    Context, Effect, IdempotencyKey,
    outbox::{Outbox, Relay, SetAsideReason},
};

use crate::{
    model::{Link, Model, Plant},
    support::*,
};

const ENTRIES: i64 = 60;
/// Entries whose numbers leave the same remainder share an ordering key, unless it is zero.
const LANES: i64 = 4;

/// The dependency, and the source of all chance.
struct World {
    random: Xoshiro256PlusPlus,
    calm: bool,
    window: Duration,
    remembered: HashMap<IdempotencyKey, Instant>,
    applied: Vec<i64>,
    tally: BTreeMap<&'static str, usize>,
}

type Shared = Arc<Mutex<World>>;

impl World {
    fn happens(&mut self, what: &'static str, odds: f64) -> bool {
        let happens = !self.calm && self.random.random_bool(odds);
        *self.tally.entry(what).or_default() += usize::from(happens);
        happens
    }

    fn time(&mut self, most: u64) -> Duration {
        ms(self.random.random_range(0..most))
    }

    fn link(&mut self) -> Link {
        match () {
            () if self.happens("store down", 0.05) => Link::Down,
            () if self.happens("store reply lost", 0.05) => Link::LostReply,
            () if self.happens("store request late", 0.02) => Link::LateRequest(self.time(8000)),
            () if self.happens("store reply late", 0.02) => Link::LateReply(self.time(8000)),
            () => Link::Up,
        }
    }

    fn receive(&mut self, key: IdempotencyKey, number: i64) -> Effect {
        if self.happens("not sent", 0.1) {
            return Effect::NotSent;
        } else if self.happens("request lost", 0.1) {
            return Effect::Unknown;
        } else if self.happens("refused", 0.03) {
            return Effect::Refused;
        }
        if self.remembered.get(&key).is_some_and(|at| at.elapsed() < self.window) {
            *self.tally.entry("replay").or_default() += 1;
        } else {
            self.remembered.insert(key, Instant::now());
            self.applied.push(number);
        }
        if self.happens("reply lost", 0.15) { Effect::Unknown } else { Effect::Succeeded }
    }
}

/// A process with one relay. Once it is dead, nothing that it does reaches anything.
struct Process {
    relay: Relay,
    dead: Arc<AtomicBool>,
}

impl Process {
    fn start(world: &Shared, model: &Model) -> Self {
        let (dead, window) = (Arc::new(AtomicBool::new(false)), world.lock().unwrap().window);
        let (shared, is_dead) = (world.clone(), dead.clone());
        let link =
            move || if is_dead.load(SeqCst) { Link::Down } else { shared.lock().unwrap().link() };
        let outbox = Outbox::new(model.behind(link), "mail", window).unwrap();
        let outbox = outbox.lease(3 * SECOND).unwrap().concurrency(4).unwrap();
        let (shared, is_dead) = (world.clone(), dead.clone());
        let relay = outbox.relay(move |key, number| {
            let (world, dead) = (shared.clone(), is_dead.clone());
            async move {
                let [there, back] = [50, 2000].map(|most| world.lock().unwrap().time(most));
                sleep(there).await;
                if dead.load(SeqCst) {
                    pending().await
                }
                let effect = world.lock().unwrap().receive(key, number);
                sleep(back).await;
                effect
            }
        });
        Self { relay, dead }
    }

    fn stop(self, crash: bool) {
        self.dead.store(crash, SeqCst);
        tokio::spawn(self.relay.drain(SECOND));
    }
}

#[derive(Debug, PartialEq)]
enum Broken {
    Doubled(i64),
    Lost(i64),
    OutOfOrder,
    FalseReason(i64),
    Stuck,
}

/// An operator, who asks the dependency what became of each entry that is set aside.
async fn reconcile(world: &Shared, outbox: &Outbox<()>) -> Result<(), Broken> {
    let entries = set_aside(outbox).await;
    // Whatever is still on its way arrives first.
    sleep(5 * SECOND).await;
    for entry in entries {
        let (number, reason) = (entry.payload().unwrap(), entry.reason.unwrap());
        *world.lock().unwrap().tally.entry(reason.as_str()).or_default() += 1;
        let applied = world.lock().unwrap().applied.contains(&number);
        // This fails if a late commit keeps the turn. The entry is then listed again.
        let _result = match applied {
            true if reason != SetAsideReason::Unknown => return Err(Broken::FalseReason(number)),
            true => outbox.backlog().discard(&entry).await,
            false => outbox.backlog().redrive(&entry).await,
        };
    }
    Ok(())
}

async fn play(world: &Shared, model: Model) -> Result<(), Broken> {
    let outbox = Outbox::new(model.clone(), "mail", DAY).unwrap();
    let keys = Context::detached().with_keys(b"", &"seeded".parse().unwrap());
    let mut processes = Vec::from_iter((0..3).map(|_| Process::start(world, &model)));
    for number in 0..ENTRIES {
        let lane = number % LANES;
        let delay = world.lock().unwrap().time(3000).saturating_sub(2 * SECOND);
        let entry = outbox.entry(&number).to(["", "a"][lane as usize / 2]).after(delay);
        let entry = if lane == 0 { entry } else { entry.ordered_by([lane as u8]) };
        keys.scope(entry.add(&mut ())).await.unwrap();
        let (pause, crash, restart) = {
            let mut world = world.lock().unwrap();
            (world.time(1000), world.happens("crash", 0.15), world.happens("restart", 0.05))
        };
        sleep(pause).await;
        if crash || restart {
            processes.remove(0).stop(crash);
            processes.push(Process::start(world, &model));
        }
        if number % 10 == 9 {
            reconcile(world, &outbox).await?;
        }
    }
    world.lock().unwrap().calm = true;
    let calm_since = Instant::now();
    while outbox.backlog().stats().await.unwrap() != Default::default() {
        reconcile(world, &outbox).await?;
        if calm_since.elapsed() > 300 * SECOND {
            return Err(Broken::Stuck);
        }
    }

    let applied = &world.lock().unwrap().applied;
    for number in 0..ENTRIES {
        match applied.iter().filter(|&&it| it == number).count() {
            0 => return Err(Broken::Lost(number)),
            1 => {}
            _ => return Err(Broken::Doubled(number)),
        }
    }
    let in_order = |lane| applied.iter().filter(|&it| it % LANES == lane).is_sorted();
    if (1..LANES).all(in_order) { Ok(()) } else { Err(Broken::OutOfOrder) }
}

fn run(seed: u64, plant: Option<Plant>) -> (Result<(), Broken>, BTreeMap<&'static str, usize>) {
    let world = Arc::new(Mutex::new(World {
        random: SeedableRng::seed_from_u64(seed),
        calm: false,
        window: [Duration::ZERO, 4 * SECOND, DAY][seed as usize % 3],
        remembered: HashMap::new(),
        applied: Vec::new(),
        tally: BTreeMap::new(),
    }));
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    let result = runtime.block_on(play(&world, Model::with_plant(plant)));
    let tally = world.lock().unwrap().tally.clone();
    (result, tally)
}

fn seeds() -> Range<u64> {
    let text = std::env::var("SIMULATION_SEEDS").unwrap_or_else(|_| "0..60".into());
    let (from, to) = text.split_once("..").expect("a range, such as 0..60");
    from.parse().unwrap()..to.parse().unwrap()
}

#[test]
fn each_entry_applies_once_and_in_order_on_every_seed() {
    let mut seen = BTreeMap::<_, usize>::new();
    for seed in seeds() {
        let (result, tally) = run(seed, None);
        assert_eq!(result, Ok(()), "replay it with SIMULATION_SEEDS={seed}..{}", seed + 1);
        tally.into_iter().for_each(|(what, count)| *seen.entry(what).or_default() += count);
    }
    println!("seeds {:?}: {seen:?}", seeds());
    // A world in which nothing happens would keep every promise.
    for what in ["crash", "store reply lost", "reply lost", "replay", "unknown"] {
        assert!(seeds().count() < 60 || seen[what] > 0, "no seed saw {what}");
    }
}

#[test]
fn a_seed_always_plays_the_same() {
    assert_eq!(run(1, None), run(1, None));
}

#[test]
fn planted_faults_are_caught() {
    let caught = |plant, as_expected: fn(Broken) -> bool| {
        assert!(
            (0..30).filter_map(|seed| run(seed, Some(plant)).0.err()).any(as_expected),
            "{plant:?}"
        );
    };
    caught(Plant::ForgetsCrashedClaims, |broken| matches!(broken, Broken::Doubled(_)));
    caught(Plant::IgnoresOrder, |broken| broken == Broken::OutOfOrder);
    caught(Plant::RemovesRetries, |broken| matches!(broken, Broken::Lost(_)));
}
