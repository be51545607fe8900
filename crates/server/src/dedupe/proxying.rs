//! The layer's settings for a proxy, which knows less of its callers than a service does.

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, Method, StatusCode, request::Parts};
use tower_steady_dedupe::{RecordId, State, StoreError};

use super::DedupeLayer;

impl DedupeLayer {
    /// Gives a recorded reply only to a request for which `bound` returns the same headers as for
    /// the first. Any other gets 422, which names the header, and does not run. Hashes are stored.
    ///
    /// Use it where nothing has authenticated the caller, so that the [`Scope`](super::Scope) is
    /// only the caller's own word.
    ///
    /// ```
    /// # use http::header::AUTHORIZATION;
    /// # use tower_steady_dedupe::{Dedupe, MemoryStore};
    /// # use tower_steady_server::dedupe::{DedupeLayer, Scope};
    /// # let layer = DedupeLayer::new(Dedupe::leased(MemoryStore::new()), "a", Scope::single_tenant());
    /// let layer = layer.bind_headers(|head| {
    ///     let lines = head.headers.get_all(AUTHORIZATION).iter();
    ///     lines.map(|line| (AUTHORIZATION, line.clone())).collect()
    /// });
    /// ```
    pub fn bind_headers(self, bound: impl Fn(&Parts) -> HeaderMap + Send + Sync + 'static) -> Self {
        self.with(|shared| shared.settings.bound_headers = Some(Arc::new(bound)))
    }

    /// Lets a request follow a recorded 307 or 308 under the same key, rather than get 422. It runs
    /// once, as a request of its own.
    pub fn follow_redirects(self) -> Self {
        self.with(|shared| shared.settings.follows_redirects = true)
    }

    /// Declares that the inner service honours keys itself for `window`. Within that time, a
    /// duplicate of a request whose outcome is unknown goes to the service, which can settle it.
    /// Until then the request is listed as unresolved.
    pub fn resend_within(self, window: Duration) -> Self {
        self.with(|shared| {
            shared.dedupe = shared.dedupe.clone().rerun_abandoned();
            shared.settings.resend_window = Some(window);
        })
    }

    /// The method of a recorded request, and its reply's status if that was recorded. Only a layer
    /// that [binds headers](Self::bind_headers) keeps the method.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn method_and_status(
        &self,
        id: &RecordId,
    ) -> Result<(Option<Method>, Option<StatusCode>), StoreError> {
        let Some((state, reply)) = self.recorded(id).await? else { return Ok((None, None)) };
        let status = (state != State::Running).then_some(reply.status);
        Ok((reply.binding.and_then(|binding| binding.method()), status))
    }
}
