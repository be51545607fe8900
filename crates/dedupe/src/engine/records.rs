//! Looking up, listing and resolving records.

use std::time::Duration;

use bytes::Bytes;

use super::{Dedupe, Engine};
use crate::{
    Ending, Listing, Record, RecordId, State, Status, StoreError,
    call_log::is_settled_by,
    store::{Change, Fence, Records, Write, Written},
};

impl<C: Send + 'static> Dedupe<C> {
    /// Looks up a record. Work in an open transaction has none yet.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn get(&self, id: &RecordId) -> Result<Option<Record>, StoreError> {
        self.0.get(id).await
    }

    /// Says what has become of a key. Unlike [`get`](Self::get), it sees open transactions, but
    /// on SQLite only those of this process. An operation that logged a write and left no record
    /// reads as abandoned.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn status(&self, id: &RecordId) -> Result<Status, StoreError> {
        let held = self.0.is_running(id).await?;
        Ok(match self.get(id).await? {
            Some(record) if record.state != State::Running || record.is_abandoned() => {
                Status::Recorded(record)
            }
            None if !held => {
                let log = self.0.get_log(id).await?;
                log.map_or(Status::Absent, |log| Status::Recorded(abandoned(&log)))
            }
            _ => Status::Running,
        })
    }

    /// Lists a namespace's records, in no particular order.
    pub fn list<'a>(&'a self, namespace: &'a str, listing: Listing) -> Records<'a> {
        self.0.shared.store.list(namespace, listing)
    }

    /// Stops an [unresolved](Self::unresolved) operation from being rerun: its duplicates are told
    /// that its outcome is unknown. Call it before undoing the operation's writes, so that no rerun
    /// commits meanwhile. It does not hold against `rerun_abandoned`.
    ///
    /// Returns false, and changes nothing, if it is running or is not in doubt.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn abandon(&self, id: &RecordId) -> Result<bool, StoreError> {
        Ok(self.0.record_in_doubt(id).await?.is_some())
    }

    /// Records how an [unresolved](Self::unresolved) operation turned out to have ended,
    /// with `data` for its duplicates to get until `retention` is over. After `NotApplied`, the
    /// next duplicate runs.
    ///
    /// Returns false, and changes nothing, if it is running or is not in doubt, or if `ending` is
    /// not `Success`, `Refusal` or `NotApplied`.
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
        let state = match ending {
            Ending::Success => Some(State::Succeeded),
            Ending::Refusal => Some(State::Refused),
            Ending::NotApplied => None,
            _ => return Ok(false),
        };
        let engine = &self.0;
        let (record, log) = (engine.record_in_doubt(id).await?, engine.get_log(id).await?);
        let Some(record) = record else {
            // A log that the record does not account for needs only to be looked at.
            let settled = self.get(id).await?.filter(|record| record.state.is_resolved());
            return match log.zip(settled).filter(|(log, record)| !is_settled_by(log, record)) {
                Some((log, _)) => engine.delete_log(id, &log).await,
                None => Ok(false),
            };
        };
        let next = state.map(|state| Record::new(state, record.fingerprint, data, retention));
        // The log goes while a record stands, so that no rerun starts from it.
        let (before, after) = if next.is_none() { (log, None) } else { (None, log) };
        if let Some(log) = before {
            engine.delete_log(id, &log).await?;
        }
        let fence = Fence { token: record.token, lapsed: record.is_abandoned() };
        let write = Write { id: id.clone(), change: Change::Swap(fence, next) };
        let resolved = engine.write(&write).await? == Written::Applied;
        if let Some(log) = after.filter(|_| resolved) {
            engine.delete_log(id, &log).await?;
        }
        Ok(resolved)
    }
}

impl<C: Send + 'static> Engine<C> {
    pub(super) async fn is_running(&self, id: &RecordId) -> Result<bool, StoreError> {
        Ok(self.shared.singleflight.contains(id) || self.is_held(id).await?)
    }

    pub(super) async fn get_log(&self, id: &RecordId) -> Result<Option<Record>, StoreError> {
        let Some(logs) = &self.shared.logs else { return Ok(None) };
        logs.get(id, self.settings.store_timeout).await
    }

    pub(super) async fn delete_log(&self, id: &RecordId, log: &Record) -> Result<bool, StoreError> {
        let Some(logs) = &self.shared.logs else { return Ok(false) };
        let change = Change::Swap(Fence { token: log.token, lapsed: false }, None);
        let write = Write { id: id.call_log(), change };
        let written = logs.writes().await?.write(&write, self.settings.store_timeout).await?;
        Ok(written == Written::Applied)
    }

    /// The operation's record, if it is in doubt. One that has only a log is given one.
    async fn record_in_doubt(&self, id: &RecordId) -> Result<Option<Record>, StoreError> {
        let mut record = self.get(id).await?;
        if record.is_none()
            && !self.is_running(id).await?
            && let Some(log) = self.get_log(id).await?
        {
            let mark = Record { token: rand::random(), ..abandoned(&log) };
            let claim = Write { id: id.clone(), change: Change::Claim(mark.clone()) };
            record = match self.write(&claim).await? {
                Written::Found(first) => Some(first),
                _ => Some(mark),
            };
        }
        Ok(record.filter(Record::is_in_doubt))
    }
}

/// The record that stands for an operation which has only this log.
fn abandoned(log: &Record) -> Record {
    Record { data: Bytes::new(), ..log.clone() }
}
