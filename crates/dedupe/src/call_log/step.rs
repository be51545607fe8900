//! Running a step, and recording its result.

use std::{any::Any, error::Error, fmt, iter, sync::Arc};

use serde::{Serialize, de::DeserializeOwned};
use tower_steady_core::{BoxError, Context, internal::CallScope};

use super::{
    calls::RequestedCall,
    entry::{StepEffect, cut},
    format::{CallEnding, CallEntry, CallOutcome, CallResult},
    run_log::{CallAction, RunLog},
    write::StackLog,
};
use crate::{Failure, RecordId, Unreadable};

/// The most bytes of JSON in a step's result.
const MAX_RESULT: usize = 256 << 10;
/// A refusal's reason is cut to this many characters.
const MAX_REASON: usize = 1000;

/// Why a [step](crate::Operation::step) has no result. Its sources include the step's own error,
/// or say why the step was not run.
#[derive(Debug)]
pub struct StepError {
    name: String,
    cause: StepCause,
}

/// Marks an error's chain of sources as coming from a step. Looking for [`StepError`] would not do,
/// since `anyhow` hides the type of the error that it wraps.
#[derive(Debug, thiserror::Error)]
#[error("the step has no result")]
struct StepCause(#[source] BoxError);

impl StepError {
    pub(crate) fn new(name: &str, cause: impl Into<BoxError>) -> Self {
        Self { name: cut(name), cause: StepCause(cause.into()) }
    }

    /// The reason, if the step ended in [`Failure::permanent`], now or in an earlier run.
    pub fn refusal(&self) -> Option<String> {
        Failure::find(&self.cause).and_then(|failure| match failure {
            Failure::Permanent(reason) => Some(reason),
            Failure::NotApplied(_) => None,
        })
    }
}

impl fmt::Display for StepError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "step `{}`: {}", self.name, self.cause.0)
    }
}

impl Error for StepError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&self.cause)
    }
}

/// Runs `work` as the step `name` of the operation `id`, whose context is `root`.
pub(crate) async fn run_step<T: Serialize + DeserializeOwned>(
    (log, id, root): (&RunLog, &RecordId, &Context),
    name: &str,
    effect: StepEffect,
    work: impl Future<Output = Result<T, BoxError>>,
) -> Result<T, BoxError> {
    let (parent, has_effect) = (root.child(), effect != StepEffect::None);
    let place = log.place(step_around(&parent, log));
    let entry = CallEntry::of_step(name, effect, &place);
    let asked = RequestedCall { entry, log_age: place.log_age, ..RequestedCall::default() };
    let mut call = match log.admit(&asked, parent.deadline()).await? {
        CallAction::Make(call) => call,
        CallAction::GiveBack { number, ending, .. } => {
            if has_effect && ending.may_have_applied() {
                parent.mark_applied();
            }
            return recorded(log, number, name, ending.result);
        }
    };
    if has_effect {
        log.flush().await?;
    } else {
        log.release_connection().await;
    }
    // This is how the step ends if it is dropped.
    call.ending = ending_of(&Err("it was cancelled".into()), has_effect);

    // Keys are counted within the step, so skipping it changes no later call's key.
    let number = call.admitted.number;
    let scope = [&id.digest()[..], &log.key_scope(number)].concat();
    let stack_log = Arc::new(StackLog { log: log.clone(), step: Some(number) });
    let context = parent.with_call_log(Some(stack_log)).with_keys(&scope, &id.key());
    let result = context.scope(work).await.and_then(|value| Ok(to_json(&value)?));
    let result = result.map_err(|error| if has_effect { own_error(error) } else { error });

    // The future of a `remember` may have ignored a call that the log refused. Its result is then
    // one that no rerun would get, so it is not recorded.
    if let Some(halt) = log.halt().filter(|_| !has_effect) {
        return Err(halt.into());
    }
    call.ending = ending_of(&result, has_effect);
    if has_effect && call.ending.may_have_applied() {
        context.mark_applied();
    }
    drop(call);
    let json = result?;
    log.flush().await?;
    // Read back, so that every run gets the same value.
    recorded(log, number, name, Some(CallResult::Value(json)))
}

/// The number of the step that `context` runs inside. `None` if it is in no step, or in a step of
/// another operation's log.
fn step_around(context: &Context, log: &RunLog) -> Option<usize> {
    let scope = CallScope::from(context.clone());
    let around: &StackLog = (scope.call_log()? as &dyn Any).downcast_ref()?;
    around.step.filter(|_| around.log.is(log))
}

/// Keeps only the text of an inner step's error. Its `Failure` says nothing of the outer step's effect.
fn own_error(error: BoxError) -> BoxError {
    let mut chain = iter::successors(Some(&*error as &dyn Error), |error| (*error).source());
    if chain.any(|error| error.is::<StepCause>()) { error.to_string().into() } else { error }
}

fn ending_of(result: &Result<String, BoxError>, has_effect: bool) -> CallEnding {
    let (outcome, result) = match result.as_ref().map_err(|error| Failure::find(&**error)) {
        Ok(json) => (CallOutcome::Succeeded, Some(CallResult::Value(json.clone()))),
        Err(Some(Failure::Permanent(reason))) => {
            let reason = reason.chars().take(MAX_REASON).collect();
            (CallOutcome::Failed, Some(CallResult::Reason(reason)))
        }
        Err(_) if !has_effect => (CallOutcome::Failed, None),
        Err(Some(Failure::NotApplied(_))) => (CallOutcome::NotSent, None),
        Err(None) => (CallOutcome::Unknown, None),
    };
    CallEnding { outcome, is_final: matches!(result, Some(CallResult::Reason(_))), result }
}

fn recorded<T: DeserializeOwned>(
    log: &RunLog,
    number: usize,
    name: &str,
    result: Option<CallResult>,
) -> Result<T, BoxError> {
    match result {
        // A result that no longer fits its type stops the run. A plain error would read as the
        // step's own failure, and the work might run a fallback.
        Some(CallResult::Value(json)) => serde_json::from_str(&json).map_err(|_| {
            let problem = Unreadable::Type(std::any::type_name::<T>());
            log.stop(format!("call {number}, `{}`, is done, but {problem}", cut(name))).into()
        }),
        Some(CallResult::Reason(reason)) => Err(Failure::Permanent(reason).into()),
        // The log gives a step's failure back only if the step had no effect.
        _ => {
            Err(Failure::not_applied("it failed in an earlier run, which went on without it")
                .into())
        }
    }
}

pub(super) fn to_json(value: &impl Serialize) -> Result<String, String> {
    match serde_json::to_string(value) {
        Ok(json) if json.len() <= MAX_RESULT => Ok(json),
        Ok(json) => Err(format!(
            "its result takes {} bytes as JSON, and at most 256 KiB are recorded",
            json.len()
        )),
        Err(_) => Err(Unreadable::NotJson.to_string()),
    }
}
