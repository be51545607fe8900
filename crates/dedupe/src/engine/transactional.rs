//! Transactional mode: the record commits with the work's writes.

use std::{pin::pin, sync::Arc, time::Duration};

use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};
use tower_steady_core::Context;

use super::{
    Engine,
    cleanup::SettledLog,
    retry_queue::Purpose,
    rules::{self, Doubt, KeyAction},
    run::{Run, RunClaim},
    singleflight::Leader,
    time::{Polling, call_store, from_now, poll_until},
    transaction::{Held, Transaction, TransactionSource, Uncommitted},
    work::{self, CompletedWork},
};
use crate::{
    Answer, Finished, Intent, Operation, Record, State, StoreError,
    call_log::{Halt, RunLog, SaveError},
    store::{Begun, Change, Write},
};

/// Work that has neither asked for its transaction nor ended within this time is taken to be
/// waiting on the network, and gives up its connection. The time is long enough for a quick query,
/// which then costs the work no second commit.
const KEEP_CONNECTION_FOR: Duration = Duration::from_millis(10);

/// What became of a run's record.
enum RecordFate {
    /// The run has no record, and its key is free.
    Nothing,
    Committed(Record),
    /// The record has yet to be written.
    Pending(Record),
}

impl<C: Send + 'static> Engine<C> {
    pub(super) async fn run_transactional<T, F: Future<Output = Finished<T>>>(
        &self,
        intent: &Intent,
        leader: Leader,
        RunClaim { held, log }: RunClaim<C>,
        caller_deadline: Option<Instant>,
        parent: Context,
        work: impl FnOnce(Operation<C>) -> F,
    ) -> Answer<T> {
        let run = self.run_in(parent, intent, log);
        let Run { context, log, .. } = &run;
        let transaction = Arc::new(Mutex::new(Transaction {
            held,
            keep_writes: false,
            taken: false,
            is_over: false,
            refused: None,
            source: self.source(intent),
            lock_wait: self.settings.work_limit / 2,
            caller_deadline,
            context: context.clone(),
            log: log.clone(),
        }));
        log.replace_hold(Arc::downgrade(&transaction) as _);
        let (id, shared) = (intent.id.clone(), transaction.clone());
        let operation = Operation::transactional(id, context.clone(), log.clone(), shared);
        let running = async {
            let completed = work::finish(context, work::start(context, || work(operation))).await;
            self.end_run(intent, &run, &transaction, completed).await
        };
        let _running = log.running();
        match freeing_connection(log, running).await {
            Ok((answer, RecordFate::Nothing)) => {
                if matches!(answer, Answer::Ran(_)) {
                    log.work_failed();
                }
                log.release().await;
                answer
            }
            Ok((answer, RecordFate::Committed(record))) => {
                self.close_log(intent, log, &record).await;
                leader.finish(record);
                answer
            }
            Ok((answer, RecordFate::Pending(record))) => {
                let write = Write { id: intent.id.clone(), change: Change::Claim(record) };
                self.write_later(intent, write, Purpose::Completion { _running: leader });
                answer
            }
            Err(why) => Box::pin(self.uncommitted(why, intent, leader, &run)).await,
        }
    }

    fn source(&self, intent: &Intent) -> TransactionSource<C> {
        TransactionSource {
            store: self.transactions.clone().expect("transactional mode has the store"),
            id: intent.id.clone(),
            fingerprint: intent.fingerprint,
            hold_limit: self.hold_limit(),
            timeout: self.settings.store_timeout,
        }
    }

    /// Commits or rolls back, by how the work ended.
    async fn end_run<T>(
        &self,
        intent: &Intent,
        run: &Run,
        transaction: &Mutex<Transaction<C>>,
        mut completed: CompletedWork<T>,
    ) -> Result<(Answer<T>, RecordFate), Uncommitted> {
        let Ok(mut transaction) = timeout(self.settings.store_timeout, transaction.lock()).await
        else {
            let error = "the work returned while something still held its transaction";
            tracing::warn!(error);
            return Err(Uncommitted::Failed(StoreError::unwritten(error)));
        };
        transaction.is_over = true;
        let (taken, doubt) = (transaction.taken, completed.check(false, || run.doubt()));
        let commits = rules::commits(completed.exit, transaction.keep_writes);
        let is_seen = taken || run.is_accounted_for();
        let action = rules::transactional(completed.exit, is_seen, commits, !doubt.forbids_rerun);
        let action = rules::in_doubt(action, doubt);
        let refused = transaction.refused.take().or(run.log.halt().map(Uncommitted::Halted));
        let mut record = match (action, refused) {
            // If the log stopped the run and the work then failed, report the work's own failure,
            // which says more.
            (KeyAction::Free, None | Some(Uncommitted::Halted(Halt::Stopped(_)))) => {
                self.undo(&mut transaction).await?;
                return Ok((completed.answer(action, doubt, &run.context), RecordFate::Nothing));
            }
            (_, Some(why)) => return self.undo(&mut transaction).await.and(Err(why)),
            (KeyAction::Record(state), None) => completed.record(state, intent),
            (KeyAction::Abandon, None) => abandoned(intent),
        };
        let committed = self.commit(run, &mut transaction, &mut record, taken && !commits).await;
        let stored = match committed {
            Ok(()) => RecordFate::Committed(record),
            // The work never used its transaction, so the failed commit undid nothing. Its result
            // stands, and the record is written in the background. Work with a logged write is the
            // exception: that write would be listed for undoing until the record arrived, so the
            // work must run again.
            Err(Uncommitted::Failed(_) | Uncommitted::InDoubt(_) | Uncommitted::Busy)
                if !taken && !run.log.may_stand() =>
            {
                RecordFate::Pending(record)
            }
            Err(why) => return self.undo(&mut transaction).await.and(Err(why)),
        };
        Ok((completed.answer(action, doubt, &run.context), stored))
    }

    async fn undo(&self, transaction: &mut Transaction<C>) -> Result<(), Uncommitted> {
        let Some(held) = transaction.held.take() else { return Ok(()) };
        self.rollback(held).await.map_err(Uncommitted::InDoubt)
    }

    /// Fails only if the work had ended the transaction. If the store does not answer, dropping
    /// the hold rolls it back.
    pub(super) async fn rollback(&self, held: Held<C>) -> Result<(), StoreError> {
        match call_store(self.settings.store_timeout, held.hold.rollback()).await {
            Err(error) if error.is_transaction_ended() => Err(error),
            _ => Ok(()),
        }
    }

    async fn commit(
        &self,
        run: &Run,
        transaction: &mut Transaction<C>,
        record: &mut Record,
        undo: bool,
    ) -> Result<(), Uncommitted> {
        let timeout = self.settings.store_timeout;
        run.log.prepare_commit(record).await?;
        if !transaction.taken {
            (transaction.lock_wait, transaction.caller_deadline) = (timeout, None);
        }
        transaction.open().await?;
        let Held { hold, _reservation } = transaction.held.take().expect("it is open");
        let error = match call_store(timeout, hold.commit(record, undo)).await {
            Ok(()) => return Ok(()),
            Err(error) if error.is_transaction_ended() => return Err(Uncommitted::InDoubt(error)),
            Err(error) if error.may_have_written() => error,
            // Under snapshot isolation, another run's record may become visible only now.
            Err(error) => {
                let rival = self.get(&transaction.source.id).await.ok().flatten();
                return Err(rival.map_or(Uncommitted::Failed(error), Uncommitted::Superseded));
            }
        };
        // The commit got no reply. Once the key can be held again, the transaction is over, and the
        // record shows whether it committed.
        let mut polling = Polling::new(timeout, None);
        polling.end();
        loop {
            match Box::pin(record_once_settled(&transaction.source)).await {
                Some(Some(found)) if found.token == record.token => return Ok(()),
                Some(Some(found)) => return Err(Uncommitted::Superseded(found)),
                Some(None) => return Err(Uncommitted::Failed(error)),
                None if polling.pause().await => {}
                None => return Err(Uncommitted::InDoubt(error)),
            }
        }
    }

    /// Deletes the log if the committed `record` settles it, and otherwise ends its lease.
    async fn close_log(&self, intent: &Intent, log: &RunLog, record: &Record) {
        let Some(log) = log.settled_by(record).await else { return log.release().await };
        let settled = SettledLog { id: intent.id.clone(), log, record: Some(record.clone()) };
        Box::pin(self.shared.cleanup.later(settled, self.settings.store_timeout)).await;
    }

    async fn uncommitted<T>(
        &self,
        why: Uncommitted,
        intent: &Intent,
        leader: Leader,
        run: &Run,
    ) -> Answer<T> {
        let ended = matches!(&why, Uncommitted::InDoubt(error) if error.is_transaction_ended());
        let Doubt { may_have_applied, forbids_rerun, .. } = run.doubt();
        let answer = match why {
            Uncommitted::Superseded(record) => rules::answer_from(&record, intent.fingerprint),
            Uncommitted::Halted(Halt::Unsaved(SaveError::Superseded)) => Answer::InProgress,
            // Another run could repeat an effect, so the key is marked before anyone is answered.
            _ if ended || forbids_rerun => {
                let mark =
                    Write { id: intent.id.clone(), change: Change::Claim(abandoned(intent)) };
                if self.write(&mark).await.is_err() {
                    self.write_later(intent, mark, Purpose::Completion { _running: leader });
                }
                Answer::Unknown
            }
            Uncommitted::Busy if !may_have_applied => Answer::Overloaded,
            Uncommitted::Busy | Uncommitted::Halted(Halt::Stopped(_)) => {
                Answer::Aborted { may_have_applied }
            }
            Uncommitted::Failed(error) => Answer::Unavailable { error, may_have_applied },
            Uncommitted::InDoubt(error)
            | Uncommitted::Halted(Halt::Unsaved(SaveError::Store(error))) => error.into(),
        };
        run.log.release().await;
        answer
    }
}

/// Awaits a run. If the run takes long without asking for its transaction, frees its idle
/// connection.
async fn freeing_connection<F: Future>(log: &RunLog, running: F) -> F::Output {
    let mut running = pin!(running);
    if let Some(ended) = poll_until(|| from_now(KEEP_CONNECTION_FOR), running.as_mut()).await {
        return ended;
    }
    drop(log.release_connection());
    running.await
}

/// The key's record or its absence, unless a transaction may still be writing one.
async fn record_once_settled<C: Send + 'static>(
    source: &TransactionSource<C>,
) -> Option<Option<Record>> {
    match source.resume().await.ok()? {
        Begun::Found(record) => Some(Some(record)),
        Begun::Busy | Begun::Logged => None,
        Begun::Held(mut hold) => {
            let found = call_store(source.timeout, hold.open()).await;
            _ = call_store(source.timeout, hold.rollback()).await;
            found.ok()
        }
    }
}

fn abandoned(intent: &Intent) -> Record {
    Record::new(State::Running, intent.fingerprint, intent.note(), Duration::ZERO)
}
