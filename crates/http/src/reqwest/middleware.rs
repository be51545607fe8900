use std::sync::{Arc, Mutex};

use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{Error, Next};
use tower_steady_core::{BoxError, Context, internal::CallScope};
use tower_steady_internal::lock;

use tower_steady_endpoints::Endpoint;

use super::{call, error::without_url};
use crate::{Credentials, Stack};

impl Stack {
    /// This stack as a `reqwest-middleware` middleware. Those added after it run for each attempt,
    /// and a request's [`CallOptions`](crate::CallOptions) go in `with_extension`.
    ///
    /// Build the client under it with [`transport`](super::transport). Any other makes retries of
    /// its own over HTTP/2, which can apply a write twice. It also hides its redirects, so each
    /// failed write, and each POST that is answered from another URL, is then `Unknown`.
    ///
    /// ```
    /// # fn main() -> Result<(), tower::BoxError> {
    /// # let _ = rustls::crypto::ring::default_provider().install_default();
    /// let stack = tower_steady::Policy::new("payments").build()?;
    /// let transport = tower_steady::reqwest::transport(reqwest::Client::builder())?;
    /// let client = reqwest_middleware::ClientBuilder::new(transport)
    ///     .with(stack.reqwest_middleware())
    ///     .build();
    /// # Ok(()) }
    /// ```
    pub fn reqwest_middleware(&self) -> Middleware {
        Middleware { stack: self.clone(), credentials: None }
    }
}

/// Made by [`Stack::reqwest_middleware`].
#[derive(Clone, Debug)]
pub struct Middleware {
    stack: Stack,
    credentials: Option<Arc<Credentials>>,
}

impl Middleware {
    /// The same middleware, with `credentials` on each attempt.
    #[must_use]
    pub fn credentials(self, credentials: Credentials) -> Self {
        Self { credentials: Some(Arc::new(credentials)), ..self }
    }
}

#[async_trait::async_trait]
impl reqwest_middleware::Middleware for Middleware {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response, Error> {
        let options = extensions.get().cloned();
        let scope = CallScope::capture(extensions.get::<Context>().cloned());
        // Hedged attempts overlap, so each gets a copy of the extensions. The caller gets the copy
        // of the last attempt to end.
        let shared = Mutex::new(extensions);
        // Boxed, since it holds the request and each layer would copy it.
        let send = |request, endpoint: Option<Endpoint>| {
            Box::pin(async {
                let mut own = Extensions::clone(&lock(&shared));
                endpoint.map(|endpoint| own.insert(endpoint));
                let result = next.clone().run(request, &mut own).await;
                **lock(&shared) = own;
                result.map_err(cause)
            })
        };
        let mut shell = Mutex::new(Some(request));
        let call =
            call::through(&self.stack, self.credentials.clone(), &mut shell, options, scope, &send);
        let result = call.map_err(Error::middleware)?.await;
        result.map_err(Error::middleware)
    }
}

/// The error that reqwest or a later middleware gave.
fn cause(error: Error) -> BoxError {
    match error {
        Error::Reqwest(error) => without_url(error),
        Error::Middleware(error) => match error.downcast::<tower_steady_core::Error>() {
            Ok(ours) => ours.into(),
            Err(other) => other.into(),
        },
    }
}
