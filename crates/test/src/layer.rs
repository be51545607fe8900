use std::{
    mem,
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::future::BoxFuture;
use tokio::time::sleep;
use tower::{BoxError, Layer, Service, ServiceExt};

use crate::{Fault, Injected, Seen, script::Script};

/// Plays a script of faults on any service whose requests can be cloned. It uses no socket, so it
/// runs on tokio's paused clock.
///
/// A fault that withholds the service's reply becomes an [`Injected`] error. Clones of the layer
/// and its services share one script.
///
/// ```
/// # use tower::{BoxError, Layer, ServiceExt, service_fn};
/// # use tower_steady_test::{Fault, FaultLayer, Injected};
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), BoxError> {
/// let faults = FaultLayer::new([Fault::DropReply]);
/// let double = faults.layer(service_fn(|n: u32| async move { Ok::<_, BoxError>(n * 2) }));
///
/// let error = double.clone().oneshot(1).await.unwrap_err();
/// assert_eq!(error.downcast_ref(), Some(&Injected(Fault::DropReply)));
/// assert_eq!(double.oneshot(2).await?, 4);
/// assert_eq!(faults.seen()[1].request, 2);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct FaultLayer<R> {
    script: Arc<Script<R>>,
}

impl<R: Clone> FaultLayer<R> {
    /// Applies `faults` in order, one to each request.
    pub fn new(faults: impl IntoIterator<Item = Fault, IntoIter: Send + 'static>) -> Self {
        Self { script: Arc::new(Script::new(faults.into_iter())) }
    }

    /// Replaces the rest of the script.
    pub fn inject(&self, faults: impl IntoIterator<Item = Fault, IntoIter: Send + 'static>) {
        self.script.replace(faults.into_iter());
    }

    /// Every request so far, oldest first.
    pub fn seen(&self) -> Vec<Seen<R>> {
        self.script.seen()
    }

    /// Waits until `count` requests have arrived in all.
    pub async fn wait_for(&self, count: usize) {
        self.script.wait_for(count).await;
    }
}

impl<S, R> Layer<S> for FaultLayer<R> {
    type Service = FaultService<S, R>;

    fn layer(&self, inner: S) -> FaultService<S, R> {
        FaultService { inner, script: self.script.clone() }
    }
}

/// A service behind a [`FaultLayer`].
#[derive(Clone, Debug)]
pub struct FaultService<S, R> {
    inner: S,
    script: Arc<Script<R>>,
}

impl<S, R> Service<R> for FaultService<S, R>
where
    S: Service<R, Response: Send, Error: Into<BoxError>, Future: Send> + Clone + Send + 'static,
    R: Clone + Send + 'static,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<S::Response, BoxError>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, request: R) -> Self::Future {
        let (_, fault) = self.script.admit(request.clone());
        let unready = self.inner.clone();
        let mut inner = mem::replace(&mut self.inner, unready).map_err(Into::<BoxError>::into);
        Box::pin(async move {
            match fault {
                Fault::Pass => inner.call(request).await,
                Fault::Reset | Fault::Refuse | Fault::Answer(_) => Err(Injected(fault).into()),
                Fault::DropReply | Fault::CutBody | Fault::ReplaceReply(_) => {
                    _ = inner.call(request).await;
                    Err(Injected(fault).into())
                }
                Fault::DeliverTwice => {
                    _ = inner.call(request.clone()).await;
                    inner.oneshot(request).await
                }
                Fault::Stall(time) => {
                    sleep(time).await;
                    inner.call(request).await
                }
                Fault::StallReply(time) => {
                    let result = inner.call(request).await;
                    sleep(time).await;
                    result
                }
            }
        })
    }
}
