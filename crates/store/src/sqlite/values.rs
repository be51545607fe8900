//! SQLite's rows and errors, as sqlx gives them.

use std::borrow::Cow;

use sqlx::{Row, sqlite::SqliteRow};
use tower_steady_dedupe::StoreError;

use crate::values::Columns;

impl Columns for SqliteRow {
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

pub(super) fn code(error: &sqlx::Error) -> Option<Cow<'_, str>> {
    error.as_database_error()?.code()
}

/// An error that the database itself reports for a statement means that it was not carried out.
pub(super) fn failed(error: sqlx::Error) -> StoreError {
    if code(&error).is_some() { StoreError::unwritten(error) } else { StoreError::new(error) }
}
