//! What the SQL stores' statements take and return, whichever library runs them.

use std::sync::Arc;

use tower_steady_dedupe::StoreError;

use crate::format::damaged;

/// A statement that is cheap to clone. Only names that the database has quoted go into its text.
pub(crate) type Sql = Arc<str>;

/// A parameter. An array or a batch is passed as one text.
#[derive(Clone, Copy)]
pub(crate) enum Value<'a> {
    Integer(i64),
    #[cfg_attr(not(feature = "_postgres"), expect(dead_code, reason = "only PostgreSQL binds one"))]
    NullInteger,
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

    fn bytes(&self, column: usize) -> Result<Vec<u8>, StoreError> {
        self.optional_bytes(column)?.ok_or_else(damaged)
    }
}

#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub(crate) fn bind<'a, D: sqlx::Database>(
    sql: &Sql,
    values: &[Value<'a>],
) -> sqlx::query::Query<'a, D, D::Arguments>
where
    Option<i64>: sqlx::Encode<'a, D> + sqlx::Type<D>,
    Option<&'a str>: sqlx::Encode<'a, D> + sqlx::Type<D>,
    &'a [u8]: sqlx::Encode<'a, D> + sqlx::Type<D>,
{
    let query = sqlx::query(sqlx::AssertSqlSafe(sql.clone()));
    values.iter().fold(query, |query, &value| match value {
        Value::Integer(integer) => query.bind(Some(integer)),
        Value::NullInteger => query.bind(None::<i64>),
        Value::Text(text) => query.bind(text),
        Value::Bytes(bytes) => query.bind(bytes),
    })
}
