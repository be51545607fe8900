use std::{
    fmt, mem,
    pin::Pin,
    task::{Context, Poll},
};

use http::{Request, Response};
use pin_project_lite::pin_project;
use tokio::sync::oneshot;
use tower_service::Service;
use tower_steady_http::Body;

use super::{
    DedupeLayer, KeyRule,
    content::AnyBody,
    keyed::KeyedRequest,
    stream::{self, EarlyReply},
    transaction::Unkeyed,
};

/// A service behind a [`DedupeLayer`].
pub struct DedupeService<S, C = ()> {
    pub(super) inner: S,
    pub(super) layer: DedupeLayer<C>,
}

impl<S, C, In, Out> Service<Request<In>> for DedupeService<S, C>
where
    S: Service<Request<Body>, Response = Response<Out>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: fmt::Debug + Send,
    C: Send + 'static,
    In: AnyBody,
    Out: AnyBody,
{
    type Response = Response<Body>;
    type Error = S::Error;
    type Future = DedupeFuture<S::Future, S::Error>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (mut head, body) = request.into_parts();
        let settings = &self.layer.0.settings;
        let rule = (settings.key_rule)(&head);
        let may_have_key = || {
            settings.key_from_body.is_some()
                || settings.event_id.is_some()
                || head.headers.contains_key(&settings.key_header)
        };
        if rule == KeyRule::Ignored || (rule == KeyRule::Optional && !may_have_key()) {
            if rule == KeyRule::Optional {
                head.extensions.insert(Unkeyed);
            }
            let future = self.inner.call(Request::from_parts(head, Body::new(body)));
            return DedupeFuture { kind: FutureState::PassThrough { future } };
        }
        // The clone has not been polled for readiness, so it is the one that stays.
        let clone = self.inner.clone();
        // A transactional reply must wait for its commit.
        let leased = !self.layer.0.dedupe.is_transactional();
        let (sender, early) = leased.then(oneshot::channel).unzip();
        let keyed = KeyedRequest::new(mem::replace(&mut self.inner, clone), head, settings, sender);
        let future = Box::pin(keyed.serve(self.layer.clone(), rule, body));
        DedupeFuture { kind: FutureState::KeyedRequest { future: Some(future), early } }
    }
}

impl<S: Clone, C> Clone for DedupeService<S, C> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), layer: self.layer.clone() }
    }
}

impl<S: fmt::Debug, C> fmt::Debug for DedupeService<S, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DedupeService")
            .field("inner", &self.inner)
            .field("layer", &self.layer)
            .finish()
    }
}

pub(super) type BoxedFuture<E> = Pin<Box<dyn Future<Output = Result<Response<Body>, E>> + Send>>;

pin_project! {
    /// The response of a [`DedupeService`]. Dropping it does not cancel a keyed handler.
    pub struct DedupeFuture<F, E> {
        #[pin]
        kind: FutureState<F, E>,
    }
}

pin_project! {
    #[project = KindProjection]
    enum FutureState<F, E> {
        PassThrough { #[pin] future: F },
        KeyedRequest { future: Option<BoxedFuture<E>>, early: Option<oneshot::Receiver<EarlyReply>> },
    }
}

impl<F, B, E> Future for DedupeFuture<F, E>
where
    F: Future<Output = Result<Response<B>, E>>,
    B: AnyBody,
    E: Send + 'static,
{
    type Output = Result<Response<Body>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project().kind.project() {
            KindProjection::PassThrough { future } => {
                future.poll(cx).map_ok(|reply| reply.map(Body::new))
            }
            KindProjection::KeyedRequest { future, early } => {
                let answer = future.as_mut().expect("polled after completion").as_mut().poll(cx);
                // Only that future sends one, so there is no need to be woken for it.
                let Some(Ok(reply)) = early.as_mut().map(oneshot::Receiver::try_recv) else {
                    return answer;
                };
                let handling = match answer {
                    Poll::Ready(answer) => Box::pin(async { answer }),
                    Poll::Pending => future.take().expect("polled above"),
                };
                Poll::Ready(Ok(stream::respond(*reply, handling)))
            }
        }
    }
}

impl<F, E> fmt::Debug for DedupeFuture<F, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DedupeFuture").finish_non_exhaustive()
    }
}
