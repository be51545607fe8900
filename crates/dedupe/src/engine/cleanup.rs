//! Deleting the logs of operations that are resolved.
//!
//! A record that settles a log is committed with no expiry. Then the log is marked as settled, the
//! record is given its retention, and the log is deleted. After a crash between any two of those,
//! the next listing does the rest, so a finished operation is never taken for an unfinished one.

use std::{
    mem,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::join_all;
use tower_steady_internal::lock;

use super::write_queue::{MAX_BATCH, WriteQueue};
use crate::{
    Record, RecordId,
    call_log::{Head, SaveError, Storage},
    store::{Change, Fence, Write},
};

/// With a shorter retention than this, a log is deleted at once. Waiting for the next sweep would
/// keep its record noticeably longer than the retention.
const LEAST_RETENTION_TO_DEFER: Duration = Duration::from_secs(600);

/// A log to delete, and the record of its operation.
pub(super) struct SettledLog {
    pub(super) id: RecordId,
    pub(super) log: Storage,
    pub(super) record: Option<Record>,
}

/// Gathers settled logs, so that a whole batch of them shares each commit.
pub(super) struct Cleanup {
    records: Arc<WriteQueue>,
    waiting: Mutex<Vec<SettledLog>>,
    flushing: tokio::sync::Mutex<()>,
}

impl Cleanup {
    pub(super) fn new(records: Arc<WriteQueue>) -> Arc<Self> {
        Arc::new(Self { records, waiting: Mutex::default(), flushing: <_>::default() })
    }

    pub(super) async fn later(self: &Arc<Self>, settled: SettledLog, timeout: Duration) {
        if settled.log.head().retention() < LEAST_RETENTION_TO_DEFER {
            _ = self.now(settled, timeout).await;
            return;
        }
        let mut waiting = lock(&self.waiting);
        waiting.push(settled);
        if waiting.len() == MAX_BATCH {
            let cleanup = self.clone();
            tokio::spawn(async move { cleanup.flush(timeout).await });
        }
    }

    pub(super) async fn flush(&self, timeout: Duration) {
        let _flushing = self.flushing.lock().await;
        let waiting = mem::take(&mut *lock(&self.waiting));
        join_all(waiting.into_iter().map(|settled| self.now(settled, timeout))).await;
    }

    pub(super) async fn now(
        &self,
        settled: SettledLog,
        timeout: Duration,
    ) -> Result<(), SaveError> {
        let SettledLog { id, mut log, record } = settled;
        log.mark_settled().await?;
        if let Some(record) = record.filter(Head::is_keeping) {
            let fence = Fence { token: record.token, lapsed: false };
            let record = Record { ttl: log.head().retention().min(Record::MAX_TTL), ..record };
            let write = Write { id, change: Change::Swap(fence, Some(record)) };
            self.records.write(&write, timeout).await?;
        }
        log.delete().await
    }
}
