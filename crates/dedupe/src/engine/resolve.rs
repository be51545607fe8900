//! Acting on an operation that is in doubt.

use std::time::Duration;

use bytes::Bytes;
use serde::Serialize;

use super::{Dedupe, Engine, unresolved::InDoubt};
use crate::{
    Ending, Record, RecordId, Resolution, State, StoreError,
    call_log::{SaveError, Storage, amend},
    store::{Change, Fence, Write, Written},
};

/// Each of these methods returns false, and changes nothing, if the operation is running or is not
/// in doubt. Given an id from [`unresolved`](Self::unresolved), it also returns false if the
/// operation has made another write since it was listed. List it again in that case. A method
/// returns an error only if the store fails.
impl<C: Send + 'static> Dedupe<C> {
    /// Stops an [unresolved](Self::unresolved) operation from being rerun: its duplicates are told
    /// that its outcome is unknown. Call it before undoing the operation's writes, so that no rerun
    /// commits meanwhile. It does not hold against `rerun_abandoned`.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn abandon(&self, id: &RecordId) -> Result<bool, StoreError> {
        Ok(self.0.stop_reruns(id).await?.is_some())
    }

    /// Lets the next duplicate of an [unresolved](Self::unresolved) operation run, and go on from
    /// its log. This is [`Resolution::Rerun`].
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn rerun(&self, id: &RecordId) -> Result<bool, StoreError> {
        match self.0.in_doubt(id).await?.map(|found| found.record) {
            None => Ok(false),
            Some(None) => Ok(true),
            Some(Some(record)) if record.state.is_resolved() => Ok(false),
            Some(Some(record)) => self.0.replace(id, &record, None).await,
        }
    }

    /// Records how an [unresolved](Self::unresolved) operation turned out to have ended,
    /// with `data` for its duplicates to get until `retention` is over. After `NotApplied`, the
    /// next duplicate runs. Any `ending` but that, `Success` and `Refusal` changes nothing.
    ///
    /// An operation that has finished, and is listed for writes that its last run did not make,
    /// keeps its result. Those writes are taken off the list.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn resolve(
        &self,
        id: &RecordId,
        ending: Ending,
        data: Bytes,
        retention: Duration,
    ) -> Result<bool, StoreError> {
        let engine = &self.0;
        if state_of(ending).is_none() && ending != Ending::NotApplied {
            return Ok(false);
        }
        let Some((found, record)) = engine.stop_reruns(id).await? else { return Ok(false) };
        let Some(state) = state_of(ending).filter(|_| !record.state.is_resolved()) else {
            // The log is deleted while a record still blocks the key, so that no rerun can start
            // from the old log.
            if let Some(log) = found.log
                && !engine.delete_log(id, log, Some(record.clone())).await?
            {
                return Ok(false);
            }
            return Ok(record.state.is_resolved() || engine.replace(id, &record, None).await?);
        };
        let next = Record::new(state, record.fingerprint, data, retention);
        let Some(next) = engine.settling(found, next).await? else { return Ok(false) };
        let is_resolved = engine.replace(id, &record, Some(next)).await?;
        // Inspecting a settled log deletes it, which is all that this call is for.
        engine.in_doubt(id).await.map(|_| is_resolved)
    }

    /// As [`resolve`](Self::resolve), but the record is written in your own transaction on
    /// `connection`, and commits with your writes. Roll back unless this returns true. Call it
    /// before your other statements, since on SQLite it may need to write the log.
    ///
    /// # Errors
    ///
    /// If the store fails or is leased, `ending` is neither `Success` nor `Refusal`, or the
    /// operation has finished and is listed only for writes that it left.
    pub async fn resolve_in(
        &self,
        connection: &mut C,
        id: &RecordId,
        ending: Ending,
        data: Bytes,
        retention: Duration,
    ) -> Result<bool, StoreError> {
        let (Some(store), Some(state)) = (&self.0.transactions, state_of(ending)) else {
            let cause =
                "only a result or a refusal of transactional work can be recorded in a transaction";
            return Err(StoreError::rejection(cause));
        };
        let Some(found) = self.0.in_doubt(id).await? else { return Ok(false) };
        if found.record.as_ref().is_some_and(|record| record.state.is_resolved()) {
            return Err(StoreError::rejection("the operation has a result already; use `resolve`"));
        }
        let replacing = found.record.as_ref().map(|record| record.token);
        let next = Record::new(state, found.listed.fingerprint, data, retention);
        let Some(next) = self.0.settling(found, next).await? else { return Ok(false) };
        store.write_in(connection, id, &next, replacing).await
    }

    /// Logs what was `found` of one of an [unresolved](Self::unresolved) operation's calls, so that
    /// a rerun can go on past it. The result of a step is its value, and that of an HTTP call the
    /// JSON body of a 200. If the operation was abandoned, follow this with [`rerun`](Self::rerun).
    ///
    /// # Errors
    ///
    /// If the store fails, no call has that `number`, or the result is over 256 KiB.
    pub async fn resolve_call(
        &self,
        id: &RecordId,
        number: usize,
        found: Resolution<impl Serialize>,
    ) -> Result<bool, StoreError> {
        let Some(InDoubt { log, calls, .. }) = self.0.in_doubt(id).await? else { return Ok(false) };
        let Some(log) = log.filter(|_| number < calls) else {
            return Err(StoreError::rejection(format!("the operation has no call {number}")));
        };
        amend(Storage::after(self.0.logs(), id.clone(), log), number, found).await
    }
}

impl<C: Send + 'static> Engine<C> {
    /// Finds the operation in doubt, and the record that stops its reruns. If the operation has
    /// only a log, this writes such a record.
    async fn stop_reruns(&self, id: &RecordId) -> Result<Option<(InDoubt, Record)>, StoreError> {
        let Some(found) = self.in_doubt(id).await? else { return Ok(None) };
        if let Some(record) = found.record.clone() {
            return Ok(Some((found, record)));
        }
        let mark =
            Record::new(State::Running, found.listed.fingerprint, Bytes::new(), Duration::ZERO);
        let claim = Write { id: id.clone(), change: Change::Claim(mark.clone()) };
        if self.write(&claim).await? != Written::Applied {
            return Ok(None);
        }
        // A rerun takes the lease and then looks for a record. This code writes the record and then
        // looks at the lease, so at least one of the two sees the other.
        let token = self.read_log(id).await?.map(|log| log.record.token);
        if token != found.log.as_ref().map(|log| log.record.token) {
            return self.replace(id, &mark, None).await.map(|_| None);
        }
        Ok(Some((found, mark)))
    }

    /// Makes `record` settle the operation's log, unless that has changed since it was `found`.
    async fn settling(
        &self,
        found: InDoubt,
        mut record: Record,
    ) -> Result<Option<Record>, StoreError> {
        let Some(log) = found.log else { return Ok(Some(record)) };
        let mut log = Storage::after(self.logs(), found.listed.id, log);
        Ok(SaveError::passed(log.settle_with(&mut record).await)?.then_some(record))
    }

    async fn replace(
        &self,
        id: &RecordId,
        old: &Record,
        next: Option<Record>,
    ) -> Result<bool, StoreError> {
        let fence = Fence { token: old.token, lapsed: old.is_abandoned() };
        let write = Write { id: id.clone(), change: Change::Swap(fence, next) };
        Ok(self.write(&write).await? == Written::Applied)
    }
}

fn state_of(ending: Ending) -> Option<State> {
    match ending {
        Ending::Success => Some(State::Succeeded),
        Ending::Refusal => Some(State::Refused),
        _ => None,
    }
}
