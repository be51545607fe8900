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
    /// The scope of the calls that it makes in turn. The first attempt has the call's own.
    pub(crate) scope: Option<CallScope>,
    pub(crate) timeout: AttemptTimeout,
    /// The limit that it has passed. Its next poll ends it, with whatever has arrived by then.
    pub(crate) expired: Option<TimedOut>,
    future: Pin<Box<F>>,
    was_polled: bool,
    /// Its response, while more of that is read for the verdict, and when the reading must stop.
    reading: Option<Box<(H, Timestamp)>>,
}

/// An attempt that is over.
pub(crate) struct EndedAttempt<H> {
    pub(crate) sent: SentAttempt,
    pub(crate) was_overdue: bool,
    pub(crate) result: Result<H, Error>,
    pub(crate) judgement: Judgement,
}

/// What happens to an attempt that is slow, before its call's own limits end it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum AttemptTimeout {
    None,
    /// It becomes [`Overdue`](Self::Overdue) at this moment.
    OverdueAt(Timestamp),
    /// It has asked for a retry, and is still waited for.
    Overdue,
    /// It ends at this moment, since its call has no other limit.
    GiveUpAt(Timestamp),
}

impl<F, H> OpenAttempt<F, H> {
    #[inline]
    pub(crate) fn new(
        sent: SentAttempt,
        scope: Option<CallScope>,
        timeout: AttemptTimeout,
        future: F,
    ) -> Self {
        let future = Box::pin(future);
        Self { sent, scope, timeout, expired: None, future, was_polled: false, reading: None }
    }

    pub(crate) fn is_overdue(&self) -> bool {
        self.timeout == AttemptTimeout::Overdue
    }

    /// When it next needs the timer.
    #[inline]
    pub(crate) fn wake_at(&self) -> Option<Timestamp> {
        let overdue_at = match self.timeout {
            AttemptTimeout::OverdueAt(at) => Some(at),
            _ => None,
        };
        Timestamp::sooner(overdue_at, self.give_up_at())
    }

    /// When to stop waiting for it, if that is before its call's own limits.
    #[inline]
    pub(crate) fn give_up_at(&self) -> Option<Timestamp> {
        let read_until = self.reading.as_ref().map(|reading| reading.1);
        match self.timeout {
            AttemptTimeout::GiveUpAt(at) => Timestamp::sooner(Some(at), read_until),
            _ => read_until,
        }
    }

    /// Drives the attempt to its result, and judges that.
    #[inline]
    pub(crate) fn poll<P, Req, Res, E: Into<BoxError>>(
        &mut self,
        adapter: &P,
        saved: &mut P::Saved,
        call: &mut Call,
        cx: &mut Context<'_>,
    ) -> Poll<(Result<H, Error>, Judgement)>
    where
        F: Future<Output = Result<Res, E>>,
        P: Judge<Req, Res, Held = H>,
    {
        let Call { scope, facts, silence, .. } = call;
        let _scope = self.scope.as_mut().unwrap_or(scope).enter();
        let _span = self.sent.span.enter();
        if self.reading.is_none() {
            let polled = self.future.as_mut().poll(cx);
            if !mem::replace(&mut self.was_polled, true) {
                adapter.sent(saved);
            }
            match polled.map_ok(|response| adapter.hold(saved, response)) {
                Poll::Ready(Ok((held, None))) => return Poll::Ready(judge(adapter, saved, held)),
                Poll::Ready(Ok((held, Some(read_time)))) => {
                    self.reading = Some(Box::new((held, Timestamp::now() + read_time)));
                }
                Poll::Ready(Err(error)) => {
                    let error = Error::new(error);
                    let judgement = judge_error(adapter, saved, &error);
                    return Poll::Ready((Err(error), judgement));
                }
                Poll::Pending => {}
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
            return Poll::Ready(judge(adapter, saved, reading.0));
        }
        let Some(limit) = self.expired else { return Poll::Pending };
        let mut verdict = Verdict::unknown().throttled();
        verdict.blameless = adapter.progress(saved).awaits_caller;
        Poll::Ready((Err(Error::new(limit)), verdict.into()))
    }
}

#[inline]
fn judge<P: Judge<Req, Res>, Req, Res>(
    adapter: &P,
    saved: &P::Saved,
    held: P::Held,
) -> (Result<P::Held, Error>, Judgement) {
    let judgement = adapter.classify(saved, Ok(&held));
    (Ok(held), judgement)
}

#[cold]
fn judge_error<P: Judge<Req, Res>, Req, Res>(
    adapter: &P,
    saved: &P::Saved,
    error: &Error,
) -> Judgement {
    // A layer further in knows of attempts that no classifier can see in its last error.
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
