//! One attempt, out to reqwest and back.

use std::{
    mem,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use pin_project_lite::pin_project;
use reqwest::{Request, Response, ResponseBuilderExt, Url};

use super::{call::unsendable, hops::Hops};
use crate::{BoxError, Error, Report, http::Body};

/// What an attempt is worth when its result may come from a later hop than the one that applied.
const MAYBE_REDIRECTED: Report = Report::UNJUDGED;

pin_project! {
    pub(super) struct Attempt<'a, S, F> {
        // `None` if the URL could not be read again.
        #[pin]
        exchange: Option<F>,
        hops: Hops,
        // The request again, with its body whole.
        spare: Option<Box<Request>>,
        send: &'a S,
    }
}

impl<'a, S: Fn(Request) -> F, F> Attempt<'a, S, F> {
    /// Sends `next` in `shell`, which is the caller's own request if that has not gone yet. `whole`
    /// is its body, if that was in memory and is now a stream.
    #[inline]
    pub(super) fn start(
        next: http::Request<Body>,
        shell: Option<Request>,
        whole: Option<&Bytes>,
        send: &'a S,
    ) -> Self {
        let (head, body) = next.into_parts();
        let rebuilt = || Some(Request::new(head.method, Url::parse(&head.uri.to_string()).ok()?));
        let Some(mut request) = shell.or_else(rebuilt) else {
            return Self { exchange: None, hops: Hops::default(), spare: None, send };
        };
        (*request.version_mut(), *request.headers_mut()) = (head.version, head.headers);
        let body = body.into_bytes().map_or_else(reqwest::Body::wrap, Into::into);
        // A large body goes as a stream, so that its progress holds off the idle limit. reqwest
        // cannot take a stream on to a 307 or 308, so one that is safe to repeat then goes again.
        let may_repeat = request.method().is_idempotent() && body.as_bytes().is_none();
        let spare = whole.filter(|_| may_repeat).and_then(|whole| {
            let mut spare = request.try_clone()?;
            *spare.body_mut() = Some(whole.clone().into());
            Some(Box::new(spare))
        });
        *request.body_mut() = Some(body).filter(|body| body.as_bytes() != Some(&[]));
        let mut hops = Hops::of(request.method());
        Self { exchange: Some(hops.watch(|| send(request))), hops, spare, send }
    }
}

impl<S, F> Future for Attempt<'_, S, F>
where
    S: Fn(Request) -> F,
    F: Future<Output = Result<Response, BoxError>>,
{
    type Output = Result<http::Response<reqwest::Body>, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        loop {
            let Some(exchange) = this.exchange.as_mut().as_pin_mut() else {
                return Poll::Ready(Err(unsendable("the URL is not valid")));
            };
            let mut response = match ready!(this.hops.watch(|| exchange.poll(cx))) {
                Ok(response) => response,
                Err(error) => return Poll::Ready(Err(failed(Error::new(error), *this.hops))),
            };
            let status = response.status().as_u16();
            // From a later hop, they say nothing of what the first did.
            if let (Some(spare), 307 | 308, ..=1) = (this.spare.take(), status, this.hops.count)
                && response.url() == spare.url()
            {
                *this.hops = Hops::of(spare.method());
                this.exchange.set(Some(this.hops.watch(|| (this.send)(*spare))));
                continue;
            }
            if status >= 400 && this.hops.count != 1 || this.hops.may_have_lost_post() {
                response.extensions_mut().insert(MAYBE_REDIRECTED);
            }
            keep_url(&mut response);
            return Poll::Ready(Ok(response.into()));
        }
    }
}

#[cold]
fn failed(error: Error, hops: Hops) -> Error {
    if hops.count == 1 || error.has_report() { error } else { error.with_report(MAYBE_REDIRECTED) }
}

/// reqwest's conversion to `http`'s type drops the URL, and its inverse looks for it here.
fn keep_url(response: &mut Response) {
    let mut carrier = http::Response::builder();
    let swap = |carrier: &mut http::response::Builder, response: &mut Response| {
        let carried = carrier.extensions_mut().expect("nothing here can fail");
        mem::swap(carried, response.extensions_mut());
    };
    swap(&mut carrier, response);
    swap(&mut carrier.url(response.url().clone()), response);
}
