//! SQLite, with a crash at a chosen commit.

use std::{future::pending, sync::Arc, time::SystemTime};

use tower_steady_dedupe::{
    Listing, Record, RecordId, Store, StoreError, TransactionalStore,
    store::{Begun, Fence, Hold, HoldOptions, PendingWriter, Records, SideStore, async_trait},
};
use tower_steady_store::SqliteStore;

use super::{
    lock,
    scenario::{Mishap, Scenario},
    stage::Connection,
};

#[derive(Debug)]
pub(super) struct Watched<T> {
    pub(super) inner: T,
    pub(super) scenario: Arc<Scenario>,
}

#[async_trait]
impl Store for Watched<SqliteStore> {
    async fn claim(&self, id: &RecordId, record: &Record) -> Result<Option<Record>, StoreError> {
        self.inner.claim(id, record).await
    }

    async fn swap(
        &self,
        id: &RecordId,
        fence: Fence,
        next: Option<&Record>,
    ) -> Result<bool, StoreError> {
        self.inner.swap(id, fence, next).await
    }

    async fn get(&self, id: &RecordId) -> Result<Option<Record>, StoreError> {
        self.inner.get(id).await
    }

    fn list<'a>(&'a self, namespace: &'a str, listing: Listing) -> Records<'a> {
        self.inner.list(namespace, listing)
    }

    async fn sweep(&self, limit: usize) -> Result<usize, StoreError> {
        self.inner.sweep(limit).await
    }

    async fn now(&self) -> Result<SystemTime, StoreError> {
        self.inner.now().await
    }

    fn batch_writer(&self) -> Option<PendingWriter<'_>> {
        self.inner.batch_writer()
    }
}

#[async_trait]
impl TransactionalStore for Watched<SqliteStore> {
    type Connection = Connection;

    async fn begin(
        &self,
        id: &RecordId,
        options: HoldOptions,
    ) -> Result<Begun<Connection>, StoreError> {
        lock(&self.scenario.namespaces).insert(id.namespace().into());
        Ok(match self.inner.begin(id, options).await? {
            Begun::Held(inner) => {
                Begun::Held(Box::new(Watched { inner, scenario: self.scenario.clone() }))
            }
            other => other,
        })
    }

    async fn write_in(
        &self,
        connection: &mut Connection,
        id: &RecordId,
        record: &Record,
        replacing: Option<u64>,
    ) -> Result<bool, StoreError> {
        self.inner.write_in(connection, id, record, replacing).await
    }

    fn side_store(&self) -> Option<Arc<dyn SideStore>> {
        self.inner.side_store()
    }
}

#[async_trait]
impl Hold<Connection> for Watched<Box<dyn Hold<Connection>>> {
    async fn open(&mut self) -> Result<Option<Record>, StoreError> {
        self.inner.open().await
    }

    fn connection(&self) -> &Connection {
        self.inner.connection()
    }

    fn connection_mut(&mut self) -> &mut Connection {
        self.inner.connection_mut()
    }

    async fn commit(self: Box<Self>, record: &Record, undo: bool) -> Result<(), StoreError> {
        let Self { inner, scenario } = *self;
        let number = scenario.begin_commit();
        if !scenario.crashes_before_commit(number) {
            inner.commit(record, undo).await?;
            if record.state.is_resolved() {
                scenario.account_for_effects();
            }
            if !scenario.meets(Mishap::CrashAfterCommit(number)) {
                return Ok(());
            }
        }
        scenario.crash.notify_one();
        pending().await
    }

    async fn rollback(self: Box<Self>) -> Result<(), StoreError> {
        self.inner.rollback().await
    }
}
