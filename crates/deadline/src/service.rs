use std::{
    marker::PhantomData,
    task::{Context, Poll, ready},
    time::Duration,
};

use tower_layer::Layer;
use tower_service::Service;
use tower_steady_core::{
    BoxError, Error, Stop,
    layer::{Deadline, Loan, Moment, Pooled, Timer, handoff::Watch},
};

use crate::{
    Cover, CoverResponse, Expiry, Plain, ResponseFuture, Terms,
    expiry::{COARSE_STEP, Clock},
};

/// Gives each call a deadline: its own limit, or a sooner one from the
/// [`Context`](tower_steady_core::Context) in scope.
///
/// The default has no limit of its own. With none from anywhere, a call gets 30 seconds, which
/// start again whenever a body moves.
#[derive(Clone, Debug)]
pub struct DeadlineLayer<C = Plain> {
    limit: Option<Duration>,
    cover: C,
}

impl DeadlineLayer {
    /// Gives each call `limit` in all.
    pub fn new(limit: Duration) -> Self {
        Self { limit: Some(limit), ..Self::default() }
    }

    /// Lets `cover` read each request's own limits and extend the deadline to response bodies.
    pub fn covering<C>(self, cover: C) -> DeadlineLayer<C> {
        DeadlineLayer { limit: self.limit, cover }
    }
}

impl Default for DeadlineLayer {
    fn default() -> Self {
        Self { limit: None, cover: Plain }
    }
}

impl<S, C: Clone> Layer<S> for DeadlineLayer<C> {
    type Service = DeadlineService<S, C>;

    fn layer(&self, inner: S) -> Self::Service {
        DeadlineService { inner, layer: self.clone(), wait: None }
    }
}

/// The service that a [`DeadlineLayer`] makes.
///
/// Time spent waiting in `poll_ready` is charged to the next call. If the wait uses up the
/// deadline, the service reports ready and that call fails as not sent, since an error from
/// `poll_ready` would mean that the service is dead.
#[derive(Debug)]
pub struct DeadlineService<S, C = Plain> {
    inner: S,
    layer: DeadlineLayer<C>,
    wait: Option<Box<Wait>>,
}

#[derive(Debug)]
enum Wait {
    Running { since: Moment, deadline: Deadline, timer: Timer, wake: Moment },
    Over(Duration),
    Expired(Deadline),
}

impl Wait {
    /// The deadline of the call that this wait is charged to.
    #[cold]
    fn deadline(&self, terms: &Terms, now: Moment) -> Deadline {
        match *self {
            Self::Over(waited) => terms.deadline(now - waited),
            Self::Expired(deadline) => Deadline::total(now - deadline.limit(), deadline.limit()),
            Self::Running { .. } => terms.deadline(now),
        }
    }
}

/// A waiting caller is woken at each [`tick`] and at its deadline. One who comes a tick late, or
/// this long after the deadline, is a new caller, who does not pay for a wait that another gave up.
const ABANDONED_AFTER: Duration = Duration::from_millis(100);

fn tick(deadline: Deadline) -> Duration {
    (deadline.limit() / 10).max(ABANDONED_AFTER)
}

impl<S, C> DeadlineService<S, C> {
    /// The inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    #[cold]
    fn poll_wait(&mut self, inner_ready: bool, cx: &mut Context<'_>) -> Poll<()> {
        let now = Moment::now();
        self.wait.take_if(|wait| match **wait {
            Wait::Running { deadline, wake, .. } => {
                now > (wake + tick(deadline)).min(deadline.at + ABANDONED_AFTER)
            }
            Wait::Expired(deadline) => now > deadline.at + ABANDONED_AFTER,
            Wait::Over(_) => !inner_ready,
        });
        if inner_ready {
            if let Some(wait) = self.wait.as_deref_mut()
                && let Wait::Running { since, .. } = *wait
            {
                *wait = Wait::Over(now - since);
            }
            return Poll::Ready(());
        }
        let wait = self.wait.get_or_insert_with(|| {
            let deadline = Terms::new(self.layer.limit).deadline(now);
            Box::new(Wait::Running { since: now, deadline, timer: Timer::default(), wake: now })
        });
        if let Wait::Running { deadline, timer, wake, .. } = &mut **wait {
            *wake = (now + tick(*deadline)).min(deadline.at);
            ready!(timer.poll_until(*wake, cx));
            **wait = Wait::Expired(*deadline);
        }
        Poll::Ready(())
    }
}

impl<S, C, Req> Service<Req> for DeadlineService<S, C>
where
    C: Cover<Req> + CoverResponse<S::Response>,
    S: Service<<C as Cover<Req>>::Request, Error: Into<BoxError>>,
{
    type Response = C::Response;
    type Error = Error;
    type Future = ResponseFuture<S::Future, C>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let ready = self
            .inner
            .poll_ready(cx)
            .map_err(|error| Error::not_sent(error, Stop::NotRetryable))?;
        if ready.is_ready() && self.wait.is_none() {
            return Poll::Ready(Ok(()));
        }
        self.poll_wait(ready.is_ready(), cx).map(Ok)
    }

    #[inline(always)]
    fn call(&mut self, request: Req) -> Self::Future {
        let now = Moment::now();
        let mut terms = Terms::new(self.layer.limit);
        let request = self.layer.cover.prepare(request, &mut terms);
        let deadline = match self.wait.take() {
            Some(wait) => wait.deadline(&terms, now),
            None => terms.deadline(now),
        };
        let mut clock = Pooled::<Clock>::default();
        (clock.deadline, clock.upload, clock.head_only) = (deadline, terms.upload, terms.head_only);
        if now + COARSE_STEP >= deadline.at {
            clock.tick = None;
        }
        if now >= deadline.at {
            return ResponseFuture { inner: None, expiry: Some(Expiry(clock)), cover: PhantomData };
        }
        let (scope, offer) = (Loan::new(Some(deadline)), Loan::new(Some(Watch { now })));
        let inner = Some(self.inner.call(request));
        clock.has_last_word = offer.end().is_none();
        scope.end();
        ResponseFuture { inner, expiry: Some(Expiry(clock)), cover: PhantomData }
    }
}

impl<S: Clone, C: Clone> Clone for DeadlineService<S, C> {
    fn clone(&self) -> Self {
        self.layer.layer(self.inner.clone())
    }
}
