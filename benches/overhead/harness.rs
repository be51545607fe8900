//! Times services against each other: interleaved rounds, and the median of what each adds.

use std::{
    fmt::Debug,
    hint::black_box,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use tokio::{
    runtime::{Builder, Runtime},
    time::Instant,
};
use tower::{Service, ServiceExt};

const ROUND_TIME: Duration = Duration::from_millis(12);

/// How calls are spread over tasks.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Tasks {
    /// One long-lived task a thread.
    OnePerThread,
    /// A clone of the service and a new task for each call.
    OnePerCall,
    /// This many long-lived tasks, each with a call in flight.
    InFlight(usize),
    /// One task, whose every call stands for a burst of this many.
    Burst(usize),
}

#[derive(Clone, Copy)]
pub(crate) struct Load {
    pub(crate) threads: usize,
    pub(crate) tasks: Tasks,
    /// Whether waits take no time, so that only their cost is left.
    pub(crate) skip_waits: bool,
    pub(crate) rounds: usize,
}

impl Load {
    pub(crate) const fn new(threads: usize, tasks: Tasks) -> Self {
        Self { threads, tasks, skip_waits: false, rounds: 31 }
    }

    /// How it differs from one thread that makes one call at a time.
    pub(crate) fn describe(self) -> String {
        let threads =
            if self.threads > 1 { format!(", {} threads", self.threads) } else { String::new() };
        match self.tasks {
            Tasks::OnePerThread => threads,
            Tasks::OnePerCall => format!("{threads}, spawned"),
            Tasks::InFlight(calls) | Tasks::Burst(calls) => format!("{threads}, {calls} at once"),
        }
    }

    fn task_count(self) -> usize {
        match self.tasks {
            Tasks::InFlight(calls) => calls,
            Tasks::OnePerThread | Tasks::OnePerCall | Tasks::Burst(_) => self.threads,
        }
    }

    fn runtime(self) -> Runtime {
        let mut builder = if self.skip_waits {
            Builder::new_current_thread()
        } else {
            Builder::new_multi_thread()
        };
        builder
            .worker_threads(self.threads)
            .enable_all()
            .start_paused(self.skip_waits)
            .build()
            .unwrap()
    }
}

/// Makes this many calls in each task.
type Run = Box<dyn Fn(Load, usize) -> Pin<Box<dyn Future<Output = ()>>>>;

/// A service and its requests.
pub(crate) struct Entrant {
    pub(crate) name: &'static str,
    run: Run,
}

pub(crate) fn entrant<S, R>(
    name: &'static str,
    service: S,
    request: impl Fn() -> R + Clone + Send + 'static,
) -> Entrant
where
    S: Service<R, Future: Send, Response: Send, Error: Debug + Send> + Clone + Send + 'static,
    R: Send + 'static,
{
    let run = move |load: Load, calls: usize| {
        let task = |_| {
            let (mut service, request) = (service.clone(), request.clone());
            tokio::spawn(async move {
                for _ in 0..calls {
                    if load.tasks == Tasks::OnePerCall {
                        let call = service.clone().oneshot(black_box(request()));
                        tokio::spawn(async { drop(black_box(call.await.unwrap())) }).await.unwrap();
                    } else {
                        let call = service.ready().await.unwrap().call(black_box(request()));
                        black_box(call.await.unwrap());
                    }
                }
            })
        };
        let tasks: Vec<_> = (0..load.task_count()).map(task).collect();
        Box::pin(async {
            for task in tasks {
                task.await.unwrap();
            }
        }) as _
    };
    Entrant { name, run: Box::new(run) }
}

/// The first entrant's nanoseconds of one thread's time for a call, and then what each other adds.
/// The machine's speed drifts, so each is compared with the first in the same round.
pub(crate) fn race(load: Load, entrants: &[Entrant]) -> Vec<f64> {
    let runtime = load.runtime();
    let at_once = if let Tasks::Burst(calls) = load.tasks { calls } else { load.task_count() };
    let time = |entrant: &Entrant, calls: usize| {
        // Outside the runtime, this is the real clock even when the runtime's is paused.
        let start = Instant::now();
        runtime.block_on(async { (entrant.run)(load, calls).await });
        start.elapsed().as_secs_f64() / calls as f64
    };
    let calls_to_fill_a_round = |entrant| {
        let trial = (2_000 / at_once).max(2);
        time(entrant, trial);
        ((ROUND_TIME.as_secs_f64() / time(entrant, trial)) as usize).max(4)
    };
    let calls: Vec<_> = entrants.iter().map(calls_to_fill_a_round).collect();
    let mut rounds = vec![vec![0.0; entrants.len()]; load.rounds];
    for (first, round) in rounds.iter_mut().enumerate() {
        // They take turns to go first.
        for index in (first..first + entrants.len()).map(|turn| turn % entrants.len()) {
            round[index] = time(&entrants[index], calls[index]);
        }
    }
    let median = |index: usize| {
        let added = |round: &Vec<f64>| round[index] - if index == 0 { 0.0 } else { round[0] };
        let mut times: Vec<_> = rounds.iter().map(added).collect();
        times.sort_by(f64::total_cmp);
        times[load.rounds / 2] * 1e9 * load.threads as f64 / at_once as f64
    };
    (0..entrants.len()).map(median).collect()
}

/// Is pending once, as real I/O is, so that timers have to register.
pub(crate) struct PendingOnce<T> {
    output: Option<T>,
    polled: bool,
}

impl<T> PendingOnce<T> {
    pub(crate) fn new(output: T) -> Self {
        Self { output: Some(output), polled: false }
    }
}

impl<T: Unpin> Future for PendingOnce<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        if std::mem::replace(&mut self.polled, true) {
            return Poll::Ready(self.output.take().unwrap());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}
