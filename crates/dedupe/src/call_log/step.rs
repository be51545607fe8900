//! Running a step, and recording its result.

use std::{error::Error, fmt, sync::Arc};

use serde::{Serialize, de::DeserializeOwned};
use tower_steady_core::{BoxError, Context, Safety, internal::CallScope};

use super::{
    calls::Asked,
    entry::cut,
    format::{CallEnding, CallOutcome, CallResult, Entry},
    run_log::{RunLog, Turn},
    write::StackLog,
};
use crate::{Failure, RecordId, Unreadable};

/// The most bytes of JSON in a step's result.
pub(super) const MAX_RESULT: usize = 256 << 10;
/// The most steps that may be inside one another.
const MAX_DEPTH: usize = 16;

/// Why a [step](crate::Operation::step) has no result. Its source is the step's own error, or
/// says why the step was not run.
#[derive(Debug)]
pub struct StepError {
    name: String,
    cause: BoxError,
}

impl StepError {
    pub(crate) fn new(name: &str, cause: impl Into<BoxError>) -> Self {
        Self { name: cut(name), cause: cause.into() }
    }

    /// The reason, if the step ended in [`Failure::permanent`], now or in an earlier run.
    pub fn refusal(&self) -> Option<String> {
        Failure::find(&*self.cause).and_then(|failure| match failure {
            Failure::Permanent(reason) => Some(reason),
            Failure::NotApplied(_) => None,
        })
    }
}

impl fmt::Display for StepError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "step `{}`: {}", self.name, self.cause)
    }
}

impl Error for StepError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&*self.cause)
    }
}

/// Runs `work` as the step `name` of the operation `id`, whose context is `root`. `safety` is that
/// of the step's own effect.
pub(crate) async fn run_step<T: Serialize + DeserializeOwned>(
    (log, id, root): (&RunLog, &RecordId, &Context),
    name: &str,
    safety: Safety,
    work: impl Future<Output = Result<T, BoxError>>,
) -> Result<T, BoxError> {
    let parent = root.child();
    let around = CallScope::from(parent.clone());
    let around = around.call_log().and_then(|log| log.step());
    if around.is_some_and(|name| name.matches(" / ").count() + 1 >= MAX_DEPTH) {
        return Err(format!("at most {MAX_DEPTH} steps may be inside one another").into());
    }
    let entry = Entry::of_step(name, safety, &log.place(around));
    let step = entry.name.clone().expect("a step has a name");
    let asked = Asked { entry, is_resend: false, has_known_body: true, first_format: Vec::new() };
    let mut call = match log.admit(&asked, parent.deadline()).await? {
        Turn::Make(call) => call,
        Turn::GiveBack { number, ending, .. } => {
            if safety != Safety::Read && ending.may_have_applied() {
                parent.mark_applied();
            }
            return recorded(log, number, &step, ending.result);
        }
    };
    if safety == Safety::Read {
        log.release_connection().await;
    } else {
        log.flush().await?;
    }
    call.ending.outcome = CallOutcome::Unknown;

    // Keys are counted within the step, so skipping it changes no later call's key.
    let scope = [&id.digest()[..], step.as_bytes()].concat();
    let stack_log = Arc::new(StackLog { log: log.clone(), step: Some(step.clone()) });
    let context = parent.with_call_log(Some(stack_log)).with_keys(&scope, &id.key());
    let result = context.scope(work).await.and_then(|value| Ok(to_json(&value)?));

    call.ending = ending_of(&result, safety, context.may_have_applied());
    if safety != Safety::Read && call.ending.may_have_applied() {
        context.mark_applied();
    }
    // A step may have gone on past a call that the log refused, to a result that no rerun would get.
    if let Some(halt) = log.halt().filter(|_| safety == Safety::Read) {
        call.ending = CallEnding::new(CallOutcome::Unknown);
        return Err(halt.into());
    }
    let number = call.admitted.number;
    drop(call);
    let json = result?;
    log.flush().await?;
    // Read back, so that every run gets the same value.
    recorded(log, number, &step, Some(CallResult::Value(json)))
}

fn ending_of(result: &Result<String, BoxError>, safety: Safety, has_written: bool) -> CallEnding {
    let (outcome, result) = match result.as_ref().map_err(|error| Failure::find(&**error)) {
        Ok(json) => (CallOutcome::Succeeded, Some(CallResult::Value(json.clone()))),
        Err(Some(Failure::Permanent(reason))) => {
            let reason = reason.chars().take(1000).collect();
            (CallOutcome::Failed, Some(CallResult::Reason(reason)))
        }
        // Running it again is what settles the writes that it made.
        Err(_) if safety == Safety::Read && has_written => (CallOutcome::Unknown, None),
        Err(_) if safety == Safety::Read => (CallOutcome::Failed, None),
        Err(Some(Failure::NotApplied(_))) => (CallOutcome::NotSent, None),
        Err(None) => (CallOutcome::Unknown, None),
    };
    CallEnding { outcome, is_final: matches!(result, Some(CallResult::Reason(_))), result }
}

fn recorded<T: DeserializeOwned>(
    log: &RunLog,
    number: usize,
    step: &str,
    result: Option<CallResult>,
) -> Result<T, BoxError> {
    match result {
        // The work must not take this for the step's own failure, and do something in its place.
        Some(CallResult::Value(json)) => serde_json::from_str(&json).map_err(|_| {
            let problem = Unreadable::Type(std::any::type_name::<T>());
            log.stop(format!("call {number}, `{step}`, is done, but {problem}")).into()
        }),
        Some(CallResult::Reason(reason)) => Err(Failure::Permanent(reason).into()),
        _ => Err("it failed in an earlier run, which then made other writes".into()),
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
