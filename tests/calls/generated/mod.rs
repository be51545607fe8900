//! The six invariants of an operation, on generated handlers and faults.
//!
//! By default each leaf is tried with a sample of the namings, the providers and the other leaves.
//! `STEADY_PROGRAMS` has them all tried, and sets how many large programs are sampled.

mod handler;
mod program;
mod world;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::TryStreamExt;
use itertools::iproduct;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tokio::time::sleep;
use tower::{Layer, service_fn};
use tower_steady::{
    Policy,
    dedupe::{Dedupe, Unresolved},
    once::{Resolution, RunOnce, Task},
};

use self::{
    handler::{Handler, Told},
    program::{Fate, NAMES, Node, Program, leaves},
    world::{Fault, Planned, Process, Provider, World},
};
use crate::{bank::Transport, support::secs};

const FAULTS: [Fault; 3] = [Fault::CrashBefore, Fault::CrashAfter, Fault::LostReply];
const RETENTION: Duration = secs(86_400);
/// Faults come in the first runs only, and the operation must finish by the last.
const FAULTY_RUNS: usize = 3;
const MAX_RUNS: usize = FAULTY_RUNS + 6;

#[derive(Debug)]
struct Scenario<'a> {
    program: &'a Program,
    provider: Provider,
    faults: Vec<Planned>,
    seed: u64,
}

fn providers() -> Vec<Provider> {
    let provider = |(replays_refusals, scopes_keys_by_account)| Provider {
        replays_refusals,
        scopes_keys_by_account,
    };
    iproduct!([true, false], [true, false]).map(provider).collect()
}

fn tasks(process: Process) -> RunOnce {
    RunOnce::new(Dedupe::transactional(process), "billing", RETENTION).unwrap()
}

impl Scenario<'_> {
    /// Plays it, checks each invariant, and returns how many points its first run had.
    fn check(&self) -> usize {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        runtime.unwrap().block_on(self.play())
    }

    async fn play(&self) -> usize {
        let world = World::new(self.provider, self.faults.clone(), self.seed);
        let (mut points, mut told, mut last_error) = (None, None, String::new());
        for _ in 0..=self.operators_allowed() {
            for _ in 0..MAX_RUNS {
                let ended = self.live(&world, &mut told).await;
                points.get_or_insert(world.books().points);
                sleep(secs(4)).await;
                let listed = list(&world).await;
                self.check_effects(&world, &listed);
                match ended {
                    Ok(()) => {
                        self.check_finished(&world, told.expect("a run has succeeded"), &listed);
                        return points.unwrap();
                    }
                    Err(error) => last_error = error,
                }
            }
            operate(&world).await;
        }
        let listed = list(&world).await;
        let asks_for_names = listed.iter().any(|it| it.reason.contains("name separate calls"));
        assert!(
            self.needs_names() && asks_for_names,
            "it never finishes: {last_error}\n{listed:?}\n{self:?}"
        );
        points.unwrap()
    }

    /// An unnamed fallback may have been made for either of two failures, so neither is tried again.
    fn needs_names(&self) -> bool {
        let leaves = self.program.root.leaves(String::new());
        let has = |is_it: fn(&Node) -> bool| leaves.iter().any(|(_, leaf)| is_it(leaf));
        // A price's read is such a failure if its reply is lost.
        let loses_price = has(|leaf| matches!(leaf, Node::Price))
            && self.faults.iter().any(|(_, _, fault)| matches!(fault, Fault::LostReply));
        self.program.names[1].is_none()
            && (loses_price
                || has(|leaf| {
                    matches!(leaf, Node::Call(Fate::ThrottledAtFirst) | Node::BatchOfSteps)
                }))
            && has(|leaf| matches!(leaf, Node::Fallback(Fate::ThrottledAtFirst)))
    }

    /// One process, and one delivery.
    async fn live(&self, world: &Arc<World>, told: &mut Option<Told>) -> Result<(), String> {
        let process = world.start_process();
        let (tasks, calls) = (tasks(process.clone()), process.clone());
        let transport = Transport::new(service_fn(move |request| calls.clone().call(request)));
        let policy = Policy::new("bank").dedupe_window(RETENTION).max_attempts(1);
        let client = policy.build().unwrap().layer(transport);
        let name = self.program.names[usize::from(world.run() > 1)];
        let token = if self.program.names[0] == self.program.names[1] { world.run() } else { 0 };
        let work = async |operation| {
            let handler = Handler { operation, client, process, world: world.clone(), name, token };
            *told = Some(handler.run(&self.program.root, "p".into()).await?);
            handler.operation.transaction().await?;
            Ok(())
        };
        let life = async {
            let task = Task::new("acme", "sub-1".parse().unwrap());
            let ended = tasks.run(&task, work).await.into_result();
            tasks.dedupe().drain().await;
            ended.map_err(|reason| reason.to_string())
        };
        tokio::select! { biased; () = world.crash.notified() => Err("crashed".into()), ended = life => ended }
    }

    /// How often an operator may be needed: once for each thing of which no client can know
    /// whether it applied, and which must not be followed by another if it did.
    fn operators_allowed(&self) -> usize {
        let is_named = self.program.names.iter().any(Option::is_some);
        let leaves = self.program.root.leaves(String::new());
        let may_need_one = leaves.iter().filter(|(_, leaf)| match leaf {
            Node::Unseen { has_key } => !has_key,
            // A resend's refusal says nothing of the first send, unless it is a replay.
            Node::Fallback(Fate::Declined) => is_named && !self.provider.replays_refusals,
            _ => false,
        });
        if self.faults.is_empty() { 0 } else { may_need_one.count() }
    }

    /// What must hold after every run.
    fn check_effects(&self, world: &World, listed: &[Unresolved]) {
        let books = world.books();
        for (place, leaf) in self.program.root.leaves("p".into()) {
            let applied = books.effects.iter().filter(|(write, _)| write.place == place).count();
            assert!(
                applied <= leaf.intended(),
                "{place} is doubled: {:?}\n{self:?}",
                books.effects
            );
        }
        let calls = || listed.iter().flat_map(|operation| &operation.calls);
        for (write, key) in books.effects.iter().filter(|_| books.commits == 0) {
            let has_key = |key: &String| {
                calls().any(|it| it.key.as_ref().is_some_and(|it| it.as_str() == key))
            };
            let is_listed = key.as_ref().is_some_and(has_key)
                || calls().any(|it| it.key.is_none() && it.step.starts_with(&write.place));
            assert!(is_listed, "{write:?} is not listed\n{self:?}");
        }
        assert!(
            books.commits == 0 || listed.is_empty(),
            "finished, yet listed: {listed:?}\n{self:?}"
        );
        for (write, key) in &books.arrivals {
            let is_shared = books.arrivals.iter().any(|other| other.1 == *key && other.0 != *write);
            assert!(!is_shared, "two calls share the key of {write:?}\n{self:?}");
        }
        assert!(!books.was_held_while_waiting, "a connection was held\n{self:?}");
        assert!(!books.has_stored_a_token, "a credential was stored\n{self:?}");
    }

    fn check_finished(&self, world: &World, told: Told, listed: &[Unresolved]) {
        let books = world.books();
        assert_eq!((books.commits, listed.len()), (1, 0), "{self:?}");
        for (write, effect) in &told {
            assert_eq!(*write, books.effects[*effect].0, "it got another call's reply\n{self:?}");
        }
        let replies: BTreeSet<_> = told.iter().map(|(_, effect)| effect).collect();
        let leaves = self.program.root.leaves("p".into());
        let intended: usize = leaves.iter().map(|(_, leaf)| leaf.intended()).sum();
        assert_eq!([told.len(), replies.len(), books.effects.len()], [intended; 3], "{self:?}");
        // Listing has deleted whatever a crash left of the log.
        assert_eq!(world.store.len(), 1, "only the record is left\n{self:?}");
        let limit = 4096 * (books.arrivals.len() + 4 * (books.run + leaves.len()));
        assert!(books.bytes_written < limit, "{} bytes\n{self:?}", books.bytes_written);
    }
}

async fn list(world: &Arc<World>) -> Vec<Unresolved> {
    tasks(world.operator()).dedupe().unresolved("once/billing").try_collect().await.unwrap()
}

/// Looks each unknown call up at the provider, says what became of it, and lets the task run again.
async fn operate(world: &Arc<World>) {
    let dedupe = tasks(world.operator()).dedupe().clone();
    for Unresolved { id, calls, .. } in list(world).await {
        for call in calls.iter().filter(|call| call.outcome.is_unknown()) {
            let key = call.key.as_ref().map(|key| key.as_str().to_owned());
            let effect = world.books().effects.iter().position(|(write, applied_under)| {
                if key.is_some() { *applied_under == key } else { write.place == call.step }
            });
            let found = match effect {
                None => Resolution::NotApplied,
                Some(_) if key.is_some() => continue,
                Some(effect) => Resolution::Finished(effect),
            };
            assert!(dedupe.resolve_call(&id, call.number, found).await.unwrap());
        }
        dedupe.rerun(&id).await.unwrap();
    }
}

/// Plays `program` with no fault, and then with each fault at each point. Returns how many that is.
fn check_every_point(program: &Program, provider: Provider, seed: u64) -> usize {
    let points = Scenario { program, provider, faults: Vec::new(), seed }.check();
    for (point, fault) in iproduct!(0..points, FAULTS) {
        Scenario { program, provider, faults: vec![(1, point, fault)], seed }.check();
    }
    1 + points * FAULTS.len()
}

fn long_form() -> Option<u64> {
    std::env::var("STEADY_PROGRAMS").ok().map(|count| count.parse().unwrap())
}

#[test]
fn each_leaf_survives_every_fault_at_every_point() {
    let mut scenarios = 0;
    for (number, (root, names, provider)) in iproduct!(leaves(), NAMES, providers()).enumerate() {
        if long_form().is_some() || number % 5 == 0 {
            scenarios += check_every_point(&Program { root, names }, provider, 0);
        }
    }
    println!("{scenarios} scenarios");
}

fn check_pairs(join: fn(Vec<Node>) -> Node) {
    let mut scenarios = 0;
    for (seed, (names, first, second)) in iproduct!(NAMES, leaves(), leaves()).enumerate() {
        let random = &mut SmallRng::seed_from_u64(seed as u64);
        let provider = providers()[random.random_range(0..4)];
        if long_form().is_some() || random.random_ratio(1, 64) {
            let program = Program { root: join(vec![first, second]), names };
            scenarios += check_every_point(&program, provider, seed as u64);
        }
    }
    println!("{scenarios} scenarios");
}

#[test]
fn each_sequence_of_two_survives_every_fault_at_every_point() {
    check_pairs(Node::Sequence);
}

#[test]
fn each_concurrent_pair_survives_every_fault_at_every_point() {
    check_pairs(Node::Concurrent);
}

/// The names say that the two are separate, so work that then fails for a batch's line tries both.
#[test]
fn a_fallback_with_a_name_of_its_own_survives_every_fault_at_every_point() {
    let is_batch = |leaf: &Node| matches!(leaf, Node::Batch | Node::BatchOfSteps);
    for next in leaves().into_iter().filter(|leaf| !is_batch(leaf)) {
        let root = Node::Sequence(vec![Node::Failover, next]);
        check_every_point(&Program { root, names: NAMES[1] }, providers()[0], 0);
    }
}

#[test]
fn large_programs_survive_faults_in_several_runs() {
    for seed in 0..long_form().unwrap_or(100) {
        let random = &mut SmallRng::seed_from_u64(seed);
        let program =
            &Program { root: Node::random(random, 3), names: NAMES[random.random_range(0..4)] };
        let provider = providers()[random.random_range(0..4)];
        let points = Scenario { program, provider, faults: Vec::new(), seed }.check();
        let mut fault =
            |run| (run, random.random_range(0..points), FAULTS[random.random_range(0..3)]);
        let faults = (1..=FAULTY_RUNS).flat_map(|run| [fault(run), fault(run)]).collect();
        Scenario { program, provider, faults, seed }.check();
    }
}
