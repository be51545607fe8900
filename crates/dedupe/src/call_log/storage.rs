//! Writing a log's record, and tying it to the record that settles it.

use std::{sync::Arc, time::Duration};

use super::StoredLog;
use crate::{
    Fingerprint, Intent, Record, RecordId, State, StoreError,
    engine::LogStore,
    store::{Change, Fence, Write, Written},
    typed,
};

/// An operation's record takes these bits of its log's token, to say that it accounts for the
/// log's writes. A log that some other run wrote or added to does not match, and stays listed.
const SETTLES: u64 = !0 << 32;

/// Under a shorter retention, a record could expire before its log was deleted with a later batch.
const LEAST_RETENTION_TO_DEFER: Duration = Duration::from_secs(600);

/// The stored side of one run's log.
pub(crate) struct Storage {
    store: Arc<LogStore>,
    operation: RecordId,
    fingerprint: Fingerprint,
    timeout: Duration,
    /// The token of the log's record, if it has one.
    token: Option<u64>,
    failure: Option<LogFailure>,
    is_settled: bool,
}

/// Why a run can log no more, and so can neither send a write nor commit.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum LogFailure {
    #[error("the write could not be logged first: {0}")]
    Store(#[from] StoreError),
    #[error("another run of this operation has logged a write, or it has been resolved")]
    Superseded,
}

pub(crate) fn is_settled_by(log: &Record, record: &Record) -> bool {
    record.state.is_resolved() && (log.token ^ record.token) & SETTLES == 0
}

impl Storage {
    pub(crate) fn new(
        store: Arc<LogStore>,
        intent: &Intent,
        timeout: Duration,
        token: Option<u64>,
    ) -> Self {
        let (operation, fingerprint) = (intent.id.clone(), intent.fingerprint);
        Self { store, operation, fingerprint, timeout, token, failure: None, is_settled: false }
    }

    pub(super) fn has_log(&self) -> bool {
        self.token.is_some()
    }

    pub(crate) fn failure(&self) -> Option<LogFailure> {
        self.failure.clone()
    }

    /// Stores the log, if it has `changed`. A task that outlives a settled run logs nothing.
    pub(super) async fn save(&mut self, changed: Option<StoredLog>) -> Result<(), LogFailure> {
        if let Some(log) = changed.filter(|_| self.failure.is_none() && !self.is_settled) {
            self.failure = self.replace(log).await.err();
        }
        self.failure().map_or(Ok(()), Err)
    }

    async fn replace(&mut self, log: StoredLog) -> Result<(), LogFailure> {
        let data = typed::encode(&log).map_err(StoreError::unwritten)?;
        let next = Record::new(State::Running, self.fingerprint, data, Duration::ZERO);
        let next = Some(next).filter(|_| !log.entries.is_empty());
        let token = next.as_ref().map(|record| record.token);
        let change = match (self.token, next) {
            (Some(token), next) => Change::Swap(Fence { token, lapsed: false }, next),
            (None, Some(first)) => Change::Claim(first),
            (None, None) => return Ok(()),
        };
        let write = Write { id: self.operation.call_log(), change };
        match self.store.writes().await?.write(&write, self.timeout).await? {
            Written::Applied => self.token = token,
            Written::Found(_) | Written::Fenced => return Err(LogFailure::Superseded),
        }
        Ok(())
    }

    /// Makes `record`, which is about to be committed, account for the log as it is stored.
    pub(crate) fn settle_with(&self, record: &mut Record) {
        if let Some(token) = self.token {
            record.token = token & SETTLES | record.token & !SETTLES;
        }
    }

    /// Deletes the log, now that the record which settles it is committed. If this fails, the
    /// next listing does it.
    pub(crate) async fn clear(&mut self, retention: Duration) {
        self.is_settled = true;
        let Some(token) = self.token else { return };
        let Ok(writes) = self.store.writes().await else { return };
        let change = Change::Swap(Fence { token, lapsed: false }, None);
        let write = Write { id: self.operation.call_log(), change };
        if retention >= LEAST_RETENTION_TO_DEFER {
            writes.write_with_next_batch(write, self.timeout).await;
        } else {
            _ = writes.write(&write, self.timeout).await;
        }
    }
}
