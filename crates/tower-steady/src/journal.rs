//! The client's [`Journal`], and what HTTP replies mean to it.

pub use tower_steady_outbox::journal::{Entry, Journal, JournalError, Sent};
#[cfg(feature = "http")]
pub use tower_steady_server::journal::{judge, read_status, status_request};

/// Opens a journal in the SQLite file at `path`, which is created if it is absent. The other
/// arguments are those of [`Journal::new`].
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
/// # let folder = tempfile::tempdir()?;
/// # let (path, day) = (folder.path().join("journal.db"), std::time::Duration::from_secs(86_400));
/// let journal = tower_steady::journal::open(path, "payments", day).await?;
/// assert!(journal.unresolved().await?.is_empty());
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// If the file cannot be opened, or the name is empty.
#[cfg(feature = "sqlite")]
pub async fn open(
    path: impl AsRef<std::path::Path>,
    name: &str,
    window: std::time::Duration,
) -> Result<Journal, crate::BoxError> {
    Ok(Journal::new(tower_steady_store::SqliteStore::open(path).await?, name, window)?)
}
