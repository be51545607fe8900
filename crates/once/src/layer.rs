use std::{
    fmt, mem,
    sync::Arc,
    task::{self, Poll},
};

use futures_util::future::{BoxFuture, FutureExt};
use serde::{Serialize, de::DeserializeOwned};
use tower_layer::Layer;
use tower_service::Service;
use tower_steady_core::{BoxError, Context};

use super::{Handled, Reason, RunOnce, Task};
use tower_steady_dedupe::{Operation, internal::Shielded};

type Identify<M> = dyn Fn(&M) -> Result<Task, BoxError> + Send + Sync;

/// [`RunOnce`] as a layer over any message type `M`.
///
/// The inner service takes each new message beside its [`Operation`], and the outer one answers
/// [`Handled`]. Once polled, a call goes on to its end even if it is dropped, under the engine's
/// time limit.
///
/// ```
/// # use std::time::Duration;
/// # use tower::{BoxError, Layer, ServiceExt, service_fn};
/// # use tower_steady_dedupe::{Dedupe, MemoryStore, Operation};
/// # use tower_steady_once::*;
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), BoxError> {
/// # let once = RunOnce::new(Dedupe::leased(MemoryStore::new()), "mail", Duration::from_secs(60))?;
/// struct Mail { id: &'static str, text: &'static str }
///
/// let send = service_fn(async |(mail, _): (Mail, Operation)| Ok::<_, BoxError>(mail.text.len()));
/// let identify = |mail: &Mail| Ok(Task::new("acme", mail.id.parse()?).payload(mail.text));
/// let consumer = RunOnceLayer::new(once, identify).layer(send);
///
/// let first = consumer.clone().oneshot(Mail { id: "17", text: "hello" }).await?;
/// assert!(matches!(first, Handled::Acknowledge { result: Ok(5), .. }));
/// let other = consumer.oneshot(Mail { id: "17", text: "goodbye" }).await?;
/// assert!(matches!(other, Handled::SetAside(Reason::Mismatch)));
/// # Ok(()) }
/// ```
pub struct RunOnceLayer<M, C = ()> {
    once: RunOnce<C>,
    identify: Arc<Identify<M>>,
}

impl<M, C> RunOnceLayer<M, C> {
    /// Runs the task that `identify` finds in each message. If it fails, the message is set aside.
    pub fn new(
        once: RunOnce<C>,
        identify: impl Fn(&M) -> Result<Task, BoxError> + Send + Sync + 'static,
    ) -> Self {
        Self { once, identify: Arc::new(identify) }
    }
}

impl<S, M, C> Layer<S> for RunOnceLayer<M, C> {
    type Service = RunOnceService<S, M, C>;

    fn layer(&self, inner: S) -> Self::Service {
        RunOnceService { inner, layer: self.clone() }
    }
}

/// The service that a [`RunOnceLayer`] makes. Only `poll_ready` returns an error. A failure of the
/// work comes back in the response, which says whether to redeliver.
pub struct RunOnceService<S, M, C = ()> {
    inner: S,
    layer: RunOnceLayer<M, C>,
}

impl<S, M, C> Service<M> for RunOnceService<S, M, C>
where
    S: Service<(M, Operation<C>), Future: Send> + Clone + Send + 'static,
    S::Response: Serialize + DeserializeOwned + Send,
    S::Error: Into<BoxError>,
    M: Send + 'static,
    C: Send + 'static,
{
    type Response = Handled<S::Response>;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<Self::Response, S::Error>>;

    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, message: M) -> Self::Future {
        let (once, task) = (self.layer.once.clone(), (self.layer.identify)(&message));
        let clone = self.inner.clone();
        let mut ready = mem::replace(&mut self.inner, clone);
        let work = move |operation| ready.call((message, operation));
        let handling = Context::detached().scope(async move {
            match task {
                Ok(task) => once.try_run(&task, work).await,
                Err(error) => Handled::SetAside(Reason::Unidentified(error)),
            }
        });
        Box::pin(async { Shielded(Some(Box::pin(handling))).map(Ok).await })
    }
}

impl<M, C> Clone for RunOnceLayer<M, C> {
    fn clone(&self) -> Self {
        Self { once: self.once.clone(), identify: self.identify.clone() }
    }
}

impl<S: Clone, M, C> Clone for RunOnceService<S, M, C> {
    fn clone(&self) -> Self {
        self.layer.layer(self.inner.clone())
    }
}

impl<M, C> fmt::Debug for RunOnceLayer<M, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RunOnceLayer").field(&self.once).finish()
    }
}

impl<S: fmt::Debug, M, C> fmt::Debug for RunOnceService<S, M, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RunOnceService").field(&self.inner).field(&self.layer.once).finish()
    }
}
