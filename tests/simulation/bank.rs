//! A dependency that transactional handlers charge. It honours keys, and is slow, loses replies and
//! lets tokens expire.

use std::{io, sync::Arc, time::Duration};

use http::{Request, Response};
use tokio::time::sleep;
use tower::{Layer, service_fn};
use tower_steady::{Context, Outcome, OutcomeExt, Policy, http::Body};

use crate::world::{Plant, World};

/// Charges for `operation`, as a hurried handler does: it sends again after a 401, and now and then
/// puts something in the path that differs between runs.
pub(crate) async fn charge(world: &Arc<World>, operation: usize) -> Outcome {
    let shared = world.clone();
    let policy =
        Policy::new("bank").seeded(world.roll(0..u64::MAX)).deadline(Duration::from_secs(1));
    let bank = policy.dedupe_window(Duration::from_secs(3600)).build().unwrap();
    let bank = bank.layer(service_fn(move |request| serve(shared.clone(), operation, request)));
    let serial = if world.chance(0.2) { world.roll(1..1000) } else { 0 };
    let charge = async {
        loop {
            let request = Request::post(format!("http://bank/charges/{serial}"));
            let result = bank.send(request.body(Body::from("5")).unwrap()).await;
            if result.as_ref().is_err_and(|error| error.to_string().contains("diverged")) {
                world.ledger().count("diverged");
            }
            if !result.as_ref().is_ok_and(|reply| reply.status() == 401) {
                return result.outcome();
            }
        }
    };
    match world.plant {
        Some(Plant::UnloggedCharge) => Context::current().with_call_log(None).scope(charge).await,
        _ => charge.await,
    }
}

async fn serve(
    world: Arc<World>,
    operation: usize,
    request: Request<Body>,
) -> io::Result<Response<Body>> {
    let reply = |status| Ok(Response::builder().status(status).body(Body::empty()).unwrap());
    sleep(world.millis(0..30)).await;
    if world.chance(world.trouble / 2.0) {
        return reply(401);
    }
    let key = request.headers()["idempotency-key"].to_str().unwrap().to_owned();
    let is_new = world.ledger().operations[operation].charges.insert(key);
    world.ledger().count(if is_new { "charge" } else { "charge replay" });
    world.tell(format_args!("operation {operation} is charged; new: {is_new}"));
    sleep(world.millis(0..30)).await;
    if world.chance(world.trouble) {
        Err(io::ErrorKind::ConnectionReset.into())
    } else {
        reply(201)
    }
}
