//! One transactional run: getting its key, and its effects outside its transaction.

use std::{
    sync::{Arc, Once},
    time::Duration,
};

use tokio::time::Instant;
use tower_steady_core::{Context, internal::LostWrites};

use super::{
    Engine,
    cleanup::SettledLog,
    metrics::report_lost_write,
    rules::Doubt,
    time::{Polling, call_store},
    transaction::Held,
};
use crate::{
    Answer, Intent, Record, RecordId, StoreError, TransactionalStore,
    call_log::{LeaseLimits, RunLog, SaveError, StackLog, Storage, StoredLog},
    store::{Begun, HoldOptions},
};

/// The right to run: a transaction that holds the key, or else the lease of the key's log.
pub(super) struct RunClaim<C> {
    pub(super) held: Option<Held<C>>,
    pub(super) log: RunLog,
}

/// The right to run, or the key's record.
type Started<C> = Result<RunClaim<C>, Record>;

pub(super) struct Run {
    pub(super) context: Context,
    pub(super) log: RunLog,
    lost: LostWrites,
    reported_lost: Once,
}

impl<C: Send + 'static> Engine<C> {
    /// Waits for the right to run, or finds the key's record.
    pub(super) async fn start<T>(
        &self,
        store: &dyn TransactionalStore<Connection = C>,
        intent: &Intent,
        deadline: Option<Instant>,
        polling: &mut Polling,
    ) -> Result<Started<C>, Answer<T>> {
        loop {
            let _reservation = self.reserve(store, intent, deadline).await?;
            let (fingerprint, limit) = (intent.fingerprint, self.hold_limit());
            let begin =
                store.begin(&intent.id, HoldOptions { fingerprint, limit, has_lease: false });
            let earlier = match call_store(self.settings.store_timeout, begin).await? {
                Begun::Found(record) => return Ok(Err(record)),
                Begun::Held(hold) => {
                    let (may_have_log, held) =
                        (hold.may_have_call_log(), Held { hold, _reservation });
                    let earlier =
                        if may_have_log { self.read_log(&intent.id).await? } else { None };
                    if earlier.is_none() {
                        let log = RunLog::first(self.logs(), intent, self.lease_limits());
                        return Ok(Ok(RunClaim { held: Some(held), log }));
                    }
                    _ = self.rollback(held).await;
                    earlier
                }
                Begun::Logged => {
                    drop(_reservation);
                    self.read_log(&intent.id).await?
                }
                Begun::Busy => {
                    drop(_reservation);
                    None
                }
            };
            if let Some(earlier) = earlier.filter(|log| !log.is_leased())
                && let Some(started) = Box::pin(self.take_over(intent, earlier)).await?
            {
                return Ok(started);
            }
            loop {
                if !polling.pause().await {
                    return Err(Answer::InProgress);
                }
                if !self.is_running_elsewhere(&intent.id).await? {
                    break;
                }
            }
        }
    }

    /// Takes the lease of the log that earlier runs left. On `None`, the caller must look at the
    /// key again.
    async fn take_over<T>(
        &self,
        intent: &Intent,
        earlier: StoredLog,
    ) -> Result<Option<Started<C>>, Answer<T>> {
        let history = earlier.history(&self.logs()).await?;
        let is_other_request = earlier.record.fingerprint != intent.fingerprint;
        if earlier.head.is_settled || is_other_request && !history.has_effects() {
            let record = self.get(&intent.id).await?;
            return Ok(self.delete_log(&intent.id, earlier, record).await.map(|_| None)?);
        } else if is_other_request {
            return Err(Answer::Mismatch);
        } else if history.why_no_rerun(earlier.record.age).is_some() {
            return self.get(&intent.id).await?.map(|it| Some(Err(it))).ok_or(Answer::Unknown);
        }
        let lease = self.lease_limits();
        let log = match RunLog::take_over(self.logs(), intent, lease, (earlier, history)).await {
            Ok(log) => log,
            Err(SaveError::Superseded) => return Ok(None),
            Err(SaveError::Store(error)) => return Err(error.into()),
        };
        // An operator stores a record and then looks at the lease. This code takes the lease and
        // then looks for a record, so at least one of the two sees the other.
        let found = self.get(&intent.id).await;
        if !matches!(found, Ok(None)) {
            log.release().await;
        }
        Ok(Some(found?.map_or(Ok(RunClaim { held: None, log }), Err)))
    }

    pub(super) fn run_in(&self, parent: Context, intent: &Intent, log: RunLog) -> Run {
        let stack_log = Arc::new(StackLog { log: log.clone(), step: None });
        let context = self.context(parent.with_call_log(Some(stack_log)), &intent.id);
        Run { context, log, lost: LostWrites::watch(), reported_lost: Once::new() }
    }

    /// How long a transaction may hold a key.
    pub(super) fn hold_limit(&self) -> Duration {
        self.settings.work_limit.saturating_add(self.settings.store_timeout)
    }

    fn lease_limits(&self) -> LeaseLimits {
        LeaseLimits { length: self.settings.lease, limit: self.hold_limit() }
    }

    /// Whether a transaction holds the key, or a run that has yet to commit has its lease.
    pub(super) async fn is_running_elsewhere(&self, id: &RecordId) -> Result<bool, StoreError> {
        let Some(store) = &self.transactions else { return Ok(false) };
        Ok(call_store(self.settings.store_timeout, store.is_held(id)).await?
            || self.read_log(id).await?.is_some_and(|log| log.is_leased())
                && self.get(id).await?.is_none())
    }

    pub(super) async fn read_log(&self, id: &RecordId) -> Result<Option<StoredLog>, StoreError> {
        if self.shared.logs.is_none() { Ok(None) } else { self.logs().read(id).await }
    }

    /// Deletes `log` unless it has changed since it was read, and returns whether it did.
    pub(super) async fn delete_log(
        &self,
        id: &RecordId,
        log: StoredLog,
        record: Option<Record>,
    ) -> Result<bool, StoreError> {
        let settled = SettledLog {
            id: id.clone(),
            log: Storage::after(self.logs(), id.clone(), log),
            record,
        };
        SaveError::passed(self.shared.cleanup.now(settled, self.settings.store_timeout).await)
    }
}

impl Run {
    /// Whether the work's effects are known: the log has its calls, or an outage explains why it
    /// made none. Other work that has not taken its transaction may have acted through a client
    /// that we cannot see.
    pub(super) fn is_accounted_for(&self) -> bool {
        let has_called = self.log.has_calls() || self.context.child_effects().has_met_outage();
        has_called && !self.log.has_unlogged_effect()
    }

    /// What is in doubt if this run does not commit a success.
    pub(super) fn doubt(&self) -> Doubt {
        let (calls, lost) = (self.context.child_effects(), self.lost.latest());
        let lost =
            lost.map(|write| self.reported_lost.call_once(|| report_lost_write(write))).is_some();
        let may_have_applied = lost || calls.may_have_applied() || self.log.may_stand();
        Doubt {
            may_have_applied,
            outlasts_refusal: may_have_applied && !calls.is_compensated() || self.log.has_skipped(),
            // Work that has undone its writes must not run again, since its calls would get replays
            // of writes that no longer stand.
            forbids_rerun: lost
                || self.log.forbids_rerun()
                || may_have_applied && calls.is_compensated(),
        }
    }
}
