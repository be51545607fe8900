//! One transport for each endpoint, made when it is first needed.

use std::{
    collections::HashMap,
    fmt,
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use pin_project_lite::pin_project;
use tower::{Service, ServiceExt, util::Oneshot};
use tower_steady_core::{BoxError, Error, Stop};
use tower_steady_internal::{Timestamp, lock};

use crate::endpoint::Endpoint;

/// A new transport is kept at least this long, so that an outage does not cause a storm of
/// handshakes.
const SHORTEST_LIFE: Duration = Duration::from_secs(1);

/// A service that keeps one transport for each [`Endpoint`], and sends each HTTP request through
/// that of the endpoint in its extensions. Clones share the transports.
///
/// Use it where a transport is tied to one address: a tonic channel, or TLS to a name's addresses.
///
/// Connect to [`Endpoint::address_uri`], and have TLS check the host of [`Endpoint::uri`]. With
/// hyper-rustls, pass `wrap_connector` an `HttpConnector` whose `map_request` returns that address.
///
/// A transport is replaced, at most once a second, when it fails or times out with nothing else
/// answered meanwhile, since its connections may be dead. It is dropped within a few calls of its
/// endpoint leaving the list. Attempts under way run on.
///
/// ```
/// use tower::{BoxError, service_fn, ServiceExt};
/// use tower_steady_endpoints::{Endpoint, Endpoints, PerEndpoint};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), BoxError> {
/// let transports = PerEndpoint::new(|endpoint: &Endpoint| {
///     let name = endpoint.to_string();
///     Ok(service_fn(move |_: http::Request<()>| std::future::ready(Ok::<_, BoxError>(name.clone()))))
/// });
///
/// // A stack with `Endpoints` does this for each attempt.
/// let orders = Endpoints::new(["10.0.0.1:7001"])?;
/// let request = http::Request::builder().extension(orders.status().remove(0).endpoint).body(())?;
/// assert_eq!(transports.oneshot(request).await?, "10.0.0.1:7001");
/// # Ok(()) }
/// ```
pub struct PerEndpoint<S>(Arc<Mutex<Transports<S>>>);

type MakeTransport<S> = Box<dyn FnMut(&Endpoint) -> Result<S, BoxError> + Send>;

struct Transports<S> {
    make: MakeTransport<S>,
    by_endpoint: HashMap<Endpoint, Transport<S>>,
    /// Counts down from the map's size, so that looking for unlisted endpoints costs each call little.
    calls_until_sweep: usize,
}

struct Transport<S> {
    service: S,
    results: Arc<TransportHealth>,
    /// The endpoint's count of silences when this was made.
    silences: u32,
    keep_until: Timestamp,
}

/// What one transport's attempts have come to.
#[derive(Debug, Default)]
struct TransportHealth {
    answers: AtomicU64,
    /// Whether an attempt failed with none answered since it was sent.
    looks_dead: AtomicBool,
}

impl<S: Clone> PerEndpoint<S> {
    /// Makes each transport with `make`, which must not wait for a connection. If it fails, the
    /// call is not sent.
    pub fn new(make: impl FnMut(&Endpoint) -> Result<S, BoxError> + Send + 'static) -> Self {
        let (make, by_endpoint) = (Box::new(make), HashMap::new());
        Self(Arc::new(Mutex::new(Transports { make, by_endpoint, calls_until_sweep: 0 })))
    }

    /// Sends a request of any type through the transport of `endpoint`, once that is ready. With no
    /// endpoint, it is not sent.
    pub fn send<Req>(&self, endpoint: Option<&Endpoint>, request: Req) -> ResponseFuture<S, Req>
    where
        S: Service<Req>,
    {
        let endpoint = endpoint.ok_or("`PerEndpoint` needs a stack that has `Endpoints`");
        let found = endpoint.map_err(BoxError::from).and_then(|it| lock(&self.0).get(it));
        let state = match found {
            Ok((service, results)) => {
                let answers = results.answers.load(Relaxed);
                SendState::Sending { exchange: service.oneshot(request), results, answers }
            }
            Err(cause) => {
                SendState::Unsent { error: Some(Error::not_sent(cause, Stop::NotRetryable)) }
            }
        };
        ResponseFuture { state }
    }
}

impl<S: Clone> Transports<S> {
    fn get(&mut self, endpoint: &Endpoint) -> Result<(S, Arc<TransportHealth>), BoxError> {
        if self.calls_until_sweep == 0 {
            self.by_endpoint.retain(|endpoint, _| endpoint.is_listed());
            self.calls_until_sweep = self.by_endpoint.len() + 1;
        }
        self.calls_until_sweep -= 1;

        let silences = endpoint.silences();
        let keep_until = match self.by_endpoint.get(endpoint) {
            Some(known) if !known.is_spent(silences) => {
                return Ok((known.service.clone(), known.results.clone()));
            }
            Some(_) => Timestamp::now() + SHORTEST_LIFE,
            None => Timestamp::default(),
        };
        let made = ((self.make)(endpoint)?, Arc::default());
        let (service, results) = made.clone();
        let transport = Transport { service, results, silences, keep_until };
        self.by_endpoint.insert(endpoint.clone(), transport);
        Ok(made)
    }
}

impl<S> Transport<S> {
    fn is_spent(&self, silences: u32) -> bool {
        (silences != self.silences || self.results.looks_dead.load(Relaxed))
            && Timestamp::now() >= self.keep_until
    }
}

impl<S, B> Service<http::Request<B>> for PerEndpoint<S>
where
    S: Service<http::Request<B>, Error: Into<BoxError>> + Clone,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = ResponseFuture<S, http::Request<B>>;

    /// Always ready, since the endpoint is not known yet. The future waits for its transport.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<B>) -> Self::Future {
        let endpoint = request.extensions().get::<Endpoint>().cloned();
        self.send(endpoint.as_ref(), request)
    }
}

impl<S> Clone for PerEndpoint<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S> fmt::Debug for PerEndpoint<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PerEndpoint").finish_non_exhaustive()
    }
}

pin_project! {
    /// The future of a [`PerEndpoint`].
    pub struct ResponseFuture<S: Service<Req>, Req> {
        #[pin]
        state: SendState<Oneshot<S, Req>>,
    }
}

pin_project! {
    #[project = StateProjection]
    enum SendState<F> {
        // `answers` is the transport's count when the attempt began.
        Sending { #[pin] exchange: F, results: Arc<TransportHealth>, answers: u64 },
        Unsent { error: Option<Error> },
    }
}

impl<S: Service<Req, Error: Into<BoxError>>, Req> Future for ResponseFuture<S, Req> {
    type Output = Result<S::Response, BoxError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Poll::Ready(match self.project().state.project() {
            StateProjection::Unsent { error } => {
                Err(error.take().expect("polled after completion").into())
            }
            StateProjection::Sending { exchange, results, answers } => {
                let result = ready!(exchange.poll(cx));
                if result.is_ok() {
                    results.answers.fetch_add(1, Relaxed);
                }
                let is_dead = result.is_err() && results.answers.load(Relaxed) == *answers;
                results.looks_dead.store(is_dead, Relaxed);
                result.map_err(Into::into)
            }
        })
    }
}

impl<S: Service<Req>, Req> fmt::Debug for ResponseFuture<S, Req> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
