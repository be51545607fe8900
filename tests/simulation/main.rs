//! Clients, a gateway and two servers on a simulated network that partitions, delays and crashes.
//!
//! `SIMULATION_SEEDS=0..100000` picks the seeds, and `SIMULATION_SEEDS=17..18` replays one.

mod bank;
mod client;
mod ledger;
mod network;
mod server;
mod store;
mod world;

use std::{collections::BTreeMap, env, ops::Range};

use ledger::Broken;
use world::{Plant, run};

fn seeds() -> Range<u64> {
    let text = env::var("SIMULATION_SEEDS").unwrap_or_else(|_| "0..200".into());
    let parse = |(from, to): (&str, &str)| Some(from.parse().ok()?..to.parse().ok()?);
    text.split_once("..").and_then(parse).expect("SIMULATION_SEEDS is a range, such as 0..200")
}

#[test]
fn every_promise_holds_on_every_seed() {
    let mut seen = BTreeMap::<_, usize>::new();
    for seed in seeds() {
        let ledger = run(seed, None);
        if let Some(broken) = ledger.broken().first() {
            let replay = format!("SIMULATION_SEEDS={seed}..{}", seed + 1);
            panic!("{}\nseed {seed}: {broken:?}. Replay it with {replay}", ledger.story.join("\n"));
        }
        ledger.tally.iter().for_each(|(&what, count)| *seen.entry(what).or_default() += count);
    }
    println!("seeds {:?}: {seen:#?}", seeds());
    // A world in which nothing happens would keep every promise.
    if seeds().count() >= 200 {
        for what in [
            "succeeded",
            "failed",
            "not-sent",
            "unknown",
            "replay",
            "repeat",
            "budget",
            "hedge",
            "grpc success",
            "charge replay",
            "diverged",
            "unresolved charge",
        ] {
            assert!(seen.contains_key(what), "no seed saw {what}");
        }
    }
}

#[test]
fn a_seed_replays_the_same() {
    for seed in seeds().take(20) {
        assert_eq!(run(seed, None).story, run(seed, None).story, "seed {seed}");
    }
}

fn assert_caught(plant: Plant, expected: fn(&Broken) -> bool) {
    let seed = (0..200).find(|&seed| run(seed, Some(plant)).broken().iter().any(expected));
    println!("{plant:?} is caught by seed {}", seed.expect("no seed caught it"));
}

#[test]
fn a_new_key_for_each_attempt_is_caught() {
    assert_caught(Plant::NewKeyPerAttempt, |broken| matches!(broken, Broken::AppliedTwice { .. }));
}

#[test]
fn a_record_written_after_the_commit_is_caught() {
    assert_caught(Plant::RecordAfterCommit, |broken| matches!(broken, Broken::AppliedTwice { .. }));
}

#[test]
fn unknown_overwritten_by_a_later_error_is_caught() {
    assert_caught(Plant::LastErrorWins, |broken| matches!(broken, Broken::DeniedEffect { .. }));
}

#[test]
fn a_charge_that_is_not_logged_is_caught() {
    assert_caught(Plant::UnloggedCharge, |broken| matches!(broken, Broken::ChargedTwice { .. }));
    assert_caught(Plant::UnloggedCharge, |broken| matches!(broken, Broken::UntracedCharge { .. }));
}

#[test]
fn a_budget_that_is_too_large_is_caught() {
    assert_caught(Plant::LooseBudget, |broken| matches!(broken, Broken::OverAllowance { .. }));
}

#[test]
fn a_deadline_that_is_too_long_is_caught() {
    assert_caught(Plant::LooseDeadline, |broken| matches!(broken, Broken::LateAttempt { .. }));
}
