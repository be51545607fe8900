//! Where call logs are kept: with the records, or in a store beside them.

use std::{sync::Arc, time::Duration};

use tokio::sync::OnceCell;

use super::{time::call_store, write_queue::WriteQueue};
use crate::{Record, RecordId, StoreError, store::SideStore};

pub(crate) struct LogStore {
    side: Option<Arc<dyn SideStore>>,
    writes: OnceCell<Arc<WriteQueue>>,
}

impl LogStore {
    /// With no `side` store, logs share the batches of `records`.
    pub(super) fn new(records: &Arc<WriteQueue>, side: Option<Arc<dyn SideStore>>) -> Arc<Self> {
        let writes = OnceCell::new_with(side.is_none().then(|| records.clone()));
        Arc::new(Self { side, writes })
    }

    pub(crate) async fn writes(&self) -> Result<&Arc<WriteQueue>, StoreError> {
        let open = async || {
            let side = self.side.as_ref().expect("the records' queue is set from the start");
            Ok(WriteQueue::new(Box::pin(side.open()).await?))
        };
        self.writes.get_or_try_init(open).await
    }

    /// As [`writes`](Self::writes), unless nothing has ever been logged.
    pub(super) async fn existing(&self) -> Result<Option<&Arc<WriteQueue>>, StoreError> {
        match &self.side {
            Some(side) if !self.writes.initialized() && !side.exists() => Ok(None),
            _ => self.writes().await.map(Some),
        }
    }

    /// The log of the operation `id`.
    pub(super) async fn get(
        &self,
        id: &RecordId,
        timeout: Duration,
    ) -> Result<Option<Record>, StoreError> {
        let get = async {
            let Some(writes) = self.existing().await? else { return Ok(None) };
            writes.store.get(&id.call_log()).await
        };
        call_store(timeout, get).await
    }

    /// Deletes the settled logs that no later batch has taken along.
    pub(super) async fn flush(&self, timeout: Duration) {
        if let Some(writes) = self.writes.get() {
            writes.flush(timeout).await;
        }
    }
}
