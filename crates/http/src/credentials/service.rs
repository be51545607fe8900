//! Credentials on a tower service's requests.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures_util::FutureExt;
use http::{Request, Response};
use pin_project_lite::pin_project;
use tower::{Layer, Service};
use tower_steady_core::{BoxError, Error};

use super::{Credentials, SignedWith, token::SharedFetch};

/// The layer goes between a stack and its transport, or its tonic channel.
impl<S> Layer<S> for Credentials {
    type Service = Authorized<S>;

    fn layer(&self, transport: S) -> Authorized<S> {
        Authorized::new(transport, Some(Arc::new(self.clone())))
    }
}

/// The transport `S`, with [`Credentials`] on each request.
///
/// It is not ready until it has a token. So a stack counts that wait as no attempt: the
/// dependency is not blamed for it, and a call that runs out of time in it is `NotSent`.
pub struct Authorized<S> {
    transport: S,
    credentials: Option<Arc<Credentials>>,
    /// The fetch that `poll_ready` has waited for.
    fetch: Option<SharedFetch>,
}

impl<S> Authorized<S> {
    pub(crate) fn new(transport: S, credentials: Option<Arc<Credentials>>) -> Self {
        Self { transport, credentials, fetch: None }
    }
}

impl<S, B, R> Service<Request<B>> for Authorized<S>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>>,
{
    type Response = Response<R>;
    type Error = Error;
    type Future = AuthorizedFuture<S::Future>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        if let Some(credentials) = &self.credentials {
            // The token is looked up at each poll, since it may have been rejected since the last.
            // A failed fetch is reported by the next call, because an error from `poll_ready` would
            // mean that the service is dead.
            let fetch = credentials.tokens.current();
            if fetch.peek().is_none() {
                // The waker stays registered only while the clone that was polled is kept.
                let waiting = self.fetch.insert(fetch.clone());
                _ = ready!(waiting.poll_unpin(cx));
            }
            self.fetch = Some(fetch);
        }
        self.transport.poll_ready(cx).map_err(Error::new)
    }

    #[inline]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (mut head, body) = request.into_parts();
        let signed = self.credentials.as_ref().map_or(Ok(None), |credentials| {
            let fetch = self.fetch.take().unwrap_or_else(|| credentials.tokens.current());
            credentials.sign(&fetch, &mut head)
        });
        let request = Request::from_parts(head, body);
        AuthorizedFuture { sent: signed.is_ok().then(|| self.transport.call(request)), signed }
    }
}

impl<S: Clone> Clone for Authorized<S> {
    fn clone(&self) -> Self {
        Self::new(self.transport.clone(), self.credentials.clone())
    }
}

impl<S: fmt::Debug> fmt::Debug for Authorized<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Authorized").field("transport", &self.transport).finish_non_exhaustive()
    }
}

pin_project! {
    /// The future of an [`Authorized`] service.
    pub struct AuthorizedFuture<F> {
        // `None` if the request could not be signed.
        #[pin]
        sent: Option<F>,
        signed: Result<Option<SignedWith>, Error>,
    }
}

impl<F, R, E> Future for AuthorizedFuture<F>
where
    F: Future<Output = Result<Response<R>, E>>,
    E: Into<BoxError>,
{
    type Output = Result<Response<R>, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let result = match this.sent.as_pin_mut() {
            Some(sent) => Some(ready!(sent.poll(cx))),
            None => None,
        };
        let signed = std::mem::replace(this.signed, Ok(None))?;
        let mut response = result.expect("polled after completion").map_err(Error::new)?;
        if let Some(signed) = signed.filter(|it| it.check(response.status(), response.headers())) {
            response.extensions_mut().insert(signed);
        }
        Poll::Ready(Ok(response))
    }
}

impl<F> fmt::Debug for AuthorizedFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AuthorizedFuture").finish_non_exhaustive()
    }
}
