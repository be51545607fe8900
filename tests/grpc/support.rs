//! A tonic server that follows a script, and a client that is what a generated one would be.

use std::{
    collections::VecDeque,
    convert::Infallible,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{Stream, StreamExt, stream};
use tokio::time::{Instant, sleep};
use tonic::{
    Code, IntoRequest, Request, Response, Status, Streaming,
    codegen::BoxStream,
    metadata::MetadataMap,
    service::Routes,
    transport::{Channel, Server, server::TcpIncoming},
};
use tonic_prost::ProstCodec;
use tower::service_fn;
use tower_steady::{Backoff, Outcome, OutcomeExt, Policy, Safety, Stack, SteadyChannel, Stop};
pub(crate) use tower_steady_tests::ms;

pub(crate) const GET: &str = "/test.Ledger/Get";
pub(crate) const PUT: &str = "/test.Ledger/Put";
pub(crate) const POST: &str = "/test.Ledger/Post";
/// A method of which nothing is declared.
pub(crate) const SEND: &str = "/test.Ledger/Send";

pub(crate) const LONG: Duration = Duration::from_secs(20);
pub(crate) const UNKNOWN: Outcome = Outcome::Unknown { key: None };

pub(crate) fn policy() -> Policy {
    Policy::new("ledger")
        .backoff(Backoff { base: ms(1), ..Backoff::default() })
        .dedupe_window(Duration::from_secs(3600))
        .safety(GET, Safety::Read)
        .safety(PUT, Safety::Repeatable)
        .keyed(POST)
}

pub(crate) fn summary(result: &impl OutcomeExt) -> (Outcome, u32, Option<Stop>) {
    let report = result.report();
    (report.outcome, report.attempts, report.stop)
}

/// A status with this metadata.
pub(crate) fn status(code: Code, metadata: &[(&'static str, &str)]) -> Status {
    let mut status = Status::new(code, "as scripted");
    for (name, value) in metadata {
        status.metadata_mut().insert(*name, value.parse().unwrap());
    }
    status
}

/// How the server answers one attempt. When the script is over, it echoes each message.
#[derive(Clone)]
pub(crate) enum Step {
    /// With a status alone.
    Fail(Status),
    /// With a head, this many messages, and then a status.
    FailAfter(usize, Status),
    /// Never.
    Hang,
    /// With a head, this many messages, and no end.
    HangAfter(usize),
}

pub(crate) fn fail(code: Code) -> Step {
    Step::Fail(status(code, &[]))
}

pub(crate) fn fail_after(messages: usize, code: Code) -> Step {
    Step::FailAfter(messages, status(code, &[]))
}

#[derive(Clone)]
pub(crate) struct Seen {
    pub(crate) metadata: MetadataMap,
    pub(crate) message: String,
    pub(crate) at: Instant,
}

impl Seen {
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.metadata.get(name).map(|value| value.to_str().unwrap())
    }

    pub(crate) fn timeout(&self) -> Option<Duration> {
        let text = self.header("grpc-timeout")?;
        let (amount, unit) = text.split_at(text.len() - 1);
        let nanos = 1000_u64.pow("numS".find(unit).unwrap() as u32);
        Some(Duration::from_nanos(amount.parse::<u64>().unwrap() * nanos))
    }
}

#[derive(Clone)]
pub(crate) struct Script(Arc<Mutex<(VecDeque<Step>, Vec<Seen>)>>);

impl Script {
    pub(crate) fn new(steps: impl IntoIterator<Item = Step>) -> Self {
        Self(Arc::new(Mutex::new((steps.into_iter().collect(), Vec::new()))))
    }

    pub(crate) fn seen(&self) -> Vec<Seen> {
        self.0.lock().unwrap().1.clone()
    }

    pub(crate) fn routes(&self) -> axum::Router {
        let script = self.clone();
        routes(move |request| script.clone().answer(request))
    }

    /// Starts a tonic server, and gives a client of it.
    pub(crate) fn client(&self, policy: Policy) -> Client {
        Client::new(policy, listen(self.routes()))
    }

    async fn answer(self, request: Request<Streaming<String>>) -> Answer {
        let (metadata, _, mut rest) = request.into_parts();
        let message = rest.message().await?.unwrap_or_default();
        let step = {
            let (steps, seen) = &mut *self.0.lock().unwrap();
            seen.push(Seen { metadata, message: message.clone(), at: Instant::now() });
            steps.pop_front()
        };
        let numbered = |count| stream::iter((1..=count).map(|number| Ok(format!("m{number}"))));
        Ok(Response::new(match step {
            None => stream::iter([Ok(message)]).chain(rest).boxed(),
            Some(Step::Fail(status)) => return Err(status),
            Some(Step::FailAfter(count, status)) => {
                numbered(count).chain(stream::iter([Err(status)])).boxed()
            }
            Some(Step::Hang) => {
                sleep(LONG).await;
                return Err(Status::internal("nobody gave up"));
            }
            Some(Step::HangAfter(count)) => numbered(count).chain(stream::pending()).boxed(),
        }))
    }
}

pub(crate) type Answer = Result<Response<BoxStream<String>>, Status>;

/// Serves every method with `handler`.
pub(crate) fn routes<F: Future<Output = Answer> + Send + 'static>(
    handler: impl Fn(Request<Streaming<String>>) -> F + Clone + Send + Sync + 'static,
) -> axum::Router {
    axum::Router::new().fallback_service(service_fn(move |request: axum::extract::Request| {
        let (handler, mut grpc) =
            (handler.clone(), tonic::server::Grpc::new(ProstCodec::default()));
        async move { Ok::<_, Infallible>(grpc.streaming(service_fn(handler), request).await) }
    }))
}

pub(crate) fn bind() -> (SocketAddr, TcpIncoming) {
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap().with_nodelay(Some(true));
    (incoming.local_addr().unwrap(), incoming)
}

/// Starts a tonic server.
pub(crate) fn listen(routes: axum::Router) -> SocketAddr {
    let (address, incoming) = bind();
    tokio::spawn(Server::builder().add_routes(Routes::from(routes)).serve_with_incoming(incoming));
    address
}

pub(crate) fn channel(address: SocketAddr) -> Channel {
    Channel::from_shared(format!("http://{address}")).unwrap().connect_lazy()
}

#[derive(Clone)]
pub(crate) struct Client {
    pub(crate) stack: Stack,
    grpc: tonic::client::Grpc<SteadyChannel<Channel>>,
}

impl Client {
    pub(crate) fn new(policy: Policy, address: SocketAddr) -> Self {
        let stack = policy.build().unwrap();
        Self { grpc: tonic::client::Grpc::new(stack.tonic(channel(address))), stack }
    }

    pub(crate) async fn unary(
        &self,
        method: &str,
        request: impl IntoRequest<String>,
    ) -> Result<Response<String>, Status> {
        let mut grpc = self.grpc.clone();
        grpc.ready().await?;
        grpc.unary(request.into_request(), method.parse().unwrap(), ProstCodec::default()).await
    }

    pub(crate) async fn call(&self, method: &str) -> Result<Response<String>, Status> {
        self.unary(method, "an entry of 20 bytes".to_owned()).await
    }

    pub(crate) async fn streaming(
        &self,
        method: &str,
        request: Request<impl Stream<Item = String> + Send + 'static>,
    ) -> Result<Response<Streaming<String>>, Status> {
        let mut grpc = self.grpc.clone();
        grpc.ready().await?;
        grpc.streaming(request, method.parse().unwrap(), ProstCodec::default()).await
    }

    /// The messages of a server's stream, and the one error that ends it.
    pub(crate) async fn until_error(&self, method: &str) -> (Vec<String>, Status) {
        let request = Request::new(stream::iter([String::new()]));
        let mut stream = self.streaming(method, request).await.unwrap().into_inner();
        let mut messages = Vec::new();
        loop {
            match stream.message().await {
                Ok(message) => messages.push(message.expect("the stream ended well")),
                Err(status) => return (messages, status),
            }
        }
    }
}
