//! Starting tasks that keep the context.

use tokio::task::JoinHandle;

use super::{Scoped, scope::CallScope};

/// As `tokio::spawn`, but the task's calls share the deadline, keys and call log now in scope.
///
/// ```
/// # use std::time::Duration;
/// # use tower_steady_core::{Context, spawn};
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let context = Context::detached().with_deadline(Duration::from_secs(2));
/// let handler = async { spawn(async { Context::current().deadline() }).await.unwrap() };
/// assert_eq!(context.scope(handler).await, context.deadline());
/// # }
/// ```
#[track_caller]
pub fn spawn<F: Future<Output: Send> + Send + 'static>(future: F) -> JoinHandle<F::Output> {
    tokio::spawn(Scoped { future, scope: CallScope::current() })
}

/// As `tokio::task::spawn_blocking`, but with the context that is now in scope.
///
/// ```
/// # use std::time::Duration;
/// # use tower_steady_core::{Context, spawn_blocking};
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let context = Context::detached().with_deadline(Duration::from_secs(2));
/// let handler = async { spawn_blocking(|| Context::current().deadline()).await.unwrap() };
/// assert_eq!(context.scope(handler).await, context.deadline());
/// # }
/// ```
#[track_caller]
pub fn spawn_blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> JoinHandle<T> {
    let mut scope = CallScope::current();
    tokio::task::spawn_blocking(move || {
        let _entered = scope.enter();
        work()
    })
}
