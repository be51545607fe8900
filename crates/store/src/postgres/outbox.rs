//! The outbox on PostgreSQL.

use std::{future::ready, time::Duration};

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio::{
    sync::broadcast,
    time::{sleep, timeout},
};
use tower_steady_dedupe::{StoreError, store::async_trait};
use tower_steady_outbox::{
    BacklogStats,
    store::{Filter, NewEntry, OutboxStore, OutboxTransaction, OutboxWriter, Page},
};

use super::{
    PgStore,
    connections::{BEGIN, Connection},
    driver::{Driver, Error, Row},
};
use crate::{
    format::damaged,
    outbox::{self, Session, Transaction},
    values::{Columns, Sql, Value},
};

/// A listener that has heard nothing for this long is replaced, since it may have gone silent.
const LISTEN_FOR: Duration = Duration::from_secs(60);
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(2);

/// Unless its transaction is committed, the connection is closed, which rolls that back.
impl<C: Send + 'static> Session for Connection<C> {
    type Row = Row;

    async fn run(&mut self, sql: &Sql, values: &[Value<'_>]) -> Result<Vec<Row>, StoreError> {
        Ok(self.query(sql, values).await?)
    }

    async fn finish(mut self) -> Result<(), StoreError> {
        Ok(self.end("COMMIT").await?)
    }
}

impl<C: Send + 'static> PgStore<C> {
    /// Begins a transaction, takes the turn on `outbox` if one is given, and reads the time.
    async fn begin_outbox(&self, outbox: Option<&str>) -> Result<(Connection<C>, i64), StoreError> {
        let mut connection = self.connection().await?;
        connection.begin(BEGIN).await.map_err(Error::unwritten)?;
        let rows = connection.query(&self.schema.begin_outbox, &[Value::Text(outbox)]).await;
        Ok((connection, rows.map_err(Error::unwritten)?.first().ok_or_else(damaged)?.integer(0)?))
    }
}

#[async_trait]
impl<C: Send + 'static> OutboxStore for PgStore<C> {
    async fn lock(&self, outbox: &str) -> Result<Box<dyn OutboxTransaction>, StoreError> {
        let (session, now) = self.begin_outbox(Some(outbox)).await?;
        let statements = self.schema.outbox.clone();
        Ok(Box::new(Transaction { session, statements, outbox: outbox.into(), now }))
    }

    async fn stats(
        &self,
        outbox: &str,
        destination: Option<&str>,
    ) -> Result<Vec<(String, BacklogStats)>, StoreError> {
        outbox::stats(self.begin_outbox(None).await?.0, &self.schema.outbox, outbox, destination)
            .await
    }

    async fn list(
        &self,
        outbox: &str,
        destination: Option<&str>,
        filter: Filter,
        after: i64,
    ) -> Result<Page, StoreError> {
        let session = self.begin_outbox(None).await?.0;
        outbox::list(session, &self.schema.outbox, outbox, destination, filter, after).await
    }

    fn wakeups(&self, outbox: &str) -> BoxStream<'static, ()> {
        let start = (self.clone(), outbox.to_owned(), WakeupSource::None);
        let wakeups = stream::unfold(start, async |(store, outbox, source)| {
            let source = store.next_wakeup(&outbox, source).await;
            Some(((), (store, outbox, source)))
        });
        wakeups.boxed()
    }
}

/// What tells a relay the name of each outbox that is added to.
enum WakeupSource {
    None,
    /// The server, at each commit of any process.
    Listener(BoxStream<'static, String>),
    /// This store's clones, just before they commit. The relay polls for the rest.
    Additions(broadcast::Receiver<String>),
}

impl<C: Send + 'static> PgStore<C> {
    /// Returns at once with a new source, since entries may have been missed while there was none.
    async fn next_wakeup(&self, outbox: &str, mut source: WakeupSource) -> WakeupSource {
        match &mut source {
            WakeupSource::None => {
                match timeout(LISTEN_FOR, listen(&*self.connections.driver)).await {
                    Ok(Ok(Some(listener))) => source = WakeupSource::Listener(listener),
                    Ok(Ok(None)) => source = WakeupSource::Additions(self.additions.subscribe()),
                    _ => sleep(PAUSE_AFTER_ERROR).await,
                }
            }
            WakeupSource::Listener(listener) => {
                let heard = listener.any(|name| ready(name == outbox));
                match timeout(LISTEN_FOR, heard).await {
                    Ok(true) => return source,
                    Ok(false) => sleep(PAUSE_AFTER_ERROR).await,
                    Err(_) => {}
                }
                source = WakeupSource::None;
            }
            WakeupSource::Additions(added) => {
                while added.recv().await.is_ok_and(|it| it != outbox) {}
            }
        }
        source
    }
}

/// Listens for commits, if the library can and no pooler is in front. A pooler would keep the
/// `LISTEN` on a session that it lends to others. To detect one, the connection asks for a random
/// `application_name`, and checks that its session was started under that name.
async fn listen<C: Send + 'static>(
    driver: &dyn Driver<C>,
) -> Result<Option<BoxStream<'static, String>>, Error> {
    let name = format!("tower-steady relay {:x}", rand::random::<u32>());
    let is_own =
        format!("SELECT FROM pg_settings WHERE name = 'application_name' AND reset_val = '{name}'");
    driver.listen(&name, &is_own.into(), "steady_outbox").await
}

#[async_trait]
impl<C: Send + 'static> OutboxWriter for PgStore<C> {
    type Connection = C;

    async fn add(
        &self,
        transaction: &mut C,
        entry: NewEntry<'_>,
        limit: u32,
    ) -> Result<bool, StoreError> {
        let values = [&outbox::new_entry(entry)[..], &[Value::Integer(limit.into())]].concat();
        let added = self.connections.driver.query(transaction, &self.schema.add, &values).await?;
        _ = self.additions.send(entry.outbox.into());
        Ok(!added.is_empty())
    }
}
