use std::{
    pin::Pin,
    sync::Arc,
    task::{self, Poll},
    time::Duration,
};

use pin_project_lite::pin_project;
use tokio::time::Instant;

use crate::{
    IdempotencyKey,
    layer::{Below, Deadline, Enclosure, Frame, Moment},
};

/// What a piece of work passes to the calls that it makes: a deadline and stable child keys. It
/// also hears back whether those calls wrote anything or used up their retries.
///
/// The server layers put one in scope for each handler. It follows `.await` but not
/// `tokio::spawn`; carry it across with [`scope`](Self::scope):
///
/// ```
/// # use std::time::Duration;
/// # use tower_steady_core::Context;
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let handler = async {
///     let task = async { Context::current().deadline() };
///     tokio::spawn(Context::current().scope(task)).await.unwrap()
/// };
/// let context = Context::current().with_deadline(Duration::from_secs(2));
/// assert_eq!(context.scope(handler).await, context.deadline());
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Context {
    deadline: Option<Deadline>,
    frame: Arc<Frame>,
}

impl Context {
    /// A context that inherits nothing, for work that outlives its caller.
    pub fn detached() -> Self {
        Self { deadline: None, frame: Frame::plain(None) }
    }

    /// A context that inherits the deadline and keys now in scope.
    #[inline]
    pub fn current() -> Self {
        Self { deadline: Deadline::inherited(), frame: Frame::plain(Frame::current()) }
    }

    /// Shortens the deadline to at most `timeout` from now.
    #[inline]
    pub fn with_deadline(self, timeout: Duration) -> Self {
        let own = Deadline::total(Moment::now(), timeout);
        Self { deadline: Some(own.soonest(self.deadline)), ..self }
    }

    /// Derives the keys of calls made under this context from `scope` (the authenticated tenant)
    /// and `key`, so that a rerun of the same work sends the same keys.
    pub fn with_keys(self, scope: &[u8], key: &IdempotencyKey) -> Self {
        Self { frame: Frame::seeded(self.frame, scope, key), ..self }
    }

    /// When the work must be over.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline.map(|deadline| deadline.at.into())
    }

    /// Whether a write called under this context took effect, may have, or is still under way.
    pub fn may_have_applied(&self) -> bool {
        self.frame.below().writes > 0
    }

    /// Whether the work could be run again without repeating an effect of its calls: each write
    /// that may have applied was safe to repeat, or had a key that a rerun would send again.
    #[doc(hidden)]
    pub fn is_repeatable(&self) -> bool {
        self.frame.below().is_repeatable()
    }

    /// Whether a call made under this context used up its retries, was refused them, or is
    /// still retrying.
    #[doc(hidden)]
    pub fn retries_spent(&self) -> bool {
        self.frame.below().retrying > 0
    }

    /// Puts this context in scope whenever `future` runs. The deadline binds the calls that it
    /// makes; the future itself is not cancelled.
    pub fn scope<F: Future>(&self, future: F) -> Scoped<F> {
        Scoped { future, deadline: self.deadline, enclosure: Enclosure::of(self.frame.clone()) }
    }

    /// As [`scope`](Self::scope), and also while `call` makes the future.
    #[doc(hidden)]
    #[inline]
    pub fn scope_call<F>(self, call: impl FnOnce() -> F) -> Scoped<F> {
        let (deadline, mut enclosure) = (self.deadline, Enclosure::of(self.frame));
        Scoped { future: Deadline::scope(deadline, || enclosure.enter(call)), deadline, enclosure }
    }
}

pin_project! {
    /// A future with a [`Context`] in scope.
    #[derive(Debug)]
    pub struct Scoped<F> {
        #[pin]
        future: F,
        deadline: Option<Deadline>,
        enclosure: Enclosure,
    }
}

impl<F> Scoped<F> {
    /// When the work must be over.
    #[doc(hidden)]
    #[inline]
    pub fn deadline(&self) -> Option<Moment> {
        self.deadline.map(|deadline| deadline.at)
    }

    /// What the future's calls have done.
    #[doc(hidden)]
    pub fn below(&self) -> Below {
        self.enclosure.below()
    }
}

impl<F: Future> Future for Scoped<F> {
    type Output = F::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        Deadline::scope(*this.deadline, || this.enclosure.enter(|| this.future.poll(cx)))
    }
}
