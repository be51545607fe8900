//! Retry rules side by side, in every scenario: `cargo bench --bench storms [-- WORD]`.
//!
//! With a word, it runs only the scenarios whose names contain it. The plots go to `docs/`.

mod plot;

use std::{env, error::Error, path::Path, thread};

use tower_steady_benches::storms::{Rule, Scenario, Tally, core_scenarios, further_scenarios, run};

const SEEDS: u64 = 5;

fn main() -> Result<(), Box<dyn Error>> {
    let word = env::args().skip(1).find(|arg| !arg.starts_with('-')).unwrap_or_default();
    // The further scenarios' limits only guard against getting worse, so they are counted apart.
    let (mut targets, mut guards) = (Vec::new(), Vec::new());
    println!("Cells are % of calls failed / attempts per call, over {SEEDS} seeds.");
    let tables = [
        (core_scenarios(), "Must reach", &mut targets),
        (further_scenarios(), "Guard", &mut guards),
    ];
    for (scenarios, heading, results) in tables {
        println!("\n| Scenario | {} | {heading} |", Rule::ALL.map(Rule::name).join(" | "));
        println!("{}|", "|---".repeat(Rule::ALL.len() + 2));
        for scenario in scenarios.iter().filter(|scenario| scenario.name.contains(&word)) {
            let tallies = thread::scope(|scope| {
                let runs = Rule::ALL.map(|rule| scope.spawn(move || run(scenario, rule, SEEDS)));
                runs.map(|run| run.join().expect("the run has already reported its panic"))
            });
            print_row(scenario, &tallies, results);
            draw(scenario, &tallies)?;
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

fn print_row(scenario: &Scenario, tallies: &[Tally; 6], targets: &mut Vec<bool>) {
    let [.., ours] = tallies;
    let cells = tallies.each_ref().map(|tally| {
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
        "| {} | {} | {} |",
        scenario.name,
        cells.join(" | "),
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

fn draw(scenario: &Scenario, tallies: &[Tally]) -> Result<(), Box<dyn Error>> {
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs");
    if scenario.name == Scenario::restarts().name {
        let title = "The dependency restarts from 5 s to 6.5 s";
        plot::draw(&docs.join("budgets-restart.svg"), title, 4.0..10.0, 1, tallies)?;
    } else if scenario.name == Scenario::slowdown().name {
        let title = "A queue at 85% load runs at a third of its speed for the first 10 s";
        plot::draw(&docs.join("budgets-slowdown.svg"), title, 0.0..120.0, 10, tallies)?;
    }
    Ok(())
}
