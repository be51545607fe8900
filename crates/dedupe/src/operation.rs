//! What running work sees of the engine.

use std::{
    fmt,
    ops::{Deref, DerefMut},
    sync::Arc,
    time::{Duration, SystemTime},
};

use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::{Mutex, OwnedMutexGuard};
use tower_steady_core::{BoxError, Context, IdempotencyKey};
use uuid::Uuid;

use crate::{
    Record, RecordId, StepError,
    call_log::{RunLog, StepEffect, run_step},
    engine::Transaction,
};

/// The operation that a piece of work is carrying out. `C` is the store's connection in
/// transactional mode, and `()` in leased mode.
///
/// Work may run more than once, and each run must send the same requests. So take their ids, keys
/// and times from here, and not from a sequence, a random source or the clock, and
/// [`remember`](Self::remember) whatever else may change.
///
/// ```
/// # use std::time::Duration;
/// # use tower_steady_dedupe::{Dedupe, MemoryStore};
/// # use tower_steady_once::{Failure, RunOnce, Task};
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
/// let orders = RunOnce::new(Dedupe::leased(MemoryStore::new()), "orders", Duration::from_secs(60))?;
/// let (task, mut ids) = (Task::new("acme", "cart-17".parse()?), Vec::new());
/// for _delivery in 0..2 {
///     _ = orders.run::<(), _>(&task, async |operation| {
///         ids.push(operation.uuid("order"));
///         Err(Failure::not_applied("try again").into())
///     }).await;
/// }
/// assert_eq!(ids[0], ids[1]);
/// # Ok(()) }
/// ```
pub struct Operation<C = ()> {
    id: RecordId,
    context: Context,
    started_at: SystemTime,
    mode: Mode<C>,
}

enum Mode<C> {
    Leased { abandoned: Option<Arc<Record>> },
    Transactional { transaction: Arc<Mutex<Transaction<C>>>, log: RunLog },
}

impl<C> Operation<C> {
    pub(crate) fn leased(id: RecordId, context: Context, abandoned: Option<Arc<Record>>) -> Self {
        let (now, age) = (SystemTime::now(), abandoned.as_ref().map(|record| record.age));
        let started_at = age.and_then(|age| now.checked_sub(age)).unwrap_or(now);
        Self { id, context, started_at, mode: Mode::Leased { abandoned } }
    }

    pub(crate) fn transactional(
        id: RecordId,
        context: Context,
        log: RunLog,
        transaction: Arc<Mutex<Transaction<C>>>,
    ) -> Self {
        Self {
            id,
            context,
            started_at: log.started_at(),
            mode: Mode::Transactional { transaction, log },
        }
    }

    /// Its scope and key.
    pub fn id(&self) -> &RecordId {
        &self.id
    }

    /// A key for the call that `name` stands for. It is the same in every run and release, and
    /// differs between namespaces, tenants and operations.
    pub fn key(&self, name: &str) -> IdempotencyKey {
        self.derive("operation key", name)
    }

    /// An id for the thing called `name`, such as `"order"`, as stable as [`key`](Self::key). A
    /// caller that uses its key again after the retention gets the same id again.
    pub fn uuid(&self, name: &str) -> Uuid {
        let derived = self.derive("operation id", name);
        Uuid::try_parse_ascii(derived.as_bytes()).expect("derived keys are UUIDs")
    }

    /// Derived keys and ids are stored data, so this function's results must never change.
    fn derive(&self, purpose: &str, name: &str) -> IdempotencyKey {
        IdempotencyKey::derive(purpose, [self.id.digest(), name.as_bytes()].concat())
    }

    /// When the operation first ran. In transactional mode it is exactly the same in each run after
    /// one whose write may have applied. A leased rerun works it out from its record's age, so
    /// there it can differ by a moment.
    pub fn started_at(&self) -> SystemTime {
        self.started_at
    }

    /// Declares that this run has undone the writes that it has made, as by releasing what it
    /// reserved. A refusal that follows is then certain, and the operation is resolved. Any other
    /// failure is unknown, and is not rerun. A later write withdraws the declaration.
    pub fn mark_compensated(&self) {
        self.context.mark_compensated();
    }

    /// Declares that the work has had an effect which no tower-steady client saw, such as a call
    /// through an SDK. If the work then refuses its request, the caller is told that the outcome is
    /// unknown, since the effect stands. If the work fails before it takes its transaction, it is
    /// not run again. Prefer a [`step`](Self::step), which is also remembered after a crash.
    pub fn mark_applied(&self) {
        self.context.mark_applied();
        if let Mode::Transactional { log, .. } = &self.mode {
            log.mark_unlogged_effect();
        }
    }

    /// The record that an earlier run abandoned, if this is a rerun. That run may have taken
    /// effect.
    pub fn abandoned(&self) -> Option<&Record> {
        match &self.mode {
            Mode::Leased { abandoned } => abandoned.as_deref(),
            Mode::Transactional { .. } => None,
        }
    }

    /// Says what people know the operation by, such as `"subscription 17"`, for when it is
    /// [listed](crate::Dedupe::unresolved). The name is stored with its next step or write. Leased
    /// work has none, so name its task instead.
    pub fn set_name(&self, name: &str) {
        if let Mode::Transactional { log, .. } = &self.mode {
            log.set_name(name);
        }
    }

    /// Runs `work`, records its result, and gives that back in later runs without running it.
    ///
    /// Use it for what may differ between runs, such as a price or a choice between cards. If `work`
    /// fails or is cut short, a rerun runs it again, so it must have no effect but for writes through
    /// a stack, which the log knows one by one. If a failure has a default, choose that inside `work`.
    ///
    /// A name stands for one result in an operation, so in a loop put each item's id in it. The result
    /// is stored as JSON, up to 256 KiB, until the operation is resolved: keep credentials out of it.
    ///
    /// ```
    /// # use tower_steady_dedupe::{Operation, StepError};
    /// # async fn fetch_price() -> std::io::Result<u64> { Ok(500) }
    /// async fn price<C>(operation: &Operation<C>) -> Result<u64, StepError> {
    ///     operation.remember("price", async { Ok(fetch_price().await?) }).await
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// If `work` fails, the operation is leased, or the log cannot be written or has stopped the run.
    pub async fn remember<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        work: impl Future<Output = Result<T, BoxError>>,
    ) -> Result<T, StepError> {
        self.run_step(name, StepEffect::None, work).await
    }

    /// As [`remember`](Self::remember), for an effect that no stack sees, such as a call through an
    /// SDK. The step is logged before it starts, is listed if the operation does not finish, and
    /// runs at most once: if it is cut short, or fails with anything but a
    /// [`Failure`](crate::Failure), the operation waits for an operator.
    ///
    /// ```
    /// # use tower_steady_dedupe::{Operation, StepError};
    /// # async fn send_text(_: &str) -> std::io::Result<String> { Ok("sm_1".into()) }
    /// async fn welcome<C>(operation: &Operation<C>) -> Result<String, StepError> {
    ///     operation.step("text ada", async { Ok(send_text("welcome").await?) }).await
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// As [`remember`](Self::remember).
    pub async fn step<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        work: impl Future<Output = Result<T, BoxError>>,
    ) -> Result<T, StepError> {
        self.run_step(name, StepEffect::Unrepeatable, work).await
    }

    /// As [`step`](Self::step), for an effect that is safe to repeat, as when the SDK is given a
    /// [`key`](Self::key) that its provider remembers for `window`. Unless the step finished, a
    /// rerun runs it again. Once 95% of the window has passed, the operation waits for an operator.
    ///
    /// ```
    /// # use {std::time::Duration, tower_steady_dedupe::{Operation, StepError}};
    /// # async fn create_refund(_: &str) -> std::io::Result<String> { Ok("re_1".into()) }
    /// async fn refund<C>(operation: &Operation<C>) -> Result<String, StepError> {
    ///     let (key, day) = (operation.key("refund"), Duration::from_secs(86_400));
    ///     let refund = async { Ok(create_refund(key.as_str()).await?) };
    ///     operation.repeatable_step("refund", day, refund).await
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// As [`remember`](Self::remember).
    pub async fn repeatable_step<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        window: Duration,
        work: impl Future<Output = Result<T, BoxError>>,
    ) -> Result<T, StepError> {
        self.run_step(name, StepEffect::Repeatable(window), work).await
    }

    async fn run_step<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        effect: StepEffect,
        work: impl Future<Output = Result<T, BoxError>>,
    ) -> Result<T, StepError> {
        let Mode::Transactional { log, .. } = &self.mode else {
            return Err(StepError::new(name, "only `Dedupe::transactional` records steps"));
        };
        let result = run_step((log, &self.id, &self.context), name, effect, work).await;
        result.map_err(|cause| StepError::new(name, cause))
    }

    /// Takes the transaction that the operation's record will commit in. There is one: a second
    /// taker waits until the first has dropped it. On SQLite, this takes the write lock.
    ///
    /// # Errors
    ///
    /// If the store fails or stays busy, another process has just finished this operation, or the
    /// work has already returned. Give up: the engine knows, and answers in the work's place.
    pub async fn transaction(&self) -> Result<Tx<C>, TxError>
    where
        C: Send + 'static,
    {
        let Mode::Transactional { transaction, .. } = &self.mode else {
            return Err(TxError("the operation runs in leased mode"));
        };
        let mut transaction = transaction.clone().lock_owned().await;
        transaction.take().await.map_err(TxError)?;
        Ok(Tx(transaction))
    }
}

impl<C> Clone for Operation<C> {
    fn clone(&self) -> Self {
        let mode = match &self.mode {
            Mode::Leased { abandoned } => Mode::Leased { abandoned: abandoned.clone() },
            Mode::Transactional { transaction, log } => {
                Mode::Transactional { transaction: transaction.clone(), log: log.clone() }
            }
        };
        Self { id: self.id.clone(), context: self.context.clone(), mode, ..*self }
    }
}

impl<C> fmt::Debug for Operation<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Operation").field(&self.id).finish()
    }
}

/// The transaction that an operation's record commits in. It dereferences to the connection, so
/// pass `&mut *tx` to a query. The engine commits or rolls back; the work never does.
pub struct Tx<C>(OwnedMutexGuard<Transaction<C>>);

impl<C> Tx<C> {
    /// Commits the writes even if the work refuses the operation, as for a declined payment that
    /// must be on file. A failure still rolls them back.
    pub fn keep_writes(&mut self) {
        self.0.keep_writes = true;
    }
}

impl<C> Deref for Tx<C> {
    type Target = C;

    fn deref(&self) -> &C {
        self.0.held.as_ref().expect("checked when locked").hold.connection()
    }
}

impl<C> DerefMut for Tx<C> {
    fn deref_mut(&mut self) -> &mut C {
        self.0.held.as_mut().expect("checked when locked").hold.connection_mut()
    }
}

impl<C> fmt::Debug for Tx<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tx").finish_non_exhaustive()
    }
}

/// Why [`Operation::transaction`] failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("there is no transaction to take: {0}")]
pub struct TxError(&'static str);
