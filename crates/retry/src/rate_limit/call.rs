//! One call's use of a rate limit.

use std::{mem, task::Waker, time::Duration};

use tower_steady_core::{Advice, Verdict, budget::PendingRetry};
use tower_steady_internal::Timestamp;

use super::{
    RateLimit, RateLimitKey,
    pacer::{Pacer, QueuePosition, Turn, WaitLimit},
};
use crate::adapter::Judgement;

/// One call's use of a rate limit. Dropping it takes the call out of the limit's queue.
#[derive(Debug)]
pub(crate) struct PacedCall {
    limit: RateLimit,
    place: QueuePosition,
    waiting_since: Option<Timestamp>,
    /// How long the next attempt has waited for the limit, and not for the service.
    waited: Duration,
}

impl PacedCall {
    /// Starts a call within the part of `limit` that belongs to its request's `key`.
    pub(crate) fn new(limit: &RateLimit, key: Option<RateLimitKey>) -> Self {
        let key = key.map_or(limit.key, |key| key.within(limit.key));
        let place = QueuePosition { key, ticket: None };
        Self { limit: limit.clone(), place, waiting_since: None, waited: Duration::ZERO }
    }

    /// Says when the next attempt may go, and queues it if that is later.
    pub(crate) fn ask(&mut self, limit: WaitLimit, now: Timestamp, waker: &Waker) -> Turn {
        let turn = self.limit.with_pacer(|pacer| pacer.ask(&mut self.place, limit, now, waker));
        self.waited += now - self.waiting_since.unwrap_or(now);
        self.waiting_since = matches!(turn, Turn::WaitUntil(_)).then_some(now);
        turn
    }

    /// Uses up the attempt's turn, and returns how long it waited. `None` if the turn has gone,
    /// to another call or to a pause.
    pub(crate) fn take(&mut self, now: Timestamp) -> Option<Duration> {
        let has_turn = self.limit.with_pacer(|pacer| pacer.take(&mut self.place, now));
        has_turn.then(|| mem::take(&mut self.waited))
    }

    /// Takes an attempt that is no longer wanted out of the queue.
    pub(crate) fn leave(&mut self) {
        (self.waiting_since, self.waited) = (None, Duration::ZERO);
        if self.place.ticket.is_some() {
            self.limit.with_pacer(|pacer| pacer.leave(&mut self.place));
        }
    }

    /// Tells the limit how long an attempt took, and of any pause that its reply asked for.
    pub(crate) fn attempt_ended(
        &self,
        sent_at: Timestamp,
        judgement: &Judgement,
        is_timeout: bool,
    ) {
        let (now, Verdict { advice, hint, .. }) = (Timestamp::now(), judgement.verdict);
        let is_throttled = advice == Advice::Throttled && !is_timeout;
        // If a reply has both `Retry-After` and a quota's reset, `Retry-After` is used, since it is
        // more exact.
        let pause = hint.filter(|wait| is_throttled && !wait.is_zero()).or(judgement.quota_reset);
        self.limit.with_pacer(|pacer| {
            if let Some(wait) = pause {
                pacer.pause(self.place.key, now, wait);
            }
            if let Some(replies) = pacer.replies(self.place.key) {
                replies.add(now - sent_at, is_throttled);
            }
        });
    }

    /// Whether `retry` is refused because its rate-limit key, such as its tenant, is often
    /// throttled. The budget is not told of one key's 429s, so it would keep granting their retries
    /// from the allowance that all keys share.
    pub(crate) fn sheds(&self, retry: &PendingRetry) -> bool {
        let key = self.place.key;
        let is_overloaded =
            |pacer: &mut Pacer| pacer.replies(key).is_some_and(|it| it.is_overloaded());
        let adds_load = !retry.invited && !retry.never_sent;
        adds_load && key != RateLimitKey::default() && self.limit.with_pacer(is_overloaded)
    }

    /// Whether a failure is about one key's part of the limit. That says nothing of the dependency's
    /// health, and must not hold back the other keys' calls.
    pub(crate) fn is_one_keys_quota(&self, judgement: &Judgement) -> bool {
        let is_throttled = judgement.verdict.advice == Advice::Throttled;
        (is_throttled || judgement.quota_reset.is_some())
            && self.place.key != RateLimitKey::default()
    }
}

impl Drop for PacedCall {
    fn drop(&mut self) {
        self.leave();
    }
}
