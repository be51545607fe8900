//! Choosing an endpoint, and ejecting those that do worse than the rest. Pure: the time is an
//! argument. No step takes longer for a longer list, but for changing the list or who is in use.

use std::{
    collections::{BTreeSet, HashMap},
    mem,
    time::Duration,
};

use rand::{RngExt, rngs::SmallRng, seq::IndexedRandom};
use tower_steady_core::{Effect, budget::Signal};
use tower_steady_internal::Timestamp;
use tower_steady_retry::NextEndpoint;

use crate::{
    endpoint::{Endpoint, Target},
    replica::{Replica, average},
};

mod standby;

/// A run of failures ejects its endpoint if, at the rate that the others fail, it would be this
/// unlikely. Beside others that never fail, that is a run of five.
const CHANCE: f64 = 1e-7;
const LEAST_FAILURE_RATE: f64 = 0.02;
/// About how many attempts the failure rate remembers.
const MEMORY: f64 = 200.0;
/// Failures are put down to single endpoints until they pass this share, or come this many in a row.
const WIDESPREAD_SHARE: f64 = 0.05;
const WIDESPREAD_RUN: u32 = 8;
/// How long a failing endpoint waits for a call that is safe to repeat, before it takes any.
const WAIT_FOR_REPEATABLE: Duration = Duration::from_secs(10);
/// An attempt that its caller gives up after this long casts doubt on its connection.
const LONG_WAIT: Duration = Duration::from_secs(1);
/// Random draws before the list is searched instead.
const DRAWS: usize = 8;

/// One endpoint's figures at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EndpointStatus {
    /// Which one.
    pub endpoint: Endpoint,
    /// Whether it gets only probes, and retries that have nowhere else to go.
    pub ejected: bool,
    /// Attempts under way.
    pub in_flight: u32,
    /// Its recent average.
    pub latency: Duration,
}

#[derive(Debug)]
pub(crate) struct Balancer {
    replicas: Vec<Replica>,
    /// The indexes of the endpoints in use: those of the lowest rank that has an endpoint which is
    /// not ejected.
    in_use: Vec<usize>,
    /// The endpoints of higher ranks that are not ejected, lowest rank first.
    standby: Vec<usize>,
    /// The ejected endpoints, by when their probe is due.
    ejected: BTreeSet<(Timestamp, usize)>,
    /// The average latency of successes over all endpoints, in seconds.
    pub(crate) latency: f64,
    /// Fading counts, which leave out runs of failures that have not ended.
    attempts: f64,
    failures: f64,
    /// Failures at any endpoint since the last success.
    run: u32,
    /// When the latest attempt that was answered had been sent.
    answered_from: Timestamp,
    /// As `answered_from`, but only for the endpoints in use.
    in_use_answered_from: Timestamp,
    pub(crate) rng: SmallRng,
}

/// What an attempt showed.
pub(crate) struct AttemptResult {
    pub(crate) signal: Signal,
    pub(crate) effect: Effect,
    pub(crate) sent_at: Timestamp,
    pub(crate) latency: Duration,
}

/// A change that the log should hear of.
pub(crate) enum HealthChange {
    Ejected,
    Returned,
}

impl Balancer {
    pub(crate) fn new(rng: SmallRng) -> Self {
        let (replicas, in_use, standby, ejected) = Default::default();
        let (run, answered_from, in_use_answered_from) = Default::default();
        let (latency, attempts, failures) = (0.0, 0.0, 0.0);
        Self {
            replicas,
            in_use,
            standby,
            ejected,
            latency,
            attempts,
            failures,
            run,
            answered_from,
            in_use_answered_from,
            rng,
        }
    }

    /// Replaces the list. An endpoint that stays keeps its figures.
    pub(crate) fn set(&mut self, targets: Vec<Target>, now: Timestamp) {
        let old = mem::take(&mut self.replicas).into_iter();
        let mut known: HashMap<_, _> =
            old.map(|it| (it.endpoint.target().clone(), Some(it))).collect();
        for target in targets {
            let new = || Some(Replica::new(Endpoint::new(target.clone()), self.latency, now));
            // An endpoint that is listed twice is kept only once.
            self.replicas.extend(known.entry(target.clone()).or_insert_with(new).take());
        }
        self.replicas.iter().enumerate().for_each(|(index, it)| it.endpoint.set_index(index));
        self.regroup();
    }

    /// The endpoint for an attempt, and whether that is a probe of one that is not in use.
    pub(crate) fn choose(
        &mut self,
        tried: &[Endpoint],
        repeatable: bool,
        now: Timestamp,
    ) -> Option<(Endpoint, bool)> {
        let probe = self.due_probe(now, repeatable).filter(|_| tried.is_empty());
        let standby = self.standby_for_retry(tried);
        let index = match probe.or(standby) {
            Some(index) => index,
            None if self.has_untried(tried) => self.better_of_two(tried, repeatable, now)?,
            None => self.when_all_tried(tried, repeatable, now)?,
        };
        if probe.is_some() {
            self.postpone_probe(index, now);
        }
        let replica = &mut self.replicas[index];
        replica.in_flight += 1;
        Some((replica.endpoint.clone(), probe.or(standby).is_some()))
    }

    /// The endpoint for a call that has tried all those in use.
    fn when_all_tried(
        &mut self,
        tried: &[Endpoint],
        repeatable: bool,
        now: Timestamp,
    ) -> Option<usize> {
        // One lost reply says less against an endpoint than a refusal or a run of failures does.
        let is_promising = |it: &Replica| it.failures == 0 || it.failures == 1 && !it.was_refused;
        let promising = self.in_use.iter().copied().filter(|&it| is_promising(&self.replicas[it]));
        let ejected = || self.ejected.iter().map(|&(_, index)| index);
        let best = promising
            .min_by_key(|&index| self.replicas[index].failures)
            .or_else(|| ejected().find(|&it| !tried.contains(&self.replicas[it].endpoint)));
        let last_resort = ejected().next();
        best.or_else(|| self.better_of_two(&[], repeatable, now)).or(last_resort)
    }

    /// Where a call that has `tried` these would go next.
    pub(crate) fn next_after(&self, tried: &[Endpoint]) -> NextEndpoint {
        let is_backup = match self.standby_for_retry(tried) {
            Some(index) => self.replicas[index].endpoint.is_backup(),
            None if self.has_untried(tried) => self.are_backups_in_use(),
            None => return NextEndpoint::Tried,
        };
        let fails_over = is_backup && !tried.iter().any(Endpoint::is_backup);
        if fails_over { NextEndpoint::Backup } else { NextEndpoint::Untried }
    }

    /// Whether an endpoint in use is not among `tried`.
    fn has_untried(&self, tried: &[Endpoint]) -> bool {
        self.in_use.len() > tried.len()
            || self.in_use.iter().any(|&index| !tried.contains(&self.replicas[index].endpoint))
    }

    fn due_probe(&self, now: Timestamp, repeatable: bool) -> Option<usize> {
        let &(due, index) = self.ejected.first()?;
        // Even a write can be sent again after a refused connection.
        let is_safe = repeatable || self.replicas[index].was_refused;
        (now >= if is_safe { due } else { due + WAIT_FOR_REPEATABLE }).then_some(index)
    }

    fn better_of_two(
        &mut self,
        tried: &[Endpoint],
        repeatable: bool,
        now: Timestamp,
    ) -> Option<usize> {
        let first = self.draw(tried, None)?;
        let Some(second) = self.draw(tried, Some(first)) else { return Some(first) };
        // A write that cannot be repeated avoids an endpoint whose last attempt failed. Other calls
        // can find out more safely whether it has recovered.
        let is_suspect = |index: usize| {
            let Replica { failures, was_refused, measured_at, .. } = self.replicas[index];
            !repeatable && failures > 0 && !was_refused && now - measured_at < WAIT_FOR_REPEATABLE
        };
        if is_suspect(first) != is_suspect(second) {
            return Some(if is_suspect(first) { second } else { first });
        }
        // Without some noise, the quickest of several idle endpoints would get every call.
        let noise = self.rng.random_range(-0.5..0.5_f64).exp2();
        let cost = |index: usize| self.replicas[index].cost(now, self.latency);
        let (better, other) =
            if cost(first) * noise <= cost(second) { (first, second) } else { (second, first) };
        let weight = self.replicas[better].weight(now) / self.replicas[other].weight(now);
        Some(if weight >= 1.0 || self.rng.random_bool(weight) { better } else { other })
    }

    fn draw(&mut self, tried: &[Endpoint], but: Option<usize>) -> Option<usize> {
        let fits =
            |&index: &usize| Some(index) != but && !tried.contains(&self.replicas[index].endpoint);
        let drawn =
            (0..DRAWS).filter_map(|_| self.in_use.choose(&mut self.rng).copied()).find(fits);
        drawn.or_else(|| self.in_use.iter().copied().find(fits))
    }

    /// The index of `endpoint`, unless it has left the list.
    fn find(&self, endpoint: &Endpoint) -> Option<usize> {
        let index = endpoint.index();
        (self.replicas.get(index)?.endpoint == *endpoint).then_some(index)
    }

    /// Whether a failure at `endpoint` counts against the whole dependency.
    pub(crate) fn counts_against_dependency(&self, endpoint: &Endpoint) -> bool {
        let Some(index) = self.find(endpoint) else { return false };
        if !self.is_in_use(index) {
            // With none in use, the ejected ones are all that there is.
            return self.in_use.is_empty();
        }
        self.in_use.len() + self.standby.len() == 1
            || self.run > WIDESPREAD_RUN
            || self.failures > WIDESPREAD_SHARE * self.attempts
    }

    pub(crate) fn release(&mut self, endpoint: &Endpoint) {
        if let Some(index) = self.find(endpoint) {
            self.replicas[index].in_flight -= 1;
        }
    }

    pub(crate) fn record(
        &mut self,
        endpoint: &Endpoint,
        ended: AttemptResult,
        now: Timestamp,
    ) -> Option<HealthChange> {
        let AttemptResult { signal, effect, sent_at, .. } = ended;
        let (index, latency) = (self.find(endpoint)?, ended.latency.as_secs_f64());
        if signal == Signal::Healthy {
            self.answered(endpoint, sent_at);
            return self.record_answer(index, &ended, now);
        }
        // An attempt with no answer shows only that an answer takes at least this long.
        let replica = &mut self.replicas[index];
        replica.measure(latency.max(replica.latency).max(self.latency), self.latency, now);
        let waited_in_vain =
            signal == Signal::TimedOut || signal == Signal::Neutral && ended.latency >= LONG_WAIT;
        if waited_in_vain && replica.answered_at <= sent_at {
            endpoint.record_silence();
        }
        if signal == Signal::Neutral {
            return None;
        }
        self.run = self.run.saturating_add(1);
        if replica.failures == 0 {
            replica.failing_since = now;
        }
        replica.failures = replica.failures.saturating_add(1);
        replica.was_refused = effect == Effect::NotSent;
        replica.was_throttled = signal == Signal::Throttled;
        let rate = (self.failures + 1.0) / (self.attempts + 2.0) + LEAST_FAILURE_RATE;
        let is_unlikely = rate.powf(replica.failures.into()) < CHANCE;
        let is_outlier = self.answered_from >= replica.failing_since;
        if !is_unlikely || !self.is_in_use(index) {
            return None;
        }
        let has_better_peer = is_outlier && self.in_use.len() > 1;
        if !has_better_peer && !self.gives_way_to_standby(index, is_outlier, now) {
            self.recall_lower_ranks();
            return None;
        }
        self.postpone_probe(index, now);
        self.regroup();
        Some(HealthChange::Ejected)
    }

    /// Notes that the dependency is answering, though this exchange may yet fail.
    pub(crate) fn answered(&mut self, endpoint: &Endpoint, sent_at: Timestamp) {
        (self.answered_from, self.run) = (self.answered_from.max(sent_at), 0);
        if self.find(endpoint).is_some_and(|index| self.is_in_use(index)) {
            self.in_use_answered_from = self.in_use_answered_from.max(sent_at);
        }
    }

    fn record_answer(
        &mut self,
        index: usize,
        ended: &AttemptResult,
        now: Timestamp,
    ) -> Option<HealthChange> {
        let (sent_at, is_refusal) = (ended.sent_at, ended.effect != Effect::Succeeded);
        if !is_refusal {
            self.latency = average(self.latency, ended.latency.as_secs_f64());
        }
        let replica = &mut self.replicas[index];
        let latency = replica.answered(ended.latency.as_secs_f64(), is_refusal, self.latency, now);
        if replica.probe_at.is_some() {
            // An answer to an attempt from before the failures does not show that they are over.
            if sent_at < replica.failing_since {
                return None;
            }
            replica.failures = 0;
            replica.reinstate(latency, now);
            self.regroup();
            return Some(HealthChange::Returned);
        }
        let run = f64::from(mem::take(&mut replica.failures)).min(MEMORY);
        let kept = (1.0 - (run + 1.0) / MEMORY).max(0.0);
        (self.attempts, self.failures) =
            (self.attempts * kept + run + 1.0, self.failures * kept + run);
        None
    }

    fn postpone_probe(&mut self, index: usize, now: Timestamp) {
        let replica = &mut self.replicas[index];
        replica.probe_at.inspect(|&at| _ = self.ejected.remove(&(at, index)));
        self.ejected.insert((replica.postpone_probe(now), index));
    }

    pub(crate) fn status(&self) -> Vec<EndpointStatus> {
        let status = |replica: &Replica| EndpointStatus {
            endpoint: replica.endpoint.clone(),
            ejected: replica.probe_at.is_some(),
            in_flight: replica.in_flight,
            latency: Duration::from_secs_f64(replica.latency),
        };
        self.replicas.iter().map(status).collect()
    }
}
