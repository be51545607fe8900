use std::{
    pin::Pin,
    task::{self, Poll, ready},
};

use bytes::Bytes;
use http::{HeaderValue, Response, request::Parts};
use pin_project_lite::pin_project;
use tower_steady_core::{
    Context, Report, Scoped,
    layer::{Moment, Timer},
};
use tracing::Span;

use super::{shed::Slot, trace};
use crate::{
    Buffered, Problem,
    headers::{self, GRPC_STATUS, REQUEST_OUTCOME},
    proxy::Proxied,
};

pin_project! {
    /// The future of an [`InboundService`](super::InboundService).
    #[derive(Debug)]
    pub struct InboundFuture<F> {
        #[pin]
        handler: Option<Scoped<F>>,
        running: Option<Running>,
        refusal: Option<Box<Response<Bytes>>>,
        span: Span,
    }
}

#[derive(Debug)]
struct Running {
    context: Context,
    deadline: Option<Moment>,
    timer: Timer,
    grpc: bool,
    _slot: Option<Slot>,
}

impl<F: Future> InboundFuture<F> {
    pub(super) fn running(
        handler: F,
        context: Context,
        slot: Option<Slot>,
        grpc: bool,
        span: Span,
    ) -> Self {
        let handler = Some(context.scope(handler));
        Self {
            handler,
            running: Some(Running {
                deadline: context.deadline().map(Moment::from),
                context,
                timer: Timer::default(),
                grpc,
                _slot: slot,
            }),
            refusal: None,
            span,
        }
    }

    pub(super) fn refused(problem: Problem, detail: &str, request: &Parts, span: Span) -> Self {
        let mut response = problem.response(headers::is_grpc(&request.headers), detail);
        #[cfg(feature = "server")]
        if request.extensions.get::<super::UnderDedupe>().is_some() {
            response.extensions_mut().insert(crate::server::NotApplied);
        }
        response.headers_mut().insert(REQUEST_OUTCOME, HeaderValue::from_static("not-sent"));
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
{
    type Output = Result<Response<Buffered<R>>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let _entered = this.span.enter();
        let (Some(handler), Some(running)) =
            (this.handler.as_mut().as_pin_mut(), this.running.as_mut())
        else {
            let refusal = this.refusal.take().expect("polled after completion");
            return Poll::Ready(Ok(refusal.map(Buffered::from_bytes)));
        };
        let mut result = match (handler.poll(cx), running.deadline) {
            (Poll::Ready(result), _) => result.map(|response| response.map(Buffered::new)),
            (Poll::Pending, None) => return Poll::Pending,
            (Poll::Pending, Some(deadline)) => {
                ready!(running.timer.poll_until(deadline, cx));
                let detail = "The deadline passed while the request was being handled.";
                let mut response = Problem::DeadlineExceeded.response(running.grpc, detail);
                response.headers_mut().insert(REQUEST_OUTCOME, HeaderValue::from_static("unknown"));
                Ok(response.map(Buffered::from_bytes))
            }
        };
        if let Ok(response) = &mut result {
            speak_for_children(response, &running.context);
        }
        trace::answered(this.span, result.as_ref().ok());
        this.handler.set(None);
        *this.running = None;
        Poll::Ready(result)
    }
}

/// Makes a failure's headers true of the calls that the handler made.
fn speak_for_children<B>(response: &mut Response<B>, context: &Context) {
    let grpc_failure = response.headers().get(GRPC_STATUS).is_some_and(|status| status != "0");
    if !grpc_failure && !crate::client::is_failure(response.status()) {
        return;
    }
    // A handler may return a child's response whole, or only copy its headers.
    let child = response.extensions_mut().remove::<Report>();
    let proxied = response.extensions().get::<Proxied>().is_some();
    let headers = response.headers_mut();
    if child.as_ref().is_some_and(|report| report.outcome.is_unknown())
        || (headers.contains_key(REQUEST_OUTCOME) && context.may_have_applied())
    {
        headers.insert(REQUEST_OUTCOME, HeaderValue::from_static("unknown"));
    }
    if child.is_some() || (context.has_failed_calls() && !proxied) {
        headers::disown(headers);
    }
    if context.retries_spent() {
        headers::forbid_retry(headers);
    }
}
