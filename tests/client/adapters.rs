//! The HTTP clients that the socket tests run through. To add one, write a function like
//! [`hyper`] and name it in `on_sockets!`.

use http::{Request, Response};
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::TokioExecutor,
};
use tower::{
    Layer, service_fn,
    util::{BoxCloneSyncService, MapResponse},
};
use tower_steady::{CallOptions, Error, Policy, Stack, http::Body};

use crate::wire::client_tls;

/// A stack over a real client. Its responses keep their reports.
pub(crate) type Client = BoxCloneSyncService<Request<Body>, Response<Body>, Error>;

/// One client library, speaking one version of HTTP.
#[derive(Clone, Copy)]
pub(crate) struct Via {
    pub(crate) adapter: fn(Stack, bool) -> Client,
    pub(crate) is_reqwest: bool,
    pub(crate) http2: bool,
}

impl Via {
    pub(crate) fn client(self, policy: Policy) -> Client {
        (self.adapter)(policy.build().unwrap(), self.http2)
    }
}

pub(crate) fn hyper(stack: Stack, http2: bool) -> Client {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let tls = HttpsConnectorBuilder::new().with_tls_config(client_tls()).https_or_http();
    let connector = tls.enable_http1().wrap_connector(tcp);
    let transport =
        legacy::Client::builder(TokioExecutor::new()).http2_only(http2).build(connector);
    Client::new(MapResponse::new(stack.layer(transport), |response: Response<_>| {
        response.map(Body::new)
    }))
}

pub(crate) fn reqwest_builder() -> reqwest::ClientBuilder {
    reqwest::Client::builder().no_proxy().tls_backend_preconfigured(client_tls())
}

pub(crate) fn reqwest(stack: Stack, http2: bool) -> Client {
    let client = stack.reqwest(speaking(http2)).unwrap();
    over_reqwest(move |request, options| {
        let client = client.clone();
        async move { client.execute(request, options).await }
    })
}

pub(crate) fn middleware(stack: Stack, http2: bool) -> Client {
    let transport = tower_steady::reqwest::transport(speaking(http2)).unwrap();
    let client = reqwest_middleware::ClientBuilder::new(transport);
    let client = client.with(stack.reqwest_middleware()).build();
    over_reqwest(move |request, options| {
        let (client, mut extensions) = (client.clone(), http::Extensions::new());
        options.map(|options| extensions.insert(options));
        async move {
            let result = client.execute_with_extensions(request, &mut extensions).await;
            result.map_err(|error| match error {
                reqwest_middleware::Error::Middleware(error) => error.downcast().unwrap(),
                reqwest_middleware::Error::Reqwest(error) => panic!("no report: {error}"),
            })
        }
    })
}

/// Like hyper's client, it follows no redirect.
fn speaking(http2: bool) -> reqwest::ClientBuilder {
    let builder = reqwest_builder().redirect(reqwest::redirect::Policy::none());
    if http2 { builder.http2_prior_knowledge() } else { builder.http1_only() }
}

fn over_reqwest<F: Future<Output = Result<reqwest::Response, Error>> + Send + 'static>(
    execute: impl Fn(reqwest::Request, Option<CallOptions>) -> F + Clone + Send + Sync + 'static,
) -> Client {
    Client::new(service_fn(move |request: Request<Body>| {
        let options = request.extensions().get().cloned();
        let request = request
            .map(|body| body.to_bytes().map_or_else(|| reqwest::Body::wrap(body), Into::into));
        let call = execute(request.try_into().unwrap(), options);
        async { Ok(Response::from(call.await?).map(Body::new)) }
    }))
}

/// Makes tests of each `async fn name(via: Via)`: one for every adapter and listed version.
macro_rules! on_sockets {
    ($versions:tt: $($test:ident),+ $(,)?) => {
        $(mod $test {
            on_sockets!(@adapter hyper, $test, $versions);
            on_sockets!(@adapter reqwest, $test, $versions);
            on_sockets!(@adapter middleware, $test, $versions);
        })+
    };
    (@adapter $adapter:ident, $test:ident, [$($version:ident),+]) => {
        mod $adapter {
            $(#[tokio::test]
            async fn $version() {
                let http2 = stringify!($version) == "http2";
                let is_reqwest = stringify!($adapter) != "hyper";
                let adapter = $crate::adapters::$adapter;
                let via = $crate::adapters::Via { adapter, is_reqwest, http2 };
                let test = tokio::time::timeout($crate::support::secs(60), super::super::$test(via));
                test.await.expect("the test hung");
            })+
        }
    };
}
