//! Putting a handler or a task of your own through every crash and lost reply.
//!
//! A [`Rehearsal`] runs your work once with no fault, against a provider that it plays on a loopback
//! port. Then, for each call and each commit of that run, it starts afresh, crashes the work before
//! or after that point, loses the reply or throttles the call, and reruns the work until it finishes.
//! It reports each effect or row that was doubled, lost or left unlisted.
//!
//! ```
//! use std::time::Duration;
//! use hyper_util::{client::legacy::Client, rt::TokioExecutor};
//! use tower::Layer;
//! use tower_steady::{Policy, http::Body, once::{RunOnce, Task}};
//! use tower_steady_test::rehearsal::Rehearsal;
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
//! let day = Duration::from_secs(86_400);
//! let rehearsal = Rehearsal::new().run(move |stage| async move {
//!     let stack = Policy::new("bank").dedupe_window(day).build()?;
//!     let bank = stack.layer(Client::builder(TokioExecutor::new()).build_http());
//!     let renewals = RunOnce::new(stage.dedupe(), "renewals", day)?;
//!     let charge = http::Request::post(stage.url("/charges")).body(Body::from("amount=5"))?;
//!     let work = async |_| match bank.send(charge).await?.status() {
//!         http::StatusCode::OK => Ok(()),
//!         status => Err(format!("the bank answered {status}").into()),
//!     };
//!     Ok(renewals.run(&Task::new("acme", "sub-1".parse()?), work).await.into_result()?)
//! });
//! assert_eq!(rehearsal.await?.scenarios, 9);
//! # Ok(()) }
//! ```

mod compare;
mod findings;
mod provider;
mod scenario;
mod stage;
mod store;

use std::{
    fmt,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
};

use futures_util::TryFutureExt;
use tower::BoxError;

use self::scenario::{Mishap, Played, play};
pub use self::{
    findings::{Finding, Findings, Harm},
    provider::Call,
    stage::Stage,
};

/// How many scenarios are played at once. Each spends most of its time waiting.
const THREADS: usize = 8;

type Answer = dyn Fn(&Call) -> Option<(u16, String)> + Send + Sync;

/// What a rehearsal's provider does, and what counts as a fault. See the [module](self).
#[derive(Clone)]
#[must_use]
pub struct Rehearsal {
    answer: Arc<Answer>,
    replays_refusals: bool,
    account_header: Option<String>,
    keyless_paths: Vec<String>,
    harmless_paths: Vec<String>,
    allows_stuck: bool,
}

/// A rehearsal that found nothing wrong.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rehearsed {
    /// How many scenarios were played, the one with no fault included.
    pub scenarios: usize,
    /// How many of them left the work for an operator, as [`Rehearsal::allowing_stuck`] allows.
    pub stuck: usize,
    /// The method and path of each effect of the run with no fault.
    pub effects: Vec<String>,
}

impl Rehearsal {
    /// One whose provider answers every request with 200 and `{"id": "…"}`. It applies each write
    /// once for each `idempotency-key`, replays its reply, and refuses another request under that key.
    /// It answers a repeated DELETE with 404.
    pub fn new() -> Self {
        Self {
            answer: Arc::new(|_| None),
            replays_refusals: true,
            account_header: None,
            keyless_paths: Vec::new(),
            harmless_paths: Vec::new(),
            allows_stuck: false,
        }
    }

    /// Makes the provider answer with this status and JSON body, where `answer` gives them. A write
    /// takes effect if its status is 2xx. It is not asked about a replay. An answer's values may
    /// change between runs, but not so as to change which writes the work makes.
    pub fn provider(
        self,
        answer: impl Fn(&Call) -> Option<(u16, String)> + Send + Sync + 'static,
    ) -> Self {
        Self { answer: Arc::new(answer), ..self }
    }

    /// Makes the provider forget its refusals, so that a resend is judged afresh.
    pub fn forgetting_refusals(self) -> Self {
        Self { replays_refusals: false, ..self }
    }

    /// Makes the provider keep keys and effects apart for each value of this header.
    pub fn accounts_in(self, header: &str) -> Self {
        Self { account_header: Some(header.into()), ..self }
    }

    /// Makes the provider ignore keys on paths that start with `prefix`.
    pub fn ignoring_keys(mut self, prefix: &str) -> Self {
        self.keyless_paths.push(prefix.into());
        self
    }

    /// Lets effects on paths that start with `prefix` be lost or go unlisted, as a harmless call's may.
    pub fn harmless(mut self, prefix: &str) -> Self {
        self.harmless_paths.push(prefix.into());
        self
    }

    /// Accepts work that is left listed for an operator, as any with an unkeyed write or a
    /// `step` can be. A run that has diverged is still a finding.
    pub fn allowing_stuck(self) -> Self {
        Self { allows_stuck: true, ..self }
    }

    /// Rehearses `work`, which is one life of your process: it builds its clients and its layer from
    /// the [`Stage`], and makes one request or delivery, the same each time. `Ok` says that this
    /// has ended for good, in a success or a refusal. After an error it is run again, 5 times at most.
    ///
    /// Each run has a runtime of its own, which a crash ends, so keep no client between runs.
    ///
    /// # Errors
    ///
    /// Lists what went wrong, and under which fault. Once a run has diverged, no more are tried.
    ///
    /// # Panics
    ///
    /// If `work` does, or no temporary file, loopback port or thread can be had.
    pub async fn run<T, F: Future<Output = Result<T, BoxError>>>(
        self,
        work: impl Fn(Stage) -> F + Send + Sync + 'static,
    ) -> Result<Rehearsed, Findings> {
        let (done, result) = tokio::sync::oneshot::channel();
        let work = move |stage| work(stage).map_ok(drop);
        thread::spawn(move || done.send(catch_unwind(AssertUnwindSafe(|| self.play_all(&work)))));
        result.await.expect("the thread reports").unwrap_or_else(|panic| resume_unwind(panic))
    }

    fn play_all<F: Future<Output = Result<(), BoxError>>>(
        &self,
        work: &(impl Fn(Stage) -> F + Sync),
    ) -> Result<Rehearsed, Findings> {
        let plain = play(self, Mishap::None, work);
        let mut findings = compare::compare(self, &plain, &plain);
        let mishaps = if findings.is_empty() { Mishap::all_in(&plain) } else { Vec::new() };
        let (scenarios, next) = (mishaps.len() + 1, Mutex::new(mishaps.into_iter()));
        let played = Mutex::new(Vec::<Played>::new());
        thread::scope(|threads| {
            for _ in 0..THREADS {
                threads.spawn(|| {
                    while let Some(mishap) = { lock(&next).next() } {
                        let scenario = play(self, mishap, work);
                        let has_diverged = scenario.has_diverged();
                        lock(&played).push(scenario);
                        // Work that diverges once does so in most scenarios, and each rerun of it
                        // waits a second before it is stopped.
                        if has_diverged {
                            *lock(&next) = Vec::new().into_iter();
                        }
                    }
                });
            }
        });
        lock(&played).sort_by_key(|scenario| scenario.mishap);
        findings.extend(lock(&played).iter().flat_map(|it| compare::compare(self, &plain, it)));
        let effects = plain.effects.iter().map(|effect| effect.route.clone()).collect();
        let stuck = lock(&played).iter().filter(|it| !it.listed.is_empty()).count();
        if findings.is_empty() {
            Ok(Rehearsed { scenarios, stuck, effects })
        } else {
            Err(Findings(findings))
        }
    }
}

impl Default for Rehearsal {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Rehearsal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rehearsal").finish_non_exhaustive()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
