//! Transactional mode: the record commits with the work's writes.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};
use tower_steady_core::Context;

use super::{
    Engine,
    retry_queue::Purpose,
    rules::{self, Doubt, KeyAction},
    run::Run,
    singleflight::Leader,
    time::{Polling, call_store},
    transaction::{Transaction, Uncommitted},
    work::{self, Completed},
};
use crate::{
    Answer, Finished, Intent, Operation, Record, State, StoreError,
    call_log::LogFailure,
    store::{Begun, Change, Hold, Write},
};

/// What became of a run's record.
enum Stored {
    /// It has none, and its key is free.
    Nothing,
    Committed(Record),
    /// It has yet to be written.
    Pending(Record),
}

impl<C: Send + 'static> Engine<C> {
    pub(super) async fn run_transactional<T, F: Future<Output = Finished<T>>>(
        &self,
        intent: &Intent,
        leader: Leader,
        hold: Box<dyn Hold<C>>,
        caller_deadline: Option<Instant>,
        parent: Context,
        work: impl FnOnce(Operation<C>) -> F,
    ) -> Answer<T> {
        let run = match self.start_run(intent, parent, hold.may_have_call_log()).await {
            Ok(run) => run,
            Err(answer) => {
                _ = self.rollback(hold).await;
                return answer;
            }
        };
        let Run { context, log, .. } = &run;
        let transaction = Arc::new(Mutex::new(Transaction {
            hold: Some(hold),
            keep_writes: false,
            taken: false,
            refused: None,
            lock_wait: self.settings.work_limit / 2,
            caller_deadline,
            context: context.clone(),
        }));
        let (id, started_at) = (intent.id.clone(), log.started_at());
        let operation =
            Operation::transactional(id, context.clone(), started_at, transaction.clone());
        let completed = work::finish(context, work::start(context, || work(operation))).await;
        match self.end_run(intent, &run, transaction, completed).await {
            Ok((answer, Stored::Nothing)) => answer,
            Ok((answer, Stored::Committed(record))) => {
                leader.finish(record);
                answer
            }
            Ok((answer, Stored::Pending(record))) => {
                self.record_later(intent, leader, record);
                answer
            }
            Err(why) => self.uncommitted(why, intent, leader, run.doubt()).await,
        }
    }

    /// Commits or rolls back, by how the work ended.
    async fn end_run<T>(
        &self,
        intent: &Intent,
        run: &Run,
        transaction: Arc<Mutex<Transaction<C>>>,
        mut completed: Completed<T>,
    ) -> Result<(Answer<T>, Stored), Uncommitted> {
        let (hold, taken, keep_writes) = self.take_back(transaction).await?;
        let mut storage = run.log.lock().await;
        if let Some(failure) = storage.failure() {
            self.rollback(hold).await.map_err(Uncommitted::InDoubt)?;
            return Err(Uncommitted::Unlogged(failure));
        }
        let doubt = completed.check(false, || run.doubt());
        let commits = rules::commits(completed.exit, keep_writes);
        let action = rules::transactional(completed.exit, taken, commits, !doubt.forbids_rerun);
        let has_skipped = action == KeyAction::Record(State::Succeeded) && run.log.has_skipped();
        let action = if has_skipped { KeyAction::Abandon } else { rules::in_doubt(action, doubt) };
        let settles = matches!(action, KeyAction::Record(state) if state.is_resolved());
        if !settles {
            // The log stays, less the writes that had no effect. If this fails, it only says more.
            _ = run.log.save(&mut storage).await;
        }
        let mut record = match action {
            KeyAction::Record(state) => completed.record(state, intent),
            KeyAction::Abandon => abandoned(intent),
            KeyAction::Free => {
                self.rollback(hold).await.map_err(Uncommitted::InDoubt)?;
                return Ok((completed.answer(action, doubt, &run.context), Stored::Nothing));
            }
        };
        storage.settle_with(&mut record);
        let stored = match self.commit(intent, hold, &record, taken && !commits).await {
            Ok(()) => {
                if settles {
                    storage.clear(intent.retention).await;
                }
                Stored::Committed(record)
            }
            // Nothing was undone, so the work's result stands, and its record must follow.
            Err(Uncommitted::Failed(_) | Uncommitted::InDoubt(_)) if !taken => {
                Stored::Pending(record)
            }
            Err(why) => return Err(why),
        };
        if has_skipped {
            tracing::error!("a rerun succeeded without a write that an earlier run had sent");
            return Ok((Answer::Unknown, stored));
        }
        Ok((completed.answer(action, doubt, &run.context), stored))
    }

    /// Returns the hold, whether the work took it, and whether it asked to keep its writes.
    async fn take_back(
        &self,
        transaction: Arc<Mutex<Transaction<C>>>,
    ) -> Result<(Box<dyn Hold<C>>, bool, bool), Uncommitted> {
        let Ok(mut locked) = timeout(self.settings.store_timeout, transaction.lock()).await else {
            let error = "the work returned while something still held its transaction";
            tracing::warn!(error);
            return Err(Uncommitted::Failed(StoreError::unwritten(error)));
        };
        let hold = locked.hold.take().expect("taken back once");
        locked.refused.take().map_or(Ok((hold, locked.taken, locked.keep_writes)), Err)
    }

    /// Fails only if the work had ended the transaction. If the store does not answer, dropping
    /// the hold rolls it back.
    pub(super) async fn rollback(&self, hold: Box<dyn Hold<C>>) -> Result<(), StoreError> {
        match call_store(self.settings.store_timeout, hold.try_rollback()).await {
            Err(error) if error.is_transaction_ended() => Err(error),
            _ => Ok(()),
        }
    }

    async fn commit(
        &self,
        intent: &Intent,
        mut hold: Box<dyn Hold<C>>,
        record: &Record,
        undo: bool,
    ) -> Result<(), Uncommitted> {
        let timeout = self.settings.store_timeout;
        if let Some(first) = call_store(timeout, hold.open()).await.map_err(Uncommitted::Failed)? {
            return Err(Uncommitted::Superseded(first));
        }
        let error = match call_store(timeout, hold.commit(record, undo)).await {
            Ok(()) => return Ok(()),
            Err(error) if error.is_transaction_ended() => return Err(Uncommitted::InDoubt(error)),
            Err(error) if error.may_have_written() => error,
            // Under snapshot isolation, a rival's record may show only now.
            Err(error) => {
                let rival = self.get(&intent.id).await.ok().flatten();
                return Err(rival.map_or(Uncommitted::Failed(error), Uncommitted::Superseded));
            }
        };
        // The commit got no reply. Whoever can hold the key knows that the transaction is over,
        // and then the record says how it ended.
        let mut polling = Polling::new(timeout, None);
        polling.end();
        loop {
            match self.record_once_settled(intent).await {
                Some(Some(found)) if found.token == record.token => return Ok(()),
                Some(Some(found)) => return Err(Uncommitted::Superseded(found)),
                Some(None) => return Err(Uncommitted::Failed(error)),
                None if polling.pause().await => {}
                None => return Err(Uncommitted::InDoubt(error)),
            }
        }
    }

    /// The key's record or its absence, unless a transaction may still be writing one.
    async fn record_once_settled(&self, intent: &Intent) -> Option<Option<Record>> {
        match self.begin(self.transactions.as_deref()?, intent).await.ok()? {
            Begun::Found(record) => Some(Some(record)),
            Begun::Busy => None,
            Begun::Held(mut hold) => {
                let found = call_store(self.settings.store_timeout, hold.open()).await;
                let _ = self.rollback(hold).await;
                found.ok()
            }
        }
    }

    fn record_later(&self, intent: &Intent, leader: Leader, record: Record) {
        let write = Write { id: intent.id.clone(), change: Change::Claim(record) };
        self.write_later(intent, write, Purpose::Completion { _running: leader });
    }

    async fn uncommitted<T>(
        &self,
        why: Uncommitted,
        intent: &Intent,
        leader: Leader,
        doubt: Doubt,
    ) -> Answer<T> {
        let ended = matches!(&why, Uncommitted::InDoubt(error) if error.is_transaction_ended());
        match why {
            Uncommitted::Superseded(record) => rules::answer_from(&record, intent.fingerprint),
            // Another run could repeat an effect, so the key is marked before anyone is answered.
            _ if ended || doubt.forbids_rerun => {
                let mark =
                    Write { id: intent.id.clone(), change: Change::Claim(abandoned(intent)) };
                if self.write(&mark).await.is_err() {
                    self.write_later(intent, mark, Purpose::Completion { _running: leader });
                }
                Answer::Unknown
            }
            Uncommitted::Busy => Answer::Overloaded,
            Uncommitted::Failed(error) => {
                Answer::Unavailable { error, may_have_applied: doubt.may_have_applied }
            }
            Uncommitted::InDoubt(error) | Uncommitted::Unlogged(LogFailure::Store(error)) => {
                error.into()
            }
            Uncommitted::Unlogged(LogFailure::Superseded) => Answer::InProgress,
        }
    }
}

fn abandoned(intent: &Intent) -> Record {
    Record::new(State::Running, intent.fingerprint, intent.note(), Duration::ZERO)
}
