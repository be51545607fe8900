//! The layers on a request that is a plain number.

use std::{
    cell::RefCell,
    fmt::Debug,
    future::poll_fn,
    hint::black_box,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use metrics::{NoopRecorder, Recorder};
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::task::JoinSet;
use tower::{BoxError, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_steady::{
    Budget, BudgetLayer, DeadlineLayer, Hedge, IdempotencyKey, IdempotencyKeyLayer, RetryLayer,
    RetryPolicy, Safety, idempotency::Stamp, retry::Cloned,
};

use crate::{
    harness::{Entrant, Load, PendingOnce, Tasks, entrant},
    peers::{self, ATTEMPT_TIMEOUT, DEADLINE, Inner, Keyable},
    table::{Table, Target},
};

/// A number has no room for a key, so each side makes one and sets it aside.
#[derive(Clone)]
struct Aside;

thread_local! {
    static LATEST_KEY: RefCell<Option<IdempotencyKey>> = const { RefCell::new(None) };
}

impl<R> Stamp<R> for Aside {
    fn stamp(&self, request: &mut R) -> Option<IdempotencyKey> {
        LATEST_KEY.set(Some(tower_steady::idempotency::next_key(&[])));
        self.key(request)
    }

    fn key(&self, _: &mut R) -> Option<IdempotencyKey> {
        LATEST_KEY.with_borrow(Clone::clone)
    }
}

impl Keyable for u64 {
    fn keyed(self) -> Self {
        black_box(peers::random_uuid().hyphenated().encode_lower(&mut [0; 36]));
        self
    }
}

/// A request that remembers whether it has been sent before.
impl Keyable for Arc<AtomicBool> {
    fn keyed(self) -> Self {
        0.keyed();
        self
    }
}

fn echo() -> impl Inner<u64, Response = u64> {
    service_fn(|number| PendingOnce::new(Ok::<u64, BoxError>(number)))
}

fn steady<R: Keyable>(
    inner: impl Inner<R, Response = u64>,
    budget: Budget,
    hedge: Option<Hedge>,
) -> impl Service<R, Response = u64, Error = tower_steady::Error, Future: Send> + Clone + Send {
    let safety = if hedge.is_some() { |_: &R| Safety::Read } else { |_: &R| Safety::Write };
    let policy =
        RetryPolicy { attempt_timeout: Some(ATTEMPT_TIMEOUT), hedge, ..RetryPolicy::default() };
    ServiceBuilder::new()
        .layer(DeadlineLayer::new(DEADLINE))
        .layer(IdempotencyKeyLayer::new(Aside).dedupe_window(Duration::from_secs(3600)))
        .layer(BudgetLayer::new(budget))
        .layer(RetryLayer::with_policy(Cloned::new().safety(safety), policy).unwrap())
        .service(inner)
}

pub(crate) fn whole_stack() -> Vec<Entrant> {
    let ours = entrant("steady", steady(echo(), Budget::default(), None), || 7);
    [entrant("bare", echo(), || 7), ours].into_iter().chain(peers::all(echo(), 0.2, || 7)).collect()
}

pub(crate) fn with_a_recorder(table: &mut Table, load: Load) {
    table.row("`u64`, Prometheus", load, Target::None, || {
        // A recorder that is in place only during polls lets both sides run in one process.
        let under = |name, recorder: &'static (dyn Recorder + Sync)| {
            let service =
                steady(echo(), Budget::default(), None).map_future(move |call| async move {
                    let mut call = pin!(call);
                    poll_fn(|cx| metrics::with_local_recorder(recorder, || call.as_mut().poll(cx)))
                        .await
                });
            entrant(name, service, || 7)
        };
        let prometheus = PrometheusBuilder::new().set_buckets(&[0.01, 0.1, 1.0]).unwrap();
        let prometheus = Box::leak(Box::new(prometheus.build_recorder()));
        vec![
            entrant("bare", echo(), || 7),
            under("steady", prometheus),
            under("unrecorded", &NoopRecorder),
        ]
    });
}

pub(crate) fn hedging(table: &mut Table, load: Load) {
    table.row("`u64`, hedged", load, Target::None, || {
        let hedged = steady(echo(), Budget::default(), Some(Hedge::at_percentile(95.0)));
        vec![entrant("bare", echo(), || 7), entrant("steady", hedged, || 7)]
    });
}

fn flaky() -> impl Inner<Arc<AtomicBool>, Response = u64> + Copy {
    service_fn(|fails: Arc<AtomicBool>| {
        PendingOnce::new(if fails.swap(false, Relaxed) {
            Err(BoxError::from("reset"))
        } else {
            Ok(7)
        })
    })
}

/// One call in four fails once: few enough that every budget lets its retry go.
pub(crate) fn failures(table: &mut Table, tasks: Tasks) {
    let load = Load { skip_waits: true, ..Load::new(1, tasks) };
    table.row("A quarter retried", load, Target::None, || {
        let flaky = flaky();
        let count = Arc::new(AtomicU32::new(0));
        let request =
            move || Arc::new(AtomicBool::new(count.fetch_add(1, Relaxed).is_multiple_of(4)));
        let budget = Budget::builder().ratio(1.0).reserve(1_000).build().unwrap();
        let bare = entrant("bare", flaky, || Arc::new(AtomicBool::new(false)));
        let ours = entrant("steady", steady(flaky, budget, None), request.clone());
        [bare, ours].into_iter().chain(peers::all(flaky, 2.0, request)).collect()
    });
}

/// Every call of a burst fails once, as in a restart. Ours then wait at the gate, and are let go a
/// few at a time; the peers' only sleep.
pub(crate) fn restart(table: &mut Table, calls: usize) {
    fn burst<S>(name: &'static str, calls: usize, make: fn() -> S) -> Entrant
    where
        S: Service<Arc<AtomicBool>, Future: Send, Response: Send, Error: Debug + Send>,
        S: Clone + Send + 'static,
    {
        let run = service_fn(move |()| async move {
            let (service, fails) = (make(), name != "bare");
            let call = |_| service.clone().oneshot(Arc::new(AtomicBool::new(fails)));
            let results = JoinSet::from_iter((0..calls).map(call)).join_all().await;
            results.into_iter().try_for_each(|result| result.map(drop))
        });
        entrant(name, run, || ())
    }
    let load = Load { skip_waits: true, rounds: 11, ..Load::new(1, Tasks::Burst(calls)) };
    table.row("A restart", load, Target::OfFastest(2.0), || {
        vec![
            burst("bare", calls, flaky),
            burst("steady", calls, || {
                steady(flaky(), Budget::builder().ratio(1.0).build().unwrap(), None)
            }),
            burst("backon", calls, || peers::backon_stack(flaky())),
        ]
    });
}
