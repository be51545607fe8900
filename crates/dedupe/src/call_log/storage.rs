//! Reading, appending to and deleting one stored log.

use std::{mem, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, future::BoxFuture, stream};
use tokio::time::Instant;
use tower_steady_core::IdempotencyKey;

use super::{
    format::{self, Event, Head, millis},
    history::History,
};
use crate::{
    Fingerprint, Record, RecordId, State, StoreError,
    engine::LogStore,
    store::{Change, Fence, Write, Written},
};

/// Once a head's events take this many bytes they become a page, so that no append rewrites more.
const PAGE_SIZE: usize = 2048;
/// How many pages are read or deleted at once.
const CONCURRENT_PAGES: usize = 16;
const PAGE_NAMESPACE: &str = "steady-call-pages";

/// A log's head as it was read.
pub(crate) struct StoredLog {
    pub(crate) record: Record,
    pub(crate) head: Head,
    /// When the read began. The log was then at most `record.age` old.
    pub(crate) read_at: Instant,
}

/// A transaction that holds the key for work which may not have asked for it.
pub(crate) trait IdleHold: Send + Sync {
    /// Commits `head` through the transaction and gives up its connection. Returns false if there
    /// is no connection to give up.
    fn suspend<'a>(&'a self, head: &'a Record) -> BoxFuture<'a, Result<bool, StoreError>>;
}

/// Writes a log. Each write succeeds only if nobody else has written since the last one, and renews
/// the lease.
#[derive(Clone)]
pub(crate) struct Storage {
    store: LogStore,
    operation: RecordId,
    fingerprint: Fingerprint,
    /// The head as it is stored, plus the notes that the next write will add.
    pub(super) head: Head,
    /// The events that the next write adds.
    pub(super) queued: Vec<Event>,
    /// The token of the head's record, if there is one.
    token: Option<u64>,
    /// The tokens of writes that got no answer. The head may have any of them.
    unanswered: Vec<u64>,
    /// When the last write that succeeded was begun.
    pub(super) written_at: Option<Instant>,
}

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum SaveError {
    #[error("the call log could not be written: {0}")]
    Store(#[from] StoreError),
    #[error("another run has taken this operation over, or it has been resolved")]
    Superseded,
}

impl SaveError {
    /// Whether a write was applied, which means that nobody else had written the log.
    pub(crate) fn passed(result: Result<(), Self>) -> Result<bool, StoreError> {
        match result {
            Ok(()) => Ok(true),
            Err(Self::Superseded) => Ok(false),
            Err(Self::Store(error)) => Err(error),
        }
    }
}

impl StoredLog {
    /// Whether a run holds its lease.
    pub(crate) fn is_leased(&self) -> bool {
        !self.record.is_abandoned()
    }

    pub(crate) async fn history(&self, store: &LogStore) -> Result<History, StoreError> {
        if self.head.is_settled {
            return Ok(History::default());
        }
        let read = async |number| {
            let page = store.get(&page_id(&self.head, number)).await?;
            format::decode::<Vec<Event>>(&page.ok_or_else(format::damaged)?.data)
        };
        let pages = stream::iter(0..self.head.pages).map(read).buffered(CONCURRENT_PAGES);
        let events: Vec<_> = pages.try_concat().await?;
        History::of(events.into_iter().chain(self.head.events.iter().cloned()))
    }
}

impl Storage {
    pub(crate) fn new(
        store: LogStore,
        operation: RecordId,
        fingerprint: Fingerprint,
        head: Head,
    ) -> Self {
        let (queued, unanswered) = Default::default();
        Self {
            store,
            operation,
            fingerprint,
            head,
            queued,
            token: None,
            unanswered,
            written_at: None,
        }
    }

    /// Continues `log`. The first write fails if anyone has written it since it was read.
    pub(crate) fn after(store: LogStore, operation: RecordId, log: StoredLog) -> Self {
        let token = Some(log.record.token);
        Self { token, ..Self::new(store, operation, log.record.fingerprint, log.head) }
    }

    pub(crate) fn head(&self) -> &Head {
        &self.head
    }

    /// Whether a head is stored, or may be.
    pub(crate) fn may_exist(&self) -> bool {
        self.token.is_some() || !self.unanswered.is_empty()
    }

    /// Stores the head and the queued events, with a `lease` from now.
    pub(super) async fn save(&mut self, lease: Duration) -> Result<(), SaveError> {
        let began = Instant::now();
        let mut head = self.head.clone();
        let page = format::encode(&head.events);
        if page.len() > PAGE_SIZE {
            // The write needs no fence, since any run that turns this head's events into a page
            // writes the same page.
            let page = Record { token: head.nonce, ..self.record(page, Duration::ZERO) };
            let write = Write { id: page_id(&head, head.pages), change: Change::Claim(page) };
            self.store.write(&write).await?;
            (head.pages, head.events) = (head.pages + 1, Vec::new());
        }
        let head = self.with_queued(head);
        self.replace(Some(self.record(format::encode(&head), lease))).await?;
        self.saved(head, began);
        Ok(())
    }

    /// Stores the first head through `hold`, if that has a connection to give up.
    pub(super) async fn save_through(
        &mut self,
        hold: &dyn IdleHold,
        lease: Duration,
    ) -> Result<bool, StoreError> {
        let (began, head) = (Instant::now(), self.with_queued(self.head.clone()));
        let record = self.record(format::encode(&head), lease);
        let suspended = hold.suspend(&record).await;
        if suspended.inspect_err(|_| self.unanswered.push(record.token))? {
            self.token = Some(record.token);
            self.saved(head, began);
        }
        Ok(self.token.is_some())
    }

    /// Makes an operator's `record` account for every write in the log.
    pub(crate) async fn settle_with(&mut self, record: &mut Record) -> Result<(), SaveError> {
        (self.head.retention, self.head.skipped) = (millis(record.ttl), Vec::new());
        Head::settle(record, self.head.version());
        self.save(Duration::ZERO).await
    }

    /// Replaces the head with one that lists nothing, and says what is left to delete.
    pub(crate) async fn mark_settled(&mut self) -> Result<(), SaveError> {
        if self.head.is_settled {
            return Ok(());
        }
        let mut head = self.head.clone();
        // If the head holds a page's worth of events, a run may have stored that page and crashed
        // before it counted it. Count the page now, so that `delete` removes it.
        head.pages += u32::from(format::encode(&mem::take(&mut head.events)).len() > PAGE_SIZE);
        head.is_settled = true;
        self.replace(Some(self.record(format::encode(&head), Duration::ZERO))).await?;
        self.head = head;
        Ok(())
    }

    /// Deletes a log that has no pages, or is marked as settled. The head goes last, so that whoever
    /// finds it can finish.
    pub(crate) async fn delete(&mut self) -> Result<(), SaveError> {
        let (head, store) = (&self.head, &self.store);
        let delete = async |number| {
            let change = Change::Swap(Fence { token: head.nonce, lapsed: false }, None);
            store.write(&Write { id: page_id(head, number), change }).await.map(drop)
        };
        let pages = stream::iter(0..head.pages).map(delete).buffer_unordered(CONCURRENT_PAGES);
        pages.try_collect::<()>().await?;
        self.replace(None).await?;
        // If a task that outlives its run makes a write, the log is stored again, whole.
        self.head.sends = 0;
        self.queued.splice(..0, mem::take(&mut self.head.events));
        Ok(())
    }

    fn with_queued(&self, mut head: Head) -> Head {
        head.sends += self.queued.iter().filter(|event| event.is_send()).count() as u32;
        head.events.extend(self.queued.iter().cloned());
        head
    }

    fn saved(&mut self, head: Head, began: Instant) {
        (self.head, self.written_at) = (head, Some(began));
        self.queued.clear();
        self.unanswered.clear();
    }

    fn record(&self, data: Bytes, lease: Duration) -> Record {
        Record::new(State::Running, self.fingerprint, data, lease)
    }

    async fn replace(&mut self, next: Option<Record>) -> Result<(), SaveError> {
        let (id, token) = (self.operation.call_log(), next.as_ref().map(|record| record.token));
        loop {
            let change = match (self.token, next.clone()) {
                (Some(token), next) => Change::Swap(Fence { token, lapsed: false }, next),
                (None, Some(first)) => Change::Claim(first),
                (None, None) => return Ok(()),
            };
            let written = self.store.write(&Write { id: id.clone(), change }).await;
            if written.inspect_err(|_| self.unanswered.extend(token))? == Written::Applied {
                self.token = token;
                return Ok(());
            }
            let found = if self.unanswered.is_empty() { None } else { self.store.get(&id).await? };
            let own = self
                .unanswered
                .iter()
                .position(|&it| Some(it) == found.as_ref().map(|it| it.token));
            self.token = Some(self.unanswered.swap_remove(own.ok_or(SaveError::Superseded)?));
        }
    }
}

fn page_id(head: &Head, number: u32) -> RecordId {
    let key = IdempotencyKey::new(&format!("{:016x}/{number}", head.nonce));
    RecordId::new(PAGE_NAMESPACE, "", &key.expect("short and printable"))
}
