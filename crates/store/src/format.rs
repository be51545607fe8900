//! What the stores' formats have in common.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use tower_steady_dedupe::{Fingerprint, Record, RecordId, State, StoreError, store::Records};

/// The version of the records that this release writes.
pub(crate) const VERSION: u8 = 1;

/// How many records a listing asks for at once.
pub(crate) const PAGE: usize = 200;

/// A record's fields as they were read. Times are milliseconds.
pub(crate) struct StoredRecord<'a> {
    pub(crate) version: i64,
    pub(crate) state: i64,
    pub(crate) token: i64,
    pub(crate) ttl: i64,
    pub(crate) age: i64,
    pub(crate) fingerprint: &'a [u8],
    pub(crate) data: Bytes,
}

impl StoredRecord<'_> {
    /// A record that cannot be read is an error, never an absence: its operation has run.
    pub(crate) fn into_record(self) -> Result<Record, StoreError> {
        check_version("a record", self.version, VERSION.into())?;
        Ok(Record {
            state: State::from_number(self.state).ok_or_else(damaged)?,
            token: self.token.cast_unsigned(),
            fingerprint: Fingerprint(self.fingerprint.try_into().map_err(|_| damaged())?),
            data: self.data,
            ttl: millis(self.ttl),
            age: millis(self.age),
        })
    }
}

pub(crate) fn check_version(what: &str, found: i64, known: i64) -> Result<(), StoreError> {
    if found <= known {
        return Ok(());
    }
    Err(StoreError::unwritten(format!(
        "{what} has version {found}, but this release reads only up to version {known}"
    )))
}

pub(crate) fn damaged() -> StoreError {
    StoreError::unwritten("a record is damaged")
}

pub(crate) fn millis(count: i64) -> Duration {
    Duration::from_millis(count.try_into().unwrap_or(0))
}

/// Some records, and where the next ones start.
pub(crate) type Page<Cursor> = (Vec<(RecordId, Record)>, Option<Cursor>);

pub(crate) fn paged<'a, Cursor, Read>(
    first: Cursor,
    read: impl Fn(Cursor) -> Read + Send + 'a,
) -> Records<'a>
where
    Cursor: Send + 'a,
    Read: Future<Output = Result<Page<Cursor>, StoreError>> + Send + 'a,
{
    let pages = stream::try_unfold(Some(first), move |cursor| {
        let page = cursor.map(&read);
        async move {
            let Some(page) = page else { return Ok(None) };
            page.await.map(|(records, next)| Some((stream::iter(records).map(Ok), next)))
        }
    });
    pages.try_flatten().boxed()
}
