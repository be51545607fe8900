//! Leased mode: renew while the work runs, then complete behind the fence.

use std::{future::pending, pin::pin, sync::Arc, time::Duration};

use tokio::{
    sync::oneshot,
    time::{Instant, sleep},
};
use tower_steady_core::Context;
use tower_steady_internal::later;

use super::{
    Engine,
    retry_queue::Purpose,
    rules::{self, Doubt, KeyAction},
    singleflight::Leader,
    time::poll_until,
    work::{self, CompletedWork},
};
use crate::{
    Answer, Finished, Intent, Operation, Record, State, StoreError,
    store::{Change, Fence, Write, Written},
};

pub(super) struct Lease {
    pub(super) record: Record,
    /// When the claim was sent. The lease may have started to run out at that moment.
    pub(super) since: Instant,
    /// The abandoned record that this lease took over, if any.
    pub(super) abandoned: Option<Arc<Record>>,
}

impl Lease {
    pub(super) fn new(intent: &Intent, length: Duration, abandoned: Option<Arc<Record>>) -> Self {
        let note = abandoned.as_ref().map_or_else(|| intent.note(), |record| record.data.clone());
        let record = Record::new(State::Running, intent.fingerprint, note, length);
        Self { record, since: Instant::now(), abandoned }
    }

    /// The write that takes this lease.
    pub(super) fn claim(&self, intent: &Intent) -> Write {
        let record = self.record.clone();
        let change = match &self.abandoned {
            Some(old) => Change::Swap(Fence { token: old.token, lapsed: true }, Some(record)),
            None => Change::Claim(record),
        };
        Write { id: intent.id.clone(), change }
    }

    /// The write that replaces this lease with `next`, if it still stands.
    fn swap(&self, intent: &Intent, next: Option<Record>) -> Write {
        let fence = Fence { token: self.record.token, lapsed: false };
        Write { id: intent.id.clone(), change: Change::Swap(fence, next) }
    }

    /// The write that leaves the key as it was before this lease.
    pub(super) fn withdrawal(&self, intent: &Intent) -> Write {
        self.swap(intent, self.abandoned.as_deref().cloned())
    }

    /// Gives up the lease with no result. A rerun restores the record that it took over, so that
    /// the first owner can still complete it.
    fn abandon(&self) -> Record {
        let own = || Record { ttl: Duration::ZERO, ..self.record.clone() };
        self.abandoned.as_deref().map_or_else(own, Record::clone)
    }
}

impl<C: Send + 'static> Engine<C> {
    pub(super) async fn run_leased<T, F: Future<Output = Finished<T>>>(
        &self,
        intent: &Intent,
        leader: Leader,
        lease: &Lease,
        context: &Context,
        work: impl FnOnce(Operation<C>) -> F,
    ) -> Answer<T> {
        let mut completed = self.work_under(intent, lease, context, work).await;
        let rerun = lease.abandoned.is_some();
        let doubt = completed.check(rerun, || Doubt::of(context.child_effects()));
        let action = rules::in_doubt(rules::leased(completed.exit, rerun), doubt);
        let mut write = lease.swap(
            intent,
            match action {
                KeyAction::Record(state) => Some(completed.record(state, intent)),
                KeyAction::Abandon => Some(lease.abandon()),
                KeyAction::Free => None,
            },
        );
        let token = write.record().map(|record| record.token);
        let may_have_rival = match self.end_lease(intent, leader, &mut write).await {
            Ok(written) => written != Written::Applied,
            Err(_) => self.settings.rerun_abandoned && lease.since.elapsed() > self.settings.lease,
        };
        if may_have_rival && let Some(answer) = Box::pin(self.rivals_answer(intent, token)).await {
            return answer;
        }
        completed.answer(action, doubt, context)
    }

    /// The answer for work that lost its lease to another run. The work's own result is not the
    /// recorded one, so the caller must not get it. `None` if the record has the work's own
    /// `token`, as when a driver sent the write twice.
    async fn rivals_answer<T>(&self, intent: &Intent, token: Option<u64>) -> Option<Answer<T>> {
        match self.get(&intent.id).await {
            Ok(found) if found.as_ref().map(|record| record.token) == token => None,
            Ok(Some(record)) => Some(rules::answer_from(&record, intent.fingerprint)),
            Ok(None) | Err(_) => Some(Answer::Unknown),
        }
    }

    async fn work_under<T, F: Future<Output = Finished<T>>>(
        &self,
        intent: &Intent,
        lease: &Lease,
        context: &Context,
        work: impl FnOnce(Operation<C>) -> F,
    ) -> CompletedWork<T> {
        let operation =
            || Operation::leased(intent.id.clone(), context.clone(), lease.abandoned.clone());
        let mut work = pin!(work::start(context, move || work(operation())));
        // Most work ends before its first renewal, and needs only this one timer.
        let first_due = || later(lease.since, self.settings.lease / 3).min(work::limit(context));
        match poll_until(first_due, work.as_mut()).await {
            Some(completed) => completed,
            None => Box::pin(self.renewing(intent, lease, work::finish(context, work))).await,
        }
    }

    pub(super) async fn end_lease(
        &self,
        intent: &Intent,
        mut leader: Leader,
        write: &mut Write,
    ) -> Result<Written, StoreError> {
        let written = self.write(write).await;
        match &written {
            Ok(Written::Applied) => {
                if let Change::Swap(_, next) = &mut write.change
                    && let Some(record) = next.take()
                {
                    leader.finish(record);
                }
            }
            Ok(_) => tracing::warn!(id = ?intent.id, "work finished after it was taken over"),
            Err(_) => {
                leader.release_key();
                self.write_later(intent, write.clone(), Purpose::Completion { _running: leader });
            }
        }
        written
    }

    /// Work that loses its lease is left to finish: cancelling it would only be a second crash.
    async fn renewing<F: Future>(&self, intent: &Intent, lease: &Lease, work: F) -> F::Output {
        let renew = async {
            while self.renew(intent, lease).await {
                sleep(self.settings.lease / 3).await;
            }
            pending().await
        };
        tokio::select! { biased; completed = work => completed, never = renew => never }
    }

    /// Returns whether the lease is still this owner's.
    async fn renew(&self, intent: &Intent, lease: &Lease) -> bool {
        let renewal = lease.swap(intent, Some(lease.record.clone()));
        if let Ok(written) = self.write(&renewal).await {
            return written == Written::Applied;
        }
        let (owner, written) = oneshot::channel();
        self.write_later(intent, renewal, Purpose::Renewal(owner));
        written.await != Ok(Written::Fenced)
    }

    pub(super) fn withdraw_later(&self, intent: &Intent, lease: &Lease) {
        if let Some(purpose) = self.shared.retries.withdrawal() {
            self.write_later(intent, lease.withdrawal(intent), purpose);
        }
    }
}
