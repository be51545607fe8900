//! A batch of writes as one call of `steady_write`.

use sqlx::Row;
use tower_steady_dedupe::{
    Record, StoreError,
    store::{BatchWriter, Write, Written, async_trait},
};

use super::{PgStore, connections::Connection, transaction::lock_key};
use crate::{
    format::{VERSION, damaged},
    sql::{failed, record},
};

pub(super) struct Writer<'a> {
    pub(super) store: &'a PgStore,
    pub(super) connection: Connection,
}

fn each<'a, T>(writes: &'a [Write], field: impl Fn(&'a Write) -> T) -> Vec<T> {
    writes.iter().map(field).collect()
}

fn each_record<'a, T>(writes: &'a [Write], field: impl Fn(&'a Record) -> T) -> Vec<Option<T>> {
    each(writes, |write| write.record().map(&field))
}

#[async_trait]
impl BatchWriter for Writer<'_> {
    async fn write(
        self: Box<Self>,
        writes: &[Write],
    ) -> Result<Vec<Result<Written, StoreError>>, StoreError> {
        let query = sqlx::query(self.store.schema.write.clone())
            .bind(i16::from(VERSION))
            .bind(each(writes, |write| &write.id.digest()[..]))
            .bind(each(writes, |write| lock_key(&write.id)))
            .bind(each(writes, |write| write.fence().map(|fence| fence.token.cast_signed())))
            .bind(each(writes, |write| write.fence().map(|fence| fence.lapsed)))
            .bind(each_record(writes, |record| record.state as i16))
            .bind(each_record(writes, |record| record.token.cast_signed()))
            .bind(each_record(writes, Record::ttl_millis))
            .bind(each_record(writes, |record| &record.fingerprint.0[..]))
            .bind(each_record(writes, |record| &record.data[..]))
            .bind(each(writes, |write| write.id.namespace()))
            .bind(each(writes, |write| write.id.scope()))
            .bind(each(writes, |write| write.id.key().as_str().to_owned()));
        let mut rows = self.store.fetch(self.connection, query).await.map_err(failed)?;
        rows.sort_by_cached_key(|row| row.try_get::<i64, _>("place").ok());
        let results = rows.iter().map(|row| match row.try_get("result").map_err(failed)? {
            0_i16 => Ok(Written::Applied),
            1 => record(row).map(Written::Found),
            2 => Ok(Written::Fenced),
            3 => Err(StoreError::unwritten("a transaction holds the key")),
            _ => Err(damaged()),
        });
        Ok(results.collect())
    }
}
