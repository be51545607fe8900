//! Replacing the settings of a stack that clients have already been built from.

use std::sync::{
    Arc, Mutex, OnceLock,
    atomic::{
        AtomicU64,
        Ordering::{Acquire, Release},
    },
};

use tower_steady_core::layer::{PerThread, lock};

use tower_steady_retry::RetryClient;

use super::{Stack, StackSettings};
use crate::Http;

/// A [`Stack`] that can be replaced. Clients that are built from it follow, from their next call
/// on, and keep their connections. The `tower-steady` crate's `Registry` keeps one for each dependency.
///
/// ```
/// # use tower_steady::{Policy, http::Reloadable};
/// let payments = Reloadable::new(Policy::new("payments").build()?);
/// let client = payments.stack().reqwest_middleware();
///
/// let budget = payments.stack().budget().clone();
/// payments.replace(Policy::new("payments").max_attempts(5).budget(budget).build()?);
/// # Ok::<(), tower::BoxError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Reloadable(Arc<Latest>);

#[derive(Debug)]
struct Latest {
    /// Goes up after each change of `stack`.
    version: AtomicU64,
    stack: Mutex<Stack>,
}

/// Where a stack's settings came from, and which version of them it has.
#[derive(Clone, Debug)]
pub(super) struct Source {
    latest: Arc<Latest>,
    version: u64,
    /// It keeps its own budget, as one of its dependency's many hosts.
    pub(super) is_for_host: bool,
}

impl Reloadable {
    /// Starts with `stack`.
    pub fn new(stack: Stack) -> Self {
        Self(Arc::new(Latest { version: 0.into(), stack: Mutex::new(stack.current()) }))
    }

    /// Puts `stack` in force. Calls under way end by their old settings.
    pub fn replace(&self, stack: Stack) {
        let stack = stack.current();
        *lock(&self.0.stack) = stack;
        self.0.version.fetch_add(1, Release);
    }

    /// A stack that always has the latest settings.
    pub fn stack(&self) -> Stack {
        let version = self.0.version.load(Acquire);
        let source = Some(Source { latest: self.0.clone(), version, is_for_host: false });
        Stack(Arc::new(StackSettings { source, ..(*lock(&self.0.stack).0).clone() }))
    }
}

impl Stack {
    /// This stack as it is now, which no later reload changes.
    #[must_use]
    pub fn current(&self) -> Self {
        let Some(source) = &self.0.source else { return self.clone() };
        let latest = lock(&source.latest.stack).clone();
        if source.is_for_host { latest.for_host(self.budget().clone()) } else { latest }
    }
}

impl Source {
    /// The latest version, if it is not this one.
    #[inline]
    pub(super) fn newer_version(&self) -> Option<u64> {
        Some(self.latest.version.load(Acquire)).filter(|&version| version != self.version)
    }
}

/// Each thread's client for the latest settings, once there has been a reload.
#[derive(Debug)]
pub(super) struct ReloadedClients<S>(OnceLock<PerThread<Mutex<Versioned<S>>>>);

type Versioned<S> = (u64, Arc<Client<S>>);
type Client<S> = (Stack, RetryClient<S, Http>);

impl<S: Clone> ReloadedClients<S> {
    pub(super) fn new() -> Self {
        Self(OnceLock::new())
    }

    pub(super) fn get(&self, stack: &Stack, version: u64, transport: &S) -> Arc<Client<S>> {
        let make = || {
            let stack = stack.current();
            let client = stack.0.retry.client(transport.clone());
            (version, Arc::new((stack, client)))
        };
        let mut own =
            lock(self.0.get_or_init(PerThread::default).get_or_init(|| Mutex::new(make())));
        if own.0 < version {
            *own = make();
        }
        own.1.clone()
    }
}
