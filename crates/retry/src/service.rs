//! The retry layer's service and its future.

use std::{
    fmt, mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use tower::{Layer, Service};
use tower_steady_core::{
    BoxError, Error, Stop,
    internal::{CallScope, CallSettings},
};

use crate::{
    adapter::{Judge, Replay, RequestInfo},
    driver::Driver,
    layer::RetryLayer,
};

/// A service that can be cloned, as a retry needs. The trait exists to give a clear compiler error.
#[diagnostic::on_unimplemented(
    message = "`{Self}` must be `Clone`, since each call keeps a clone of the service for its retries",
    note = "put a `tower::buffer::Buffer` between the stack and a service that is not"
)]
pub trait CloneService: Clone {}

#[diagnostic::do_not_recommend]
impl<S: Clone> CloneService for S {}

impl<S: CloneService, P> Layer<S> for RetryLayer<P> {
    type Service = RetryService<S, P>;

    fn layer(&self, inner: S) -> Self::Service {
        RetryService { inner, layer: Arc::new(self.clone()) }
    }
}

/// The service that a [`RetryLayer`] makes.
#[derive(Debug)]
pub struct RetryService<S, P> {
    inner: S,
    layer: Arc<RetryLayer<P>>,
}

impl<S, P, Req: 'static> Service<Req> for RetryService<S, P>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request, Error: Into<BoxError>> + Clone,
{
    type Response = P::Response;
    type Error = Error;
    type Future = ResponseFuture<S, P, Req>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx).map_err(|error| Error::not_sent(error, Stop::NotRetryable))
    }

    #[inline]
    fn call(&mut self, mut request: Req) -> Self::Future {
        let mut settings = CallSettings::take_provided();
        let reader = settings.key.as_ref().and_then(|key| key.reader.as_ref());
        let stamped = reader.and_then(|reader| reader.read_key(&mut request));
        let (saved, mut info) = self.layer.adapter.save(request);
        // The key counts only if this request carries it. The key layer outside may belong to
        // another dependency, whose service is making this call.
        let carried = info.key.take().or(stamped);
        settings.key.take_if(|provided| carried.as_ref() != Some(&provided.key));

        let scope = CallScope::capture(info.context.take());
        // The call gets the instance that was made ready, and its clone stays.
        let clone = self.inner.clone();
        let ready = mem::replace(&mut self.inner, clone);
        start_call(self.layer.clone(), ready, (saved, info), settings, scope)
    }
}

impl<S: Clone, P> Clone for RetryService<S, P> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), layer: self.layer.clone() }
    }
}

/// Starts a call to `service`, which need not be ready, for a `request` as [`Replay::save`] gives
/// it. Every call starts here: a `Stack`'s, a `Retrier`'s, and that of layers stacked by hand.
#[inline]
pub fn start_call<S, P, Req>(
    layer: Arc<RetryLayer<P>>,
    service: S,
    request: (P::Saved, RequestInfo),
    settings: CallSettings,
    scope: CallScope,
) -> ResponseFuture<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request, Error: Into<BoxError>> + Clone,
{
    ResponseFuture(Driver::new(layer, service, request, settings, scope))
}

/// The future of a [`RetryService`]. It sends nothing until it is polled, and dropping it cancels
/// the call.
pub struct ResponseFuture<S, P, Req>(Box<Driver<S, P, Req>>)
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request>;

impl<S, P, Req> Future for ResponseFuture<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request, Error: Into<BoxError>> + Clone,
{
    type Output = Result<P::Response, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.get_mut().0.poll(cx)
    }
}

impl<S, P, Req> fmt::Debug for ResponseFuture<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request>,
{
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").field("call", &self.0.call.facts).finish_non_exhaustive()
    }
}
