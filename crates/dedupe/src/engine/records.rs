//! Looking up, listing and resolving records.

use std::time::Duration;

use bytes::Bytes;

use super::Dedupe;
use crate::{
    Ending, Listing, Record, RecordId, State, Status, StoreError,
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
    /// on SQLite only those of this process.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn status(&self, id: &RecordId) -> Result<Status, StoreError> {
        let held = self.0.shared.singleflight.contains(id) || self.0.is_held(id).await?;
        Ok(match self.get(id).await? {
            Some(record) if record.state != State::Running || record.is_abandoned() => {
                Status::Recorded(record)
            }
            None if !held => Status::Absent,
            _ => Status::Running,
        })
    }

    /// Lists a namespace's records, in no particular order.
    pub fn list<'a>(&'a self, namespace: &'a str, listing: Listing) -> Records<'a> {
        self.0.shared.store.list(namespace, listing)
    }

    /// Records how an operation that was abandoned, failed or panicked turned out to have ended,
    /// with `data` for its duplicates to get until `retention` is over. After `NotApplied`, the
    /// next duplicate runs.
    ///
    /// Returns false, and changes nothing, if its record is in any other state, or if `ending` is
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
        let doubtful = |record: &Record| {
            record.is_abandoned() || matches!(record.state, State::Failed | State::Panicked)
        };
        let Some(record) = self.get(id).await?.filter(doubtful) else { return Ok(false) };
        let next = state.map(|state| Record::new(state, record.fingerprint, data, retention));
        let fence = Fence { token: record.token, lapsed: record.is_abandoned() };
        let write = Write { id: id.clone(), change: Change::Swap(fence, next) };
        Ok(self.0.write(&write).await? == Written::Applied)
    }
}
