//! One attempt, from its sending until enough of its response is in hand to judge it.

use std::{
    iter, mem,
    ops::ControlFlow,
    pin::Pin,
    task::{Context, Poll},
};

use tower::load_shed::error::Overloaded;
use tower_steady_core::{BoxError, ChildEffects, Error, TimedOut, Verdict, internal::CallScope};
use tower_steady_internal::Timestamp;

use crate::{
    adapter::{Judge, Judgement},
    call::{Call, SentAttempt},
};

/// An attempt in flight. `F` is the service's future, and `H` a response that the adapter holds.
pub(crate) struct OpenAttempt<F, H> {
    pub(crate) sent: SentAttempt,
    /// The scope for any calls that the inner service makes through other stacks. The first attempt
    /// uses the call's own scope.
    pub(crate) scope: Option<Box<CallScope>>,
    pub(crate) timeout: AttemptTimeout,
    /// The time limit that the attempt has passed. Its next poll ends it, with whatever has arrived
    /// by then.
    pub(crate) expired: Option<TimedOut>,
    future: Pin<Box<F>>,
    was_polled: bool,
    /// The attempt's response while more of it is read for the verdict, and when the reading must
    /// stop.
    reading: Option<Box<(H, Timestamp)>>,
}

/// An attempt that is over.
pub(crate) struct EndedAttempt {
    pub(crate) sent: SentAttempt,
    pub(crate) was_overdue: bool,
    pub(crate) judgement: Judgement,
}

/// What happens to an attempt that is slow, before its call's own limits end it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum AttemptTimeout {
    None,
    /// The attempt becomes [`Overdue`](Self::Overdue) at this moment.
    OverdueAt(Timestamp),
    /// The attempt has outlasted its timeout and asked for a retry. The call still waits for it.
    Overdue,
    /// The attempt ends at this moment, since its call has no other limit.
    GiveUpAt(Timestamp),
}

impl<F, H> OpenAttempt<F, H> {
    #[inline]
    pub(crate) fn new(
        sent: SentAttempt,
        scope: Option<Box<CallScope>>,
        timeout: AttemptTimeout,
        future: F,
    ) -> Self {
        let future = Box::pin(future);
        Self { sent, scope, timeout, expired: None, future, was_polled: false, reading: None }
    }

    pub(crate) fn is_overdue(&self) -> bool {
        self.timeout == AttemptTimeout::Overdue
    }

    /// When the attempt next needs the timer.
    #[inline]
    pub(crate) fn wake_at(&self) -> Option<Timestamp> {
        let overdue_at = match self.timeout {
            AttemptTimeout::OverdueAt(at) => Some(at),
            _ => None,
        };
        Timestamp::sooner(overdue_at, self.give_up_at())
    }

    /// When to stop waiting for the attempt, if that is before its call's own limits.
    #[inline]
    pub(crate) fn give_up_at(&self) -> Option<Timestamp> {
        let read_until = self.reading.as_ref().map(|reading| reading.1);
        match self.timeout {
            AttemptTimeout::GiveUpAt(at) => Timestamp::sooner(Some(at), read_until),
            _ => read_until,
        }
    }

    /// Drives the attempt until it has a result that can be judged.
    #[inline]
    pub(crate) fn poll<P, Req, Res, E: Into<BoxError>>(
        &mut self,
        adapter: &P,
        saved: &mut P::Saved,
        call: &mut Call,
        cx: &mut Context<'_>,
    ) -> Poll<Result<H, Error>>
    where
        F: Future<Output = Result<Res, E>>,
        P: Judge<Req, Res, Held = H>,
    {
        let Call { scope, facts, silence, .. } = call;
        let _scope = self.scope.as_deref_mut().unwrap_or(scope).enter();
        let _span = self.sent.span.enter();
        if self.reading.is_none() {
            let polled = self.future.as_mut().poll(cx);
            if !mem::replace(&mut self.was_polled, true) {
                adapter.sent(saved);
            }
            if let Poll::Ready(result) = polled {
                // An error that came in time is judged for what it is, and not as a timeout.
                let response = result.map_err(Error::new).inspect_err(|_| self.expired = None)?;
                let (held, read_time) = adapter.hold(saved, response);
                let Some(read_time) = read_time else { return Poll::Ready(Ok(held)) };
                self.reading = Some(Box::new((held, Timestamp::now() + read_time)));
            }
        }
        let is_read = |reading: &mut Box<(H, _)>| loop {
            match adapter.poll_read(&mut reading.0, cx) {
                Poll::Ready(ControlFlow::Continue(())) => {
                    let limits = silence.iter_mut().chain(&mut facts.deadline);
                    limits.filter(|it| it.is_idle()).for_each(|it| it.restart(Timestamp::now()));
                }
                Poll::Ready(ControlFlow::Break(())) => break true,
                Poll::Pending => break self.expired.is_some(),
            }
        };
        if let Some(reading) = self.reading.take_if(is_read) {
            return Poll::Ready(Ok(reading.0));
        }
        self.expired.map_or(Poll::Pending, |limit| Poll::Ready(Err(Error::new(limit))))
    }

    /// Judges the `result` that [`poll`](Self::poll) gave.
    #[inline]
    pub(crate) fn end<P: Judge<Req, Res, Held = H>, Req, Res>(
        self,
        adapter: &P,
        saved: &P::Saved,
        result: &Result<H, Error>,
    ) -> EndedAttempt {
        let (was_overdue, mut sent) = (self.is_overdue(), self.sent);
        let judgement = match result {
            Ok(held) => adapter.classify(saved, Ok(held)),
            Err(_) if self.expired.is_some() => {
                let mut verdict = Verdict::unknown().throttled();
                verdict.blameless = adapter.progress(saved).awaits_caller;
                verdict.into()
            }
            Err(error) => judge_error(adapter, saved, error),
        };
        let describe = |span: &_| result.as_ref().is_ok_and(|held| adapter.describe(held, span));
        sent.span.close_attempt(judgement.verdict, describe);
        EndedAttempt { sent, was_overdue, judgement }
    }
}

#[cold]
fn judge_error<P: Judge<Req, Res>, Req, Res>(
    adapter: &P,
    saved: &P::Saved,
    error: &Error,
) -> Judgement {
    // If the error comes from a retry layer further in, its report covers earlier attempts too. A
    // classifier sees only the last attempt's error, so the report overrules it.
    let wrapped = error.causes().filter_map(|cause| cause.downcast_ref::<Error>());
    let inner = iter::once(error).chain(wrapped).find(|error| error.has_report());
    if inner.is_none() && error.find::<Overloaded>().is_some() {
        return Verdict::not_sent().blameless().into();
    }
    let mut judgement = adapter.classify(saved, Err(error));
    if let Some(inner) = inner {
        let effects = ChildEffects::default().including(&inner.report());
        judgement.verdict = effects.merge(judgement.verdict);
    }
    judgement
}
