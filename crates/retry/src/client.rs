use std::sync::{Arc, Mutex};

use tower::Service;
use tower_steady_core::BoxError;

use crate::{
    adapter::{Judge, Replay},
    config::{Config, Target},
    driver::{NewCall, ResponseFuture},
};

/// Starts calls whose settings are given as an argument, as a `Stack` does.
///
/// Each call holds a count on it, so keep one for each thread.
///
/// ```
/// use tower::{BoxError, service_fn};
/// use tower_steady_core::{Safety, layer::{CallScope, CallSettings}};
/// use tower_steady_retry::{NewCall, RetryLayer};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), BoxError> {
/// let mut double = service_fn(async |n: u32| Ok::<_, BoxError>(n * 2));
/// let client = RetryLayer::default().client(double);
///
/// let (scope, settings) = (CallScope::current(), CallSettings::default());
/// let call = NewCall { saved: 4, safety: Safety::Read, scope, settings };
/// assert_eq!(client.start(&mut double, call).await?, 8);
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct RetryClient<S, P>(Arc<Target<S, P>>);

impl<S, P> RetryClient<S, P> {
    pub(crate) fn new(config: Arc<Config<P>>, spare: S) -> Self {
        Self(Arc::new(Target { config, spare: Mutex::new(spare) }))
    }

    /// Starts a call. Its first attempt goes to `ready`, which is not called if the call has no
    /// time left or the budget refuses it.
    #[inline]
    pub fn start<Req>(&self, ready: &mut S, call: NewCall<P::Saved>) -> ResponseFuture<S, P, Req>
    where
        P: Replay<Req> + Judge<Req, S::Response>,
        S: Service<<P as Replay<Req>>::Request, Error: Into<BoxError>> + Clone,
    {
        ResponseFuture::start(self.0.clone(), ready, call)
    }
}
