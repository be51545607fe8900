use std::{net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::stream::{self, StreamExt};
use http::{HeaderMap, Request, Response, Uri, Version};
use http_body::{Body, Frame};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::Incoming;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use tokio::time::{sleep, timeout};
use tower::{BoxError, Service, service_fn};

use crate::{Fault, Injected, Seen, Server, script::Script, serve};

type BoxBody = UnsyncBoxBody<Bytes, BoxError>;

/// The most of one body that the log keeps.
const LOGGED_BODY: usize = 16 << 20;
/// A body that is silent this long is taken for an open stream, whose end will not come.
const OPEN_STREAM: Duration = Duration::from_secs(1);
/// Lets the start of a reply leave, since hyper discards what is unsent when a body fails.
const FLUSH: Duration = Duration::from_millis(20);

/// A loopback proxy that plays a script of faults, one to each request.
///
/// It speaks HTTP/1.1 and HTTP/2 without TLS, forwards each request in the version that it came
/// in, and streams bodies and trailers both ways, so it carries gRPC too. If the service behind
/// it is unreachable, the exchange breaks.
///
/// ```
/// # use axum::{Router, body::Body, routing::post};
/// # use http::Request;
/// # use hyper_util::{client::legacy::Client, rt::TokioExecutor};
/// # use tower_steady_test::{Fault, Proxy};
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
/// # let client = Client::builder(TokioExecutor::new()).build_http();
/// let app = Router::new().route("/charges", post("charged"));
/// let proxy = Proxy::to_service(app, [Fault::DropReply, Fault::status(503)]);
/// let charge = || Request::post(proxy.url("/charges")).body(Body::from("10 EUR"));
///
/// assert!(client.request(charge()?).await.is_err());
/// assert_eq!(client.request(charge()?).await?.status(), 503);
/// assert_eq!(client.request(charge()?).await?.status(), 200);
/// assert_eq!(proxy.seen()[0].request.body(), "10 EUR");
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "the proxy stops when this is dropped"]
pub struct Proxy {
    front: Server,
    script: Arc<Script<Request<Vec<u8>>>>,
    _behind: Option<Server>,
}

impl Proxy {
    /// Fronts the server at `address`.
    ///
    /// # Panics
    ///
    /// As [`serve`] does.
    pub fn to_address(
        address: SocketAddr,
        faults: impl IntoIterator<Item = Fault, IntoIter: Send + 'static>,
    ) -> Self {
        let script = Arc::new(Script::new(faults.into_iter()));
        let hop = Arc::new(Hop {
            address,
            script: script.clone(),
            http1: client(false),
            http2: client(true),
        });
        let front = serve(service_fn(move |request| hop.clone().handle(request)));
        Self { front, script, _behind: None }
    }

    /// Serves `service` on a port of its own, and fronts that.
    ///
    /// # Panics
    ///
    /// As [`serve`] does.
    pub fn to_service<S, B>(
        service: S,
        faults: impl IntoIterator<Item = Fault, IntoIter: Send + 'static>,
    ) -> Self
    where
        S: Service<Request<Incoming>, Response = Response<B>> + Clone + Send + 'static,
        S::Error: Into<BoxError>,
        S::Future: Send,
        B: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
    {
        let behind = serve(service);
        let proxy = Self::to_address(behind.address(), faults);
        Self { _behind: Some(behind), ..proxy }
    }

    /// Where the proxy listens.
    pub fn address(&self) -> SocketAddr {
        self.front.address()
    }

    /// The URL of `path` through the proxy. `path` is empty or starts with `/`.
    pub fn url(&self, path: &str) -> String {
        self.front.url(path)
    }

    /// Replaces the rest of the script.
    pub fn inject(&self, faults: impl IntoIterator<Item = Fault, IntoIter: Send + 'static>) {
        self.script.replace(faults.into_iter());
    }

    /// Every request so far, oldest first.
    pub fn seen(&self) -> Vec<Seen> {
        let freeze = |Seen { request, fault, at }: Seen<Request<Vec<u8>>>| Seen {
            request: request.map(Bytes::from),
            fault,
            at,
        };
        self.script.seen().into_iter().map(freeze).collect()
    }

    /// Waits until the heads of `count` requests have arrived in all.
    pub async fn wait_for(&self, count: usize) {
        self.script.wait_for(count).await;
    }

    /// How many connections the proxy has accepted.
    pub fn connections(&self) -> usize {
        self.front.connections()
    }

    /// Closes every connection, and refuses new ones until [`come_up`](Self::come_up).
    pub async fn go_down(&mut self) {
        self.front.go_down().await;
    }

    /// Accepts connections again, on the same port.
    pub fn come_up(&mut self) {
        self.front.come_up();
    }
}

struct Hop {
    address: SocketAddr,
    script: Arc<Script<Request<Vec<u8>>>>,
    http1: Client<HttpConnector, BoxBody>,
    http2: Client<HttpConnector, BoxBody>,
}

impl Hop {
    async fn handle(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<BoxBody>, BoxError> {
        let (fault, request) = self.admit(request);
        match fault {
            Fault::Pass => self.deliver(request).await,
            Fault::Refuse => Err(h2::Error::from(h2::Reason::REFUSED_STREAM).into()),
            Fault::Reset => {
                drain(request.into_body()).await;
                Err(Injected(fault).into())
            }
            Fault::Answer(reply) => {
                drain(request.into_body()).await;
                Ok(Response::from(reply).map(|data| whole(data, None)))
            }
            Fault::DropReply => {
                drain(self.deliver(request).await?.into_body()).await;
                Err(Injected(fault).into())
            }
            Fault::ReplaceReply(reply) => {
                drain(self.deliver(request).await?.into_body()).await;
                Ok(Response::from(reply).map(|data| whole(data, None)))
            }
            Fault::CutBody => {
                let (head, body) = self.deliver(request).await?.into_parts();
                Ok(Response::from_parts(head, cut(drain(body).await)))
            }
            Fault::DeliverTwice => {
                let (head, body) = request.into_parts();
                let body = body.collect().await?;
                let (trailers, data) = (body.trailers().cloned(), body.to_bytes());
                let first = whole(data.clone(), trailers.clone());
                if let Ok(reply) = self.deliver(Request::from_parts(head.clone(), first)).await {
                    drain(reply.into_body()).await;
                }
                self.deliver(Request::from_parts(head, whole(data, trailers))).await
            }
            Fault::Stall(time) => {
                sleep(time).await;
                self.deliver(request).await
            }
            Fault::StallReply(time) => {
                let result = self.deliver(request).await;
                sleep(time).await;
                result
            }
        }
    }

    /// Logs the head now, and the body as it is read.
    fn admit(&self, request: Request<Incoming>) -> (Fault, Request<BoxBody>) {
        let (head, body) = request.into_parts();
        let (place, fault) = self.script.admit(Request::from_parts(head.clone(), Vec::new()));
        let script = self.script.clone();
        let body = body.inspect_frame(move |frame| {
            script.amend(place, |logged| {
                if let Some(data) = frame.data_ref() {
                    append(logged.body_mut(), data);
                } else if let Some(trailers) = frame.trailers_ref() {
                    logged.extensions_mut().insert(trailers.clone());
                }
            });
        });
        (fault, Request::from_parts(head, boxed(body)))
    }

    async fn deliver(&self, mut request: Request<BoxBody>) -> Result<Response<BoxBody>, BoxError> {
        *request.uri_mut() = uri_at(self.address, request.uri())?;
        let client = if request.version() == Version::HTTP_2 { &self.http2 } else { &self.http1 };
        // Only the text is kept: hyper would pass on a `REFUSED_STREAM` that it found in the
        // chain, though a first copy may have been delivered.
        let response = client.request(request).await.map_err(|error| error.to_string())?;
        Ok(response.map(boxed))
    }
}

pub(crate) fn client<B: Body<Data: Send> + Send>(http2: bool) -> Client<HttpConnector, B> {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    Client::builder(TokioExecutor::new()).http2_only(http2).build(connector)
}

pub(crate) fn uri_at(address: SocketAddr, uri: &Uri) -> http::Result<Uri> {
    let path = uri.path_and_query().map_or("/", |path| path.as_str());
    Uri::builder().scheme("http").authority(address.to_string()).path_and_query(path).build()
}

fn boxed(body: impl Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static) -> BoxBody {
    body.map_err(Into::into).boxed_unsync()
}

fn whole(data: Bytes, trailers: Option<HeaderMap>) -> BoxBody {
    match trailers {
        None => boxed(Full::new(data)),
        Some(trailers) => {
            let frames = [Frame::data(data), Frame::trailers(trailers)];
            boxed(StreamBody::new(stream::iter(frames.map(Ok::<_, BoxError>))))
        }
    }
}

fn cut(mut data: Vec<u8>) -> BoxBody {
    data.truncate(data.len() / 2);
    let failure = async {
        sleep(FLUSH).await;
        Err(Injected(Fault::CutBody))
    };
    let start = stream::iter([Ok(Frame::data(data.into()))]);
    boxed(StreamBody::new(start.chain(stream::once(failure))))
}

/// Reads `body` until it ends, fails or falls silent.
async fn drain(mut body: BoxBody) -> Vec<u8> {
    let mut kept = Vec::new();
    while let Ok(Some(Ok(frame))) = timeout(OPEN_STREAM, body.frame()).await {
        append(&mut kept, frame.data_ref().map_or(&[], |data| data));
    }
    kept
}

fn append(kept: &mut Vec<u8>, data: &[u8]) {
    kept.extend_from_slice(&data[..data.len().min(LOGGED_BODY - kept.len())]);
}
