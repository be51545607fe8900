//! Workflow steps over run-once.

use std::time::{Duration, SystemTime};

use serde::{Serialize, de::DeserializeOwned};
use tokio::time::timeout;
use tower_steady::{
    BoxError, Context,
    dedupe::Operation,
    once::{Failure, Reason, RunOnce, Task},
};

/// One run of a workflow. To resume it, run the same code again from the top.
#[derive(Clone)]
pub(crate) struct Run {
    steps: RunOnce,
    task: Task,
    deadline: Option<SystemTime>,
}

impl Run {
    /// `steps` must be leased, with `rerun_abandoned`. `began` comes from whatever started the
    /// run, such as the order's row, so that the deadline and the retention hold across restarts.
    pub(crate) fn new(steps: &RunOnce, task: Task, began: SystemTime, limit: Duration) -> Self {
        Self { steps: steps.clone(), task: task.issued_at(began), deadline: Some(began + limit) }
    }

    /// The same run without its deadline: what was done must be undone, however late.
    pub(crate) fn compensating(&self) -> Self {
        Self { deadline: None, ..self.clone() }
    }

    /// Does `act` once, within `limit`. If an earlier try ended in doubt, `find` is first asked
    /// for its result, and must answer `None` only if that try can no longer take effect.
    ///
    /// Only [`Reason::Permanent`] means that the step did not happen and never will. After any
    /// other error, resume later and compensate nothing.
    pub(crate) async fn step<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        limit: Duration,
        act: impl Future<Output = Result<T, BoxError>>,
        find: impl Future<Output = Result<Option<T>, BoxError>>,
    ) -> Result<T, Reason> {
        let work = async |operation: Operation| {
            if operation.abandoned().is_some()
                && let Some(found) = timeout(limit, find).await??
            {
                return Ok(found);
            }
            let left = match self.deadline.map(|at| at.duration_since(SystemTime::now())) {
                None => limit,
                Some(Ok(left)) => left.min(limit),
                // This is recorded, so a host with a slower clock cannot run the step after all.
                Some(Err(_)) => return Err(Failure::permanent("the run is out of time").into()),
            };
            timeout(left, Context::current().with_deadline(left).scope(act)).await?
        };
        self.steps.run(&self.task.step(name), work).await.into_result()
    }
}
