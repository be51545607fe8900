//! The three kinds of value in the outbox's statements, and how sqlx binds and reads them.

use sqlx::{ColumnIndex, Database, Decode, Encode, Row, SqlStr, Type, query::Query};
use tower_steady_dedupe::StoreError;

use crate::format::damaged;

#[derive(Clone, Copy)]
pub(crate) enum Value<'a> {
    Integer(i64),
    Text(Option<&'a str>),
    Bytes(&'a [u8]),
}

impl<'a> From<&'a str> for Value<'a> {
    fn from(text: &'a str) -> Self {
        Self::Text(Some(text))
    }
}

/// A row of a result. Columns are numbered from zero.
pub(crate) trait Columns {
    fn optional_integer(&self, column: usize) -> Result<Option<i64>, StoreError>;
    fn optional_text(&self, column: usize) -> Result<Option<String>, StoreError>;
    fn optional_bytes(&self, column: usize) -> Result<Option<Vec<u8>>, StoreError>;

    fn integer(&self, column: usize) -> Result<i64, StoreError> {
        self.optional_integer(column)?.ok_or_else(damaged)
    }

    fn text(&self, column: usize) -> Result<String, StoreError> {
        self.optional_text(column)?.ok_or_else(damaged)
    }
}

impl<R: Row> Columns for R
where
    usize: ColumnIndex<R>,
    i64: for<'r> Decode<'r, R::Database> + Type<R::Database>,
    String: for<'r> Decode<'r, R::Database> + Type<R::Database>,
    Vec<u8>: for<'r> Decode<'r, R::Database> + Type<R::Database>,
{
    fn optional_integer(&self, column: usize) -> Result<Option<i64>, StoreError> {
        self.try_get(column).map_err(StoreError::unwritten)
    }

    fn optional_text(&self, column: usize) -> Result<Option<String>, StoreError> {
        self.try_get(column).map_err(StoreError::unwritten)
    }

    fn optional_bytes(&self, column: usize) -> Result<Option<Vec<u8>>, StoreError> {
        self.try_get(column).map_err(StoreError::unwritten)
    }
}

pub(crate) fn bind<'a, D: Database>(
    sql: &SqlStr,
    values: &[Value<'a>],
) -> Query<'a, D, D::Arguments>
where
    i64: Encode<'a, D> + Type<D>,
    Option<&'a str>: Encode<'a, D> + Type<D>,
    &'a [u8]: Encode<'a, D> + Type<D>,
{
    values.iter().fold(sqlx::query(sql.clone()), |query, &value| match value {
        Value::Integer(integer) => query.bind(integer),
        Value::Text(text) => query.bind(text),
        Value::Bytes(bytes) => query.bind(bytes),
    })
}
