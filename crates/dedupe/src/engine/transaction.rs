//! An operation's transaction, as the engine and the work share it.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, timeout};
use tower_steady_core::Context;

use super::{metrics::WAITING_FOR_CONNECTION, time::queue_limit};
use crate::{Record, StoreError, call_log::LogFailure, store::Hold};

pub(crate) struct Transaction<C> {
    /// The engine takes it back when the work ends.
    pub(crate) hold: Option<Box<dyn Hold<C>>>,
    pub(crate) keep_writes: bool,
    /// Whether the work has asked for it.
    pub(super) taken: bool,
    /// Why the work could not have it.
    pub(super) refused: Option<Uncommitted>,
    /// How long the work may queue for the database's write lock.
    pub(super) lock_wait: Duration,
    pub(super) caller_deadline: Option<Instant>,
    pub(super) context: Context,
}

/// Why a record was not committed, or is not known to have been.
pub(super) enum Uncommitted {
    /// Another process committed this record first.
    Superseded(Record),
    /// Other work held the write lock for too long.
    Busy,
    Failed(StoreError),
    InDoubt(StoreError),
    /// A write could not be logged, and so was not sent.
    Unlogged(LogFailure),
}

impl<C> Transaction<C> {
    /// Makes it ready for the work's writes, or says why it cannot be.
    pub(crate) async fn open(&mut self) -> Result<(), &'static str> {
        if self.refused.is_none() {
            let hold = self.hold.as_mut().ok_or("the operation is over")?;
            self.taken = true;
            let mut opening = hold.open();
            let opened = match opening.as_mut().now_or_never() {
                Some(opened) => Ok(opened),
                None => {
                    // Work that has done nothing yet is still waiting to start. Work that has made
                    // a call, or has already outlived its caller, should be finished.
                    let deadline = self
                        .caller_deadline
                        .filter(|&at| at > Instant::now() && !self.context.may_have_applied());
                    let _counted = WAITING_FOR_CONNECTION.add();
                    timeout(queue_limit(self.lock_wait, deadline), opening).await
                }
            };
            self.refused = match opened {
                Ok(Ok(first)) => first.map(Uncommitted::Superseded),
                Ok(Err(error)) => {
                    tracing::warn!(%error, "a call to the store failed");
                    Some(Uncommitted::Failed(error))
                }
                Err(_) => {
                    tracing::warn!("other work holds the write lock, so a request was refused");
                    Some(Uncommitted::Busy)
                }
            };
        }
        match self.refused {
            None => Ok(()),
            Some(Uncommitted::Superseded(_)) => Err("another process has finished the operation"),
            Some(Uncommitted::Busy) => Err("other work holds the write lock"),
            Some(_) => Err("the store is unavailable"),
        }
    }
}
