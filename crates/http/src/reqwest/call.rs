//! One reqwest call: into the stack and back.

use std::{
    io, mem,
    pin::pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, Waker},
};

use futures_util::TryFutureExt;
use http::Uri;
use http_body_util::BodyExt;
use reqwest::{Request, Response};
use tower::service_fn;
use tower_steady_core::{BoxError, Error, TimedOut, internal::CallScope};
use tower_steady_endpoints::Endpoint;
use tower_steady_internal::lock;

use super::{attempt::Attempt, error::unsendable};
use crate::{Authorized, Body, CallOptions, Credentials, ResponseBody, Stack};

/// Makes the call, with `send` making each attempt. The first goes in the caller's own `shell`,
/// which saves parsing its URL again.
#[inline]
pub(super) fn through<S, F>(
    stack: &Stack,
    credentials: Option<Arc<Credentials>>,
    shell: &mut Mutex<Option<Request>>,
    options: Option<CallOptions>,
    scope: CallScope,
    send: &S,
) -> Result<impl Future<Output = Result<Response, Error>> + Send, Error>
where
    S: Fn(Request, Option<Endpoint>) -> F + Sync,
    F: Future<Output = Result<Response, BoxError>> + Send,
{
    let request = shell.get_mut().ok().and_then(Option::as_mut).expect("it has not gone");
    let call = take_contents(request, options)?;
    let shell = &*shell;
    let start = move |next| Attempt::start(next, &mut lock(shell), send);
    let transport = Authorized::new(service_fn(start), credentials);
    Ok(stack.call(transport, call, scope).map_ok(into_reqwest))
}

#[inline]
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

fn into_reqwest(response: http::Response<ResponseBody<reqwest::Body>>) -> Response {
    // This is what makes reqwest's `is_timeout` true.
    let name_timeout = |error: BoxError| match error.is::<TimedOut>() {
        true => io::Error::new(io::ErrorKind::TimedOut, error).into(),
        false => error,
    };
    response.map(|body| reqwest::Body::wrap(body.map_err(name_timeout))).into()
}
