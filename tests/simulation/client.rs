//! The hosts that make calls: the clients and the gateway.

use std::{sync::Arc, time::Duration};

use http::Request;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::{task::JoinSet, time::sleep};
use tower::{Layer, ServiceExt, service_fn};
use tower_steady::{
    Budget, InboundLayer, Outcome, OutcomeExt, Policy, ProxyLayer, Steady, Stop,
    http::{
        Body,
        headers::{IDEMPOTENT_REPLAYED, REQUEST_TIMEOUT_MS},
    },
};

use crate::{
    ledger::{Call, Operation, RATIO},
    network::{self, CALL, Transport},
    world::{GATEWAY, Plant, SERVERS, World, now},
};

/// The gateway knows that the servers dedupe this path, and gives it a key if it has none.
const KEYED: &str = "/keyed";
const UNKEYED: &str = "/unkeyed";

/// A stack with random settings, and what the ledger needs to know of it.
#[derive(Clone)]
struct Dependency {
    service: Steady<Transport>,
    stack: usize,
    deadline: Duration,
}

impl Dependency {
    fn new(world: &Arc<World>, transport: Transport, keyed: bool) -> Self {
        let (reserve, deadline) = (world.pick(&[1, 3, 10]), world.millis(400..2600));
        let loosened = |plant| if world.plant == Some(plant) { 5 } else { 1 };
        let budget = Budget::builder().ratio(RATIO).reserve(reserve * loosened(Plant::LooseBudget));
        let mut policy = Policy::new("servers")
            .internal()
            .seeded(world.roll(0..u64::MAX))
            .max_attempts(world.pick(&[2, 3, 5]))
            .deadline(deadline * loosened(Plant::LooseDeadline))
            .budget(budget.build().unwrap());
        if world.chance(0.7) {
            policy = policy.attempt_timeout(deadline / world.pick(&[2, 4]));
        }
        if keyed {
            policy = policy.dedupe_window(Duration::from_secs(3600));
        }
        let stack = world.ledger().reserves.len();
        world.ledger().reserves.push(reserve);
        Self { service: policy.build().unwrap().layer(transport), stack, deadline }
    }

    /// Numbers a call that starts now, and has at most the time that its caller `asked` for.
    fn note<B>(&self, world: &World, request: &mut Request<B>, asked: Duration) -> usize {
        let (stack, started) = (self.stack, now());
        let due = started + self.deadline.min(asked);
        let call = world.ledger().calls.len();
        world.ledger().calls.push(Call { stack, started, due, last_was_refused: false });
        world.tell(format_args!("call {call} to {} on stack {stack}, due {due:?}", request.uri()));
        request.headers_mut().insert(CALL, call.into());
        call
    }
}

pub(crate) async fn make_calls(world: Arc<World>) -> turmoil::Result {
    let hosts: &[_] = if world.chance(0.6) { &[GATEWAY] } else { &SERVERS };
    let transport = network::transport(world.clone(), hosts);
    let [keyed, unkeyed] =
        [true, false].map(|keyed| Dependency::new(&world, transport.clone(), keyed));
    let mut calls = JoinSet::new();
    for _ in 0..world.calls_per_client {
        sleep(world.millis(0..250)).await;
        let (dependency, path) =
            world.pick(&[(&keyed, KEYED), (&keyed, KEYED), (&unkeyed, KEYED), (&unkeyed, UNKEYED)]);
        calls.spawn_local(write(world.clone(), dependency.clone(), path));
    }
    calls.join_all().await;
    Ok(())
}

async fn write(world: Arc<World>, dependency: Dependency, path: &str) {
    let operation = world.ledger().operations.len();
    world.ledger().operations.push(Operation::default());
    let request = Request::post(format!("http://service{path}?{operation}"));
    let mut request = request.body(Body::from(operation.to_string())).unwrap();
    let call = dependency.note(&world, &mut request, Duration::MAX);

    let result = dependency.service.oneshot(request).await;
    let mut report = result.report();
    if world.plant == Some(Plant::LastErrorWins) && world.ledger().calls[call].last_was_refused {
        report.outcome = Outcome::NotSent;
    }
    world.tell(format_args!("operation {operation} ends with {report}"));
    world.ledger().count(report.outcome.as_str());
    world.ledger().operations[operation].outcome = Some(report.outcome);
    if report.stop == Some(Stop::Budget) {
        world.ledger().count("budget");
    }
    let Ok(response) = result else { return };
    if response.headers().contains_key(IDEMPOTENT_REPLAYED) {
        world.ledger().count("replay");
    }
    if response.status().is_success()
        && let Ok(body) = response.into_body().collect().await
    {
        assert_eq!(body.to_bytes(), operation.to_string(), "another operation's reply");
    }
}

pub(crate) async fn gateway(world: Arc<World>) -> turmoil::Result {
    let transport = network::transport(world.clone(), &SERVERS);
    let routes = [true, false].map(|keyed| Dependency::new(&world, transport.clone(), keyed));
    let (proxy, notes) = (ProxyLayer::to(&"http://servers".parse()?)?, world.clone());
    let forward = service_fn(move |mut request: Request<Incoming>| {
        let route = &routes[usize::from(request.uri().path() == UNKEYED)];
        let asked = network::number(request.headers(), REQUEST_TIMEOUT_MS.as_str());
        let asked = asked.expect("an internal dependency is told the time");
        route.note(&notes, &mut request, Duration::from_millis(asked as u64));
        proxy.layer(route.service.clone()).oneshot(request)
    });
    let inbound = InboundLayer::new(Duration::from_secs(30)).only_when_asked();
    network::listen(world, inbound.layer(forward)).await
}
