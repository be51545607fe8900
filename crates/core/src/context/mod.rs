//! What a piece of work passes to its calls, and what it hears back from them.

pub(crate) mod call_log;
mod effects;
pub(crate) mod lost;
mod node;
pub(crate) mod scope;
mod spawn;

use std::{
    pin::Pin,
    sync::Arc,
    task::{self, Poll},
    time::Duration,
};

use pin_project_lite::pin_project;
use tokio::time::Instant;
use tower_steady_internal::{Deadline, DeadlineKind, Timestamp};

use self::{call_log::CallLog, node::Node, scope::CallScope};
pub use self::{
    effects::ChildEffects,
    spawn::{spawn, spawn_blocking},
};
use crate::IdempotencyKey;

/// What a piece of work passes to the calls that it makes: a deadline and stable child keys. It
/// also hears back whether those calls wrote anything or used up their retries.
///
/// The server layers put one in scope for each handler, and a call captures it when it is made.
/// It follows `.await` but not `tokio::spawn`. To cross that, use [`spawn`] or
/// [`scope`](Self::scope), or put the context in an HTTP request's extensions. With the `axum`
/// feature, it is an extractor.
///
/// ```
/// # use std::time::Duration;
/// # use tower_steady_core::Context;
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let handler = async {
///     let task = async { Context::current().deadline() };
///     tokio::spawn(Context::current().scope(task)).await.unwrap()
/// };
///
/// let context = Context::current().with_deadline(Duration::from_secs(2));
/// assert_eq!(context.scope(handler).await, context.deadline());
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Context {
    deadline: Option<Deadline>,
    node: Arc<Node>,
}

impl Context {
    /// A context that inherits nothing, for work that outlives its caller.
    pub fn detached() -> Self {
        Self { deadline: None, node: Node::inheriting(None) }
    }

    /// A context that inherits the deadline and keys now in scope.
    #[inline]
    pub fn current() -> Self {
        let CallScope { deadline, node, .. } = CallScope::current();
        Self { deadline, node: Node::inheriting(node) }
    }

    /// A context for part of this one's work. It inherits from the context in scope if that is
    /// inside this one, and otherwise from this one.
    pub fn child(&self) -> Self {
        let CallScope { deadline, node, .. } = CallScope::capture(Some(self.clone()));
        Self { deadline, node: Node::inheriting(node) }
    }

    /// Shortens the deadline to at most `timeout` from now.
    #[inline]
    pub fn with_deadline(self, timeout: Duration) -> Self {
        let own = Deadline::new(DeadlineKind::Caller, Timestamp::now(), timeout);
        Self { deadline: Some(own.soonest(self.deadline)), ..self }
    }

    /// Derives the keys of calls made under this context from `scope` (the authenticated tenant)
    /// and `key`, so that a rerun of the same work sends the same keys.
    pub fn with_keys(self, scope: &[u8], key: &IdempotencyKey) -> Self {
        Self { node: Node::for_operation(self.node, scope, key), ..self }
    }

    /// Gives the writes made under this context to `log`, in place of any that it inherits. Call it
    /// before [`with_keys`](Self::with_keys), so that the log hears of those keys.
    pub fn with_call_log(self, log: Option<Arc<dyn CallLog>>) -> Self {
        Self { node: Node::with_log(self.node, log), ..self }
    }

    /// Counts an effect that no stack saw as a write that may have applied.
    pub fn mark_applied(&self) {
        self.node.record(|effects| effects.add_write(true));
    }

    /// Declares that the writes made so far under this context have been undone.
    pub fn mark_compensated(&self) {
        self.node.mark_compensated();
    }

    /// When the work must be over.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline.map(|deadline| deadline.at.into())
    }

    /// Whether a write called under this context took effect, may have, or is still under way.
    pub fn may_have_applied(&self) -> bool {
        self.child_effects().may_have_applied()
    }

    /// What the calls made under this context have done so far.
    pub fn child_effects(&self) -> ChildEffects {
        self.node.effects()
    }

    /// Puts this context in scope whenever `future` runs. The deadline binds the calls that it
    /// makes; the future itself is not cancelled.
    pub fn scope<F: Future>(&self, future: F) -> Scoped<F> {
        Scoped { future, scope: self.clone().into() }
    }
}

#[cfg(feature = "axum")]
impl<S: Sync> axum_core::extract::FromRequestParts<S> for Context {
    type Rejection = std::convert::Infallible;

    async fn from_request_parts(
        _: &mut http::request::Parts,
        _: &S,
    ) -> Result<Self, Self::Rejection> {
        Ok(Self::current())
    }
}

impl From<Context> for CallScope {
    #[inline]
    fn from(Context { deadline, node }: Context) -> Self {
        Self { deadline, node: Some(node), node_is_parents: false, caller: None }
    }
}

pin_project! {
    /// A future with a [`Context`] in scope.
    #[derive(Debug)]
    pub struct Scoped<F> {
        #[pin]
        future: F,
        scope: CallScope,
    }
}

impl<F: Future> Future for Scoped<F> {
    type Output = F::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        let _entered = this.scope.enter();
        this.future.poll(cx)
    }
}
