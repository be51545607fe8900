use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::TryStreamExt;
use sqlx::Connection;
use tokio::time::{Instant, sleep};
use tower_steady::{
    Effect, IdempotencyKey,
    outbox::{Outbox, OutboxEntry, Relay, SetAsideReason, store::OutboxWriter},
};
pub(crate) use tower_steady_tests::ms;

use crate::databases::{Database, Postgres, Sqlite};

pub(crate) const SECOND: Duration = Duration::from_secs(1);
pub(crate) const DAY: Duration = Duration::from_secs(86_400);

pub(crate) trait OutboxDatabase:
    Database<Store: OutboxWriter<Connection = <Self as Database>::Connection> + Clone>
{
    /// Entries as the first release with an outbox stored them.
    const ENTRIES: &str;
    /// Begins a transaction that will write.
    const BEGIN: &str;
    /// How many milliseconds a generated transaction may stay open. On SQLite it stops all others.
    const LONGEST_TRANSACTION: u64;

    async fn connect(&self) -> Self::Connection;

    /// With a store of its own, as another process would have.
    async fn outbox(&self, window: Duration) -> Outbox<Self::Connection> {
        Outbox::new(self.store().await.unwrap(), "mail", window).unwrap()
    }

    /// Commits an entry for each number, under the ordering key if there is one.
    async fn commit(
        &self,
        outbox: &Outbox<Self::Connection>,
        entries: impl IntoIterator<Item = (Option<&str>, i64)>,
    ) {
        let mut connection = self.connect().await;
        let mut tx = connection.begin().await.unwrap();
        for (ordering, number) in entries {
            match ordering {
                Some(ordering) => outbox.add_ordered(&mut tx, ordering, &number).await.unwrap(),
                None => outbox.add(&mut tx, &number).await.unwrap(),
            };
        }
        tx.commit().await.unwrap();
    }
}

impl OutboxDatabase for Sqlite {
    const ENTRIES: &str = include_str!("fixtures/sqlite-2.sql");
    const BEGIN: &str = "BEGIN IMMEDIATE";
    const LONGEST_TRANSACTION: u64 = 2;

    async fn connect(&self) -> Self::Connection {
        self.pool.acquire().await.unwrap().detach()
    }
}

impl OutboxDatabase for Postgres {
    const ENTRIES: &str = include_str!("fixtures/postgres-3.sql");
    const BEGIN: &str = "BEGIN";
    const LONGEST_TRANSACTION: u64 = 80;

    async fn connect(&self) -> Self::Connection {
        self.pool.acquire().await.unwrap().detach()
    }
}

/// Every delivery that some relays have made.
#[derive(Clone, Default)]
pub(crate) struct Inbox(Arc<Mutex<Vec<(IdempotencyKey, i64)>>>);

impl Inbox {
    pub(crate) fn relay<C: Send + 'static>(&self, outbox: &Outbox<C>) -> Relay {
        self.answering(outbox, |_, _| async { Effect::Succeeded })
    }

    /// `answer` is given the number, and how many times it has come before.
    pub(crate) fn answering<C: Send + 'static, F: Future<Output = Effect> + Send + 'static>(
        &self,
        outbox: &Outbox<C>,
        answer: impl Fn(i64, usize) -> F + Send + Sync + 'static,
    ) -> Relay {
        let inbox = self.clone();
        outbox.relay(move |key, number| {
            let before = inbox.keys_of(number).len();
            inbox.0.lock().unwrap().push((key, number));
            answer(number, before)
        })
    }

    pub(crate) fn numbers(&self) -> Vec<i64> {
        self.0.lock().unwrap().iter().map(|&(_, number)| number).collect()
    }

    pub(crate) fn sorted(&self) -> Vec<i64> {
        itertools::sorted(self.numbers()).collect()
    }

    pub(crate) fn keys_of(&self, number: i64) -> Vec<IdempotencyKey> {
        let all = self.0.lock().unwrap();
        all.iter().filter(|it| it.1 == number).map(|it| it.0.clone()).collect()
    }
}

pub(crate) async fn until(mut holds: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !holds().await {
        assert!(start.elapsed() < 60 * SECOND, "waited in vain");
        sleep(ms(10)).await;
    }
}

pub(crate) async fn set_aside<C: Send + 'static>(outbox: &Outbox<C>) -> Vec<OutboxEntry> {
    outbox.backlog().set_aside().try_collect().await.unwrap()
}

pub(crate) async fn reasons<C: Send + 'static>(outbox: &Outbox<C>) -> Vec<(i64, SetAsideReason)> {
    let entries = set_aside(outbox).await;
    entries.iter().map(|it| (it.payload().unwrap(), it.reason.unwrap())).collect()
}

pub(crate) async fn waiting<C: Send + 'static>(outbox: &Outbox<C>) -> u64 {
    outbox.backlog().stats().await.unwrap().waiting
}
