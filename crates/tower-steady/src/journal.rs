//! The client's [`Journal`], and what HTTP replies mean to it.

use http::Response;
use tower_steady_core::{Effect, Error, Outcome};
pub use tower_steady_dedupe::journal::{Entry, Journal, JournalError, Sent};
use tower_steady_http::{OutcomeExt, headers::IDEMPOTENT_REPLAYED};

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

/// Puts the result of a call through a [`Stack`](crate::Stack) beside its effect, as
/// [`Journal::send`] takes them.
///
/// A refusal that may pass, such as a 401 or a 429, leaves the key free to be sent again.
pub fn judge<B>(result: Result<Response<B>, Error>) -> (Effect, Result<Response<B>, Error>) {
    let replayed = |reply: &Response<B>| {
        reply.headers().get(IDEMPOTENT_REPLAYED).is_some_and(|value| value == "true")
    };
    let lasting = |reply: &Response<B>| {
        reply.status().is_client_error()
            && !matches!(reply.status().as_u16(), 401 | 403 | 408 | 425 | 429)
    };
    let effect = match (result.outcome(), &result) {
        (Outcome::Succeeded, _) => Effect::Succeeded,
        (Outcome::NotSent, _) => Effect::NotSent,
        (Outcome::Failed, Ok(reply)) if replayed(reply) => Effect::RefusalReplayed,
        (Outcome::Failed, Ok(reply)) if lasting(reply) => Effect::Refused,
        (Outcome::Failed, _) => Effect::NotApplied,
        (Outcome::Unknown { .. }, _) => Effect::Unknown,
    };
    (effect, result)
}

/// Reads the body that a server's status route answered with, for [`Journal::resolve`].
///
/// An absent key is unknown: its request may be on its way, or its record may have expired.
///
/// ```
/// # use tower_steady::{Outcome, journal::read_status};
/// assert_eq!(read_status(br#"{"state":"refused","status":402}"#), Outcome::Failed);
/// assert!(read_status(br#"{"state":"absent"}"#).is_unknown());
/// ```
pub fn read_status(body: &[u8]) -> Outcome {
    let document: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
    match document["state"].as_str() {
        Some("succeeded") => Outcome::Succeeded,
        Some("refused") => Outcome::Failed,
        _ => Outcome::Unknown { key: None },
    }
}
