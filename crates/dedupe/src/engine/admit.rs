//! From an intent to either the right to run it or an answer.

use std::sync::Arc;

use tokio::time::{Instant, timeout_at};

use super::{
    Engine,
    flights::{Flight, Place},
    leased::Lease,
    rules::{self, Found},
    time::{Patience, within},
};
use crate::{
    Answer, Intent, Record, RecordId, State, StoreError, TransactionalStore,
    store::{Begun, Fence, Hold},
};

pub(super) enum Claim<C> {
    Lease(Lease),
    Hold(Box<dyn Hold<C>>),
}

impl<C: Send + 'static> Engine<C> {
    pub(super) async fn admit<T>(
        self: &Arc<Self>,
        intent: &mut Intent,
    ) -> Result<(Flight, Claim<C>), Answer<T>> {
        if let Some(issued) = intent.issued() {
            Box::pin(self.check_age(intent, issued)).await?;
        }
        let mut patience = Patience::new(self.settings.wait);
        let flight = loop {
            let waiter = match self.shared.flights.join(&intent.id, &self.settings) {
                Place::First(flight) => break flight,
                Place::Behind(waiter) => waiter,
                Place::NoRoomToRun => return Err(Answer::Overloaded),
                Place::NoRoomToWait => return Err(Answer::InProgress),
            };
            match Box::pin(timeout_at(patience.until(), waiter.landed())).await {
                Ok(Some(record)) => return Err(rules::answer_from(&record, intent.fingerprint)),
                Ok(None) => {}
                Err(_) => return Err(Answer::InProgress),
            }
        };
        loop {
            let record = if let Some(store) = &self.transactions {
                match Box::pin(self.begin(&**store, &intent.id)).await? {
                    Begun::Held(hold) => return Ok((flight, Claim::Hold(hold))),
                    Begun::Busy => {
                        Box::pin(self.await_holder(&intent.id, &mut patience)).await?;
                        continue;
                    }
                    Begun::Found(record) => record,
                }
            } else {
                let lease = self.new_lease(intent, None);
                match self.claim(&intent.id, &lease.record, lease.since).await {
                    // A driver that resends a claim finds the first copy.
                    Ok(Some(record)) if record.token != lease.record.token => record,
                    Ok(_) => return Ok((flight, Claim::Lease(lease))),
                    Err(error) => return Err(self.withdraw(intent, flight, lease, error)),
                }
            };
            match rules::on_found(&record, intent.fingerprint, self.settings.rerun_abandoned) {
                Found::Answer(answer) => {
                    flight.land(record);
                    return Err(answer);
                }
                Found::Wait => {}
                Found::TakeOver => {
                    let fence = Fence { token: record.token, lapsed: true };
                    let lease = self.new_lease(intent, Some(record));
                    match Box::pin(self.swap(&intent.id, fence, Some(&lease.record))).await {
                        Ok(true) => return Ok((flight, Claim::Lease(lease))),
                        Ok(false) => {}
                        Err(error) => return Err(self.withdraw(intent, flight, lease, error)),
                    }
                }
            }
            if !patience.pause().await {
                return Err(Answer::InProgress);
            }
        }
    }

    pub(super) async fn begin(
        &self,
        store: &dyn TransactionalStore<Connection = C>,
        id: &RecordId,
    ) -> Result<Begun<C>, StoreError> {
        let timeout = self.settings.store_timeout;
        let limit = self.settings.work_limit.saturating_add(timeout);
        within(timeout, store.begin(id, limit)).await
    }

    pub(super) async fn is_held(&self, id: &RecordId) -> Result<bool, StoreError> {
        let Some(store) = &self.transactions else { return Ok(false) };
        within(self.settings.store_timeout, store.is_held(id)).await
    }

    async fn await_holder<T>(
        &self,
        id: &RecordId,
        patience: &mut Patience,
    ) -> Result<(), Answer<T>> {
        while patience.pause().await {
            if !self.is_held(id).await? {
                return Ok(());
            }
        }
        Err(Answer::InProgress)
    }

    fn new_lease(&self, intent: &Intent, abandoned: Option<Record>) -> Lease {
        let note = abandoned.as_ref().map_or_else(|| intent.note(), |record| record.data.clone());
        let record = Record::new(State::Running, intent.fingerprint, note, self.settings.lease);
        Lease { record, since: Instant::now(), abandoned: abandoned.map(Arc::new) }
    }

    /// A claim that failed may still have been written, and would then pass for a crash.
    fn withdraw<T>(
        self: &Arc<Self>,
        intent: &Intent,
        mut flight: Flight,
        lease: Lease,
        error: StoreError,
    ) -> Answer<T> {
        if error.may_have_written() {
            flight.give_up_key();
            self.swap_later(intent, flight, lease.fence(), lease.abandoned.as_deref().cloned());
        }
        error.into()
    }
}
