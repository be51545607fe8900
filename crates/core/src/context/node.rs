//! The tree of nested work: handlers, steps and attempts. Keys go down it, and effects go up.
//!
//! Derived keys are stored data, so how they are made may never change.

use std::{
    collections::HashMap,
    fmt, iter,
    panic::{RefUnwindSafe, UnwindSafe},
    sync::{Arc, Mutex},
};

use tower_steady_internal::lock;

use super::{call_log::CallLog, effects::ChildEffects};
use crate::{IdempotencyKey, key::digest};

type StepHash = [u8; 16];

/// One piece of work that can make calls.
pub(super) struct Node {
    parent: Option<Arc<Node>>,
    /// The call log of the nearest enclosing operation, if that keeps one.
    pub(super) log: Option<Arc<dyn CallLog>>,
    state: Mutex<NodeState>,
}

// All its state is behind locks, the log's included.
impl UnwindSafe for Node {}
impl RefUnwindSafe for Node {}

struct NodeState {
    keys: KeySource,
    effects: ChildEffects,
}

enum KeySource {
    /// Keys come from the parent, or are random if there is no parent.
    Parent,
    /// Keys are to be derived from this operation. Most work makes no keyed call, so the seed is
    /// hashed only when it is needed.
    Operation { scope: Box<[u8]>, key: IdempotencyKey },
    /// Keys are derived from an operation's seed, the step, and how often that step has occurred.
    Derived { seed: [u8; 32], occurrences: Occurrences },
    /// Keys are taken from the parent, and kept for the call's later attempts.
    FirstAttempt { kept: KeptKeys, occurrences: Occurrences },
    /// Keys are those that the first attempt, which is the parent, had or would have had.
    LaterAttempt(Occurrences),
}

type KeptKeys = HashMap<StepHash, Vec<IdempotencyKey>>;

#[derive(Default)]
struct Occurrences(HashMap<StepHash, u64>);

impl Occurrences {
    /// Counts from 1.
    fn next(&mut self, step: StepHash) -> u64 {
        *self.0.entry(step).and_modify(|count| *count += 1).or_insert(1)
    }
}

impl Node {
    fn new(parent: Option<Arc<Self>>, keys: KeySource) -> Arc<Self> {
        let state = Mutex::new(NodeState { keys, effects: ChildEffects::default() });
        let log = parent.as_ref().and_then(|parent| parent.log.clone());
        Arc::new(Self { parent, log, state })
    }

    pub(super) fn with_log(mut node: Arc<Self>, log: Option<Arc<dyn CallLog>>) -> Arc<Self> {
        if node.log.is_some() || log.is_some() {
            if Arc::get_mut(&mut node).is_none() {
                node = Self::inheriting(Some(node));
            }
            Arc::get_mut(&mut node).expect("nothing else holds it").log = log;
        }
        node
    }

    pub(super) fn inheriting(parent: Option<Arc<Self>>) -> Arc<Self> {
        Self::new(parent, KeySource::Parent)
    }

    pub(super) fn for_operation(
        mut parent: Arc<Self>,
        scope: &[u8],
        key: &IdempotencyKey,
    ) -> Arc<Self> {
        let keys = KeySource::Operation { scope: scope.into(), key: key.clone() };
        // A parent that nothing else holds can be reused.
        match Arc::get_mut(&mut parent).and_then(|node| node.state.get_mut().ok()) {
            Some(state) => state.keys = keys,
            None => return Self::new(Some(parent), keys),
        }
        parent
    }

    #[cold]
    pub(super) fn for_first_attempt(parent: Option<Arc<Self>>) -> Arc<Self> {
        let (kept, occurrences) = Default::default();
        Self::new(parent, KeySource::FirstAttempt { kept, occurrences })
    }

    pub(super) fn for_later_attempt(first: Option<Arc<Self>>) -> Arc<Self> {
        Self::new(first, KeySource::LaterAttempt(Occurrences::default()))
    }

    /// This node, and then each that encloses it.
    pub(super) fn ancestors(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self), |node| node.parent.as_deref())
    }

    pub(super) fn effects(&self) -> ChildEffects {
        lock(&self.state).effects
    }

    pub(super) fn mark_compensated(&self) {
        lock(&self.state).effects.compensated = true;
    }

    /// Changes the effects of this work and of all that encloses it.
    pub(super) fn record(&self, change: impl Fn(&mut ChildEffects)) {
        self.ancestors().for_each(|node| change(&mut lock(&node.state).effects));
    }

    /// The key for the step's next occurrence, and whether a rerun of this work would repeat it.
    pub(super) fn next_key(&self, step: &[&[u8]]) -> (IdempotencyKey, bool) {
        let NodeState { keys, effects } = &mut *lock(&self.state);
        if let KeySource::Operation { scope, key } = keys {
            let seed = digest(&[b"scope", scope, key.as_bytes()]);
            *keys = KeySource::Derived { seed, occurrences: Occurrences::default() };
        }
        let key = match (keys, &self.parent) {
            (KeySource::Derived { seed, occurrences }, _) => {
                let step = digest(step);
                let occurrence = occurrences.next(step).to_le_bytes();
                let key = IdempotencyKey::from_parts(&[seed, &step, &occurrence]);
                self.log.iter().for_each(|log| log.key_derived(&key));
                key
            }
            (KeySource::FirstAttempt { kept, occurrences }, _) => {
                self.kept_key(kept, occurrences, step)
            }
            (KeySource::LaterAttempt(occurrences), Some(first)) => {
                let mut parent = lock(&first.state);
                let KeySource::FirstAttempt { kept, .. } = &mut parent.keys else {
                    drop(parent);
                    return self.parents_key(step);
                };
                first.kept_key(kept, occurrences, step)
            }
            _ => {
                let (key, stable) = self.parents_key(step);
                effects.random_keys |= !stable;
                return (key, stable);
            }
        };
        (key, true)
    }

    /// The key that any attempt had for the step's next occurrence, or else a new one.
    fn kept_key(
        &self,
        kept: &mut KeptKeys,
        occurrences: &mut Occurrences,
        step: &[&[u8]],
    ) -> IdempotencyKey {
        let hash = digest(step);
        let (keys, occurrence) = (kept.entry(hash).or_default(), occurrences.next(hash) as usize);
        if occurrence > keys.len() {
            keys.push(self.parents_key(step).0);
        }
        keys[occurrence - 1].clone()
    }

    fn parents_key(&self, step: &[&[u8]]) -> (IdempotencyKey, bool) {
        match &self.parent {
            Some(parent) => parent.next_key(step),
            None => (IdempotencyKey::random(), false),
        }
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Node").finish_non_exhaustive()
    }
}
