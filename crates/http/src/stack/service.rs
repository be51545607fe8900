//! Making calls through a stack.

use std::{
    mem,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{Request, Response};
use pin_project_lite::pin_project;
use tower::{Layer, Service, ServiceExt, util::Ready};
use tower_steady_core::{
    BoxError, Error, Stop,
    internal::{CallKey, CallScope, CallSettings, Timing},
};
use tower_steady_deadline::{CallLimits, Expiry, internal::ReadinessWait};
use tower_steady_internal::Timestamp;
use tower_steady_retry::{CloneService, ResponseFuture, internal::start_call};

use super::{Stack, StackSettings};
use crate::{
    body::{Body, Buffered, Timed},
    client::{Http, SavedRequest},
};

impl StackSettings {
    #[inline]
    fn limits(&self, scope: CallScope) -> CallLimits {
        CallLimits::new(self.deadline, self.retry.adapter().rules.idle.unwrap_or_default(), scope)
    }

    /// Does to a request what the deadline, key and budget layers would, and starts its call. For a
    /// call through `Service`, the time spent in `wait` for readiness counts against the deadline.
    /// A call with no `wait` must be awaited at once.
    #[inline]
    fn start<S, R>(
        &self,
        transport: S,
        mut request: Box<SavedRequest>,
        scope: CallScope,
        wait: Option<&mut ReadinessWait>,
    ) -> CallFuture<S>
    where
        S: Service<Request<Body>, Response = Response<R>, Error: Into<BoxError>> + Clone,
        R: http_body::Body<Data = Bytes, Error: Into<BoxError>>,
    {
        let rules = &self.retry.adapter().rules;
        let mut limits = self.limits(scope);
        let key = request.set_limits_and_key(rules, &mut limits, self.key_source());

        let now = Timestamp::now();
        let timing = match wait {
            Some(wait) => limits.timing(now, wait.charge(&limits, now)),
            None => Timing { is_awaited: true, ..limits.timing(now, limits.deadline(now)) },
        };
        let expiry = limits.expiry(&timing).for_body();
        let settings = CallSettings {
            timing: Some(timing),
            key: key.map(|key| CallKey { key, window: self.dedupe_window, reader: None }),
            budget: Some((self.retry_budget.clone(), None)),
        };
        let mut info = request.start(rules);
        if self.is_for_host && self.retry.declared_rate_limit().is_some() {
            let host = request.host_key();
            info.rate_limit_key = Some(info.rate_limit_key.map_or(host, |key| key.within(host)));
        }
        let driver =
            start_call(self.retry.clone(), transport, (request, info), settings, limits.scope);
        SteadyFuture { driver, expiry }
    }
}

#[cfg(feature = "reqwest")]
impl Stack {
    /// Starts one call in `scope`, which must be awaited at once.
    #[inline]
    pub(crate) fn call<S, R>(
        &self,
        transport: S,
        request: Request<Body>,
        scope: CallScope,
    ) -> CallFuture<S>
    where
        S: Service<Request<Body>, Response = Response<R>, Error: Into<BoxError>> + Clone,
        R: http_body::Body<Data = Bytes, Error: Into<BoxError>>,
    {
        self.latest_settings().start(transport, SavedRequest::new(request), scope, None)
    }
}

impl<S: CloneService> Layer<S> for Stack {
    type Service = Steady<S>;

    fn layer(&self, transport: S) -> Steady<S> {
        Steady { transport, stack: self.clone(), wait: ReadinessWait::default() }
    }
}

/// The transport `S` inside a [`Stack`]: a `Service` for requests with any body. Clones are cheap,
/// and share one budget.
#[derive(Debug)]
pub struct Steady<S> {
    transport: S,
    stack: Stack,
    wait: ReadinessWait,
}

impl<S> Steady<S> {
    /// Makes one call on a clone of the transport, which suits a client in shared state.
    ///
    /// The call keeps the [`Context`](tower_steady_core::Context) that it is made in, even if it
    /// is spawned, unless it is first polled in the scope of another.
    #[track_caller]
    pub fn send<B, R>(
        &self,
        request: Request<B>,
    ) -> impl Future<Output = Result<Response<ResponseBody<R>>, Error>> + Send + use<S, B, R>
    where
        S: Service<Request<Body>, Response = Response<R>, Error: Into<BoxError>> + Clone + Send,
        S::Future: Send,
        B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
        R: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send,
    {
        let (settings, mut scope) = (self.stack.latest_settings(), CallScope::of_caller());
        let (transport, request) =
            (self.transport.clone(), SavedRequest::new(request.map(Body::new)));
        async move {
            scope.prefer_ambient();
            settings.start(transport, request, scope, None).await
        }
    }

    /// As [`ServiceExt::ready`], which could not tell what body the request will have.
    pub fn ready(&mut self) -> Ready<'_, Self, Request<Body>>
    where
        Self: Service<Request<Body>>,
    {
        ServiceExt::ready(self)
    }
}

impl<S, B, R> Service<Request<B>> for Steady<S>
where
    S: Service<Request<Body>, Response = Response<R>, Error: Into<BoxError>> + Clone,
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    R: http_body::Body<Data = Bytes, Error: Into<BoxError>>,
{
    type Response = Response<ResponseBody<R>>;
    type Error = Error;
    type Future = CallFuture<S>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let inner = self.transport.poll_ready(cx);
        let name = || self.stack.settings.retry_budget.name();
        let inner = inner
            .map_err(|it| Error::not_sent(it, Stop::NotRetryable).with_origin(name(), None))?;
        let limits = || self.stack.latest_settings().limits(CallScope::current());
        self.wait.poll(inner, limits, cx).map(Ok)
    }

    #[inline]
    #[track_caller]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        // The call gets the instance that was made ready, and its clone stays.
        let clone = self.transport.clone();
        let (ready, request) =
            (mem::replace(&mut self.transport, clone), SavedRequest::new(request.map(Body::new)));
        self.stack.latest_settings().start(
            ready,
            request,
            CallScope::of_caller(),
            Some(&mut self.wait),
        )
    }
}

impl<S: Clone> Clone for Steady<S> {
    fn clone(&self) -> Self {
        self.stack.layer(self.transport.clone())
    }
}

pin_project! {
    /// The future of a [`Steady`] service. Dropping it cancels the call.
    #[derive(Debug)]
    pub struct SteadyFuture<F> {
        #[pin]
        driver: F,
        // For the response's body.
        expiry: Option<Expiry>,
    }
}

type CallFuture<S> = SteadyFuture<ResponseFuture<S, Http, Request<Body>>>;

impl<F: Future<Output = Result<Response<B>, Error>>, B: http_body::Body> Future
    for SteadyFuture<F>
{
    type Output = Result<Response<Timed<B>>, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let timed = |body| Timed::new(body, this.expiry.take());
        this.driver.poll(cx).map_ok(|response| response.map(timed))
    }
}

/// A response's body as a [`Steady`] service gives it, where the transport's is `B`.
pub type ResponseBody<B> = Timed<Buffered<B>>;
