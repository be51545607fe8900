use std::{
    io, mem,
    net::SocketAddr,
    sync::{Arc, Mutex, Weak},
    task::{Context, Poll, Waker},
    time::Duration,
};

use rand::{SeedableRng, rngs::SmallRng};
use tokio::{runtime::Handle, time::timeout};
use tower_steady_core::{ConfigError, Effect, budget::Signal};
use tower_steady_internal::{Timestamp, lock};
use tower_steady_retry::NextEndpoint;

use crate::{
    balancer::{AttemptResult, Balancer, EndpointStatus, HealthChange},
    dns::{self, DueLookup, Lookup, NameTable},
    endpoint::{Endpoint, Rank, Target},
};

const MAX_ENTRIES: usize = 100_000;
/// A probe's call asks for a retry once it has taken this many times the usual latency.
const PROBE_PATIENCE: f64 = 4.0;
const LEAST_PROBE_TIMEOUT: Duration = Duration::from_millis(100);

/// A dependency's replicas, as a list that can change. Clones are handles to the same list.
///
/// The dependency's `dedupe_window` speaks for all of them: they must share one store of keys.
///
/// ```
/// # use tower_steady_endpoints::Endpoints;
/// let orders = Endpoints::new(["http://10.0.0.1:7001", "http://10.0.0.2:7001"])?;
///
/// orders.set(["http://10.0.0.2:7001"])?;
/// assert_eq!(orders.status()[0].endpoint.to_string(), "10.0.0.2:7001");
/// # Ok::<_, tower_steady_core::ConfigError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Endpoints(Arc<Mutex<EndpointList>>);

#[derive(Debug)]
struct EndpointList {
    balancer: Balancer,
    names: NameTable,
    /// Whether an attempt has failed since the names were last checked.
    had_failure: bool,
}

impl Endpoints {
    /// One endpoint for each entry: a URL with no path, or a host with or without a port. A list
    /// may be empty, and has at most 100,000 entries.
    ///
    /// # Errors
    ///
    /// Names the first entry that is neither.
    pub fn new(entries: impl IntoIterator<Item: AsRef<str>>) -> Result<Self, ConfigError> {
        let balancer = Balancer::new(rand::make_rng());
        let list = EndpointList { balancer, names: NameTable::default(), had_failure: false };
        let this = Self(Arc::new(Mutex::new(list)));
        this.set(entries)?;
        Ok(this)
    }

    /// Makes each name stand for all its addresses. While calls are made, names are looked up
    /// again every 10 seconds, and every second while attempts fail. After a quiet spell, calls wait
    /// up to 2 seconds for a new answer.
    #[must_use]
    pub fn resolving(self) -> Self {
        self.resolving_with(dns::ask_system)
    }

    /// As [`resolving`](Self::resolving), with `lookup` in place of the system's resolver. It is
    /// given a host and a port.
    #[must_use]
    pub fn resolving_with<F>(
        self,
        lookup: impl Fn(String, u16) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = io::Result<Vec<SocketAddr>>> + Send + 'static,
    {
        lock(&self.0).names.resolver =
            Some(Arc::new(move |host, port| Box::pin(lookup(host, port))));
        self
    }

    /// Makes the choices repeatable, for tests and simulations.
    #[must_use]
    pub fn seeded(self, seed: u64) -> Self {
        lock(&self.0).balancer.rng = SmallRng::seed_from_u64(seed);
        self
    }

    /// Replaces the list. An endpoint that stays keeps its health, and attempts under way run on.
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new). Nothing is changed.
    pub fn set(&self, entries: impl IntoIterator<Item: AsRef<str>>) -> Result<(), ConfigError> {
        self.replace(entries, Rank::default())
    }

    /// Replaces the list of backups, which is empty at first. A backup gets calls only while every
    /// other endpoint is ejected, and retries only when those are failing.
    ///
    /// ```
    /// # use tower_steady_endpoints::Endpoints;
    /// let orders = Endpoints::new(["http://10.0.0.1:7001", "http://10.0.0.2:7001"])?;
    /// orders.set_backups(["http://10.8.0.1:7001"])?;
    /// assert!(orders.status()[2].endpoint.is_backup());
    /// # Ok::<_, tower_steady_core::ConfigError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new). Nothing is changed.
    pub fn set_backups(
        &self,
        entries: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<(), ConfigError> {
        self.replace(entries, Rank { is_backup: true, ..Rank::default() })
    }

    fn replace(
        &self,
        entries: impl IntoIterator<Item: AsRef<str>>,
        rank: Rank,
    ) -> Result<(), ConfigError> {
        let parse = |(position, text): (usize, _)| {
            let fits = position <= MAX_ENTRIES;
            ConfigError::check(fits, rank.setting(), "has more than 100,000 entries")?;
            Target::parse(position, AsRef::<str>::as_ref(&text), rank)
        };
        let entries = (1..).zip(entries).map(parse).collect::<Result<_, _>>()?;
        let EndpointList { balancer, names, .. } = &mut *lock(&self.0);
        names.set(entries, rank.is_backup);
        balancer.set(names.targets(), Timestamp::now());
        Ok(())
    }

    /// Each endpoint's figures, as they are now.
    pub fn status(&self) -> Vec<EndpointStatus> {
        lock(&self.0).balancer.status()
    }

    /// Starts the lookups that are due. Ready unless one of them replaces a stale answer.
    pub(crate) fn poll_names(&self, cx: &mut Context<'_>) -> Poll<()> {
        let mut list = lock(&self.0);
        if list.names.resolver.is_none() {
            return Poll::Ready(());
        }
        let had_failure = list.had_failure;
        let lookups = list.names.due(Timestamp::now(), had_failure);
        list.had_failure &= lookups.is_empty();
        let is_held = list.names.holds(list.had_failure || list.balancer.are_backups_in_use());
        if is_held {
            list.names.held.push(cx.waker().clone());
        }
        drop(list);
        for DueLookup { name, lookup, holds_calls } in lookups {
            let list = Arc::downgrade(&self.0);
            let pending = PendingLookup { list, name, found: Vec::new(), holds_calls };
            if let Ok(runtime) = Handle::try_current() {
                runtime.spawn(pending.run(lookup));
            }
        }
        if is_held { Poll::Pending } else { Poll::Ready(()) }
    }

    /// Chooses the endpoint of an attempt that is sent `now`, whose call has
    /// `tried` some already. Only a `repeatable` call is likely to be used as a probe.
    ///
    /// # Errors
    ///
    /// If the list is empty.
    pub(crate) fn lease(
        &self,
        tried: &[Endpoint],
        repeatable: bool,
        now: Timestamp,
    ) -> Result<Lease, NoEndpoints> {
        let mut list = lock(&self.0);
        let (endpoint, is_probe) =
            list.balancer.choose(tried, repeatable, now).ok_or(NoEndpoints)?;
        let usual = Duration::from_secs_f64(list.balancer.latency * PROBE_PATIENCE);
        drop(list);
        let probe_timeout = is_probe.then(|| usual.max(LEAST_PROBE_TIMEOUT));
        Ok(Lease { list: Some(self.clone()), endpoint, sent_at: now, probe_timeout, judged: false })
    }

    pub(crate) fn next_endpoint(&self, tried: &[Endpoint]) -> NextEndpoint {
        lock(&self.0).balancer.next_after(tried)
    }
}

/// Records a lookup when it is dropped, so that a runtime's end does not leave it pending for ever.
struct PendingLookup {
    list: Weak<Mutex<EndpointList>>,
    name: Target,
    found: Vec<SocketAddr>,
    holds_calls: bool,
}

impl PendingLookup {
    async fn run(mut self, mut lookup: Lookup) {
        let result = match timeout(dns::LONGEST_HOLD, &mut lookup).await {
            Ok(result) => result,
            Err(_) => {
                self.release_calls();
                lookup.await
            }
        };
        match result {
            Ok(found) => self.found = found,
            Err(error) => {
                tracing::warn!(name = self.name.uri.host(), %error, "a name did not resolve")
            }
        }
    }

    fn release_calls(&mut self) {
        if let Some(list) = self.list.upgrade().filter(|_| mem::take(&mut self.holds_calls)) {
            let held = lock(&list).names.release(&self.name);
            held.into_iter().for_each(Waker::wake);
        }
    }
}

impl Drop for PendingLookup {
    fn drop(&mut self) {
        let (Some(list), now) = (self.list.upgrade(), Timestamp::now()) else { return };
        let mut locked = lock(&list);
        let EndpointList { balancer, names, .. } = &mut *locked;
        if names.record(&self.name, mem::take(&mut self.found), now) {
            balancer.set(names.targets(), now);
        }
        drop(locked);
        self.release_calls();
    }
}

/// One attempt's use of an endpoint, which counts as its load until this is ended or dropped.
#[derive(Debug)]
pub(crate) struct Lease {
    /// `None` once it has ended.
    list: Option<Endpoints>,
    pub(crate) endpoint: Endpoint,
    sent_at: Timestamp,
    pub(crate) probe_timeout: Option<Duration>,
    /// Whether the attempt has already been counted as a failure.
    judged: bool,
}

impl Lease {
    pub(crate) fn note_head(&self) {
        if let Some(Endpoints(list)) = &self.list {
            lock(list).balancer.answered(&self.endpoint, self.sent_at);
        }
    }

    /// Counts an attempt that has had no answer so far.
    pub(crate) fn record_silence(&mut self, signal: Signal, is_end: bool) -> bool {
        self.list.is_some()
            && self.record(signal, Effect::Unknown, Timestamp::now() - self.sent_at, is_end)
    }

    pub(crate) fn record(
        &mut self,
        mut signal: Signal,
        effect: Effect,
        latency: Duration,
        is_end: bool,
    ) -> bool {
        let Some(Endpoints(list)) = &self.list else { return false };
        if mem::replace(&mut self.judged, true) && signal != Signal::Healthy {
            signal = Signal::Neutral;
        }
        let (mut locked, now) = (lock(list), Timestamp::now());
        locked.had_failure |= !matches!(signal, Signal::Healthy | Signal::Neutral);
        let ended = AttemptResult { signal, effect, sent_at: self.sent_at, latency };
        let change = locked.balancer.record(&self.endpoint, ended, now);
        let counts_against_dependency = locked.balancer.counts_against_dependency(&self.endpoint);
        if is_end {
            locked.balancer.release(&self.endpoint);
        }
        drop(locked);
        self.list.take_if(|_| is_end);
        match change {
            Some(HealthChange::Ejected) => {
                tracing::warn!(endpoint = %self.endpoint, "endpoint ejected")
            }
            Some(HealthChange::Returned) => {
                tracing::info!(endpoint = %self.endpoint, "endpoint returned")
            }
            None => {}
        }
        counts_against_dependency
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.record_silence(Signal::Neutral, true);
    }
}

/// The cause of an error when a call was not sent because its dependency has no endpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the dependency's list of endpoints is empty")]
#[non_exhaustive]
pub struct NoEndpoints;
