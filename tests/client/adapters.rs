//! The HTTP clients that the socket tests run through. To add one, write a function like
//! [`hyper`] and name it in `on_sockets!`.

use http::{Request, Response};
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::TokioExecutor,
};
use tower::{
    Layer,
    util::{BoxCloneSyncService, MapResponse},
};
use tower_steady::{Error, Policy, Stack, http::Body};

use crate::wire::client_tls;

/// A stack over a real client. Its responses keep their reports.
pub(crate) type Client = BoxCloneSyncService<Request<Body>, Response<Body>, Error>;

/// One client library, speaking one version of HTTP.
#[derive(Clone, Copy)]
pub(crate) struct Via {
    pub(crate) adapter: fn(Stack, bool) -> Client,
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

/// Makes tests of each `async fn name(via: Via)`: one for every adapter and listed version.
macro_rules! on_sockets {
    ($versions:tt: $($test:ident),+ $(,)?) => {
        $(mod $test {
            on_sockets!(@adapter hyper, $test, $versions);
        })+
    };
    (@adapter $adapter:ident, $test:ident, [$($version:ident),+]) => {
        mod $adapter {
            $(#[tokio::test]
            async fn $version() {
                let http2 = stringify!($version) == "http2";
                let via = $crate::adapters::Via { adapter: $crate::adapters::$adapter, http2 };
                let test = tokio::time::timeout($crate::support::secs(60), super::super::$test(via));
                test.await.expect("the test hung");
            })+
        }
    };
}
