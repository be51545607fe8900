//! A call's turn: waiting until the log can say what the call is to do, and logging its ending.

use std::{mem, pin::pin, time::Duration};

use tokio::time::{Instant, timeout_at};
use tower_steady_core::BoxError;
use tower_steady_internal::{later, lock};

use super::{Halt, RunLog};
use crate::call_log::{
    calls::{Admitted, Decision, Refusal, RequestedCall},
    format::{CallEnding, CallOutcome},
};

/// How long a call waits for logged calls that may be running concurrently, once no call is under
/// way.
const QUIET: Duration = Duration::from_secs(1);

/// What a call is to do.
pub(in crate::call_log) enum CallAction {
    Make(OpenCall),
    GiveBack { number: usize, key: Option<String>, ending: CallEnding },
}

/// A call that has been logged. Dropping it logs the `ending` that it has by then.
pub(in crate::call_log) struct OpenCall {
    log: RunLog,
    pub(in crate::call_log) admitted: Admitted,
    pub(in crate::call_log) ending: CallEnding,
}

impl RunLog {
    /// Matches a call with the log. The call may wait for other calls, for at most half the time to
    /// `deadline`.
    pub(in crate::call_log) async fn admit(
        &self,
        asked: &RequestedCall,
        deadline: Option<Instant>,
    ) -> Result<CallAction, BoxError> {
        let asked_at = Instant::now();
        let time_left = deadline.map_or(Duration::MAX, |at| at - asked_at);
        let mut may_wait = true;
        let turn = loop {
            let progress = pin!(self.0.progress.notified());
            let wait_until = {
                let state = &mut *lock(&self.0.state);
                state.halt.clone().map_or(Ok(()), Err)?;
                let (reached_after, quiet, most) = match state.calls.admit(asked, may_wait) {
                    Decision::WaitToBegin { reached_after } => {
                        (reached_after, QUIET, time_left / 2)
                    }
                    // A failed call waits half as long as a new call, so that it is the first to
                    // stop waiting. Its failure may lead the run to the logged write that the new
                    // call is waiting for.
                    Decision::WaitToResend => (0, QUIET / 2, time_left / 4),
                    Decision::Send(admitted) => {
                        let ending = CallEnding::new(CallOutcome::NotSent);
                        break Ok(CallAction::Make(OpenCall {
                            log: self.clone(),
                            admitted,
                            ending,
                        }));
                    }
                    Decision::GiveBack { number, ending } => {
                        let key = state.calls.history.calls[number].entry.key.clone();
                        break Ok(CallAction::GiveBack { number, key, ending });
                    }
                    Decision::Refuse(Refusal::Call(why)) => break Err(why.into()),
                    Decision::Refuse(Refusal::Run(why)) => {
                        // The reason is left out, since it may quote a path.
                        let dependency = &asked.entry.dependency;
                        tracing::error!(dependency, "the call log stopped a run");
                        break Err(state.halt.insert(Halt::Stopped(why)).clone().into());
                    }
                };
                let expected = later(self.0.began, Duration::from_millis(reached_after));
                let quiet = if state.calls.is_busy() { most } else { quiet };
                later(expected.max(Instant::now()), quiet).min(later(asked_at, most))
            };
            may_wait = timeout_at(wait_until, progress).await.is_ok();
        };
        self.0.progress.notify_waiters();
        turn
    }
}

impl Drop for OpenCall {
    fn drop(&mut self) {
        let ending = mem::replace(&mut self.ending, CallEnding::new(CallOutcome::Unknown));
        let state = &mut *lock(&self.log.0.state);
        state.has_unsaved_failure |= ending.is_final || !ending.may_have_applied();
        state.calls.end(self.admitted.number, ending);
        self.log.0.progress.notify_waiters();
    }
}
