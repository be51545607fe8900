//! One attempt, out to reqwest and back.

use std::{
    mem,
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::Uri;
use pin_project_lite::pin_project;
use reqwest::{Request, Response, ResponseBuilderExt, Url};
use tower_steady_core::{BoxError, Error, Report};
use tower_steady_endpoints::Endpoint;

use super::{
    error::{ForbiddenRedirect, unsendable},
    hops::Hops,
    upload::UploadGuard,
};
use crate::{Body, credentials::HasCustomCredentials};

/// The verdict on an attempt that may have been redirected. Its first request may have applied,
/// whatever a later one got.
const MAYBE_REDIRECTED: Report = Report::UNJUDGED;

pin_project! {
    pub(super) struct Attempt<F> {
        // `None` if the URL could not be read again, or the request is refused.
        #[pin]
        exchange: Option<F>,
        is_refused: bool,
        uri: Uri,
        hops: Hops,
        upload: Option<UploadGuard>,
    }
}

impl<F> Attempt<F> {
    /// Sends `next` in `shell`, which is the caller's own request if that has not gone yet.
    #[inline]
    pub(super) fn start(
        mut next: http::Request<Body>,
        shell: &mut Option<Request>,
        send: impl FnOnce(Request, Option<Endpoint>) -> F,
    ) -> Self {
        let forbids_redirects = next.extensions().get::<HasCustomCredentials>().is_some();
        let (mut hops, upload) =
            (Hops::of(next.method(), forbids_redirects), UploadGuard::of(next.body()));
        // reqwest does not show the status of a request with a streamed body, so a redirect could
        // not be stopped. Such a request is not sent.
        let is_refused = forbids_redirects && next.body().to_bytes().is_none();
        let endpoint = next.extensions().get::<Endpoint>().cloned();
        if shell.is_none() || endpoint.is_some() {
            address(shell, &next);
        }
        let uri = mem::take(next.uri_mut());
        if let Some(request) = shell {
            *request.version_mut() = next.version();
            mem::swap(request.headers_mut(), next.headers_mut());
            // Only a body in memory can follow a redirect, or be read by a signer.
            let body = next.into_body().into_bytes().map_or_else(reqwest::Body::wrap, Into::into);
            *request.body_mut() = Some(body).filter(|body| body.as_bytes() != Some(&[]));
        }
        let exchange = shell
            .take()
            .filter(|_| !is_refused)
            .map(|request| hops.watch(|| send(request, endpoint)));
        Self { exchange, is_refused, uri, hops, upload }
    }
}

/// Gives `shell` the URL of `next`, making a new one if the caller's has gone.
fn address(shell: &mut Option<Request>, next: &http::Request<Body>) {
    match (Url::parse(&next.uri().to_string()), shell) {
        (Ok(url), Some(request)) => *request.url_mut() = url,
        (Ok(url), gone) => *gone = Some(Request::new(next.method().clone(), url)),
        (Err(_), _) => {}
    }
}

impl<F: Future<Output = Result<Response, BoxError>>> Future for Attempt<F> {
    type Output = Result<http::Response<reqwest::Body>, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let Some(exchange) = this.exchange.as_pin_mut() else {
            let cause: BoxError = if *this.is_refused {
                ForbiddenRedirect.into()
            } else {
                "the URL is not valid".into()
            };
            return Poll::Ready(Err(unsendable(cause)));
        };
        let polled = this.hops.watch(|| exchange.poll(cx));
        if polled.is_pending() && this.hops.follows_forbidden_redirect() {
            return Poll::Ready(Err(Error::new(ForbiddenRedirect).with_report(MAYBE_REDIRECTED)));
        }
        let mut response = match ready!(polled) {
            Ok(response) => response,
            Err(error) => return Poll::Ready(Err(failed(Error::new(error), *this.hops))),
        };
        let moved = || *this.uri != *response.url().as_str();
        if response.status().as_u16() >= 400 && this.hops.count != 1
            || this.hops.may_have_lost_post(moved)
        {
            response.extensions_mut().insert(MAYBE_REDIRECTED);
        }
        keep_url(&mut response);
        Poll::Ready(Ok(response.into()))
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
