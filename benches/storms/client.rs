//! One client: the real deadline and retry layers, under one rule.

use std::{
    future::pending,
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::sleep;
use tower::{Layer, Service, ServiceExt, service_fn, util::BoxCloneService};
use tower_steady_budget::BudgetLayer;
use tower_steady_core::{
    Error, Safety, Verdict,
    layer::{RetryBudget, handoff::BudgetOffer, lock},
};
use tower_steady_deadline::DeadlineLayer;
use tower_steady_retry::{Cloned, Hedge, RetryLayer, RetryPolicy};

use super::{Rule, Scenario, rules::Peer, run::World, server::Answer};

#[derive(Clone, Debug)]
pub(super) struct Client {
    /// A request says only whether it is counted.
    service: BoxCloneService<bool, Answer, Error>,
    /// Offered in place of a budget layer's.
    peer: Option<Arc<dyn RetryBudget>>,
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
        let transport = service_fn(move |counted| {
            let (reply, under_way) = (lock(&world).attempt(counted), under_way.upgrade());
            async move {
                if reply.answer == Answer::Hang {
                    pending::<()>().await;
                }
                sleep(Duration::from_secs_f64(reply.after)).await;
                drop(under_way);
                match reply.answer {
                    Answer::Refused => Err(io::Error::from(io::ErrorKind::ConnectionRefused)),
                    answer => Ok(answer),
                }
            }
        });
        let policy = RetryPolicy {
            attempt_timeout: Some(Duration::from_secs(1)),
            hedge: scenario.hedged.then(|| Hedge::at_percentile(95.0)),
            ..RetryPolicy::default()
        };
        let protocol = Cloned::new().safety(|_| Safety::Read).classifier(classify);
        let retry = RetryLayer::with_policy(protocol, policy)
            .expect("the policy is valid")
            .seeded(seed)
            .layer(transport);
        let deadline = DeadlineLayer::new(Duration::from_secs(5));
        if rule == Rule::Steady {
            let service = BoxCloneService::new((deadline, BudgetLayer::default()).layer(retry));
            return Self { service, peer: None };
        }
        let peer = Some(Arc::new(Peer::new(rule, attempts)) as _);
        Self { service: BoxCloneService::new(deadline.layer(retry)), peer }
    }

    /// Makes one call, and says whether it succeeded.
    pub(super) async fn call(mut self, counted: bool) -> bool {
        let Ok(service) = self.service.ready().await else { return false };
        let call = {
            let _offer = self.peer.is_some().then(|| BudgetOffer::new(&mut self.peer));
            service.call(counted)
        };
        matches!(call.await, Ok(Answer::Ok))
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
