//! Running the work itself, in either mode.

use std::{mem, panic::AssertUnwindSafe, pin::pin};

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::time::Instant;
use tower_steady_core::Context;

use super::{
    rules::{self, Doubt, Exit, KeyAction},
    time::poll_until,
};
use crate::{Answer, Ending, Finished, Intent, Ran, Record, State};

/// Work that has come to an end.
pub(super) struct CompletedWork<T> {
    pub(super) exit: Exit,
    data: Bytes,
    value: Option<T>,
}

/// Runs work under `context` until it returns or panics.
pub(super) async fn start<T, F: Future<Output = Finished<T>>>(
    context: &Context,
    work: impl FnOnce() -> F,
) -> CompletedWork<T> {
    match AssertUnwindSafe(context.scope(async { work().await })).catch_unwind().await {
        Ok(Finished { ending, data, value }) => {
            CompletedWork { exit: Exit::Returned(ending), data, value: Some(value) }
        }
        Err(_) => CompletedWork::early(Exit::Panicked),
    }
}

/// Awaits what [`start`] gave, and cancels it at the context's deadline.
pub(super) async fn finish<T>(
    context: &Context,
    work: impl Future<Output = CompletedWork<T>>,
) -> CompletedWork<T> {
    let completed = poll_until(|| limit(context), pin!(work)).await;
    completed.unwrap_or_else(|| CompletedWork::early(Exit::TimedOut))
}

pub(super) fn limit(context: &Context) -> Instant {
    context.deadline().expect("all work has a limit")
}

impl<T> CompletedWork<T> {
    fn early(exit: Exit) -> Self {
        tracing::error!(?exit, "an operation's work did not return");
        Self { exit, data: Bytes::new(), value: None }
    }

    /// If the work did not succeed, finds what is in `doubt`, and corrects the work's ending to
    /// match.
    pub(super) fn check(&mut self, rerun: bool, doubt: impl FnOnce() -> Doubt) -> Doubt {
        if self.exit == Exit::Returned(Ending::Success) {
            return Doubt::default();
        }
        let doubt = doubt();
        if let Exit::Returned(ending) = &mut self.exit {
            *ending = rules::checked_ending(*ending, !doubt.forbids_rerun, rerun);
        }
        doubt
    }

    pub(super) fn record(&mut self, state: State, intent: &Intent) -> Record {
        Record::new(state, intent.fingerprint, mem::take(&mut self.data), intent.retention)
    }

    pub(super) fn answer(self, action: KeyAction, doubt: Doubt, context: &Context) -> Answer<T> {
        let key_is_free = action == KeyAction::Free;
        let may_have_applied = match action {
            KeyAction::Free => doubt.may_have_applied,
            _ => action != KeyAction::Record(State::Refused),
        };
        match (self.exit, self.value) {
            (Exit::Returned(ending), Some(value)) => {
                let retries_spent =
                    ending != Ending::Success && context.child_effects().retries_spent();
                Answer::Ran(Ran { value, ending, key_is_free, may_have_applied, retries_spent })
            }
            _ if key_is_free => Answer::Aborted { may_have_applied },
            _ => Answer::Unknown,
        }
    }
}
