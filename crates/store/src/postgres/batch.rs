//! A batch of writes as one call of `steady_write`.

use std::fmt::{Display, Write as _};

use tower_steady_dedupe::{
    StoreError,
    store::{BatchWriter, Write, Written, async_trait},
};

use super::{PgStore, connections::Connection, transaction::lock_key};
use crate::{
    format::damaged,
    sql::record,
    values::{Columns, Value},
};

pub(super) struct Writer<'a, C> {
    pub(super) store: &'a PgStore<C>,
    pub(super) connection: Connection<C>,
}

/// An array with one element for each write, as text, which every library can bind.
fn array<T: Display>(writes: &[Write], element: impl Fn(&Write) -> Option<T>) -> String {
    let mut text = String::from("{");
    for (place, write) in writes.iter().enumerate() {
        text += if place == 0 { "" } else { "," };
        match element(write) {
            Some(element) => _ = write!(text, "{element}"),
            None => text += "NULL",
        }
    }
    text + "}"
}

fn bytea(bytes: &[u8]) -> String {
    // Not `hex::encode`, which goes a character at a time, and is slow for a long reply or call
    // log.
    let mut digits = vec![0; 2 * bytes.len()];
    hex::encode_to_slice(bytes, &mut digits).expect("there are two digits for each byte");
    [r"\\x", str::from_utf8(&digits).expect("digits are ASCII")].concat()
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\""))
}

#[async_trait]
impl<C: Send + 'static> BatchWriter for Writer<'_, C> {
    async fn write(
        mut self: Box<Self>,
        writes: &[Write],
    ) -> Result<Vec<Result<Written, StoreError>>, StoreError> {
        let arrays = [
            array(writes, |write| Some(bytea(write.id.digest()))),
            array(writes, |write| Some(lock_key(&write.id))),
            array(writes, |write| Some(write.fence()?.token.cast_signed())),
            array(writes, |write| Some(write.fence()?.lapsed)),
            array(writes, |write| Some(write.record()?.state as i16)),
            array(writes, |write| Some(write.record()?.token.cast_signed())),
            array(writes, |write| Some(write.record()?.ttl_millis())),
            array(writes, |write| Some(bytea(&write.record()?.fingerprint.0))),
            array(writes, |write| Some(bytea(&write.record()?.data))),
            array(writes, |write| Some(quoted(write.id.namespace()))),
            array(writes, |write| Some(bytea(write.id.scope()))),
            array(writes, |write| Some(quoted(write.id.key().as_str()))),
        ];
        let values = arrays.each_ref().map(|array| Value::Text(Some(array)));
        let mut rows =
            self.store.fetch(&mut self.connection, &self.store.schema.write, &values).await?;
        // A record's columns are followed by the write's place and its result.
        rows.sort_by_cached_key(|row| row.integer(7).ok());
        let results = rows.iter().map(|row| match row.integer(8)? {
            0 => Ok(Written::Applied),
            1 => record(row).map(Written::Found),
            2 => Ok(Written::Fenced),
            3 => Err(StoreError::unwritten("a transaction holds the key")),
            _ => Err(damaged()),
        });
        Ok(results.collect())
    }
}
