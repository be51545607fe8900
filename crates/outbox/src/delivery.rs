//! Sending one claimed entry, and deciding what becomes of it.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use metrics::{Label, counter};
use tokio::time::{Instant, timeout};
use tower_steady_core::{Context, Effect};
use tracing::Instrument;

use super::{
    Backlog, Settings, retries,
    store::{Action, OutboxEntry, SetAsideReason},
};
use crate::journal::{ending_of, time_to_resend};
use tower_steady_dedupe::{Ending, Unreadable};

/// The user's closure, after the reading of its payload.
pub(super) type Deliver =
    dyn Fn(&OutboxEntry) -> Result<BoxFuture<'static, Effect>, Unreadable> + Send + Sync;

pub(super) struct Delivery {
    pub(super) backlog: Backlog,
    pub(super) settings: Settings,
    pub(super) entry: OutboxEntry,
    /// When the claim was asked for. The entry's times were read no earlier.
    pub(super) asked: Instant,
}

impl Delivery {
    pub(super) async fn run(self, deliver: Arc<Deliver>) -> Action {
        let (operation_id, attempt) = (self.entry.key.operation_id(), self.entry.attempts);
        let span = tracing::info_span!("steady.outbox", outbox = self.backlog.name(), %operation_id, attempt);
        let action = self.send(&*deliver).instrument(span.clone()).await;
        let result = match action {
            Action::Remove => "delivered",
            Action::SetAside(reason) => {
                let reason = reason.as_str();
                span.in_scope(|| tracing::error!(%operation_id, reason, "an entry is set aside"));
                reason
            }
            _ => "retried",
        };
        let mut labels = self.backlog.labels();
        labels.push(Label::new("result", result));
        counter!("steady_outbox_deliveries_total", labels).increment(1);
        action
    }

    async fn send(&self, deliver: &Deliver) -> Action {
        let Settings { window, work_limit, lease, .. } = self.settings;
        let earlier = self.entry.in_doubt_for;
        let time_left = |age: Duration| time_to_resend(window, age + self.asked.elapsed());
        let Some(limit) = earlier.map_or(Some(work_limit), time_left) else {
            return Action::SetAside(SetAsideReason::Unknown);
        };
        if self.asked.elapsed() >= lease {
            tracing::warn!(?lease, "a claim took longer than its lease, so nothing was sent");
            return Action::Retry { after: Duration::ZERO, in_doubt: false };
        }

        let limit = limit.min(work_limit);
        let calls = Context::detached()
            .with_deadline(limit)
            .with_keys(self.backlog.namespace().as_bytes(), &self.entry.key);
        let sending = calls.scope(async { Ok::<_, Unreadable>(deliver(&self.entry)?.await) });
        let effect = match timeout(limit, AssertUnwindSafe(sending).catch_unwind()).await {
            Ok(Ok(Ok(effect))) => effect,
            Ok(Ok(Err(problem))) => {
                tracing::warn!(%problem, "an entry's payload cannot be read");
                let reason =
                    earlier.map_or(SetAsideReason::Unreadable, |_| SetAsideReason::Unknown);
                return Action::SetAside(reason);
            }
            Ok(Err(_)) | Err(_) => {
                tracing::warn!(?limit, "a delivery panicked or ran out of time");
                Effect::Unknown
            }
        };

        // A replayed refusal speaks for its own key, and not for the delivery's other writes.
        let effect = match effect {
            Effect::RefusalReplayed if calls.may_have_applied() => Effect::Refused,
            effect => effect,
        };
        let after = retries::pause(&self.entry);
        let may_repeat = effect != Effect::Refused
            && calls.child_effects().is_repeatable()
            && time_left(earlier.unwrap_or_default()).is_some();
        match ending_of(effect, earlier.is_some() || calls.may_have_applied()) {
            Ending::Success => Action::Remove,
            Ending::Refusal => Action::SetAside(SetAsideReason::Refused),
            Ending::NotApplied => Action::Retry { after, in_doubt: false },
            _ if may_repeat => Action::Retry { after, in_doubt: true },
            _ => Action::SetAside(SetAsideReason::Unknown),
        }
    }
}
