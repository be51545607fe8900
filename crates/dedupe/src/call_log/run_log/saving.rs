//! Storing a run's log, and keeping the lease that its head is.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use tokio::time::sleep;
use tower_steady_internal::lock;

use super::{Halt, RunLog, SharedRunLog};
use crate::{
    Record, StoreError,
    call_log::{
        format::Head,
        storage::{SaveError, Storage},
    },
};

/// The condition on which a save writes to the store.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum SaveCondition {
    Always,
    /// If events have yet to be stored.
    Changed,
    /// If a head is stored.
    Leased,
    /// If the save lets a lease replace an idle transaction, and so frees a connection.
    Holding,
}

/// Dropping this stops the lease's renewal, as when a run is cancelled.
pub(crate) struct RunningGuard<'a>(&'a RunLog);

impl Drop for RunningGuard<'_> {
    fn drop(&mut self) {
        lock(&self.0.0.state).lease = Duration::ZERO;
    }
}

impl RunLog {
    pub(crate) fn running(&self) -> RunningGuard<'_> {
        RunningGuard(self)
    }

    /// Stores what has been logged so far. If that fails, the run is halted.
    pub(in crate::call_log) async fn flush(&self) -> Result<(), Halt> {
        self.save(SaveCondition::Changed).await.map_err(|error| self.halt_with(error.into()))
    }

    /// If an idle transaction holds the key, replaces it with a lease, which frees its connection.
    /// The save goes on whether or not the result is awaited.
    pub(crate) fn release_connection(&self) -> impl Future<Output = ()> + use<> {
        let saving = self.save(SaveCondition::Holding);
        async { _ = saving.await }
    }

    /// Saves the log if its lease has lapsed or a failure is unsaved, so that another run cannot
    /// start from an older log. Call it just before taking a connection, which may be the last that
    /// a pooler has.
    pub(crate) async fn prepare_transaction(&self) -> Result<(), SaveError> {
        let must_save = {
            let state = lock(&self.0.state);
            let has_lapsed = state.written_at.is_some_and(|at| at.elapsed() >= state.lease);
            has_lapsed || state.has_unsaved_failure
        };
        if must_save { self.save(SaveCondition::Leased).await } else { Ok(()) }
    }

    /// If `record` is a success or a refusal, marks it as covering the log's writes. Writes that
    /// this run skipped stay listed.
    pub(crate) async fn prepare_commit(&self, record: &mut Record) -> Result<(), SaveError> {
        if !record.state.is_resolved() {
            return Ok(());
        }
        let skipped = lock(&self.0.state).calls.skipped();
        if !skipped.is_empty() {
            tracing::error!("a rerun finished without a write that an earlier run had sent");
            // The log must name the skipped writes before the record covers it, or they would never
            // be listed.
            self.0.storage.lock().await.head.skipped = skipped;
            self.save(SaveCondition::Always).await?;
        }
        let saved = self.prepare_transaction().await;
        if let Some(version) = self.stop_saving().await {
            Head::settle(record, version);
        }
        saved
    }

    /// Returns the version of the stored head, if there may be one.
    async fn stop_saving(&self) -> Option<u32> {
        {
            let state = &mut *lock(&self.0.state);
            if state.version.is_some() && state.calls.unsaved.iter().all(|it| !it.is_send()) {
                state.is_settled = true;
                return state.version;
            }
        }
        let storage = self.0.storage.lock().await;
        lock(&self.0.state).is_settled = true;
        storage.may_exist().then(|| storage.head.version())
    }

    /// The stored log, if there is one and the committed `record` covers it, so that it can be
    /// deleted.
    pub(crate) async fn settled_by(&self, record: &Record) -> Option<Storage> {
        let storage = self.0.storage.lock().await;
        (storage.may_exist() && storage.head.is_settled_by(record)).then(|| storage.clone())
    }

    /// Ends a run that has not settled the log, so that the next need not wait for its lease.
    /// If this fails, the log still lists writes that had no effect. That is safe: an operator
    /// sees too many, never too few.
    pub(crate) async fn release(&self) {
        let mut storage = self.0.storage.lock().await;
        let has_only_failures = {
            let state = &mut *lock(&self.0.state);
            (state.lease, state.is_settled) = (Duration::ZERO, false);
            storage.head.obstacle = match &state.halt {
                Some(Halt::Stopped(why)) => Some(why.clone()),
                _ => state.calls.describe_withheld(),
            };
            state.calls.history.has_only_failures()
        };
        if has_only_failures && storage.head.pages == 0 {
            _ = storage.delete().await;
        } else {
            drop(storage);
            _ = self.save(SaveCondition::Leased).await;
        }
    }

    /// Saves the log in a task of its own, so that the write finishes even if the caller is
    /// dropped.
    pub(super) fn save(
        &self,
        when: SaveCondition,
    ) -> impl Future<Output = Result<(), SaveError>> + use<> {
        let log = self.clone();
        let saving = tokio::spawn(async move {
            let saved = log.save_now(when).await;
            log.start_renewing().await;
            saved
        });
        async { saving.await.unwrap_or_else(|cancelled| Err(StoreError::new(cancelled).into())) }
    }

    async fn save_now(&self, when: SaveCondition) -> Result<(), SaveError> {
        let storage = &mut *self.0.storage.lock().await;
        let (lease, had_failure) = {
            let state = &mut *lock(&self.0.state);
            if state.is_settled {
                return Ok(());
            }
            storage.queued.append(&mut state.calls.unsaved);
            state.version = state.version.filter(|_| storage.queued.is_empty());
            storage.head.name.clone_from(&state.name);
            (state.lease, state.has_unsaved_failure)
        };
        let is_due = match when {
            SaveCondition::Always => true,
            SaveCondition::Changed => !storage.queued.is_empty(),
            SaveCondition::Leased => storage.may_exist(),
            SaveCondition::Holding => false,
        };
        let hold = self.0.hold.get().and_then(Weak::upgrade);
        let hold =
            hold.filter(|_| !storage.may_exist() && (is_due || when == SaveCondition::Holding));
        let must_save = match hold {
            // If this write fails, the transaction is lost, and only a lease can hold the key.
            Some(hold) => {
                storage.save_through(&*hold, lease).await.map_or(true, |it| !it && is_due)
            }
            None => is_due,
        };
        if must_save {
            let saved = storage.save(lease).await;
            if let Err(SaveError::Superseded) = saved {
                self.halt_with(SaveError::Superseded.into());
            }
            saved?;
        }
        let state = &mut *lock(&self.0.state);
        if had_failure && storage.queued.is_empty() && state.calls.unsaved.is_empty() {
            state.has_unsaved_failure = false;
        }
        state.written_at = storage.written_at;
        state.version = storage.written_at.map(|_| storage.head.version());
        // The store counts a log's age from its first write, however long the run took to make it.
        state.age = state.age.or(storage.written_at.map(|at| (Duration::ZERO, at)));
        Ok(())
    }

    /// A task of its own renews the lease, since the work may block the run's task.
    async fn start_renewing(&self) {
        if self.0.storage.lock().await.may_exist() {
            self.0.renewer.call_once(|| _ = tokio::spawn(renew(Arc::downgrade(&self.0))));
        }
    }
}

async fn renew(shared: Weak<SharedRunLog>) {
    let lease = || {
        let shared = shared.upgrade()?;
        let state = lock(&shared.state);
        let is_over = state.is_settled || shared.began.elapsed() > shared.lease_limit;
        Some(state.lease).filter(|lease| !lease.is_zero() && !is_over)
    };
    while let Some(length) = lease() {
        sleep(length / 3).await;
        let Some(log) = lease().and(shared.upgrade()).map(RunLog) else { return };
        if let Err(SaveError::Superseded) = log.save_now(SaveCondition::Leased).await {
            return;
        }
    }
}
