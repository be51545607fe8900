//! One client: the real deadline and retry layers, under one rule.

use std::{
    future::pending,
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::sleep;
use tower::{Layer, ServiceExt, service_fn};
use tower_steady::{Endpoint, Endpoints};
use tower_steady_budget::{Budget, BudgetLayer};
use tower_steady_core::{Error, Safety, Verdict, budget::RetryBudget};
use tower_steady_deadline::DeadlineLayer;
use tower_steady_internal::lock;
use tower_steady_retry::{Cloned, Hedge, RetryLayer, RetryPolicy};

use super::{
    Rule, Scenario,
    peers::{self, Boxed},
    rules::Peer,
    run::World,
    server::Answer,
};

#[derive(Clone, Copy, Debug)]
pub(super) struct Request {
    pub(super) counted: bool,
    pub(super) endpoint: u16,
}

#[derive(Clone, Debug)]
pub(super) struct Client {
    service: Boxed,
}

impl Client {
    pub(super) fn new(
        scenario: &Scenario,
        rule: Rule,
        world: &Arc<Mutex<World>>,
        seed: u64,
    ) -> Self {
        let (world, attempts) = (world.clone(), Arc::new(()));
        let under_way = Arc::downgrade(&attempts);
        let transport = service_fn(move |Request { counted, endpoint }| {
            let (reply, under_way) = (lock(&world).attempt(counted, endpoint), under_way.upgrade());
            async move {
                if reply.answer == Answer::Hang {
                    pending::<()>().await;
                }
                sleep(Duration::from_secs_f64(reply.after)).await;
                drop(under_way);
                match reply.answer {
                    Answer::Refused => Err(io::Error::from(io::ErrorKind::ConnectionRefused)),
                    Answer::NoConnection => Err(io::ErrorKind::TimedOut.into()),
                    answer => Ok(answer),
                }
            }
        });
        let limiter = if let Rule::Resilience(limiter) = rule { Some(limiter) } else { None };
        if rule == Rule::Balance || limiter.is_some() {
            let transport = transport.map_err(Into::into).boxed_clone();
            return Self { service: peers::client(scenario, limiter, transport, seed) };
        }
        let policy = RetryPolicy {
            attempt_timeout: scenario.attempt_timeout,
            hedge: scenario.hedged.then(|| Hedge::at_percentile(95.0)),
            ..RetryPolicy::default()
        };
        let adapter = Cloned::new().safety(|_| Safety::Read).classifier(classify).address(
            |request: &mut Request, endpoint: &Endpoint| {
                request.endpoint = endpoint.uri().port_u16().expect("each has a port") - 1;
            },
        );
        let retry =
            RetryLayer::with_policy(adapter, policy).expect("the policy is valid").seeded(seed);
        let replicas =
            Endpoints::new((1..=scenario.endpoints).map(|port| format!("replica:{port}")));
        let replicas = replicas.expect("they are valid").seeded(seed);
        let retry =
            if scenario.endpoints > 1 { retry.endpoints(replicas) } else { retry }.layer(transport);
        let deadline = DeadlineLayer::new(scenario.deadline);
        let budget: Arc<dyn RetryBudget> = match rule {
            Rule::Steady => Budget::default().into(),
            _ => Arc::new(Peer::new(rule, attempts)),
        };
        let service = (deadline, BudgetLayer::new(budget)).layer(retry);
        Self { service: service.map_err(Into::into).boxed_clone() }
    }

    /// Makes one call, and says whether it succeeded.
    pub(super) async fn call(self, counted: bool) -> bool {
        matches!(self.service.oneshot(Request { counted, endpoint: 0 }).await, Ok(Answer::Ok))
    }
}

fn classify(result: Result<&Answer, &Error>) -> Option<Verdict> {
    Some(match result {
        Ok(Answer::Ok) => Verdict::succeeded(),
        Ok(Answer::Throttled) => Verdict::refused().throttled(),
        Ok(Answer::ComeBack) => Verdict::refused().throttled().retry_after(Duration::from_secs(1)),
        Ok(Answer::Shed) => Verdict::not_applied().throttled().veto(),
        Ok(_) => Verdict::unknown().transient(),
        Err(error) => error.find::<io::Error>().map(|_| Verdict::not_sent().transient())?,
    })
}
