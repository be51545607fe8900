//! Looking up and listing records.

use bytes::Bytes;

use super::{Dedupe, Engine};
use crate::{Listing, Record, RecordId, State, Status, StoreError, store::Records};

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
        // Checks the places in the order that a run moves through them, so that a run which moves
        // on between two checks is not missed.
        let (is_running, log) = (self.0.is_running(id).await?, self.0.read_log(id).await?);
        Ok(match (self.get(id).await?, log) {
            (Some(record), _) if record.state != State::Running || record.is_abandoned() => {
                Status::Recorded(record)
            }
            (None, None) if !is_running => Status::Absent,
            (None, Some(log)) if !is_running && !log.is_leased() => {
                match log.history(&self.0.logs()).await?.may_stand() {
                    true => Status::Recorded(Record { data: Bytes::new(), ..log.record }),
                    false => Status::Absent,
                }
            }
            _ => Status::Running,
        })
    }

    /// Lists a namespace's records, in no particular order.
    pub fn list<'a>(&'a self, namespace: &'a str, listing: Listing) -> Records<'a> {
        self.0.shared.store.list(namespace, listing)
    }
}

impl<C: Send + 'static> Engine<C> {
    pub(super) async fn is_running(&self, id: &RecordId) -> Result<bool, StoreError> {
        Ok(self.shared.singleflight.contains(id) || self.is_running_elsewhere(id).await?)
    }
}
