//! Transactional mode: the record commits with the work's writes.

use std::{mem, sync::Arc, time::Duration};

use tokio::{sync::Mutex, time::Instant};
use tower_steady_core::Context;

use super::{
    Engine,
    background::keep_trying,
    flights::Flight,
    rules::{self, Fate},
    time::{Patience, within},
    work,
};
use crate::{
    Answer, Finished, Intent, Operation, Record, State, StoreError,
    operation::{Slot, Stage},
    store::{Begun, Hold},
};

/// Why a record was not committed, or not known to be.
enum Uncommitted {
    /// Another process committed this one first.
    Lost(Record),
    Failed(StoreError),
    InDoubt(StoreError),
}

impl<C: Send + 'static> Engine<C> {
    pub(super) async fn run_transactional<T, F: Future<Output = Finished<T>>>(
        self: &Arc<Self>,
        intent: &Intent,
        flight: Flight,
        hold: Box<dyn Hold<C>>,
        context: &Context,
        work: impl FnOnce(Operation<C>) -> F,
    ) -> Answer<T> {
        let patience = self.settings.work_limit / 2;
        let slot = Slot { hold: Some(hold), stage: Stage::Untaken, keep_writes: false, patience };
        let slot = Arc::new(Mutex::new(slot));
        let operation = Operation::transactional(intent.id.clone(), slot.clone());
        let work = work::start(context, false, || work(operation));
        let mut ended = work::finish(context, work).await;

        let give_up = |why, flight| self.uncommitted(why, intent, flight, context);
        let (hold, stage, keep_writes) = match self.take_back(slot).await {
            Ok(parts) => parts,
            Err(error) => return give_up(Uncommitted::Failed(error), flight),
        };
        let taken = match stage {
            Stage::Untaken => false,
            Stage::Taken => true,
            Stage::Lost(record) => return give_up(Uncommitted::Lost(record), flight),
            Stage::Failed(error) => return give_up(Uncommitted::Failed(error), flight),
        };
        let commits = rules::commits(ended.exit, keep_writes);
        let fate = rules::transactional(
            ended.exit,
            taken,
            commits,
            context.child_effects().is_repeatable(),
        );
        let record = match fate {
            Fate::Record(state) => ended.record(state, intent),
            Fate::Abandon => abandoned(intent),
            Fate::Free => {
                self.rollback(hold).await;
                return ended.answer(fate, context);
            }
        };
        match self.commit(intent, hold, &record, taken && !commits).await {
            Ok(()) => flight.land(record),
            // Nothing was undone, so the work's result stands, and its record must follow.
            Err(Uncommitted::Failed(_) | Uncommitted::InDoubt(_)) if !taken => {
                self.claim_later(intent, flight, record);
            }
            Err(uncommitted) => return give_up(uncommitted, flight),
        }
        ended.answer(fate, context)
    }

    async fn take_back(
        &self,
        slot: Arc<Mutex<Slot<C>>>,
    ) -> Result<(Box<dyn Hold<C>>, Stage, bool), StoreError> {
        let locked = within(self.settings.store_timeout, async { Ok(slot.lock().await) }).await;
        let mut slot = locked.map_err(|_| {
            StoreError::unwritten("the work returned while something still held its transaction")
        })?;
        let hold = slot.hold.take().expect("taken back once");
        Ok((hold, mem::replace(&mut slot.stage, Stage::Taken), slot.keep_writes))
    }

    async fn rollback(&self, hold: Box<dyn Hold<C>>) {
        // If the store does not answer, dropping the hold rolls it back.
        let rollback = async {
            hold.rollback().await;
            Ok(())
        };
        let _ = within(self.settings.store_timeout, rollback).await;
    }

    async fn commit(
        &self,
        intent: &Intent,
        mut hold: Box<dyn Hold<C>>,
        record: &Record,
        undo: bool,
    ) -> Result<(), Uncommitted> {
        let timeout = self.settings.store_timeout;
        if let Some(first) = within(timeout, hold.open()).await.map_err(Uncommitted::Failed)? {
            return Err(Uncommitted::Lost(first));
        }
        let error = match within(timeout, hold.commit(record, undo)).await {
            Ok(()) => return Ok(()),
            Err(error) if error.may_have_written() => error,
            // Under snapshot isolation, a rival's record may show only now.
            Err(error) => {
                let rival = self.get(&intent.id).await.ok().flatten();
                return Err(rival.map_or(Uncommitted::Failed(error), Uncommitted::Lost));
            }
        };
        // The commit got no reply. Whoever can hold the key knows that the transaction is over,
        // and then the record says how it ended.
        let mut patience = Patience::new(timeout);
        loop {
            match self.record_once_settled(intent).await {
                Some(Some(found)) if found.token == record.token => return Ok(()),
                Some(Some(found)) => return Err(Uncommitted::Lost(found)),
                Some(None) => return Err(Uncommitted::Failed(error)),
                None if patience.pause().await => {}
                None => return Err(Uncommitted::InDoubt(error)),
            }
        }
    }

    /// The key's record or its absence, unless a transaction may still be writing one.
    async fn record_once_settled(&self, intent: &Intent) -> Option<Option<Record>> {
        match self.begin(self.transactions.as_deref()?, &intent.id).await.ok()? {
            Begun::Found(record) => Some(Some(record)),
            Begun::Busy => None,
            Begun::Held(mut hold) => {
                let found = within(self.settings.store_timeout, hold.open()).await;
                self.rollback(hold).await;
                found.ok()
            }
        }
    }

    fn claim_later(self: &Arc<Self>, intent: &Intent, flight: Flight, record: Record) {
        let (engine, id) = (self.clone(), intent.id.clone());
        keep_trying(flight, intent.retention, move || {
            let (engine, id, record) = (engine.clone(), id.clone(), record.clone());
            async move { engine.claim(&id, &record, Instant::now()).await }
        });
    }

    fn uncommitted<T>(
        self: &Arc<Self>,
        why: Uncommitted,
        intent: &Intent,
        flight: Flight,
        context: &Context,
    ) -> Answer<T> {
        match why {
            Uncommitted::Lost(record) => rules::answer_from(&record, intent.fingerprint),
            _ if !context.child_effects().is_repeatable() => {
                self.claim_later(intent, flight, abandoned(intent));
                Answer::Unknown
            }
            Uncommitted::Failed(error) => {
                Answer::Unavailable { error, may_have_applied: context.may_have_applied() }
            }
            Uncommitted::InDoubt(error) => Answer::Unavailable { error, may_have_applied: true },
        }
    }
}

fn abandoned(intent: &Intent) -> Record {
    Record::new(State::Running, intent.fingerprint, intent.note(), Duration::ZERO)
}
