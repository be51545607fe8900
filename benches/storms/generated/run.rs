//! Calls one generated dependency, on a paused clock. Times are in deadlines.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    future::pending,
    sync::{Arc, Mutex},
    time::Duration,
};

use http::{Request, Response};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tokio::{
    runtime,
    sync::mpsc,
    time::{Instant, sleep_until, timeout},
};
use tower::{BoxError, Layer, ServiceExt, service_fn, util::BoxCloneService};
use tower_steady::{Error, Policy, Stop};
use tower_steady_internal::lock;

use super::dependency::{Dependency, Fault, IDLE_LIMIT};

#[derive(Clone, Copy, Debug)]
pub(super) enum Client {
    /// A `Policy` with nothing set but the deadline.
    Stack,
    /// A timeout alone.
    Bare,
}

/// What became of the calls that are counted.
#[derive(Debug, Default)]
pub(super) struct Counts {
    calls: u64,
    failed: u64,
    pub(super) refused: u64,
    /// Calls that took a worker's time, and succeeded.
    pub(super) worked: u64,
}

impl Counts {
    pub(super) fn percent_failed(&self) -> f64 {
        100.0 * self.failed as f64 / self.calls.max(1) as f64
    }
}

/// What a request asks of the server. It is drawn on arrival, so both clients make the same ones.
#[derive(Clone, Copy, Debug)]
enum Job {
    Hung,
    Quick,
    Work(f64),
}

#[derive(Debug)]
struct Server {
    dependency: Dependency,
    clock: Clock,
    /// When each worker will have done the work that it has been given.
    free_at: BinaryHeap<Reverse<Instant>>,
}

impl Server {
    /// When the reply to `job` arrives, if it ever does.
    fn reply_at(&mut self, job: Job) -> Option<Instant> {
        let (it, now) = (&self.dependency, self.clock.time_of(Instant::now()));
        let is_faulty = (0.0..it.fault_lasts).contains(&now);
        let work = match job {
            Job::Hung => return None,
            _ if is_faulty && it.fault == Fault::Outage => return None,
            Job::Quick => 0.0,
            Job::Work(work) => work,
        };
        while matches!(it.fault, Fault::FewerWorkers(left) if is_faulty && self.free_at.len() > left)
        {
            self.free_at.pop();
        }
        let is_queued = it.workers.is_some() && !(work == 0.0 && it.quick_bypass);
        let worker = is_queued.then(|| self.free_at.pop()).flatten();
        let start = worker.map_or(now, |Reverse(at)| self.clock.time_of(at).max(now));
        let done = self.finish(start, work);
        if is_queued {
            let is_skipped = it.skips_abandoned && start > now + 1.0;
            self.free_at.push(Reverse(self.clock.instant(if is_skipped { start } else { done })));
        }
        Some(self.clock.instant(done + it.network))
    }

    /// When `work` that begins at `start` is done.
    fn finish(&self, start: f64, work: f64) -> f64 {
        let (began, ends) = (start.max(0.0), self.dependency.fault_lasts);
        let left = start + work - began;
        match self.dependency.fault {
            _ if left < 0.0 || start >= ends => start + work,
            Fault::Pause => ends + left,
            Fault::Slowdown(factor) => {
                began + left + (factor - 1.0) * left.min((ends - began) / factor)
            }
            _ => start + work,
        }
    }
}

/// Converts between instants and deadlines since the trouble began.
#[derive(Clone, Copy, Debug)]
struct Clock {
    start: Instant,
    warm_up: f64,
    deadline: Duration,
}

impl Clock {
    fn instant(self, time: f64) -> Instant {
        self.start + self.deadline.mul_f64((time + self.warm_up).max(0.0))
    }

    fn time_of(self, instant: Instant) -> f64 {
        (instant - self.start).div_duration_f64(self.deadline) - self.warm_up
    }
}

fn connect(client: Client, server: &Arc<Mutex<Server>>) -> BoxCloneService<Job, (), BoxError> {
    let (deadline, server) = (lock(server).dependency.deadline, server.clone());
    let reply = move |job| {
        let at = lock(&server).reply_at(job);
        async move {
            match at {
                Some(at) => sleep_until(at).await,
                None => pending().await,
            }
        }
    };
    if let Client::Bare = client {
        let limited = move |job| timeout(deadline.unwrap_or(IDLE_LIMIT), reply(job));
        return service_fn(limited).map_err(Into::into).boxed_clone();
    }
    let transport = service_fn(move |request: Request<_>| {
        let replied = reply(*request.extensions().get().expect("each request has a job"));
        async move {
            replied.await;
            Ok::<_, BoxError>(Response::new(String::new()))
        }
    });
    let policy = deadline.into_iter().fold(Policy::new("generated"), Policy::deadline);
    let stack = policy.build().expect("the policy is valid").layer(transport);
    let request = |job| Request::builder().extension(job).body(String::new()).expect("it is whole");
    stack.map_request(request).map_response(drop).map_err(Into::into).boxed_clone()
}

pub(super) fn run(it: &Dependency, client: Client) -> Counts {
    let mut builder = runtime::Builder::new_current_thread();
    let runtime =
        builder.enable_time().start_paused(true).build().expect("a runtime needs only memory");
    runtime.block_on(make_calls(it, client))
}

async fn make_calls(it: &Dependency, client: Client) -> Counts {
    let deadline = it.deadline.unwrap_or(IDLE_LIMIT);
    let clock = Clock { start: Instant::now(), warm_up: it.warm_up, deadline };
    let free_at = vec![Reverse(clock.start); it.workers.unwrap_or(0)].into();
    let server = Arc::new(Mutex::new(Server { dependency: it.clone(), clock, free_at }));
    let clients: Vec<_> = (0..it.clients).map(|_| connect(client, &server)).collect();
    let (results, mut ended) = mpsc::unbounded_channel();

    let (rng, mut now) = (&mut SmallRng::seed_from_u64(it.seed), -it.warm_up);
    while now < it.counted.end {
        sleep_until(clock.instant(now)).await;
        let client = &clients[rng.random_range(..clients.len())];
        for _ in 0..it.burst {
            let job = match (rng.random_bool(it.hung_at(now)), rng.random_bool(it.quick)) {
                (true, _) => Job::Hung,
                (_, true) => Job::Quick,
                _ => Job::Work(it.draw_work(rng)),
            };
            let call = client.clone().oneshot(job);
            let results = it.counted.contains(&now).then(|| results.clone());
            tokio::spawn(async move {
                let stop = |error: BoxError| error.downcast::<Error>().ok()?.report().stop;
                let result = call.await.map_err(stop);
                results.map(|results| results.send((job, result)))
            });
        }
        let rate = match it.fault {
            Fault::MoreCalls(factor) if (0.0..it.fault_lasts).contains(&now) => it.rate * factor,
            _ => it.rate,
        };
        now -= (1.0 - rng.random::<f64>()).ln() * it.burst as f64 / rate;
    }

    drop(results);
    let mut counts = Counts::default();
    while let Some((job, result)) = ended.recv().await {
        counts.calls += 1;
        counts.failed += u64::from(result.is_err());
        counts.refused += u64::from(result == Err(Some(Stop::AtLimit)));
        counts.worked += u64::from(result.is_ok() && matches!(job, Job::Work(_)));
    }
    counts
}
