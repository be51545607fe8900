//! Retry rules side by side, in every scenario: `cargo bench --bench storms [-- WORD --alone --quick]`.
//!
//! With a word, it runs only the scenarios whose names contain it, and with `--alone` only this
//! project's rule. `--quick` uses one seed. The word `clients` runs the tables of whole clients.
//! `Generated` runs the generated dependencies, and `--misses` describes those that miss a target.
//! The plot goes to `docs/`.

mod plot;

use std::{env, error::Error, path::Path, thread};

use tower_steady_benches::storms::{
    Rule, Scenario, Tally, capacity_scenarios, core_scenarios, further_scenarios,
    generated::{Figures, Trouble},
    run, varied_scenarios,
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
    if "Generated".contains(&word) {
        print_generated(&mut targets);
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

fn print_generated(targets: &mut Vec<bool>) {
    println!(
        "\n| Generated dependencies | Missed | Of | Worst | May miss |\n|---|---|---|---|---|"
    );
    let mut row = |name, figures: &Figures, percent: Option<usize>, excess: fn(f64) -> f64| {
        let (missed, all) = (figures.those(|it| excess(it) > 0.0), figures.0.len());
        let each = figures.0.iter().map(|&(figure, _)| figure);
        let worst = each.max_by(|&a, &b| excess(a).total_cmp(&excess(b))).unwrap_or_default();
        let allowed = percent.map(|percent| percent * all / 100);
        targets.extend(allowed.map(|allowed| missed.len() <= allowed));
        let allowed = allowed.map(|count| count.to_string()).unwrap_or_default();
        println!("| {name} | {} | {all} | {worst:.1} | {allowed} |", missed.len());
        if env::args().any(|arg| arg == "--misses") && !allowed.is_empty() {
            missed.iter().for_each(|(figure, it)| eprintln!("{figure:.1}: {it:?}"));
        }
    };
    row("No incident: no refusal", &Figures::refusals(), Some(0), |refused| refused);
    let harm = Figures::harm(Trouble::Incident);
    row("After an incident: within 0.5 points of bare", &harm, Some(1), |points| points - 0.5);
    row("After an incident: within 5 points of bare", &harm, Some(0), |points| points - 5.0);
    let harm = Figures::harm(Trouble::SlowForGood);
    row("Slow for good: within 5 points of bare", &harm, Some(1), |points| points - 5.0);
    let harm = Figures::harm(Trouble::HungRoute);
    row("A route hangs: within 0.5 points of bare", &harm, Some(1), |points| points - 0.5);
    let served = Figures::capacity_served();
    row("Lasting overload: 85% of capacity", &served, Some(5), |percent| 85.0 - percent);
    row("Lasting overload: 95% of capacity", &served, None, |percent| 95.0 - percent);
    let served = served.of_busy_clients();
    row("Lasting overload, busy clients: 85% of capacity", &served, Some(5), |it| 85.0 - it);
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
