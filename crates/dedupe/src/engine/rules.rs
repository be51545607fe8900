//! The engine's decisions, as plain functions.

use tower_steady_core::ChildEffects;

use crate::{Answer, Ending, Fingerprint, Record, State};

/// What to do on finding that a key has a record.
pub(super) enum NextStep<T> {
    Answer(Answer<T>),
    Wait,
    TakeOver,
}

pub(super) fn on_found<T>(
    record: &Record,
    asked: Fingerprint,
    rerun_abandoned: bool,
) -> NextStep<T> {
    NextStep::Answer(match record.state {
        _ if record.fingerprint != asked => Answer::Mismatch,
        State::Running if !record.is_abandoned() => return NextStep::Wait,
        State::Running if rerun_abandoned => return NextStep::TakeOver,
        State::Running | State::Panicked => Answer::Unknown,
        State::Succeeded | State::Refused | State::Failed => Answer::Replayed(record.clone()),
    })
}

/// The answer for a caller that will not wait for the record, or take it over.
pub(super) fn answer_from<T>(record: &Record, asked: Fingerprint) -> Answer<T> {
    match on_found(record, asked, false) {
        NextStep::Answer(answer) => answer,
        NextStep::Wait | NextStep::TakeOver => Answer::InProgress,
    }
}

/// How work came to an end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Exit {
    Returned(Ending),
    Panicked,
    TimedOut,
}

/// What to do with the key once its work has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum KeyAction {
    Record(State),
    Free,
    /// Left running with no lease, as a crash would leave it.
    Abandon,
}

/// The effects that work which did not succeed may have left outside its store.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Doubt {
    pub(super) may_have_applied: bool,
    /// True if an outbound write may still stand, so a refusal cannot be reported as certain.
    pub(super) outlasts_refusal: bool,
    /// Whether a rerun could repeat an effect.
    pub(super) forbids_rerun: bool,
}

impl Doubt {
    pub(super) fn of(calls: ChildEffects) -> Self {
        Self {
            may_have_applied: calls.may_have_applied(),
            outlasts_refusal: calls.may_have_applied() && !calls.is_compensated(),
            forbids_rerun: !calls.is_repeatable(),
        }
    }
}

/// A refusal that follows a write is recorded as a failure, to be listed and resolved.
pub(super) fn in_doubt(action: KeyAction, doubt: Doubt) -> KeyAction {
    match action {
        KeyAction::Record(State::Refused) if doubt.outlasts_refusal => {
            KeyAction::Record(State::Failed)
        }
        _ => action,
    }
}

/// Checks the work's claim that it had no effect. The claim is not believed if the work made a call
/// that is not `repeatable`. Nor is it believed from a rerun, which cannot know what the run before
/// it did.
pub(super) fn checked_ending(said: Ending, repeatable: bool, rerun: bool) -> Ending {
    match said {
        Ending::NotApplied | Ending::Deferral if rerun => Ending::Unknown,
        Ending::NotApplied if !repeatable => Ending::Unknown,
        _ => said,
    }
}

/// What to do with the key after leased work. If a rerun panics, the key is left abandoned, since
/// the run before it is still in doubt and must still be taken over.
pub(super) fn leased(exit: Exit, rerun: bool) -> KeyAction {
    match exit {
        Exit::Returned(Ending::Success) => KeyAction::Record(State::Succeeded),
        Exit::Returned(Ending::Refusal | Ending::Deferral) => KeyAction::Record(State::Refused),
        Exit::Returned(Ending::Failure | Ending::Redirect) => KeyAction::Record(State::Failed),
        Exit::Returned(Ending::NotApplied) => KeyAction::Free,
        Exit::Panicked if !rerun => KeyAction::Record(State::Panicked),
        Exit::Returned(Ending::Unknown) | Exit::Panicked | Exit::TimedOut => KeyAction::Abandon,
    }
}

/// Whether the work's writes commit. `keep_writes` is whether it asked that they outlast a refusal.
pub(super) fn commits(exit: Exit, keep_writes: bool) -> bool {
    match exit {
        Exit::Returned(Ending::Success | Ending::Redirect) => true,
        Exit::Returned(Ending::Refusal | Ending::Deferral) => keep_writes,
        _ => false,
    }
}

/// What to do with the key after transactional work. Work is `seen` if it used its transaction, a
/// stack or a step. Work that was not seen, or whose calls are not `repeatable`, may have effects
/// that neither a rollback nor the log covers. It is treated as leased work.
pub(super) fn transactional(exit: Exit, seen: bool, commits: bool, repeatable: bool) -> KeyAction {
    match exit {
        _ if commits || !repeatable => leased(exit, false),
        Exit::Returned(Ending::Refusal) => leased(exit, false),
        Exit::Returned(Ending::Deferral) => KeyAction::Free,
        _ if seen => KeyAction::Free,
        _ => leased(exit, false),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_that_was_never_seen_frees_its_key_only_by_deferring() {
        let action = |ending| transactional(Exit::Returned(ending), false, false, true);
        assert_eq!(action(Ending::Deferral), KeyAction::Free);
        assert_eq!(action(Ending::Failure), KeyAction::Record(State::Failed));
    }

    /// Only what is abandoned can be taken over.
    #[test]
    fn a_first_run_that_panics_is_not_left_for_a_rerun() {
        assert_eq!(leased(Exit::Panicked, false), KeyAction::Record(State::Panicked));
        assert_eq!(leased(Exit::Panicked, true), KeyAction::Abandon);
    }
}
