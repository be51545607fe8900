//! A server whose handler is slow, refuses, fails and panics, before its effect and after.

use std::{convert::Infallible, panic, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::stream;
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::time::sleep;
use tonic::Code;
use tower::{Layer, service_fn};
use tower_steady::{
    InboundLayer, Outcome,
    dedupe::Dedupe,
    http::Body,
    server::{DedupeLayer, KeyRule, NotApplied, Operation, Scope, Tx, TxError},
};
use tower_steady_wire::headers::GRPC_STATUS;

use crate::{
    bank, network,
    store::{SimulatedStore, Writes},
    world::World,
};

pub(crate) async fn serve(world: Arc<World>) -> turmoil::Result {
    let store = SimulatedStore(world.clone());
    if world.transactional {
        serve_with(world, Dedupe::transactional(store)).await
    } else {
        serve_with(world, Dedupe::leased(store).lease(Duration::from_millis(450))?).await
    }
}

async fn serve_with<C: Send + 'static>(world: Arc<World>, dedupe: Dedupe<C>) -> turmoil::Result {
    let dedupe = dedupe
        .store_timeout(Duration::from_millis(200))?
        .work_limit(world.millis(400..1500))?
        .wait(world.millis(0..600));
    let layers = (
        InboundLayer::new(Duration::from_secs(30)).shed_above(world.pick(&[4, 100])),
        DedupeLayer::new(dedupe, "requests", Scope::single_tenant()).keys(|_| KeyRule::Optional),
    );
    let shared = world.clone();
    let handler = service_fn(move |request| handle(shared.clone(), request));
    network::listen(world, layers.layer(handler)).await
}

#[derive(Clone, Copy, Debug)]
enum Ending {
    Succeed,
    Refuse(u16),
    NotApplied,
    FailAfterEffect(u16),
    PanicAfterEffect,
}

async fn handle(world: Arc<World>, request: Request<Body>) -> Result<Response<Body>, Infallible> {
    use Ending::{FailAfterEffect, PanicAfterEffect, Refuse, Succeed};

    let (head, body) = request.into_parts();
    let body = body.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
    let reply = |status| reply(&world, status, body.clone());
    // gRPC's prefix, and then protobuf's tag and length.
    let start = if world.grpc { 7 } else { 0 };
    let Some(text) = body.get(start..).filter(|text| !text.is_empty()) else {
        return Ok(reply(400));
    };
    let operation: usize = str::from_utf8(text).unwrap().parse().unwrap();
    let mishaps = [
        Refuse(400),
        Refuse(429),
        Ending::NotApplied,
        FailAfterEffect(500),
        FailAfterEffect(503),
        PanicAfterEffect,
    ];
    let ending = if world.chance(world.trouble) { world.pick(&mishaps) } else { Succeed };
    world.tell(format_args!("operation {operation} runs, to {ending:?}"));
    let work = || sleep(world.millis(0..world.pick(&[20, 20, 500])));

    work().await;
    // A run that is going to refuse may not get as far as its charge.
    if let Ok(running) = Operation::<Writes>::of(&head.extensions)
        && operation.is_multiple_of(2)
        && !(matches!(ending, Refuse(_)) && world.chance(0.5))
    {
        world.ledger().operations[operation].id = Some(running.id().clone());
        if bank::charge(&world, operation).await != Outcome::Succeeded {
            let mut reply = reply(world.pick(&[400, 503, 503]));
            reply.extensions_mut().insert(NotApplied);
            return Ok(reply);
        }
    }
    match Tx::<Writes>::take(&head.extensions).await {
        // Whatever the ending: the layer must undo this unless it is a success.
        Ok(mut transaction) => transaction.push(operation),
        Err(TxError::Refused(_)) if world.transactional => {
            return Ok(reply(500));
        }
        Err(_) if matches!(ending, Refuse(_) | Ending::NotApplied) => {}
        Err(_) => world.apply(operation),
    }
    work().await;

    Ok(match ending {
        Succeed => reply(200),
        Refuse(status) | FailAfterEffect(status) => reply(status),
        Ending::NotApplied => {
            let mut reply = reply(503);
            reply.extensions_mut().insert(NotApplied);
            reply
        }
        // This skips the panic hook, which counts only the panics that nobody meant.
        PanicAfterEffect => panic::resume_unwind(Box::new(())),
    })
}

/// Echoes the request with `status`, or its gRPC code. A failure's is in the head or the trailers.
fn reply(world: &World, status: u16, echo: Bytes) -> Response<Body> {
    if !world.grpc {
        return Response::builder().status(status).body(echo.into()).unwrap();
    }
    let in_head = status != 200 && world.chance(0.5);
    let code = match status {
        200 => Code::Ok,
        400 => Code::InvalidArgument,
        429 => Code::ResourceExhausted,
        503 => Code::Unavailable,
        _ if in_head => Code::Internal,
        // As tonic says that a reply was too large to send.
        _ => Code::OutOfRange,
    };
    let head = Response::builder().header("content-type", "application/grpc");
    if in_head {
        return head.header(GRPC_STATUS, code as i32).body(Body::empty()).unwrap();
    }
    let message = (code == Code::Ok).then(|| Frame::data(echo));
    let trailers = Frame::trailers(HeaderMap::from_iter([(GRPC_STATUS, (code as i32).into())]));
    let frames = stream::iter(message.into_iter().chain([trailers]).map(Ok::<_, Infallible>));
    head.body(Body::new(StreamBody::new(frames))).unwrap()
}
