//! A stack on a tonic `Channel`, for generated clients.

mod body;
mod request;
mod status;

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_service::Service;
use tower_steady_core::{BoxError, Error};

pub use self::body::ResponseBody;
use crate::{Body, Stack, Steady};

/// The tonic channel `S` inside a [`Stack`].
pub type SteadyChannel<S> = TonicService<Steady<ChannelAdapter<S>>>;

impl Stack {
    /// Wraps a tonic `Channel`, for any generated client. Each failure is a `Status`, from which
    /// [`OutcomeExt`](crate::OutcomeExt) reads the call's report.
    ///
    /// - The report is in local metadata, which a server cannot set and a handler does not pass on. A
    ///   status that tonic makes by itself, as for a reply that it cannot decode, is `Unknown` with no
    ///   key.
    /// - Running out of time is `DEADLINE_EXCEEDED`, even where tonic's own timers say `CANCELLED`.
    /// - A call is sent without waiting for its first message. A single message is kept for retries at
    ///   any size, and a request stream up to the replay limit.
    /// - A call that was still queued when its connection closed is `NotSent`.
    /// - An endless response has no `grpc-timeout`, since most servers apply that to the whole stream.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tonic::{client::Grpc as LedgerClient, transport::Channel};
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
    /// use tower_steady::{Policy, Safety};
    ///
    /// let stack = Policy::new("ledger")
    ///     .safety("/ledger.Ledger/Get", Safety::Read)
    ///     .keyed("/ledger.Ledger/Post")
    ///     .dedupe_window(Duration::from_secs(24 * 3600))
    ///     .build()?;
    /// let channel = Channel::from_static("http://127.0.0.1:50051").connect_lazy();
    /// let ledger = LedgerClient::new(stack.tonic(channel));
    /// # Ok(()) }
    /// ```
    pub fn tonic<S: Clone>(&self, channel: S) -> SteadyChannel<S> {
        TonicLayer::new(self).layer(channel)
    }
}

/// Fits a stack of layers between a generated client and its channel. Each failure becomes the
/// right `Status`, from which [`OutcomeExt`](crate::OutcomeExt) reads the call's report.
///
/// [`Stack::tonic`] applies one for you. By hand:
///
/// ```
/// use tower::{Layer, ServiceExt, service_fn};
/// use tower_steady_http::{Http, OutcomeExt, tonic::TonicLayer};
/// use tower_steady_retry::RetryLayer;
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
/// let refused = || std::io::Error::from(std::io::ErrorKind::ConnectionRefused);
/// let down = service_fn(async |_| Err::<http::Response<String>, _>(tonic::ConnectError(refused().into())));
/// let channel = TonicLayer::new(RetryLayer::new(Http::default())).layer(down);
///
/// let status = channel.oneshot(http::Request::new(tonic::body::Body::empty())).await.unwrap_err();
/// assert_eq!((status.code(), status.report().attempts), (tonic::Code::Unavailable, 3));
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct TonicLayer<L>(L);

impl<L> TonicLayer<L> {
    /// Fits `stack`, whose layers follow an [`Http`](crate::Http).
    pub fn new(stack: L) -> Self {
        Self(stack)
    }
}

impl<S, L: Layer<ChannelAdapter<S>>> Layer<S> for TonicLayer<L> {
    type Service = TonicService<L::Service>;

    fn layer(&self, channel: S) -> Self::Service {
        TonicService(self.0.layer(ChannelAdapter(channel)))
    }
}

/// The channel inside a [`TonicLayer`], which takes only tonic's own body.
#[derive(Clone, Debug)]
pub struct ChannelAdapter<S>(S);

impl<S: Service<Request<tonic::body::Body>>> Service<Request<Body>> for ChannelAdapter<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, request: Request<Body>) -> S::Future {
        self.0.call(request.map(request::to_tonic))
    }
}

/// The service that a [`TonicLayer`] makes.
#[derive(Clone, Debug)]
pub struct TonicService<S>(S);

impl<S, B> Service<Request<tonic::body::Body>> for TonicService<S>
where
    S: Service<Request<Body>, Response = Response<B>, Error: Into<BoxError>>,
{
    type Response = Response<ResponseBody<B>>;
    type Error = tonic::Status;
    type Future = ResponseFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), tonic::Status>> {
        self.0.poll_ready(cx).map_err(|error| status::from_error(Error::new(error)))
    }

    fn call(&mut self, request: Request<tonic::body::Body>) -> Self::Future {
        ResponseFuture { inner: self.0.call(request.map(request::from_tonic)) }
    }
}

pin_project! {
    /// The future of a [`TonicService`].
    #[derive(Debug)]
    pub struct ResponseFuture<F> {
        #[pin]
        inner: F,
    }
}

impl<F, B, E> Future for ResponseFuture<F>
where
    F: Future<Output = Result<Response<B>, E>>,
    E: Into<BoxError>,
{
    type Output = Result<Response<ResponseBody<B>>, tonic::Status>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let result = ready!(self.project().inner.poll(cx));
        Poll::Ready(result.map(body::wrap).map_err(|error| status::from_error(Error::new(error))))
    }
}
