//! Passing on `Expect: 100-continue`, so that the upstream can refuse an upload before it is sent.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{Request, StatusCode, header::EXPECT};
use http_body::{Frame, SizeHint};
use tokio::{sync::Notify, time::timeout};
use tower_steady_core::BoxError;
use tower_steady_http::Body;
use tower_steady_wire::headers;

/// How long an upstream may take to say "continue", since some never do. curl waits as long.
const WAIT: Duration = Duration::from_secs(1);

/// Keeps a request's body unread until the upstream has answered its `Expect: 100-continue`.
/// hyper's server says "continue" when a body is first read, so the caller then hears the
/// upstream's answer. Put it between the stack and hyper's client.
///
/// ```
/// # use hyper_util::{client::legacy::Client, rt::TokioExecutor};
/// # use tower::ServiceBuilder;
/// # use tower_steady_http::Body;
/// let client = Client::builder(TokioExecutor::new()).build_http::<Body>();
/// let transport =
///     ServiceBuilder::new().map_request(tower_steady_server::await_continue).service(client);
/// ```
pub fn await_continue(mut request: Request<Body>) -> Request<Body> {
    if !headers::says(request.headers(), EXPECT, "100-continue") {
        return request;
    }
    // Nobody is waiting to send a body that is already here.
    if request.body().to_bytes().is_some() {
        request.headers_mut().remove(EXPECT);
        return request;
    }
    let invited = Arc::new(Notify::new());
    let invite = invited.clone();
    hyper::ext::on_informational(&mut request, move |response| {
        if response.status() == StatusCode::CONTINUE {
            invite.notify_one();
        }
    });
    let wait = Box::pin(async move { _ = timeout(WAIT, invited.notified()).await });
    request.map(|body| Body::new(Delayed { wait: Some(wait), body }))
}

/// A body that is not read until `wait` is over.
struct Delayed {
    wait: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
    body: Body,
}

impl http_body::Body for Delayed {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if let Some(wait) = &mut self.wait {
            ready!(wait.as_mut().poll(cx));
            self.wait = None;
        }
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
