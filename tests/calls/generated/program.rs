//! Handlers, as data, and what each means to do.

use rand::{RngExt, rngs::SmallRng};

/// What the provider does with a write that it has not applied.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fate {
    Applied,
    Declined,
    /// In the first run only.
    DeclinedAtFirst,
    ThrottledAtFirst,
}

/// How a pair of writes differ.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Difference {
    Nothing,
    Header,
    Host,
    /// Their credentials. Each is then made in a step.
    Token,
}

#[derive(Clone, Debug)]
pub(super) enum Node {
    Call(Fate),
    /// Both are made, whatever becomes of the first.
    Pair(Difference),
    /// The second is made if the first is declined or throttled.
    Fallback(Fate),
    /// As `Fallback` from a throttled write, but the second has a name of its own.
    Failover,
    /// Sent once more, and marked, if its outcome is unknown.
    Resend,
    /// As `Resend`, with a body that the log cannot hash. It is made in a step.
    Upload,
    /// A write of a price that changes with each run.
    Price,
    /// A write in a step, whose name a deploy may change.
    Wrapped,
    /// Two identical writes, each in a step of its own, that begin in any order.
    WrappedTwins,
    /// An effect through an SDK, with a key or without.
    Unseen {
        has_key: bool,
    },
    /// Three named writes. The first is throttled at first, and the others are made all the same.
    Batch,
    /// Two items, each a read and then an effect through an SDK. The first item's read fails at first.
    BatchOfSteps,
    /// A fallback between two steps of one name, through an SDK.
    StepFallback,
    Sequence(Vec<Node>),
    Concurrent(Vec<Node>),
}

#[derive(Clone, Debug)]
pub(super) struct Program {
    pub(super) root: Node,
    /// What its calls' names start with in the first run, and in later ones, if they have names.
    pub(super) names: [Option<&'static str>; 2],
}

pub(super) const NAMES: [[Option<&str>; 2]; 4] =
    [[None, None], [Some("old"); 2], [None, Some("new")], [Some("old"), Some("new")]];

pub(super) fn leaves() -> Vec<Node> {
    use {Difference::*, Fate::*, Node::*};
    let calls = [Applied, Declined, ThrottledAtFirst].map(Call);
    let fallbacks = [Applied, Declined, DeclinedAtFirst, ThrottledAtFirst].map(Fallback);
    let others = [
        Resend,
        Price,
        Wrapped,
        WrappedTwins,
        Unseen { has_key: true },
        Unseen { has_key: false },
        Batch,
        BatchOfSteps,
        StepFallback,
        Upload,
    ];
    calls
        .into_iter()
        .chain(fallbacks)
        .chain([Nothing, Header, Host, Token].map(Pair))
        .chain(others)
        .collect()
}

impl Node {
    pub(super) fn random(random: &mut SmallRng, depth: usize) -> Self {
        if depth == 0 || depth < 3 && random.random_bool(0.5) {
            let mut leaves = leaves();
            return leaves.swap_remove(random.random_range(0..leaves.len()));
        }
        let parts =
            (0..random.random_range(2..4)).map(|_| Self::random(random, depth - 1)).collect();
        if random.random_bool(0.6) { Self::Sequence(parts) } else { Self::Concurrent(parts) }
    }

    /// Each leaf, and its place in the tree.
    pub(super) fn leaves(&self, place: String) -> Vec<(String, &Self)> {
        match self {
            Self::Sequence(parts) | Self::Concurrent(parts) => {
                let parts = parts.iter().enumerate();
                parts.flat_map(|(index, part)| part.leaves(format!("{place}{index}"))).collect()
            }
            leaf => vec![(place, leaf)],
        }
    }

    /// How many effects a leaf is meant to have.
    pub(super) fn intended(&self) -> usize {
        match self {
            Self::Call(Fate::Declined) => 0,
            Self::Pair(_) | Self::WrappedTwins | Self::BatchOfSteps => 2,
            Self::Batch => 3,
            _ => 1,
        }
    }
}
