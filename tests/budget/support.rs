//! A dependency that answers as it is told, and a client of it.

use std::{
    io,
    sync::{Arc, Mutex},
    task::{Context, Poll},
};

use futures_util::future::BoxFuture;
use tokio::{
    task::{JoinHandle, yield_now},
    time::sleep,
};
use tower::{Layer, Service, ServiceExt, util::BoxCloneSyncService};
use tower_steady_budget::{Budget, BudgetBuilder, BudgetLayer};
use tower_steady_core::{Error, Report, Reported, Safety, Stop, Verdict};
use tower_steady_deadline::DeadlineLayer;
use tower_steady_internal::lock;
use tower_steady_retry::{Cloned, RetryLayer};
pub(crate) use tower_steady_tests::ms;

pub(crate) const OK: Verdict = Verdict::succeeded();
pub(crate) const UNAVAILABLE: Verdict = Verdict::unknown().transient();
pub(crate) const THROTTLED: Verdict = Verdict::refused().throttled();
/// Answered as an I/O error.
pub(crate) const REFUSED: Verdict = Verdict::not_sent().transient();

type Protocol = Cloned<(), Verdict, Reported<Verdict>>;
pub(crate) type Reply = Result<Reported<Verdict>, Error>;
pub(crate) type Calls = Vec<JoinHandle<Reply>>;

/// Answers in 10 ms, with the verdict that its classifier will give.
#[derive(Clone, Debug)]
pub(crate) struct Dependency(Arc<Mutex<(Verdict, usize)>>);

impl Dependency {
    pub(crate) fn new(answer: Verdict) -> Self {
        Self(Arc::new(Mutex::new((answer, 0))))
    }

    /// Applies to attempts sent from now on.
    pub(crate) fn answer(&self, answer: Verdict) {
        lock(&self.0).0 = answer;
    }

    pub(crate) fn attempts(&self) -> usize {
        lock(&self.0).1
    }
}

impl Service<()> for Dependency {
    type Response = Verdict;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Verdict>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, (): ()) -> Self::Future {
        let (answer, attempts) = &mut *lock(&self.0);
        *attempts += 1;
        let answer = *answer;
        Box::pin(async move {
            sleep(ms(10)).await;
            if answer == REFUSED {
                Err(io::ErrorKind::ConnectionRefused.into())
            } else {
                Ok(answer)
            }
        })
    }
}

/// A 5 s deadline, `budget`, and the default retries.
pub(crate) fn stack(budget: &Budget) -> (DeadlineLayer, BudgetLayer, RetryLayer<Protocol>) {
    let protocol =
        Cloned::new().safety(|()| Safety::Repeatable).classifier(|result| match result {
            Ok(verdict) => Some(*verdict),
            Err(error) => error.find::<io::Error>().map(|_| REFUSED),
        });
    (
        DeadlineLayer::new(ms(5_000)),
        BudgetLayer::new(budget.clone()),
        RetryLayer::new(protocol.reported()),
    )
}

pub(crate) struct Client {
    pub(crate) budget: Budget,
    pub(crate) dependency: Dependency,
    service: BoxCloneSyncService<(), Reported<Verdict>, Error>,
}

impl Default for Client {
    fn default() -> Self {
        Self::new(Budget::builder())
    }
}

impl Client {
    pub(crate) fn new(settings: BudgetBuilder) -> Self {
        let (budget, dependency) = (settings.build().unwrap(), Dependency::new(OK));
        let service = BoxCloneSyncService::new(stack(&budget).layer(dependency.clone()));
        Self { budget, dependency, service }
    }

    /// After 1,000 successes the dependency goes down, and `waiters` calls are held at the gate.
    /// No probe has gone yet.
    pub(crate) async fn with_waiters(settings: BudgetBuilder, waiters: usize) -> (Self, Calls) {
        let client = Self::new(settings);
        client.warm_up(1_000).await;
        client.dependency.answer(UNAVAILABLE);
        let calls = client.start(waiters).await;
        sleep(ms(110)).await;
        assert_eq!(client.budget.snapshot().waiting as usize, waiters);
        (client, calls)
    }

    pub(crate) async fn reply(&self) -> Reply {
        self.service.clone().oneshot(()).await
    }

    pub(crate) async fn call(&self) -> Report {
        report(self.reply().await)
    }

    /// Makes calls together, and returns once each has had the answer to its first attempt.
    pub(crate) async fn start(&self, calls: usize) -> Calls {
        let expected = self.budget.snapshot().calls + calls as u64;
        let calls = self.spawn(calls);
        // A retry's backoff is rounded up to a millisecond, so none has been sent by then.
        sleep(ms(10)).await;
        while self.budget.snapshot().calls < expected && !calls.iter().all(JoinHandle::is_finished)
        {
            yield_now().await;
        }
        calls
    }

    pub(crate) async fn warm_up(&self, calls: usize) {
        assert_eq!(count(self.spawn(calls), None).await, calls);
    }

    fn spawn(&self, calls: usize) -> Calls {
        (0..calls).map(|_| tokio::spawn(self.service.clone().oneshot(()))).collect()
    }
}

pub(crate) fn report(reply: Reply) -> Report {
    reply.map_or_else(|error| error.report(), |reply| reply.report)
}

/// How many of `calls` end with `stop`, which is `None` for a success.
pub(crate) async fn count(calls: Calls, stop: Option<Stop>) -> usize {
    let mut count = 0;
    for call in calls {
        count += usize::from(report(call.await.unwrap()).stop == stop);
    }
    count
}
