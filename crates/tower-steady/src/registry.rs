use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use http::uri::Authority;
use tokio::time::Instant;
use tower_steady_budget::{Budget, BudgetBuilder, Dial};
use tower_steady_http::Reloadable;
use tower_steady_internal::lock;

use crate::{
    Endpoints, Policy, RateLimit, Stack,
    settings::{Dependency, SettingsError},
};

/// How many of one dependency's authorities have budgets of their own.
const MAX_AUTHORITIES: usize = 1_024;
/// An authority that is unused this long may give up its place.
const IDLE: Duration = Duration::from_secs(60);

type Adjust = dyn Fn(&str, Policy) -> Policy + Send + Sync;

/// Hands out each dependency's [`Stack`], and keeps its budget, health and dial across reloads.
/// Clones are handles to the same registry.
///
/// ```
/// use tower_steady::{Registry, settings::Settings};
///
/// let read = |text| <Settings>::parse("app.toml", text);
/// let registry = Registry::new();
/// registry.load(&read("dependency.payments.budget.ratio = 0.1")?.dependencies)?;
/// let payments = registry.stack("payments").unwrap();
/// payments.budget().dial().switch_off();
///
/// registry.load(&read("dependency.payments.budget.ratio = 0.3")?.dependencies)?;
/// let now = registry.stack("payments").unwrap().budget().snapshot();
/// assert_eq!((now.ratio, now.switched_off), (0.3, true));
/// # Ok::<_, tower_steady::settings::SettingsError>(())
/// ```
#[derive(Clone)]
pub struct Registry {
    entries: Arc<Mutex<BTreeMap<String, RegisteredDependency>>>,
    dial: Dial,
    adjust: Arc<Adjust>,
}

struct RegisteredDependency {
    settings: Dependency,
    budget: BudgetBuilder,
    reloadable: Reloadable,
    /// From `reloadable`, since its last change.
    stack: Stack,
    authorities: Authorities,
}

impl RegisteredDependency {
    /// The endpoints of the dependency's `urls`. Their health outlasts a reload.
    fn listed_endpoints(&self) -> Option<&Endpoints> {
        self.stack.endpoints().filter(|_| self.settings.urls().is_some())
    }

    /// The dependency's rate limit. Its pauses and waiting calls outlast a reload.
    fn listed_rate_limit(&self) -> Option<&RateLimit> {
        self.stack.rate_limit().filter(|_| self.settings.rate_limit().is_some())
    }
}

#[derive(Default)]
struct Authorities {
    /// Each budget, and when it was last asked for.
    budgets: HashMap<(String, Option<u16>), (Budget, Instant)>,
    swept: Option<Instant>,
}

impl Registry {
    /// A registry with no dependencies yet.
    pub fn new() -> Self {
        Self::adjusting(|_, policy| policy)
    }

    /// A registry that passes each dependency's name and policy through `adjust`, which adds what
    /// no file can hold, such as a classifier. It must not use the registry, or set a budget.
    pub fn adjusting(adjust: impl Fn(&str, Policy) -> Policy + Send + Sync + 'static) -> Self {
        Self { entries: Arc::default(), dial: Dial::new(), adjust: Arc::new(adjust) }
    }

    /// Replaces all the dependencies at once. One that keeps its name keeps its budget's counts,
    /// its health and its dial.
    ///
    /// Clients that are already built follow from their next call, and keep their connections.
    /// Calls under way end by their old settings, and a dependency that is removed keeps its last.
    ///
    /// # Errors
    ///
    /// Names a setting that makes no sense. Nothing is changed.
    pub fn load(&self, dependencies: &BTreeMap<String, Dependency>) -> Result<(), SettingsError> {
        let mut entries = lock(&self.entries);
        let mut changed = Vec::new();
        for (name, settings) in dependencies {
            let old = entries.get(name);
            // An unchanged stack keeps the latencies that its hedging has learnt, too.
            if old.is_none_or(|old| !settings.repeats(&old.settings)) {
                let (policy, budget) = settings.check(name)?;
                let kept = old
                    .and_then(RegisteredDependency::listed_endpoints)
                    .filter(|_| settings.urls().is_some());
                let policy = kept.cloned().into_iter().fold(policy, Policy::endpoints);
                let kept = old.and_then(RegisteredDependency::listed_rate_limit);
                let kept = kept.filter(|_| settings.rate_limit().is_some());
                let policy = kept.cloned().into_iter().fold(policy, Policy::rate_limit);
                let live = match old {
                    Some(old) => old.stack.budget().clone(),
                    None => budget.clone().build()?,
                };
                let stack = (self.adjust)(name, policy).budget(live).build();
                let stack =
                    stack.map_err(|e| SettingsError::from(e).under(&["dependency", name]))?;
                changed.push((name, settings.clone(), budget, stack));
            }
        }

        entries.retain(|name, _| dependencies.contains_key(name));
        for (name, settings, budget, stack) in changed {
            let old = entries.remove(name);
            if let (Some(kept), Some(urls)) =
                (old.as_ref().and_then(RegisteredDependency::listed_endpoints), settings.urls())
            {
                kept.set(urls).expect("they were checked");
                kept.set_backups(settings.backup_urls()).expect("they were checked");
            }
            if let (Some(kept), Some(new)) = (
                old.as_ref().and_then(RegisteredDependency::listed_rate_limit),
                settings.rate_limit(),
            ) {
                kept.set(&new).expect("it is a whole limit");
            }
            let (reloadable, authorities) = match old {
                Some(old) => (old.reloadable, old.authorities),
                None => (Reloadable::new(stack.clone()), Authorities::default()),
            };
            let others = authorities.budgets.values().map(|(budget, _)| budget);
            for live in others.chain([stack.budget()]) {
                live.reconfigure(budget.clone()).expect("it was checked");
            }
            self.dial.attach(stack.budget());
            reloadable.replace(stack);
            let stack = reloadable.stack();
            entries.insert(
                name.clone(),
                RegisteredDependency { settings, budget, reloadable, stack, authorities },
            );
        }
        Ok(())
    }

    /// The dependencies' names, in order.
    pub fn names(&self) -> Vec<String> {
        lock(&self.entries).keys().cloned().collect()
    }

    /// The stack of the dependency called `name`. All such stacks share one budget.
    pub fn stack(&self, name: &str) -> Option<Stack> {
        Some(lock(&self.entries).get(name)?.stack.clone())
    }

    /// The same stack with a budget and health for `authority` alone, where one dependency stands
    /// for many hosts, as webhooks do. It obeys the dependency's dial.
    ///
    /// A dependency keeps 1,024 such budgets. Further authorities share the dependency's own,
    /// until one has been idle for a minute and gives up its place.
    pub fn stack_for(&self, name: &str, authority: &Authority) -> Option<Stack> {
        let mut entries = lock(&self.entries);
        let RegisteredDependency { budget, stack, authorities, .. } = entries.get_mut(name)?;
        let dials = [&self.dial, stack.budget().dial()];
        let budget = authorities.budget(authority, budget.clone(), dials);
        let budget = budget.unwrap_or_else(|| stack.budget().clone());
        Some(stack.for_host(budget))
    }

    /// The dial of every dependency, present and future.
    pub fn dial(&self) -> &Dial {
        &self.dial
    }
}

impl Authorities {
    fn budget(
        &mut self,
        authority: &Authority,
        settings: BudgetBuilder,
        dials: [&Dial; 2],
    ) -> Option<Budget> {
        let key = (authority.host().to_ascii_lowercase(), authority.port_u16());
        let now = Instant::now();
        if !self.budgets.contains_key(&key) && !self.make_room(now) {
            return None;
        }
        let (budget, asked) = self.budgets.entry(key).or_insert_with(|| {
            let budget = settings.build().expect("it was checked");
            dials.iter().for_each(|dial| dial.attach(&budget));
            (budget, now)
        });
        *asked = now;
        Some(budget.clone())
    }

    /// A budget in use is never evicted: its successor would start with a full reserve.
    fn make_room(&mut self, now: Instant) -> bool {
        let due = self.swept.is_none_or(|swept| now - swept >= IDLE / 10);
        if self.budgets.len() >= MAX_AUTHORITIES && due {
            self.swept = Some(now);
            self.budgets.retain(|_, (budget, asked)| {
                let state = budget.snapshot();
                now - *asked < IDLE || state.calls > 0 || state.waiting + state.in_flight > 0
            });
        }
        self.budgets.len() < MAX_AUTHORITIES
    }
}

impl Default for Registry {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registry").field("names", &self.names()).finish_non_exhaustive()
    }
}
