//! Comparing a scenario with the one that had no fault.

use std::collections::BTreeSet;

use super::{
    Finding, Harm, Rehearsal,
    provider::Effect,
    scenario::{Mishap, Played},
};

/// Every cure for a write that the log did not see.
const LOG_IT: &str = "send it through a stack, from a task of `tower_steady::spawn` and not \
    `tokio::spawn`, or put it in `Operation::step` or `repeatable_step`";

pub(super) fn compare(rehearsal: &Rehearsal, plain: &Played, played: &Played) -> Vec<Finding> {
    let comparison = Comparison { rehearsal, plain, played };
    let routes: BTreeSet<_> =
        plain.effects.iter().chain(&played.effects).map(|it| &it.route).collect();
    let found = routes.into_iter().filter_map(|route| comparison.effects_on(route));
    let found =
        found.chain(comparison.rows()).chain(comparison.unlisted()).chain(comparison.stuck());
    found.map(|(harm, detail)| Finding { harm, fault: describe(played), detail }).collect()
}

struct Comparison<'a> {
    rehearsal: &'a Rehearsal,
    plain: &'a Played,
    played: &'a Played,
}

impl Comparison<'_> {
    fn effects_on(&self, route: &str) -> Option<(Harm, String)> {
        let [wanted, got] = [self.plain, self.played]
            .map(|it| it.effects.iter().filter(|effect| effect.route == route).collect::<Vec<_>>());
        let copies =
            |of: &Effect, all: &[&Effect]| all.iter().filter(|it| it.request == of.request).count();
        let counts =
            format!("effects of {route}: {}, and {} with no fault", got.len(), wanted.len());
        // One write may be doubled and another of the same route lost.
        if let Some(twice) = got.iter().find(|it| copies(it, &got) > copies(it, &wanted).max(1)) {
            let keys: BTreeSet<_> =
                got.iter().filter(|it| it.request == twice.request).map(|it| &it.key).collect();
            let cure = match (keys.len(), &twice.key) {
                (1, Some(_)) => "the provider ignores its key, so it is not safe to repeat".into(),
                (_, Some(_)) => format!("its copies had different keys, so {LOG_IT}"),
                (_, None) => format!("it had no key, so {LOG_IT}"),
            };
            Some((Harm::Doubled, format!("one {route} took effect twice; {cure}")))
        } else if self.took_another_branch() {
            None
        } else if got.len() > wanted.len() {
            let cure = "fall back only on a definite answer, and give alternatives one name";
            Some((Harm::Doubled, format!("{counts}; {cure}")))
        } else {
            let is_lost =
                got.len() < wanted.len() && self.played.error.is_none() && self.matters(wanted[0]);
            let cure = "check each reply's status, and return each error";
            is_lost.then(|| (Harm::Lost, format!("{counts}; {cure}")))
        }
    }

    /// Whether the work met a 429 by calling another route, as a saga does to undo its writes. Its
    /// effects may then rightly differ.
    fn took_another_branch(&self) -> bool {
        let is_new = |effect: &Effect| self.plain.effects.iter().all(|it| it.route != effect.route);
        self.played.mishap.throttles() && self.played.effects.iter().any(is_new)
    }

    fn rows(&self) -> impl Iterator<Item = (Harm, String)> {
        self.played.rows.iter().filter(|_| !self.took_another_branch()).filter_map(
            |(table, &got)| {
                let wanted = self.plain.rows.get(table).copied().unwrap_or(0);
                let counts =
                    format!("the table {table} has {got} rows, and {wanted} with no fault");
                let is_lost = got < wanted && self.played.error.is_none();
                match got > wanted {
                    true => Some((
                        Harm::Doubled,
                        format!("{counts}; write them in the operation's transaction"),
                    )),
                    false => is_lost.then(|| (Harm::Lost, format!("{counts}; return each error"))),
                }
            },
        )
    }

    fn unlisted(&self) -> impl Iterator<Item = (Harm, String)> {
        let effects = self.played.unlisted.iter().filter(|effect| self.matters(effect));
        effects.map(|it| &it.route).collect::<BTreeSet<_>>().into_iter().map(|route| {
            let detail = format!(
                "{route} took effect with no commit, and was not listed; {LOG_IT}, or tell \
                 `Rehearsal::harmless` of it"
            );
            (Harm::Unlisted, detail)
        })
    }

    fn stuck(&self) -> Option<(Harm, String)> {
        let Played { listed, mishap, first_error, error, .. } = self.played;
        let Some(listed) = listed.first() else {
            return error
                .as_ref()
                .map(|error| (Harm::Stuck, format!("it never finished: {error}")));
        };
        // No code can settle a write that was cut short and has no key, or an unmarked replay.
        let needs_operator =
            ["cannot be repeated", "not as a replay"].iter().any(|it| listed.reason.contains(it));
        let advice = match (mishap, first_error) {
            (Mishap::None, Some(error)) => format!("; its first run ended in: {error}"),
            (Mishap::None, None) => String::new(),
            _ if needs_operator && self.rehearsal.allows_stuck => return None,
            _ if needs_operator => "; if an operator may settle that, use `allowing_stuck`".into(),
            _ if error.is_some() && self.played.last_call.starts_with("DELETE") => {
                "; a DELETE whose reply was lost is sent again, so take its 404 as done".into()
            }
            _ => String::new(),
        };
        Some((Harm::Stuck, format!("it is listed, since {}{advice}", listed.reason)))
    }

    fn matters(&self, effect: &Effect) -> bool {
        !self.rehearsal.harmless_paths.iter().any(|path| effect.path.starts_with(path))
    }
}

fn describe(played: &Played) -> String {
    let request = |number: usize| {
        format!("request {} ({})", number + 1, played.calls.get(number).map_or("not made", |it| it))
    };
    match played.mishap {
        Mishap::None => "no fault".into(),
        Mishap::CrashBeforeCall(number) => format!("a crash before {}", request(number)),
        Mishap::CrashAfterCall(number) => format!("a crash after {}", request(number)),
        Mishap::LostReply(number) => format!("a lost reply to {}", request(number)),
        Mishap::LostReplies(number) => {
            format!("lost replies to {} and its retries", request(number))
        }
        Mishap::Throttled(number) => format!("a 429 for {} and its retries", request(number)),
        Mishap::ThrottledAndCrash(number) => {
            format!("a 429 for {}, and a crash before the commit", request(number))
        }
        Mishap::CrashBeforeCommit(number) => format!("a crash before commit {}", number + 1),
        Mishap::CrashAfterCommit(number) => format!("a crash after commit {}", number + 1),
    }
}
