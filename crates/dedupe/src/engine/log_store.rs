//! Where call logs are kept: with the records, or in a store beside them.

use std::{sync::Arc, time::Duration};

use futures_util::TryStreamExt;
use tokio::{sync::OnceCell, time::Instant};

use super::{time::call_store, write_queue::WriteQueue};
use crate::{
    Listing, Record, RecordId, StoreError,
    call_log::{Head, StoredLog},
    record::log_namespace,
    store::{SideStore, Write, Written},
};

/// The store in which an engine keeps its call logs. The engine's clones share it.
pub(super) struct LogLocation {
    side: Option<Arc<dyn SideStore>>,
    writes: OnceCell<Arc<WriteQueue>>,
}

/// A [`LogLocation`], and how long each call to it may take.
#[derive(Clone)]
pub(crate) struct LogStore {
    pub(super) place: Arc<LogLocation>,
    pub(super) timeout: Duration,
}

impl LogLocation {
    /// With no `side` store, logs share the batches of `records`.
    pub(super) fn new(records: &Arc<WriteQueue>, side: Option<Arc<dyn SideStore>>) -> Arc<Self> {
        let writes = OnceCell::new_with(side.is_none().then(|| records.clone()));
        Arc::new(Self { side, writes })
    }

    async fn writes(&self) -> Result<&Arc<WriteQueue>, StoreError> {
        let open = async || {
            let side = self.side.as_ref().expect("the records' queue is set from the start");
            Ok(WriteQueue::new(Box::pin(side.open()).await?))
        };
        self.writes.get_or_try_init(open).await
    }

    /// As [`writes`](Self::writes), unless nothing has ever been logged.
    async fn existing(&self) -> Result<Option<&Arc<WriteQueue>>, StoreError> {
        match &self.side {
            Some(side) if !self.writes.initialized() && !side.exists() => Ok(None),
            _ => self.writes().await.map(Some),
        }
    }
}

impl LogStore {
    pub(crate) async fn write(&self, write: &Write) -> Result<Written, StoreError> {
        self.place.writes().await?.write(write, self.timeout).await
    }

    pub(crate) async fn get(&self, id: &RecordId) -> Result<Option<Record>, StoreError> {
        let get = async {
            let Some(writes) = self.place.existing().await? else { return Ok(None) };
            writes.store.get(id).await
        };
        call_store(self.timeout, get).await
    }

    /// The log of the operation `id`.
    pub(super) async fn read(&self, id: &RecordId) -> Result<Option<StoredLog>, StoreError> {
        let read_at = Instant::now();
        let Some(record) = self.get(&id.call_log()).await? else { return Ok(None) };
        Ok(Some(StoredLog { head: Head::read(&record)?, record, read_at }))
    }

    /// The operations of `namespace` that have a call log and are not running.
    pub(super) async fn idle(&self, namespace: &str) -> Result<Vec<RecordId>, StoreError> {
        let Some(writes) = self.place.existing().await? else { return Ok(Vec::new()) };
        let beside = log_namespace(namespace);
        let logs = writes.store.list(&beside, Listing::Unresolved).try_filter_map(|(id, head)| {
            let id = head.is_abandoned().then(|| RecordId::new(namespace, id.scope(), &id.key()));
            std::future::ready(Ok(id))
        });
        logs.try_collect().await
    }
}
