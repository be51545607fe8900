//! The hosts that make calls: the clients and the gateway.

use std::{sync::Arc, time::Duration};

use http::Request;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::{task::JoinSet, time::sleep};
use tonic::{client::Grpc, metadata::MetadataMap};
use tonic_prost::ProstCodec;
use tower::{Layer, ServiceExt, service_fn};
use tower_steady::{
    Budget, Hedge, InboundLayer, Outcome, OutcomeExt, Policy, ProxyLayer, Report, Safety, Stack,
    Stop,
    http::{
        Body,
        headers::{IDEMPOTENT_REPLAYED, REQUEST_TIMEOUT_MS},
    },
};
use tower_steady_wire::headers::parse_grpc_timeout;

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
    stack: Stack,
    transport: Transport,
    number: usize,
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
            policy = policy.dedupe_window(Duration::from_secs(3600)).keyed(KEYED);
            if world.chance(0.3) {
                let hedge = Hedge::after(world.millis(20..400)).including_repeatable_writes();
                policy = policy.safety(KEYED, Safety::Repeatable).hedge(hedge);
            }
        }
        if world.chance(0.3) {
            policy = policy.collect_up_to(1024);
        }
        let number = world.ledger().reserves.len();
        world.ledger().reserves.push(reserve);
        Self { stack: policy.build().unwrap(), transport, number, deadline }
    }

    /// Numbers a call that starts now, and has at most the time that its caller `asked` for.
    fn note<B>(&self, world: &World, request: &mut Request<B>, asked: Duration) -> usize {
        let (stack, started) = (self.number, now());
        let due = started + self.deadline.min(asked);
        let call = world.ledger().calls.len();
        let in_flight = Arc::default();
        world.ledger().calls.push(Call { stack, started, due, last_was_refused: false, in_flight });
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
    let mut request = request.body(operation.to_string()).unwrap();
    let call = dependency.note(&world, &mut request, Duration::MAX);

    let mut report = match world.grpc {
        true => over_grpc(&world, dependency, request).await,
        false => over_http(&world, dependency, request).await,
    };
    if world.plant == Some(Plant::LastErrorWins) && world.ledger().calls[call].last_was_refused {
        report.outcome = Outcome::NotSent;
    }
    world.tell(format_args!("operation {operation} ends with {report}"));
    world.ledger().count(report.outcome.as_str());
    world.ledger().operations[operation].outcome = Some(report.outcome);
    if report.stop == Some(Stop::Budget) {
        world.ledger().count("budget");
    }
}

async fn over_http(world: &World, dependency: Dependency, request: Request<String>) -> Report {
    let sent = request.body().clone();
    let service = dependency.stack.layer(dependency.transport);
    let result = service.oneshot(request.map(Body::from)).await;
    let report = result.report();
    let Ok(response) = result else { return report };
    if response.headers().contains_key(IDEMPOTENT_REPLAYED) {
        world.ledger().count("replay");
    }
    if response.status().is_success()
        && let Ok(body) = response.into_body().collect().await
    {
        assert_eq!(body.to_bytes(), sent, "another operation's reply");
    }
    report
}

async fn over_grpc(world: &World, dependency: Dependency, request: Request<String>) -> Report {
    let transport = dependency
        .transport
        .map_request(|sent: Request<_>| sent.map(Body::new::<tonic::body::Body>));
    let origin = "http://service".parse().unwrap();
    let mut client = Grpc::with_origin(dependency.stack.tonic(transport), origin);
    let (head, sent) = request.into_parts();
    let metadata = MetadataMap::from_headers(head.headers);
    let request = tonic::Request::from_parts(metadata, head.extensions, sent.clone());
    let (method, codec) =
        (head.uri.into_parts().path_and_query, ProstCodec::<_, String>::default());
    client.ready().await.unwrap();
    let result = client.unary(request, method.unwrap(), codec).await;
    if let Ok(reply) = &result {
        world.ledger().count("grpc success");
        assert_eq!(*reply.get_ref(), sent, "another operation's reply");
    }
    result.report()
}

pub(crate) async fn gateway(world: Arc<World>) -> turmoil::Result {
    let transport = network::transport(world.clone(), &SERVERS);
    let routes = [true, false].map(|keyed| Dependency::new(&world, transport.clone(), keyed));
    let (proxy, notes) = (ProxyLayer::to(&"http://servers".parse()?)?, world.clone());
    let forward = service_fn(move |mut request: Request<Incoming>| {
        let route = &routes[usize::from(request.uri().path() == UNKEYED)];
        let asked = match request.headers().get("grpc-timeout") {
            Some(timeout) => parse_grpc_timeout(timeout.to_str().unwrap()),
            None => network::number(request.headers(), REQUEST_TIMEOUT_MS.as_str())
                .map(|millis| Duration::from_millis(millis as u64)),
        };
        route.note(&notes, &mut request, asked.expect("an internal dependency is told the time"));
        proxy.layer(route.stack.layer(route.transport.clone())).oneshot(request)
    });
    let inbound = InboundLayer::new(Duration::from_secs(30)).only_when_asked();
    network::listen(world, inbound.layer(forward)).await
}
