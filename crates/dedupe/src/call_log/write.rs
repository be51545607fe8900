//! Logging the writes that go through a stack.

use std::fmt;

use tokio::time::Instant;
use tower_steady_core::{
    BoxError, IdempotencyKey, Outcome,
    internal::{
        CallLog, EarlierEnding, LogEntry, LoggedWrite, OutboundWrite, PendingEntry, RecordedReply,
    },
};

use super::{
    calls::RequestedCall,
    first_format,
    format::{CallEnding, CallEntry, CallOutcome, CallResult},
    run_log::{CallAction, OpenCall, RunLog},
};

/// A run's log, as the stacks that it calls through see it.
#[derive(Clone)]
pub(crate) struct StackLog {
    pub(crate) log: RunLog,
    /// The number of the step that the calls are made in.
    pub(crate) step: Option<usize>,
}

impl CallLog for StackLog {
    fn key_derived(&self, key: &IdempotencyKey) {
        self.log.key_derived(key);
    }

    fn append(&self, write: OutboundWrite) -> PendingEntry {
        let place = self.log.place(self.step);
        let entry = CallEntry::of_write(&write, &place);
        let first_format = match self.log.has_first_format() {
            true => first_format::identities(&write, &entry.dependency),
            false => Vec::new(),
        };
        let asked = RequestedCall {
            entry,
            log_age: place.log_age,
            is_resend: write.request.is_resend,
            has_url: !write.request.target.is_empty(),
            has_unknown_body: write.request.body.is_none(),
            first_format,
        };
        Box::pin(append(self.log.clone(), asked, write))
    }
}

async fn append(
    log: RunLog,
    asked: RequestedCall,
    write: OutboundWrite,
) -> Result<LoggedWrite, BoxError> {
    let asked_at = Instant::now();
    let mut call = match log.admit(&asked, write.deadline).await? {
        CallAction::Make(call) => call,
        CallAction::GiveBack { key, ending, .. } => {
            let outcome = match ending.outcome {
                CallOutcome::Succeeded => Outcome::Succeeded,
                CallOutcome::NotSent => Outcome::NotSent,
                CallOutcome::Failed => Outcome::Failed,
                CallOutcome::Unknown => {
                    Outcome::Unknown { key: key.and_then(|it| it.parse().ok()) }
                }
            };
            let reply = ending.result.and_then(CallResult::into_reply);
            return Err(EarlierEnding { outcome, reply }.into());
        }
    };
    let is_resend = call.admitted.is_resend;
    let left = call.admitted.window.saturating_sub(asked_at.elapsed());
    if is_resend && left.is_zero() && write.window.is_some() {
        let outcome = Outcome::Unknown { key: write.key };
        return Err(EarlierEnding { outcome, reply: None }.into());
    }
    log.flush().await?;
    call.ending.outcome = CallOutcome::Unknown;
    let key = call.admitted.key.as_ref().and_then(|key| key.parse().ok());
    Ok(LoggedWrite {
        key: key.filter(|key| Some(key) != write.key.as_ref()),
        window: write.window.map(|window| if is_resend { left.min(window) } else { window }),
        is_resend,
        entry: Box::new(call),
    })
}

impl LogEntry for OpenCall {
    fn failed(&mut self, is_final: bool, reply: Option<RecordedReply>) {
        (self.ending.is_final, self.ending.result) = (is_final, reply.map(CallResult::of_reply));
    }

    fn succeeded(&mut self, reply: RecordedReply) {
        let result = Some(CallResult::of_reply(reply)).filter(|_| self.admitted.keeps_reply);
        self.ending = CallEnding { result, ..CallEnding::new(CallOutcome::Succeeded) };
    }

    fn end(mut self: Box<Self>, outcome: &Outcome) {
        let outcome = match outcome {
            Outcome::Succeeded => CallOutcome::Succeeded,
            Outcome::NotSent => CallOutcome::NotSent,
            Outcome::Failed => CallOutcome::Failed,
            Outcome::Unknown { .. } => CallOutcome::Unknown,
        };
        let is_success = [self.ending.outcome, outcome] == [CallOutcome::Succeeded; 2];
        self.ending.outcome = outcome;
        // Only a failure's reply is recorded. A rerun sends a call that may have applied again, and
        // gets a reply of its own.
        if self.ending.may_have_applied() && !self.ending.is_final && !is_success {
            self.ending.result = None;
        }
    }
}

impl fmt::Debug for OpenCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OpenCall").field(&self.admitted.number).finish()
    }
}
