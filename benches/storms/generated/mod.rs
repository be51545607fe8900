//! Generated dependencies, each called by the default stack and by a bare client with the same
//! deadline on the same arrivals.
//!
//! `STEADY_SEEDS=1000..3000` chooses the seeds, and lifts the cap on traffic that keeps CI quick.
//! With it, `STEADY_WIDE=1` draws from wider ranges.

mod dependency;
mod run;

use std::{env, ops::Range};

pub use self::dependency::{Dependency, Trouble};
use self::{
    dependency::Ranges,
    run::{Client, run},
};

const QUICK_SEEDS: Range<u64> = 0..100;

/// One figure for each generated dependency.
#[derive(Debug)]
pub struct Figures(pub Vec<(f64, Dependency)>);

impl Figures {
    /// With no incident: the calls that the stack refused.
    pub fn refusals() -> Self {
        Self::of(Trouble::None, |it| run(it, Client::Stack).refused as f64)
    }

    /// After an incident: how many points more of its calls the stack failed than the bare client.
    pub fn harm(trouble: Trouble) -> Self {
        Self::of(trouble, |it| {
            run(it, Client::Stack).percent_failed() - run(it, Client::Bare).percent_failed()
        })
    }

    /// In a lasting overload: the percent of capacity that was served in time.
    pub fn capacity_served() -> Self {
        Self::of(Trouble::Overload, |it| {
            let span = it.counted.end - it.counted.start;
            100.0 * run(it, Client::Stack).worked as f64 / (it.capacity() * span)
        })
    }

    fn of(trouble: Trouble, figure: impl Fn(&Dependency) -> f64) -> Self {
        let long = if env::var_os("STEADY_WIDE").is_some() { Ranges::WIDE } else { Ranges::USUAL };
        let (seeds, ranges) = match env::var("STEADY_SEEDS") {
            Ok(seeds) => (parse_range(&seeds).expect("STEADY_SEEDS is like 0..500"), long),
            Err(_) => (QUICK_SEEDS, Ranges::QUICK),
        };
        let dependencies = seeds.map(|seed| Dependency::generate(seed, trouble, &ranges));
        Self(dependencies.map(|it| (figure(&it), it)).collect())
    }

    /// Keeps the overloads in which each client's share of capacity is 20 calls a deadline or more.
    /// A quieter client may get no answer at all while the queue grows.
    pub fn of_busy_clients(mut self) -> Self {
        self.0.retain(|(_, it)| it.capacity() >= 20.0 * it.clients as f64);
        self
    }

    /// The dependencies whose figure `is_bad`.
    pub fn those(&self, is_bad: impl Fn(f64) -> bool) -> Vec<&(f64, Dependency)> {
        self.0.iter().filter(|(figure, _)| is_bad(*figure)).collect()
    }
}

fn parse_range(text: &str) -> Option<Range<u64>> {
    let (start, end) = text.split_once("..")?;
    Some(start.parse().ok()?..end.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_at_most(percent: usize, figures: &Figures, is_bad: impl Fn(f64) -> bool) {
        let (bad, all) = (figures.those(is_bad), figures.0.len());
        let list: Vec<_> = bad.iter().map(|(figure, it)| format!("{figure:.1}: {it:?}")).collect();
        assert!(100 * bad.len() <= percent * all, "{} of {all}:\n{}", bad.len(), list.join("\n"));
    }

    #[test]
    fn with_no_incident_nothing_is_refused() {
        assert_at_most(0, &Figures::refusals(), |refused| refused > 0.0);
    }

    #[test]
    fn after_an_incident_the_stack_does_no_worse_than_a_bare_client() {
        let harm = Figures::harm(Trouble::Incident);
        assert_at_most(1, &harm, |points| points > 0.5);
        assert_at_most(0, &harm, |points| points > 5.0);
    }

    #[test]
    fn a_dependency_that_turns_slow_for_good_is_soon_left_alone() {
        assert_at_most(1, &Figures::harm(Trouble::SlowForGood), |points| points > 5.0);
    }

    #[test]
    fn a_route_that_hangs_does_not_get_the_healthy_ones_refused() {
        let harm = Figures::harm(Trouble::HungRoute);
        assert_at_most(2, &harm, |points| points > 0.5);
    }

    /// Quiet clients see too few answers to tell a queue from an outage, and are left unlimited. The
    /// quick form has many of them, since it caps traffic. The aim is 5 misses in 100 for all
    /// clients, and the first bound only guards what has been reached.
    #[test]
    fn a_lasting_overload_is_served_at_nearly_all_of_capacity() {
        let served = Figures::capacity_served();
        assert_at_most(25, &served, |percent| percent < 85.0);
        assert_at_most(5, &served.of_busy_clients(), |percent| percent < 85.0);
    }
}
