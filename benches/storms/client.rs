//! One client: the real deadline and retry layers, under one rule.

use std::{
    future::pending,
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::sleep;
use tower::{Layer, ServiceExt, service_fn, util::BoxCloneService};
use tower_steady_budget::{Budget, BudgetLayer};
use tower_steady_core::{
    Error, Safety, Verdict,
    layer::{RetryBudget, lock},
};
use tower_steady_deadline::DeadlineLayer;
use tower_steady_retry::{Cloned, Hedge, RetryLayer, RetryPolicy};

use super::{Rule, Scenario, rules::Peer, run::World, server::Answer};

#[derive(Clone, Debug)]
pub(super) struct Client {
    /// A request says only whether it is counted.
    service: BoxCloneService<bool, Answer, Error>,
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
        let adapter = Cloned::new().safety(|_| Safety::Read).classifier(classify);
        let retry = RetryLayer::with_policy(adapter, policy)
            .expect("the policy is valid")
            .seeded(seed)
            .layer(transport);
        let deadline = DeadlineLayer::new(Duration::from_secs(5));
        let budget: Arc<dyn RetryBudget> = match rule {
            Rule::Steady => Budget::default().into(),
            _ => Arc::new(Peer::new(rule, attempts)),
        };
        Self { service: BoxCloneService::new((deadline, BudgetLayer::new(budget)).layer(retry)) }
    }

    /// Makes one call, and says whether it succeeded.
    pub(super) async fn call(self, counted: bool) -> bool {
        matches!(self.service.oneshot(counted).await, Ok(Answer::Ok))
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
