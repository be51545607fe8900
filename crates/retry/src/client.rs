use std::sync::{Arc, Mutex};

use tower::Service;
use tower_steady_core::{
    BoxError, Safety,
    layer::{CallScope, CallSettings, Pooled},
};

use crate::{
    adapter::{Judge, Replay},
    call::Call,
    config::{Config, Target},
    driver::ResponseFuture,
    sender::Sender,
};

/// Starts calls whose settings are given as an argument, as a `Stack` does.
///
/// Each call holds a count on it, so keep one for each thread.
///
/// ```
/// use tower::{BoxError, service_fn};
/// use tower_steady_core::{Safety, layer::{CallScope, CallSettings}};
/// use tower_steady_retry::RetryLayer;
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), BoxError> {
/// let mut double = service_fn(async |n: u32| Ok::<_, BoxError>(n * 2));
/// let client = RetryLayer::default().client(double);
///
/// let (settings, scope) = (&mut CallSettings::default(), CallScope::current());
/// assert_eq!(client.start(&mut double, (4, Safety::Read), settings, scope).await?, 8);
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct RetryClient<S, P>(Arc<Target<S, P>>);

impl<S, P> RetryClient<S, P> {
    pub(crate) fn new(config: Arc<Config<P>>, spare: S) -> Self {
        Self(Arc::new(Target { config, spare: Mutex::new(spare) }))
    }

    /// Starts a call for a `request` as [`Replay::save`] gives it, made in `scope`. Its first
    /// attempt goes to `ready`, unless the call has no time left or the budget refuses it.
    #[inline]
    pub fn start<Req>(
        &self,
        ready: &mut S,
        request: (P::Saved, Safety),
        settings: &mut CallSettings,
        scope: CallScope,
    ) -> ResponseFuture<S, P, Req>
    where
        P: Replay<Req> + Judge<Req, S::Response>,
        S: Service<<P as Replay<Req>>::Request, Error: Into<BoxError>> + Clone,
    {
        self.send(ready, request, self.new_call(settings), scope)
    }

    #[inline]
    pub(crate) fn new_call(&self, settings: &mut CallSettings) -> Pooled<Call> {
        Call::new(settings, &self.0.config.fallback)
    }

    #[inline]
    pub(crate) fn send<Req>(
        &self,
        ready: &mut S,
        (saved, safety): (P::Saved, Safety),
        mut call: Pooled<Call>,
        scope: CallScope,
    ) -> ResponseFuture<S, P, Req>
    where
        P: Replay<Req> + Judge<Req, S::Response>,
        S: Service<<P as Replay<Req>>::Request, Error: Into<BoxError>> + Clone,
    {
        if safety == Safety::Write {
            let (adapter, state) = (&self.0.config.adapter, &call.state);
            let key = || state.key.as_ref().filter(|_| state.window.is_some());
            scope.count_if_lost(|| key().is_some_and(|key| adapter.is_own_key(&saved, key)));
        }
        call.open(safety, scope);
        ResponseFuture::start(Sender { target: self.0.clone(), saved, call }, ready)
    }
}
