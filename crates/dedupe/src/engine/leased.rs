//! Leased mode: renew while the work runs, then complete behind the fence.

use std::{future::pending, pin::pin, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};
use tower_steady_core::{Context, layer::later};

use super::{
    Engine,
    background::keep_trying,
    flights::Flight,
    rules::{self, Fate},
    time::poll_until,
    work,
};
use crate::{Answer, Finished, Intent, Operation, Record, RecordId, store::Fence};

pub(super) struct Lease {
    pub(super) record: Record,
    /// When it was asked for. It may have started to run out then.
    pub(super) since: Instant,
    /// The record that this one took over.
    pub(super) abandoned: Option<Arc<Record>>,
}

impl Lease {
    pub(super) fn fence(&self) -> Fence {
        Fence { token: self.record.token, lapsed: false }
    }

    /// A rerun puts back what it took over, so that the first owner may still complete it.
    fn abandon(&self) -> Record {
        let own = || Record { ttl: Duration::ZERO, ..self.record.clone() };
        self.abandoned.as_deref().map_or_else(own, Record::clone)
    }
}

impl<C: Send + 'static> Engine<C> {
    pub(super) async fn run_leased<T, F: Future<Output = Finished<T>>>(
        self: &Arc<Self>,
        intent: &Intent,
        mut flight: Flight,
        lease: &Lease,
        context: &Context,
        work: impl FnOnce(Operation<C>) -> F,
    ) -> Answer<T> {
        let operation = Operation::leased(intent.id.clone(), lease.abandoned.clone());
        let rerun = lease.abandoned.is_some();
        let mut ended = {
            let mut work = pin!(work::start(context, rerun, || work(operation)));
            // Most work ends before its first renewal, and needs only this one timer.
            let first_due =
                || later(lease.since, self.settings.lease / 3).min(work::limit(context));
            match poll_until(first_due, work.as_mut()).await {
                Some(ended) => ended,
                None => {
                    Box::pin(self.renewing(&intent.id, lease, work::finish(context, work))).await
                }
            }
        };
        let fate = rules::leased(ended.exit, rerun);
        let next = match fate {
            Fate::Record(state) => Some(ended.record(state, intent)),
            Fate::Abandon => Some(lease.abandon()),
            Fate::Free => None,
        };
        match self.swap(&intent.id, lease.fence(), next.as_ref()).await {
            Ok(true) => {
                if let Some(record) = next {
                    flight.land(record);
                }
            }
            Ok(false) => tracing::warn!(id = ?intent.id, "work finished after it was taken over"),
            Err(_) => {
                flight.give_up_key();
                self.swap_later(intent, flight, lease.fence(), next);
            }
        }
        ended.answer(fate, context)
    }

    /// Work that loses its lease is left to finish: cancelling it would only be a second crash.
    async fn renewing<F: Future>(&self, id: &RecordId, lease: &Lease, work: F) -> F::Output {
        let renew = async {
            loop {
                match self.swap(id, lease.fence(), Some(&lease.record)).await {
                    Ok(true) => sleep(self.settings.lease / 3).await,
                    Ok(false) => return pending().await,
                    Err(_) => sleep(self.settings.lease / 10).await,
                }
            }
        };
        tokio::select! { biased; ended = work => ended, never = renew => never }
    }

    pub(super) fn swap_later(
        self: &Arc<Self>,
        intent: &Intent,
        flight: Flight,
        fence: Fence,
        next: Option<Record>,
    ) {
        let (engine, id) = (self.clone(), intent.id.clone());
        keep_trying(flight, intent.retention, move || {
            let (engine, id, next) = (engine.clone(), id.clone(), next.clone());
            async move { engine.swap(&id, fence, next.as_ref()).await }
        });
    }
}
