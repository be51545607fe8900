//! One reqwest call: into the stack, out to reqwest for each attempt, and back.

use std::{
    error::Error as _,
    io, mem,
    pin::pin,
    sync::Mutex,
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use http::Uri;
use http_body_util::BodyExt;
use reqwest::{Request, Response, ResponseBuilderExt, Url};
use tower::{Layer, ServiceExt, service_fn};
use tower_steady_core::layer::lock;

use super::hops;
use crate::{
    BoxError, CallOptions, Error, Outcome, Report, ResponseBody, Stack, Stop, TimedOut, http::Body,
};

/// What an attempt is worth when the failure may come from a later hop than the one that applied.
const MAYBE_REDIRECTED: Report =
    Report::new(Outcome::Unknown { key: None }, 1, Some(Stop::NotRetryable));

/// Makes the call, with `send` making each attempt.
pub(super) async fn through<F>(
    stack: &Stack,
    mut request: Request,
    options: Option<CallOptions>,
    send: impl Fn(Request) -> F,
) -> Result<Response, Error>
where
    F: Future<Output = Result<Response, BoxError>>,
{
    let call = take_contents(&mut request, options)?;
    let whole = call.body().to_bytes();
    // The first attempt goes in the caller's own request, which saves parsing its URL again.
    let shell = Mutex::new(Some(request));
    let transport = service_fn(|next| attempt(next, &shell, whole.as_ref(), &send));
    stack.layer(transport).oneshot(call).await.map(into_reqwest)
}

fn take_contents(
    request: &mut Request,
    mut options: Option<CallOptions>,
) -> Result<http::Request<Body>, Error> {
    if !matches!(request.url().scheme(), "http" | "https") {
        return Err(unsendable("the URL's scheme must be http or https"));
    }
    let uri = Uri::try_from(request.url().as_str()).map_err(unsendable)?;
    // reqwest's timeout is for the whole call, and would otherwise start again at each attempt.
    if let Some(&limit) = request.timeout() {
        *request.timeout_mut() = None;
        options = Some(options.unwrap_or_default().deadline(limit));
    }
    let mut call = http::Request::new(request.body_mut().take().map_or_else(Body::empty, ours));
    (*call.method_mut(), *call.uri_mut()) = (request.method().clone(), uri);
    (*call.version_mut(), *call.headers_mut()) =
        (request.version(), mem::take(request.headers_mut()));
    if let Some(options) = options {
        call.extensions_mut().insert(options);
    }
    Ok(call)
}

/// A body in memory gives all of itself at the first poll, with no copy.
fn ours(mut body: reqwest::Body) -> Body {
    if body.as_bytes().is_none() {
        return Body::new(body);
    }
    match pin!(body.frame()).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(Some(Ok(frame))) => frame.into_data().unwrap_or_default().into(),
        _ => Body::empty(),
    }
}

async fn attempt<F>(
    next: http::Request<Body>,
    shell: &Mutex<Option<Request>>,
    whole: Option<&Bytes>,
    send: &impl Fn(Request) -> F,
) -> Result<http::Response<reqwest::Body>, Error>
where
    F: Future<Output = Result<Response, BoxError>>,
{
    let (head, body) = next.into_parts();
    let mut request = match lock(shell).take() {
        Some(shell) => shell,
        None => Request::new(head.method, Url::parse(&head.uri.to_string()).map_err(unsendable)?),
    };
    (*request.version_mut(), *request.headers_mut()) = (head.version, head.headers);
    let body = body.to_bytes().map_or_else(|| reqwest::Body::wrap(body), Into::into);
    // A large body goes as a stream, so that its progress holds off the idle limit. reqwest cannot
    // take a stream on to a 307 or 308, which say that nothing was done: then it goes again, whole.
    let spare = whole.filter(|_| body.as_bytes().is_none()).and_then(|whole| {
        let mut spare = request.try_clone()?;
        *spare.body_mut() = Some(whole.clone().into());
        Some(Box::new(spare))
    });
    *request.body_mut() = Some(body).filter(|body| body.as_bytes() != Some(&[]));

    let (mut result, mut hops) = hops::counted(send(request)).await;
    // From a later hop, they say nothing of what the first did.
    if let (Some(spare), Ok(response), ..=1) = (spare, &result, hops)
        && matches!(response.status().as_u16(), 307 | 308)
        && response.url() == spare.url()
    {
        (result, hops) = Box::pin(hops::counted(send(*spare))).await;
    }
    match result.map_err(Error::new) {
        Ok(response) => {
            let mut response = from_reqwest(response);
            if hops != 1 && response.status().as_u16() >= 400 {
                response.extensions_mut().insert(MAYBE_REDIRECTED);
            }
            Ok(response)
        }
        Err(error) if hops == 1 || error.has_report() => Err(error),
        Err(error) => Err(error.with_report(MAYBE_REDIRECTED)),
    }
}

/// Keeps the URL, which reqwest's own conversion drops and its inverse looks for.
fn from_reqwest(mut response: Response) -> http::Response<reqwest::Body> {
    let mut carrier = http::Response::builder();
    let swap = |carrier: &mut http::response::Builder, response: &mut Response| {
        let carried = carrier.extensions_mut().expect("nothing here can fail");
        mem::swap(carried, response.extensions_mut());
    };
    swap(&mut carrier, &mut response);
    swap(&mut carrier.url(response.url().clone()), &mut response);
    response.into()
}

fn into_reqwest(response: http::Response<ResponseBody<reqwest::Body>>) -> Response {
    // This is what makes reqwest's `is_timeout` true.
    let name_timeout = |error: BoxError| match error.is::<TimedOut>() {
        true => io::Error::new(io::ErrorKind::TimedOut, error).into(),
        false => error,
    };
    response.map(|body| reqwest::Body::wrap(body.map_err(name_timeout))).into()
}

pub(super) fn unsendable(cause: impl Into<BoxError>) -> Error {
    Error::not_sent(cause, Stop::NotRetryable)
}

/// A URL may hold a credential, in its query or before its host.
pub(super) fn without_url(error: reqwest::Error) -> BoxError {
    match error.source().and_then(|cause| cause.downcast_ref::<reqwest::Error>()) {
        Some(cause) if cause.url().is_some() => "redirected to a URL that is not allowed".into(),
        _ => error.without_url().into(),
    }
}
