//! The context that is ambient on this thread, for calls whose requests carry none.

use std::{
    cell::RefCell,
    marker::PhantomData,
    mem,
    panic::Location,
    ptr,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use tower_steady_internal::Deadline;

use super::{
    call_log::CallLog,
    effects::ChildEffects,
    lost::{self, LostWrite},
    node::Node,
};
use crate::{IdempotencyKey, Outcome, Report, Safety};

thread_local! {
    static AMBIENT: RefCell<CallScope> = const { RefCell::new(CallScope::EMPTY) };
}

/// A [`Context`](crate::Context) as a layer holds it. It may be empty, and costs no allocation.
#[derive(Clone, Debug, Default)]
pub struct CallScope {
    pub(super) deadline: Option<Deadline>,
    pub(super) node: Option<Arc<Node>>,
    /// Whether this is a call's own scope that still shares its parent's node. Most attempts make
    /// no calls of their own, and never need a node.
    pub(super) node_is_parents: bool,
    /// The line that made the call, for the warning about a write with no context.
    pub(super) caller: Option<&'static Location<'static>>,
}

impl CallScope {
    const EMPTY: Self = Self { deadline: None, node: None, node_is_parents: false, caller: None };

    /// The ambient scope.
    #[inline]
    pub fn current() -> Self {
        AMBIENT.try_with(|ambient| ambient.borrow_mut().share()).unwrap_or_default()
    }

    /// The ambient scope, for a call that the user's own code is making.
    #[inline]
    #[track_caller]
    pub fn of_caller() -> Self {
        Self { caller: Some(Location::caller()), ..Self::current() }
    }

    /// The scope of a call whose request carries `explicit`: that, or else the ambient one.
    ///
    /// An ambient scope inside `explicit` wins, since it may be a retry's or have less time.
    #[inline]
    pub fn capture(explicit: Option<impl Into<Self>>) -> Self {
        match explicit {
            Some(explicit) => explicit.into().unless_ambient_is_inside(),
            None => Self::current(),
        }
    }

    fn unless_ambient_is_inside(self) -> Self {
        let mut ambient = Self::current();
        ambient.add_deadline(self.deadline);
        if ambient.is_inside(&self) { ambient } else { self }
    }

    /// For a call that captured this scope and is now first polled: changes to the ambient scope,
    /// if the caller has put one around the call's future.
    #[inline]
    pub fn prefer_ambient(&mut self) {
        let ambient = Self::current();
        if ambient.node.is_some() { *self = ambient } else { self.add_deadline(ambient.deadline) }
    }

    /// The deadline that binds calls made in this scope.
    #[inline]
    pub fn deadline(&self) -> Option<Deadline> {
        self.deadline
    }

    /// Also binds calls by `deadline`, unless that is only an idle limit.
    #[inline]
    pub fn add_deadline(&mut self, deadline: Option<Deadline>) {
        if let Some(deadline) = deadline.filter(|deadline| !deadline.is_idle()) {
            self.deadline = Some(deadline.for_children().soonest(self.deadline));
        }
    }

    /// Makes this scope the ambient one, until the guard is dropped.
    #[inline]
    pub fn enter(&mut self) -> EnteredScope<'_> {
        self.swap_with_ambient();
        EnteredScope { outer: self, not_send: PhantomData }
    }

    /// The key for the next occurrence of the step that these parts name, as [`next_key`] gives
    /// it, and whether an earlier run or attempt may have had the same one.
    #[inline]
    pub fn next_key(&self, step: &[&[u8]]) -> (IdempotencyKey, bool) {
        match &self.node {
            Some(node) => node.next_key(step),
            None => (IdempotencyKey::random(), false),
        }
    }

    /// What the calls made in this scope have done.
    pub fn child_effects(&self) -> ChildEffects {
        let own = self.node.as_ref().filter(|_| !self.node_is_parents);
        own.map(|node| node.effects()).unwrap_or_default()
    }

    /// The log that must have a write's entry before the write is sent, if there is one.
    #[inline]
    pub fn call_log(&self) -> Option<&dyn CallLog> {
        self.node.as_ref()?.log.as_deref()
    }

    /// Tells any [`LostWrites`](crate::internal::LostWrites) of a write that begins in this scope, if
    /// the scope is empty and the write has no key of its own.
    #[inline]
    pub fn count_if_lost(&self, dependency: Option<&str>, has_own_key: impl FnOnce() -> bool) {
        if self.node.is_none() && lost::WATCHERS.load(Relaxed) > 0 && !has_own_key() {
            lost::count(LostWrite {
                dependency: dependency.map(Into::into),
                sent_from: self.caller,
            });
        }
    }

    /// Tells the enclosing work that a call begins, and becomes that call's own scope. Its first
    /// attempt runs in it.
    #[inline]
    pub fn begin_call(
        &mut self,
        safety: Safety,
        is_harmless: bool,
        repeatable: impl FnOnce() -> bool,
    ) -> ChildCall {
        self.node_is_parents = true;
        let Some(parent) = &self.node else { return ChildCall::default() };
        let is_write = safety != Safety::Read;
        let (writes, repeatable) = (is_write && !is_harmless, !is_write || repeatable());
        if writes {
            parent.record(|effects| effects.add_write(repeatable));
        } else if !repeatable {
            parent.record(|effects| effects.unrepeatable += 1);
        }
        ChildCall { parent: Some(parent.clone()), writes, repeatable, retrying: false }
    }

    /// Tells the enclosing work of a call that was refused before it began.
    pub fn record_refused_call(&self, report: &Report) {
        if let Some(parent) = &self.node {
            parent.record(|effects| *effects = effects.including(report));
        }
    }

    /// Given a call's own scope, that of a later attempt. Its calls get the same keys, and
    /// their effects count in this scope too.
    pub fn for_later_attempt(&mut self) -> Self {
        let first = self.share();
        Self { node: Some(Node::for_later_attempt(first.node)), ..first }
    }

    /// A clone, having first made the node that both must share.
    #[inline]
    fn share(&mut self) -> Self {
        if self.node_is_parents {
            self.node = Some(Node::for_first_attempt(self.node.take()));
            self.node_is_parents = false;
        }
        Self {
            deadline: self.deadline,
            node: self.node.clone(),
            node_is_parents: false,
            caller: None,
        }
    }

    fn is_inside(&self, outer: &Self) -> bool {
        let (Some(inner), Some(outer)) = (&self.node, &outer.node) else { return false };
        inner.ancestors().any(|node| ptr::eq(node, &**outer))
    }

    #[inline]
    fn swap_with_ambient(&mut self) {
        // A thread that is ending has no ambient scope.
        _ = AMBIENT.try_with(|ambient| mem::swap(self, &mut ambient.borrow_mut()));
    }
}

impl ChildEffects {
    /// Those of the innermost work that is running.
    pub fn current() -> Self {
        CallScope::current().child_effects()
    }
}

/// Keeps a [`CallScope`] ambient. It must not be held across an `.await`.
#[derive(Debug)]
#[must_use]
pub struct EnteredScope<'a> {
    outer: &'a mut CallScope,
    not_send: PhantomData<*const ()>,
}

impl Drop for EnteredScope<'_> {
    #[inline]
    fn drop(&mut self) {
        self.outer.swap_with_ambient();
    }
}

/// Keeps one call's share of its parent's [`ChildEffects`] up to date.
#[derive(Debug, Default)]
pub struct ChildCall {
    parent: Option<Arc<Node>>,
    writes: bool,
    repeatable: bool,
    retrying: bool,
}

impl ChildCall {
    /// The scope that the call was made in, with the deadline of the call's `own` scope.
    #[inline]
    pub fn parent_scope(&self, own: &CallScope) -> CallScope {
        CallScope { deadline: own.deadline, node: self.parent.clone(), ..CallScope::EMPTY }
    }

    /// Says whether the call is retrying, so that its parent's callers add no retries.
    #[inline]
    pub fn set_retrying(&mut self, retrying: bool) {
        if mem::replace(&mut self.retrying, retrying) != retrying
            && let Some(parent) = &self.parent
        {
            parent.record(|effects| match retrying {
                true => effects.retrying += 1,
                false => effects.retrying -= 1,
            });
        }
    }

    /// Says that the call has turned out to be safe to repeat.
    pub fn set_repeatable(&mut self) {
        if let Some(parent) = self.parent.as_ref().filter(|_| !self.repeatable) {
            parent.record(|effects| effects.unrepeatable -= 1);
        }
        self.repeatable = true;
    }

    /// Says that the call ended without a success.
    pub fn failed(&self, outcome: &Outcome) {
        let Some(parent) = &self.parent else { return };
        parent.record(|effects| {
            effects.failures += 1;
            effects.unanswered += usize::from(*outcome != Outcome::Failed);
            if !outcome.is_unknown() {
                effects.writes -= usize::from(self.writes);
                effects.unrepeatable -= usize::from(!self.repeatable);
            }
        });
    }
}

/// The key for the next occurrence of the step that these parts name. It is the same in each
/// attempt of an enclosing retry and each run of an enclosing operation, and otherwise random.
#[inline]
pub fn next_key(step: &[&[u8]]) -> IdempotencyKey {
    CallScope::current().next_key(step).0
}
