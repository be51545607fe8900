//! Replicas of one name, and a client of them for each transport.
#![expect(deprecated, reason = "loopback tests need no post-quantum keys")]

use std::{
    convert::Infallible,
    future::ready,
    net::SocketAddr,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use futures_util::{FutureExt, future::BoxFuture};
use http::{Request, Response, header::HOST};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use rcgen::{CertifiedKey, KeyPair};
use rustls::{ClientConfig, RootCertStore, ServerConfig, pki_types::PrivateKeyDer};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinHandle,
    time::sleep,
};
use tokio_rustls::TlsAcceptor;
use tonic::transport::Channel;
use tower::{Layer, ServiceExt, util::MapRequest};
use tower_steady::{Endpoint, Endpoints, OutcomeExt, PerEndpoint, Policy, Report, Safety};
pub(crate) use tower_steady_tests::ms;

pub(crate) const NAME: &str = "localhost";
pub(crate) const READ: &str = "/test.Orders/Get";

pub(crate) static IDENTITY: LazyLock<CertifiedKey<KeyPair>> = LazyLock::new(|| certificate(NAME));
/// Trusted too, but made out to the address.
pub(crate) static MISNAMED: LazyLock<CertifiedKey<KeyPair>> =
    LazyLock::new(|| certificate("127.0.0.1"));

fn certificate(name: &str) -> CertifiedKey<KeyPair> {
    _ = rustls::crypto::ring::default_provider().install_default();
    rcgen::generate_simple_self_signed([name.to_owned()]).unwrap()
}

fn client_tls() -> ClientConfig {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates([&IDENTITY, &MISNAMED].map(|root| root.cert.der().clone()));
    ClientConfig::builder().with_root_certificates(roots).with_no_client_auth()
}

/// What becomes of a replica's open connections.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Loss {
    /// They stay open, and nothing is read.
    Silent,
    /// Each is reset when it is next written to, as by a NAT that has forgotten it.
    Reset,
}

#[derive(Default)]
pub(crate) struct Counts {
    pub(crate) served: AtomicUsize,
    pub(crate) open: AtomicUsize,
}

/// Answers HTTP and gRPC requests that are addressed to [`NAME`].
pub(crate) struct Replica {
    pub(crate) address: SocketAddr,
    pub(crate) counts: Arc<Counts>,
    loss: watch::Sender<Loss>,
    listener: JoinHandle<()>,
}

impl Replica {
    pub(crate) async fn start(identity: Option<&CertifiedKey<KeyPair>>) -> Self {
        let tls = identity.map(|identity| {
            let key = PrivateKeyDer::Pkcs8(identity.signing_key.serialize_der().into());
            let config = ServerConfig::builder().with_no_client_auth();
            let config = config.with_single_cert(vec![identity.cert.der().clone()], key);
            TlsAcceptor::from(Arc::new(config.unwrap()))
        });
        let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, counts) = (socket.local_addr().unwrap(), Arc::<Counts>::default());
        let loss = watch::Sender::new(Loss::Silent);
        let (shared, losses) = (counts.clone(), loss.clone());
        let listener = tokio::spawn(async move {
            while let Ok((stream, _)) = socket.accept().await {
                tokio::spawn(connection(stream, tls.clone(), shared.clone(), losses.subscribe()));
            }
        });
        Self { address, counts, loss, listener }
    }

    pub(crate) fn served(&self) -> usize {
        self.counts.served.load(Relaxed)
    }

    /// New connections still work.
    pub(crate) async fn lose_connections(&self, loss: Loss) {
        self.loss.send_replace(loss);
        self.loss.closed().await;
    }

    pub(crate) async fn stop_listening(&mut self) {
        self.listener.abort();
        _ = (&mut self.listener).await;
    }
}

async fn connection(
    mut stream: TcpStream,
    tls: Option<TlsAcceptor>,
    counts: Arc<Counts>,
    mut losses: watch::Receiver<Loss>,
) {
    counts.open.fetch_add(1, Relaxed);
    stream.set_nodelay(true).unwrap();
    let serving = async {
        match tls {
            Some(tls) => serve(tls.accept(&mut stream).await.ok()?, counts.clone()).await,
            None => serve(&mut stream, counts.clone()).await,
        }
    };
    let loss = tokio::select! {
        _ = serving => None,
        Ok(()) = losses.changed() => Some(*losses.borrow()),
    };
    drop(losses);
    match loss {
        Some(Loss::Silent) => sleep(ms(60_000)).await,
        // Closing a socket with unread data resets it.
        Some(Loss::Reset) => _ = stream.peek(&mut [0]).await,
        None => {}
    }
    counts.open.fetch_sub(1, Relaxed);
}

async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin, counts: Arc<Counts>) -> Option<()> {
    // hyper wants a stream that it owns.
    let (near, mut far) = tokio::io::duplex(1 << 16);
    let answer = hyper::service::service_fn(move |request: Request<_>| {
        let host = request.headers().get(HOST).map(|host| host.to_str().unwrap());
        let is_named = host.or(request.uri().host()).is_some_and(|host| host.starts_with(NAME));
        counts.served.fetch_add(1, Relaxed);
        let response = Response::builder().status(if is_named { 200 } else { 421 });
        let response = response.header("content-type", "application/grpc");
        let response = response.header("grpc-status", "0").body(String::new());
        sleep(ms(5)).map(|()| Ok::<_, Infallible>(response.unwrap()))
    });
    let (server, mut stream) = (auto::Builder::new(TokioExecutor::new()), stream);
    tokio::select! {
        served = server.serve_connection(TokioIo::new(near), answer) => served.ok(),
        _ = tokio::io::copy_bidirectional(&mut stream, &mut far) => None,
    }
}

/// [`NAME`], standing for the addresses of these replicas.
pub(crate) async fn resolved(scheme: &str, addresses: Vec<SocketAddr>) -> Endpoints {
    let endpoints = Endpoints::new([format!("{scheme}://{NAME}")]).unwrap();
    let endpoints = endpoints.resolving_with(move |_, _| ready(Ok(addresses.clone())));
    // This starts the lookup, as a call would.
    std::future::poll_fn(|cx| tower_steady::retry::Balancer::poll_ready(&endpoints, cx)).await;
    while !endpoints.status()[0].endpoint.is_resolved() {
        sleep(ms(1)).await;
    }
    endpoints
}

pub(crate) fn policy(endpoints: &Endpoints) -> Policy {
    Policy::new("orders")
        .deadline(ms(8_000))
        .safety(READ, Safety::Read)
        .endpoints(endpoints.clone())
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Transport {
    Hyper,
    Reqwest,
    Tonic,
}

pub(crate) const TRANSPORTS: [Transport; 3] =
    [Transport::Hyper, Transport::Reqwest, Transport::Tonic];

/// Posts to a path.
pub(crate) type Client = Box<dyn Fn(&'static str) -> BoxFuture<'static, Report>>;

fn connector(
    endpoint: &Endpoint,
) -> HttpsConnector<MapRequest<HttpConnector, impl FnMut(http::Uri) -> http::Uri + Clone + use<>>> {
    let (mut tcp, address) = (HttpConnector::new(), endpoint.address_uri());
    tcp.enforce_http(false);
    let tls = HttpsConnectorBuilder::new().with_tls_config(client_tls()).https_or_http();
    tls.enable_http1().wrap_connector(tcp.map_request(move |_| address.clone()))
}

impl Transport {
    pub(crate) fn client(self, policy: Policy) -> Client {
        let stack = policy.build().unwrap();
        match self {
            Self::Hyper => {
                let client = stack.layer(PerEndpoint::new(|endpoint| {
                    Ok(legacy::Client::builder(TokioExecutor::new()).build(connector(endpoint)))
                }));
                Box::new(move |path| {
                    let request = Request::post(path).body(String::new()).unwrap();
                    client.send(request).map(|result| result.report()).boxed()
                })
            }
            Self::Reqwest => {
                let builder = || {
                    reqwest::Client::builder().no_proxy().tls_backend_preconfigured(client_tls())
                };
                let client = stack.reqwest_per_endpoint(builder).unwrap();
                Box::new(move |path| {
                    client
                        .post(format!("http://orders{path}"))
                        .send()
                        .map(|result| result.report())
                        .boxed()
                })
            }
            Self::Tonic => {
                let channel = stack.tonic(PerEndpoint::new(|endpoint| {
                    // The connector does the TLS, so tonic is told of none.
                    let uri = endpoint.uri().clone();
                    let builder = Channel::builder(format!("http://{NAME}").parse()?);
                    let connector = connector(endpoint).map_request(move |_| uri.clone());
                    Ok(builder.connect_with_connector_lazy(connector))
                }));
                Box::new(move |path| {
                    let request = Request::post(path).header("content-type", "application/grpc");
                    let call = channel.clone().oneshot(request.body(Default::default()).unwrap());
                    call.map(|result| match result {
                        Ok(response) => response.report(),
                        Err(status) => status.report(),
                    })
                    .boxed()
                })
            }
        }
    }
}
