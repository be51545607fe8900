//! Looking up, listing and resolving records.

use std::time::Duration;

use super::Dedupe;
use crate::{
    Listing, Record, RecordId, Resolution, State, Status, StoreError,
    store::{Fence, Records},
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
        let held = self.0.shared.flights.has(id) || self.0.is_held(id).await?;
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

    /// Settles an operation that was abandoned, failed or panicked, and keeps the result for
    /// `retention`. Returns false, and changes nothing, if its record is in any other state.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn resolve(
        &self,
        id: &RecordId,
        resolution: Resolution,
        retention: Duration,
    ) -> Result<bool, StoreError> {
        let doubtful = |record: &Record| {
            record.is_abandoned() || matches!(record.state, State::Failed | State::Panicked)
        };
        let Some(record) = self.get(id).await?.filter(doubtful) else { return Ok(false) };
        let settled = |state, data| Some(Record::new(state, record.fingerprint, data, retention));
        let next = match resolution {
            Resolution::Succeeded(data) => settled(State::Succeeded, data),
            Resolution::Refused(data) => settled(State::Refused, data),
            Resolution::NotApplied => None,
        };
        let fence = Fence { token: record.token, lapsed: record.is_abandoned() };
        self.0.swap(id, fence, next.as_ref()).await
    }
}
