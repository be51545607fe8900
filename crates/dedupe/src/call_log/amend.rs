//! Adding what an operator found about one call to its log.

use std::time::Duration;

use serde::Serialize;

use super::{
    format::{CallEnding, CallOutcome, CallResult, Event},
    step::to_json,
    storage::{SaveError, Storage},
};
use crate::{Resolution, StoreError};

/// Logs what an operator `found` had become of the call with this number. Returns whether the log
/// changed.
pub(crate) async fn amend(
    mut storage: Storage,
    call: usize,
    found: Resolution<impl Serialize>,
) -> Result<bool, StoreError> {
    let ended = |outcome, result| {
        let is_final = outcome == CallOutcome::Failed;
        Event::Allowed {
            call,
            ending: Some(CallEnding { outcome, is_final, result: Some(result) }),
        }
    };
    storage.queued.push(match found {
        Resolution::Finished(value) => {
            let json = to_json(&value).map_err(StoreError::rejection)?;
            ended(CallOutcome::Succeeded, CallResult::Value(json))
        }
        Resolution::Refused(reason) => ended(CallOutcome::Failed, CallResult::Reason(reason)),
        Resolution::NotApplied => Event::Voided { call },
        Resolution::Rerun => Event::Allowed { call, ending: None },
        Resolution::Unknown => return Ok(false),
    });
    storage.head.obstacle = None;
    SaveError::passed(storage.save(Duration::ZERO).await)
}
