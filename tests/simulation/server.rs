//! A server whose handler is slow, refuses, fails and panics, before its effect and after.

use std::{convert::Infallible, panic, sync::Arc, time::Duration};

use http::{Request, Response};
use http_body_util::BodyExt;
use tokio::time::sleep;
use tower::{Layer, service_fn};
use tower_steady::{
    InboundLayer,
    dedupe::Dedupe,
    http::Body,
    server::{DedupeLayer, KeyRule, NotApplied, Scope, Tx, TxError},
};

use crate::{
    network,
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

async fn handle(world: Arc<World>, request: Request<Body>) -> Result<Response<String>, Infallible> {
    use Ending::{FailAfterEffect, PanicAfterEffect, Refuse, Succeed};

    let reply = |status: u16| Response::builder().status(status);
    let (head, body) = request.into_parts();
    let Ok(body) = body.collect().await else { return Ok(reply(400).body("".into()).unwrap()) };
    let operation: usize = str::from_utf8(&body.to_bytes()).unwrap().parse().unwrap();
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
    match Tx::<Writes>::take(&head.extensions).await {
        // Whatever the ending: the layer must undo this unless it is a success.
        Ok(mut transaction) => transaction.push(operation),
        Err(TxError::Refused(_)) if world.transactional => {
            return Ok(reply(500).body("".into()).unwrap());
        }
        Err(_) if matches!(ending, Refuse(_) | Ending::NotApplied) => {}
        Err(_) => world.apply(operation),
    }
    work().await;

    let reply = match ending {
        Succeed => reply(200),
        Refuse(status) | FailAfterEffect(status) => reply(status),
        Ending::NotApplied => reply(503).extension(NotApplied),
        // This skips the panic hook, which counts only the panics that nobody meant.
        PanicAfterEffect => panic::resume_unwind(Box::new(())),
    };
    Ok(reply.body(operation.to_string()).unwrap())
}
