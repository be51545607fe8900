//! What a dependency's stack sends each attempt through.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use http::{HeaderValue, Request, Response, Uri, Version, header::LOCATION};
use tower::{Service, util::Either};
use tower_steady::{BoxError, PerEndpoint, http::Body};
use tower_steady_wire::headers;

use crate::{
    metrics::ReplicaMetrics,
    pool::{Connector, Pool, PoolSettings},
    streams::{self, DependencyBody, Silence},
};

/// One transport for a single address, or one for each endpoint.
pub(crate) type Transports = Either<Transport, PerEndpoint<Transport>>;

#[derive(Clone, PartialEq)]
pub(crate) struct TransportSettings {
    /// The dependency's one address, unless it has endpoints.
    pub(crate) url: Option<Uri>,
    pub(crate) pool: PoolSettings,
    pub(crate) tunnel_timeout: Duration,
    /// False if the file sets an `idle_timeout`, which then holds for gRPC calls.
    pub(crate) grpc_may_rest: bool,
}

impl TransportSettings {
    pub(crate) fn transports(&self, dependency: &str) -> Transports {
        let connector = Arc::new(Connector::new(dependency, &self.pool.tls));
        let (dependency, settings) = (dependency.to_owned(), Arc::new(self.pool.clone()));
        let Self { tunnel_timeout, grpc_may_rest, .. } = *self;
        let transport = move |origin: &Uri, address: Uri| {
            let metrics =
                ReplicaMetrics::new(&dependency, address.authority().map_or("", |it| it.as_str()));
            let pool = Pool::new(origin.clone(), address, connector.clone(), settings.clone());
            Transport(Arc::new(Replica { pool, metrics, tunnel_timeout, grpc_may_rest }))
        };
        match &self.url {
            Some(url) => Either::Left(transport(url, url.clone())),
            None => {
                Either::Right(PerEndpoint::new(move |it| Ok(transport(it.uri(), it.address_uri()))))
            }
        }
    }
}

#[derive(Clone)]
pub(crate) struct Transport(Arc<Replica>);

struct Replica {
    pool: Arc<Pool>,
    metrics: ReplicaMetrics,
    tunnel_timeout: Duration,
    grpc_may_rest: bool,
}

impl Replica {
    async fn send(
        self: Arc<Self>,
        request: Request<Body>,
    ) -> Result<Response<DependencyBody>, BoxError> {
        let may_rest = self.grpc_may_rest && request.version() == Version::HTTP_2;
        let activity = request.body().activity().filter(|_| may_rest);
        let mut silence =
            activity.map(|activity| Silence::new(self.tunnel_timeout, Some(activity)));
        let (attempt, mut sending) = (self.metrics.attempt(), pin!(self.pool.send(request)));
        // Many gRPC servers send their head only with their first message.
        let mut response = poll_fn(|cx| match &mut silence {
            Some(silence) => silence.watch(sending.as_mut().poll(cx), cx),
            None => sending.as_mut().poll(cx).map(Ok),
        })
        .await??;
        attempt.answered(response.status());

        if let Some(location) = response.headers_mut().get_mut(LOCATION)
            && let Some(path) = self.own_path(location)
        {
            *location = path;
        }
        if !response.status().is_success() || !headers::is_event_stream(response.headers()) {
            return Ok(response.map(|body| DependencyBody::new(body, silence)));
        }
        let mut response = response
            .map(|body| DependencyBody::new(body, Some(Silence::new(self.tunnel_timeout, None))));
        streams::detach(&mut response);
        Ok(response)
    }

    /// The path in a `Location` that names this replica, which callers reach only through the gateway.
    fn own_path(&self, location: &HeaderValue) -> Option<HeaderValue> {
        let (scheme, rest) = location.to_str().ok()?.split_once("://")?;
        let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        // With no port, another scheme is another server. With one, it echoes `X-Forwarded-Proto`.
        let is_own = |own: &&Uri| {
            own.authority().is_some_and(|it| it == authority)
                && (own.scheme_str() == Some(scheme)
                    || own.port().is_some() && scheme.starts_with("http"))
        };
        [&self.pool.origin, &self.pool.address].into_iter().find(is_own)?;
        // Two slashes would start a host's name.
        format!("/{}", path.trim_start_matches(['/', '\\'])).try_into().ok()
    }
}

impl Service<Request<Body>> for Transport {
    type Response = Response<DependencyBody>;
    type Error = BoxError;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, BoxError>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        Box::pin(self.0.clone().send(request))
    }
}
