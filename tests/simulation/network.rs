//! hyper on turmoil's sockets, with each attempt noted as it leaves and as it arrives.

use std::{
    io,
    net::Ipv4Addr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use http::{HeaderMap, Request, Response};
use hyper::{
    body::Incoming,
    rt::{Executor, Read, ReadBufCursor, Write},
    server::conn::{http1, http2},
};
use hyper_util::{
    client::legacy::{
        self, Client,
        connect::{Connected, Connection},
    },
    rt::TokioIo,
};
use tower::{BoxError, Service, ServiceExt, service_fn, util::BoxCloneSyncService};
use tower_steady::http::{Body, headers::IDEMPOTENCY_KEY};
use turmoil::net::{TcpListener, TcpStream};

use crate::{
    ledger::Attempt,
    world::{Plant, World, now},
};

pub(crate) const CALL: &str = "simulated-call";
const ATTEMPT: &str = "simulated-attempt";
const PORT: u16 = 80;

pub(crate) type Transport = BoxCloneSyncService<Request<Body>, Response<Incoming>, legacy::Error>;

pub(crate) fn number(headers: &HeaderMap, name: &str) -> Option<usize> {
    headers.get(name)?.to_str().ok()?.parse().ok()
}

/// A pooled client, each of whose connections goes to any one of `hosts`.
pub(crate) fn transport(world: Arc<World>, hosts: &'static [&'static str]) -> Transport {
    let dice = world.clone();
    let connect = service_fn(move |_| {
        let connecting = TcpStream::connect((dice.pick(hosts), PORT));
        Box::pin(async { connecting.await.map(|stream| Socket(TokioIo::new(stream))) })
    });
    let client = Client::builder(InOrder).http2_only(world.http2).build(connect);
    Transport::new(service_fn(move |mut request: Request<Body>| {
        let call = number(request.headers(), CALL).expect("every call is numbered");
        let attempt = world.ledger().attempts.len();
        world.ledger().attempts.push(Attempt { call, sent: now(), arrived: false });
        world.ledger().calls[call].last_was_refused = false;
        let in_flight = world.ledger().calls[call].in_flight.clone();
        if Arc::strong_count(&in_flight) > 2 {
            world.ledger().count("hedge");
        }
        world.tell(format_args!("call {call} sends attempt {attempt}"));
        request.headers_mut().insert(ATTEMPT, attempt.into());
        if world.plant == Some(Plant::NewKeyPerAttempt)
            && let Some(key) = request.headers_mut().get_mut(IDEMPOTENCY_KEY)
        {
            *key = attempt.into();
        }
        let (world, sending) = (world.clone(), client.request(request));
        async move {
            let result = sending.await;
            drop(in_flight);
            let status = result.as_ref().map(Response::status).map_err(ToString::to_string);
            world.tell(format_args!("attempt {attempt} gets {status:?}"));
            world.ledger().calls[call].last_was_refused =
                result.as_ref().is_err_and(legacy::Error::is_connect);
            result
        }
    }))
}

/// Serves until the host crashes. It refuses connections while it starts.
pub(crate) async fn listen<S, B>(world: Arc<World>, service: S) -> turmoil::Result
where
    S: Service<Request<Incoming>, Response = Response<B>> + Clone + Send + 'static,
    S: Service<Request<Incoming>, Error: Into<BoxError>, Future: Send>,
    B: http_body::Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
{
    if !now().is_zero() {
        tokio::time::sleep(world.millis(0..400)).await;
    }
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, PORT)).await?;
    loop {
        let socket = TokioIo::new(listener.accept().await?.0);
        let (http2, world, service) = (world.http2, world.clone(), service.clone());
        let service = hyper::service::service_fn(move |request: Request<Incoming>| {
            let attempt = number(request.headers(), ATTEMPT).expect("every attempt is numbered");
            world.ledger().attempts[attempt].arrived = true;
            world.tell(format_args!("attempt {attempt} arrives"));
            service.clone().map_err(Into::<BoxError>::into).oneshot(request)
        });
        if http2 {
            InOrder.execute(http2::Builder::new(InOrder).serve_connection(socket, service));
        } else {
            InOrder.execute(http1::Builder::new().serve_connection(socket, service));
        }
    }
}

/// Spawns local tasks, which a crash drops in a fixed order. Other tasks go by their ids, which
/// differ from run to run, and so would the order in which sockets close.
#[derive(Clone)]
struct InOrder;

impl<F: Future + 'static> Executor<F> for InOrder {
    fn execute(&self, task: F) {
        tokio::task::spawn_local(task);
    }
}

struct Socket(TokioIo<TcpStream>);

impl Connection for Socket {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

type Io<T = ()> = Poll<io::Result<T>>;

impl Read for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, to: ReadBufCursor<'_>) -> Io {
        Pin::new(&mut self.0).poll_read(cx, to)
    }
}

impl Write for Socket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Io<usize> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Io {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Io {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
