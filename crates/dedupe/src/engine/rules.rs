//! The engine's decisions, as plain functions.

use crate::{Answer, Ending, Fingerprint, Record, State};

/// What to do on finding that a key has a record.
pub(super) enum Found<T> {
    Answer(Answer<T>),
    Wait,
    TakeOver,
}

pub(super) fn on_found<T>(record: &Record, asked: Fingerprint, rerun_abandoned: bool) -> Found<T> {
    Found::Answer(match record.state {
        _ if record.fingerprint != asked => Answer::Mismatch,
        State::Running if !record.is_abandoned() => return Found::Wait,
        State::Running if rerun_abandoned => return Found::TakeOver,
        State::Running | State::Panicked => Answer::Unknown,
        State::Succeeded | State::Refused | State::Failed => Answer::Replayed(record.clone()),
    })
}

/// The answer that a record gives to one who will not wait for it or take it over.
pub(super) fn answer_from<T>(record: &Record, asked: Fingerprint) -> Answer<T> {
    match on_found(record, asked, false) {
        Found::Answer(answer) => answer,
        Found::Wait | Found::TakeOver => Answer::InProgress,
    }
}

/// How work came to an end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Exit {
    Returned(Ending),
    Panicked,
    TimedOut,
}

/// What becomes of the key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Record(State),
    Free,
    /// Left running with no lease, as a crash would leave it.
    Abandon,
}

/// A rerun's panic or "not applied" says nothing of the run before it, which stays in doubt.
pub(super) fn leased(exit: Exit, rerun: bool) -> Fate {
    match exit {
        Exit::Returned(Ending::Success) => Fate::Record(State::Succeeded),
        Exit::Returned(Ending::Refusal | Ending::Deferral) => Fate::Record(State::Refused),
        Exit::Returned(Ending::Failure) => Fate::Record(State::Failed),
        Exit::Returned(Ending::NotApplied) if !rerun => Fate::Free,
        Exit::Panicked if !rerun => Fate::Record(State::Panicked),
        Exit::Returned(Ending::NotApplied | Ending::Unknown) | Exit::Panicked | Exit::TimedOut => {
            Fate::Abandon
        }
    }
}

/// Work that never took the transaction, or whose calls are not `repeatable`, has effects
/// elsewhere, where no rollback reaches.
pub(super) fn transactional(exit: Exit, taken: bool, keep_writes: bool, repeatable: bool) -> Fate {
    match exit {
        _ if !repeatable => leased(exit, false),
        Exit::Returned(Ending::Deferral) if !keep_writes => Fate::Free,
        Exit::Returned(Ending::Success | Ending::Refusal | Ending::Deferral) => leased(exit, false),
        _ if taken => Fate::Free,
        _ => leased(exit, false),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Only what is abandoned can be taken over.
    #[test]
    fn a_first_run_that_panics_is_not_left_for_a_rerun() {
        assert_eq!(leased(Exit::Panicked, false), Fate::Record(State::Panicked));
        assert_eq!(leased(Exit::Panicked, true), Fate::Abandon);
    }
}
