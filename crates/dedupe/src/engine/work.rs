//! Running the work itself, in either mode.

use std::{mem, panic::AssertUnwindSafe, pin::pin};

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::time::Instant;
use tower_steady_core::Context;

use super::{
    rules::{self, Exit, Fate},
    time::poll_until,
};
use crate::{Answer, Ending, Finished, Intent, Ran, Record, State};

/// Work that has come to an end.
pub(super) struct Ended<T> {
    pub(super) exit: Exit,
    data: Bytes,
    value: Option<T>,
}

/// Runs work under `context` until it returns or panics.
pub(super) async fn start<T, F: Future<Output = Finished<T>>>(
    context: &Context,
    rerun: bool,
    work: impl FnOnce() -> F,
) -> Ended<T> {
    match AssertUnwindSafe(context.scope(async { work().await })).catch_unwind().await {
        Ok(Finished { ending, data, value }) => {
            let ending = rules::believed(ending, || context.child_effects().is_repeatable(), rerun);
            Ended { exit: Exit::Returned(ending), data, value: Some(value) }
        }
        Err(_) => Ended::early(Exit::Panicked),
    }
}

/// Awaits what [`start`] gave, and cancels it at the context's deadline.
pub(super) async fn finish<T>(context: &Context, work: impl Future<Output = Ended<T>>) -> Ended<T> {
    let ended = poll_until(|| limit(context), pin!(work)).await;
    ended.unwrap_or_else(|| Ended::early(Exit::TimedOut))
}

pub(super) fn limit(context: &Context) -> Instant {
    context.deadline().expect("all work has a limit")
}

impl<T> Ended<T> {
    fn early(exit: Exit) -> Self {
        tracing::error!(?exit, "an operation's work did not return");
        Self { exit, data: Bytes::new(), value: None }
    }

    pub(super) fn record(&mut self, state: State, intent: &Intent) -> Record {
        Record::new(state, intent.fingerprint, mem::take(&mut self.data), intent.retention)
    }

    pub(super) fn answer(self, fate: Fate, context: &Context) -> Answer<T> {
        let key_is_free = fate == Fate::Free;
        let may_have_applied = !key_is_free || context.may_have_applied();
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
