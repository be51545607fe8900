use std::{error::Error, fmt, sync::Arc};

use tower_steady_core::BoxError;

/// A store could not do what was asked.
#[derive(Clone)]
pub struct StoreError {
    cause: Arc<dyn Error + Send + Sync>,
    kind: ErrorKind,
}

#[derive(Clone, Copy, PartialEq)]
enum ErrorKind {
    InDoubt,
    Unwritten,
    Rejected,
    TransactionEnded,
}

impl StoreError {
    /// A failure after which the write, if it was one, may have happened.
    #[cold]
    pub fn new(cause: impl Into<BoxError>) -> Self {
        Self { cause: cause.into().into(), kind: ErrorKind::InDoubt }
    }

    /// A failure that certainly wrote nothing.
    #[cold]
    pub fn unwritten(cause: impl Into<BoxError>) -> Self {
        Self { kind: ErrorKind::Unwritten, ..Self::new(cause) }
    }

    /// The database refused to commit the work's writes, and would again: they break a deferred
    /// constraint. `cause` is shown to the caller, so it must quote no data.
    #[cold]
    pub fn rejection(cause: impl Into<BoxError>) -> Self {
        Self { kind: ErrorKind::Rejected, ..Self::new(cause) }
    }

    /// The work committed or rolled back by itself, so its writes may stand without a record.
    #[cold]
    pub fn transaction_ended() -> Self {
        let cause = "the work ended its transaction with a COMMIT or ROLLBACK of its own";
        Self { kind: ErrorKind::TransactionEnded, ..Self::new(cause) }
    }

    /// Whether this is a [`rejection`](Self::rejection), which a retry would not cure.
    pub fn is_rejection(&self) -> bool {
        self.kind == ErrorKind::Rejected
    }

    /// Whether [the work ended its transaction](Self::transaction_ended).
    pub fn is_transaction_ended(&self) -> bool {
        self.kind == ErrorKind::TransactionEnded
    }

    /// Whether the write may have happened after all.
    pub fn may_have_written(&self) -> bool {
        matches!(self.kind, ErrorKind::InDoubt | ErrorKind::TransactionEnded)
    }
}

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "dedupe store: {}", self.cause)
    }
}

/// A driver's own `Debug` may quote the row that failed.
impl fmt::Debug for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error for StoreError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&*self.cause)
    }
}
