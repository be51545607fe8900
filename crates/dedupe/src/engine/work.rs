//! Running the work itself, in either mode.

use std::{mem, panic::AssertUnwindSafe, pin::pin};

use bytes::Bytes;
use futures_util::FutureExt;
use tower_steady_core::Context;

use super::{
    rules::{Exit, Fate},
    time::poll_until,
};
use crate::{Answer, Ending, Finished, Intent, Ran, Record, State};

/// Work that has come to an end.
pub(super) struct Ended<T> {
    pub(super) exit: Exit,
    data: Bytes,
    value: Option<T>,
}

/// Runs work under `context` until it returns, panics or reaches the context's deadline.
pub(super) async fn perform<T, F: Future<Output = Finished<T>>>(
    context: &Context,
    start: impl FnOnce() -> F,
) -> Ended<T> {
    let work = pin!(AssertUnwindSafe(context.scope(async { start().await })).catch_unwind());
    let deadline = || context.deadline().expect("all work has a limit");
    let exit = match poll_until(deadline, work).await {
        Some(Ok(Finished { ending, data, value })) => {
            return Ended { exit: Exit::Returned(ending), data, value: Some(value) };
        }
        Some(Err(_)) => Exit::Panicked,
        None => Exit::TimedOut,
    };
    tracing::error!(?exit, "an operation's work did not return");
    Ended { exit, data: Bytes::new(), value: None }
}

impl<T> Ended<T> {
    pub(super) fn record(&mut self, state: State, intent: &Intent) -> Record {
        Record::new(state, intent.fingerprint, mem::take(&mut self.data), intent.retention)
    }

    pub(super) fn answer(self, fate: Fate, context: &Context) -> Answer<T> {
        let key_is_free = fate == Fate::Free;
        let may_have_applied = !key_is_free || context.may_have_applied();
        match (self.exit, self.value) {
            (Exit::Returned(ending), Some(value)) => {
                let retries_spent = ending != Ending::Success && context.retries_spent();
                Answer::Ran(Ran { value, ending, key_is_free, may_have_applied, retries_spent })
            }
            _ if key_is_free => Answer::Aborted { may_have_applied },
            _ => Answer::Unknown,
        }
    }
}
