use std::{
    collections::HashSet,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, SystemTime},
};

use serde::{Serialize, de::DeserializeOwned};
use tokio::time::timeout;
use tower_steady_core::{BoxError, Context};

use super::{Failure, Reason, RunOnce, Task};
use tower_steady_dedupe::Operation;

/// One pass through a workflow's steps. To resume the workflow, make a new pass and run the same
/// code from the top: finished steps return their recorded results.
///
/// ```
/// # use std::time::{Duration, SystemTime};
/// # use tower_steady_dedupe::{Dedupe, MemoryStore};
/// # use tower_steady_once::{RunOnce, Task, WorkflowPass};
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
/// let (minute, week) = (Duration::from_secs(60), Duration::from_secs(7 * 86_400));
/// let trips = RunOnce::new(Dedupe::leased(MemoryStore::new()), "trips", week)?;
/// let (trip, began) = (Task::new("acme", "trip-17".parse()?), SystemTime::now());
///
/// let mut bookings = 0;
/// for _resume in 0..2 {
///     let pass = WorkflowPass::new(&trips, trip.clone(), began, 10 * minute);
///     let book = async { bookings += 1; Ok(bookings) };
///     let look_up = async { Ok(None) };
///     assert_eq!(pass.step("book hotel", minute, book, look_up).await?, 1);
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct WorkflowPass {
    steps: RunOnce,
    task: Task,
    deadline: Option<SystemTime>,
    /// The keys of the steps begun in this pass, by any clone.
    begun: Arc<Mutex<HashSet<String>>>,
}

impl WorkflowPass {
    /// A pass through the workflow `task`, which has `limit` from when it `began`. Take that time
    /// from your own data, such as the order's row, so that it is the same after a restart.
    pub fn new(steps: &RunOnce, task: Task, began: SystemTime, limit: Duration) -> Self {
        // A rerun is safe, since each step looks for its effect first.
        let steps = RunOnce { dedupe: steps.dedupe.clone().rerun_abandoned(), ..steps.clone() };
        let (task, deadline) = (task.issued_at(began), began.checked_add(limit));
        Self { steps, task, deadline, begun: Arc::default() }
    }

    /// The same pass without its deadline, for steps that undo others however late it is.
    pub fn compensating(&self) -> Self {
        Self { deadline: None, ..self.clone() }
    }

    /// The task of the step called `name`, to give to a [`RunOnce`] of your own, such as a
    /// transactional one. The workflow's deadline does not apply to it.
    ///
    /// # Errors
    ///
    /// [`Reason::DuplicateStep`], if this pass has used the name.
    pub fn task(&self, name: &str) -> Result<Task, Reason> {
        let task = self.task.step(name);
        let mut begun = self.begun.lock().unwrap_or_else(PoisonError::into_inner);
        let is_new = begun.insert(task.key().as_str().to_owned());
        if is_new { Ok(task) } else { Err(Reason::DuplicateStep(name.into())) }
    }

    /// Does `act` once, within `limit` and the workflow's deadline. If an earlier try ended in
    /// doubt, `find` is first asked for its result. It must answer `None` only if that try can no
    /// longer take effect.
    ///
    /// # Errors
    ///
    /// Only [`Reason::Permanent`] means that the step did not happen and never will. After any
    /// other error, compensate nothing. [`Reason::DuplicateStep`] means that this pass has used
    /// the name: in a loop, put each item's id in it.
    pub async fn step<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        limit: Duration,
        act: impl Future<Output = Result<T, BoxError>>,
        find: impl Future<Output = Result<Option<T>, BoxError>>,
    ) -> Result<T, Reason> {
        let work = async |operation: Operation| {
            if operation.abandoned().is_some() {
                // Only the error's text is kept. A lookup's `Failure::permanent` must not be taken
                // for the step's own.
                let failed = |error| format!("the lookup of an earlier try failed: {error}");
                if let Some(found) = timeout(limit, find).await?.map_err(failed)? {
                    return Ok(found);
                }
            }
            let left = match self.deadline.map(|at| at.duration_since(SystemTime::now())) {
                None => limit,
                Some(Ok(left)) => left.min(limit),
                // The missed deadline is recorded, so that a host with a slower clock cannot run
                // the step after all.
                Some(Err(_)) => return Err(Failure::permanent("the run is out of time").into()),
            };
            timeout(left, Context::current().with_deadline(left).scope(act)).await?
        };
        self.steps.run(&self.task(name)?, work).await.into_result()
    }
}
