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

#[derive(Default)]
pub(crate) struct Table {
    /// Only rows whose names hold this are run.
    pub(crate) filter: Option<String>,
    pub(crate) met: usize,
    pub(crate) targets: usize,
}

impl Table {
    pub(crate) fn section(&self, title: &str) {
        println!("\n### {title}\n");
        println!("| Work | Threads | Bare | tower-steady | Peers | Of the fastest | Must reach |");
        println!("|---|---|--:|--:|---|--:|---|");
    }

    /// The first entrant is the bare service, the second tower-steady, and the rest are peers.
    pub(crate) fn row(
        &mut self,
        work: &str,
        load: Load,
        target: Target,
        entrants: impl FnOnce() -> Vec<Entrant>,
    ) {
        let name = format!("{work} | {}", load.describe());
        if self.filter.as_ref().is_some_and(|filter| !name.contains(filter)) {
            return;
        }
        let entrants = entrants();
        let times = race(load, &entrants);
        let (bare, ours) = (times[0], times[1]);
        let peers: Vec<_> =
            entrants.iter().zip(&times).skip(2).map(|(peer, time)| (peer.name, *time)).collect();
        let fastest = peers.iter().map(|peer| peer.1).reduce(f64::min);
        let verdict = match target {
            Target::None => None,
            Target::OfFastest(share) => {
                Some((share.to_string(), fastest.is_some_and(|peer| ours <= peer * share)))
            }
            Target::Throughput(share) => {
                let kept = bare / (bare + ours);
                Some((
                    format!("{:.0}% of bare (has {:.1}%)", share * 100.0, kept * 100.0),
                    kept >= share,
                ))
            }
        };
        let verdict = verdict.map_or_else(String::new, |(target, met)| {
            self.targets += 1;
            self.met += usize::from(met);
            format!("{target}: {}", if met { "met" } else { "**missed**" })
        });
        let peers: Vec<_> =
            peers.iter().map(|(name, added)| format!("{name} {added:.0}")).collect();
        let ratio = fastest.map_or_else(String::new, |fastest| format!("{:.2}", ours / fastest));
        println!("| {name} | {bare:.0} | {ours:.0} | {} | {ratio} | {verdict} |", peers.join(", "));
    }
}
