//! Each client library inside a stack, set up as its users set it up.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use http::Request;
use http_body_util::BodyExt;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use tonic::{client::Grpc, transport::Channel};
use tonic_prost::ProstCodec;
use tower::Layer;
use tower_steady::{Backoff, Outcome, OutcomeExt, Policy, SteadyChannel, http::Body};
use tower_steady_tests::ms;

pub(crate) fn policy(keyed: bool) -> Policy {
    let policy = Policy::new("shop").backoff(Backoff { base: ms(2), ..Backoff::default() });
    if keyed { policy.dedupe_window(Duration::from_secs(3600)).keyed("/") } else { policy }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Library {
    Hyper,
    Reqwest,
    /// reqwest-middleware, on a client that the stack cannot see into.
    Middleware,
    Tonic,
}

/// POSTs a body to a path.
pub(crate) type Caller =
    Arc<dyn Fn(String, &'static str) -> BoxFuture<'static, Outcome> + Send + Sync>;

impl Library {
    pub(crate) fn caller(self, policy: Policy, address: SocketAddr, http2: bool) -> Caller {
        let stack = policy.build().unwrap();
        let url = move |path| format!("http://{address}{path}");
        match self {
            Self::Hyper => {
                let client = stack.layer(hyper(http2));
                Arc::new(move |path, body| {
                    let call =
                        client.send(Request::post(url(path)).body(Body::from(body)).unwrap());
                    Box::pin(async move {
                        let result = call.await;
                        let outcome = result.outcome();
                        if let Ok(response) = result {
                            _ = response.collect().await;
                        }
                        outcome
                    })
                })
            }
            Self::Reqwest => {
                let client = stack.reqwest(reqwest(http2)).unwrap();
                Arc::new(move |path, body| {
                    client.post(url(path)).body(body).send().map(|result| result.outcome()).boxed()
                })
            }
            Self::Middleware => {
                // reqwest would itself repeat a refused stream, out of any middleware's reach.
                let reqwest = |http2| reqwest(http2).retry(reqwest::retry::never());
                let client =
                    reqwest_middleware::ClientBuilder::new(reqwest(http2).build().unwrap());
                let client = client.with(stack.reqwest_middleware()).build();
                Arc::new(move |path, body| {
                    client.post(url(path)).body(body).send().map(|result| result.outcome()).boxed()
                })
            }
            Self::Tonic => {
                let client = tonic(&stack, address);
                Arc::new(move |path, body| {
                    let mut client = client.clone();
                    Box::pin(async move {
                        client.ready().await.unwrap();
                        let request = tonic::Request::new(body.to_owned());
                        let codec = ProstCodec::<String, String>::default();
                        client.unary(request, path.parse().unwrap(), codec).await.outcome()
                    })
                })
            }
        }
    }
}

pub(crate) fn hyper<B>(http2: bool) -> Client<HttpConnector, B>
where
    B: http_body::Body<Data: Send> + Send,
{
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    Client::builder(TokioExecutor::new()).http2_only(http2).build(connector)
}

pub(crate) fn tonic(
    stack: &tower_steady::Stack,
    address: SocketAddr,
) -> Grpc<SteadyChannel<Channel>> {
    Grpc::new(
        stack.tonic(Channel::from_shared(format!("http://{address}")).unwrap().connect_lazy()),
    )
}

fn reqwest(http2: bool) -> reqwest::ClientBuilder {
    #[expect(deprecated, reason = "no connection here uses TLS")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let builder = reqwest::Client::builder().no_proxy().tls_certs_only([]);
    if http2 { builder.http2_prior_knowledge() } else { builder }
}
