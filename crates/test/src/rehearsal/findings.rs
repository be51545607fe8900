//! What a rehearsal found.

use std::{error::Error, fmt};

/// How many distinct findings are shown.
const MAX_SHOWN: usize = 20;

/// The kinds of things that a rehearsal finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Harm {
    /// A write took effect more often, or a table has more rows, than with no fault.
    Doubled,
    /// The work finished, and a write or a row that it has with no fault is missing.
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
    /// The scenario's fault, such as "a crash after request 2 (POST /charges)".
    pub fault: String,
    /// What happened, and the usual cure.
    pub detail: String,
}

/// All that a rehearsal found. It prints a line for each that differs.
#[derive(Clone, PartialEq, Eq)]
pub struct Findings(pub Vec<Finding>);

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut distinct: Vec<(&Finding, usize)> = Vec::new();
        for finding in &self.0 {
            match distinct.iter_mut().find(|(first, _)| first.detail == finding.detail) {
                Some((_, repeats)) => *repeats += 1,
                None => distinct.push((finding, 0)),
            }
        }
        for (Finding { harm, fault, detail }, repeats) in distinct.iter().take(MAX_SHOWN) {
            let others =
                if *repeats == 0 { String::new() } else { format!(" (and {repeats} more)") };
            write!(f, "\n{harm:?}, with {fault}{others}: {detail}")?;
        }
        match distinct.len().saturating_sub(MAX_SHOWN) {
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
