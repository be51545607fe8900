//! Making calls through a stack.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{Request, Response};
use pin_project_lite::pin_project;
use tower::{Layer, Service, ServiceExt, util::Ready};
use tower_steady_core::{
    BoxError, Error, Stop,
    layer::{
        AttachedKey, BudgetHandle, CallScope, CallSettings, PerThread, Pooled, Timer, Timestamp,
        Timing,
    },
};
use tower_steady_deadline::{Expiry, ReadinessWait, Terms};
use tower_steady_retry::{CloneService, ResponseFuture, RetryClient};

use super::{Limits, Stack, reload::ReloadedClients};
use crate::{
    body::{Body, Buffered, Timed},
    client::{Http, Rules, SavedRequest},
};

impl Stack {
    /// The latest version of its settings, if a reload has replaced those that it holds.
    #[inline]
    fn newer_version(&self) -> Option<u64> {
        self.0.source.as_ref()?.newer_version()
    }

    #[inline]
    fn starter<S>(&self, client: RetryClient<S, Http>) -> Starter<S> {
        Starter { client, budget: self.0.budget_handles.handle(), limits: self.0.limits }
    }

    /// Makes one call in `scope`, through a transport that is always ready. Await it at once.
    #[cfg(feature = "reqwest")]
    #[inline]
    pub(crate) fn call_ready<S, R>(
        &self,
        mut transport: S,
        request: Request<Body>,
        scope: CallScope,
    ) -> CallFuture<S>
    where
        S: Service<Request<Body>, Response = Response<R>, Error: Into<BoxError>> + Clone,
        R: http_body::Body<Data = Bytes, Error: Into<BoxError>>,
    {
        let reloaded = self.newer_version().map(|_| self.current());
        let stack = reloaded.as_ref().unwrap_or(self);
        let starter = stack.starter(stack.0.retry.client(transport.clone()));
        let saved = SavedRequest::new(request, starter.rules());
        starter.start_now(&mut transport, saved, scope)
    }
}

/// What one call takes from its stack.
struct Starter<S> {
    client: RetryClient<S, Http>,
    budget: BudgetHandle,
    limits: Limits,
}

impl<S> Starter<S> {
    #[inline]
    fn rules(&self) -> &Rules {
        &self.client.adapter().rules
    }

    #[inline]
    fn terms(&self, scope: CallScope) -> Terms {
        Terms::new(self.limits.deadline, self.rules().idle.unwrap_or_default(), scope)
    }
}

impl<S, R> Starter<S>
where
    S: Service<Request<Body>, Response = Response<R>, Error: Into<BoxError>> + Clone,
    R: http_body::Body<Data = Bytes, Error: Into<BoxError>>,
{
    /// Finds the call's limits, and gives it its key.
    #[inline]
    fn prepare(&self, saved: &mut SavedRequest, scope: CallScope) -> Terms {
        let mut terms = self.terms(scope);
        saved.set_terms_and_key(self.rules(), &mut terms, self.limits.keys);
        terms
    }

    #[inline]
    fn start(
        self,
        ready: &mut S,
        mut saved: Pooled<SavedRequest>,
        terms: Terms,
        timing: Timing,
        is_awaited: bool,
    ) -> CallFuture<S> {
        let (safety, expiry) = (saved.keep_body(self.rules()), terms.expiry(&timing).for_body());
        let key = saved
            .honoured_key
            .take()
            .map(|key| AttachedKey::new::<()>(key, self.limits.dedupe_window, None));
        let budget = Some((self.budget, None));
        let settings = &mut CallSettings { timing: Some(timing), key, budget, is_awaited };
        SteadyFuture {
            driver: self.client.start(ready, (saved, safety), settings, terms.scope),
            expiry,
        }
    }

    /// Starts a call that is awaited at once.
    #[inline]
    fn start_now(
        self,
        ready: &mut S,
        mut saved: Pooled<SavedRequest>,
        scope: CallScope,
    ) -> CallFuture<S> {
        let (terms, now) = (self.prepare(&mut saved, scope), Timestamp::now());
        let timing = terms.timing(now, terms.deadline(now));
        self.start(ready, saved, terms, timing, true)
    }

    /// Starts the call once `transport`, whose first answer was `polled`, is ready or the deadline
    /// has passed.
    async fn start_when_ready(
        self,
        transport: &mut S,
        polled: Poll<Result<(), Error>>,
        mut saved: Pooled<SavedRequest>,
        scope: CallScope,
    ) -> Result<CallFuture<S>, Error> {
        let terms = self.prepare(&mut saved, scope);
        let (deadline, mut timer) = (terms.deadline(Timestamp::now()), Timer::default());
        let wait = poll_fn(|cx| match transport.poll_ready(cx).map_err(Error::new) {
            Poll::Pending => timer.poll_until(deadline.at, cx).map(|()| Ok(deadline.at)),
            Poll::Ready(result) => Poll::Ready(result.map(|()| Timestamp::default())),
        });
        let waited = match polled {
            Poll::Ready(Err(error)) => Err(error),
            _ => wait.await,
        };
        let now = Timestamp::now().max(waited.as_ref().copied().unwrap_or_default());
        let timing = terms.timing(now, deadline);
        if let Err(error) = waited {
            let report = Timing::unsent_report(Some(&timing), Stop::NotRetryable);
            return Err(error.with_report(report).with_origin(self.budget.name(), None));
        }
        Ok(self.start(transport, saved, terms, timing, true))
    }
}

impl<S: CloneService> Layer<S> for Stack {
    type Service = Steady<S>;

    fn layer(&self, transport: S) -> Steady<S> {
        let (clients, reloaded) = (PerThread::default(), ReloadedClients::new());
        let shared = Arc::new(Shared { stack: self.clone(), clients, reloaded });
        Steady { transport, shared, wait: ReadinessWait::default() }
    }
}

/// The transport `S` inside a [`Stack`]: a `Service` for requests with any body. Clones are cheap,
/// and share one budget.
#[derive(Debug)]
pub struct Steady<S> {
    transport: S,
    shared: Arc<Shared<S>>,
    wait: ReadinessWait,
}

#[derive(Debug)]
struct Shared<S> {
    stack: Stack,
    clients: PerThread<RetryClient<S, Http>>,
    reloaded: ReloadedClients<S>,
}

impl<S: Clone> Shared<S> {
    #[inline]
    fn starter(&self, transport: &S) -> Starter<S> {
        let Self { stack, clients, reloaded } = self;
        if let Some(version) = stack.newer_version() {
            let (stack, client) = &*reloaded.get(stack, version, transport);
            return stack.starter(client.clone());
        }
        stack.starter(clients.get_or_init(|| stack.0.retry.client(transport.clone())).clone())
    }
}

impl<S> Steady<S> {
    /// Makes one call on a clone of the transport, which suits a client in shared state.
    ///
    /// The call keeps the [`Context`](tower_steady_core::Context) that it is made in, even if it
    /// is spawned, unless it is first polled in the scope of another.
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
        let (starter, scope) = (self.shared.starter(&self.transport), CallScope::current());
        let (saved, mut transport) =
            (SavedRequest::new(request, starter.rules()), self.transport.clone());
        async move {
            let ready = &mut transport;
            let polled = poll_fn(|cx| Poll::Ready(ready.poll_ready(cx).map_err(Error::new))).await;
            let scope = scope.or_ambient();
            let call = match polled {
                Poll::Ready(Ok(())) => starter.start_now(ready, saved, scope),
                // Boxed, so that a call that does not wait carries no room for it.
                _ => Box::pin(starter.start_when_ready(ready, polled, saved, scope)).await?,
            };
            call.await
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
        let name = || self.shared.stack.0.budget_handles.get().name();
        let inner = inner
            .map_err(|it| Error::not_sent(it, Stop::NotRetryable).with_origin(name(), None))?;
        let terms = || self.shared.starter(&self.transport).terms(CallScope::current());
        self.wait.poll(inner, terms, cx).map(Ok)
    }

    #[inline]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let starter = self.shared.starter(&self.transport);
        let mut saved = SavedRequest::new(request, starter.rules());
        let (terms, now) = (starter.prepare(&mut saved, CallScope::current()), Timestamp::now());
        let timing = terms.timing(now, self.wait.charge(&terms, now));
        starter.start(&mut self.transport, saved, terms, timing, false)
    }
}

impl<S: Clone> Clone for Steady<S> {
    fn clone(&self) -> Self {
        let (transport, shared) = (self.transport.clone(), self.shared.clone());
        Self { transport, shared, wait: ReadinessWait::default() }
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
