//! A call's next attempt, on its way out: the budget must admit it, then the service be ready.

use std::{
    mem,
    task::{Context, Poll},
};

use tower_steady_core::{
    Stop,
    layer::{Admission, PendingRetry, Permit, Signal, Timestamp},
};

use crate::call::Call;

/// What follows the attempts that are in flight.
pub(crate) enum Next<S> {
    /// That depends on how they end.
    Undecided,
    /// A hedge, unless one of them ends first.
    Hedge { due: Timestamp },
    /// A retry or hedge, in its backoff or waiting for the budget.
    Admission { retry: PendingRetry, ask_again_at: Option<Timestamp> },
    /// An admitted one, waiting for its own clone of the service.
    Readiness { retry: PendingRetry, permit: Permit, service: S },
    /// Nothing, unless one of them fails.
    Stopped(Stop),
}

impl<S> Next<S> {
    pub(crate) fn retry(retry: PendingRetry) -> Self {
        Self::Admission { retry, ask_again_at: None }
    }

    /// When it next needs to be polled, if nothing wakes it.
    pub(crate) fn wake_at(&self) -> Option<Timestamp> {
        match *self {
            Self::Undecided | Self::Stopped(_) => None,
            Self::Hedge { due } => Some(due),
            Self::Admission { ask_again_at, .. } => ask_again_at,
            Self::Readiness { retry, .. } => Some(retry.not_after),
        }
    }

    /// Moves a retry or hedge along, and returns its permit and service once it can be sent.
    pub(crate) fn poll_sendable(
        &mut self,
        call: &Call,
        clone_service: impl FnOnce() -> S,
        poll_ready: impl FnOnce(&mut S, &mut Context<'_>) -> Poll<bool>,
        cx: &mut Context<'_>,
    ) -> Option<(PendingRetry, Permit, S)> {
        if let Self::Admission { retry, ask_again_at } = self {
            match call.budget().admit_retry(retry, cx.waker()) {
                Admission::Wait(until) => *ask_again_at = Some(until),
                Admission::Refused(stop) => *self = Self::Stopped(stop),
                Admission::Granted(permit) => {
                    *self = Self::Readiness { retry: *retry, permit, service: clone_service() };
                }
            }
        }
        let Self::Readiness { retry, service, .. } = self else { return None };
        let mut scope = call.scope_between_attempts();
        let entered = scope.enter();
        // A starved task can wake long after the moment that it asked for.
        let (ready, now) = (poll_ready(service, cx), Timestamp::now());
        drop(entered);
        let checked = match ready {
            Poll::Ready(true) => call.state.check_in_time(now),
            // The earlier attempt's result says more than the end of the service does.
            Poll::Ready(false) => Err(Stop::NotRetryable),
            Poll::Pending if now >= retry.not_after => Err(Stop::Deadline),
            Poll::Pending => return None,
        };
        if let Err(stop) = checked {
            self.replace(Self::Stopped(stop), call);
            return None;
        }
        match mem::replace(self, Self::Undecided) {
            Self::Readiness { retry, permit, service } => Some((retry, permit, service)),
            _ => None,
        }
    }

    /// Changes the plan, and gives back what the old one held of the budget.
    pub(crate) fn replace(&mut self, new: Self, call: &Call) {
        match mem::replace(self, new) {
            Self::Admission { mut retry, ask_again_at: Some(_) } => {
                call.budget().abandon_retry(&mut retry);
            }
            Self::Readiness { permit, .. } => {
                call.return_permit(permit, Signal::Neutral, Timestamp::now());
            }
            _ => {}
        }
    }
}
