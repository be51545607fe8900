use std::ops::{Deref, DerefMut};

use http::Extensions;
use tower_steady_dedupe as dedupe;

use super::Operation;

/// The transaction that this request's record will commit in. `C` is the connection, such as
/// `sqlx::PgConnection`: pass `&mut *tx` to a query.
///
/// It is the engine's [`Tx`](dedupe::Tx), as a handler takes it. With axum, it is an extractor.
/// With tonic or hyper, call [`take`](Self::take).
#[derive(Debug)]
pub struct Tx<C>(dedupe::Tx<C>);

/// Marks a request that passed through the layer because it has no key.
#[derive(Clone, Copy)]
pub(super) struct Unkeyed;

impl<C: Send + 'static> Tx<C> {
    /// Takes the transaction of the request with these extensions. On SQLite this takes the write
    /// lock, so do slow work first.
    ///
    /// # Errors
    ///
    /// If there is none to take. Return the error from the handler.
    pub async fn take(extensions: &Extensions) -> Result<Self, TxError> {
        Ok(Self(Operation::of(extensions)?.transaction().await?))
    }
}

impl<C> Tx<C> {
    /// Commits the writes even if the reply is a refusal (4xx). A failure still rolls them back.
    pub fn keep_writes(&mut self) {
        self.0.keep_writes();
    }
}

impl<C> Deref for Tx<C> {
    type Target = C;

    fn deref(&self) -> &C {
        &self.0
    }
}

impl<C> DerefMut for Tx<C> {
    fn deref_mut(&mut self) -> &mut C {
        &mut self.0
    }
}

/// Why a handler has no [`Tx`] or [`Operation`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TxError {
    /// The key was optional, and the request has none.
    #[error("this request needs an idempotency key")]
    MissingKey,
    /// No dedupe layer covers the route, or its store has another type of connection.
    #[error(
        "no dedupe layer with this type of connection covers this request; `Tx` takes a \
         connection such as `PgConnection`, not a database such as `Postgres`"
    )]
    MissingLayer,
    /// The store failed or the key is already recorded. The layer replaces the handler's reply.
    #[error(transparent)]
    Refused(#[from] dedupe::TxError),
}

#[cfg(feature = "tonic")]
impl From<TxError> for tonic::Status {
    fn from(error: TxError) -> Self {
        match error {
            TxError::MissingKey => Self::invalid_argument(error.to_string()),
            TxError::MissingLayer | TxError::Refused(_) => Self::internal(error.to_string()),
        }
    }
}
