//! From an intent to either the right to run it or an answer.

use std::{future::pending, sync::Arc, time::Duration};

use tokio::time::{Instant, timeout_at};

use super::{
    Engine,
    leased::Lease,
    rules::{self, NextStep},
    run::RunClaim,
    singleflight::Leader,
    time::{Polling, from_now},
};
use crate::{
    Answer, Intent, Record, State, StoreError,
    store::{Write, Written},
};

/// When no batch has been written for this long, claims look for their records by themselves.
const STALL: Duration = Duration::from_millis(100);

pub(super) enum Claim<C> {
    Lease(Lease),
    Transactional(RunClaim<C>),
}

impl<C: Send + 'static> Engine<C> {
    pub(super) async fn claim<T>(
        &self,
        intent: &mut Intent,
        deadline: Option<Instant>,
    ) -> Result<(Leader, Claim<C>), Answer<T>> {
        if let Some(issued) = intent.issued() {
            Box::pin(self.check_age(intent, issued)).await?;
        }
        let mut polling = Polling::new(self.settings.wait, deadline);
        let leader = self.lead(intent, &mut polling).await?;
        loop {
            let abandoned = {
                let record = if let Some(store) = &self.transactions {
                    match Box::pin(self.start(&**store, intent, deadline, &mut polling)).await? {
                        Ok(start) => return Ok((leader, Claim::Transactional(start))),
                        Err(record) => record,
                    }
                } else {
                    match self.take_lease(intent, None).await? {
                        (Written::Found(record), _) => record,
                        (_, lease) => return Ok((leader, Claim::Lease(lease))),
                    }
                };
                match rules::on_found(&record, intent.fingerprint, self.settings.rerun_abandoned) {
                    NextStep::Answer(answer) => {
                        leader.finish(record);
                        return Err(answer);
                    }
                    NextStep::Wait => None,
                    NextStep::TakeOver => Some(Arc::new(record)),
                }
            };
            if abandoned.is_some()
                && let (Written::Applied, lease) =
                    Box::pin(self.take_lease(intent, abandoned)).await?
            {
                return Ok((leader, Claim::Lease(lease)));
            }
            if !polling.pause().await {
                return Err(Answer::InProgress);
            }
        }
    }

    /// Claims the key, or takes over the record that an earlier run `abandoned`.
    async fn take_lease(
        &self,
        intent: &Intent,
        abandoned: Option<Arc<Record>>,
    ) -> Result<(Written, Lease), StoreError> {
        let lease = Lease::new(intent, self.settings.lease, abandoned);
        let write = lease.claim(intent);
        let written = if self.shared.writes.batches && lease.abandoned.is_none() {
            Box::pin(self.claim_or_look_up(&write)).await
        } else {
            self.write(&write).await
        };
        match written {
            // A driver that resends a claim finds the first copy.
            Ok(Written::Found(it)) if it.token == lease.record.token => {
                Ok((Written::Applied, lease))
            }
            Ok(written) => Ok((written, lease)),
            Err(error) => {
                if error.may_have_written() {
                    self.withdraw_later(intent, &lease);
                }
                Err(error)
            }
        }
    }

    /// A replay needs no write, so it is served even when batches are refused or held up: the
    /// store is read-only or full, or a handler has SQLite's write lock.
    async fn claim_or_look_up(&self, claim: &Write) -> Result<Written, StoreError> {
        let timeout = self.settings.store_timeout;
        let end = from_now(timeout);
        let look_up = async || {
            let record = timeout_at(end, self.shared.store.get(&claim.id)).await.ok()?.ok()??;
            // The claim may still be on its way, and must not find the record expired.
            (record.state != State::Running && record.ttl > timeout)
                .then_some(Written::Found(record))
        };
        let mut looked = false;
        let while_stalled = async {
            self.shared.writes.stalled(STALL).await;
            let found = look_up().await;
            looked = true;
            if let Some(found) = found { found } else { pending().await }
        };
        let written = tokio::select! {
            biased;
            written = self.write(claim) => written,
            found = while_stalled => return Ok(found),
        };
        match written {
            Err(error) if !looked && Instant::now() < end => look_up().await.ok_or(error),
            written => written,
        }
    }
}
