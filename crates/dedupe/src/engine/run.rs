//! One transactional run's effects outside its transaction.

use std::sync::{Arc, Once};

use tokio::time::Instant;
use tower_steady_core::{Context, internal::LostWrites};

use super::{Engine, rules::Doubt};
use crate::{
    Answer, Intent,
    call_log::{RunLog, Storage, StoredLog},
};

pub(super) struct Run {
    pub(super) context: Context,
    pub(super) log: RunLog,
    lost: LostWrites,
}

impl<C: Send + 'static> Engine<C> {
    /// Reads what earlier runs logged, unless the key is known to have no log, and says whether
    /// that allows another.
    pub(super) async fn start_run<T>(
        &self,
        intent: &Intent,
        parent: Context,
        may_have_log: bool,
    ) -> Result<Run, Answer<T>> {
        let logs = self.shared.logs.clone().expect("transactional mode has logs");
        let (asked, timeout) = (Instant::now(), self.settings.store_timeout);
        let (mut earlier, mut token) = (None, None);
        if may_have_log && let Some(record) = logs.get(&intent.id, timeout).await? {
            let log = StoredLog::read(&record)?;
            if record.fingerprint != intent.fingerprint {
                return Err(Answer::Mismatch);
            } else if !log.allows_rerun(record.age) {
                return Err(Answer::Unknown);
            }
            (earlier, token) = (Some((log, record.age)), Some(record.token));
        }
        let log = RunLog::new(Storage::new(logs, intent, timeout, token), earlier, asked);
        let context = self.context(parent.with_call_log(Some(Arc::new(log.clone()))), &intent.id);
        Ok(Run { context, log, lost: LostWrites::watch() })
    }
}

impl Run {
    /// What is in doubt if this run does not commit a success.
    pub(super) fn doubt(&self) -> Doubt {
        static EXPLAINED: Once = Once::new();
        let (calls, lost) = (self.context.child_effects(), self.lost.any());
        if lost {
            EXPLAINED.call_once(|| {
                tracing::warn!(
                    "an operation failed while a write with no context and no key of its own was \
                     made, so it is recorded as unknown; start a handler's tasks with \
                     `tower_steady::spawn`, give a `Buffer` its `CallOptions::context`, and run \
                     background work in `Context::detached().scope(..)`"
                );
            });
        }
        let may_have_applied = lost || calls.may_have_applied() || self.log.may_have_applied();
        Doubt {
            may_have_applied,
            outlasts_refusal: may_have_applied && !calls.is_compensated()
                || self.log.has_unmatched(),
            forbids_rerun: lost || !calls.is_repeatable(),
        }
    }
}
