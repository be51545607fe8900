//! Retry rules side by side, in every scenario: `cargo bench --bench storms [-- WORD --alone --quick]`.
//!
//! With a word, it runs only the scenarios whose names contain it, and with `--alone` only this
//! project's rule. `--quick` uses one seed. The word `clients` runs the tables of whole clients.
//! The plot goes to `docs/`.

mod plot;

use std::{env, error::Error, path::Path, thread};

use tower_steady_benches::storms::{
    Rule, Scenario, Tally, capacity_scenarios, core_scenarios, further_scenarios, run,
    varied_scenarios,
};

const SEEDS: u64 = 5;

fn main() -> Result<(), Box<dyn Error>> {
    let word = env::args().skip(1).find(|arg| !arg.starts_with('-')).unwrap_or_default();
    let alone = env::args().any(|arg| arg == "--alone");
    let seeds = if env::args().any(|arg| arg == "--quick") { 1 } else { SEEDS };
    // The further scenarios' limits only guard against getting worse, so they are counted apart.
    let (mut targets, mut guards) = (Vec::new(), Vec::new());
    println!("Cells are % of calls failed / attempts per call, over {seeds} seeds.");
    let tables = [
        (core_scenarios(), &Rule::BUDGETS[..], "Must reach"),
        (capacity_scenarios(), &Rule::CLIENTS, "Must reach"),
        (further_scenarios(), &Rule::BUDGETS, "Guard"),
        (varied_scenarios(), &Rule::CLIENTS, "Guard"),
    ];
    for (scenarios, rules, heading) in tables {
        let is_chosen =
            |it: &&Scenario| it.name.contains(&word) || word == "clients" && rules == Rule::CLIENTS;
        let rules = if alone { &[Rule::Steady] } else { rules };
        let results = if heading == "Guard" { &mut guards } else { &mut targets };
        let names: Vec<_> = rules.iter().map(|rule| rule.name()).collect();
        println!("\n| Scenario | {} | Capacity forces | {heading} |", names.join(" | "));
        println!("{}|", "|---".repeat(rules.len() + 3));
        for scenario in scenarios.iter().filter(is_chosen) {
            let tallies = thread::scope(|scope| {
                let start = |&rule| scope.spawn(move || run(scenario, rule, seeds));
                let runs: Vec<_> = rules.iter().map(start).collect();
                let tallies =
                    runs.into_iter().map(|run| run.join().expect("it has reported its panic"));
                tallies.collect::<Vec<_>>()
            });
            print_row(scenario, &tallies, results);
            if !alone && scenario.name == Scenario::sustained_overload().name {
                let path =
                    Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/budgets-overload.svg");
                let title = "A queue is offered twice what it can serve";
                plot::draw(&path, title, 0.0..120.0, 10, &tallies)?;
            }
        }
    }
    if "Hedging".contains(&word) {
        print_hedging(&mut targets);
    }
    println!();
    for (name, results) in [("guards held", guards), ("targets met", targets)] {
        println!("{name}: {} of {}", results.iter().filter(|met| **met).count(), results.len());
    }
    Ok(())
}

fn print_row(scenario: &Scenario, tallies: &[Tally], targets: &mut Vec<bool>) {
    let Some(ours) = tallies.last() else { return };
    let cells = tallies.iter().map(|tally| {
        let failed = tally.percent_failed();
        let decimals =
            [10.0, 1.0, 0.1].iter().filter(|&&step| failed > 0.0 && failed < step).count();
        format!("{failed:.decimals$} / {:.2}", tally.load())
    });
    let bounds = scenario.bounds.iter().map(|bound| {
        targets.push(bound.is_met(ours));
        let verdict = if bound.is_met(ours) { "" } else { " MISSED" };
        format!("{bound} ({:.3}){verdict}", bound.figure(ours))
    });
    println!(
        "| {} | {} | {} | {} |",
        scenario.name,
        cells.collect::<Vec<_>>().join(" | "),
        scenario.forced.map(|percent| percent.to_string()).unwrap_or_default(),
        bounds.collect::<Vec<_>>().join(", ")
    );
}

fn print_hedging(targets: &mut Vec<bool>) {
    let hedged = |scenario: Scenario| run(&scenario.hedged(), Rule::Steady, SEEDS);
    let (mut plain, mut tail) =
        (run(&Scenario::slow_tail(), Rule::Steady, SEEDS), hedged(Scenario::slow_tail()));
    let [before, after] = [plain.latency(0.999), tail.latency(0.999)].map(|seconds| seconds * 1e3);
    let [load, outage, hang] =
        [tail.load(), hedged(Scenario::outage()).load(), hedged(Scenario::hang()).load()];
    println!(
        "\nHedging at p95, 1% slow tail: p99.9 {before:.0} ms -> {after:.0} ms, load {load:.3}"
    );
    println!("Hedging in an outage: load {outage:.3} with 503s, {hang:.3} with timeouts");
    targets.extend([before >= 5.0 * after, load <= 1.06, outage <= 1.01, hang <= 1.01]);
}
