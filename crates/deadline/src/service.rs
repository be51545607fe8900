use std::{
    marker::PhantomData,
    task::{Context, Poll},
    time::Duration,
};

use tower_layer::Layer;
use tower_service::Service;
use tower_steady_core::{
    BoxError, Error, Stop,
    internal::{CallScope, CallSettings, Timing},
};
use tower_steady_internal::Timestamp;

use crate::{
    cover::{LimitResponse, Plain, ReadLimits},
    future::{ResponseFuture, Role},
    limits::{CallLimits, IdleLimit},
    readiness::ReadinessWait,
};

/// Gives each call a deadline: its own limit, or a sooner one from the
/// [`Context`](tower_steady_core::Context) in scope.
///
/// The default has no limit of its own. With none from anywhere, a call gets 30 seconds, which
/// start again whenever a body moves.
#[derive(Clone, Debug)]
pub struct DeadlineLayer<C = Plain> {
    limit: Option<Duration>,
    idle: IdleLimit,
    cover: C,
}

impl DeadlineLayer {
    /// Gives each call `limit` in all.
    pub fn new(limit: Duration) -> Self {
        Self { limit: Some(limit), ..Self::default() }
    }

    /// Allows each call `limit` of silence, with or without a deadline.
    #[must_use]
    pub fn idle_timeout(self, limit: Duration) -> Self {
        Self { idle: IdleLimit::Always(limit), ..self }
    }

    /// Lets `cover` read each request's own limits and extend the deadline to response bodies.
    pub fn covering<C>(self, cover: C) -> DeadlineLayer<C> {
        DeadlineLayer { limit: self.limit, idle: self.idle, cover }
    }
}

impl<C> DeadlineLayer<C> {
    #[inline]
    fn limits(&self) -> CallLimits {
        CallLimits::new(self.limit, self.idle, CallScope::current())
    }
}

impl Default for DeadlineLayer {
    fn default() -> Self {
        Self { limit: None, idle: IdleLimit::default(), cover: Plain }
    }
}

impl<S, C: Clone> Layer<S> for DeadlineLayer<C> {
    type Service = DeadlineService<S, C>;

    fn layer(&self, inner: S) -> Self::Service {
        DeadlineService { inner, layer: self.clone(), wait: ReadinessWait::default() }
    }
}

/// The service that a [`DeadlineLayer`] makes.
///
/// Time spent waiting in `poll_ready` is charged to the next call. If the wait uses up the
/// deadline, the service reports ready and that call fails as not sent.
#[derive(Debug)]
pub struct DeadlineService<S, C = Plain> {
    inner: S,
    layer: DeadlineLayer<C>,
    wait: ReadinessWait,
}

impl<S, C> DeadlineService<S, C> {
    /// The inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }
}

impl<S, C, Req> Service<Req> for DeadlineService<S, C>
where
    C: ReadLimits<Req> + LimitResponse<S::Response>,
    S: Service<<C as ReadLimits<Req>>::Request, Error: Into<BoxError>>,
{
    type Response = C::Response;
    type Error = Error;
    type Future = ResponseFuture<S::Future, C>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let inner = self.inner.poll_ready(cx);
        let inner = inner.map_err(|error| Error::not_sent(error, Stop::NotRetryable))?;
        self.wait.poll(inner, || self.layer.limits(), cx).map(Ok)
    }

    #[inline]
    fn call(&mut self, request: Req) -> Self::Future {
        let (now, mut limits) = (Timestamp::now(), self.layer.limits());
        let request = self.layer.cover.prepare(request, &mut limits);
        let timing = limits.timing(now, self.wait.charge(&limits, now));
        let expiry = Some(limits.expiry(&timing));
        let mut scope = limits.scope;
        scope.add_deadline(Some(timing.deadline));
        if now >= timing.deadline.at {
            let report = Timing::unsent_report(Some(&timing), Stop::Deadline);
            scope.record_refused_call(&report);
            let error = Error::new(timing.deadline.timed_out()).with_report(report);
            let role = Role::Refused(Some(error));
            return ResponseFuture { inner: None, role, expiry, scope, cover: PhantomData };
        }
        let entered = scope.enter();
        let (inner, untaken) =
            CallSettings::provide(|it| &mut it.timing, Some(timing), || self.inner.call(request));
        drop(entered);
        let role =
            if untaken.is_some() { Role::Enforces { polled: false } } else { Role::Backstop };
        ResponseFuture { inner: Some(inner), role, expiry, scope, cover: PhantomData }
    }
}

impl<S: Clone, C: Clone> Clone for DeadlineService<S, C> {
    fn clone(&self) -> Self {
        self.layer.layer(self.inner.clone())
    }
}
