//! The real layers, on a paused clock, against a simulated dependency in trouble.

mod capacity;
mod client;
pub mod generated;
mod peers;
mod rules;
mod run;
mod scenarios;
mod server;

pub use capacity::{capacity_scenarios, varied_scenarios};
pub use rules::Rule;
pub use run::{Step, Tally, run};
pub use scenarios::{Bound, Scenario, core_scenarios, further_scenarios};

#[cfg(test)]
mod tests {
    use super::*;

    /// Scenarios with these words have a cost at their onset that their bounds spread over the
    /// whole run. A third of the time is enough for the rest.
    const RUN_WHOLE: [&str; 6] =
        ["queue", "pause †", "outage", "slowdown", "500 clients", "limit resets"];

    fn check(scenarios: Vec<Scenario>) {
        for scenario in scenarios {
            let whole = RUN_WHOLE.iter().any(|word| scenario.name.to_lowercase().contains(word));
            let seconds = scenario.seconds / if whole { 1.0 } else { 3.0 };
            let tally = run(&Scenario { seconds, ..scenario }, Rule::Steady, 1);
            for bound in scenario.bounds {
                assert!(
                    bound.is_met(&tally),
                    "{}: {} is not {bound}",
                    scenario.name,
                    bound.figure(&tally)
                );
            }
        }
    }

    #[test]
    fn the_default_budget_meets_the_core_bounds() {
        check(core_scenarios());
    }

    #[test]
    fn the_defaults_meet_the_bounds_for_queues_and_replicas() {
        check(capacity_scenarios());
    }

    #[test]
    fn the_limit_holds_at_other_rates_and_deadlines_and_spares_healthy_dependencies() {
        let words = ["20 calls/s", "0.5 s deadline", "bypass", "Healthy"];
        let is_short = |scenario: &Scenario| words.iter().any(|word| scenario.name.contains(word));
        check(varied_scenarios().into_iter().filter(is_short).collect());
    }

    #[test]
    fn the_default_budget_meets_the_further_bounds() {
        check(further_scenarios());
    }

    #[test]
    fn hedging_cuts_a_slow_tail_for_little_load_and_adds_none_to_an_outage() {
        let short = |scenario| run(&Scenario { seconds: 10.0, ..scenario }, Rule::Steady, 1);
        let (mut plain, mut hedged) =
            (short(Scenario::slow_tail()), short(Scenario::slow_tail().hedged()));
        assert!(plain.latency(0.999) >= 5.0 * hedged.latency(0.999));
        assert!(hedged.load() <= 1.06, "{}", hedged.load());
        for outage in [Scenario::outage(), Scenario::hang()] {
            assert!(short(outage.hedged()).load() <= 1.01, "{}", outage.name);
        }
    }
}
