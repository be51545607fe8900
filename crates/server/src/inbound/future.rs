use std::{
    fmt::Debug,
    pin::Pin,
    sync::Arc,
    task::{self, Poll, ready},
};

use bytes::Bytes;
use http::{HeaderValue, Response, request::Parts};
use pin_project_lite::pin_project;
use tower_steady_core::{ChildEffects, Effect, Report, Verdict, internal::CallScope};
use tower_steady_http::Buffered;
use tower_steady_internal::Timer;
use tower_steady_wire::{
    Problem, grpc,
    headers::{self, REQUEST_OUTCOME},
};
use tracing::Span;

use super::{InboundBody, shed::Permit, trace};
use crate::{proxy::Proxied, reset::is_refused_stream};

pin_project! {
    /// The future of an [`InboundService`](super::InboundService).
    #[derive(Debug)]
    pub struct InboundFuture<F> {
        #[pin]
        handler: Option<F>,
        running: Option<Running>,
        refusal: Option<Box<Response<Bytes>>>,
        span: Span,
    }
}

#[derive(Debug)]
struct Running {
    scope: CallScope,
    timer: Timer,
    grpc: bool,
    permit: Option<Arc<Permit>>,
}

impl<F: Future> InboundFuture<F> {
    #[inline]
    pub(super) fn running(
        handler: F,
        scope: CallScope,
        permit: Option<Arc<Permit>>,
        grpc: bool,
        span: Span,
    ) -> Self {
        let running = Some(Running { scope, timer: Timer::default(), grpc, permit });
        Self { handler: Some(handler), running, refusal: None, span }
    }

    #[cold]
    pub(super) fn refused(problem: Problem, detail: &str, request: &Parts, span: Span) -> Self {
        let mut response = problem.response(headers::is_grpc(&request.headers), detail);
        #[cfg(feature = "dedupe")]
        if request.extensions.get::<super::InsideDedupe>().is_some() {
            response.extensions_mut().insert(crate::dedupe::NotApplied);
        }
        response.headers_mut().insert(REQUEST_OUTCOME, HeaderValue::from_static("not-sent"));
        response.extensions_mut().insert(NotStarted);
        if problem == Problem::Overloaded {
            headers::forbid_retry(response.headers_mut());
        }
        trace::answered(&span, Some(&response));
        Self { handler: None, running: None, refusal: Some(Box::new(response)), span }
    }
}

impl<F, R, E> Future for InboundFuture<F>
where
    F: Future<Output = Result<Response<R>, E>>,
    E: Debug,
{
    type Output = Result<Response<InboundBody<R>>, E>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let _entered = this.span.enter();
        let (Some(handler), Some(running)) =
            (this.handler.as_mut().as_pin_mut(), this.running.as_mut())
        else {
            let refusal = this.refusal.take().expect("polled after completion");
            let body =
                |data| InboundBody { body: Buffered::from_bytes(data), calls: None, permit: None };
            return Poll::Ready(Ok(refusal.map(body)));
        };
        let entered = running.scope.enter();
        let polled = handler.poll(cx);
        drop(entered);
        let children = || running.scope.child_effects();
        let mut result = match (polled, running.scope.deadline()) {
            (Poll::Ready(Ok(response)), _) => Ok(response.map(Buffered::new)),
            // An `Err` cannot carry the headers that tell the caller what the handler's calls did,
            // so it is replaced by a response.
            (Poll::Ready(Err(error)), _)
                if children().has_failed_or_written() || is_refused_stream(&error) =>
            {
                Ok(unknown_outcome(
                    Problem::HandlerFailed,
                    running.grpc,
                    "The handler gave an error.",
                ))
            }
            (Poll::Ready(Err(error)), _) => Err(error),
            (Poll::Pending, None) => return Poll::Pending,
            (Poll::Pending, Some(deadline)) => {
                ready!(running.timer.poll_until(deadline.at, cx));
                let detail = "The deadline passed while the request was being handled.";
                Ok(unknown_outcome(Problem::DeadlineExceeded, running.grpc, detail))
            }
        };
        if let Ok(response) = &mut result
            && is_failure(response)
        {
            drop_foreign_outcome(response);
            add_child_effects(response, children());
        }
        let is_open = running.grpc && result.as_ref().is_ok_and(awaits_handlers_status);
        let calls = is_open.then(children);
        trace::answered(this.span, result.as_ref().ok());
        this.handler.set(None);
        let mut permit = this.running.take().and_then(|running| running.permit);
        if permit.is_some()
            && let Ok(response) = &result
            && let Some(proxied) = response.extensions().get::<Proxied>()
        {
            proxied.hold_during_tunnel(|| permit.take());
        }
        Poll::Ready(result.map(|response| response.map(|body| InboundBody { body, calls, permit })))
    }
}

#[cold]
fn unknown_outcome<R>(problem: Problem, grpc: bool, detail: &str) -> Response<Buffered<R>> {
    let mut response = problem.response(grpc, detail);
    headers::admit_doubt(response.headers_mut());
    response.map(Buffered::from_bytes)
}

/// Marks an inbound layer's own refusal, for another such layer outside it.
#[derive(Clone, Copy)]
struct NotStarted;

/// If no layer in this process made a problem document, the handler passed it on from a dependency.
/// Its "not sent" then describes that call and not this request, so it is removed.
#[cold]
fn drop_foreign_outcome<B>(response: &mut Response<B>) {
    let marks = response.extensions();
    let is_own = marks.get::<NotStarted>().is_some() || marks.get::<Proxied>().is_some();
    let fields = response.headers_mut();
    if !is_own && Problem::of(fields).is_some() && !headers::admits_doubt(fields) {
        fields.remove(REQUEST_OUTCOME);
    }
}

/// Whether a handler's gRPC status is still to come. A proxy and a replay set their own outcome, so
/// they do not count.
fn awaits_handlers_status<B>(response: &Response<B>) -> bool {
    grpc::is_open(response.status(), response.headers())
        && response.extensions().get::<Proxied>().is_none()
        && !headers::has(response.headers(), &headers::IDEMPOTENT_REPLAYED)
}

#[inline]
fn is_failure<B>(response: &Response<B>) -> bool {
    tower_steady_wire::status::is_failure(response.status())
        || grpc::code(response.headers()).is_some_and(|code| code != grpc::OK)
}

/// Makes a failure's headers true of the calls that the handler made.
#[cold]
pub(super) fn add_child_effects<B>(response: &mut Response<B>, children: ChildEffects) {
    // A handler may return a child's response whole, or only copy its headers.
    let child = response.extensions_mut().remove::<Report>();
    let proxied = response.extensions().get::<Proxied>().is_some();
    let verdict = child.iter().fold(children, ChildEffects::including).merge(Verdict::refused());
    let headers = response.headers_mut();
    if verdict.effect == Effect::Unknown {
        headers::admit_doubt(headers);
    }
    if child.is_some() || (children.has_failures() && !proxied) {
        headers::disown(headers);
    }
    if verdict.vetoed {
        headers::forbid_retry(headers);
    }
}
