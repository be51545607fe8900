//! Prints results as Markdown, and counts the targets met.

use crate::harness::{Entrant, Load, race};

/// What tower-steady's added cost must stay under.
#[derive(Clone, Copy)]
pub(crate) enum Target {
    None,
    /// This share of the fastest peer's added cost.
    OfFastest(f64),
    /// This share of the bare service's throughput, at least.
    Throughput(f64),
}

pub(crate) struct Table {
    /// Only rows whose names hold this are run.
    filter: Option<String>,
    pub(crate) met: usize,
    pub(crate) targets: usize,
}

impl Table {
    pub(crate) fn start(filter: Option<String>) -> Self {
        println!("| Work | Bare | Added | Fastest peer | Ratio |");
        println!("|---|--:|--:|--:|--:|");
        Self { filter, met: 0, targets: 0 }
    }

    /// The first entrant is the bare service, the second tower-steady, and the rest are peers.
    pub(crate) fn row(
        &mut self,
        work: &str,
        load: Load,
        target: Target,
        entrants: impl FnOnce() -> Vec<Entrant>,
    ) {
        let name = format!("{work}{}", load.describe());
        if self.filter.as_ref().is_some_and(|filter| !name.contains(filter)) {
            return;
        }
        let entrants = entrants();
        let times = race(load, &entrants);
        let (bare, ours) = (times[0], times[1]);
        let fastest = entrants.iter().zip(&times).skip(2).min_by(|a, b| a.1.total_cmp(b.1));
        let (peer, ratio) = fastest
            .map(|(peer, added)| (format!("{} {added:.0}", peer.name), ours / added))
            .unzip();
        let kept = bare / (bare + ours);
        let shown = ratio.map(|ratio| format!("{ratio:.2}")).unwrap_or_default();
        let result = match target {
            Target::None => shown,
            Target::OfFastest(share) => {
                format!("{shown}{} ({share})", self.count(ratio.is_some_and(|it| it <= share)))
            }
            Target::Throughput(share) => {
                let verdict = self.count(kept >= share);
                format!("{:.0}% of the bare rate{verdict} ({:.0}%)", kept * 100.0, share * 100.0)
            }
        };
        println!("| {name} | {bare:.0} | {ours:.0} | {} | {result} |", peer.unwrap_or_default());
    }

    /// Counts a target, and returns the words that say whether it was met.
    fn count(&mut self, is_met: bool) -> &'static str {
        self.targets += 1;
        self.met += usize::from(is_met);
        tower_steady_load::verdict(is_met)
    }
}
