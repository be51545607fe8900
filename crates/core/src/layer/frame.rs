//! The chain of enclosing work: handlers and retried attempts. Keys flow down it, and word of
//! writes and retries flows up.

use std::{
    collections::HashMap,
    fmt, iter, mem,
    sync::{Arc, Mutex},
};

use super::{
    lock,
    slot::{Loan, Slot, slot},
};
use crate::{IdempotencyKey, key::digest};

slot!(Enclosure = Enclosure { frame: None, unborn: false });

type Step = [u8; 16];

/// One piece of enclosing work.
pub struct Frame {
    parent: Option<Arc<Frame>>,
    state: Mutex<State>,
}

struct State {
    keys: Keys,
    below: Below,
}

enum Keys {
    /// Whatever the parent gives.
    Inherited,
    /// To be derived from this operation. Most work makes no keyed call, and never hashes it.
    Unseeded { scope: Box<[u8]>, key: IdempotencyKey },
    /// Derived from an operation, and the number of times that each step has occurred.
    Derived { seed: [u8; 32], occurrences: HashMap<Step, u64> },
    /// Drawn from the parent once, and given out again in each attempt.
    Remembered(HashMap<Step, Drawn>),
    /// The keys that the parent remembers, for an attempt that overlaps the parent's own.
    Copied(HashMap<Step, usize>),
}

#[derive(Default)]
struct Drawn {
    keys: Vec<IdempotencyKey>,
    used: usize,
}

/// Counts of the calls made under a frame.
#[derive(Clone, Copy, Debug, Default)]
pub struct Below {
    /// Writes that took effect, may have, or are under way.
    pub writes: usize,
    /// Those of them that would apply again if the enclosing work were rerun.
    pub unrepeatable: usize,
    /// Calls that are retrying, or that failed with their retries spent.
    pub retrying: usize,
    /// Calls that ended without a success.
    pub failures: usize,
    /// Whether any was given a random key, which a rerun would not repeat.
    pub random_keys: bool,
}

impl Below {
    /// The counts of the innermost work in scope.
    pub fn current() -> Self {
        Frame::current().as_deref().map(Frame::below).unwrap_or_default()
    }

    /// Whether the work's caller needs to be told more than a bare error can say.
    pub fn has_failed_or_written(self) -> bool {
        self.failures + self.writes > 0
    }

    /// Whether the work could be run again without repeating an effect of these calls.
    pub fn is_repeatable(self) -> bool {
        self.unrepeatable == 0 && !(self.random_keys && self.writes > 0)
    }
}

impl Frame {
    fn new(parent: Option<Arc<Self>>, keys: Keys) -> Arc<Self> {
        Arc::new(Self { parent, state: Mutex::new(State { keys, below: Below::default() }) })
    }

    pub(crate) fn plain(parent: Option<Arc<Self>>) -> Arc<Self> {
        Self::new(parent, Keys::Inherited)
    }

    pub(crate) fn seeded(mut frame: Arc<Self>, scope: &[u8], key: &IdempotencyKey) -> Arc<Self> {
        let keys = Keys::Unseeded { scope: scope.into(), key: key.clone() };
        // A frame that nothing else holds can become the seeded one.
        match Arc::get_mut(&mut frame).and_then(|frame| frame.state.get_mut().ok()) {
            Some(state) => state.keys = keys,
            None => return Self::new(Some(frame), keys),
        }
        frame
    }

    #[cold]
    fn attempt(parent: Option<Arc<Self>>) -> Arc<Self> {
        Self::new(parent, Keys::Remembered(HashMap::new()))
    }

    /// The innermost frame. A retry layer's is only made now that something needs it.
    #[inline]
    pub(crate) fn current() -> Option<Arc<Self>> {
        Enclosure::with(|Enclosure { frame, unborn }| {
            if mem::take(unborn) {
                *frame = Some(Self::attempt(frame.take()));
            }
            frame.clone()
        })
    }

    pub(crate) fn below(&self) -> Below {
        lock(&self.state).below
    }

    /// The key for the step's next occurrence, and whether a rerun of this work would repeat it.
    fn draw(&self, step: &[&[u8]]) -> (IdempotencyKey, bool) {
        let State { keys, below } = &mut *lock(&self.state);
        if let Keys::Unseeded { scope, key } = keys {
            let seed = digest(&[b"scope", scope, key.as_bytes()]);
            *keys = Keys::Derived { seed, occurrences: HashMap::new() };
        }
        let key = match (keys, &self.parent) {
            (Keys::Derived { seed, occurrences }, _) => {
                let step = digest(step);
                let occurrence = occurrences.entry(step).or_default();
                *occurrence += 1;
                IdempotencyKey::from_parts(&[seed, &step, &occurrence.to_le_bytes()])
            }
            (Keys::Remembered(steps), _) => {
                let drawn = steps.entry(digest(step)).or_default();
                drawn.used += 1;
                self.recall(&mut drawn.keys, drawn.used, step)
            }
            (Keys::Copied(occurrences), Some(parent))
                if let Keys::Remembered(steps) = &mut lock(&parent.state).keys =>
            {
                let name = digest(step);
                let occurrence = occurrences.entry(name).or_default();
                *occurrence += 1;
                parent.recall(&mut steps.entry(name).or_default().keys, *occurrence, step)
            }
            _ => {
                let (key, stable) = self.inherit(step);
                below.random_keys |= !stable;
                return (key, stable);
            }
        };
        (key, true)
    }

    /// The step's key for this occurrence, counted from 1, which is drawn if it is new.
    fn recall(
        &self,
        keys: &mut Vec<IdempotencyKey>,
        occurrence: usize,
        step: &[&[u8]],
    ) -> IdempotencyKey {
        if occurrence > keys.len() {
            keys.push(self.inherit(step).0);
        }
        keys[occurrence - 1].clone()
    }

    fn inherit(&self, step: &[&[u8]]) -> (IdempotencyKey, bool) {
        self.parent.as_ref().map_or_else(|| (IdempotencyKey::random(), false), |p| p.draw(step))
    }
}

impl fmt::Debug for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Frame").finish_non_exhaustive()
    }
}

/// The key for the next occurrence of the step that these parts name. It is the same in each
/// attempt of an enclosing retry and each run of an enclosing operation, and otherwise random.
#[inline]
pub fn next_key(step: &[&[u8]]) -> IdempotencyKey {
    match Frame::current() {
        Some(frame) => frame.draw(step).0,
        None => IdempotencyKey::random(),
    }
}

/// A frame, ready to be put in scope.
#[derive(Debug, Default)]
pub struct Enclosure {
    frame: Option<Arc<Frame>>,
    /// `frame` is still the parent: most attempts make no calls of their own, and never need one.
    unborn: bool,
}

impl Enclosure {
    pub(crate) fn of(frame: Arc<Frame>) -> Self {
        Self { frame: Some(frame), unborn: false }
    }

    /// Puts the frame in scope while `work` runs.
    #[inline(always)]
    pub fn enter<R>(&mut self, work: impl FnOnce() -> R) -> R {
        let loan = Loan::new(mem::take(self));
        let result = work();
        mem::forget(mem::replace(self, loan.end()));
        result
    }

    fn own(&self) -> Option<&Frame> {
        self.frame.as_deref().filter(|_| !self.unborn)
    }

    /// What the calls made inside have done.
    pub fn below(&self) -> Below {
        self.own().map(Frame::below).unwrap_or_default()
    }

    /// For an attempt that overlaps this one's, whose calls get the same keys.
    pub fn copy(&mut self) -> Self {
        Self::of(Frame::new(self.enter(Frame::current), Keys::Copied(HashMap::new())))
    }

    /// Starts another attempt, whose calls get the same keys as the last one's.
    pub fn rewind(&self) {
        if let Some(frame) = self.own()
            && let Keys::Remembered(steps) = &mut lock(&frame.state).keys
        {
            steps.values_mut().for_each(|drawn| drawn.used = 0);
        }
    }
}

/// A call's place under the work that encloses it.
#[derive(Clone, Debug, Default)]
pub struct Child {
    parent: Option<Arc<Frame>>,
}

impl Child {
    /// Joins the work now in scope, and gives the enclosure for this call's own attempts.
    #[inline]
    pub fn begin() -> (Self, Enclosure) {
        let parent = Frame::current();
        (Self { parent: parent.clone() }, Enclosure { frame: parent, unborn: true })
    }

    /// Changes the counts of all enclosing work.
    #[inline]
    pub fn tell(&self, change: impl Fn(&mut Below)) {
        for frame in iter::successors(self.parent.as_deref(), |frame| frame.parent.as_deref()) {
            change(&mut lock(&frame.state).below);
        }
    }
}
