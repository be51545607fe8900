//! One dependency's deadline, keys, budget and retries, as one layer.

mod reload;

use std::{
    borrow::Cow,
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response};
use pin_project_lite::pin_project;
use tower::{Layer, Service, ServiceExt, util::Ready};
use tower_steady_budget::Budget;
use tower_steady_core::{
    BoxError, Error, Stop,
    layer::{
        AttachedKey, CallScope, CallSettings, Deadline, PerThread, Pooled, RetryBudget, ShardedArc,
        Timer, Timestamp, Timing,
    },
};
use tower_steady_deadline::{Expiry, ReadinessWait, Terms};
use tower_steady_endpoints::Endpoints;
use tower_steady_retry::{CloneService, ResponseFuture, RetryClient, RetryLayer};

pub use self::reload::Reloadable;
use self::reload::{ReloadedClients, Source};
use crate::{
    body::{Body, Buffered, Timed},
    client::{Http, KeySource, SavedRequest},
};

/// One dependency's four layers, as one. A `Policy` builds it. Its clones, and all the services
/// that it makes, share one budget.
///
/// It takes requests with any body, and gives the transport a [`Body`]. Put signing and
/// authentication between it and the transport, so that they run for each attempt, and anything
/// that follows redirects outside it.
#[derive(Clone, Debug)]
pub struct Stack(Arc<StackSettings>);

#[derive(Clone, Debug)]
struct StackSettings {
    retry: RetryLayer<Http>,
    budget: Budget,
    budget_handles: ShardedArc<dyn RetryBudget>,
    deadline: Option<Duration>,
    dedupe_window: Option<Duration>,
    keys: KeySource,
    /// Set if it follows reloads.
    source: Option<Source>,
}

impl Stack {
    /// Puts a deadline, keys and a budget around `retry`. Writes are given keys only if there is a
    /// `dedupe_window`.
    pub fn new(
        retry: RetryLayer<Http>,
        budget: Budget,
        deadline: Option<Duration>,
        dedupe_window: Option<Duration>,
    ) -> Self {
        let keys = if dedupe_window.is_some() { KeySource::Path } else { KeySource::Caller };
        let budget_handles = ShardedArc::new(budget.clone().into());
        Self(Arc::new(StackSettings {
            retry,
            budget,
            budget_handles,
            deadline,
            dedupe_window,
            keys,
            source: None,
        }))
    }

    /// The dependency's budget, with its health and its dial.
    pub fn budget(&self) -> &Budget {
        &self.0.budget
    }

    /// The dependency's replicas, if it was given any.
    pub fn endpoints(&self) -> Option<&Endpoints> {
        self.0.retry.get_endpoints()
    }

    /// The same stack for one of the many hosts that a dependency stands for, with its own
    /// `budget`. The host goes into its child keys.
    #[must_use]
    pub fn for_host(&self, budget: Budget) -> Self {
        let keys =
            if self.0.dedupe_window.is_some() { KeySource::HostAndPath } else { self.0.keys };
        let budget_handles = ShardedArc::new(budget.clone().into());
        let mut settings = StackSettings { budget, budget_handles, keys, ..(*self.0).clone() };
        settings.source.iter_mut().for_each(|source| source.is_for_host = true);
        Self(Arc::new(settings))
    }

    /// The latest version of its settings, if a reload has replaced those that it holds.
    #[inline]
    fn newer_version(&self) -> Option<u64> {
        self.0.source.as_ref()?.newer_version()
    }

    fn client<S: Clone>(&self, transport: &S) -> Client<S> {
        Arc::new((self.clone(), self.0.retry.client(transport.clone())))
    }

    /// Makes one call in `scope`, through a transport that is always ready. Await it at once.
    #[cfg(feature = "reqwest")]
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
        let (call, now) = (stack.prepare(stack.save(request), scope), Timestamp::now());
        let timing = call.terms.timing(now, call.terms.deadline(now));
        stack.start(&stack.0.retry.client(transport.clone()), &mut transport, call, timing, true)
    }

    #[inline]
    fn terms(&self, scope: CallScope) -> Terms {
        Terms::new(self.0.deadline, self.0.retry.adapter().rules.idle.unwrap_or_default(), scope)
    }

    /// Names the dependency in the error of a call that never began.
    #[cold]
    fn named(&self, error: Error) -> Error {
        error.with_origin(self.0.budget_handles.get().name(), None)
    }

    /// Reads the request once, and saves it for later attempts.
    #[inline]
    fn save<B>(&self, request: Request<B>) -> Pooled<SavedRequest>
    where
        B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        SavedRequest::new(request, &self.0.retry.adapter().rules)
    }

    /// Finds the call's limits, and gives it its key.
    #[inline]
    fn prepare(&self, mut saved: Pooled<SavedRequest>, scope: CallScope) -> PreparedCall {
        let (rules, mut terms) = (&self.0.retry.adapter().rules, self.terms(scope));
        let key = saved.set_terms_and_key(rules, &mut terms, self.0.keys);
        let key = key.map(|key| AttachedKey::new::<()>(key, self.0.dedupe_window, None));
        PreparedCall { saved, terms, key }
    }

    #[inline]
    fn start<S, R>(
        &self,
        client: &RetryClient<S, Http>,
        ready: &mut S,
        PreparedCall { mut saved, terms, key }: PreparedCall,
        timing: Timing,
        is_awaited: bool,
    ) -> CallFuture<S>
    where
        S: Service<Request<Body>, Response = Response<R>, Error: Into<BoxError>> + Clone,
        R: http_body::Body<Data = Bytes, Error: Into<BoxError>>,
    {
        let safety = saved.keep_body(&self.0.retry.adapter().rules);
        let expiry = terms.body_expiry(&timing);
        let budget = Some((self.0.budget_handles.handle(), None));
        let settings = &mut CallSettings { timing: Some(timing), key, budget, is_awaited };
        SteadyFuture { driver: client.start(ready, (saved, safety), settings, terms.scope), expiry }
    }
}

struct PreparedCall {
    saved: Pooled<SavedRequest>,
    terms: Terms,
    key: Option<AttachedKey>,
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
    clients: PerThread<Client<S>>,
    reloaded: ReloadedClients<S>,
}

type Client<S> = Arc<(Stack, RetryClient<S, Http>)>;

impl<S: Clone> Shared<S> {
    #[inline]
    fn client(&self, transport: &S) -> Cow<'_, Client<S>> {
        let Self { stack, clients, reloaded } = self;
        match stack.newer_version() {
            None => Cow::Borrowed(clients.get_or_init(|| stack.client(transport))),
            Some(version) => Cow::Owned(reloaded.get(stack, version, transport)),
        }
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
        let (client, scope) =
            (self.shared.client(&self.transport).into_owned(), CallScope::current());
        let (saved, mut transport) = (client.0.save(request), self.transport.clone());
        async move {
            let (stack, client) = &*client;
            let (call, mut now) = (stack.prepare(saved, scope.or_ambient()), Timestamp::now());
            let deadline = call.terms.deadline(now);
            if let Err(error) = wait_until_ready(&mut transport, deadline, &mut now).await {
                let timing = call.terms.timing(now, deadline);
                let report = Timing::unsent_report(Some(&timing), Stop::NotRetryable);
                return Err(stack.named(error.with_report(report)));
            }
            let timing = call.terms.timing(now, deadline);
            stack.start(client, &mut transport, call, timing, true).await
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

/// Waits for `transport` until `deadline`, and moves `now` on if there was any wait.
fn wait_until_ready<S: Service<Request<Body>, Error: Into<BoxError>>>(
    transport: &mut S,
    deadline: Deadline,
    now: &mut Timestamp,
) -> impl Future<Output = Result<(), Error>> {
    let mut timer = None;
    poll_fn(move |cx| {
        if transport.poll_ready(cx).map_err(Error::new)?.is_pending() {
            ready!(timer.get_or_insert_with(Timer::default).poll_until(deadline.at, cx));
            *now = deadline.at;
        }
        if timer.is_some() {
            *now = Timestamp::now().max(*now);
        }
        Poll::Ready(Ok(()))
    })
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
        let inner = inner
            .map_err(|error| self.shared.stack.named(Error::not_sent(error, Stop::NotRetryable)))?;
        self.wait
            .poll(inner, || self.shared.client(&self.transport).0.terms(CallScope::current()), cx)
            .map(Ok)
    }

    #[inline]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let client = self.shared.client(&self.transport);
        let (stack, client) = &**client;
        let (call, now) =
            (stack.prepare(stack.save(request), CallScope::current()), Timestamp::now());
        let timing = call.terms.timing(now, self.wait.charge(&call.terms, now));
        stack.start(client, &mut self.transport, call, timing, false)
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
