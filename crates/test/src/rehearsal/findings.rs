//! What a rehearsal found, by comparing each scenario with the one that had no fault.

use std::{collections::BTreeSet, error::Error, fmt};

use super::{
    Rehearsal,
    provider::Effect,
    scenario::{Mishap, Played},
};

/// How many findings are shown.
const MAX_SHOWN: usize = 20;

/// The kinds of things that a rehearsal finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Harm {
    /// A write took effect more often than it does with no fault.
    Doubled,
    /// The work finished, and a write took effect less often than it does with no fault.
    Lost,
    /// A write took effect, the work did not commit, and no unresolved operation listed it.
    Unlisted,
    /// The work did not finish, or is left for an operator.
    Stuck,
}

/// One thing that went wrong in one scenario.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// Its kind.
    pub harm: Harm,
    /// The scenario's fault, such as "a crash after call 2 (POST /charges)".
    pub fault: String,
    /// What happened.
    pub detail: String,
}

/// All that a rehearsal found. It prints a line for each.
#[derive(Clone, PartialEq, Eq)]
pub struct Findings(pub Vec<Finding>);

pub(super) fn compare(rehearsal: &Rehearsal, plain: &Played, played: &Played) -> Vec<Finding> {
    let mut found = Vec::new();
    let routes: BTreeSet<_> =
        plain.effects.iter().chain(&played.effects).map(|it| &it.route).collect();
    for route in routes {
        let [wanted, got] = [plain, played].map(|it| count(it, |effect| effect.route == *route));
        // One write may be doubled and another of the same route lost.
        let is_doubled = |effect: &Effect| {
            let [wanted, got] =
                [plain, played].map(|it| count(it, |it| it.request == effect.request));
            effect.route == *route && got > wanted.max(1)
        };
        let detail = format!("{route} took effect {got} times, and {wanted} with no fault");
        if got > wanted {
            found.push((Harm::Doubled, detail));
        } else if played.effects.iter().any(is_doubled) {
            found.push((Harm::Doubled, format!("one {route} took effect twice")));
        } else if got < wanted && played.error.is_none() {
            found.push((Harm::Lost, detail));
        }
    }
    let matters =
        |it: &&Effect| !rehearsal.harmless_paths.iter().any(|path| it.path.starts_with(path));
    for route in played.unlisted.iter().filter(matters).map(|it| &it.route).collect::<BTreeSet<_>>()
    {
        let detail = format!(
            "{route} took effect with no commit, and was not listed; send it through a stack or \
             in a step, or tell `Rehearsal::harmless` of it"
        );
        found.push((Harm::Unlisted, detail));
    }
    let is_plain = played.mishap == Mishap::None;
    match (played.listed.first(), &played.error) {
        (Some(_), _) if rehearsal.allows_stuck && !is_plain => {}
        (Some(listed), _) => {
            let calls: Vec<_> = listed.calls.iter().map(|call| &*call.step).collect();
            let ended =
                played.error.as_ref().map(|error| format!("; its last run ended in: {error}"));
            let detail = format!("it is listed with {calls:?}, since {}", listed.reason);
            found.push((Harm::Stuck, detail + &ended.unwrap_or_default()));
        }
        (None, Some(error)) => found.push((Harm::Stuck, format!("it never finished: {error}"))),
        (None, None) => {}
    }
    let finding = |(harm, detail)| Finding { harm, fault: describe(played), detail };
    found.into_iter().map(finding).collect()
}

fn count(played: &Played, is_counted: impl Fn(&Effect) -> bool) -> usize {
    played.effects.iter().filter(|effect| is_counted(effect)).count()
}

fn describe(played: &Played) -> String {
    let call = |number: usize| {
        format!("call {} ({})", number + 1, played.calls.get(number).map_or("not made", |it| it))
    };
    match played.mishap {
        Mishap::None => "no fault".into(),
        Mishap::CrashBeforeCall(number) => format!("a crash before {}", call(number)),
        Mishap::CrashAfterCall(number) => format!("a crash after {}", call(number)),
        Mishap::LostReply(number) => format!("a lost reply to {}", call(number)),
        Mishap::LostReplies(number) => format!("lost replies to {} and its retries", call(number)),
        Mishap::CrashBeforeCommit(number) => format!("a crash before commit {}", number + 1),
        Mishap::CrashAfterCommit(number) => format!("a crash after commit {}", number + 1),
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Finding { harm, fault, detail } in self.0.iter().take(MAX_SHOWN) {
            write!(f, "\n{harm:?}, with {fault}: {detail}")?;
        }
        match self.0.len().saturating_sub(MAX_SHOWN) {
            0 => Ok(()),
            more => write!(f, "\nand {more} more"),
        }
    }
}

/// The same as `Display`, since `unwrap` and `main` print this.
impl fmt::Debug for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error for Findings {}
